"""Judges a runtime by one step from the same state as eager PyTorch, tensor by tensor.

Whole runs cannot be compared: training amplifies rounding errors, so two correct runs drift apart.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo import progress
from trainhlo.artifact.arrays import is_array, is_exact, to_numpy
from trainhlo.artifact.cases import are_equal
from trainhlo.artifact.distance import distance
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state_names import PARAMETER, RNG, SLOT
from trainhlo.errors import CompileError, VerificationError, printable
from trainhlo.exported import Exported, ExportedStep, Kernels
from trainhlo.job import checked
from trainhlo.run.protocol import Executable, Runtime, blaming, check_results, runtime_name
from trainhlo.tools.rounding import DROPPED_BITS, Emulator, checked_precision, widened

_SHOWN = 10


@dataclass(frozen=True)
class Comparison:
    """How far a runtime's result is from eager's, for one tensor of one reference case."""

    case: int
    name: str
    error: float  # the L2 norm of the difference or, if `is_count`, the number of elements that differ
    tolerance: float
    is_count: bool = False
    program: str = ""  # in a job: the step's name, and the call that the program takes

    @property
    def share(self) -> float:
        """The part of the tolerance that is used; above 1 is a mismatch."""
        if self.error == 0:
            return 0.0
        return self.error / self.tolerance if self.tolerance else math.inf

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"{self.name} has NaN or infinity in other places than PyTorch"
        if self.is_count:
            return f"{self.name} differs in {self.error:.0f} elements, and ties explain {self.tolerance:.0f}"
        if not self.tolerance:
            return f"{self.name} is off by {self.error:.3g}, and must be exact"
        return f"{self.name} is off by {self.error:.3g}, {self.share:.3g} times its tolerance of {self.tolerance:.3g}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. Print it for a summary."""

    runtime: str
    comparisons: tuple[Comparison, ...]
    unjudged: tuple[str, ...] = ()  # the results in which the reference could not have shown a fault
    precision: str | None = None  # that was allowed for
    passes_with: str | None = None  # after a mismatch: the finest precision that would explain all of it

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
        if self.passes_with:
            lines.append(advice_on_precision(self.passes_with))
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        worst = max((comparison.share for comparison in self.comparisons), default=0.0)
        unjudged = f", {len(self.unjudged)} not judged" if self.unjudged else ""
        return f"<Report: {self._verdict} in {len(self._cases)} cases, at most {worst:.1%} of a tolerance{unjudged}>"

    @property
    def _verdict(self) -> str:
        allowing = f", allowing for {self.precision} matmuls" * bool(self.precision)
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
) -> Report:
    """Check that a runtime computes what eager PyTorch computed at export.

    Args:
        exported: A step, a job, or one step of a job. It must have a reference.
        runtime: The runtime to check, as for `ExportedStep.compile`.
        device: A device of that runtime, or a `DataParallel`.
        kernels: JAX functions to run in place of composites, by the composites' names.
        precision: "bf16" or "tf32", for a chip that rounds the operands of matmuls to that.

    Returns:
        A report to print, which says how much of its tolerance the worst tensor uses, and which tensors the
            reference cannot judge.

    Raises:
        VerificationError: A tensor differs, or there is no reference or none that can judge anything. The message
            names the tensors.
        CompileError: The runtime is missing, or cannot compile or run the module.
        ArgumentError: An argument is wrong.
    """
    with progress.shown("verify"):
        precision, programs = checked_precision(precision), checked(exported).targets(device, kernels)
        reports = [compare(x.program, runtime, x.device, x.kernels, x.label, precision, True) for x in programs]
    comparisons = tuple(comparison for report in reports for comparison in report.comparisons)
    unjudged = tuple(dict.fromkeys(name for report in reports for name in report.unjudged))
    needed = {report.passes_with for report in reports if report.mismatches}
    passes_with = (
        None
        if None in needed
        else next((precision for precision in reversed(DROPPED_BITS) if precision in needed), None)
    )
    if (whole := Report(runtime_name(runtime), comparisons, unjudged, precision, passes_with)).mismatches:
        raise VerificationError(str(whole))
    for target, report in zip(programs, reports, strict=True):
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
    progress.note(f"compiling {label}".strip())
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
        if any(comparison.share > 1 for comparison in compare_case(exported.signature, case, index, results)):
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


def run_once(executable: Executable, arguments: Sequence[np.ndarray], runtime: Runtime) -> Sequence[Any]:
    """Call an executable on copies of the arguments. Its failure becomes a `CompileError`."""
    with blaming(runtime, "fails to run the module"):
        results = executable(*(np.array(array, order="C") for array in arguments))
        # A lazy runtime fails only when its results are read.
        return [to_numpy(x) if is_array(x) else x for x in results] if isinstance(results, list | tuple) else results


def compare_case(signature: Signature, case: Case, index: int, results: Sequence[Any]) -> list[Comparison]:
    """Compare the results of `@main` with those of reference case number `index`."""
    check_results(results, signature.results)

    def compared(spec: TensorSpec, result: np.ndarray) -> Comparison:
        name, expected = spec.name, case.expected[spec.name]
        if is_exact(spec.dtype) and case.leeway.get(name):
            return Comparison(index, name, float(np.sum(result != expected)), case.leeway[name], is_count=True)
        return Comparison(
            index, name, distance(result, expected), 0.0 if is_exact(spec.dtype) else case.tolerance[name]
        )

    return list(map(compared, signature.results, map(to_numpy, results)))
