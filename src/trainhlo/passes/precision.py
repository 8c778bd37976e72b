"""Changes the precision in which matmuls and sums are computed, where a back end's own choice is poor."""

import math

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type

_MOVES_VALUES = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.slice", "stablehlo.pad")
# What may stand between a matmul and its rounding. PyTorch's GPU convolution rounds before its bias too.
_MAY_FOLLOW = {"stablehlo.dot_general": _MOVES_VALUES, "stablehlo.convolution": (*_MOVES_VALUES, "stablehlo.add")}
_LONG_SUM = 64


def round_products_at_once(module: ir.Module) -> ir.Module:
    """Give a half-precision matmul a half-precision result, where its float32 result would only be rounded.

    A GPU's libraries sum in float32 either way. For a float32 result, XLA would run a whole convolution in float32.
    """
    for op in ir.walk(module):
        if op.name not in _MAY_FOLLOW:
            continue
        # A convolution's operands are widened first, since StableHLO gives its result their type.
        operands = [x.owner.operands[0] if _is_widened(x) else x for x in op.operands]
        (_, left), (_, right), (shape, wide) = (ir.shape_and_dtype(v.type) for v in (*operands, op.result))
        is_half = left == right and left in ("float16", "bfloat16") and wide == "float32"
        if is_half and "algorithm" not in op.attributes and _is_only_rounded(op.result, left, _MAY_FOLLOW[op.name]):
            op.operands[0], op.operands[1] = operands
            op.result.set_type(tensor_type(shape, left))
            with mlir.InsertionPoint.after(op), op.location:
                widened = stablehlo.convert(tensor_type(shape, wide), op.result)
            op.result.replace_all_uses_except(widened, widened.owner.operation)
    return module


def drop_needless_precision(module: ir.Module) -> ir.Module:
    """Give half-precision matmuls the default precision, which is exact for them.

    On a GPU, XLA fuses a matmul with its neighbours through Triton only at that precision.
    """
    for op in ir.walk(module):
        dtypes = {ir.shape_and_dtype(value.type)[1] for value in op.operands} if op.name in ir.PRODUCTS else None
        if dtypes in ({"float16"}, {"bfloat16"}) and "precision_config" in op.attributes:
            del op.attributes["precision_config"]
    return module


def _is_widened(value: ir.Value) -> bool:
    return ir.producer(value) == "stablehlo.convert" and ir.shape_and_dtype(value.type)[1] == "float32"


def _is_only_rounded(value: ir.Value, dtype: str, may_follow: tuple[str, ...]) -> bool:
    def rounds(user: ir.Op) -> bool:
        if user.name == "stablehlo.convert":
            return ir.shape_and_dtype(user.result.type)[1] == dtype
        return user.name in may_follow and _is_only_rounded(user.result, dtype, may_follow)

    return all(rounds(use.owner.operation) for use in value.uses)


def sum_in_float64(module: ir.Module) -> ir.Module:
    """Take long float32 sums in float64.

    On a CPU, IREE adds one value after the other, which rounds several times worse than PyTorch's sums do.
    """

    def convert(value: ir.Value, dtype: str) -> ir.Value:
        return stablehlo.convert(tensor_type(value.type.shape, dtype), value)

    for reduce in ir.walk(module):
        if reduce.name == "stablehlo.reduce" and _is_long_float32_sum(reduce):
            with mlir.InsertionPoint(reduce), reduce.location:
                (wide,) = ir.clone_ops([reduce], {value: convert(value, "float64") for value in reduce.operands})
                for value in (*ir.block_arguments(wide), *(result for op in ir.walk(wide) for result in op.results)):
                    value.set_type(tensor_type(value.type.shape, "float64"))
                ir.replace(reduce, [convert(wide.results[0], "float32")])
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
