"""Runs a statement that branches on data once for each of its paths, within one traced call, and joins the results.

`features/rewriting/` puts a loop around the statement. After each round, what the path did is noted and undone. After
the last, each thing that any path has changed gets a select between its values. So a call is traced once however many
branches it has. If the paths leave Python too unlike for that, the next attempt tries the statement that has called
this function, and at last whole calls.
"""

from __future__ import annotations

import ast
import functools
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.paths import Answers, Fork
from trainhlo.capture.session import Session
from trainhlo.features.branches.effects import Effects, Outcome
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.branches.values import Joiner, Unjoinable, Unjoined
from trainhlo.features.rewriting.functions import Rewriting, rewritable_frames
from trainhlo.features.rewriting.sites import Site, ends_a_while_loop, sites_around
from trainhlo.features.rewriting.source import final_raise
from trainhlo.objects.calls import unreported
from trainhlo.objects.place import UNSET

MAX_PATHS = 512  # through one statement
# A joined value can do less than either of its sides.
_APART = "with a whole call for each side of each branch"


@dataclass
class _Sites:
    """What earlier attempts have found."""

    branching: set[Site] = field(default_factory=set)
    with_copies: set[Site] = field(default_factory=set)  # those that write in place to what autograd tracks
    unjoinable: set[Site] = field(default_factory=set)  # those whose sides leave Python too unlike
    making_slots: set[Site] = field(default_factory=set)  # those of them on whose one side an optimizer first runs
    # Those whose length a branch decides. Traced apart, one that also branches inside would be unrolled without end.
    open_loops: set[ast.While] = field(default_factory=set)


class Statements(Feature):
    """Finds the site of each branch."""

    def __init__(self, session: Session, rewriting: Rewriting, gradients: Gradients) -> None:
        self.session, self.rewriting, self.gradients = session, rewriting, gradients
        self._attempts, self.sites = session.step.attempts, session.step.attempts.memory(_Sites)
        self._joins = not self._attempts.has_fallen_back(_APART)
        rewriting.sites = frozenset(self.sites.branching - self.sites.unjoinable if self._joins else ())
        rewriting.fork, rewriting.read = functools.partial(_Running, self), self._read
        for function in (locals, vars, dir, eval):
            rewriting.stand_ins.add(function, functools.partial(_with_locals, function))
        if rewriting.sites:
            self._attempts.offer_fallback(_APART)

    def before_branch(self) -> None:
        """Make sure that the smallest statement that may be joined has its fork, if need be in the next attempt."""
        rewriting = self.rewriting
        for depth, frame in enumerate(rewritable_frames()):
            definition = rewriting.definition_of(frame)
            chain = definition.around(frame) if definition else []
            if not depth:
                rewriting.want(frame)
                if not chain or _may_need_no_branch(chain[-1]):
                    rewriting.stop_if_any_is_new()
            # Further out, only a loop's own test counts: a function that it calls has returned from a branch.
            loops = [node for node in chain if isinstance(node, ast.While)]
            if chain[-1] in loops if depth and chain else ends_a_while_loop(chain):
                self.sites.open_loops.update(loops[-1:])
            if not self.sites.open_loops.isdisjoint(loops):
                refuse(
                    "the length of this loop depends on data, and a program's is fixed",
                    "Run a fixed number of rounds, and keep the result of the last one that counts with torch.where.",
                )
            sites = list(sites_around(definition, chain)) if definition and self._joins else []
            if sites and sites[0] in self.sites.making_slots:
                break
            if site := next((site for site in sites if site not in self.sites.unjoinable), None):
                rewriting.want(frame)
                self._attempts.learn(self.sites.branching, site, reason=f"{site} branches on data")
                break
        rewriting.stop_if_any_is_new()

    def count_slots(self) -> int:
        return sum(len(slots) for x in self.session.all_optimizers for slots in x.state.values() if type(slots) is dict)

    def give_up(self, site: Site, has_made_slots: bool = False) -> NoReturn:
        self.sites.unjoinable.add(site)
        if has_made_slots:  # which outlast every statement around this one, so it would be in vain to try those
            self.sites.making_slots.add(site)
            self.session.tracer.paths.seen.has_call_paths = True
        self._attempts.trace_again(f"the sides of {site} cannot be joined")

    def _read(self, value: Any) -> Any:
        """Return the value of a local variable, which the paths of a statement may have left too unlike to join."""
        tracer = self.session.tracer
        while type(value) is Unjoined:
            answer = tracer.paths.answer_so_far(value.condition)
            if answer is None and UNSET not in (side for side in value.sides if type(side) is str):
                value.give_up()
            if answer is None:  # it is an error to read it on the side that has not set it
                answer = value.sides[0] is not UNSET
                is_set = value.condition if answer else tracer.graph.negation(value.condition)
                tracer.checks.require(is_set, "a variable has no value", (UnboundLocalError,), is_written=True)
            if (value := value.sides[not answer]) is UNSET:
                raise tracer.checks.error("a variable has no value", (UnboundLocalError,))
        return value


