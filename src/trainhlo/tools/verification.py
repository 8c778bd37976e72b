"""Judges a runtime by one step from the same state as eager PyTorch, tensor by tensor.

Two free runs cannot be compared: training amplifies rounding errors, so they drift apart. `long_run.py` follows one.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo import progress
from trainhlo.artifact.arrays import is_exact
from trainhlo.artifact.cases import are_equal
from trainhlo.artifact.disk.files import PathLike
from trainhlo.artifact.reference import Case
from trainhlo.artifact.state_names import PARAMETER, RNG, SLOT
from trainhlo.errors import WRONG, CompileError, VerificationError, printable
from trainhlo.exported import Exported, ExportedStep, Kernels, Target, check_runs_meshes
from trainhlo.job import checked
from trainhlo.run.child import isolated
from trainhlo.run.mesh import Mesh
from trainhlo.run.protocol import Executable, Runtime, run_once, runtime_name
from trainhlo.tools.batches import Batches
from trainhlo.tools.comparison import Comparison, compare_case, mismatches_in
from trainhlo.tools.long_run import LongRun
from trainhlo.tools.loss_plot import LossPlot
from trainhlo.tools.rounding import DROPPED_BITS, Emulator, checked_precision, widened

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. Print it for a summary."""

    runtime: str
    comparisons: tuple[Comparison, ...]
    unjudged: tuple[str, ...] = ()  # the results in which the reference could not have shown a fault
    precision: str | None = None  # that was allowed for
    passes_with: str | None = None  # after a mismatch: the finest precision that would explain all of it
    steps: int = 0  # of the run in which it has followed XLA

    @property
    def mismatches(self) -> list[Comparison]:
        """The tensors that are out of tolerance, the worst first."""
        return sorted(
            (comparison for comparison in self.comparisons if comparison.share > 1), key=lambda found: -found.share
        )

    def __str__(self) -> str:
        mismatches, lines = self.mismatches, [self._verdict]
        for program, number in self._cases:
            compared = [
                comparison
                for comparison in self.comparisons
                if (comparison.program, comparison.case) == (program, number)
            ]
            wrong = [mismatch for mismatch in mismatches if (mismatch.program, mismatch.case) == (program, number)]
            case = f"{program}, case {number}" if program else f"case {number}"
            if wrong:
                lines.append(f"  {case}: {len(wrong)} of {len(compared)} tensors differ")
                lines += [f"    {mismatch}" for mismatch in wrong[:_SHOWN]]
                lines += [f"    and {len(wrong) - _SHOWN} more"] if wrong[_SHOWN:] else []
            else:
                worst = max(compared, key=lambda found: found.share)
                closest = (
                    f"; {worst.name} uses the most of its tolerance, {worst.share:.1%}" if worst.share else " exactly"
                )
                lines.append(f"  {case}: {len(compared)} tensors agree{closest}")
        if self.unjudged:
            noise = "PyTorch's own noise" + f" or {self.precision}'s rounding" * bool(self.precision)
            lines.append(f"  not judged, being NaN or within {noise}: {_some(self.unjudged)}")
        if self.steps and self.comparisons:
            lines.append(f"  it follows XLA for {self.steps} steps")
        if self.passes_with:
            lines.append(advice_on_precision(self.passes_with))
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        worst = max((comparison.share for comparison in self.comparisons), default=0.0)
        unjudged = f", {len(self.unjudged)} not judged" if self.unjudged else ""
        cases = f" in {len(self._cases)} cases, at most {worst:.1%} of a tolerance" if self.comparisons else ""
        return f"<Report: {self._verdict}{cases}{unjudged}>"

    @property
    def _verdict(self) -> str:
        allowing = f", allowing for {self.precision} matmuls" * bool(self.precision)
        if self.steps and not self.comparisons:
            return f"{self.runtime} follows XLA for {self.steps} steps{allowing}"
        return f"{self.runtime} {'differs from' if self.mismatches else 'matches'} eager PyTorch{allowing}"

    @property
    def _cases(self) -> list[tuple[str, int]]:
        return list(dict.fromkeys((comparison.program, comparison.case) for comparison in self.comparisons))


