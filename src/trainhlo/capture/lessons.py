"""Keeps what one attempt to trace a step has learnt for the next. A plain step teaches nothing, and needs just one."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from trainhlo.aten.fake_kernels import FakeKernels
from trainhlo.capture.bytecode import Statement


class TraceAgain(BaseException):
    """Ends an attempt that has learnt something."""


class Need(enum.Enum):
    """A slower way to trace, which some steps turn out to need."""

    CALL_PATHS = enum.auto()  # a whole call for each side of a branch
    REAL_LEFTOVERS = enum.auto()  # a library keeps tensors of one attempt, and hands them to the next
    TRACED_SIZES = enum.auto()  # stand-ins for the functions that may be given a selection's length
    NO_GRADIENT_JOINS = enum.auto()  # a call for each side of each statement that yields a tensor with a gradient
    NO_JOINS = enum.auto()  # and of every statement


@dataclass
class Lessons:
    """Each field only ever grows or turns one way, so the attempts come to an end. See also `Step.variables`."""

    varying: set[str] = field(default_factory=set)  # state that the step changes, so that it may not be pinned
    floats: set[str] = field(default_factory=set)  # numbers of an optimizer that need float64
    conversions: set[CodeType] = field(default_factory=set)  # code that calls float(), int() or len() on what varies
    statements: set[Statement] = field(default_factory=set)  # those that branch on data
    with_copies: set[Statement] = field(default_factory=set)  # those that write in place to what autograd tracks
    unjoinable: set[Statement] = field(default_factory=set)  # those whose sides leave Python too unlike
    gradient_companies: dict[str, str] = field(default_factory=dict)  # the first gradient that exists whenever it does
    needs: set[Need] = field(default_factory=set)
    kernels: FakeKernels = field(default_factory=FakeKernels)  # with the shapes that they have found
    is_due: bool = False  # a `TraceAgain` is on its way, or the step has caught it

    def learn(self, lessons: set[Any], *items: Any) -> None:
        """Add items to one of the fields and, if any is new, end the attempt."""
        if not lessons.issuperset(items):
            lessons.update(items)
            self.trace_again()

    def trace_again(self) -> NoReturn:
        self.is_due = True
        raise TraceAgain