def _with_locals(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a built-in function that may look at all its caller's variables."""
    if kwargs or len(args) != (function is eval):
        return function(*args, **kwargs)
    frame = sys._getframe(1)
    variables = {name: value for name, value in frame.f_locals.items() if not name.startswith(".fork")}
    for value in variables.values():
        if type(value) is Unjoined:
            value.give_up()
    return eval(args[0], frame.f_globals, variables) if args else sorted(variables) if function is dir else variables


def _may_need_no_branch(statement: ast.stmt) -> bool:
    """Return whether the rewrite alone may do, as for an `assert` or a `max`. This only spares a needless site."""
    if isinstance(statement, ast.If):
        return bool(final_raise(statement.body) or final_raise(statement.orelse))
    return not any(isinstance(node, (ast.IfExp, ast.BoolOp)) for node in ast.walk(statement)) or isinstance(
        statement, ast.Assert
    )


class _Running:
    """One execution of a site. The loop around it calls `next_path`, and then sets its variables to `value_of`."""

    def __init__(self, statements: Statements, site: Site) -> None:
        self._statements, self._site, self._tracer = statements, site, statements.session.tracer
        self._fork, self._paths = Fork(MAX_PATHS), list[tuple[Answers, Outcome]]()
        self._effects: Effects | None = None
        self._variables: dict[str, Any] = {}
        self.is_joined = self._has_made_slots = False

    def __enter__(self) -> _Running:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        has_branched, self._variables = bool(self._paths or self._fork.answers), {}
        if self._effects is not None:  # an exception has left the statement, on some paths at least
            self._close()
            if has_branched and issubclass(kind, (Exception, SystemExit)):
                self._statements.give_up(self._site)

    def next_path(self) -> bool:
        """End the path that has just run, and prepare the next or join them all. Return whether to set variables."""
        frame, site = sys._getframe(1), self._site
        now = frame.f_locals
        self._variables = {name: now[name] for name in site.names if name in now}
        try:
            return (
                unreported(self._begin, frame) if self._effects is None else unreported(self._end_path, self._effects)
            )
        except Unjoinable:
            self._statements.give_up(site, has_made_slots=self._has_made_slots)

    def has_value(self, name: str) -> bool:
        return self._variables.get(name, UNSET) is not UNSET

    def value_of(self, name: str) -> Any:
        return self._variables[name]

    def _begin(self, frame: FrameType) -> bool:
        statements, site = self._statements, self._site
        self._slots = statements.count_slots()
        give_up = functools.partial(statements.give_up, site)
        joiner = Joiner(self._tracer, statements.gradients, statements.rewriting.joined, give_up)
        self._effects = Effects(
            statements.session, joiner, site, frame.f_globals, self._variables, statements.sites.with_copies
        )
        self._tracer.paths.forks.append(self._fork)
        return True

    def _end_path(self, effects: Effects) -> bool:
        path, is_unfinished = self._fork.finish_run()
        self._has_made_slots |= self._statements.count_slots() > self._slots
        if path:
            self._paths.append((path, effects.undo(self._variables)))
        if is_unfinished:
            effects.begin_path(self._variables)
            return True
        self._close()
        if path:
            effects.join(self._paths, self._variables)
        self.is_joined, self._paths = True, []
        return bool(path)

    def _close(self) -> None:
        assert self._effects is not None
        self._tracer.paths.forks.pop()
        self._effects.close()
        self._effects = None
