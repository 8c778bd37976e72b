"""Computes in float64 from a subnormal constant to the op that magnifies it.

Most devices flush subnormal numbers to zero, and eager PyTorch on a CPU does not. `log(mask + 1e-45)` would be minus
infinity where eager has -103. In float64 that constant is an ordinary number.
"""

import numpy as np

from trainhlo.aten.source import refuse
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type, to_attribute

_MAGNIFIES = {f"stablehlo.{name}" for name in ("log", "sqrt", "rsqrt", "cbrt", "power", "sign", "compare", "atan2")}
_PASSES_ON = ir.MOVES_VALUES | {
    f"stablehlo.{name}"
    for name in ("add", "subtract", "multiply", "divide", "negate", "abs", "maximum", "minimum", "clamp", "select")
}
_PASSES_ON |= {"stablehlo.convert", "stablehlo.reduce", "stablehlo.gather"}
_TINY = float(np.finfo(np.float32).tiny)


def widen_subnormals(module: ir.Module) -> ir.Module:
    """Rewrite the ops that lead from a subnormal constant to a logarithm, a root, a divisor or a comparison."""
    ops = ir.walk(module)
    tiny = {op.result for op in ops if op.name == "stablehlo.constant" and _is_subnormal(op)}
    if not tiny:
        return module
    for op in ops:
        if op.name in _PASSES_ON and len(op.results) == 1 and ir.is_float(op.result) and _reads(op, tiny):
            tiny.update(() if _magnifies(op, tiny) else op.results)
    needed: set[ir.Value] = set()
    for op in reversed(ops):
        if _magnifies(op, tiny) or not needed.isdisjoint(op.results):
            needed.update(tiny.intersection(op.operands))
    chosen = [op for op in ops if _magnifies(op, needed) or not needed.isdisjoint(op.results)]
    wide: dict[ir.Value, ir.Value] = {}
    for op in chosen:
        with mlir.InsertionPoint(op), op.location:
            wide[op.result] = _in_float64(op, wide)
    # Last, since the ops above are found by their old operands.
    for op in reversed(chosen):
        with mlir.InsertionPoint(op), op.location:
            is_used = next(iter(op.result.uses), None) is not None
            ir.replace(op, [stablehlo.convert(op.result.type, wide[op.result]) if is_used else wide[op.result]])
    return module


def _is_subnormal(constant: ir.Op) -> bool:
    dtype = ir.shape_and_dtype(constant.result.type)[1]
    if dtype not in ("float32", "float64", "bfloat16"):
        return False
    sizes = abs(ir.constant_array(constant))
    return bool(((sizes > 0) & (sizes < (np.finfo(np.float64).tiny if dtype == "float64" else _TINY))).any())


def _reads(op: ir.Op, values: set[ir.Value]) -> bool:
    return not values.isdisjoint(op.operands)


def _magnifies(op: ir.Op, tiny: set[ir.Value]) -> bool:
    return op.operands[1] in tiny if op.name == "stablehlo.divide" else op.name in _MAGNIFIES and _reads(op, tiny)


def _widened(value: ir.Value) -> ir.Value:
    return stablehlo.convert(tensor_type(value.type.shape, "float64"), value)


def _in_float64(op: ir.Op, wide: dict[ir.Value, ir.Value]) -> ir.Value:
    if op.name == "stablehlo.constant":
        if ir.shape_and_dtype(op.result.type)[1] == "float64":
            refuse("a float64 constant is subnormal, and devices flush it to zero", "Use one above 2.3e-308.")
        values = np.broadcast_to(ir.constant_array(op), op.result.type.shape)
        # Off by float64's last bit, or a compiler would see that float32 holds it, and compute in that again.
        return stablehlo.constant(to_attribute(np.where(abs(values) < _TINY, values * (1 + 2**-52), values)))
    operands = {
        operand: wide[operand] if operand in wide else _widened(operand)
        for operand in op.operands
        if ir.is_float(operand)
    }
    if op.name == "stablehlo.convert":  # ordinary values are rounded as before
        exact = operands[op.operands[0]]
        limit = stablehlo.constant(to_attribute(np.array(_TINY)))
        limit = stablehlo.broadcast_in_dim(exact.type, limit, [])
        is_tiny = stablehlo.compare(stablehlo.abs(exact), limit, stablehlo.ComparisonDirectionAttr.get("LT"))
        return stablehlo.select(is_tiny, exact, _widened(stablehlo.convert(op.result.type, exact)))
    (copy,) = ir.clone_ops([op], operands)
    for value in (*ir.block_arguments(copy), *(result for inner in ir.walk(copy) for result in inner.results)):
        if ir.is_float(value):
            value.set_type(tensor_type(value.type.shape, "float64"))
    return copy.result
