"""Fake quantization, as in quantization-aware training. The second result says where the gradient passes."""

from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops.arithmetic import clamp, round_to_even
from trainhlo.lower.ops.arrays import Array, Out, along, aten, cast, promote, where
from trainhlo.lower.ops.registry import Unsupported, lowering

_LEAST_SCALE = np.float32(6.1e-5)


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


@lowering(aten._fused_moving_avg_obs_fq_helper)
def observe_and_fake_quantize(out: Out, x: Array, observes: Array, quantizes: Array, *args: Any) -> tuple[Array, ...]:
    """Lower `prepare_qat`'s default module. The new range, scale and zero point follow the op's own two results."""
    least, most, old_scale, old_zero, rate, low, high, axis, by_channel, is_symmetric = args
    if least.dtype != np.float32:
        raise Unsupported("an observer that is not float32")
    if by_channel and axis:
        raise Unsupported("channels along another axis than the first")
    observes, quantizes = observes.reshape(()) != 0, quantizes.reshape(()) != 0
    rows = cast(x, np.float32).reshape(len(x) if by_channel else 1, -1)

    def follow(old: Array, seen: Array) -> Array:
        seen = seen.reshape(old.shape)
        return where(observes, where(lax.abs(old) == np.inf, seen, old + rate * (seen - old)), old)

    least, most = follow(least, lax.reduce_min(rows, (1,))), follow(most, lax.reduce_max(rows, (1,)))
    scale, zero = _scale_and_zero(least.reshape(-1), most.reshape(-1), low, high, is_symmetric)
    y, passes = fake_quantize(out, rows, scale[:, None], zero[:, None], low, high)
    return (
        where(quantizes, cast(y.reshape(x.shape), x.dtype), x),
        passes.reshape(x.shape) | ~quantizes,
        least,
        most,
        where(quantizes, scale.reshape(old_scale.shape), old_scale),
        where(quantizes, zero.reshape(old_zero.shape), old_zero),
    )


def _scale_and_zero(least: Array, most: Array, low: int, high: int, is_symmetric: bool) -> tuple[Array, Array]:
    """Map a range, widened to hold 0, to the levels from `low` to `high`.

    Each step has the precision of PyTorch's CPU kernel: for data in [-1, 1], the last bit decides the zero point.
    """
    least, most, steps = lax.min(least, np.float32(0)), lax.max(most, np.float32(0)), high - low
    is_centered = (least < 0) & (most > 0) & is_symmetric
    if is_symmetric:
        below, above = steps // 2 + 1, steps // 2
        unit = lax.max(-least / below, most / above)
        least, most = where(is_centered, unit * -below, least), where(is_centered, unit * above, most)
    fitted = cast((cast(most, np.float64) - cast(least, np.float64)) / steps, np.float32)
    fitted = where(fitted < np.finfo(np.float32).tiny, 0.1, fitted)
    scale = lax.max(fitted, _LEAST_SCALE)
    stretch = where(fitted < scale, scale / fitted, 1)
    under, over = (cast(bound * stretch, np.float64) / cast(scale, np.float64) for bound in (-least, most))
    zero = where(abs(low) + under < abs(high) + over, low + under, high - over)
    return scale, round_to_even(clamp(where(is_centered, (low + high) / 2, zero), float(low), float(high)))
