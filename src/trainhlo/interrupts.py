"""Lets Ctrl-C wait until it can do no harm.

An export changes the user's objects and PyTorch's settings, and puts them back as it leaves its `with` blocks. An
exception in the midst of that would leave half of it undone.
"""

from __future__ import annotations

import _thread
import signal
import threading
from collections.abc import Callable
from time import sleep
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_TIDYING = {"__enter__", "__exit__", "__del__", "enter_context", "put_back"}
_RETRY_SECONDS = 0.002
_start_thread = _thread.start_new_thread  # before tracing guards it


def safely_interruptible(work: Callable[[], T]) -> T:
    """Return `work()`. Ctrl-C stops it anywhere, except while it enters or leaves a `with` block."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        return work()
    waiting = False

    def again() -> None:
        sleep(_RETRY_SECONDS)
        _thread.interrupt_main()

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal waiting
        if waiting := _is_tidying(frame):
            _start_thread(again, ())
        else:
            usual(number, frame)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        return work()
    finally:
        try:
            while waiting:
                sleep(_RETRY_SECONDS)
        finally:
            signal.signal(signal.SIGINT, usual)


def _is_tidying(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not safely_interruptible.__code__:
        if frame.f_code.co_name in _TIDYING:
            return True
        frame = frame.f_back
    return False
