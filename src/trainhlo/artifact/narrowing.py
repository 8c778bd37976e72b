"""Replaces 64-bit types by 32-bit ones in a signature, state and reference. `passes/narrowing.py` does the module."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trainhlo.artifact.arrays import NARROWER, cast_if_fits
from trainhlo.artifact.folder import Contents
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import ArgumentError

# Inside a module there is one more wide type than a signature may hold.
NARROWER_IN_MODULE = NARROWER | {"complex128": "complex64"}


def narrow(contents: Contents, module: bytes) -> Contents:
    """Return the contents with 32-bit types, around a `module` that has them already."""
    old = contents.signature
    state, inputs, outputs = (tuple(map(narrow_spec, specs)) for specs in (old.state, old.inputs, old.outputs))
    reference = contents.reference and Reference(tuple(map(_narrow_case, contents.reference.cases)))
    signature = dataclasses.replace(old, state=state, inputs=inputs, outputs=outputs)
    return Contents(module, signature, narrow_arrays(contents.state), reference)


def narrow_spec(spec: TensorSpec) -> TensorSpec:
    return dataclasses.replace(spec, dtype=NARROWER[spec.dtype], narrowed=True) if spec.dtype in NARROWER else spec


def narrow_array(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.name not in NARROWER_IN_MODULE:
        return array
    dtype = NARROWER_IN_MODULE[array.dtype.name]
    cast = cast_if_fits(array, dtype)
    if cast is None:
        value = next(value for value in array.flat if cast_if_fits(np.asarray(value), dtype) is None)
        raise ArgumentError(f"cannot narrow the step: {name} holds {value}, which does not fit {dtype}")
    return cast


def narrow_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: narrow_array(name, array) for name, array in arrays.items()}


def _narrow_case(case: Case) -> Case:
    tolerance = dict(case.tolerance)
    for name, array in case.expected.items():
        if array.dtype == np.float64:  # it is now computed and stored with float32's rounding
            tolerance[name] += 2**-20 * float(np.linalg.norm(array[np.isfinite(array)]))
    inputs, state, expected = map(narrow_arrays, (case.inputs, case.state, case.expected))
    return dataclasses.replace(case, inputs=inputs, state=state, expected=expected, tolerance=tolerance)
