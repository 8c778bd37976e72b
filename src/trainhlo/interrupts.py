"""Lets Ctrl-C wait for a place at which it does no harm.

An export changes the user's objects and PyTorch's settings, and puts them back as it leaves its `with` blocks. An
exception in the midst of that would leave half of it undone. One in a callback from C++ is lost, or ends the process.
And one that follows a runtime's call would drop the new state, when the old one is gone.
"""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_TIDYING = {"__enter__", "__exit__", "enter_context", "put_back", "to_the_end"}
_waiting: list[Callable[[], object]] = []  # the handler's call, for a Ctrl-C that has not been acted on


def safely_interruptible(work: Callable[[], T], is_safe_in: Callable[[str], bool] = lambda file: False) -> T:
    """Return `work()`. Ctrl-C stops it at its next `check`, or at once in a safe file or when pressed again."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        return work()

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        is_urgent = bool(_waiting) or (frame is not None and is_safe_in(frame.f_code.co_filename))
        _waiting[:] = [lambda: usual(number, None)]
        if is_urgent:
            check()

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        return work()
    finally:
        signal.signal(signal.SIGINT, usual)
        if _waiting:
            _waiting.pop()()


def to_the_end(work: Callable[[], T]) -> T:
    """Return `work()`, within `safely_interruptible`. Even a second Ctrl-C waits for it."""
    return work()


def check() -> None:
    """Act on a Ctrl-C that waits, unless a `with` block is being entered or left."""
    if not _waiting or threading.current_thread() is not threading.main_thread():
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not safely_interruptible.__code__:
        if frame.f_code.co_name in _TIDYING:
            return
        frame = frame.f_back
    _waiting.pop()()
