"""Notices when a traced call reads a value that the call before it computed and left outside the state."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line
from trainhlo.aten.storage import Storage
from trainhlo.capture.position import Position


def is_cache(node: Node, changed: Collection[Node]) -> bool:
    """Return whether a value is the same in every call, given the inputs that are not."""
    return node.is_constant or not any(
        ancestor in changed or ancestor.target == g.CARRIED for ancestor in g.ancestors([node])
    )


class Read(NamedTuple):
    """One read of an earlier call's value."""

    holder: Any  # the `Storage` or the `Number` that kept the value
    node: Node
    is_cache: bool  # it follows from constants and frozen weights alone, so the program can compute it again
    stack: tuple[Line, ...]


class EarlierValues:
    """Lists such reads in `reads`, for `guards/hidden_state.py` to judge."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self._changed: Collection[Node] = ()
        self._gradients: Collection[Storage] = ()
        self.reads: list[Read] = []

    def watch(self, storages: Iterable[Storage], changed: Collection[Node], gradients: Collection[Storage]) -> None:
        """Start a new list, for reads of `storages`. `changed` has the inputs that differ from call to call."""
        self._changed, self._gradients, self.reads = changed, gradients, []
        for storage in storages:
            storage.report_next_read(lambda left: self.read(left.value, left))

    def read(self, node: Node, holder: Any) -> Node:
        """Return the node that the present call sees in place of `node`, which an earlier one left in `holder`."""
        graph = self._position.located_graph()
        is_fixed = is_cache(node, self._changed)
        if not is_fixed and type(holder) is Storage and holder in self._gradients:
            return graph.add(g.CARRIED, (node, "gradient"), node.meta)  # harmless if nothing comes of it
        self.reads.append(Read(holder, node, is_fixed, graph.origin.stack))
        return node if is_fixed else graph.add(g.CARRIED, (node, "value"), node.meta)
