"""Defines the graph that capture builds: pure ATen ops, in which equal computations are one node.

Two traces have therefore computed the same exactly if their results are the same node objects.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainhlo.artifact import tree
from trainhlo.aten.source import Origin

aten = torch.ops.aten

# Targets that are not ATen ops, with their arguments.
INPUT = "input"  # (name,)
CONSTANT = "constant"  # (Literal,)
PICK = "pick"  # (node with several results, index)
DRAW_KEY = "draw_key"  # (rng, ordinal): the key of the step's n-th random draw; after a branch, n may be a node
NEXT_RNG = "next_rng"  # (rng,)
UNIFORM = "uniform"  # (draw key,): float32 in [0, 1)
CARRIED = "carried"  # (node,): a value that the previous call left behind
MARK = "mark"  # (node, label): the identity, at the edge of a composite region
BARRIER = "barrier"  # (nodes,): the same values, which a compiler may not use before it has them all
COMPOSITE = "composite"  # (Region, operands)
ALL_REDUCE = "all_reduce"  # (x, StableHLO's name for the combiner, the number of replicas)
ALL_GATHER = "all_gather"  # (x, the axis, the number of replicas)
REDUCE_SCATTER = "reduce_scatter"  # (x, the combiner, the number of replicas): along the first axis
BROADCAST = "broadcast"  # (x, the source, the number of replicas)
DYNAMIC_SLICE = "dynamic_slice"  # (x, axis, start)
DYNAMIC_UPDATE_SLICE = "dynamic_update_slice"  # (x, axis, start, update)
RECURRENCE = "recurrence"  # (a `recurrence.Layer`'s fields, its `Operands`): gives a `History`
RECURRENCE_BACKWARD = "recurrence_backward"  # (the same, the `History`, the gradients of its first two parts)
COLLECTIVES = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST)

_NEVER_CONSTANT = {INPUT, CARRIED, *COLLECTIVES}
_REARRANGEMENTS = {aten.view.default, aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default}


class Meta(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Meta:
        return cls(tuple(tensor.shape), tensor.dtype)


BOOLEAN = Meta((), torch.bool)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op with its arguments, among which other nodes stand for tensors. Only `Graph.add` makes one."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    meta: Any  # a Meta, or a plain tuple of Meta and None
    origin: Origin
    index: int  # operands have lower indices
    operands: tuple[Node, ...]
    is_constant: bool

    def __repr__(self) -> str:
        return f"%{self.index} = {self.target}"


class Literal:
    """The value of a constant. Unlike a tensor, it is hashable and compares by its contents."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        content = self.tensor.flatten().view(torch.uint8).numpy().tobytes()
        self._key = (Meta.of(tensor), hashlib.sha256(content).digest())

    def __repr__(self) -> str:
        return str(self.tensor.tolist()) if self.tensor.numel() <= 8 else "..."

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key


class SymbolicNumber:
    """Base class of the objects that pass for Python numbers while a step is traced, and hold a node."""


@dataclass(frozen=True)
class Function:
    """The part of a graph that leads from some input nodes to some result nodes."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


@dataclass(frozen=True)
class Region:
    """The name, attributes and body of a composite node. Equal regions share one decomposition."""

    name: str
    attributes: str  # JSON
    version: int
    body: Function = field(repr=False)


def fingerprint(
    args: tuple[Any, ...], kwargs: dict[str, Any], of_operand: Callable[[Any], Any], operand_type: type = Node
) -> Any:
    """Return an op's arguments in a hashable form, with `of_operand(operand)` for each instance of `operand_type`.

    The form tells 1, 1.0 and True apart, and 0.0 from -0.0, which Python takes for equal.
    """

    def hashable(leaf: Any) -> Any:
        return of_operand(leaf) if isinstance(leaf, operand_type) else ("number", repr(leaf))

    values = tree.map_leaves(hashable, (*args, *kwargs.values()), (operand_type, bool, float, complex), freeze=True)
    return values, tuple(kwargs)


def is_rearrangement(node: Node) -> bool:
    return node.target in _REARRANGEMENTS


def is_select(node: Node) -> bool:
    """Return whether a node is one whole operand or the other."""
    return node.target is aten.where.self and node.args[0].meta == BOOLEAN


def number_in(operand: Any) -> Any:
    """Return the number that an op's operand is, or is filled with. Return None if it is anything else."""
    if isinstance(operand, Node):
        return operand.args[1] if operand.target is aten.full.default else None
    return operand if isinstance(operand, (int, float)) else None


def without_negation(condition: Node) -> tuple[Node, bool]:
    """Return the condition behind any negations, and the value that it has where the given one is true."""
    value = True
    while (
        condition.target in (aten.logical_not.default, aten.bitwise_not.default) and condition.args[0].meta == BOOLEAN
    ):
        condition, value = condition.args[0], not value
    return condition, value


