"""Refuses a step that reads the clock or the system's entropy: the program would freeze the value."""

from __future__ import annotations

import datetime
import os
import random
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from trainhlo.aten.source import note, written_by
from trainhlo.objects.calls import Listener, is_importing
from trainhlo.objects.opaque import IN_THE_LOOP

_CLOCK, _ENTROPY = "the step reads the clock", "the step draws random numbers outside PyTorch"
_COUNTERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CALENDARS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_OF_TIME = {*(name + unit for name in _COUNTERS for unit in ("", "_ns")), *_CALENDARS}
_OF_DATES = {"now", "utcnow", "today"}
_PASS_THROUGH = ("random", "secrets", "uuid")  # modules that draw for their caller


class ClockGuard(Listener):
    """Hears the calls that the step's own code makes. Python's and PyTorch's may read the clock, as `logging` does."""

    function_names = ("seed",)
    builtin_names = frozenset((*_OF_TIME, *_OF_DATES, "urandom"))

    def __init__(self, before_value: Callable[[], None]) -> None:
        self._before_value = before_value

    def on_function(self, frame: FrameType) -> None:
        if frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self._note(frame, _ENTROPY)

    def on_builtin(self, caller: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        is_date = isinstance(owner, type) and issubclass(owner, datetime.date) and name in _OF_DATES
        if function is os.urandom or is_date or (owner is time and name in _OF_TIME):
            self._note(caller, _ENTROPY if function is os.urandom else _CLOCK)

    def _note(self, caller: Any, cause: str) -> None:
        while caller.f_back and _passes_through(caller):
            caller = caller.f_back
        if written_by(caller.f_code.co_filename) != "framework" and not is_importing(caller):
            self._before_value()  # the call may be one of `STAND_INS`
            note(cause, IN_THE_LOOP)


def _passes_through(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _PASS_THROUGH and written_by(frame.f_code.co_filename) == "framework"


def _unless_given(function: Callable[..., Any], position: int, cause: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if all(value is None for value in (*args[position:], *kwargs.values())):
            note(cause, IN_THE_LOOP)
        return function(*args, **kwargs)

    return call


# A listener does not see arguments, and these are harmless when they are given a time or a seed.
STAND_INS = {
    **{getattr(time, name): _unless_given(getattr(time, name), count, _CLOCK) for name, count in _CALENDARS.items()},
    np.random.RandomState: _unless_given(np.random.RandomState, 0, _ENTROPY),
}
