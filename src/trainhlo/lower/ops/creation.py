"""Ops that create a tensor, such as `full` and `arange`, and conversions between dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, cast, expand, is_complex, is_float, positions, prims, zeros
from trainhlo.lower.ops.registry import lowering


@lowering(aten._to_copy, prims.convert_element_type)
def convert(out: Out, x: Array, dtype: object = None) -> Array:
    if np.iscomplexobj(x) and not is_complex(out.dtype):
        x = x != 0 if out.dtype == bool else lax.real(x)
    if out.dtype == np.uint8 and isinstance(x, jax.Array) and is_float(x.dtype):
        x = cast(x, np.int32)  # PyTorch wraps here, where StableHLO would saturate
    return expand(cast(x, out.dtype), out.shape)


# The recorder writes `zeros`, `ones_like`, `empty`, `fill` and their kin as `full`.
lowering(aten.full)(lambda out, size, value, **kwargs: convert(out, value))
lowering(aten.scalar_tensor)(convert)
lowering(aten._efficientzerotensor)(lambda out, size, **kwargs: zeros(out))


@lowering(aten.arange)
def arange(out: Out, *bounds: Any, **kwargs: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if float(start).is_integer() and float(step).is_integer():
        values = lax.iota(np.int64, out.shape[0])
        return values if (start, step) == (0, 1) else values * int(step) + int(start)
    # PyTorch counts in float64, which many devices lack: do it here.
    return cast(start + step * np.arange(out.shape[0]), out.dtype)


@lowering(aten.linspace.default)
def linspace(out: Out, start: float, end: float, steps: int, **kwargs: Any) -> Array:
    if not is_float(out.dtype) and not is_complex(out.dtype):
        start, end = int(start), int(end)
    return cast(np.linspace(start, end, steps), out.dtype)


@lowering(aten.eye)
def eye(out: Out, *args: Any, **kwargs: Any) -> Array:
    return lax.eq(positions(out.shape, 0), positions(out.shape, 1))


@lowering(aten.tril_indices)
def tril_indices(out: Out, rows: int, columns: int, offset: int, **kwargs: Any) -> Array:
    return np.stack(np.tril_indices(rows, offset, columns))


@lowering(aten.triu_indices)
def triu_indices(out: Out, rows: int, columns: int, offset: int, **kwargs: Any) -> Array:
    return np.stack(np.triu_indices(rows, offset, columns))


def _window(
    make: Callable[..., np.ndarray], out: Out, size: int, periodic: bool = True, *shape: float, **_: Any
) -> Array:
    return cast(make(size + (periodic and size > 1), *shape)[:size], out.dtype)


def _hamming(size: int, alpha: float = 0.54, beta: float = 0.46) -> np.ndarray:
    return alpha - beta * np.cos(np.linspace(0, 2 * np.pi, size)) if size > 1 else np.ones(size)


lowering(aten.hann_window)(partial(_window, np.hanning))
lowering(aten.hamming_window)(partial(_window, _hamming))
lowering(aten.bartlett_window)(partial(_window, np.bartlett))
lowering(aten.blackman_window)(partial(_window, np.blackman))
lowering(aten.kaiser_window)(partial(_window, lambda size, beta=12.0: np.kaiser(size, beta)))
lowering(aten.fft_fftfreq)(lambda out, size, spacing, **_: cast(np.fft.fftfreq(size, spacing), out.dtype))
lowering(aten.fft_rfftfreq)(lambda out, size, spacing, **_: cast(np.fft.rfftfreq(size, spacing), out.dtype))
