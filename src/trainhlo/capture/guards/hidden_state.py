"""Refuses what one call leaves for the next outside the state: Python values, tensors and gradients."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, owner
from trainhlo.capture.session import Session, Trace
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager.heap_walk import Found, Reach, summary
from trainhlo.eager.naming import SCHEDULER_WAY_OUT
from trainhlo.errors import ExportError


def trace_next(session: Session, previous: Trace) -> Trace:
    """Traces one more call. It must leave Python's state as the previous one did, or no later call is like it."""
    tracer, step = session.tracer, session.step
    session.variables.rewind()
    before = Reach(step.function, step.objects)
    held_before = _held_values(session, before)
    gradients = session.gradient_storages()
    changed = {variable.node for variable, node in previous.state.items() if node is not variable.node}
    changed |= {*session.inputs, tracer.rng}
    reads: list[tuple[Any, Node, bool, Any]] = []

    def read(node: Node, holder: Any) -> Node:
        # What follows from constants and frozen weights alone is a cache: the program computes it again.
        is_cache = node.is_constant or not any(
            each in changed or each.target == g.CARRIED for each in g.ancestors([node])
        )
        if not is_cache and type(holder) is Storage and holder in gradients:
            return session.graph.add(g.CARRIED, (node, "gradient"), node.meta)  # harmless if nothing comes of it
        reads.append((holder, node, is_cache, session.graph.origin.stack))
        return node if is_cache else session.graph.add(g.CARRIED, (node, "value"), node.meta)

    tracer.read_left_over = read
    lasting = session.variables.lasting_storages()
    for storage in tracer.memory.storages.values():
        if storage not in lasting:
            storage.written_at = None
            storage.on_read = lambda left: tracer.left_over(left.value, left)
    try:
        trace = session.trace()
    finally:
        # A stale value often leads to another refusal further on. It is the cause, so it comes first.
        for holder, _, is_cache, stack in reads:
            if not is_cache:
                raise _carried_value(session, _path_of(holder, held_before), stack) from None
    session.variables.rewind()
    after = Reach(step.function, step.objects)
    if changes := after.changes(before):
        raise _changed_python_state(session, after, changes)
    held_after = _held_values(session, after)
    for holder, node, _, stack in reads:
        paths = [path for path, (each, _) in held_before.items() if each is holder]
        moved_on = any(held_after.get(path, (None, None))[1] is not node for path in paths)
        if moved_on or (type(holder) is Storage and holder.value is not node):
            raise _carried_value(session, _path_of(holder, held_before), stack)
    return trace


def check_gradients(session: Session, results: list[Node]) -> None:
    nodes = g.ancestors(results)
    for node in nodes:
        if node.target == g.CARRIED:
            reader = next((each for each in nodes if node in each.operands and each.origin.stack), node)
            raise session.fail(
                "the step uses gradients that an earlier call left in .grad",
                "Call optimizer.zero_grad() in the step, before backward() or after step(). "
                "To accumulate, loop over the micro-batches inside one step.",
                reader.origin.stack,
            )


def _held_values(session: Session, reach: Reach) -> dict[str, tuple[Any, Node]]:
    """By path: the storage or the Number that is there, and its value."""
    held: dict[str, tuple[Any, Node]] = {}
    for path, (_, found) in reach.places.items():
        if type(found.value) is Number:
            held[path] = (found.value, found.value.raw_node)
        elif isinstance(found.value, torch_private.FakeTensor) and session.tracer.memory.knows(found.value):
            storage = session.tracer.memory.storage(found.value)
            held[path] = (storage, storage.value)
    return held


def _path_of(holder: Any, held: dict[str, tuple[Any, Node]]) -> str | None:
    return next((path.rstrip("'") for path, (each, _) in held.items() if each is holder), None)


def _carried_value(session: Session, path: str | None, stack: Any) -> ExportError:
    return session.fail(
        f"the step reads {path or 'a tensor'}, which the previous call computed and which is not part of the state",
        "Make it a tensor before the first step, as a buffer of a module or under a name in state=, and update it "
        "in place. To keep statistics, return the value and add it up in your loop.",
        stack,
    )


def _changed_python_state(
    session: Session, after: Reach, changes: list[tuple[Found | None, Found | None]]
) -> ExportError:
    def lineage(found: Found | None) -> Iterator[Any]:
        while found is not None:
            yield found.value
            found = found.parent

    def is_schedule(change: tuple[Found | None, Found | None]) -> bool:
        return any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in lineage(change[1]))

    old, new = change = next(filter(is_schedule, changes), changes[0])
    found = new or old
    assert found is not None
    stack = _lines_that_change(session, after, found)
    if is_schedule(change):
        return session.fail(
            f"the step advances a scheduler ({found.path}), which runs on the host", SCHEDULER_WAY_OUT, stack
        )
    if isinstance(summary(found.value), bytes) and not isinstance(found.value, bytearray):
        return session.fail(
            f"the step draws from {found.path}, and the program would repeat one draw forever",
            "Draw with torch.rand, torch.randn and their kin, or draw in your loop and pass the result as a tensor.",
            stack,
        )
    shown = old and new and all(type(each.value) in (bool, int, float, str) for each in (old, new))
    values = f" ({old.value!r}, then {new.value!r})" if shown and old and new else ""
    return session.fail(
        f"the Python value {found.path} changes from call to call{values}, and the program would freeze it",
        "Keep it in a tensor that is part of the state, or keep it in your loop and pass it as a tensor argument.",
        stack,
    )


def _lines_that_change(session: Session, reach: Reach, found: Found) -> list[Line]:
    """Traces one more call, line by line, to see where a value changes."""
    parent = found.parent

    def look() -> Any:
        if parent is None:
            return summary(found.value)
        return [summary(child) for _, label, child in reach.children(parent.value) if found.path.endswith(label)]

    start = look()
    blamed: list[Line] = []
    running: dict[FrameType, Line] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if blamed or owner(frame.f_code.co_filename) == "framework":
            return None
        with session.tracer.paused():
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
            session.trace()
    finally:
        sys.settrace(debugger)
    return blamed
