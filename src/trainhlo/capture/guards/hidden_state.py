"""Refuses what one call leaves for the next outside the state: Python values, tensors and gradients.

The program would freeze such a value. The guard traces a second call, and compares all that the step can reach
before and after it. A first call may fill caches, but a later one must leave Python's objects as it found them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, RefusalScope, note, written_by
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.earlier_values import Read
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager.heap_links import generator_state, summary
from trainhlo.eager.heap_walk import Found, HeapWalk
from trainhlo.eager.naming import SCHEDULER_WAY_OUT
from trainhlo.eager.step_function import Step
from trainhlo.errors import ExportError

_MAX_CHANGES = 8


class HiddenStateGuard:
    """Watches one call that is not the first. Create it, and call `check`, while the state is rewound."""

    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer = step, tracer
        self.before = step.walk()
        self._held_before = self._held_values(self.before)

    @contextlib.contextmanager
    def watching(self, changed: Collection[Node], rewound: Collection[Storage], first_walk: HeapWalk) -> Iterator[None]:
        """Refuse if the call inside the block reads an earlier call's value that depends on the `changed` inputs."""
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
            if stale := [read for read in tracer.earlier_values.reads if not read.is_cache]:
                del findings[count:]  # a stale value often leads to another refusal further on, and is its cause
                for read in stale:
                    self._refuse_read(read)

    def check(self, trace: Callable[[], Any]) -> None:
        """Refuse if the call changed a Python value or a cache. `trace` repeats the call, to find the line."""
        after = self._step.walk()
        changes = after.changes(self.before)
        held_after = self._held_values(after)
        for read in self._tracer.earlier_values.reads:
            moved_on = any(held_after.get(path, (None, None))[1] is not read.node for path in self._paths(read))
            if moved_on or (type(read.holder) is Storage and read.holder.value is not read.node):
                self._refuse_read(read)
        if changes:
            _refuse_changes(after, changes, trace)

    def _held_values(self, heap: HeapWalk) -> dict[str, tuple[Any, Node]]:
        """Map each path to the storage or the `Number` that is there, and its node."""
        held: dict[str, tuple[Any, Node]] = {}
        for path, (_, found) in heap.places.items():
            if type(found.value) is Number:
                held[path] = (found.value, found.value.raw_node)
            elif isinstance(found.value, torch_private.FakeTensor) and self._tracer.memory.knows(found.value):
                storage = self._tracer.memory.storage(found.value)
                held[path] = (storage, storage.value)
        return held

    def _paths(self, read: Read) -> list[str]:
        return [path for path, (holder, _) in self._held_before.items() if holder is read.holder]

    def _refuse_read(self, read: Read) -> None:
        path = next((path.rstrip("'") for path in self._paths(read)), None)
        note(
            f"the step reads {path or 'a tensor'}, which the previous call computed and which is not part of the state",
            "Make it a tensor before the first step, as a buffer of a module or under a name in state=, and update it "
            "in place. To keep statistics, return the value and add it up in your loop.",
            read.stack,
        )


def check_gradients(results: list[Node]) -> None:
    """Refuse if any of the results depends on a gradient that was in `.grad` when the call began."""
    nodes = g.ancestors(results)
    for node in nodes:
        if node.target == g.CARRIED:
            reader = next((each for each in nodes if node in each.operands and each.origin.stack), node)
            note(
                "the step uses gradients that an earlier call left in .grad",
                "Call optimizer.zero_grad() in the step, before backward() or after step(). "
                "To accumulate, loop over the micro-batches inside one step.",
                reader.origin.stack,
            )


Change = tuple[Found | None, Found | None]  # what was at a path before the call, and after it


def _refuse_changes(after: HeapWalk, changes: list[Change], trace: Callable[[], Any]) -> None:
    """Refuse each changed value, but only one for a container and what it holds."""
    reported: dict[Found, Change] = {}
    for change in sorted(changes, key=lambda change: not _is_schedule(change[1])):
        found = change[1] or change[0]
        assert found is not None
        if len(reported) < _MAX_CHANGES and not any(found.path.startswith(f"{each.path}.") for each in reported):
            reported[found] = change
    lines = _lines_that_change(after, list(reported), trace)
    for found, change in reported.items():
        if lines[found] or not RefusalScope.current().findings:
            note(*_cause(found, *change), lines[found])


def _is_schedule(found: Found | None) -> bool:
    holders = found.lineage() if found else ()
    return any(isinstance(each.value, torch.optim.lr_scheduler.LRScheduler) for each in holders)


def _cause(found: Found, old: Found | None, new: Found | None) -> tuple[str, str]:
    if _is_schedule(new):
        return f"the step advances a scheduler ({found.path}), which runs on the host", SCHEDULER_WAY_OUT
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
        "Keep it in a tensor that is part of the state, or keep it in your loop and pass it as a tensor argument.",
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

    debugger = sys.gettrace()
    sys.settrace(on_event)
    try:
        with contextlib.suppress(ExportError), RefusalScope(apart=True):
            trace()
    finally:
        sys.settrace(debugger)
    return blamed