def advice_on_precision(finest: str) -> str:
    coarser = "".join(f" or {name}" for name, bits in DROPPED_BITS.items() if bits > DROPPED_BITS[finest])
    return (
        f"It would pass with precision={finest!r} (--precision {finest}). If the chip rounds the operands of matmuls "
        f"to {finest}{coarser}, say so. If it does not, this is a small fault."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")


def verify(
    exported: Exported,
    runtime: Runtime = "xla",
    device: Any = None,
    kernels: Kernels = None,
    *,
    precision: str | None = None,
    timeout: float | None = None,
    steps: int | None = None,
    batches: Batches = None,
    plot: PathLike | None = None,
) -> Report:
    """Check that a runtime computes what eager PyTorch computed at export and, with `steps`, that it keeps up with XLA.

    Args:
        exported: A step, a job, or one step of a job. Without `steps`, it must have a reference.
        runtime: The runtime to check, as for `ExportedStep.compile`. One of your own that is given by its name runs in
            a child process.
        device: A device of that runtime, or a `Mesh`. Every process of that must call this.
        kernels: JAX functions to run in place of composites, by the composites' names.
        precision: "bf16" or "tf32", for a chip that rounds the operands of matmuls to that.
        timeout: The seconds that one compilation or one run may take. Any runtime then runs in a child process, so it
            must be given by its name.
        steps: Train for this many steps on XLA, and have the runtime take each of them from XLA's state.
        batches: The batches of that run, which are used again once they are used up. Either an iterable of the step's
            arguments, or a safetensors file with one more axis in front of each input. By default, the reference's.
        plot: A `.png`, `.svg` or `.pdf` file for the losses of two free runs of that length, the runtime's and XLA's.
            It is written also if a tensor differs.

    Returns:
        A report to print, which says how much of its tolerance the worst tensor uses, and which tensors the
            reference cannot judge.

    Raises:
        VerificationError: A tensor differs, or there is no reference or none that can judge anything. The message
            names the tensors, and in a long run the step.
        CompileError: The runtime is missing, or it rejects the module, crashes or hangs.
        ArgumentError: An argument is wrong.
    """
    precision, targets = checked_precision(precision), checked(exported).targets(device, kernels)
    run = LongRun.planned(exported, targets, steps, batches)
    figure = None if plot is None else LossPlot(run, plot)
    if isinstance(device, Mesh) and runtime != "xla":  # such a runtime gets one device's module, and no device
        check_runs_meshes(runtime, device)
        device = None
    with progress.shown("verify"), isolated(runtime, device, timeout) as runtime:
        if run is None:
            return _against_eager([(target, None) for target in targets], runtime, precision)
        executables, failure = run.on(runtime), None
        try:
            recorded = [pair for pair in zip(targets, executables, strict=True) if pair[0].program.reference]
            report = _against_eager(recorded, runtime, precision)
            if departure := run.follow(executables, runtime, precision):
                raise departure.error()
        except VerificationError as error:
            failure = error
        if figure:
            figure.draw(executables, runtime, precision)
    if failure:
        raise failure
    return dataclasses.replace(report, steps=run.steps)


def _against_eager(
    programs: Sequence[tuple[Target, Executable | None]], runtime: Runtime, precision: str | None
) -> Report:
    reports = []
    for target, executable in programs:
        progress.note(f"compiling {target.label}".strip())
        executable = executable or (target.executable(runtime) if target.program.reference else None)
        reports.append(compare(target.program, runtime, None, None, target.label, precision, True, executable))
    comparisons = tuple(comparison for report in reports for comparison in report.comparisons)
    unjudged = tuple(dict.fromkeys(name for report in reports for name in report.unjudged))
    needed = {report.passes_with for report in reports if report.mismatches}
    passes_with = None if None in needed else next((name for name in reversed(DROPPED_BITS) if name in needed), None)
    if (whole := Report(runtime_name(runtime), comparisons, unjudged, precision, passes_with)).mismatches:
        raise VerificationError(str(whole), WRONG)
    for (target, _), report in zip(programs, reports, strict=True):
        require_judgement(target.program, report, target.label)
    return whole


def require_judgement(exported: ExportedStep, report: Report, label: str = "") -> None:
    """Raise `VerificationError` if a program's reference can judge nothing."""
    if report.unjudged and _proves_nothing(exported, report.unjudged):
        rounding = f" or {report.precision}'s rounding" * bool(report.precision)
        raise VerificationError(
            f"{label}{label and ': '}the reference can judge nothing: in eager PyTorch, "
            f"{_some(report.unjudged)} came out as NaN or within its own noise{rounding}. Export with a batch on "
            "which the step trains"
        )


def _judged(exported: ExportedStep, cases: Sequence[Case]) -> set[str]:
    """Return the results that some case computes, and holds to a tolerance that means something."""
    initial, judged = exported.contents.state, set[str]()
    for case in cases:
        before = initial | case.state
        for name in case.expected.keys() - judged - set(case.unjudged):
            if name not in before or not are_equal(before[name], case.expected[name]):
                judged.add(name)
    return judged


def _proves_nothing(exported: ExportedStep, unjudged: Sequence[str]) -> bool:
    """Return whether only counters and flags are judged, or every weight that the step trains is NaN."""
    assert exported.reference is not None
    signature, cases = exported.signature, exported.reference.cases
    judged, expected = _judged(exported, cases) - set(unjudged), cases[0].expected
    weights = {spec.name for spec in signature.state if spec.kind == PARAMETER}
    lost = weights.intersection(unjudged)
    if lost and not weights & judged and all(np.all(expected[name] != expected[name]) for name in lost):
        return True
    counters = (s.name for s in signature.state if not s.shape and (s.kind == SLOT or is_exact(s.dtype)))
    return not judged - {*counters, RNG}


def compare(
    exported: ExportedStep,
    runtime: Runtime,
    device: Any = None,
    kernels: Kernels = None,
    label: str = "",
    precision: str | None = None,
    suggests_precision: bool = False,
    executable: Executable | None = None,
) -> Report:
    """Do what `verify` does for one program, perhaps compiled already. Return the report also if tensors differ."""
    if exported.reference is None:
        raise VerificationError("the step has no reference to compare with: export it without reference=False")
    signature, executable = exported.signature, executable or exported.compile(runtime, device, kernels).executable
    finer = DROPPED_BITS.get(precision or "", 0)
    would_pass = [name for name, dropped in DROPPED_BITS.items() if suggests_precision and dropped > finer]
    cases, comparisons = [], []
    for index in progress.counted(f"running {label}".strip(), range(len(exported.reference.cases))):
        cases.append(case_allowing(exported, index, precision))
        results = run_once(executable, cases[-1].arguments(signature, exported.contents.state), runtime)
        compared = compare_case(signature, cases[-1], index, results)
        comparisons += [dataclasses.replace(comparison, program=label) for comparison in compared]
        if any(comparison.share > 1 for comparison in compared):
            would_pass = _explaining(would_pass, exported, index, results)
    doubtful = {name for case in cases for name in case.unjudged}
    doubtful -= _judged(exported, cases) if doubtful else set()
    unjudged = tuple(spec.name for spec in signature.results if spec.name in doubtful)
    report = Report(runtime_name(runtime), tuple(comparisons), unjudged, precision)
    return dataclasses.replace(report, passes_with=would_pass[0]) if would_pass and report.mismatches else report


def _explaining(precisions: list[str], exported: ExportedStep, index: int, results: Sequence[Any]) -> list[str]:
    """Return those of the precisions with which a case's results would pass."""
    for count in range(len(precisions), 0, -1):
        try:
            case = case_allowing(exported, index, precisions[count - 1])
        except CompileError:  # advice is not worth losing the report for
            return []
        if mismatches_in(exported.signature, case, results):
            return precisions[count:]
    return precisions


# Bringing up a chip verifies one step again and again.
_emulator = functools.lru_cache(maxsize=4)(Emulator)


def case_allowing(exported: ExportedStep, index: int, precision: str | None) -> Case:
    """Return a case of the reference, with tolerances that allow for matmuls in that precision."""
    assert exported.reference is not None
    case = exported.reference.cases[index]
    if precision is None:
        return case
    progress.note(f"emulating {precision} matmuls")
    arguments = case.arguments(exported.signature, exported.contents.state)
    return widened(case, exported.signature, arguments, _emulator(exported.module).allowances(arguments, precision))
