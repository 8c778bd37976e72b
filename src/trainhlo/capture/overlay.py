"""Lays the results of two traces over each other, and joins them by selects at just the nodes where they part."""

from __future__ import annotations

from collections.abc import Callable

from trainhlo.aten.graph import Graph, Meta, Node, fingerprint

Pair = tuple[Node, Node]


def _alike(first: Node, second: Node) -> bool:
    """Return whether two nodes are the same op, on operands that a select can choose between."""

    def outline(node: Node) -> object:
        return node.target, node.meta, fingerprint(node.args, node.kwargs, lambda operand: operand.meta)

    return outline(first) == outline(second) and all(
        isinstance(a.meta, Meta) or _alike(a, b) for a, b in zip(first.operands, second.operands, strict=True)
    )


def overlay(results: list[Pair]) -> tuple[list[Pair], list[Pair]]:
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


def merge(graph: Graph, condition_at: Callable[[Pair], Node], if_true: list[Node], if_false: list[Node]) -> list[Node]:
    """Return the nodes that are those of one list or of the other, by a boolean scalar for each parting."""
    results = list(zip(if_false, if_true, strict=True))
    alike, parted = overlay(results)
    merged: dict[Pair, Node] = {}
    for first, second in parted:
        graph.origin = (second if second.origin.phase == "optimizer" else first).origin
        merged[first, second] = graph.select(condition_at((first, second)), second, first)
    for first, second in alike:
        operands = iter([merged.get(pair, pair[1]) for pair in zip(first.operands, second.operands, strict=True)])
        merged[first, second] = graph.with_operands(second, lambda _, operands=operands: next(operands))  # type: ignore[misc]
    return [merged.get(pair, pair[1]) for pair in results]
