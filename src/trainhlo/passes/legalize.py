"""Ways round what IREE rejects, gets wrong or runs slowly. They apply to a copy of the module, at compile time."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

from trainhlo.hlo import ir, portable
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.splice import Splicer
from trainhlo.passes import convolutions

Ints = tuple[int, ...]

_MAX_PARTS = 8
_LONG_SUM = 64
_MAX_PATCH_BYTES = 128 << 20  # a layer's patches stay in memory until its backward


def adapt_for_iree(bytecode: bytes, backend: str) -> bytes:
    with ir.opened(bytecode) as module:
        ir.drop_aliasing(ir.functions(module)["main"])
        ir.inline_composites(module)
        if backend == "llvm-cpu":
            # Unfenced, 16-bit conversions meet the forms' transposes, and IREE fails on mixed-up types.
            convolutions.rewrite_convolutions(module, _faster_form, fenced=True)
        splicer = Splicer(module)
        for op in ir.walk(module):
            if op.name == "stablehlo.select_and_scatter" and _is_max_pool_gradient(op):
                window = _window_of(op)
                splicer.replace(op, functools.partial(_max_pool_gradient, *window), window)
            elif op.name == "stablehlo.concatenate" and len(op.operands) > _MAX_PARTS:
                _separate_parts(op)
            elif op.name == "stablehlo.reduce" and backend == "llvm-cpu" and _is_long_float32_sum(op):
                _sum_in_float64(op)
        # IREE has a StableHLO of its own, which may be older than jaxlib's.
        return portable.oldest_form(ir.serialize(module))


def _faster_form(conv: Convolution) -> convolutions.Form | None:
    """On a CPU, IREE's matrix products are several times as fast as its dense convolutions."""
    taps = convolutions.taps_of(conv)
    patches_fit = taps.positions == 1 or (
        taps.positions <= convolutions.MAX_TAPS and taps.patch_bytes <= _MAX_PATCH_BYTES
    )
    return convolutions.product_form(conv) if conv.groups == 1 and "float" in conv.dtype and patches_fit else None


def _is_max_pool_gradient(op: ir.Op) -> bool:
    """The one use that JAX and torch_xla have for `select_and_scatter`, which IREE rejects."""
    if not (ir.is_just(op.regions[0], "stablehlo.compare") and ir.is_just(op.regions[1], "stablehlo.add")):
        return False
    direction = ir.body(op).operations[0].attributes["comparison_direction"]
    return stablehlo.ComparisonDirectionAttr(direction).value == "GE"


def _window_of(op: ir.Op) -> tuple[Ints, Ints, Ints]:
    rank, attributes = op.result.type.rank, op.attributes
    strides = ir.ints(attributes["window_strides"]) if "window_strides" in attributes else [1] * rank
    lows = np.array(attributes["padding"])[:, 0].tolist() if "padding" in attributes else [0] * rank
    return tuple(ir.ints(attributes["window_dimensions"])), tuple(strides), tuple(lows)


def _max_pool_gradient(
    sizes: Ints, strides: Ints, lows: Ints, x: jax.Array, grad: jax.Array, start: jax.Array
) -> jax.Array:
    spans = (np.array(grad.shape) - 1) * strides + 1
    offsets = [np.subtract(tap, lows) for tap in itertools.product(*map(range, sizes))]

    def window(array: jax.Array, offset: np.ndarray) -> jax.Array:
        padding = [(-low, low + span - size, 0) for low, span, size in zip(offset, spans, x.shape, strict=True)]
        return lax.slice(lax.pad(array, jnp.zeros((), array.dtype), padding), [0] * x.ndim, spans, strides)

    best, chosen = jnp.zeros_like(grad), jnp.full(grad.shape, -1, jnp.int32)
    for i, offset in enumerate(offsets):
        value, inside = window(x, offset), window(jnp.ones(x.shape, bool), offset)
        wins = inside & ((chosen < 0) | ~(best >= value))
        best, chosen = jnp.where(wins, value, best), jnp.where(wins, i, chosen)
    result = jnp.full(x.shape, start)
    for i, offset in enumerate(offsets):
        padding = list(zip(offset, x.shape - offset - spans, np.subtract(strides, 1), strict=True))
        result += lax.pad(jnp.where(chosen == i, grad, 0), jnp.zeros((), grad.dtype), padding)
    return result


def _separate_parts(concatenate: ir.Op) -> None:
    """A dispatch may bind 32 buffers, and IREE would compute all the parts, such as gradient norms, in one."""
    for i in range(len(concatenate.operands)):
        user, index = concatenate, i
        while ir.producer(user.operands[index]) in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
            user, index = user.operands[index].owner, 0
        part = user.operands[index]
        if ir.producer(part):
            with mlir.InsertionPoint(user):
                barrier = stablehlo.OptimizationBarrierOp([part])
            barrier.move_after(part.owner)
            user.operands[index] = barrier.results[0]


def _is_long_float32_sum(reduce: ir.Op) -> bool:
    shape, dtype = ir.shape_and_dtype(reduce.operands[0].type)
    length = math.prod(shape[i] for i in ir.ints(reduce.attributes["dimensions"]))
    return (
        ir.is_just(reduce.regions[0], "stablehlo.add")
        and len(reduce.results) == 1
        and dtype == "float32"
        and length >= _LONG_SUM
    )


def _sum_in_float64(reduce: ir.Op) -> None:
    """IREE adds one value after the other, which rounds several times worse than PyTorch's sums do."""

    def convert(value: ir.Value, dtype: str) -> ir.Value:
        return stablehlo.convert(ir.tensor_type(value.type.shape, dtype), value)

    with mlir.InsertionPoint(reduce), reduce.location:
        operands = [convert(value, "float64") for value in reduce.operands]
        wide = reduce.clone()
        for i, operand in enumerate(operands):
            wide.operands[i] = operand
        for value in (*ir.block_arguments(wide), *(result for op in ir.walk(wide) for result in op.results)):
            value.set_type(ir.tensor_type(value.type.shape, "float64"))
        ir.replace(reduce, [convert(wide.results[0], "float32")])
