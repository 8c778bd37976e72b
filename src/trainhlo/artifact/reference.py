"""What eager PyTorch computed for a few steps, kept so that any runtime can be judged without PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import describe, frozen
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One step of eager PyTorch, with every tensor under its name in the signature."""

    inputs: dict[str, Any]
    state: dict[str, Any]  # the starting state, less the entries that equal the initial state
    expected: dict[str, Any]  # the new state and the outputs
    tolerance: dict[str, float]  # bounds the L2 norm of the error; integers and booleans must be exact

    def arguments(self, signature: Signature, initial_state: Mapping[str, Any]) -> list[np.ndarray]:
        """The arguments of `@main` for this case."""
        values = {**initial_state, **self.state, **self.inputs}
        return [values[spec.name] for spec in signature.arguments]


@dataclass(frozen=True)
class Reference:
    """The cases that `verify` runs: the first step and a later one."""

    cases: tuple[Case, ...]

    def checked(self, signature: Signature) -> "Reference":
        """A copy in read-only NumPy arrays. Refuses a reference that belongs to another signature."""
        if not self.cases:
            raise ArgumentError("a reference needs at least one case")
        return Reference(tuple(_checked_case(case, signature, i) for i, case in enumerate(self.cases)))


def _checked_case(case: Case, signature: Signature, index: int) -> Case:
    where = f"reference case {index}"
    tolerance = {}
    for spec in signature.results:
        tolerance[spec.name] = float(case.tolerance.get(spec.name, math.nan))
        if not 0 <= tolerance[spec.name] < math.inf:
            raise ArgumentError(
                f"{where} needs a finite tolerance for {spec.name}, not {case.tolerance.get(spec.name)}"
            )
    changed = [spec for spec in signature.state if spec.name in case.state]
    return Case(
        checked_arrays(case.inputs, signature.inputs, f"the inputs of {where}"),
        checked_arrays(case.state, changed, f"the state of {where}"),
        checked_arrays(case.expected, signature.results, f"the results of {where}"),
        tolerance,
    )


def checked_arrays(arrays: Mapping[str, Any], specs: Sequence[TensorSpec], what: str) -> dict[str, np.ndarray]:
    """Read-only copies of the arrays, which must be exactly those that the specs describe."""
    if unknown := arrays.keys() - {spec.name for spec in specs}:
        raise ArgumentError(f"{min(map(str, unknown))} is in {what}, but not in the signature")
    for spec in specs:
        if not spec.matches(arrays.get(spec.name)):
            found = describe(arrays[spec.name]) if spec.name in arrays else "missing"
            raise ArgumentError(f"{spec.name} is {spec} in the signature, but {found} in {what}")
    return {spec.name: frozen(arrays[spec.name]) for spec in specs}
