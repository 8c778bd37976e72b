"""Finds what one call leaves for the next outside the state: Python values, tensors and gradients.

The program would freeze such a value, so it is made state or, if it is no number and no tensor, refused. The guard
compares all that the step can reach before and after a call. A first call may fill caches.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import numpy as np

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, RefusalScope, note, written_by
from trainhlo.aten.storage import Storage
from trainhlo.capture.earlier_values import Read, is_cache
from trainhlo.capture.numbers import Number
from trainhlo.capture.tracer import Tracer
from trainhlo.errors import ExportError
from trainhlo.objects.entries import is_number
from trainhlo.objects.place import Place
from trainhlo.objects.step import Step
from trainhlo.objects.summaries import generator_state, summary
from trainhlo.objects.walk import Change, Walk, diff

_MAX_CHANGES, _LARGE_ARRAY = 8, 2**20


Held = dict[str, tuple[Any, Node]]  # by path: the storage or the `Number` that is there, and its node


def held_values(tracer: Tracer, walk: Walk) -> Held:
    held: Held = {}
    for path, place in walk.places.items():
        if type(place.value) is Number:
            held[path] = (place.value, place.value.raw_node)
        elif isinstance(place.value, torch_private.FakeTensor) and tracer.memory.knows(place.value):
            storage = tracer.memory.storage(place.value)
            held[path] = (storage, storage.value)
    return held


class HiddenStateGuard:
    """Watches one call. `before` and `held` are from its beginning, with the state rewound."""

    def __init__(self, step: Step, tracer: Tracer, before: Walk, held: Held) -> None:
        self._step, self._tracer, self._before, self._held_before = step, tracer, before, held
        self._reads: list[Read] = []

    @property
    def read_paths(self) -> list[str]:
        """The paths of the values that the call has read from an earlier one."""
        return [path for read in self._reads for path in self._paths(read)]

    @contextlib.contextmanager
    def watching(self, changed: Collection[Node], rewound: Collection[Storage], first_walk: Walk) -> Iterator[None]:
        """Notice if the call inside the block reads an earlier call's value that depends on the `changed` inputs."""
        tracer = self._tracer
        leaves = [place.value for place in first_walk.tensors() if place.value.is_leaf]
        leaves += tracer.real_tensors.leaves.values()
        gradients = {tracer.storage_of(leaf.grad) for leaf in leaves if leaf.grad is not None}
        left_over = [storage for storage in tracer.memory.storages.values() if storage not in rewound]
        tracer.earlier_values.watch(left_over, changed, gradients)
        findings = RefusalScope.current().findings
        count = len(findings)
        try:
            yield
        finally:
            self._reads = list(tracer.earlier_values.reads)
            if not tracer.attempts.reason and (stale := [read for read in self._reads if not read.is_cache]):
                del findings[count:]  # a stale value often leads to another refusal further on, and is its cause
                self._make_state_or_refuse(stale)

    def changes(self, after: Walk, held: Held) -> list[Change]:
        """Make state of the numbers and caches that the call has changed, and list its other changes."""
        changes = diff(self._before, after)
        counted = {new for old, new in changes if old and new and is_number(old.value) and is_number(new.value)}
        paths = [path for path, place in after.places.items() if place in counted] if counted else []
        self._make_state(paths, [self._before, after])

        def has_moved_on(read: Read) -> bool:
            is_rebound = any(held.get(path, (None, None))[1] is not read.node for path in self._paths(read))
            return is_rebound or (type(read.holder) is Storage and read.holder.value is not read.node)

        self._make_state_or_refuse(list(filter(has_moved_on, self._reads)))
        return changes

    def check_caches(self, changed: Collection[Node]) -> None:
        """Look again at what passed for a cache, now that all paths have shown which inputs change."""
        self._make_state_or_refuse([read for read in self._reads if read.is_cache and not is_cache(read.node, changed)])

    def refuse_changes(self, after: Walk, changes: list[Change], trace: Callable[[], Any]) -> None:
        """Refuse each changed value, but only one for a container and what it holds.

        `trace` repeats the call, to find the line.
        """
        reported: dict[Place, Change] = {}
        for change in changes:
            place = change.place
            if len(reported) < _MAX_CHANGES and not any(
                place.path.startswith(f"{holder.path}.") for holder in reported
            ):
                reported[place] = change
        lines = _lines_that_change(after, list(reported), trace) if reported else {}
        for place, change in reported.items():
            if lines[place] or not RefusalScope.current().findings:
                note(*_cause(place, *change), lines[place])

    def _make_state(self, paths: list[str], walks: list[Walk]) -> None:
        for feature in self._tracer.features:
            feature.make_state(paths, walks)

    def _paths(self, read: Read) -> list[str]:
        return [path for path, (holder, _) in self._held_before.items() if holder is read.holder]

    def _make_state_or_refuse(self, reads: list[Read]) -> None:
        self._make_state([path for read in reads for path in self._paths(read)], [self._before])
        for read in reads:
            self._refuse_read(read)

    def _refuse_read(self, read: Read) -> None:
        path = next((path.rstrip("'") for path in self._paths(read)), None)
        note(
            f"the step reads {path or 'a tensor'}, which the previous call computed and which cannot be made state",
            "Make it a tensor before the first step, as a buffer of a module or under a name in state=, and update it "
            "in place. To keep statistics, return the value and add it up in your loop.",
            read.stack,
        )


