"""Replacing 64-bit types by 32-bit ones, for hardware that has none."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import NARROWER, cast_if_fits
from trainhlo.artifact.folder import Contents
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.location import Origin

_NARROWER = NARROWER | {"complex128": "complex64"}
# These read or make the bits of a value, so they mean something else on a narrower one.
_DEPEND_ON_WIDTH = {
    f"stablehlo.{name}"
    for name in ("bitcast_convert", "count_leading_zeros", "popcnt", "rng_bit_generator", "shift_left")
}


def narrow(contents: Contents) -> Contents:
    old = contents.signature
    state, inputs, outputs = (tuple(map(_narrow_spec, specs)) for specs in (old.state, old.inputs, old.outputs))
    reference = contents.reference and Reference(tuple(map(_narrow_case, contents.reference.cases)))
    return Contents(
        _narrow_module(contents.module),
        Signature(state, inputs, outputs, old.nesting),
        _narrow_arrays(contents.state),
        reference,
    )


def _narrow_spec(spec: TensorSpec) -> TensorSpec:
    return dataclasses.replace(spec, dtype=NARROWER[spec.dtype], narrowed=True) if spec.dtype in NARROWER else spec


def _narrow_array(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.name not in _NARROWER:
        return array
    dtype = _NARROWER[array.dtype.name]
    cast = cast_if_fits(array, dtype)
    if cast is None:
        value = next(value for value in array.flat if cast_if_fits(np.asarray(value), dtype) is None)
        raise ArgumentError(f"cannot narrow the step: {name} holds {value}, which does not fit {dtype}")
    return cast


def _narrow_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: _narrow_array(name, array) for name, array in arrays.items()}


def _narrow_case(case: Case) -> Case:
    tolerance = dict(case.tolerance)
    for name, array in case.expected.items():
        if array.dtype == np.float64:  # it is now computed and stored with float32's rounding
            tolerance[name] += 2**-20 * float(np.linalg.norm(array[np.isfinite(array)]))
    return Case(_narrow_arrays(case.inputs), _narrow_arrays(case.state), _narrow_arrays(case.expected), tolerance)


def _narrow_type(tensor_type: Any) -> Any:
    shape, dtype = ir.shape_and_dtype(tensor_type)
    return ir.tensor_type(shape, _NARROWER[dtype]) if dtype in _NARROWER else tensor_type


def _narrow_module(bytecode: bytes) -> bytes:
    with ir.opened(bytecode) as module:
        ops = ir.walk(module)
        for op in ops:
            if op.name in _DEPEND_ON_WIDTH and any(x.type != _narrow_type(x.type) for x in (*op.operands, *op.results)):
                raise ArgumentError(
                    f"cannot narrow the step: {op.name}{_place(op)} works on the bits of a 64-bit value"
                )
        for op in ops:
            if op.name == "stablehlo.constant" and op.result.type != _narrow_type(op.result.type):
                op.attributes["value"] = ir.to_attribute(_narrow_constant(op))
            if op.name == "func.func":
                old = ir.function_type(op)
                ir.set_function_type(op, list(map(_narrow_type, old.inputs)), list(map(_narrow_type, old.results)))
            for value in (*op.results, *ir.block_arguments(op)):
                value.set_type(_narrow_type(value.type))
        return ir.serialize(module)


def _place(op: ir.Op) -> str:
    layer = Origin.of(op).layer
    return f" in {layer}" if layer else ""


def _narrow_constant(op: ir.Op) -> np.ndarray:
    values = np.array(op.attributes["value"])
    dtype = _NARROWER[values.dtype.name]
    users = {use.owner.operation.name for use in op.result.uses}
    if values.dtype.kind in "iu" and not values.shape and users <= {"stablehlo.reduce", "stablehlo.reduce_window"}:
        # A maximum starts from the smallest integer of its type, whichever that is.
        wide, slim = np.iinfo(values.dtype), np.iinfo(dtype)
        values = np.asarray({wide.min: slim.min, wide.max: slim.max}.get(int(values), values), values.dtype)
    cast = _narrow_array(f"a constant{_place(op)}", values)
    if (vanished := values[(cast == 0) & (values != 0)]).size:
        raise ArgumentError(
            f"cannot narrow the step: a constant{_place(op)} holds {vanished[0]}, which is 0 in {dtype}"
        )
    return cast
