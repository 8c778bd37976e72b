"""Gives a program with checks its last result, and makes its state come back as it went in if one fails."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Graph, Meta, Node

_NUMBER = Meta((), torch.int32)


def first_failure(graph: Graph, failures: Sequence[Node], numbers: Sequence[int]) -> Node:
    """Return the node for the number of the first check that fails, or 0."""
    failed = graph.full(0, _NUMBER)
    for fails, number in reversed(list(zip(_outside_regions(graph, failures), numbers, strict=True))):
        graph.origin = fails.origin
        failed = graph.select(fails, graph.full(number, _NUMBER), failed)
    return failed


def _outside_regions(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Compute again what a check inside a composite's region needs, since a composite has no result for it."""
    rebuilt: dict[Node, Node] = {}
    for node in g.ancestors(nodes):
        if node.target == g.MARK:
            rebuilt[node] = rebuilt.get(node.args[0], node.args[0])
        elif not rebuilt.keys().isdisjoint(node.operands):
            rebuilt[node] = graph.with_operands(node, lambda operand: rebuilt.get(operand, operand))
    return [rebuilt.get(node, node) for node in nodes]


def unless_failed(
    graph: Graph, failed: Node, state: dict[Node, Node], conditions: Collection[Node]
) -> dict[Node, Node]:
    """Return the new `state`, by its inputs, as it is when a failure keeps the old one.

    An update reads the slots that it has just computed. Here it reads them after their selects, which is the same
    unless the call fails. Otherwise a compiler would hold both a slot's old and new value, and pass over it twice.
    """
    has_failed, needed_first = graph.truth(failed), set(g.ancestors([failed, *conditions]))
    old_of = {new: old for old, new in state.items() if new.origin.phase == "optimizer" and not new.is_constant}
    rebuilt: dict[Node, Node] = {}
    for node in g.ancestors(state.values(), stop=needed_first):
        if node in needed_first or node.target == g.INPUT:
            continue
        if not rebuilt.keys().isdisjoint(node.operands):
            rebuilt[node] = graph.with_operands(node, lambda operand: rebuilt.get(operand, operand))
        if node in old_of:
            graph.origin = node.origin
            rebuilt[node] = graph.select(has_failed, old_of[node], rebuilt.get(node, node))

    def kept(old: Node, new: Node) -> Node:
        if old_of.get(new) is old and new in rebuilt:
            return rebuilt[new]
        graph.origin = new.origin
        return graph.select(has_failed, old, rebuilt.get(new, new))

    return {old: kept(old, new) for old, new in state.items()}
