"""Refuses what one call leaves for the next outside the state: Python values, tensors and gradients.

The program would freeze such a value. The guard traces a second call, and compares all that the step can reach
before and after it. A first call may fill caches, but a later one must leave Python's objects as it found them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, refuse, written_by
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.earlier_values import Read
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager.heap_walk import Found, HeapWalk, summary
from trainhlo.eager.naming import SCHEDULER_WAY_OUT
from trainhlo.eager.step_function import Step
from trainhlo.errors import ExportError


class HiddenStateGuard:
    """Watches one call that is not the first. Create it, and call `check`, while the state is rewound."""

    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer = step, tracer
        self._before = HeapWalk(step.function, step.objects)
        self._held_before = self._held_values(self._before)

    @contextlib.contextmanager
    def watching(self, changed: Collection[Node], rewound: Collection[Storage], first_walk: HeapWalk) -> Iterator[None]:
        """Refuse if the call inside the block reads an earlier call's value that depends on the `changed` inputs."""
        tracer = self._tracer
        leaves = [found.value for found in first_walk.tensors() if found.value.is_leaf]
        leaves += tracer.real_tensors.leaves.values()
        gradients = {tracer.storage_of(leaf.grad) for leaf in leaves if leaf.grad is not None}
        left_over = [storage for storage in tracer.memory.storages.values() if storage not in rewound]
        tracer.earlier_values.watch(left_over, changed, gradients)
        try:
            yield
        finally:
            # A stale value often leads to another refusal further on. It is the cause, so it comes first.
            for read in tracer.earlier_values.reads:
                if not read.is_cache:
                    self._refuse_read(read)

    def check(self, trace: Callable[[], Any]) -> None:
        """Refuse if the call changed a Python value or a cache. `trace` repeats the call, to find the line."""
        after = HeapWalk(self._step.function, self._step.objects)
        if changes := after.changes(self._before):
            _refuse_change(after, changes, trace)
        held_after = self._held_values(after)
        for read in self._tracer.earlier_values.reads:
            moved_on = any(held_after.get(path, (None, None))[1] is not read.node for path in self._paths(read))
            if moved_on or (type(read.holder) is Storage and read.holder.value is not read.node):
                self._refuse_read(read)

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

    def _refuse_read(self, read: Read) -> NoReturn:
        path = next((path.rstrip("'") for path in self._paths(read)), None)
        refuse(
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
            refuse(
                "the step uses gradients that an earlier call left in .grad",
                "Call optimizer.zero_grad() in the step, before backward() or after step(). "
                "To accumulate, loop over the micro-batches inside one step.",
                reader.origin.stack,
            )


def _refuse_change(
    after: HeapWalk, changes: list[tuple[Found | None, Found | None]], trace: Callable[[], Any]
) -> NoReturn:
    def lineage(found: Found | None) -> Iterator[Any]:
        while found is not None:
            yield found.value
            found = found.parent

    def is_schedule(change: tuple[Found | None, Found | None]) -> bool:
        return any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in lineage(change[1]))

    old, new = change = next(filter(is_schedule, changes), changes[0])
    found = new or old
    assert found is not None
    stack = _lines_that_change(after, found, trace)
    if is_schedule(change):
        refuse(f"the step advances a scheduler ({found.path}), which runs on the host", SCHEDULER_WAY_OUT, stack)
    if isinstance(summary(found.value), bytes) and not isinstance(found.value, bytearray):
        refuse(
            f"the step draws from {found.path}, and the program would repeat one draw forever",
            "Draw with torch.rand, torch.randn and their kin, or draw in your loop and pass the result as a tensor.",
            stack,
        )
    shown = old and new and all(type(each.value) in (bool, int, float, str) for each in (old, new))
    values = f" ({old.value!r}, then {new.value!r})" if shown and old and new else ""
    refuse(
        f"the Python value {found.path} changes from call to call{values}, and the program would freeze it",
        "Keep it in a tensor that is part of the state, or keep it in your loop and pass it as a tensor argument.",
        stack,
    )


def _lines_that_change(heap: HeapWalk, found: Found, trace: Callable[[], Any]) -> list[Line]:
    """Trace one more call, line by line, and return the lines that are running when a value changes."""
    parent = found.parent

    def look() -> Any:
        if parent is None:
            return summary(found.value)
        return [summary(child) for _, label, child in heap.children(parent.value) if found.path.endswith(label)]

    start = look()
    blamed: list[Line] = []
    running: dict[FrameType, Line] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if blamed or written_by(frame.f_code.co_filename) == "framework":
            return None
        with torch_private.without_modes():
            if running and look() != start:
                blamed.extend(running.values())
        if event == "return":
            running.pop(frame, None)
        else:
            running[frame] = Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        return on_event

    debugger = sys.gettrace()
    sys.settrace(on_event)
    try:
        with contextlib.suppress(ExportError):
            trace()
    finally:
        sys.settrace(debugger)
    return blamed