def ancestors(results: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """List the nodes that `results` need, operands first. Nodes in `stop` are included but not entered."""
    seen = set(results)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node not in stop:
            fresh = [operand for operand in node.operands if operand not in seen]
            seen.update(fresh)
            pending += fresh
    return sorted(seen, key=lambda node: node.index)


@dataclass
class Graph:
    """Makes nodes, and returns the existing one when the same computation is asked for again."""

    origin: Origin = field(default_factory=Origin)  # given to the nodes that are added next
    listeners: list[set[Node]] = field(default_factory=list)  # each collects the nodes that are asked for
    used: set[Node] = field(default_factory=set)  # the operands of any node
    _nodes: dict[Any, Node] = field(default_factory=dict)

    def add(self, target: Any, args: tuple[Any, ...], meta: Any, kwargs: dict[str, Any] | None = None) -> Node:
        """Return the node for `target(*args, **kwargs)`, whose result has the shape and dtype `meta`."""
        if target in _REARRANGEMENTS and args[0].target is aten.full.default:
            return self.full(args[0].args[1], meta)
        kwargs = kwargs or {}
        key = (target, fingerprint(args, kwargs, lambda operand: operand), meta)
        node = self._nodes.get(key)
        if node is None:
            operands = tuple(tree.leaves((args, kwargs), of=Node))
            is_constant = target not in _NEVER_CONSTANT and all(operand.is_constant for operand in operands)
            node = Node(target, args, kwargs, meta, self.origin, len(self._nodes), operands, is_constant)
            self._nodes[key] = node
            self.used.update(operands)
        elif self.origin.is_repeated and self.origin.phase == "backward" and node.origin.phase == "forward":
            node.origin = node.origin._replace(recomputation=self.origin.recomputation, is_repeated=True)
        for listener in self.listeners:
            listener.add(node)
        return node

    def has_op(self, target: Any) -> bool:
        return any(node.target is target for node in self._nodes.values())

    def input(self, name: Any, meta: Meta) -> Node:
        return self.add(INPUT, (name,), meta)

    def constant(self, tensor: torch.Tensor) -> Node:
        return self.add(CONSTANT, (Literal(tensor),), Meta.of(tensor))

    def full(self, value: Any, meta: Meta) -> Node:
        value = float(value) if meta.dtype.is_floating_point else value
        return self.add(aten.full.default, (meta.shape, value), meta, {"dtype": meta.dtype})

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.meta.dtype == dtype:
            return node
        return self.add(aten._to_copy.default, (node,), Meta(node.meta.shape, dtype), {"dtype": dtype})

    def reshape(self, node: Node, shape: tuple[int, ...]) -> Node:
        if node.meta.shape == shape:
            return node
        return self.add(aten.view.default, (node, shape), Meta(shape, node.meta.dtype))

    def expand(self, node: Node, shape: tuple[int, ...]) -> Node:
        if node.meta.shape == shape:
            return node
        return self.add(aten.expand.default, (node, shape), Meta(shape, node.meta.dtype), {"implicit": False})

    def select(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        """Return the node that is one of two of the same type, by a boolean scalar."""
        if if_true is if_false:
            return if_true
        return self.add(aten.where.self, (condition, if_true, if_false), if_false.meta)

    def truth(self, node: Node) -> Node:
        """Return the boolean scalar that says whether a node's only element is not zero."""
        return self.cast(self.reshape(node, ()), torch.bool)

    def negation(self, condition: Node) -> Node:
        return self.add(aten.logical_not.default, (condition,), condition.meta)

    def all_of(self, answers: Iterable[tuple[Node, bool]]) -> Node:
        """Return the boolean scalar that says whether each of some conditions has the given value."""
        terms = [condition if answer else self.negation(condition) for condition, answer in answers]
        first, *rest = terms or [self.full(True, BOOLEAN)]
        for term in rest:
            first = self.add(aten.logical_and.default, (first, term), BOOLEAN)
        return first

    def pick(self, node: Node, index: int) -> Node:
        return self.add(PICK, (node, index), node.meta[index])

    def with_operands(self, node: Node, replace: Callable[[Node], Node]) -> Node:
        """Return the node that does what `node` does, on `replace(operand)` for each of its operands."""
        self.origin = node.origin
        args, kwargs = tree.map_leaves(replace, (node.args, node.kwargs), of=Node)
        if is_select(node) and args[1] is args[2] and args[1].meta == node.meta:
            return args[1]
        return self.add(node.target, args, node.meta, kwargs)

    def substitute(self, results: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
        """Return `results` as they would be if each key of `replacements` were its value."""
        results = list(results)
        origin, mapped = self.origin, dict(replacements)
        for node in ancestors(results, stop=replacements):
            if node not in mapped:
                untouched = all(mapped[operand] is operand for operand in node.operands)
                mapped[node] = node if untouched else self.with_operands(node, mapped.__getitem__)
        self.origin = origin
        return [mapped[node] for node in results]
