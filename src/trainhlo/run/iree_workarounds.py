"""Ways round what IREE rejects or gets wrong. They apply at compile time; the saved module stays as it is."""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from trainhlo.artifact import mlir, portable

_MAX_PARTS = 8
_LONG_SUM = 64


def adapt_for_iree(bytecode: bytes, backend: str) -> bytes:
    with mlir.opened(bytecode) as module:
        mlir.drop_aliasing(mlir.functions(module)["main"])
        mlir.inline_composites(module)
        for op in mlir.walk(module):
            if op.name == "stablehlo.concatenate" and len(op.operands) > _MAX_PARTS:
                _separate_parts(op)
            elif op.name == "stablehlo.reduce" and backend == "llvm-cpu" and _is_long_float32_sum(op):
                _sum_in_float64(op)
        # IREE has a StableHLO of its own, which may be older than jaxlib's.
        return portable.oldest_form(mlir.serialize(module))


def _separate_parts(concatenate: mlir.Op) -> None:
    """A dispatch may bind 32 buffers, and IREE would compute all the parts, such as gradient norms, in one."""
    for i in range(len(concatenate.operands)):
        user, index = concatenate, i
        while mlir.producer(user.operands[index]) in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
            user, index = user.operands[index].owner, 0
        part = user.operands[index]
        if mlir.producer(part):
            with ir.InsertionPoint(user):
                barrier = stablehlo.OptimizationBarrierOp([part])
            barrier.move_after(part.owner)
            user.operands[index] = barrier.results[0]


def _is_long_float32_sum(reduce: mlir.Op) -> bool:
    shape, dtype = mlir.shape_and_dtype(reduce.operands[0].type)
    length = math.prod(shape[i] for i in mlir.ints(reduce.attributes["dimensions"]))
    is_sum = [op.operation.name for op in mlir.body(reduce).operations] == ["stablehlo.add", "stablehlo.return"]
    return is_sum and len(reduce.results) == 1 and dtype == "float32" and length >= _LONG_SUM


def _sum_in_float64(reduce: mlir.Op) -> None:
    """IREE adds one value after the other, which rounds several times worse than PyTorch's sums do."""

    def convert(value: mlir.Value, dtype: str) -> mlir.Value:
        return stablehlo.convert(mlir.tensor_type(value.type.shape, dtype), value)

    with ir.InsertionPoint(reduce), reduce.location:
        operands = [convert(value, "float64") for value in reduce.operands]
        wide = reduce.clone()
        for i, operand in enumerate(operands):
            wide.operands[i] = operand
        for value in (*mlir.block_arguments(wide), *(result for op in mlir.walk(wide) for result in op.results)):
            value.set_type(mlir.tensor_type(value.type.shape, "float64"))
        mlir.replace(reduce, [convert(wide.results[0], "float32")])
