"""Merges the graphs of processes that use their rank, as in `labels + rank * n` or `gathered[rank] = own`.

All replicas run one module. Where the graphs differ, it computes each version, and selects one by the rank.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import io
import pickle
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from trainhlo.aten import graph as g
from trainhlo.aten.program import Program
from trainhlo.aten.source import refuse
from trainhlo.reference.processes import from_all

aten = torch.ops.aten
Column = tuple[tuple[int, g.Node], ...]  # what some processes have in one place, each after its rank


def all_nodes(results: Sequence[g.Node]) -> list[g.Node]:
    """List the nodes that `results` need, and then those inside their composites."""
    nodes = g.ancestors(results)
    regions = dict.fromkeys(node.args[0] for node in nodes if node.target == g.COMPOSITE)
    return nodes + [inner for region in regions for inner in all_nodes(region.body.results)]


def has_collectives(results: Sequence[g.Node]) -> bool:
    return any(node.target in g.COLLECTIVES for node in all_nodes(results))


def is_rank(graph: g.Graph, rank: int, count: int) -> g.Node:
    """Return the boolean that holds in one replica. Each replica's share of the list of ranks is its own."""
    ranks = graph.add(aten.arange.default, (count,), g.Meta((count,), torch.int32), {"dtype": torch.int32})
    own = graph.add(g.REDUCE_SCATTER, (ranks, "maximum", count), g.Meta((1,), torch.int32))
    return graph.add(aten.eq.Scalar, (graph.reshape(own, ()), rank), g.BOOLEAN)


def _communicates(node: g.Node) -> bool:
    return node.target in g.COLLECTIVES or (node.target == g.COMPOSITE and has_collectives(node.args[0].body.results))


class _Traced(NamedTuple):
    """What one process has captured."""

    nodes: list[g.Node]  # operands first, or pickle would recurse as deep as the graph is
    function: g.Function
    conditions: list[g.Node]
    collective_conditions: list[g.Node]

    def collectives(self) -> list[g.Node]:
        return list(filter(_communicates, g.ancestors([*self.function.results, *self.collective_conditions])))


def _exchanged(program: Program) -> list[_Traced]:
    """Return every process's graph, with this one's ops and layers in it."""
    in_order = functools.partial(sorted, key=lambda node: node.index)
    conditions = in_order(program.conditions), in_order(program.collective_conditions)
    nodes = in_order(all_nodes([*program.function.results, *conditions[0], *conditions[1]]))
    layers = {program.module_names.get(id(layer)): layer for node in nodes for layer in node.origin.modules}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, torch.nn.Module):
                return "layer", program.module_names.get(id(value))
            return ("op", str(value)) if hasattr(value, "overloadpacket") else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            kind, name = key
            return layers.get(name) if kind == "layer" else functools.reduce(getattr, name.split("."), torch.ops)

    Pickler(file := io.BytesIO()).dump(_Traced(nodes, program.function, *conditions))
    return [Unpickler(io.BytesIO(content)).load() for content in from_all(file.getvalue())]


def merged(program: Program) -> Program:
    """Return the program that computes in each replica what that process's does. Every process gets the same one."""
    everyones = _exchanged(program)
    merger = _Merger([traced.function.parameters for traced in everyones])

    def side_by_side(rows: list[Sequence[g.Node]], key: Callable[[g.Node], Any]) -> list[g.Node]:
        for position in range(max(map(len, rows))):
            nodes = [row[position] for row in rows if position < len(row)]
            if len(nodes) < len(rows) or len(set(map(key, nodes))) > 1:
                refuse(
                    "the processes differ in their collectives here, or in which of their results they use",
                    "Let every process call the same collectives on the same shapes, and use each result. In place of "
                    "`if rank == 0: total += x`, write `total += x * (rank == 0)`.",
                    min(nodes, key=lambda node: node.origin.collective).origin.stack,
                )
        return [merger.merge(tuple(enumerate(nodes))) for nodes in zip(*rows, strict=True)]

    # A collective takes each process's own operand, so it must be one node, whatever is done with its result.
    side_by_side([x.collectives() for x in everyones], lambda node: (node.origin.collective, merger.operation(node)))
    results = side_by_side([x.function.results for x in everyones], lambda node: node.meta)
    leading = side_by_side([x.collective_conditions for x in everyones], lambda node: node.meta)
    return dataclasses.replace(
        program,
        graph=merger.graph,
        function=g.Function(merger.parameters, tuple(results)),
        conditions={merger.merge(((0, node),)) for node in everyones[0].conditions},
        collective_conditions=frozenset(leading),
    )


