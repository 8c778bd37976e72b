"""Follows a whole run. XLA trains, and at every step a runtime must do as XLA does from XLA's state.

Comparing two free runs would prove nothing, since training amplifies each rounding error.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainhlo import progress
from trainhlo.artifact.distance import distance, tolerance_without_noise
from trainhlo.artifact.reference import Case
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.errors import WRONG, ArgumentError, CompileError, Error, VerificationError
from trainhlo.exported import Exported, Target
from trainhlo.hlo import ir
from trainhlo.passes.precision import is_widened_float8
from trainhlo.run.protocol import Executable, Runtime, check_results, run_once, runtime_name
from trainhlo.tools.batches import Batches, batches_for
from trainhlo.tools.comparison import mismatches_in
from trainhlo.tools.rounding import Emulator, widened
from trainhlo.tools.runners import Problem

# Noise is measured only where it is needed. A ReLU that the runtime flips may take many runs to flip here too.
_NOISE_RUNS = (4, 48)


class Call(NamedTuple):
    """One call of one program in a run."""

    step: int  # from 1
    position: int  # of the program among the run's targets
    arguments: list[np.ndarray]
    results: Sequence[np.ndarray]


class Departure(NamedTuple):
    """The first call in which a runtime does not do as XLA does."""

    step: int
    target: Target
    case: Case  # that call, with XLA's results and their tolerances
    problem: Problem

    def error(self) -> Error:
        where = f"in step {self.step} of the run" + (f", in {self.target.label}" if self.target.label else "")
        message = f"{where}, {self.problem.text}"
        if self.problem.verdict == WRONG:
            return VerificationError(message, WRONG)
        return CompileError(message, self.problem.verdict, self.problem.stderr)


def compiled_lazily(target: Target, runtime: Runtime) -> Executable:
    """Return an executable that compiles in its first call, so that a rejection is a failure of that call."""
    compiled = functools.cache(lambda: target.executable(runtime))
    return lambda *arrays: compiled()(*arrays)


class LongRun:
    """A number of steps from the initial state. A step of a job's run calls each of its programs once, in order."""

    def __init__(self, exported: Exported, targets: list[Target], steps: int, batches: Batches) -> None:
        self.targets, self.steps, self._exported = targets, steps, exported
        self._batches = [batches_for(target.program, batches, steps) for target in targets]
        self.emulator = functools.cache(lambda position: Emulator(targets[position].program.module, everywhere=True))

    @classmethod
    def planned(
        cls, exported: Exported, targets: list[Target], steps: int | None, batches: Batches
    ) -> "LongRun | None":
        """Check the options of `verify` or `bisect`, and return the run that they ask for, if any."""
        if steps is None:
            if batches is not None:
                raise ArgumentError("batches are for a long run: give steps= (--steps) too")
            return None
        if not isinstance(steps, int | np.integer) or isinstance(steps, bool) or steps < 1:
            raise ArgumentError(f"steps is {steps!r}: give a whole number from 1 on")
        if batches is not None and targets[1:]:
            raise ArgumentError(f"batches are for one program, and here are {len(targets)}: pick a step that has one")
        if any(target.program.signature.replicas > 1 for target in targets):
            raise ArgumentError("a run is followed on one replica: use the step for one process")
        if unknown := [spec.name for spec in exported.state_specs if spec.initial == "unknown"]:
            raise ArgumentError(f"a run needs weights, and {unknown[0]} was exported from the meta device")
        return cls(exported, targets, int(steps), batches)

    def on(self, runtime: Runtime) -> list[Executable]:
        return [compiled_lazily(target, runtime) for target in self.targets]

    def on_xla(self) -> list[Executable]:
        return [target.program.compile("xla", "cpu").executable for target in self.targets]

    def calls(self, executables: Sequence[Executable], runtime: Runtime, stage: str) -> Iterator[Call]:
        """Train freely on one runtime, which has an executable for each program."""
        state, sources = self._exported.initial_state, list(map(itertools.cycle, self._batches))
        for step in progress.counted(stage, range(1, self.steps + 1)):
            for position, target in enumerate(self.targets):
                signature = target.program.signature
                arguments = [*(state[spec.name] for spec in signature.state), *next(sources[position])]
                results = run_once(executables[position], arguments, runtime)
                check_results(results, signature.results)
                yield Call(step, position, arguments, results)
                state |= {spec.name: result for spec, result in zip(signature.state, results, strict=False)}

    def follow(self, executables: Sequence[Executable], runtime: Runtime, precision: str | None) -> Departure | None:
        """Run a runtime beside XLA, up to its first departure."""
        are_half = [_has_half_precision(target.program.module) for target in self.targets]
        for call in self.calls(self.on_xla(), "xla", "following XLA"):
            self._require_training(call)
            case = self._case(call, are_half[call.position])
            if departure := self._departure(call, case, executables[call.position], runtime, precision):
                return departure
        return None

    def _require_training(self, call: Call) -> None:
        """Refuse to go on where any runtime would pass."""
        signature = self.targets[call.position].program.signature
        if signature.checks and not self.targets[1:] and (failed := int(call.results[-1])):
            raise VerificationError(f"on XLA itself, step {call.step} of the run stops: {signature.checks[failed - 1]}")
        for spec, before, after in zip(signature.state, call.arguments, call.results, strict=False):
            if spec.kind == PARAMETER and np.all(after != after) and not np.all(before != before):
                raise VerificationError(
                    f"on XLA itself, {spec.name} becomes NaN in step {call.step} of the run, so later steps can show "
                    "nothing: take fewer, or other batches"
                )

    def _case(self, call: Call, is_half: bool) -> Case:
        signature = self.targets[call.position].program.signature
        state = {spec.name: x for spec, x in zip(signature.state, call.arguments, strict=False)}
        inputs = {spec.name: x for spec, x in zip(signature.inputs, call.arguments[len(state) :], strict=True)}
        expected = {spec.name: x for spec, x in zip(signature.results, call.results, strict=True)}
        tolerance = {}
        for name, value in expected.items():
            size = _finite_distance(value, np.zeros_like(value))
            update = _finite_distance(value, state[name]) if name in state else size
            tolerance[name] = tolerance_without_noise(update, size, is_half)
        return Case(inputs, state, expected, tolerance)

    def _departure(
        self, call: Call, exact: Case, executable: Executable, runtime: Runtime, precision: str | None
    ) -> Departure | None:
        target = self.targets[call.position]
        signature = target.program.signature

        def with_noise(runs: int) -> Case:
            noise = self.emulator(call.position).allowances(call.arguments, precision, runs)
            return widened(exact, signature, call.arguments, noise)

        try:
            case, results = exact, run_once(executable, call.arguments, runtime)
            for runs in _NOISE_RUNS:
                if not mismatches_in(signature, case, results):
                    return None
                case = with_noise(runs)
            if not (wrong := mismatches_in(signature, case, results)):
                return None
            repeats = mismatches_in(signature, case, run_once(executable, call.arguments, runtime))
        except CompileError as error:
            return Departure(call.step, target, with_noise(_NOISE_RUNS[-1]), Problem.of(error))
        text = f"{runtime_name(runtime)} differs from XLA: {wrong[0]}"
        text += f" (and {len(wrong) - 1} more of {len(signature.results)} tensors)" if wrong[1:] else ""
        text += "" if repeats else ". The fault does not repeat: a second call from the same state was right"
        return Departure(call.step, target, case, Problem(text))


def _finite_distance(first: np.ndarray, second: np.ndarray) -> float:
    is_finite = np.isfinite(first) & np.isfinite(second)
    return min(distance(first[is_finite], second[is_finite]), float(np.finfo(np.float64).max))


def _has_half_precision(bytecode: bytes) -> bool:
    with ir.opened(bytecode) as module:
        results = (result for op in ir.walk(module) for result in op.results if not is_widened_float8(result))
        return any(ir.shape_and_dtype(result.type)[1] in ("float16", "bfloat16") for result in results)
