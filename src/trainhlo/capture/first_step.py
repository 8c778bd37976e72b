"""Joins the trace of a step's first call and the trace of its later calls into one graph.

Optimizers create their slots on the first call, so the two traces differ. They are laid over each other from the
results down. Where they differ only in constant slot values (Adam's zeros), those become the initial state. Otherwise
a `stepped` flag selects between them, at just the nodes where they part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from trainhlo.artifact.nesting import nesting_of
from trainhlo.artifact.state_names import STEPPED
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import Graph, Meta, Node, fingerprint
from trainhlo.aten.source import refuse
from trainhlo.capture.composites.updates import outline_updates
from trainhlo.capture.session import Session, Trace
from trainhlo.capture.trace.inputs import StateInput

Pair = tuple[Node, Node]  # (first step, later steps)


class Joined(NamedTuple):
    """A step whose graph holds for every call."""

    initial: dict[StateInput, torch.Tensor]
    flags: dict[str, Node]  # the `stepped` inputs, by their optimizers' keys
    results: list[Node]  # the new state in the order of `initial`, then the outputs


def pair_results(state: list[StateInput], first: Trace, later: Trace) -> list[Pair]:
    """Return each new value of the state and each output as both traces have it. Refuses if their types differ."""
    pairs = []
    for piece in state:
        before, after = first.state[piece], later.state[piece]
        if before is None or after is None:
            refuse(
                f"the step removes {piece.name}, or gives it another shape or dtype",
                "State keeps its shape and dtype: allocate it whole before the export, and update it in place.",
            )
        pairs.append((before, after))

    def layout(trace: Trace) -> Any:
        return nesting_of(trace.outputs, "outputs", lambda _, leaf: f"{tuple(leaf.shape)} {leaf.dtype}")

    if layout(first) != layout(later):
        refuse(
            "the step's outputs differ from call to call in their nesting, their shapes or a Python value",
            "Return tensors of fixed shapes.",
        )
    return pairs + list(zip(first.output_nodes, later.output_nodes, strict=True))


def join_first_step(session: Session, state: list[StateInput], pairs: list[Pair], first: Trace, later: Trace) -> Joined:
    """Merge two traces, given their `pair_results`. Refuses if they differ in more than an optimizer's first step."""
    graph, labels = session.graph, session.state.labels()
    new = {piece.node: piece for piece in state if piece.initial is None}
    parted = _overlay(pairs)[1]
    for pair in parted:
        if not new or not (pair[1] in new or any(node.origin.phase == "optimizer" for node in pair)):
            _refuse_difference(session, pair)
    initial = {piece: _filled(0, piece.node.meta) if piece.initial is None else piece.initial for piece in state}

    # Usually the first step is a later one whose slots hold constants. Those are then the initial state.
    constants = {slot: value for value, slot in parted if slot in new and value.is_constant}
    if len(constants) == len(parted):
        initial |= {new[slot]: _constant(value) for slot, value in constants.items()}
        return Joined(initial, {}, outline_updates(graph, [pair[1] for pair in pairs], later.updates, labels))

    # One flag tells two kinds of call apart, so the third call must be like the second.
    if again := _overlay(pair_results(state, later, session.trace_again(later)))[1]:
        _refuse_difference(session, again[0])
    numbers = session.state.constants
    initial |= {
        piece: torch.tensor(numbers[piece.name], dtype=piece.node.meta.dtype)
        for piece in new.values()
        if piece.name in numbers
    }
    keys = dict.fromkeys(piece.entry.owner for piece in new.values())
    flags = {key: graph.input((key, STEPPED), Meta((), torch.bool)) for key in keys}

    def stepped(pair: Pair) -> Node:
        key = next((node.origin.optimizer for node in pair if node.origin.optimizer), "")
        return flags.get(new[pair[1]].entry.owner if pair[1] in new else key) or next(iter(flags.values()))

    updates = [
        other.with_nodes(_merge(graph, list(zip(one.nodes, other.nodes, strict=True)), stepped))
        for one, other in zip(first.updates, later.updates, strict=True)
    ]
    labels |= dict.fromkeys(flags.values(), STEPPED)
    return Joined(initial, flags, outline_updates(graph, _merge(graph, pairs, stepped), updates, labels))


def _filled(value: Any, meta: Meta) -> torch.Tensor:
    return torch.full((), value, dtype=meta.dtype).expand(meta.shape)  # takes no memory


def _constant(node: Node) -> torch.Tensor:
    return _filled(node.args[1], node.meta) if node.target is torch.ops.aten.full.default else evaluate(node, {})


def _refuse_difference(session: Session, pair: Pair) -> NoReturn:
    if lines := session.tracer.position.forward_mode_at:  # PyTorch's zero tangents are not traced alike twice
        refuse(
            "the step uses forward-mode differentiation (torch.func.jvp or jacfwd), which is not supported",
            "Use reverse mode: torch.autograd.functional.jvp(..., create_graph=True) or torch.func.jacrev.",
            lines,
        )
    located = next((node for node in reversed(pair) if node.origin.stack and node.operands), pair[1])
    refuse(
        "two calls of the step compute different things here, so it depends on something outside its state and batch",
        "If only the first call is special, take one eager step before the export. "
        "Otherwise pass what changes as a tensor argument.",
        located.origin.stack,
    )


def _alike(first: Node, later: Node) -> bool:
    """Return whether two nodes are the same op, on operands that a select can choose between."""

    def outline(node: Node) -> object:
        return node.target, node.meta, fingerprint(node.args, node.kwargs, lambda operand: operand.meta)

    return outline(first) == outline(later) and all(
        isinstance(a.meta, Meta) or _alike(a, b) for a, b in zip(first.operands, later.operands, strict=True)
    )


def _overlay(results: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """List the pairs of different nodes under `results`: those that are alike, operands first, and the others."""
    alike: list[Pair] = []
    parted: list[Pair] = []
    seen: set[Pair] = set()
    pending = list(results)
    while pending:
        pair = pending.pop()
        if pair[0] is not pair[1] and pair not in seen:
            seen.add(pair)
            if _alike(*pair):
                alike.append(pair)
                pending += zip(pair[0].operands, pair[1].operands, strict=True)
            else:
                parted.append(pair)
    return sorted(alike, key=lambda pair: pair[1].index), parted


def _merge(graph: Graph, results: list[Pair], stepped: Callable[[Pair], Node]) -> list[Node]:
    """Return, for each pair, a node that is the later one where `stepped` is true, and otherwise the first."""
    alike, parted = _overlay(results)
    merged: dict[Pair, Node] = {}
    for first, later in parted:
        graph.origin = (later if later.origin.phase == "optimizer" else first).origin
        merged[first, later] = graph.add(torch.ops.aten.where.self, (stepped((first, later)), later, first), later.meta)
    for first, later in alike:
        operands = iter([merged.get(pair, pair[1]) for pair in zip(first.operands, later.operands, strict=True)])
        merged[first, later] = graph.with_operands(later, lambda _, operands=operands: next(operands))  # type: ignore[misc]
    return [merged.get(pair, pair[1]) for pair in results]
