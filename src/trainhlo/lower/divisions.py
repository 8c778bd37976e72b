"""Keeps a division a division where its last bit matters.

Compilers multiply by a constant's reciprocal instead. `41 * (1 / 41)` is below 1 in float32, so `(i / 41).long()`
would pick the wrong row.
"""

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo

_ROUNDS = {f"stablehlo.{name}" for name in ("floor", "ceil", "round_nearest_even", "round_nearest_afz", "remainder")}
_PASSES_ON = ir.MOVES_VALUES | {
    f"stablehlo.{name}"
    for name in ("add", "subtract", "multiply", "divide", "negate", "abs", "maximum", "minimum", "select", "convert")
}


def keep_divisions(module: ir.Module) -> ir.Module:
    """Hide the constant divisor of each division whose result is rounded to a whole number, or compared."""
    ops = ir.walk(module)
    constants = ir.constant_values(ops)
    rounded: set[ir.Value] = set()
    compared: set[ir.Value] = set()
    for op in reversed(ops):
        operands = [each for each in op.operands if ir.is_float(each)]
        if op.name in _ROUNDS or (op.name == "stablehlo.convert" and not ir.is_float(op.result)):
            rounded.update(operands)
        elif op.name == "stablehlo.compare" and len(set(operands)) > 1:
            compared.update(operands)
        elif op.name in _PASSES_ON and op.result in rounded:
            rounded.update(operands)
        # Only through constants: or each ReLU would reach back to the mean of the normalization before it.
        elif op.name in _PASSES_ON and op.result in compared and sum(each not in constants for each in operands) <= 1:
            compared.update(operands)
    for op in ops:
        is_delicate = op.name == "stablehlo.divide" and (op.result in rounded or op.result in compared)
        if is_delicate and op.operands[1] in constants:
            dividend, divisor = op.operands
            with mlir.InsertionPoint(op), op.location:
                # The select changes no result. XLA in jax 0.10 sees through an optimization barrier.
                is_nan = stablehlo.compare(dividend, dividend, stablehlo.ComparisonDirectionAttr.get("NE"))
                op.operands[1] = stablehlo.select(is_nan, dividend, divisor)
    return module