def carried_gradients(results: list[Node]) -> list[tuple[Line, ...]]:
    """List the places at which the results come to depend on a gradient that was in `.grad` when the call began."""
    nodes = g.ancestors(results)
    carried = (node for node in nodes if node.target == g.CARRIED and node.args[1] == "gradient")
    return [
        next((reader for reader in nodes if node in reader.operands and reader.origin.stack), node).origin.stack
        for node in carried
    ]


def _cause(place: Place, old: Place | None, new: Place | None) -> tuple[str, str]:
    if generator_state(place.value):
        return (
            f"the step draws from {place.path}, and the program would repeat one draw forever",
            "Draw with torch.rand, torch.randn and their kin, or draw in your loop and pass the result as a tensor.",
        )
    what, values = f"the Python value {place.path}", ""
    if old and new and all(type(side.value) in (bool, int, float, str) for side in (old, new)):
        values = f" ({old.value!r}, then {new.value!r})"
    elif old and new and isinstance(new.value, dict):
        what = f"the set or the order of the keys of {place.path}"
    return (
        f"{what} changes from call to call{values}, and the program would freeze it",
        "Only numbers and tensors can be state. Use one of those, or keep it in your loop and pass a tensor.",
    )


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _LARGE_ARRAY


def _lines_that_change(walk: Walk, places: list[Place], trace: Callable[[], Any]) -> dict[Place, list[Line]]:
    """Trace one more call, line by line, and return the lines that are running when each value changes."""

    def look(place: Place) -> Any:
        if place.parent is None:
            return summary(place.value)
        return [summary(now.value) for now in walk.contents.of(place.parent) if now.label == place.label]

    # To sum up a large array at each line would take minutes.
    waiting = {place: look(place) for place in places if not _is_large(place.value)}
    blamed: dict[Place, list[Line]] = {place: [] for place in places}
    running: dict[FrameType, Line] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if not waiting or written_by(frame.f_code.co_filename) == "framework":
            return None
        with torch_private.without_modes():
            for place in [place for place, start in waiting.items() if running and look(place) != start]:
                blamed[place].extend(running.values())
                del waiting[place]
        if event == "return":
            running.pop(frame, None)
        else:
            running[frame] = Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        return on_event

    debugger = sys.gettrace()
    sys.settrace(on_event)
    try:
        with contextlib.suppress(ExportError), RefusalScope(apart=True):
            trace()
    finally:
        sys.settrace(debugger)
    return blamed
