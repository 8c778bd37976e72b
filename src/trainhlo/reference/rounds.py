"""Takes eager calls in *rounds*: each step of a job once, in order. The round of a lone step is one call."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from trainhlo.artifact.state_names import GRADIENT
from trainhlo.errors import Error
from trainhlo.objects.variants import Variant
from trainhlo.reference import batches
from trainhlo.reference.call import Call
from trainhlo.reference.coarse_state import coarsen
from trainhlo.reference.runner import EagerRunner, RunPosition, Tensors


class Round(NamedTuple):
    """The calls of one round."""

    chain: list[Call]  # those of each step's first variant, each of which goes on from the one before
    branches: list[Call]  # those of the other variants, each from the state that the first had

    @property
    def calls(self) -> list[Call]:
        return self.chain + self.branches

    @property
    def before_and_after(self) -> tuple[Tensors, Tensors]:
        return self.chain[0].before, self.chain[-1].expected


class Rounds:
    """Knows where the step's objects are. Each round begins there, and leaves them at its end."""

    def __init__(self, runner: EagerRunner) -> None:
        self.runner, self._moment, self._copies = runner, RunPosition(), runner.initial
        self._not_finite: dict[Variant, set[str]] = {}
        self.failures: dict[Variant, BaseException] = {}  # of the variants that raised in the latest round
        self._steps: dict[str, list[Variant]] = {}
        for variant in runner.step.variants:
            self._steps.setdefault(variant.name, []).append(variant)

    def take(self, seed: int | None, with_branches: bool = True, repeats: bool = False) -> Round:
        """Take a round on batches made up from `seed` or, without one, on the examples.

        With `repeats`, a step of a job that leaves gradients is called twice, so that it also meets its own.
        """
        taken, self.failures = Round([], []), {}
        for first, *others in self._steps.values():
            call = self._take_step(taken, first, others if with_branches else [], seed)
            if repeats and call and self.runner.step.is_job and _leaves_gradients(call):
                self._take_step(taken, first, others, (seed or 0) + 100)
        if not taken.chain:
            raise next(iter(self.failures.values()))
        return taken

    def spoils_nothing(self, call: Call) -> bool:
        """Return whether a call has NaN or infinity only where the last accepted call of its variant had."""
        return call.not_finite <= self._not_finite.get(call.variant, set())

    def go_on_from(self, taken: Round) -> None:
        """Accept a round, and put the objects back to its end. Measuring its calls has moved them."""
        self._not_finite |= {call.variant: call.not_finite for call in taken.calls}
        taken.chain[-1].finish()
        self._follow(taken.chain[-1])

    def _follow(self, call: Call) -> None:
        self._moment, self._copies = call.position.after(call.variant), call.expected

    def _take_step(self, taken: Round, first: Variant, others: list[Variant], seed: int | None) -> Call | None:
        for variant in others:
            if call := self._unless_early(variant, seed):
                taken.branches.append(call)
                call.start.put_back()
                self._copies = call.before
        if call := self._unless_early(first, seed):
            taken.chain.append(call)
            self._follow(call)
        return call

    def _unless_early(self, variant: Variant, seed: int | None) -> Call | None:
        """Return None if a step of a job stops at a check or divides by 0: it may need what a later one leaves."""
        try:
            return self._call(variant, seed)
        except (Exception, SystemExit) as error:
            if isinstance(error, Error) or not self.runner.step.is_job:
                raise
            if not self.runner.signatures[variant].checks and not isinstance(error, ZeroDivisionError):
                raise
            self.failures[variant] = error
            return None

    def _call(self, variant: Variant, seed: int | None) -> Call:
        """Take a call from a state that is cheap to store, unless the step needs its weights just as it left them."""
        may_round = self.runner.processes.may_fail_alone and not self.runner.step.follows_loop  # `jit` stores no case
        if may_round and self._moment.calls and (old := coarsen(self.runner, self._copies)):
            with contextlib.suppress(Exception, SystemExit):
                if self.spoils_nothing(call := self._call_on_batch(variant, seed)):
                    return call
                call.start.put_back()
            for tensor, values in old:
                tensor.copy_(values)
        return self._call_on_batch(variant, seed)

    def _call_on_batch(self, variant: Variant, seed: int | None) -> Call:
        """Take a call on the most unlike batch that eager accepts and that spoils nothing."""
        if seed and not self.runner.processes.may_fail_alone:
            return Call(self.runner, variant, batches.permuted(variant.example, seed), self._moment, self._copies)
        for batch in batches.made_up(variant.example, seed) if seed else ():
            with contextlib.suppress(Exception, SystemExit):  # we made the batch up, so the fault is ours
                if self.spoils_nothing(call := Call(self.runner, variant, batch, self._moment, self._copies)):
                    return call
                call.start.put_back()
        return Call(self.runner, variant, variant.example, self._moment, self._copies)


def _leaves_gradients(call: Call) -> bool:
    gradients = (name for name in call.before if name.endswith(f".{GRADIENT}"))
    return any(call.expected[name] is not call.before[name] and call.expected[name].any() for name in gradients)
