"""Runs a statement that branches on data once for each of its paths, within one traced call, and joins the results.

When the statement has ended, what it did is noted and undone, and its frame is sent back to its first line, as a
debugger's "jump" does. After the last path, each thing that any path has changed gets a select between its values.
So a call is traced once however many branches it has. If the paths leave Python too unlike for that, the next attempt
tries the statement around this one, and at last whole calls.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

from trainhlo.capture.bytecode import Statement, flow_of
from trainhlo.capture.fork import Answers, Fork
from trainhlo.capture.lessons import Need
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches.effects import Effects, Outcome
from trainhlo.features.branches.values import Joiner, Unjoinable
from trainhlo.objects.step import Step
from trainhlo.objects.usage import calls_reported


class _Running:
    """A statement that has begun in a frame."""

    def __init__(self, frame: FrameType, statement: Statement, effects: Effects) -> None:
        self.frame, self.statement, self.effects = frame, statement, effects
        self.fork = Fork(statement)
        self.paths: list[tuple[Answers, Outcome]] = []


class Statements:
    """Follows the frames that have a statement which is known to branch."""

    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer, self._lessons = step, tracer, tracer.lessons
        self._running: list[_Running] = []
        self._by_code: dict[CodeType, list[Statement]] = collections.defaultdict(list)
        joinable = () if Need.NO_JOINS in self._lessons.needs else self._lessons.statements - self._lessons.unjoinable
        for statement in sorted(joinable, key=lambda each: (-len(each.names), -each.end)):  # outer ones first
            self._by_code[statement.code].append(statement)
        self._names = {code.co_name for code in self._by_code}  # quicker to look up than code

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Wrap one traced call."""

        def follow(frame: FrameType) -> Callable[..., Any] | None:
            is_known = frame.f_code.co_name in self._names and frame.f_code in self._by_code
            return self._on_event if is_known else None

        self._running = []
        with calls_reported(follow) if self._by_code else contextlib.nullcontext():
            yield

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
        if event == "return" or (event == "exception" and not _ends_a_loop(frame, argument[0])):
            # An exception takes a way that the statement's edges do not show, also if the frame catches it.
            for running in reversed([each for each in self._running if each.frame is frame]):
                self._abandon(running)
        elif event == "line":
            self._on_line(frame)
        return self._on_event

    def _on_line(self, frame: FrameType) -> None:
        offset = frame.f_lasti
        own = [each for each in self._running if each.frame is frame]
        ending = [each for each in own if each.statement.end == offset]
        if not ending and all(each.start != offset for each in self._by_code[frame.f_code]):
            return
        variables = dict(frame.f_locals)
        for running in reversed(ending):
            if running is not self._running[-1]:
                self._give_up(running.statement)
            if self._end_path(running, variables):
                offset = self._jump(frame, running.statement)
                break
        for statement in self._by_code[frame.f_code]:
            if statement.start == offset and not any(
                x.frame is frame and x.statement == statement for x in self._running
            ):
                self._begin(frame, statement, variables)
        # Last and at once: before Python 3.13, each look at `f_locals` forgets what was written to it.
        current = frame.f_locals
        for name, value in variables.items():
            if name not in current or current[name] is not value:
                current[name] = value

    def _begin(self, frame: FrameType, statement: Statement, variables: dict[str, Any]) -> None:
        joiner = Joiner(self._tracer, self._step.usage, functools.partial(self._give_up, statement))
        effects = Effects(self._step, self._tracer, joiner, statement, frame.f_globals, variables)
        self._running.append(running := _Running(frame, statement, effects))
        self._tracer.decisions.forks.append(running.fork)

    def _end_path(self, running: _Running, variables: dict[str, Any]) -> bool:
        """Take note of a path's outcome. Return whether the statement must run again."""
        path, is_unfinished = running.fork.finish_run()
        try:
            if path:
                running.paths.append((path, running.effects.undo(variables)))
            if is_unfinished:
                running.effects.begin_path(variables)
                return True
            self._close(running)
            if path:
                running.effects.join(running.paths, variables)
        except Unjoinable:
            self._give_up(running.statement)
        return False

    def _close(self, running: _Running) -> None:
        self._running.pop()
        self._tracer.decisions.forks.pop()
        running.effects.close()

    def _abandon(self, running: _Running) -> None:
        if (running.paths or running.fork.answers) and not self._lessons.is_due:
            self._give_up(running.statement)
        self._close(running)

    def _jump(self, frame: FrameType, statement: Statement) -> int:
        with warnings.catch_warnings(), contextlib.suppress(ValueError):
            warnings.filterwarnings("ignore", "assigning None to")  # Python 3.12 does so to unbound variables
            frame.f_lineno = statement.line  # type: ignore[misc]
        if frame.f_lasti != statement.start:
            self._give_up(statement)
        return statement.start

    def _give_up(self, statement: Statement) -> NoReturn:
        self._lessons.unjoinable.add(statement)
        self._lessons.trace_again()


def _ends_a_loop(frame: FrameType, exception: type) -> bool:
    return exception is StopIteration and flow_of(frame.f_code).instruction(frame.f_lasti).opname in (
        "FOR_ITER",
        "END_FOR",
    )
