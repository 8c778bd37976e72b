"""Computes an op in a wider dtype, for a chip that has the op only for that."""

from collections.abc import Callable

import numpy as np

from trainhlo.artifact.arrays import is_float8
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute
from trainhlo.passes.precision import compute_in

# Each of these holds all values of its key.
_WIDER = {
    **dict.fromkeys(("float16", "bfloat16"), ("float32",)),
    **{dtype: ("bfloat16", "float32") for dtype in ir.DTYPES.values() if is_float8(dtype)},
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), ("int32", "int64")),
    **dict.fromkeys(("int32", "uint32"), ("int64",)),
}
# In a wider type these give other results, or none.
_BOUND_TO_TYPE = {
    f"stablehlo.{name}"
    for family in (
        "convert bitcast_convert reduce_precision constant rng_bit_generator while if case",
        "not popcnt count_leading_zeros shift_left shift_right_arithmetic shift_right_logical",
    )
    for name in family.split()
}


def widen(op: ir.Op, has: Callable[[str, set[str]], bool]) -> ir.Op | None:
    """Replace an op by its wider form between converts, and return that. Return None if the chip has none."""
    dtypes, wider = ir.computed_dtypes(op), {}
    for dtype in (dtype for dtype in dtypes if not has(op.name, {dtype})):
        fitting = (x for x in _WIDER.get(dtype, ()) if has(op.name, {x}) and has("stablehlo.convert", {dtype, x}))
        if (wide := next(fitting, None)) is None:
            return None
        wider[dtype] = wide
    if op.name == "stablehlo.constant" and wider and ir.is_float(op.result):
        values = np.broadcast_to(ir.constant_array(op), op.result.type.shape).astype(np.float32)
        with mlir.InsertionPoint(op), op.location:
            constant = stablehlo.constant(to_attribute(values))
            ir.replace(op, [stablehlo.convert(op.result.type, constant)])
        return constant.owner
    names = {inner.name for inner in ir.walk(op)}
    # A predicate must stay boolean, and a comparison says in an attribute that it is unsigned.
    keeps_type = (
        {"stablehlo.compare", "stablehlo.select"} if any(x.startswith(("bool", "uint")) for x in wider) else set()
    )
    return compute_in(op, wider) if wider and names.isdisjoint(_BOUND_TO_TYPE | keeps_type) else None
