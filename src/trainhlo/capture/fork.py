"""Goes through every way in which some code can branch, by running it again and again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, call_stack, refuse
from trainhlo.capture.bytecode import Statement

T = TypeVar("T")
Answers = tuple[tuple[Node, bool], ...]  # a *path*: the conditions that one run has asked for, with their answers

MAX_CALL_PATHS, MAX_STATEMENT_PATHS = 64, 512
TOO_MANY = "the step's branches on data give more than"


class Fork:
    """The paths through one statement or, if that is None, through a whole call. True sides come first."""

    def __init__(self, statement: Statement | None = None) -> None:
        self.statement = statement
        self.answers: dict[Node, bool] = {}  # of the present run
        self._script: list[tuple[Node, bool]] = []  # how the present run must begin
        self._limit = MAX_STATEMENT_PATHS if statement else MAX_CALL_PATHS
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
                    f"{TOO_MANY} {self._limit} paths, which it must be traced through one by one",
                    "A loop must have a fixed length. For a branch, use torch.where, or let both sides leave the same "
                    "Python objects behind, so that only tensors and numbers differ.",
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

    def _refuse_other_question(self) -> None:
        refuse(
            "two calls of the step branch on different things, so it depends on something outside its state and batch",
            "Pass what changes as a tensor argument.",
            self._asked_at,
        )


def folded(paths: Sequence[tuple[Answers, T]], join: Callable[[Node, T, T], T], depth: int = 0) -> T:
    """Make one result of those of several paths, with `join(condition, if true, if false)` at each branch."""
    while len(paths) > 1:
        condition = paths[0][0][depth][0]
        sides = [[path for path in paths if path[0][depth][1] is answer] for answer in (True, False)]
        depth += 1
        if all(sides):  # or else one side only raises
            return join(condition, folded(sides[0], join, depth), folded(sides[1], join, depth))
    return paths[0][1]
