"""Refuses a step that works on tensors in another thread, where tracing does not see it, or that uses a queue."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.queues
import queue
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.source import call_stack, refuse, written_by
from trainhlo.capture.position import Position
from trainhlo.objects.place import cell_value
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.usage import THREAD_WAY_OUT

_PATIENCE = 1.0  # seconds for the threads that a call has started and not waited for
_LEAK = "the step hands another thread a number that only exists when the program runs"
_IN_THE_LOOP = "The program would not do that. Return the value from the step, and log it or hand it over in your loop."


class ThreadGuard:
    """Notes where a step hands work to another thread. That thread works on the real tensors, so they are kept."""

    def __init__(self, snapshot: Snapshot, position: Position) -> None:
        self._position, self._has_helper = position, False
        self._snapshot, self._usage = snapshot, snapshot.walk.usage
        self._lasting = {id(place.value): place.path for place in snapshot.walk.objects}
        self._started: list[threading.Thread] = []

    def replacements(self) -> list[Replacement]:
        # Events, semaphores, barriers and queues all wake a thread through a condition.
        wakers = ((threading.Thread, "start"), (threading.Condition, "notify"), (ThreadPoolExecutor, "submit"))
        takers = ((queue.Queue, "get"), (multiprocessing.queues.Queue, "get"))
        givers = (
            (queue.Queue, "put"),
            (multiprocessing.queues.Queue, "put"),
            (multiprocessing.queues.SimpleQueue, "put"),
        )
        return [
            (cls, name, _preceded_by(notice, getattr(cls, name)))
            for methods, notice in ((wakers, self._hand_over), (takers, self._take), (givers, self._give))
            for cls, name in methods
        ]

    def _hand_over(self, waker: Any, given: Any) -> None:
        if not isinstance(waker, threading.Condition):
            self._give(waker, given)
            self._has_helper = True
        caller: Any = sys._getframe()
        while caller is not None and written_by(caller.f_code.co_filename) == "framework":
            caller = caller.f_back
        if caller is None or written_by(caller.f_code.co_filename) != "user":
            return  # such as a progress bar's or a notebook's own thread
        if isinstance(waker, threading.Thread):
            self._started.append(waker)
        if self._usage.handed_over_at is None:
            self._usage.handed_over_at = call_stack()[0]
            with torch_private.without_modes():
                self._snapshot.keep_values((place.value, None) for place in self._snapshot.walk.tensors())

    def _give(self, receiver: Any, given: Any) -> None:
        """Refuse work for a worker that outlives the export, and a traced number for any other thread."""
        if id(receiver) in self._lasting and not isinstance(receiver, threading.Thread):
            refuse(f"the step hands something to another thread ({self._lasting[id(receiver)]})", _IN_THE_LOOP)
        if _holds_number([given, vars(receiver)]):
            refuse(_LEAK, _IN_THE_LOOP)

    def _take(self, source: Any, _: Any) -> None:
        if id(source) in self._lasting:
            refuse(
                f"the step takes from a queue ({self._lasting[id(source)]}), which the program would not do",
                "Take the item in your loop, and pass it as an argument.",
            )

    def check(self) -> None:
        """Refuse the call that has just ended if another thread has written to a tensor for it."""
        for thread in self._started[-8:]:
            with contextlib.suppress(RuntimeError):  # it failed to start
                thread.join(_PATIENCE / len(self._started))
        self._started.clear()
        has_helper, self._has_helper = self._has_helper or self._usage.handed_over_at is not None, False
        if has_helper and self._position.has_visitor:  # which got a plain number, and the step may use its answer
            refuse(_LEAK, _IN_THE_LOOP, self._usage.handed_over_at or ())
        if changed := self._snapshot.overwritten():
            refuse(
                f"the step has another thread change {changed[0].path}",
                THREAD_WAY_OUT,
                self._usage.handed_over_at or (),
            )


def _holds_number(value: Any, depth: int = 5) -> bool:
    """Return whether a traced number is among some arguments, in their containers, or in a function's closure."""
    if isinstance(value, SymbolicNumber) or not depth:
        return isinstance(value, SymbolicNumber)
    if isinstance(value, types.FunctionType):
        parts: Any = [*map(cell_value, value.__closure__ or ()), value.__defaults__]
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    else:
        parts = container.items.values() if (container := tree.open_container(value)) else ()
    return any(_holds_number(part, depth - 1) for part in parts)


def _preceded_by(notice: Callable[[Any, Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def noticed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        notice(self, (args, kwargs))
        return method(self, *args, **kwargs)

    return noticed
