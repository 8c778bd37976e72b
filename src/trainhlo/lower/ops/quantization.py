"""Fake quantization, as in quantization-aware training. The second result says where the gradient passes."""

from typing import Any

from jax import lax

from trainhlo.lower.ops.arithmetic import clamp, round_to_even
from trainhlo.lower.ops.arrays import Array, Out, along, aten, promote, where
from trainhlo.lower.ops.registry import Unsupported, lowering


@lowering(aten.fake_quantize_per_tensor_affine_cachemask)
def fake_quantize(out: Out, *args: Any) -> tuple[Array, Array]:
    x, scale, zero, low, high = promote(out[0], *args)
    level = round_to_even(x * (1 / scale)) + zero
    return (clamp(level, low, high) - zero) * scale, lax.bitwise_and(level >= low, level <= high)


@lowering(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def fake_quantize_if(
    out: Out, x: Array, scale: Array, zero: Array, enabled: Array, *limits: int
) -> tuple[Array, Array]:
    y, passes = fake_quantize(out, x, scale.reshape(()), zero.reshape(()), *limits)
    disabled = enabled.reshape(()) == 0
    return where(disabled, x, y), passes | disabled


@lowering(aten.fake_quantize_per_channel_affine_cachemask)
def fake_quantize_channels(
    out: Out, x: Array, scale: Array, zero: Array, axis: int, *limits: int
) -> tuple[Array, Array]:
    if zero.dtype.kind != "i":
        raise Unsupported("zero points that are not integers")
    return fake_quantize(out, x, along(scale, axis, x.ndim), along(zero, axis, x.ndim), *limits)
