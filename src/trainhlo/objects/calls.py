"""Reports the functions that a step calls. It is a profile function, so debuggers and coverage tools go on working."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, TypeVar

from trainhlo.aten.source import written_by
from trainhlo.objects.collector import collector_paused
from trainhlo.objects.place import Place

T = TypeVar("T")

# From CPython's C API.
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))


class Listener:
    """Hears of the calls on the step's thread. An exception that it raises comes out of the call that it has heard."""

    function_names: Collection[str] = ()
    builtin_names: Collection[str] = ()
    receivers: Mapping[int, Place] = {}  # by the ids of the objects

    def on_new_function(self, frame: FrameType) -> None:
        """Called before a Python function first runs in a call of the step."""

    def on_function(self, frame: FrameType) -> None:
        """Called before each run of a Python function that has one of the `function_names`."""

    def on_builtin(self, caller: FrameType, function: Any) -> None:
        """Called before a function written in C, if it has one of the `builtin_names` or is a method of `receivers`."""


class Calls:
    """The listeners of one export."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._seen: dict[int, CodeType] = {}  # by id, which is quicker than code's own hash

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Let a listener hear the calls of the step that begin inside the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def count_all_as_new(self) -> None:
        self._seen.clear()

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        """Wrap one call of the step."""
        listeners, seen = list(self._listeners), self._seen
        functions = {name for listener in listeners for name in listener.function_names}
        builtins = {name for listener in listeners for name in listener.builtin_names}
        receivers = {type(place.value) for listener in listeners for place in listener.receivers.values()}

        def on_event(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                if id(code := frame.f_code) not in seen:
                    seen[id(code)] = code
                    for listener in () if _is_generated_for_us(frame) else listeners:
                        listener.on_new_function(frame)
                if code.co_name in functions:
                    for listener in listeners:
                        if code.co_name in listener.function_names:
                            listener.on_function(frame)
            elif event == "c_call" and (function.__name__ in builtins or type(function.__self__) in receivers):
                for listener in listeners:
                    if function.__name__ in listener.builtin_names or id(function.__self__) in listener.receivers:
                        listener.on_builtin(frame, function)

        seen.clear()
        # The collector of older Pythons, as on Debian 12, reads freed memory under a profile function (issue 101975).
        with collector_paused(sys.version_info < (3, 11, 3)), profile_function(on_event):
            yield


def _is_generated_for_us(frame: FrameType) -> bool:
    """Return whether a function without a file, such as a dataclass's `__eq__`, belongs to the framework."""
    return frame.f_code.co_filename == "<string>" and written_by(frame.f_globals.get("__file__") or "") == "framework"


@contextlib.contextmanager
def profile_function(function: Callable[..., Any] | None) -> Iterator[None]:
    """Give this thread another profile function, or none, inside the block."""
    earlier: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(earlier if callable(earlier) else None)
        if hasattr(earlier, "enable"):  # cProfile's, before Python 3.12
            earlier.enable()


def unreported(function: Callable[..., T], *args: Any) -> T:
    """Call a function that runs none of the user's code, at less than half its cost under a profile function.

    To swap that function would have Python instrument all code anew. This hides the call from a debugger too, unless
    one is attached already.
    """
    if sys.gettrace() is not None:
        return function(*args)
    _suspend_tracing(thread := _this_thread())
    try:
        return function(*args)
    finally:
        _resume_tracing(thread)


def is_importing(frame: FrameType | None) -> bool:
    """Return whether a frame of the step runs for an import. The export itself may be part of another."""
    while frame is not None and frame.f_globals.get("__name__") != "trainhlo.objects.step":
        if frame.f_globals.get("__name__") in ("importlib._bootstrap", "_frozen_importlib"):
            return True
        frame = frame.f_back
    return False
