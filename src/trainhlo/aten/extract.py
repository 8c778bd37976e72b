"""Cuts part of a graph out as the body of a composite node."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Graph, Node


def free_nodes(results: Sequence[Node], edge: Sequence[Node], is_inside: Callable[[Node], bool]) -> list[Node]:
    """List what `results` need from outside, beyond `edge`. Constants count as inside; draw keys come last."""
    seen, pending, free = set(edge), list(results), []
    while pending:
        node = pending.pop()
        if node not in seen and not node.is_constant:
            seen.add(node)
            if node.target in (g.INPUT, g.CARRIED, g.DRAW_KEY) or not is_inside(node):
                free.append(node)
            else:
                pending += reversed(node.operands)
    draws = sorted((node for node in free if node.target == g.DRAW_KEY), key=_order_of_draw)
    return [node for node in free if node.target != g.DRAW_KEY] + draws


def _order_of_draw(key: Node) -> tuple[bool, int]:
    return (True, key.index) if isinstance(key.args[1], Node) else (False, key.args[1])


def outline(
    graph: Graph,
    name: str,
    attributes: dict[str, Any],
    version: int,
    edge: Sequence[Node],
    results: Sequence[Node],
    own_marks: Sequence[Node] = (),
) -> list[Node]:
    """Return nodes that equal `results`, computed by one composite node whose operands are `edge`.

    A `MARK` node that is among `own_marks` is left out, and the composite gets the node behind it.
    """
    parameters = [graph.input(("parameter", index), node.meta) for index, node in enumerate(edge)]
    body = g.Function(tuple(parameters), tuple(graph.substitute(results, dict(zip(edge, parameters, strict=True)))))
    region = g.Region(name, json.dumps(attributes), version, body)
    operands = tuple(node.args[0] if node in own_marks else node for node in edge)
    call = graph.add(g.COMPOSITE, (region, operands), tuple(node.meta for node in results))
    return [graph.pick(call, index) for index in range(len(results))]
