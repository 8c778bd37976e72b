"""Keeps float8 from IREE, whose conversions turn some small numbers into zero, and NaN into 480."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.artifact.arrays import is_float8
from trainhlo.hlo import float8, ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type, to_attribute
from trainhlo.passes.precision import compute_in
from trainhlo.passes.splice import Splicer

_TO_FLOAT32 = {dtype: "float32" for dtype in ir.DTYPES.values() if is_float8(dtype)}
_BY_HAND = ("stablehlo.convert", "stablehlo.constant")
_KEEPS_BITS = {*ir.STRUCTURE, *ir.CONTROL_FLOW, *ir.MOVES_VALUES, "func.call"} | {
    f"stablehlo.{name}"
    for name in ("bitcast_convert", "optimization_barrier", "select", "gather", "dynamic_slice", "dynamic_update_slice")
}


def float8_as_bytes(module: ir.Module) -> ir.Module:
    """Hold each float8 value as uint8, also the arguments and results, and compute on it in float32."""
    if not any(map(_has_float8, ir.walk(module))):
        return module
    for op in reversed(ir.walk(module)):  # an op before those in its regions, which it takes with it
        if op.parent is not None and op.parent.name in ir.CONTROL_FLOW and _computes_in_float8(op):
            compute_in(op, _TO_FLOAT32)
    ops = [(op, list(map(_dtype, (*op.operands, *op.results)))) for op in ir.walk(module) if _has_float8(op)]
    for value in (value for op, _ in ops for value in (*op.results, *ir.block_arguments(op))):
        value.set_type(_as_bytes(value.type))
    splicer = Splicer(module)
    for op, dtypes in ops:
        if op.name == "stablehlo.convert":
            splicer.replace(op, functools.partial(_convert, dtypes[0], dtypes[1]), tuple(dtypes))
        elif op.name == "stablehlo.constant":
            values = np.broadcast_to(ir.constant_array(op), op.result.type.shape).astype(dtypes[0])
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, [stablehlo.constant(to_attribute(values.view(np.uint8)))])
    for function in ir.functions(module).values():
        old = ir.function_type(function)
        ir.set_function_type(function, list(map(_as_bytes, old.inputs)), list(map(_as_bytes, old.results)))
    return module


def _dtype(value: ir.Value) -> str:
    return ir.shape_and_dtype(value.type)[1]


def _has_float8(op: ir.Op) -> bool:
    return any(is_float8(_dtype(value)) for value in (*op.operands, *op.results, *ir.block_arguments(op)))


def _computes_in_float8(op: ir.Op) -> bool:
    return op.name not in _KEEPS_BITS and op.name not in _BY_HAND and _has_float8(op)


def _as_bytes(kind: Any) -> Any:
    shape, dtype = ir.shape_and_dtype(kind)
    return tensor_type(shape, "uint8") if is_float8(dtype) else kind


def _convert(source: str, target: str, x: jax.Array) -> jax.Array:
    if is_float8(source):
        x = float8.from_bytes(x, np.dtype(source))
    elif source in ("float16", "bfloat16"):
        x = lax.optimization_barrier(x)  # or IREE would skip the rounding that has made it
    if not is_float8(target):
        return x.astype(target)
    return float8.to_bytes(x if source == "float64" else x.astype(jnp.float32), np.dtype(target))
