"""What XLA needs to run a step well on a GPU. It applies at compile time; the saved module stays as it is."""

from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

from trainhlo.hlo import ir

_MOVES_VALUES = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.slice", "stablehlo.pad")
# What may stand between a product and its rounding. PyTorch's GPU convolution rounds before its bias too.
_MAY_FOLLOW = {"stablehlo.dot_general": _MOVES_VALUES, "stablehlo.convolution": (*_MOVES_VALUES, "stablehlo.add")}


def round_products_at_once(bytecode: bytes) -> bytes:
    """Gives half-precision products a half-precision result, where their float32 one would only be rounded.

    The libraries sum in float32 either way. For a float32 result XLA would run a whole convolution in float32.
    """
    with ir.opened(bytecode) as module:
        for op in ir.walk(module):
            if op.name not in _MAY_FOLLOW:
                continue
            (_, left), (_, right), (shape, wide) = (ir.shape_and_dtype(v.type) for v in (*op.operands, op.result))
            is_half = left == right and left in ("float16", "bfloat16") and wide == "float32"
            if is_half and "algorithm" not in op.attributes and _is_only_rounded(op.result, left, _MAY_FOLLOW[op.name]):
                op.result.set_type(ir.tensor_type(shape, left))
                with mlir.InsertionPoint.after(op), op.location:
                    widened = stablehlo.convert(ir.tensor_type(shape, wide), op.result)
                op.result.replace_all_uses_except(widened, widened.owner.operation)
        return ir.serialize(module)


def _is_only_rounded(value: ir.Value, dtype: str, may_follow: tuple[str, ...]) -> bool:
    def rounds(user: ir.Op) -> bool:
        if user.name == "stablehlo.convert":
            return ir.shape_and_dtype(user.result.type)[1] == dtype
        return user.name in may_follow and _is_only_rounded(user.result, dtype, may_follow)

    return all(rounds(use.owner.operation) for use in value.uses)
