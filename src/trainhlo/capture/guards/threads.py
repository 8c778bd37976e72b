"""Refuses a step that works on tensors in another thread, where tracing does not see it, or that takes from a queue."""

from __future__ import annotations

import contextlib
import multiprocessing.queues
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainhlo.aten import torch_private
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.source import call_stack, refuse, written_by
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.usage import THREAD_WAY_OUT

_PATIENCE = 1.0  # seconds for the threads that a call has started and not waited for


class ThreadGuard:
    """Notes where a step hands work to another thread. That thread works on the real tensors, so they are kept."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._usage = snapshot, snapshot.heap.usage
        self._lasting = {id(found.value): found.path for found in snapshot.heap.found}
        self._started: list[threading.Thread] = []

    def replacements(self) -> list[Replacement]:
        # Events, semaphores, barriers and queues all wake a thread through a condition.
        wakers = ((threading.Thread, "start"), (threading.Condition, "notify"), (ThreadPoolExecutor, "submit"))
        takers = ((queue.Queue, "get"), (multiprocessing.queues.Queue, "get"))
        return [
            (cls, name, _preceded_by(notice, getattr(cls, name)))
            for methods, notice in ((wakers, self._hand_over), (takers, self._take))
            for cls, name in methods
        ]

    def _hand_over(self, waker: Any) -> None:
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
                self._snapshot.keep_values((found.value, None) for found in self._snapshot.heap.tensors())

    def _take(self, source: Any) -> None:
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
        if changed := self._snapshot.overwritten():
            refuse(
                f"the step has another thread change {changed[0].path}",
                THREAD_WAY_OUT,
                self._usage.handed_over_at or (),
            )


def _preceded_by(notice: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def noticed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        notice(self)
        return method(self, *args, **kwargs)

    return noticed
