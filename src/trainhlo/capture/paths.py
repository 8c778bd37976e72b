"""Answers each branch on data, in a way that has every side traced in the end. A plain step has just one path.

A branch belongs to the innermost `Fork` that is open. There is one around the whole call. `features/branches/` opens
one around each statement that branches, so that its sides are joined on the spot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from trainhlo.aten import graph as g
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Code, Line, call_stack, refuse
from trainhlo.capture.feature import Feature
from trainhlo.objects.attempts import Attempts

T = TypeVar("T")
Answers = tuple[tuple[Node, bool], ...]  # a *path*: the conditions that one run has asked for, with their answers

MAX_CALL_PATHS = 64


class Fork:
    """The paths through a statement or a whole call, which is run once for each. True sides come first."""

    def __init__(self, limit: int = MAX_CALL_PATHS) -> None:
        self.answers: dict[Node, bool] = {}  # of the present run
        self._script: list[tuple[Node, bool]] = []  # how the present run must begin
        self._limit = limit
        self._paths = 1  # those that were run, and those that are known to come
        self._asked_at: Sequence[Line] = ()

    def answer(self, condition: Node) -> bool:
        if len(self.answers) < len(self._script):
            asked, answer = self._script[len(self.answers)]
            if asked is not condition:
                self._refuse_other_question()
        else:
            answer, self._paths, self._asked_at = True, self._paths + 1, call_stack()[0]
            if self._paths > self._limit:
                refuse(
                    f"the step's branches on data give more than {self._limit} paths, which it must be traced through "
                    "one by one",
                    "A loop must have a fixed length. For a branch, use torch.where, or let both sides leave the same "
                    "Python objects behind, so that only tensors and numbers differ.",
                    code=Code.TOO_MANY_PATHS,
                )
        self.answers[condition] = answer
        return answer

    def finish_run(self) -> tuple[Answers, bool]:
        """Return the path that has just been run, and whether another run is needed."""
        path = tuple(self.answers.items())
        if len(path) < len(self._script):
            self._refuse_other_question()
        turn = max((index for index, (_, answer) in enumerate(path) if answer), default=None)
        self._script, self.answers = [] if turn is None else [*path[:turn], (path[turn][0], False)], {}
        return path, turn is not None

    def _refuse_other_question(self) -> NoReturn:
        refuse(
            "two calls of the step branch on different things, so it depends on something outside its state and batch",
            "Pass what changes as a tensor argument.",
            self._asked_at,
        )


@dataclass
class Branching:
    """What earlier attempts have seen."""

    has_branches: bool = False
    has_call_paths: bool = False  # then each stage needs a snapshot to come back to


class Paths:
    """The open forks of the present call."""

    def __init__(self, attempts: Attempts, features: Sequence[Feature]) -> None:
        self._attempts, self._features, self.seen = attempts, features, attempts.memory(Branching)
        self.forks: list[Fork] = []
        self.conditions: set[Node] = set()  # of all branches so far
        self.asked_at: tuple[Line, ...] = ()  # the latest branch

    def known(self) -> dict[Node, bool]:
        """Return the answers that have led to the present place."""
        return {condition: answer for fork in self.forks for condition, answer in fork.answers.items()}

    def answer_so_far(self, condition: Node) -> bool | None:
        condition, value = g.without_negation(condition)
        answer = self.known().get(condition)
        return None if answer is None else answer is value

    def decide(self, condition: Node) -> bool:
        """Return the value of a boolean scalar on the present path."""
        if (answer := self.answer_so_far(condition)) is not None:
            return answer
        for feature in self._features:
            feature.before_branch()
        self.seen.has_branches = True
        if len(self.forks) == 1 and not self.seen.has_call_paths:
            self.seen.has_call_paths = True
            self._attempts.trace_again("a branch needs a whole call for each side")
        condition, value = g.without_negation(condition)
        self.conditions.add(condition)
        self.asked_at = call_stack()[0]
        return self.forks[-1].answer(condition) is value


def folded(paths: Sequence[tuple[Answers, T]], join: Callable[[Node, T, T], T], depth: int = 0) -> T:
    """Make one result of those of several paths, with `join(condition, if true, if false)` at each branch."""
    while len(paths) > 1:
        condition = paths[0][0][depth][0]
        sides = [[path for path in paths if path[0][depth][1] is answer] for answer in (True, False)]
        depth += 1
        if all(sides):  # or else one side only raises
            return join(condition, folded(sides[0], join, depth), folded(sides[1], join, depth))
    return paths[0][1]
