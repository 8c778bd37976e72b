"""One graph for the first step and the later ones.

Optimizers create their slots in the first step, and some compute differently there. The two traces are laid over
each other from the results down; only where they part does the program choose between them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from trainhlo.aten.graph import Graph, Meta, Node, fingerprint

Pair = tuple[Node, Node]  # (first step, later steps)


def _alike(first: Node, later: Node) -> bool:
    """Whether the two are the same op, on operands that a select can choose between."""

    def outline(node: Node) -> object:
        return node.target, node.meta, fingerprint(node.args, node.kwargs, lambda operand: operand.meta)

    return outline(first) == outline(later) and all(
        isinstance(a.meta, Meta) or _alike(a, b) for a, b in zip(first.operands, later.operands, strict=True)
    )


def overlay(results: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The pairs of different nodes under `results`: those that are alike, operands first, and those that part."""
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


def merge(graph: Graph, results: list[Pair], stepped: Callable[[Pair], Node]) -> list[Node]:
    """For each pair, a node that is the later one where `stepped` is true, and else the first."""
    alike, parted = overlay(results)
    merged: dict[Pair, Node] = {}
    for first, later in parted:
        graph.origin = (later if later.origin.phase == "optimizer" else first).origin
        merged[first, later] = graph.add(torch.ops.aten.where.self, (stepped((first, later)), later, first), later.meta)
    for first, later in alike:
        operands = iter([merged.get(pair, pair[1]) for pair in zip(first.operands, later.operands, strict=True)])
        merged[first, later] = graph.with_operands(later, lambda _, operands=operands: next(operands))  # type: ignore[misc]
    return [merged.get(pair, pair[1]) for pair in results]
