"""Answers each branch on data, in a way that has every side traced in the end.

A branch belongs to the innermost `Fork` that is open. `branches/statements.py` opens one around each statement that
is known to branch, so that its sides are joined on the spot. The session has one around the whole call, for the rest.
"""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, call_stack, calling_frame, is_ours, own_line, refuse, step_frames, written_by
from trainhlo.capture.bytecode import flow_of, statement_around
from trainhlo.capture.fork import Fork
from trainhlo.capture.lessons import Lessons, Need


class Check(NamedTuple):
    """A place where the step stops in eager PyTorch, and where the program must say so."""

    fails: Node
    message: str
    stands: bool = False  # for every call, also one that takes the checked result from a cache


class Decisions:
    """The open forks of the present call, and the checks that it has met."""

    def __init__(self, graph: g.Graph, lessons: Lessons) -> None:
        self._graph, self.lessons = graph, lessons
        self.forks: list[Fork] = []
        self.checks: dict[Node, Check] = {}  # by `fails`
        self._assumed: list[tuple[Node, bool]] = []
        self.conditions: set[Node] = set()  # of all branches so far
        self.asked_at: tuple[Line, ...] = ()  # the latest branch

    def begin_call(self, fork: Fork) -> None:
        self.forks, self.checks = [fork], {}

    def known(self) -> dict[Node, bool]:
        """Return the answers that have led to the present place."""
        return {condition: answer for fork in self.forks for condition, answer in fork.answers.items()}

    def truth(self, condition: Node) -> bool:
        """Answer a call of `__bool__`. If one side of the branch only raises, it becomes a check and is not run."""
        plain, value = g.without_negation(condition)
        if plain not in self.known() and (frame := calling_frame()) and not _may_compare_items(frame, condition):
            flow = flow_of(frame.f_code)
            if flow.ends_a_while_loop(frame.f_lasti):
                refuse(
                    "the length of this loop depends on data, and a program's is fixed",
                    "Run a fixed number of rounds, and keep the result of the last one that counts with torch.where.",
                )
            if (raising := flow.raising_side(frame.f_lasti)) and not _may_be_caught():
                statement = linecache.getline(frame.f_code.co_filename, raising[1]).strip()
                fails = condition if raising[0] else self._graph.negation(condition)
                self.check(fails, f"the step stops here ({statement or 'it raises'})")
                return not raising[0]
        return self.decide(plain) is value

    def check(
        self,
        fails: Node | None,
        cause: str,
        at: tuple[Line, ...] = (),
        may_stand: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        """Have the program raise `StepError` in the calls that come to this place while `fails` is true, or is None."""
        graph, never = self._graph, self._graph.full(False, g.BOOLEAN)
        fails = fails or graph.full(True, g.BOOLEAN)
        # Selects, so that what the check needs of a side is computed only when that side is taken.
        for condition, answer in reversed([*self.known().items(), *self._assumed]):
            fails = graph.select(condition, *((fails, never) if answer else (never, fails)))
        if fails not in self.checks:
            line = own_line(at or call_stack()[0])
            message = f"{line.short_file}:{line.number}: {cause}.\n  {line.portable()}" if line else f"{cause}."
            self.checks[fails] = Check(fails, message, may_stand(fails))

    @contextlib.contextmanager
    def assuming(self, condition: Node, answer: bool) -> Iterator[None]:
        """Have the checks inside the block count only where a condition has this value."""
        self._assumed.append((condition, answer))
        try:
            yield
        finally:
            self._assumed.pop()

    def decide(self, condition: Node) -> bool:
        """Return the value of a boolean scalar on the present path."""
        condition, value = g.without_negation(condition)
        if (answer := self.known().get(condition)) is None:
            self._open_fork()
            self.conditions.add(condition)
            self.asked_at = call_stack()[0]
            answer = self.forks[-1].answer(condition)
        return answer is value

    def _open_fork(self) -> None:
        """Make sure that the smallest statement that may be joined has its fork, if need be in the next attempt."""
        lessons = self.lessons
        for frame in () if Need.NO_JOINS in lessons.needs else _rewindable_frames():
            statement = statement_around(frame.f_code, frame.f_lasti)
            if statement and statement not in lessons.unjoinable:
                lessons.learn(lessons.statements, statement)
                break
        if len(self.forks) == 1:
            lessons.learn(lessons.needs, Need.CALL_PATHS)


def _rewindable_frames() -> Iterator[FrameType]:
    """Yield the step's frames from the inside out, except those that run below the dispatch mode."""
    frames = list(step_frames())
    below = max((i for i, frame in enumerate(frames) if frame.f_code.co_name == "__torch_dispatch__"), default=-1)
    return (frame for frame in frames[below + 1 :] if not is_ours(frame.f_code.co_filename))


def _may_compare_items(frame: FrameType, condition: Node) -> bool:
    """Return whether Python may be asking about two items of sequences that it compares, and not about the whole."""
    compared = condition.args[0] if condition.target is torch.ops.aten.view.default else condition
    is_equality = getattr(compared.target, "overloadpacket", None) is torch.ops.aten.eq
    return is_equality and flow_of(frame.f_code).instruction(frame.f_lasti).opname == "COMPARE_OP"


def _may_be_caught() -> bool:
    codes = (frame.f_code for frame in step_frames())
    return any(written_by(code.co_filename) != "framework" and flow_of(code).may_catch for code in codes)
