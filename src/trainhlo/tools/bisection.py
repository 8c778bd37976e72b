"""Defines `bisect` and `find_faults`, which decide where to search for the ops on which a runtime fails."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from trainhlo import progress
from trainhlo.artifact.reference import Case
from trainhlo.errors import ArgumentError, CompileError, VerificationError, last_lines
from trainhlo.exported import Exported, Target
from trainhlo.hlo import ir
from trainhlo.hlo.location import Origin
from trainhlo.job import checked
from trainhlo.run.child import isolated
from trainhlo.run.protocol import Runtime, find_factory, run_once
from trainhlo.tools.batches import Batches
from trainhlo.tools.comparison import mismatches_in
from trainhlo.tools.fault import Fault
from trainhlo.tools.long_run import LongRun, compiled_lazily
from trainhlo.tools.op_search import OpSearch
from trainhlo.tools.rounding import checked_precision
from trainhlo.tools.run_search import RunSearch
from trainhlo.tools.runners import Problem, Runner, Suspect
from trainhlo.tools.trials import Trials, Values
from trainhlo.tools.verification import case_allowing, compare


def bisect(
    exported: Exported,
    runtime: Runtime,
    device: Any = None,
    *,
    against: Runtime | None = None,
    precision: str | None = None,
    timeout: float | None = None,
    steps: int | None = None,
    batches: Batches = None,
) -> Fault | None:
    """Find the first op of a step that a runtime rejects, gets wrong, crashes on or hangs on.

    Args:
        exported: A step, a job, or one step of a job. Without `steps`, it must have a reference.
        runtime: The runtime to examine, as for `verify`.
        device: A device of that runtime.
        against: The runtime to trust. By default XLA on the CPU or, to examine that, StableHLO's interpreter.
        precision: As for `verify`. Since that is coarse, each op is then examined even if the whole step passes.
        timeout: As for `verify`.
        steps: If the reference shows no fault, follow a run of this length, and search in the first step that differs.
        batches: As for `verify`.

    Returns:
        The fault, which can be printed and saved as a reproducer, or None if the runtime passes `verify`.

    Raises:
        VerificationError: There is no reference, the trusted runtime fails too, the fault does not repeat, or no run
            of ops shows it.
        CompileError: A runtime cannot be loaded, or does not work on any module.
        ArgumentError: An argument is wrong.
    """
    faults = search_faults(exported, runtime, device, against, precision, timeout, steps, batches)
    with progress.shown("bisect"), contextlib.closing(faults):
        return next(faults, None)


def find_faults(
    exported: Exported,
    runtime: Runtime,
    device: Any = None,
    *,
    against: Runtime | None = None,
    precision: str | None = None,
    timeout: float | None = None,
    steps: int | None = None,
    batches: Batches = None,
) -> list[Fault]:
    """Find every kind of op on which a runtime fails, in one run.

    Args:
        exported: As for `bisect`. So are the other arguments.
        runtime: The runtime to examine.
        device: A device of that runtime.
        against: The runtime to trust.
        precision: "bf16" or "tf32", for a chip that rounds the operands of matmuls.
        timeout: The seconds that one compilation or one run may take.
        steps: The length of a run to follow.
        batches: Its batches.

    Returns:
        What `bisect` would give for the first faulty op of each name, in the order in which they are met.

    Raises:
        VerificationError: As for `bisect`.
        CompileError: A runtime cannot be loaded, or does not work. The message names the faults that came before.
        ArgumentError: An argument is wrong.
    """
    found: list[Fault] = []
    with progress.shown("find faults"):
        try:
            for fault in search_faults(exported, runtime, device, against, precision, timeout, steps, batches):
                found.append(fault)
        except CompileError as error:
            error.args = ("\n".join([error.args[0], *(fault.text("Found before that") for fault in found)]),)
            raise
    return found


def search_faults(
    exported: Exported,
    runtime: Runtime,
    device: Any,
    against: Runtime | None,
    precision: str | None,
    timeout: float | None,
    steps: int | None,
    batches: Batches,
) -> Generator[Fault, None, None]:
    """Yield each kind of fault as soon as it is found."""
    precision, targets = checked_precision(precision), checked(exported).targets(device)
    if any(target.program.signature.replicas > 1 for target in targets):
        raise ArgumentError("ops are examined on one replica: use the step for one process, and then verify this one")
    run = LongRun.planned(exported, targets, steps, batches)
    against = against or ("reference" if runtime == "xla" and device in (None, "cpu") else "xla")
    find_factory(against)
    with isolated(runtime, device, timeout) as runtime:
        suspect, trusted = Suspect(runtime, device), Runner(against, "cpu" if against == "xla" else None)
        search = _Search(suspect, trusted, precision)
        for target in targets:
            if target.program.reference or not run:
                yield from search.in_reference(target)
        if run and not search.known:
            yield from search.in_run(run)


class _Search:
    """Looks for faults in whole steps, then in single ops, and then in runs of ops."""

    def __init__(self, suspect: Suspect, trusted: Runner, precision: str | None) -> None:
        self._suspect, self._trusted, self._precision = suspect, trusted, precision
        self.known: dict[str, Fault] = {}  # by kind, of which each is examined only up to its first fault

    def in_reference(self, target: Target) -> Iterator[Fault]:
        program, precision, passes_with = target.program, self._precision, None
        try:
            report = compare(program, self._suspect.runtime, target.device, None, target.label, precision, True)
            failing, passes_with = sorted({mismatch.case for mismatch in report.mismatches}), report.passes_with
            symptom = Problem(str(report.mismatches[0])) if failing else None
        except CompileError as error:
            failing, symptom = [], Problem.of(error)
        if not symptom and not precision:
            return
        if symptom:
            self._suspect.require_working("the step")
        if wrong := compare(program, self._trusted.runtime, self._trusted.device, label=target.label).mismatches:
            raise VerificationError(
                f"the trusted runtime, {self._trusted.name}, also differs from eager PyTorch, so the module itself is "
                f"at fault: {wrong[0]}"
            )
        assert program.reference is not None
        order = dict.fromkeys([*failing, *range(len(program.reference.cases))])
        cases = [case_allowing(program, index, precision if symptom else None) for index in order]
        yield from self._in_cases(target, cases, symptom, passes_with=passes_with)

    def in_run(self, run: LongRun) -> Iterator[Fault]:
        if departure := run.follow(run.on(self._suspect.runtime), self._suspect.runtime, self._precision):
            self._suspect.require_working(f"step {departure.step} of the run")
            symptom = departure.problem._replace(text=departure.error().args[0])
            yield from self._in_cases(departure.target, [departure.case], symptom, at_step=departure.step)

    def _in_cases(self, target: Target, cases: list[Case], symptom: Problem | None, **facts: Any) -> Iterator[Fault]:
        """Yield a program's faults. `symptom` is what the whole step has shown in one of the cases."""
        with ir.opened(target.program.module) as module:
            trials = Trials(module, self._trusted)
            for fault in self._in_module(target, trials, cases, symptom):
                if (kind := " ".join(fault.ops)) not in self.known:
                    self.known[kind] = dataclasses.replace(fault, program=target.label, **facts)
                    yield self.known[kind]

    def _in_module(self, target: Target, trials: Trials, cases: list[Case], symptom: Problem | None) -> Iterator[Fault]:
        suspect, program = self._suspect, target.program

        def arguments(case: Case) -> Values:
            arrays = case.arguments(program.signature, program.contents.state)
            return dict(zip(trials.main.arguments, arrays, strict=True))

        ops = OpSearch(trials, suspect, self._precision, self.known)
        for case in cases:
            yield from ops.faults(trials.of_block(trials.main, arguments(case), Origin()))
        if ops.has_met_fault or not (symptom or ops.unrepeated):
            return
        if not symptom:
            raise self._unrepeated(Problem(ops.unrepeated[0]))
        if (failing := self._failing_again(target, cases, symptom)) is None:
            raise self._unrepeated(symptom)
        runs = RunSearch(trials, suspect, arguments(failing), functools.partial(_mismatch, target, failing))
        if not runs.problem(0, runs.length):
            raise VerificationError(
                f"{suspect.name} runs the same ops correctly in a copy of @main without `{ir.ALIAS}`, names and "
                f"locations, so look at how it handles those: {symptom.text}",
                symptom.verdict,
            )
        span = runs.shortest()
        if not (problem := runs.problem(*span)) or not suspect.repeats(problem, lambda: runs.problem(*span)):
            raise self._unrepeated(symptom)
        yield runs.trial(*span).fault(problem, self._precision)

    def _failing_again(self, target: Target, cases: list[Case], symptom: Problem) -> Case | None:
        """Return a case in which the whole step fails every time."""
        program, executable = target.program, compiled_lazily(target, self._suspect.runtime)

        def problem(case: Case) -> Problem | None:
            try:
                arrays = case.arguments(program.signature, program.contents.state)
                return _mismatch(target, case, run_once(executable, arrays, self._suspect.runtime))
            except CompileError as error:
                return Problem.of(error)

        return next((case for case in cases if self._suspect.repeats(symptom, functools.partial(problem, case))), None)

    def _unrepeated(self, symptom: Problem) -> VerificationError:
        lines = [
            f"the fault does not repeat, so no op is to blame: {self._suspect.name} has failed and then passed on the "
            "same module and inputs. Look for a race, memory that is not initialized, or state that outlives a call.",
            f"  problem: {symptom.text}",
            *(f"  stderr:  {line}" for line in last_lines(symptom.stderr)),
        ]
        return VerificationError("\n".join(lines), symptom.verdict)


def _mismatch(target: Target, case: Case, results: Sequence[np.ndarray]) -> Problem | None:
    wrong = mismatches_in(target.program.signature, case, results)
    return Problem(str(wrong[0])) if wrong else None
