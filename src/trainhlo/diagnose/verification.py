"""Judges a runtime by one step from the same state as eager PyTorch, tensor by tensor.

Whole runs cannot be compared: training amplifies rounding errors, so two correct runs drift apart.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import is_exact, to_numpy
from trainhlo.artifact.distance import distance
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state_names import PARAMETER, RNG, SLOT
from trainhlo.errors import ArgumentError, CompileError, VerificationError
from trainhlo.exported import ExportedStep
from trainhlo.run.protocol import Executable, Runtime, check_results, runtime_name

_SHOWN = 10


@dataclass(frozen=True)
class Comparison:
    """How far a runtime's result is from eager's, for one tensor of one reference case."""

    case: int
    name: str
    error: float  # the L2 norm of the difference or, if `is_count`, the number of elements that differ
    tolerance: float
    is_count: bool = False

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


@dataclass(frozen=True)
class Report:
    """What `verify` found. Print it for a summary."""

    runtime: str
    comparisons: tuple[Comparison, ...]
    unjudged: tuple[str, ...] = ()  # the results in which the reference could not have shown a fault

    @property
    def mismatches(self) -> list[Comparison]:
        """The tensors that are out of tolerance, the worst first."""
        return sorted((found for found in self.comparisons if found.share > 1), key=lambda found: -found.share)

    def __str__(self) -> str:
        mismatches = self.mismatches
        lines = [f"{self.runtime} {'differs from' if mismatches else 'matches'} eager PyTorch"]
        for case in sorted({found.case for found in self.comparisons}):
            compared = [found for found in self.comparisons if found.case == case]
            wrong = [found for found in mismatches if found.case == case]
            if wrong:
                lines.append(f"  case {case}: {len(wrong)} of {len(compared)} tensors differ")
                lines += [f"    {found}" for found in wrong[:_SHOWN]]
                lines += [f"    and {len(wrong) - _SHOWN} more"] if wrong[_SHOWN:] else []
            else:
                worst = max(compared, key=lambda found: found.share)
                closest = (
                    f"; {worst.name} uses the most of its tolerance, {worst.share:.1%}" if worst.share else " exactly"
                )
                lines.append(f"  case {case}: {len(compared)} tensors agree{closest}")
        if self.unjudged:
            lines.append(f"  not judged, being NaN or within PyTorch's own noise: {_some(self.unjudged)}")
        return "\n".join(lines)

    __repr__ = __str__


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")


def verify(
    exported: ExportedStep,
    runtime: Runtime = "xla",
    device: Any = None,
    kernels: Mapping[str, Callable[..., Any]] | None = None,
) -> Report:
    """Check that a runtime computes what eager PyTorch computed at export.

    Args:
        exported: The step. It must have a reference.
        runtime: The runtime to check, as for `ExportedStep.compile`.
        device: A device of that runtime, or a `DataParallel`.
        kernels: JAX functions to run in place of composites, by the composites' names.

    Returns:
        A report to print, which says how much of its tolerance the worst tensor uses, and which tensors the
            reference cannot judge.

    Raises:
        VerificationError: A tensor differs, or there is no reference or none that can judge anything. The message
            names the tensors.
        CompileError: The runtime is missing, or cannot compile or run the module.
        ArgumentError: An argument is wrong.
    """
    return require_match(exported, compare(exported, runtime, device, kernels))


def require_match(exported: ExportedStep, report: Report) -> Report:
    """Return the report, unless a tensor differs or the reference can judge nothing."""
    if report.mismatches:
        raise VerificationError(str(report))
    if report.unjudged and _proves_nothing(exported, report.unjudged):
        raise VerificationError(
            f"the reference can judge nothing: in eager PyTorch, {_some(report.unjudged)} came out as NaN or within "
            "its own noise. Export with a batch on which the step trains"
        )
    return report


def _judged(exported: ExportedStep) -> set[str]:
    """Return the results that some case computes, and holds to a tolerance that means something."""
    assert exported.reference is not None
    initial, judged = exported.initial_state, set[str]()
    for case in exported.reference.cases:
        before = initial | case.state
        for name in case.expected.keys() - judged - set(case.unjudged):
            if name not in before or before[name].tobytes() != case.expected[name].tobytes():
                judged.add(name)
    return judged


def _proves_nothing(exported: ExportedStep, unjudged: Sequence[str]) -> bool:
    """Return whether only counters and flags are judged, or every weight that the step trains is NaN."""
    assert exported.reference is not None
    signature, judged, expected = exported.signature, _judged(exported), exported.reference.cases[0].expected
    weights = {spec.name for spec in signature.state if spec.kind == PARAMETER}
    lost = weights.intersection(unjudged)
    if lost and not weights & judged and all((expected[name] != expected[name]).all() for name in lost):
        return True
    counters = (s.name for s in signature.state if not s.shape and (s.kind == SLOT or is_exact(s.dtype)))
    return not judged - {*counters, RNG}


def compare(
    exported: ExportedStep,
    runtime: Runtime,
    device: Any = None,
    kernels: Mapping[str, Callable[..., Any]] | None = None,
) -> Report:
    """Do what `verify` does, but return the report also if tensors differ."""
    if not isinstance(exported, ExportedStep):
        raise ArgumentError(
            f"expected an ExportedStep, not a {type(exported).__name__}: open a path with trainhlo.load"
        )
    if exported.reference is None:
        raise VerificationError("the step has no reference to compare with: export it without reference=False")
    executable = exported.compile(runtime, device, kernels).executable
    comparisons = []
    for index, case in enumerate(exported.reference.cases):
        results = run_once(executable, case.arguments(exported.signature, exported.initial_state), runtime)
        comparisons += compare_case(exported.signature, case, index, results)
    doubtful = {name for case in exported.reference.cases for name in case.unjudged}
    doubtful -= _judged(exported) if doubtful else set()
    unjudged = tuple(spec.name for spec in exported.signature.results if spec.name in doubtful)
    return Report(runtime_name(runtime), tuple(comparisons), unjudged)


def run_once(executable: Executable, arguments: Sequence[np.ndarray], runtime: Runtime) -> Sequence[Any]:
    """Call an executable on copies of the arguments. Its failure becomes a `CompileError`."""
    try:
        return executable(*(np.array(array, order="C") for array in arguments))
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error)[:2000]}"
        raise CompileError(f"the runtime {runtime_name(runtime)} fails to run the module: {reason}") from error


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
