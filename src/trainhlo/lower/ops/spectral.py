"""Fourier transforms, and the conversions between real and complex tensors that go with them."""

import math

from jax import lax

from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    aten,
    cast,
    expand,
    is_complex,
    is_nan,
    move_axis,
    pad_last,
    stack,
    where,
    widen,
)
from trainhlo.lower.ops.registry import Unsupported, lowering


@lowering(aten.complex)
def from_parts(out: Out, real: Array, imaginary: Array) -> Array:
    if real.dtype.itemsize < 4:
        raise Unsupported("complex numbers in half precision")
    return lax.complex(expand(real, out.shape), expand(imaginary, out.shape))


lowering(aten.polar)(lambda out, radius, angle: from_parts(out, radius * lax.cos(angle), radius * lax.sin(angle)))
lowering(aten.view_as_complex, aten.view_as_complex_copy)(lambda out, x: from_parts(out, x[..., 0], x[..., 1]))
lowering(aten.view_as_real, aten.view_as_real_copy)(lambda out, x: stack([lax.real(x), lax.imag(x)], x.ndim))
lowering(aten._conj_physical)(lambda out, x: lax.conj(x) if is_complex(x.dtype) else x)


@lowering(aten.angle)
def angle(out: Out, x: Array) -> Array:
    if is_complex(x.dtype):
        return lax.atan2(lax.imag(x), lax.real(x))
    x = widen(cast(x, out.dtype))
    return where(is_nan(x), x, cast(x < 0, x.dtype) * math.pi)


def _transform(x: Array, axis: int, kind: str, length: int, normalization: int) -> Array:
    """PyTorch's normalization 0, 1 and 2 divide by 1, by the root of the length and by the length."""
    result = move_axis(lax.fft(move_axis(x, axis, -1), kind, (length,)), -1, axis)
    scale = length ** (kind.startswith("I") - normalization / 2)
    return result if scale == 1 else result * scale


@lowering(aten._fft_c2c)
def fft(out: Out, x: Array, dims: Ints, normalization: int, forward: bool) -> Array:
    for dim in dims:
        x = _transform(x, dim, "FFT" if forward else "IFFT", x.shape[dim], normalization)
    return x


@lowering(aten._fft_r2c)
def real_fft(out: Out, x: Array, dims: Ints, normalization: int, onesided: bool) -> Array:
    if not onesided:
        return fft(out, cast(x, out.dtype), dims, normalization, True)
    half = _transform(widen(x), dims[-1], "RFFT", x.shape[dims[-1]], normalization)
    return fft(out, half, dims[:-1], normalization, True)


@lowering(aten._fft_c2r)
def inverse_real_fft(out: Out, x: Array, dims: Ints, normalization: int, length: int) -> Array:
    half = move_axis(fft(out, x, dims[:-1], normalization, False), dims[-1], -1)
    half = pad_last(half, [(0, length // 2 + 1 - half.shape[-1], 0)])
    return move_axis(_transform(half, -1, "IRFFT", length, normalization), -1, dims[-1])
