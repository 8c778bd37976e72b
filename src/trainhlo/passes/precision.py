"""Changes the precision in which matmuls and sums are computed, where a back end's own choice is poor."""

import math
from collections.abc import Mapping

from trainhlo.artifact.arrays import is_float8
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type

_MOVES_VALUES = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.slice", "stablehlo.pad")
_HALF = ("float16", "bfloat16")
_LONG_SUM = 64


def round_products_at_once(module: ir.Module) -> ir.Module:
    """Give a half-precision matmul a half-precision result, where its float32 result would only be rounded.

    A GPU's libraries sum in float32 either way.
    """
    for op in ir.walk(module):
        if op.name != "stablehlo.dot_general":
            continue
        operands = [x.owner.operands[0] if _is_widened(x) else x for x in op.operands]
        (_, left), (_, right), (shape, wide) = (ir.shape_and_dtype(v.type) for v in (*operands, op.result))
        is_half = left == right and left in _HALF and wide == "float32"
        if is_half and "algorithm" not in op.attributes and _is_only_rounded(op.result, left):
            op.operands[0], op.operands[1] = operands
            op.result.set_type(tensor_type(shape, left))
            with mlir.InsertionPoint.after(op), op.location:
                widened = stablehlo.convert(tensor_type(shape, wide), op.result)
            op.result.replace_all_uses_except(widened, widened.owner.operation)
    return module


def drop_needless_precision(module: ir.Module) -> ir.Module:
    """Give half-precision matmuls the default precision, which is exact for them.

    On a GPU, XLA fuses a matmul with its neighbours through Triton only at that precision. A matmul of widened float8
    keeps its precision, since the default would let a float8 kernel sum with fewer bits.
    """
    for op in ir.walk(module):
        dtypes = {ir.shape_and_dtype(value.type)[1] for value in op.operands} if op.name in ir.PRODUCTS else None
        is_half = dtypes in ({"float16"}, {"bfloat16"}) and not all(map(is_widened_float8, op.operands))
        if is_half and "precision_config" in op.attributes:
            del op.attributes["precision_config"]
    return module


def is_widened_float8(value: ir.Value) -> bool:
    """Return whether a value is only converted from float8, as the operands of a matmul of two kinds of float8 are."""
    return ir.producer(value) == "stablehlo.convert" and is_float8(ir.shape_and_dtype(value.owner.operands[0].type)[1])


def _is_widened(value: ir.Value) -> bool:
    return ir.producer(value) == "stablehlo.convert" and ir.shape_and_dtype(value.type)[1] == "float32"


def _is_only_rounded(value: ir.Value, dtype: str) -> bool:
    def rounds(user: ir.Op) -> bool:
        if user.name == "stablehlo.convert":
            return ir.shape_and_dtype(user.result.type)[1] == dtype
        return user.name in _MOVES_VALUES and _is_only_rounded(user.result, dtype)

    return all(rounds(use.owner.operation) for use in value.uses)


def compute_in(op: ir.Op, wider: Mapping[str, str]) -> ir.Op:
    """Have an op and its regions compute in other dtypes, between converts, and return the new op."""

    def convert(value: ir.Value, dtype: str) -> ir.Value:
        shape, own = ir.shape_and_dtype(value.type)
        return value if dtype == own else stablehlo.convert(tensor_type(shape, dtype), value)

    def widened(value: ir.Value) -> str:
        return wider.get(dtype := ir.shape_and_dtype(value.type)[1], dtype)

    with mlir.InsertionPoint(op), op.location:
        (wide,) = ir.clone_ops([op], {value: convert(value, widened(value)) for value in op.operands})
        for value in (*ir.block_arguments(wide), *(result for inner in ir.walk(wide) for result in inner.results)):
            value.set_type(tensor_type(value.type.shape, widened(value)))
        pairs = zip(wide.results, op.results, strict=True)
        ir.replace(op, [convert(new, ir.shape_and_dtype(old.type)[1]) for new, old in pairs])
    return wide


def convolve_in_float32(module: ir.Module) -> ir.Module:
    """Widen half-precision convolutions, for a back end that would round after each term of their sums."""
    for op in ir.walk(module):
        if op.name == "stablehlo.convolution" and ir.computed_dtypes(op) & set(_HALF):
            compute_in(op, dict.fromkeys(_HALF, "float32"))
    return module


def sum_in_float64(module: ir.Module) -> ir.Module:
    """Take long float32 sums in float64.

    On a CPU, IREE adds one value after the other, which rounds several times worse than PyTorch's sums do.
    """
    for reduce in ir.walk(module):
        if reduce.name == "stablehlo.reduce" and _is_long_float32_sum(reduce):
            compute_in(reduce, {"float32": "float64"})
    return module


def _is_long_float32_sum(reduce: ir.Op) -> bool:
    shape, dtype = ir.shape_and_dtype(reduce.operands[0].type)
    length = math.prod(shape[i] for i in ir.ints(reduce.attributes["dimensions"]))
    return (
        ir.is_just(reduce.regions[0], "stablehlo.add")
        and len(reduce.results) == 1
        and dtype == "float32"
        and length >= _LONG_SUM
    )
