"""Finds what one call leaves for the next outside the state: Python values, tensors and gradients.

The program would freeze such a value, so it is made state or, if it is no number and no tensor, refused. The guard
compares all that the step can reach before and after a call. A first call may fill caches.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, RefusalScope, note, written_by
from trainhlo.aten.storage import Storage
from trainhlo.capture.earlier_values import Read, is_cache
from trainhlo.capture.numbers import Number
from trainhlo.capture.tracer import Tracer
from trainhlo.errors import ExportError
from trainhlo.features.python_state.lifting import Lifter
from trainhlo.objects.links import generator_state, summary
from trainhlo.objects.step import Step
from trainhlo.objects.usage import trace_function
from trainhlo.objects.variables import is_number
from trainhlo.objects.walk import Found, HeapWalk

_MAX_CHANGES = 8


Held = dict[str, tuple[Any, Node]]  # by path: the storage or the `Number` that is there, and its node
Change = tuple[Found | None, Found | None]  # what was at a path before the call, and after it


def held_values(tracer: Tracer, heap: HeapWalk) -> Held:
    held: Held = {}
    for path, (_, found) in heap.places.items():
        if type(found.value) is Number:
            held[path] = (found.value, found.value.raw_node)
        elif isinstance(found.value, torch_private.FakeTensor) and tracer.memory.knows(found.value):
            storage = tracer.memory.storage(found.value)
            held[path] = (storage, storage.value)
    return held


class HiddenStateGuard:
    """Watches one call. `before` and `held` are from its beginning, with the state rewound."""

    def __init__(self, step: Step, tracer: Tracer, lifter: Lifter, before: HeapWalk, held: Held) -> None:
        self._step, self._tracer, self._lifter, self._before, self._held_before = step, tracer, lifter, before, held
        self._reads: list[Read] = []

    @property
    def read_paths(self) -> list[str]:
        """The paths of the values that the call has read from an earlier one."""
        return [path for read in self._reads for path in self._paths(read)]

    @contextlib.contextmanager
    def watching(self, changed: Collection[Node], rewound: Collection[Storage], first_walk: HeapWalk) -> Iterator[None]:
        """Notice if the call inside the block reads an earlier call's value that depends on the `changed` inputs."""
        tracer = self._tracer
        leaves = [found.value for found in first_walk.tensors() if found.value.is_leaf]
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
            if not tracer.lessons.is_due and (stale := [read for read in self._reads if not read.is_cache]):
                del findings[count:]  # a stale value often leads to another refusal further on, and is its cause
                self._lift_or_refuse(stale)

    def changes(self, after: HeapWalk, held: Held) -> list[Change]:
        """Make state of the numbers and caches that the call has changed, and list its other changes."""
        changes = after.changes(self._before)
        counted = {new for old, new in changes if old and new and is_number(old.value) and is_number(new.value)}
        paths = [path for path, (_, found) in after.places.items() if found in counted] if counted else []
        self._lifter.lift(paths, [self._before, after])

        def has_moved_on(read: Read) -> bool:
            is_rebound = any(held.get(path, (None, None))[1] is not read.node for path in self._paths(read))
            return is_rebound or (type(read.holder) is Storage and read.holder.value is not read.node)

        self._lift_or_refuse(list(filter(has_moved_on, self._reads)))
        return changes

    def check_caches(self, changed: Collection[Node]) -> None:
        """Look again at what passed for a cache, now that all paths have shown which inputs change."""
        self._lift_or_refuse([read for read in self._reads if read.is_cache and not is_cache(read.node, changed)])

    def refuse_changes(self, after: HeapWalk, changes: list[Change], trace: Callable[[], Any]) -> None:
        """Refuse each changed value, but only one for a container and what it holds.

        `trace` repeats the call, to find the line.
        """
        reported: dict[Found, Change] = {}
        for change in changes:
            found = change[1] or change[0]
            assert found is not None
            if len(reported) < _MAX_CHANGES and not any(found.path.startswith(f"{each.path}.") for each in reported):
                reported[found] = change
        lines = _lines_that_change(after, list(reported), trace) if reported else {}
        for found, change in reported.items():
            if lines[found] or not RefusalScope.current().findings:
                note(*_cause(found, *change), lines[found])

    def _paths(self, read: Read) -> list[str]:
        return [path for path, (holder, _) in self._held_before.items() if holder is read.holder]

    def _lift_or_refuse(self, reads: list[Read]) -> None:
        self._lifter.lift([path for read in reads for path in self._paths(read)], [self._before])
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
    return [next((x for x in nodes if node in x.operands and x.origin.stack), node).origin.stack for node in carried]


def _cause(found: Found, old: Found | None, new: Found | None) -> tuple[str, str]:
    if generator_state(found.value):
        return (
            f"the step draws from {found.path}, and the program would repeat one draw forever",
            "Draw with torch.rand, torch.randn and their kin, or draw in your loop and pass the result as a tensor.",
        )
    what, values = f"the Python value {found.path}", ""
    if old and new and all(type(each.value) in (bool, int, float, str) for each in (old, new)):
        values = f" ({old.value!r}, then {new.value!r})"
    elif old and new and isinstance(new.value, dict):
        what = f"the set or the order of the keys of {found.path}"
    return (
        f"{what} changes from call to call{values}, and the program would freeze it",
        "Only numbers and tensors can be state. Use one of those, or keep it in your loop and pass a tensor.",
    )


def _lines_that_change(heap: HeapWalk, places: list[Found], trace: Callable[[], Any]) -> dict[Found, list[Line]]:
    """Trace one more call, line by line, and return the lines that are running when each value changes."""

    def look(found: Found) -> Any:
        if found.parent is None:
            return summary(found.value)
        return [summary(link.value) for link in heap.links.of(found.parent.value) if link.label == found.link.label]

    waiting = {found: look(found) for found in places}
    blamed: dict[Found, list[Line]] = {found: [] for found in places}
    running: dict[FrameType, Line] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if not waiting or written_by(frame.f_code.co_filename) == "framework":
            return None
        with torch_private.without_modes():
            for found in [found for found, start in waiting.items() if running and look(found) != start]:
                blamed[found].extend(running.values())
                del waiting[found]
        if event == "return":
            running.pop(frame, None)
        else:
            running[frame] = Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        return on_event

    with trace_function(on_event), contextlib.suppress(ExportError), RefusalScope(apart=True):
        trace()
    return blamed
