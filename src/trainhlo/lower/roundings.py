"""Keeps eager PyTorch's rounding wherever the last bit can matter.

Compilers multiply by a constant's reciprocal, fuse a product with a sum, and regroup constants. That moves a result by
one rounding, which is harmless unless the value is *delicate*: `sqrt(1 - 1000 * (1 / 1000))` is NaN,
`int(41 * (1 / 41))` is 0, and `sign(a * w - a * w)` is not. There a select that changes no value hides an operand from
the compiler. An optimization barrier would cost a pass over memory, and XLA in jax 0.10 sees through one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import is_float8
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo


def _ops(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


_JUMPS = _ops("floor ceil round_nearest_even round_nearest_afz remainder sign compare atan2")
_ENDS_AT_ZERO = _ops("sqrt rsqrt cbrt power log log_plus_one")
_SUMS, _FACTORS = _ops("add subtract"), _ops("multiply divide")
_TRANSPARENT = ir.MOVES_VALUES | _ops("negate convert")  # a compiler rewrites across these
_PASSES_ON = _TRANSPARENT | _SUMS | _FACTORS | _ops("abs maximum minimum clamp select")
_INVERTED = _ops("divide sqrt rsqrt power exponential")  # XLA turns a division by one of these into a product


def keep_roundings(module: ir.Module, aten_op_of: Callable[[ir.Op], Any]) -> ir.Module:
    """Keep a compiler from regrouping the arithmetic of delicate values.

    `aten_op_of` tells which ATen op an op is part of. Within one, eager's own kernel may fuse too.
    """
    ops = ir.walk(module)
    constants, delicate = ir.constant_values(ops), _delicate_values(ops, aten_op_of)
    hidden = []
    for op in (op for op in ops if op.name in _SUMS | _FACTORS and op.result in delicate):
        sources = list(map(_source, op.operands))
        is_own = [source is None or aten_op_of(source) == aten_op_of(op) for source in sources]
        own_ops = [
            source.name for source, is_its_own in zip(sources, is_own, strict=True) if is_its_own and source is not None
        ]
        if op.name in _SUMS and "stablehlo.multiply" in own_ops:
            continue  # as in `addcmul` and `lerp`
        for position, operand in enumerate(op.operands):
            if operand in constants:
                is_regrouped = op.name == "stablehlo.divide" and position == 1 and not _is_power_of_two(operand)
            else:
                is_regrouped = not is_own[position] and _regroups(sources[position], op, position, constants)
            if is_regrouped:
                hidden.append((op, position))
    for op, position in hidden:
        _hide(op, position, op.operands[position] in constants)
    return module


def _delicate_values(ops: list[ir.Op], aten_op_of: Callable[[ir.Op], Any]) -> set[ir.Value]:
    """Return the scalars, the differences, and what leads to a jump or to the end of a function's domain."""
    before_edge, others = set[ir.Value](), set[ir.Value]()
    for op in reversed(ops):
        operands = [operand for operand in op.operands if ir.is_float(operand)]
        is_nan_test = op.name == "stablehlo.compare" and len(set(operands)) == 1
        is_rounded_off = op.name == "stablehlo.convert" and _is_coarse(op.result)
        if (op.name in _JUMPS | _ENDS_AT_ZERO and not is_nan_test) or is_rounded_off:
            before_edge.update(operands)
        if op.name in _PASSES_ON and operands and ir.is_float(op.result):
            if op.result in before_edge:
                before_edge.update(operands)
            # Equal values must cancel wherever their difference goes, as into a norm or an exponential.
            if op.name == "stablehlo.subtract" or not op.result.type.rank:
                others.add(op.result)
            if op.name == "stablehlo.subtract":
                sources = (
                    source for source in map(_source, operands) if source is not None and source.name in _FACTORS
                )
                others.update(source.result for source in sources if aten_op_of(source) != aten_op_of(op))
    return before_edge | others


def _is_coarse(value: ir.Value) -> bool:
    return not ir.is_float(value) or is_float8(ir.shape_and_dtype(value.type)[1])


def _source(value: ir.Value) -> ir.Op:
    """Return the op that computes a value, behind those that only move it, or None for an argument."""
    while ir.producer(value) in _TRANSPARENT:
        value = value.owner.operands[0]
    return value.owner.operation if ir.producer(value) else None


def _regroups(source: ir.Op, op: ir.Op, position: int, constants: set[ir.Value]) -> bool:
    """Return whether a compiler would merge an op with the source of its operand."""
    if op.name in _SUMS and source.name == "stablehlo.multiply":
        return not any(operand in constants and _is_power_of_two(operand) for operand in source.operands)
    if op.name == "stablehlo.divide" and source.name in (_INVERTED if position else ("stablehlo.divide",)):
        return True
    # As `(x + a) + b` and `(x * a) * b`, for constants.
    is_same_family = any({op.name, source.name} <= family for family in (_SUMS, _FACTORS))
    return is_same_family and all(not constants.isdisjoint(candidate.operands) for candidate in (op, source))


def _is_power_of_two(constant: ir.Value) -> bool:
    """Return whether a constant has an exact reciprocal, and gives exact products."""
    source = _source(constant)
    is_plain = source is not None and source.name == "stablehlo.constant" and ir.is_float(source.result)
    return is_plain and bool((abs(np.frexp(ir.constant_array(source))[0]) == 0.5).all())


def _hide(op: ir.Op, position: int, is_constant: bool) -> None:
    """Give an op, in place of an operand, a select between that and a NaN which would spoil its result anyway."""
    operand, other = op.operands[position], op.operands[1 - position]
    with mlir.InsertionPoint(op), op.location:
        witness = other if is_constant else operand
        is_nan = stablehlo.compare(witness, witness, stablehlo.ComparisonDirectionAttr.get("NE"))
        nan = other if is_constant else stablehlo.negate(operand)
        op.operands[position] = stablehlo.select(is_nan, nan, operand)
