"""Finds a fault that needs several ops, as one of fusion does, by halving the run of ops that the suspect gets."""

import bisect as binary_search
from collections.abc import Callable, Sequence

import numpy as np

from trainhlo import progress
from trainhlo.hlo import ir
from trainhlo.hlo.excerpt import cut, values_read
from trainhlo.hlo.location import Origin
from trainhlo.tools.runners import Problem, Suspect
from trainhlo.tools.trials import Trial, Trials, Values

Judge = Callable[[Sequence[np.ndarray]], Problem | None]  # of the whole step's results


class RunSearch:
    """Runs a step in three parts: the suspect takes the ops from `start` to `stop`, and the trusted one the rest."""

    def __init__(self, trials: Trials, suspect: Suspect, arguments: Values, judge: Judge) -> None:
        self._trials, self._suspect, self._arguments, self._judge = trials, suspect, arguments, judge
        self._ops = ir.operations(trials.functions["main"])
        self.length = len(self._ops) - 1

    def shortest(self) -> tuple[int, int]:
        """Return the start and the stop of the shortest run that fails, given that the whole does."""
        stop = binary_search.bisect_left(range(self.length), True, 1, key=lambda stop: bool(self.problem(0, stop)))
        start = binary_search.bisect_left(range(stop), True, 1, key=lambda start: not self.problem(start, stop)) - 1
        return start, stop

    def problem(self, start: int, stop: int) -> Problem | None:
        progress.note(f"running ops {start} to {stop} of {self.length} together")
        values = self._advanced(self._arguments, 0, start)
        excerpt = cut(self._ops[start:stop], self._outputs(start, stop), self._trials.functions)
        answer = self._suspect.attempt(excerpt, [values[x] for x in excerpt.inputs]) if excerpt.outputs else []
        if isinstance(answer, Problem):
            return answer
        values = self._advanced(values | dict(zip(excerpt.outputs, answer, strict=True)), stop, self.length)
        return self._judge([values[value] for value in self._ops[-1].operands])

    def trial(self, start: int, stop: int) -> Trial:
        ops, values = self._ops[start:stop], self._advanced(self._arguments, 0, start)
        return self._trials.of_ops(ops, self._outputs(start, stop), values, Origin.of(ops[-1]))

    def _outputs(self, start: int, stop: int) -> list[ir.Value]:
        later = set(values_read(self._ops[stop:]))
        return [value for op in self._ops[start:stop] for value in op.results if value in later]

    def _advanced(self, values: Values, start: int, stop: int) -> Values:
        """Return the values after the trusted runtime has run some ops."""
        excerpt = cut(self._ops[start:stop], self._outputs(start, stop), self._trials.functions)
        results = self._trials.trusted.run(excerpt, [values[x] for x in excerpt.inputs]) if excerpt.outputs else []
        return values | dict(zip(excerpt.outputs, results, strict=True))
