"""Matmuls of float8 operands, with their scales."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from trainhlo.lower.ops.arrays import Array, Ints, Out, aten, cast
from trainhlo.lower.ops.registry import Unsupported, lowering

_PER_TENSOR_OR_ROW = ((0,), (1,))  # the values of `torch.nn.functional.ScalingType`
_BLOCK_SCALES = (
    "a scale for each block, where only one for each tensor or row has a lowering. Multiply each block by its scale "
    "in bfloat16, and use a plain matmul"
)


@lowering(aten._scaled_mm)
def scaled_matmul(
    out: Out,
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array,
    scale_result: Array,
    out_dtype: object,
    use_fast_accum: bool,
) -> Array:
    for scale, per_row in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != jnp.float32 or (scale.size != 1 and scale.shape != per_row):
            raise Unsupported(_BLOCK_SCALES)
    if a.dtype != b.dtype:
        # StableHLO wants one type for both operands, and bfloat16 holds every float8 exactly.
        a, b = cast(a, jnp.bfloat16), cast(b, jnp.bfloat16)
    precision = lax.Precision.DEFAULT if use_fast_accum else lax.Precision.HIGHEST
    result = lax.dot_general(a, b, (((1,), (0,)), ((), ())), precision, preferred_element_type=jnp.float32)
    for scale in (scale_a, scale_b):  # one after the other, since their product may underflow
        result = result * (scale.reshape(()) if scale.size == 1 else scale)
    if bias is not None:
        result = result + cast(bias, jnp.float32).reshape(1, -1)
    if scale_result is not None and out.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2):  # PyTorch ignores it otherwise
        result = result * (1 / scale_result.reshape(()))
    return cast(result, out.dtype)


if hasattr(aten, "_scaled_mm_v2"):  # torch 2.9 lacks it

    @lowering(aten._scaled_mm_v2)
    def scaled_matmul_by_recipe(
        out: Out,
        a: Array,
        b: Array,
        scales_a: Any,
        recipe_a: Ints,
        swizzle_a: Ints,
        scales_b: Any,
        recipe_b: Ints,
        swizzle_b: Ints,
        bias: Array,
        out_dtype: object,
        contraction_dim: Ints,
        use_fast_accum: bool,
    ) -> Array:
        if recipe_a not in _PER_TENSOR_OR_ROW or recipe_b not in _PER_TENSOR_OR_ROW:
            raise Unsupported(_BLOCK_SCALES)
        if [dim % 2 for dim in contraction_dim] not in ([], [1, 0]):
            raise Unsupported("a contraction_dim other than (1, 0). Transpose the operands instead")
        return scaled_matmul(out, a, b, scales_a[0], scales_b[0], bias, None, out_dtype, use_fast_accum)
