"""Finds the work that only one side of a branch needs, so that a `stablehlo.if` can skip it where that pays.

The graph has only selects. A side that becomes an `if` gives zeros when it is skipped, which its selects then drop.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

from trainhlo.aten import graph as g
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo

aten = torch.ops.aten

Answer = tuple[g.Node, bool]
_COSTLY: set[object] = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_COSTLY |= {aten._grouped_mm, g.COMPOSITE, g.RECURRENCE, g.RECURRENCE_BACKWARD}


class Side(NamedTuple):
    """Nodes that are needed only if a condition has a certain value."""

    condition: g.Node
    value: bool
    nodes: list[g.Node]
    results: list[g.Node]  # those that other nodes use


def scheduled(function: g.Function, conditions: Collection[g.Node]) -> list[g.Node | Side]:
    """List a function's nodes, operands first, with the costly runs of one side's nodes gathered."""
    nodes = g.ancestors(function.results)
    if not conditions:
        return list(nodes)
    users: dict[g.Node, list[g.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    needs, order, pending = (
        _needs(nodes, function.results, conditions),
        list[g.Node | Side](),
        dict[Answer, dict[g.Node, None]](),
    )
    homes: dict[g.Node, Answer | None] = {}

    def flush(answer: Answer) -> None:
        run = pending.pop(answer)
        if any(getattr(node.target, "overloadpacket", node.target) in _COSTLY for node in run):
            order.append(
                Side(*answer, list(run), [node for node in run if not all(user in run for user in users[node])])
            )
        else:
            order.extend(run)

    for node in (node for node in nodes if node not in homes):
        known = [answer for answer in needs[node] if answer[0].index < node.index]
        is_free = node.is_constant or node.target == g.INPUT
        answer = None if is_free else min(known, key=lambda each: (each[0].index, each[1]), default=None)
        for operand in (*node.operands, *(answer[:1] if answer else ())):
            if (home := homes.get(operand)) and home != answer and operand in pending.get(home, ()):
                flush(home)
        together = [node, *(user for user in users[node] if user.target == g.PICK)]
        homes |= dict.fromkeys(together, answer)
        pending.setdefault(answer, {}).update(dict.fromkeys(together)) if answer else order.extend(together)
    return order


def _needs(
    nodes: list[g.Node], results: Collection[g.Node], conditions: Collection[g.Node]
) -> dict[g.Node, frozenset[Answer]]:
    """Map each node to the answers without which no result depends on it."""
    needs: dict[g.Node, frozenset[Answer]] = dict.fromkeys(results, frozenset())
    for node in reversed(nodes):
        through = [needs[node]] * len(node.operands)
        if g.is_select(node) and (answer := g.without_negation(node.args[0]))[0] in conditions:
            through[1:] = needs[node] | {answer}, needs[node] | {(answer[0], not answer[1])}
        for operand, answers in zip(node.operands, through, strict=True):
            needs[operand] = needs.get(operand, answers) & answers
    return needs


def cases_as_ifs(module: ir.Module) -> ir.Module:
    """Write each `case` that JAX has made of a boolean as an `if`."""
    for op in ir.walk(module):
        if op.name == "stablehlo.case" and len(op.regions) == 2 and ir.producer(op.operands[0]) == "stablehlo.convert":
            convert = op.operands[0].owner
            if ir.shape_and_dtype(convert.operands[0].type)[1] == "bool":
                with mlir.InsertionPoint(op), op.location:
                    branch = stablehlo.IfOp([result.type for result in op.results], convert.operands[0])
                op.regions[1].blocks[0].append_to(branch.regions[0])
                op.regions[0].blocks[0].append_to(branch.regions[1])
                ir.replace(op, branch.results)
                if next(iter(convert.results[0].uses), None) is None:
                    convert.erase()
    return module