class _Merger:
    """Builds the new graph. Nodes that do the same to different operands become one, so that little is done twice."""

    def __init__(self, parameters: list[tuple[g.Node, ...]]) -> None:
        self.graph, self._count = g.Graph(), len(parameters)
        self.parameters = tuple(self.graph.input(node.args[0], node.meta) for node in parameters[0])
        # For a process's node, a new one that has its value in that replica.
        self._known = {old: new for row in parameters for old, new in zip(row, self.parameters, strict=True)}
        self._columns: dict[Column, g.Node] = {}
        self._regions: dict[g.Region, g.Region] = {}

    def merge(self, column: Column) -> g.Node:
        """Return the node that has, in each of a column's replicas, the value of that process's node."""
        stack, result = [(column, self._merge(column))], None  # a graph is deeper than Python's own stack
        while stack:
            try:
                needed = stack[-1][1].send(result)  # type: ignore[arg-type]
            except StopIteration as done:
                result = self._columns[stack.pop()[0]] = done.value
            else:
                if (result := self._columns.get(needed)) is None:
                    stack.append((needed, self._merge(needed)))
        return self._columns[column]

    def _merge(self, column: Column) -> Generator[Column, g.Node, g.Node]:
        """Do the work of `merge`, and yield each column that must be merged first."""
        alike, chosen = collections.defaultdict(list), {}
        for rank, node in column:
            # Where all processes have come the same way, their nodes are merged anew. Those of some would be copies.
            is_of_some = len(column) < self._count and isinstance(node.meta, g.Meta)
            if node in self._known and (is_of_some or node.target == g.INPUT or _communicates(node)):
                chosen[rank] = self._known[node]
            else:
                alike[self._kind(node)].append((rank, node))
        for group in alike.values():
            operands = []
            for position in range(len(group[0][1].operands)):
                operands.append((yield tuple((rank, node.operands[position]) for rank, node in group)))
            for rank, node in group:
                chosen[rank] = self._copy(node, operands)
                self._known.setdefault(node, chosen[rank])
        result = usual = collections.Counter(chosen.values()).most_common(1)[0][0]
        for rank, node in chosen.items():
            if node is not usual:
                result = self.graph.select(is_rank(self.graph, rank, self._count), node, result)
        return result

    def _kind(self, node: g.Node) -> Any:
        """Return what nodes must have in common to share their operands. No select can pick among several results."""
        if not isinstance(node.meta, g.Meta):
            return self.operation(node)
        return node.target, *(x.meta if isinstance(x.meta, g.Meta) else self._results(x) for x in node.operands)

    def _results(self, node: g.Node) -> Any:
        return self._known.get(node) if _communicates(node) else self.operation(node)

    def operation(self, node: g.Node) -> Any:
        """Return all that a node does, apart from the values of its operands."""
        return node.target, g.fingerprint(self._arguments(node), node.kwargs, lambda operand: operand.meta), node.meta

    def _copy(self, node: g.Node, operands: Sequence[g.Node]) -> g.Node:
        remaining = iter(operands)  # by position, since one process may have one node where another has two
        node = dataclasses.replace(node, args=self._arguments(node))
        return self.graph.with_operands(node, lambda _: next(remaining))

    def _arguments(self, node: g.Node) -> tuple[Any, ...]:
        """Return a node's arguments. A composite's body moves to the new graph, where equal bodies are the same."""
        if node.target != g.COMPOSITE:
            return node.args
        region, copies = node.args[0], dict[g.Node, g.Node]()
        if region not in self._regions:
            parts = region.body.parameters, region.body.results
            for inner in g.ancestors([*parts[0], *parts[1]]):
                copies[inner] = self._copy(inner, [copies[operand] for operand in inner.operands])
            body = g.Function(*(tuple(map(copies.__getitem__, part)) for part in parts))
            self._regions[region] = dataclasses.replace(region, body=body)
        return self._regions[region], *node.args[1:]
