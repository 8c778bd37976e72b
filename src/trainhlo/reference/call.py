"""Takes one eager call, and measures how far rounding alone moves each of its results."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.distance import NOISE_FACTOR, share_of_update, tolerance_without_noise
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import FAILED_CHECK, Signature
from trainhlo.artifact.state_names import BUFFER, GRADIENT
from trainhlo.errors import ExportError
from trainhlo.objects.tensors import copies_by_name, is_inexact, is_same, norm, plain, read_only, widened
from trainhlo.objects.variants import Variant
from trainhlo.reference import batches, nudges
from trainhlo.reference.between_calls import between_calls
from trainhlo.reference.runner import LOST_EDIT, EagerRunner, RunPosition, Tensors
from trainhlo.reference.sketch import sketch_of_gap


@dataclass(frozen=True)
class _Allowance:
    """The figures that set the tolerances, for one precision."""

    nudge: float  # how far each weight is moved, relative to its size, to see eager's own noise
    wide_nudge: float  # the same for results that move in jumps, such as an argmax


# The nudge is several times a runtime's rounding error, and is tried in both directions. A ReLU that a runtime could
# flip is thus flipped here too, and what that does to a gradient counts as noise.
_FULL_PRECISION = _Allowance(2**-19, 2**-13)
_HALF_PRECISION = _Allowance(2**-8, 2**-5)
_RUNS = 4
_OF_GRADIENT = 2**-8


class Call:
    """One eager call: its `batch`, the state `before` it, and the `expected` results.

    Noise is measured when it is first asked for, by running the call again, so call `finish` before the next one.
    `earlier` has copies of the state that may still be right.
    """

    def __init__(
        self, runner: EagerRunner, variant: Variant, batch: Any, position: RunPosition, earlier: Tensors
    ) -> None:
        self.runner, self.variant, self.batch, self.position = runner, variant, batch, position
        runner.trim_heap()
        self.before = copies_by_name(runner.state(position), earlier)
        self.start = between_calls(runner.step, self.before, runner.gradients)
        try:
            tensors = tree.leaves(copy := batches.copied(batch))
            self.expected = copies_by_name(runner.run(variant, copy, position), self.before)
            pairs = enumerate(zip(tensors, tree.leaves(batch), strict=True))
            if not all(i in variant.written or is_same(plain(after), plain(before)) for i, (after, before) in pairs):
                raise ExportError(LOST_EDIT)
        except BaseException:
            self.start.put_back()
            raise
        self._end = between_calls(runner.step, self.expected, runner.gradients)
        self.signature = runner.signatures[variant]
        self._runs, self._saw_ties, self._is_smooth = 0, False, True
        self._nudges_batch, self._last_gaps = runner.processes.may_fail_alone, Tensors()
        # By name: the L2 distance or, for integers and booleans, the number of elements that differ.
        self._from_expected: dict[str, float] = defaultdict(float)
        self._spread: dict[str, float] = defaultdict(float)
        self._jumps: dict[str, float] = defaultdict(float)
        self._known_norms: dict[str, tuple[float, float]] = {}

    @property
    def _allowance(self) -> _Allowance:
        return _HALF_PRECISION if self.runner.is_half else _FULL_PRECISION

    def finish(self) -> None:
        """Make the step's objects as this call left them, ready for the next."""
        self._end.put_back()

    @functools.cached_property
    def not_finite(self) -> set[str]:
        """The names of the results that hold a NaN or an infinity."""
        return {name for name, value in self.expected.items() if not math.isfinite(abs(widened(value).sum()))}

    def update(self, name: str) -> float:
        """Return the norm of what the call did to a tensor of the state, or of an output."""
        return 0.0 if self.expected[name] is self.before.get(name) else self._norms(name)[0]

    def _norms(self, name: str) -> tuple[float, float]:
        """Return the norms of a result's update and of its value."""
        if name not in self._known_norms:
            value, before = self.expected[name], self.before.get(name)
            update = 0.0 if value is before else norm(value if before is None else widened(value) - widened(before))
            self._known_norms[name] = update, norm(value)
        return self._known_norms[name]

    def unset(self, names: Collection[str]) -> set[str]:
        """Return those of the results that show memory which nothing has written."""
        # Not measured from the expected results, which may hold NaN there.
        zeros, size = dict.fromkeys(names, _ZERO), self._allowance.nudge
        one, other = self._trial(0, size, zeros), self._trial(0, -size, zeros)
        return {name for name in one.keys() & other.keys() if norm(one[name] - other[name]) >= nudges.UNSET}

    def tolerance(self, name: str) -> float:
        """Return how far a result may be off, by the noise measured so far: an L2 norm, or a count of elements."""
        value, jump = self.expected[name], self._jumps[name]
        # A gap that the nudged runs all share is no noise: they run under a mode, which may take another path.
        noise = min(self._from_expected[name], 2 * self._spread[name] if self._runs > 1 else math.inf)
        if not is_inexact(value):
            return min(max(2 * noise, jump) + 2, value.numel()) if noise or jump else 0
        update = self._counted_update(name)
        if self._saw_ties and value.numel() <= nudges.FEW and noise > share_of_update(self.runner.is_half) * update:
            noise = max(noise, update)  # four runs say too little about a few numbers that hang on a tie
        return self._without_noise(name) + NOISE_FACTOR * max(noise, jump / 2)

    def _without_noise(self, name: str) -> float:
        return tolerance_without_noise(self._counted_update(name), self._norms(name)[1], self.runner.is_half)

    def _counted_update(self, name: str) -> float:
        update, size = self._norms(name)
        # A step that only clips meets its own result in its second call, and scales that by 1 plus its rounding.
        is_left_gradient = self.runner.step.follows_loop and name.endswith(f".{GRADIENT}")
        return max(update, size * _OF_GRADIENT) if is_left_gradient else update

    def case(self, signature: Signature) -> Case:
        """Measure the noise, and return the call as a case for a signature, which may leave out idle state."""
        self.measure_noise()
        initial, names = self.runner.initial, [spec.name for spec in signature.results]
        inputs = zip(signature.inputs, tree.leaves(self.batch), strict=True)
        before = {spec.name: self.before[spec.name] for spec in signature.state}
        tolerance = {name: self.tolerance(name) for name in names}
        exact = [name for name in names if not is_inexact(self.expected[name])]
        return Case(
            {spec.name: to_numpy(plain(leaf)).copy() for spec, leaf in inputs},  # the caller may refill its batch
            {name: read_only(value) for name, value in before.items() if not is_same(value, initial[name])},
            {name: read_only(self.expected[name]) for name in names},
            tolerance | dict.fromkeys(exact, 0.0),
            leeway={name: int(tolerance[name]) for name in exact if tolerance[name]},
            unjudged=tuple(name for name in names if self._says_nothing(name, tolerance[name])),
        )

    def _says_nothing(self, name: str, tolerance: float) -> bool:
        value = self.expected[name]
        if not value.numel() or value is self.runner.initial.get(name):
            return False
        if not is_inexact(value):
            return tolerance >= value.numel()
        if value.flatten()[0].isnan() and value.isnan().all():
            return True
        # An output that is zero within its tolerance is judged: a runtime must come as close to zero.
        is_fixed_output = name not in self.before and not self._saw_ties and not self._jumps[name]
        return not is_fixed_output and tolerance >= self.update(name) > 0

    def measure_noise(self, runs: int = 1) -> None:
        """Repeat the call with nudged weights, at least this many times in all. Every other nudge is the opposite."""
        is_first = not self._runs
        while self._runs < runs or self.runner.processes.anywhere(self._needs_more_runs()):
            size, (seed, is_opposite) = self._allowance.nudge, divmod(self._runs, 2)
            gaps = self._trial(seed, -size if is_opposite else size, self.expected)
            if size != self._allowance.nudge and not is_opposite:  # the first run has shown half precision
                continue
            for name in gaps.keys() | self._last_gaps.keys():
                gap = gaps.get(name, _ZERO)
                self._from_expected[name] = max(self._from_expected[name], self._size(name, gap))
                if is_opposite:
                    spread = self._size(name, gap - self._last_gaps.get(name, _ZERO))
                    self._spread[name] = max(self._spread[name], spread)
            self._runs, self._last_gaps = self._runs + 1, {} if is_opposite else gaps
        if is_first:
            self._measure_jumps()

    def _needs_more_runs(self) -> bool:
        """Only a large step is spared any, and only if it is smooth: one pair may miss a ReLU that a runtime flips."""
        if not self.runner.is_large or not self._is_smooth:
            return self._runs < _RUNS
        return self._runs == 1 and any(self._is_noisy(name) for name, gap in self._from_expected.items() if gap)

    def _is_noisy(self, name: str) -> bool:
        """Return whether noise makes up most of a result's tolerance."""
        return not is_inexact(self.expected[name]) or self.tolerance(name) > 2 * self._without_noise(name)

    def _measure_jumps(self) -> None:
        names = self._may_jump()
        for size in (self._allowance.wide_nudge, -self._allowance.wide_nudge):
            if self.runner.processes.anywhere(bool(names)):
                for name, gap in self._trial(0, size, {name: self.expected[name] for name in names}).items():
                    self._jumps[name] = max(self._jumps[name], self._size(name, gap))
                # Small nudges often leave a loss as it is, by chance. It does not jump if wide ones move it a little.
                smooth = [name for name in names if self._jumps[name] and not self._is_noisy(name)]
                self.runner.smooth.update((self.variant, name) for name in smooth)
                names = [name for name in names if name not in smooth]

    def _may_jump(self) -> list[str]:
        """List the outputs and buffers that small nudges did not move, or that are integers. Counters aside."""
        specs = (spec for spec in self.signature.results if spec.kind in (None, BUFFER) and spec != FAILED_CHECK)
        names = (spec.name for spec in specs if self.expected[spec.name] is not self.before.get(spec.name))
        return [
            name
            for name in names
            if (not is_inexact(self.expected[name]) or not self._from_expected[name])
            and not (name in self.before and self.expected[name].numel() == 1 and self.update(name) == 1)
            and (self.variant, name) not in self.runner.smooth
        ]

    def _size(self, name: str, gap: torch.Tensor) -> float:
        return norm(gap) if is_inexact(self.expected[name]) else int(gap.count_nonzero())

    def _trial(self, seed: int, size: float, expected: Tensors) -> Tensors:
        """Run the call with nudged weights. Return sketches of the gaps to `expected`, beyond the nudges."""
        runner = self.runner
        for _ in range(1 + self._nudges_batch):
            self.start.put_back()
            shifts = nudges.nudge_weights(runner.step, runner.initial, seed, size)
            batch = batches.copied(self.batch)
            if self._nudges_batch:
                nudges.nudge_batch(batch, seed, size)
            mode = nudges.OtherRounding(seed, size)
            with contextlib.suppress(Exception, SystemExit):  # a step may check that its targets add up to 1
                results = runner.run(self.variant, batch, self.position, mode)
                runner.is_half |= mode.saw_half_precision
                self._saw_ties |= mode.saw_ties
                self._is_smooth &= mode.is_smooth
                return {name: _gap(results[name], value, shifts.get(name)) for name, value in expected.items()}
            self._nudges_batch = self._is_smooth = False
        return {}


_ZERO = torch.zeros(())


def _gap(value: torch.Tensor, expected: torch.Tensor, shift: torch.Tensor | None) -> torch.Tensor:
    gap = sketch_of_gap(value, expected)
    return gap if shift is None else gap.sub_(shift)
