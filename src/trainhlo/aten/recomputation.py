"""Keeps activation checkpointing's second forward apart from the first, so that it saves memory.

The graph makes equal computations one node, so tracing only notes in their origins that the backward has repeated them.
Here the backward gets its own copies. They start from a *barrier*, which also holds the gradients so far: a compiler
can then neither merge them with the first forward, nor run them early. No value changes.
"""

from __future__ import annotations

import collections
from collections.abc import Collection

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Graph, Meta, Node


def separate(
    graph: Graph, results: list[Node], weights: Collection[Node], conditions: set[Node]
) -> tuple[list[Node], set[Node]]:
    """Return the results with each recomputation apart, and the branches' conditions as they are then."""
    nodes = g.ancestors(results)
    if not any(node.origin.is_repeated for node in nodes):
        return results, conditions
    separation = _Separation(graph, nodes, weights, conditions)
    return [separation.new[node] for node in results], {separation.new.get(node, node) for node in conditions}


def _is_backward(node: Node) -> bool:
    return node.origin.phase == "backward"


class _Separation:
    """Rebuilds the nodes in order, in its constructor. `new` maps each to what takes its place."""

    def __init__(self, graph: Graph, nodes: list[Node], weights: Collection[Node], conditions: set[Node]) -> None:
        self._graph, self._weights, self._conditions = graph, weights, conditions
        self._last_use = {operand: node.index for node in nodes for operand in node.operands}
        self._backward: dict[int, list[Node]] = collections.defaultdict(list)  # by the recomputation that they follow
        for node in filter(_is_backward, nodes):
            self._backward[node.origin.recomputation].append(node)
        self._copies: dict[int, dict[Node, Node]] = {}
        self.new: dict[Node, Node] = {}
        for node in nodes:
            number = node.origin.recomputation if _is_backward(node) else 0
            if number and number not in self._copies:
                self._copies[number] = self._recompute(number, node.index)
            self.new[node] = self._rebuilt(node, self._copies[number] if number else {})

    def _rebuilt(self, node: Node, copies: dict[Node, Node]) -> Node:
        operands = {operand: copies.get(operand) or self.new[operand] for operand in node.operands}
        if all(old is new for old, new in operands.items()):
            return node
        return self._graph.with_operands(node, operands.__getitem__)

    def _recompute(self, number: int, index: int) -> dict[Node, Node]:
        """Copy what a recomputation has repeated, for the backward nodes that follow it from `index` on."""
        repeated, starts = self._repeated(number)
        earlier = (node for node in self._backward[number - 1] if node.index < index <= self._last_use.get(node, 0))
        gradients = [node for node in earlier if self._needs_barrier(node) and node not in starts]
        if not starts:
            return {}
        self._graph.origin = self._backward[number][0].origin._replace(is_repeated=False)
        held = tuple(self.new[node] for node in starts + gradients)
        barrier = self._graph.add(g.BARRIER, (held,), tuple(node.meta for node in held))
        passed = {node: self._graph.pick(barrier, position) for position, node in enumerate(starts + gradients)}
        self.new |= {node: passed[node] for node in gradients}
        copies = {node: passed[node] for node in starts}
        for node in repeated:
            copies[node] = self._rebuilt(node, copies)
        return copies

    def _repeated(self, number: int) -> tuple[list[Node], list[Node]]:
        """List the forward nodes to compute again, operands first, and the saved values that they start from."""

        def is_repeated(node: Node) -> bool:
            return node.origin.is_repeated and node.origin.recomputation == number and node not in self._conditions

        pending = [x for node in self._backward[number] for x in node.operands if is_repeated(x) or is_repeated(node)]
        repeated, starts = set[Node](), set[Node]()
        while pending:
            node = pending.pop()
            if node in repeated or node not in self.new or node.is_constant:
                continue
            # A view is taken again, so that the barrier does not make a copy of it.
            if (is_repeated(node) and node.operands) or g.is_rearrangement(node):
                repeated.add(node)
                pending += node.operands
            elif self._needs_barrier(node):
                starts.add(node)
        return sorted(repeated, key=lambda node: node.index), sorted(starts, key=lambda node: node.index)

    def _needs_barrier(self, node: Node) -> bool:
        is_tensor = isinstance(node.meta, Meta) and bool(node.meta.shape)
        return is_tensor and not node.is_constant and node not in self._weights
