"""The captured program: a pure graph of ATen ops in which equal computations are one node.

Sharing equal nodes makes "did two traces compute the same?" a matter of identity.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainhlo.aten.source import Origin

aten = torch.ops.aten

# Targets that are not ATen ops, with their arguments.
INPUT = "input"  # (name,)
CONSTANT = "constant"  # (Literal,)
PICK = "pick"  # (node with several results, index)
DRAW_KEY = "draw_key"  # (rng, ordinal): the key of the step's n-th random draw
NEXT_RNG = "next_rng"  # (rng,)
UNIFORM = "uniform"  # (draw key,): float32 in [0, 1)
CARRIED = "carried"  # (node,): a value that the previous call left behind
MARK = "mark"  # (node, label): the identity, at the edge of a composite region
COMPOSITE = "composite"  # (Region, operands)

_REARRANGEMENTS = {aten.view.default, aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default}


class Meta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Meta:
        return cls(tuple(tensor.shape), tensor.dtype)


@dataclass(eq=False, slots=True, repr=False)
class Node:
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
    """A tensor that compares by value."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        content = self.tensor.flatten().view(torch.uint8).numpy().tobytes()
        self._key = (Meta.of(tensor), hashlib.sha256(content).digest())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key


@dataclass(frozen=True)
class Function:
    parameters: tuple[Node, ...]
    results: tuple[Node, ...]


@dataclass(frozen=True)
class Region:
    """What a composite node stands for. Equal regions share one decomposition."""

    name: str
    attributes: str  # JSON
    version: int
    body: Function


def map_nested(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested arguments. Lists become tuples."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (tuple, list)):
        return tuple([map_nested(function, kind, item) for item in value])
    if isinstance(value, dict):
        return {key: map_nested(function, kind, item) for key, item in value.items()}
    return value


def instances(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from instances(kind, item)


def fingerprint(value: Any, of_node: Callable[[Any], Any] = lambda node: node, kind: Any = Node) -> Any:
    """A hashable form of arguments that tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(value, kind):
        return of_node(value)
    if isinstance(value, (tuple, list)):
        return tuple([fingerprint(item, of_node, kind) for item in value])
    if isinstance(value, dict):
        return tuple([(key, fingerprint(item, of_node, kind)) for key, item in value.items()])
    return ("number", repr(value)) if isinstance(value, (bool, float, complex)) else value


def ancestors(results: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """The nodes that `results` need, operands first. Nodes in `stop` are included but not entered."""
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
    origin: Origin = field(default_factory=Origin)  # given to the nodes that are added next
    listeners: list[set[Node]] = field(default_factory=list)  # each collects the nodes that are asked for
    used: set[Node] = field(default_factory=set)  # the operands of any node
    _nodes: dict[Any, Node] = field(default_factory=dict)

    def add(self, target: Any, args: tuple[Any, ...], meta: Any, kwargs: dict[str, Any] | None = None) -> Node:
        if target in _REARRANGEMENTS and args[0].target is aten.full.default:
            return self.full(args[0].args[1], meta)
        kwargs = kwargs or {}
        key = (target, fingerprint(args), fingerprint(kwargs), meta)
        node = self._nodes.get(key)
        if node is None:
            operands = tuple(instances(Node, (args, kwargs)))
            is_constant = target not in (INPUT, CARRIED) and all(operand.is_constant for operand in operands)
            node = Node(target, args, kwargs, meta, self.origin, len(self._nodes), operands, is_constant)
            self._nodes[key] = node
            self.used.update(operands)
        for listener in self.listeners:
            listener.add(node)
        return node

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

    def pick(self, node: Node, index: int) -> Node:
        return self.add(PICK, (node, index), node.meta[index])

    def with_operands(self, node: Node, replace: Callable[[Node], Node]) -> Node:
        self.origin = node.origin
        args, kwargs = map_nested(replace, Node, (node.args, node.kwargs))
        return self.add(node.target, args, node.meta, kwargs)

    def substitute(self, results: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
        results = list(results)
        origin, mapped = self.origin, dict(replacements)
        for node in ancestors(results, stop=replacements):
            if node not in mapped:
                untouched = all(mapped[operand] is operand for operand in node.operands)
                mapped[node] = node if untouched else self.with_operands(node, mapped.__getitem__)
        self.origin = origin
        return [mapped[node] for node in results]
