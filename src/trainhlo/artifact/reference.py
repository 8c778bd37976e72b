"""Holds what eager PyTorch computed for a few steps, so that a runtime can be judged without PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import describe, frozen, to_numpy
from trainhlo.artifact.offsets import Offsets
from trainhlo.artifact.signature import FAILED_CHECK, Signature, TensorSpec
from trainhlo.artifact.sketch import Sketch
from trainhlo.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One step as eager PyTorch took it. Every tensor stands under its name in the signature.

    Attributes:
        inputs: The batch.
        state: The state before the step, without the entries that equal the initial state. Read each with
            `numpy.asarray`.
        expected: The state after the step, and the outputs. Of a large result, a loaded step has only a sketch.
        tolerance: For each expected tensor, the L2 norm that a runtime's error may have. Integers and booleans must be
            exact whatever it says.
        leeway: For integers and booleans that PyTorch itself does not fix, such as an `argmax` among nearly equal
            scores, how many elements may differ.
        unjudged: The results of which this case says nothing: they are all NaN, or noise is as large as their update.
    """

    inputs: dict[str, Any]
    state: dict[str, Any]
    expected: dict[str, Any]
    tolerance: dict[str, float]
    leeway: dict[str, int] = field(default_factory=dict)
    unjudged: tuple[str, ...] = ()

    def arguments(self, signature: Signature, initial_state: Mapping[str, Any]) -> list[np.ndarray]:
        """List the arguments of `@main` for this case.

        Args:
            signature: The step's signature, which gives the order.
            initial_state: The step's initial state, which supplies what `state` leaves out.

        Returns:
            The state's arrays, and then the batch's.
        """
        values = {**initial_state, **self.state, **self.inputs}
        return [to_numpy(values[spec.name]) for spec in signature.arguments]


@dataclass(frozen=True)
class Reference:
    """Eager PyTorch's results for a step, which `verify` compares a runtime with.

    Attributes:
        cases: The steps that were recorded: normally the first, a later one and a probe.
    """

    cases: tuple[Case, ...]

    def checked(self, signature: Signature) -> "Reference":
        """Check that the reference belongs to a signature.

        Args:
            signature: The step's signature.

        Returns:
            A copy whose tensors are read-only NumPy arrays.

        Raises:
            ArgumentError: There is no case, or a tensor or tolerance is missing, unknown or of another type.
        """
        if not self.cases:
            raise ArgumentError("a reference needs at least one case")
        return Reference(tuple(_checked_case(case, signature, i) for i, case in enumerate(self.cases)))


def for_signature(reference: Reference, signature: Signature) -> Reference:
    """Adapt a reference that was recorded from a function with other argument names, and that passed its checks."""
    names = [spec.name for spec in signature.inputs]
    if any(len(case.inputs) != len(names) for case in reference.cases):
        raise ArgumentError(f"the reference was not recorded with the step's {len(names)} input tensors")
    checks = [FAILED_CHECK.name] if signature.checks else []
    cases = (
        replace(
            case,
            inputs=dict(zip(names, case.inputs.values(), strict=True)),
            expected=case.expected | dict.fromkeys(checks, np.zeros((), FAILED_CHECK.dtype)),
            tolerance=case.tolerance | dict.fromkeys(checks, 0.0),
        )
        for case in reference.cases
    )
    return Reference(tuple(cases))


def _checked_case(case: Case, signature: Signature, index: int) -> Case:
    where = f"reference case {index}"
    tolerance = {}
    for spec in signature.results:
        tolerance[spec.name] = float(case.tolerance.get(spec.name, math.nan))
        if not 0 <= tolerance[spec.name] < math.inf:
            raise ArgumentError(
                f"{where} needs a finite tolerance for {spec.name}, not {case.tolerance.get(spec.name)}"
            )
    if unknown := {*case.leeway, *case.unjudged} - tolerance.keys():
        raise ArgumentError(
            f"{where} has a leeway for {min(map(str, unknown))} or calls it unjudged, but it is no result"
        )
    if not all(type(count) is int and count >= 0 for count in case.leeway.values()):
        raise ArgumentError(f"the leeway of {where} must count elements, and is {case.leeway}")
    changed = [spec for spec in signature.state if spec.name in case.state]
    return Case(
        checked_arrays(case.inputs, signature.inputs, f"the inputs of {where}"),
        checked_arrays(case.state, changed, f"the state of {where}"),
        checked_arrays(case.expected, signature.results, f"the results of {where}"),
        tolerance,
        dict(case.leeway),
        tuple(case.unjudged),
    )


def checked_arrays(arrays: Mapping[str, Any], specs: Sequence[TensorSpec], what: str) -> dict[str, Any]:
    """Return read-only copies of the arrays. Raises `ArgumentError` unless they match `specs` exactly."""
    if unknown := arrays.keys() - {spec.name for spec in specs}:
        raise ArgumentError(f"{min(map(str, unknown))} is in {what}, but not in the signature")
    for spec in specs:
        if not spec.matches(arrays.get(spec.name)):
            actual = describe(arrays[spec.name]) if spec.name in arrays else "missing"
            raise ArgumentError(f"{spec.name} is {spec} in the signature, but {actual} in {what}")
    values = ((spec.name, arrays[spec.name]) for spec in specs)
    return {name: value if isinstance(value, Offsets | Sketch) else frozen(value) for name, value in values}
