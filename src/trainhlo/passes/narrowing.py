"""Replaces a module's 64-bit types by 32-bit ones, for hardware that has none."""

from typing import Any

import numpy as np

from trainhlo.artifact.narrowing import NARROWER_IN_MODULE, narrow_array
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import tensor_type, to_attribute
from trainhlo.hlo.location import Origin

# These read or make the bits of a value, so they mean something else on a narrower one.
_DEPEND_ON_WIDTH = {
    f"stablehlo.{name}"
    for name in ("bitcast_convert", "count_leading_zeros", "popcnt", "rng_bit_generator", "shift_left")
}


def narrow_types(module: ir.Module) -> ir.Module:
    """Give every 64-bit value a 32-bit type. Raises `ArgumentError` for a constant or an op that needs all 64 bits."""
    ops = ir.walk(module)
    for op in ops:
        if op.name in _DEPEND_ON_WIDTH and any(x.type != _narrow_type(x.type) for x in (*op.operands, *op.results)):
            raise ArgumentError(f"cannot narrow the step: {op.name}{_place(op)} works on the bits of a 64-bit value")
    for op in ops:
        if op.name == "stablehlo.constant" and op.result.type != _narrow_type(op.result.type):
            op.attributes["value"] = to_attribute(_narrow_constant(op))
        if op.name == "func.func":
            old = ir.function_type(op)
            ir.set_function_type(op, list(map(_narrow_type, old.inputs)), list(map(_narrow_type, old.results)))
        for value in (*op.results, *ir.block_arguments(op)):
            value.set_type(_narrow_type(value.type))
    return module


def _narrow_type(wide: Any) -> Any:
    shape, dtype = ir.shape_and_dtype(wide)
    return tensor_type(shape, NARROWER_IN_MODULE[dtype]) if dtype in NARROWER_IN_MODULE else wide


def _place(op: ir.Op) -> str:
    layer = Origin.of(op).layer
    return f" in {layer}" if layer else ""


def _narrow_constant(op: ir.Op) -> np.ndarray:
    values = np.array(op.attributes["value"])
    dtype = NARROWER_IN_MODULE[values.dtype.name]
    users = {use.owner.operation.name for use in op.result.uses}
    if values.dtype.kind in "iu" and not values.shape and users <= {"stablehlo.reduce", "stablehlo.reduce_window"}:
        # A maximum starts from the smallest integer of its type, whichever that is.
        wide, slim = np.iinfo(values.dtype), np.iinfo(dtype)
        values = np.asarray({wide.min: slim.min, wide.max: slim.max}.get(int(values), values), values.dtype)
    cast = narrow_array(f"a constant{_place(op)}", values)
    if (vanished := values[(cast == 0) & (values != 0)]).size:
        raise ArgumentError(
            f"cannot narrow the step: a constant{_place(op)} holds {vanished[0]}, which is 0 in {dtype}"
        )
    return cast
