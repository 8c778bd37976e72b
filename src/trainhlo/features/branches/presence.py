"""Says in which calls a gradient exists, as a decision diagram in which "c or not c" is plainly true."""

from __future__ import annotations

from typing import Any

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Graph, Node

# True, False, or (condition, presence if that is true, presence if it is false), with later conditions outermost.
Presence = Any


def choice(condition: Node, if_true: Presence, if_false: Presence) -> Presence:
    condition, value = g.without_negation(condition)
    return _choose((condition, value, not value), if_true, if_false, {})


def both(first: Presence, second: Presence) -> Presence:
    return _choose(first, second, False, {})


def either(first: Presence, second: Presence) -> Presence:
    return _choose(first, True, second, {})


def _choose(test: Presence, if_true: Presence, if_false: Presence, done: dict[Any, Presence]) -> Presence:
    if isinstance(test, bool) or if_true is if_false:
        return if_true if test else if_false
    parts = (test, if_true, if_false)
    if (key := tuple(map(id, parts))) not in done:
        top = max((part[0] for part in parts if not isinstance(part, bool)), key=lambda node: node.index)

        def side(index: int) -> Presence:
            a, b, c = (part[index] if not isinstance(part, bool) and part[0] is top else part for part in parts)
            return _choose(a, b, c, done)

        high, low = side(1), side(2)
        done[key] = high if high == low else (top, high, low)
    return done[key]


def node_of(graph: Graph, presence: Presence) -> Node:
    if isinstance(presence, bool):
        return graph.full(presence, g.BOOLEAN)
    condition, high, low = presence
    if isinstance(high, bool) and isinstance(low, bool):
        return condition if high else graph.negation(condition)
    return graph.select(condition, node_of(graph, high), node_of(graph, low))
