"""Compares what a runtime has returned with what a case expects, tensor by tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import is_exact, to_numpy
from trainhlo.artifact.distance import distance
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.run.protocol import check_results


@dataclass(frozen=True)
class Comparison:
    """How far a runtime's result is from the expected one, for one tensor of one case."""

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
            return f"{self.name} has NaN or infinity in other places than it should"
        if self.is_count:
            return f"{self.name} differs in {self.error:.0f} elements, and ties explain {self.tolerance:.0f}"
        if not self.tolerance:
            return f"{self.name} is off by {self.error:.3g}, and must be exact"
        return f"{self.name} is off by {self.error:.3g}, {self.share:.3g} times its tolerance of {self.tolerance:.3g}"


def compare_case(signature: Signature, case: Case, index: int, results: Sequence[Any]) -> list[Comparison]:
    """Compare the results of `@main` with those of case number `index`."""
    check_results(results, signature.results)

    def compared(spec: TensorSpec, result: np.ndarray) -> Comparison:
        name, expected = spec.name, case.expected[spec.name]
        if is_exact(spec.dtype) and case.leeway.get(name):
            return Comparison(index, name, float(np.sum(result != expected)), case.leeway[name], is_count=True)
        return Comparison(
            index, name, distance(result, expected), 0.0 if is_exact(spec.dtype) else case.tolerance[name]
        )

    return list(map(compared, signature.results, map(to_numpy, results)))


def mismatches_in(signature: Signature, case: Case, results: Sequence[Any]) -> list[Comparison]:
    """Return the results of `@main` that are out of a case's tolerances, in the signature's order."""
    return [comparison for comparison in compare_case(signature, case, 0, results) if comparison.share > 1]
