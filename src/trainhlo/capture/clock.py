"""Refuses a step that reads the clock, the system's entropy or an iterator: the program would freeze the value."""

from __future__ import annotations

import datetime
import os
import random
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from trainhlo.aten import per_thread
from trainhlo.aten.source import note, refuse, written_by
from trainhlo.capture.position import Position
from trainhlo.objects.walk import HeapWalk

_CLOCK, _ENTROPY = "the step reads the clock", "the step draws random numbers outside PyTorch"
_COUNTERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# These read the clock unless they are given more arguments than this.
_CALENDARS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_NUMPY_GENERATORS = ("RandomState", "SeedSequence", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_PASS_THROUGH = ("random", "secrets", "uuid", per_thread.__name__, __name__)  # modules that call for their caller
_WAY_OUT = "Do that in your loop, and pass what the step needs of it as a tensor argument."


def _guard(
    position: Position, original: Any, cause: str, applies: Callable[..., bool] = lambda *_, **__: True, how: Any = note
) -> Any:
    """Wrap a function so that it refuses the step if the user's own code calls it while `applies` holds."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        while caller.f_globals.get("__name__") in _PASS_THROUGH and caller.f_back:
            caller = caller.f_back
        if written_by(caller.f_code.co_filename) == "user" and position.is_in_step() and applies(*args, **kwargs):
            how(cause, _WAY_OUT)
        return original(*args, **kwargs)

    return guarded


def guarded_next(position: Position, heap: HeapWalk) -> Any:
    """Return a `next` that refuses to advance an iterator which outlives the call, such as a data loader's."""
    lasting = {id(found.value) for found in heap.found}
    cause = "the step advances an iterator, which the program would not do"
    return _guard(
        position, next, cause, lambda source, *_: id(source) in lasting, refuse
    )  # at once, or an item is lost


def replacements(position: Position) -> list[tuple[Any, str, Any]]:
    """List the guarded functions and classes to patch in while tracing, as (holder, attribute, replacement)."""

    def guarded(holder: Any, name: str, *how: Any) -> tuple[Any, str, Any]:
        return holder, name, _guard(position, getattr(holder, name), *how)

    def lacks_argument(index: int) -> Callable[..., bool]:
        return lambda *args, **kwargs: all(each is None for each in (*args[index:], *kwargs.values()))

    def without_now(cls: type) -> type:
        names = (name for name in ("now", "utcnow", "today") if hasattr(cls, name))
        return _passing_for(
            cls, cls, {name: staticmethod(_guard(position, getattr(cls, name), _CLOCK)) for name in names}
        )

    def only_seeded(cls: type) -> type:
        return _passing_for(cls, _guard(position, cls, _ENTROPY, lacks_argument(0)), {})

    counters = (name + unit for name in _COUNTERS for unit in ("", "_ns"))
    return [
        *(guarded(time, name, _CLOCK) for name in counters if hasattr(time, name)),
        *(guarded(time, name, _CLOCK, lacks_argument(index)) for name, index in _CALENDARS.items()),
        *((datetime, cls.__name__, without_now(cls)) for cls in (datetime.date, datetime.datetime)),
        guarded(os, "urandom", _ENTROPY),
        guarded(secrets, "randbits", _ENTROPY),
        *(guarded(random.SystemRandom, name, _ENTROPY) for name in ("random", "getrandbits", "randbytes")),
        guarded(random.Random, "seed", _ENTROPY, lambda _, a=None, version=2: a is None),
        guarded(np.random, "default_rng", _ENTROPY, lacks_argument(0)),
        *((np.random, name, only_seeded(getattr(np.random, name))) for name in _NUMPY_GENERATORS),
    ]


def _passing_for(cls: type, construct: Callable[..., Any], methods: dict[str, Any]) -> type:
    """Make a subclass that stands in for a built-in class, which cannot itself be patched."""

    class PassesFor(type):
        def __new__(metaclass, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
            if any(
                isinstance(base, metaclass) for base in bases
            ):  # a class that is defined meanwhile gets the real base
                return type(name, tuple(cls if base is stand_in else base for base in bases), members)
            return super().__new__(metaclass, name, bases, members)

        def __instancecheck__(self, instance: Any) -> bool:
            return isinstance(instance, cls)

        def __subclasscheck__(self, subclass: type) -> bool:
            return issubclass(subclass, cls)

        def __eq__(self, other: object) -> bool:
            return other is self or other is cls

        def __hash__(self) -> int:
            return hash(cls)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

    stand_in: type = PassesFor(cls.__name__, (cls,), methods)
    return stand_in
