"""Finds the single ops on which a suspect runtime fails, in few compilations.

The suspect gets hundreds of trials side by side in one module. A wrong result names its op at once. A module that gives
no results is halved until one op is left, which takes nine compilations.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping

from trainhlo.errors import WRONG
from trainhlo.hlo.excerpt import side_by_side
from trainhlo.tools.fault import Fault
from trainhlo.tools.runners import Problem, Suspect
from trainhlo.tools.trials import Trial, Trials, kind_of

_MAX_OPS, _MAX_BYTES = 512, 2**28  # of one module, with its arguments and results


class OpSearch:
    """Examines the trials of one module. `known` has the faults so far by kind, and may grow."""

    def __init__(self, trials: Trials, suspect: Suspect, precision: str | None, known: Mapping[str, Fault]) -> None:
        self._trials, self._suspect, self._precision, self._known = trials, suspect, precision, known
        self._explained: dict[str, set[frozenset[str]]] = {}  # by kind: the contents with which it fails
        self.has_met_fault = False
        self.unrepeated: list[str] = []  # the failures that did not show again

    def faults(self, trials: Iterable[Trial]) -> Iterator[Fault]:
        group, size = [], 0
        for trial in trials:
            group.append(trial)
            size += trial.nbytes
            if len(group) == _MAX_OPS or size >= _MAX_BYTES:
                yield from self._together(group)
                group, size = [], 0
        yield from self._together(group)

    def _together(self, group: list[Trial], must_fail: bool = False) -> Generator[Fault, None, bool]:
        """Yield the faults among some trials, and return whether the suspect fails to give their results."""
        group = list(filter(self._is_open, group))
        if len(group) <= 1:
            return bool(group) and (yield from self._alone(group[0]))
        if not must_fail:
            excerpt = side_by_side([trial.ops[0] for trial in group], self._trials.functions)
            answer = self._suspect.attempt(excerpt, [array for trial in group for array in trial.inputs])
            if not isinstance(answer, Problem):
                results = iter(answer)
                for trial in group:
                    own = list(itertools.islice(results, len(trial.expected)))
                    if self._is_open(trial) and trial.mismatch(own, self._precision):
                        yield from self._alone(trial)
                return False
        first_half_fails = yield from self._together(group[: len(group) // 2])
        yield from self._together(group[len(group) // 2 :], must_fail=not first_half_fails)
        return True

    def _is_open(self, trial: Trial) -> bool:
        kind = kind_of(trial.ops[0])
        is_settled = kind in self._known or (kind in self._explained and trial.kinds in self._explained[kind])
        self.has_met_fault |= is_settled
        return not is_settled

    def _alone(self, trial: Trial) -> Generator[Fault, None, bool]:
        """Yield a trial's fault, or that of an op inside it, and return whether it has failed."""
        if (problem := self._problem(trial)) is None:
            return False
        kind = kind_of(trial.ops[0])
        if not self._suspect.repeats(problem, lambda: self._problem(trial)):
            self.unrepeated.append(f"{kind}: {problem.text}")
            return True
        self.has_met_fault = True
        self._suspect.start_afresh()
        yield from self.faults(self._trials.inside(trial))
        # A sum is not blamed for its addition.
        inner = (self._known[inner_kind] for inner_kind in trial.kinds & self._known.keys())
        if any((fault.verdict == WRONG) == (problem.verdict == WRONG) for fault in inner):
            self._explained.setdefault(kind, set()).add(trial.kinds)
        else:
            yield trial.fault(problem, self._precision)
        return True

    def _problem(self, trial: Trial) -> Problem | None:
        answer = self._suspect.attempt(trial.excerpt, trial.inputs)
        return answer if isinstance(answer, Problem) else trial.mismatch(answer, self._precision)
