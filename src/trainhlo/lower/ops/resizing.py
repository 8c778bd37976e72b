"""`interpolate`. Sample positions are worked out here, in the precision that PyTorch's kernels use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trainhlo.lower.ops.arrays import Array, Ints, Out, aten, is_float, widen
from trainhlo.lower.ops.registry import Unsupported, lowering
from trainhlo.lower.ops.separable import Taps, resample

# (input size, output size, input pixels per output pixel, align_corners) -> the map along that axis
Method = Callable[[int, int, Any, bool], Taps]


def _spacing(size: int, new_size: int, scale: float | None, align_corners: bool, real: Any) -> Any:
    if align_corners:
        return real(size - 1) / real(new_size - 1) if new_size > 1 else real(0)
    return real(1 / scale) if scale else real(size) / real(new_size)


def _centers(new_size: int, spacing: Any, align_corners: bool) -> np.ndarray:
    index = np.arange(new_size, dtype=spacing.dtype)[:, None]
    return spacing * index if align_corners else spacing * (index + 0.5) - 0.5


def _ambiguous(size: int, new_size: int) -> Unsupported:
    return Unsupported(
        f"a fractional scale_factor turns size {size} into {new_size}, where some of PyTorch's kernels use the factor "
        "and others ignore it: pass size= or recompute_scale_factor=True"
    )


def _nearest(shift: float, size: int, new_size: int, spacing: Any, align_corners: bool) -> Taps:
    columns = np.minimum(np.floor((np.arange(new_size, dtype=spacing.dtype) + shift) * spacing), size - 1)
    if not shift and new_size in (size, 2 * size) and (columns != np.arange(new_size) * size // new_size).any():
        raise _ambiguous(size, new_size)
    return Taps.of(columns[:, None], np.ones(1), size)


def _linear(size: int, new_size: int, spacing: Any, align_corners: bool) -> Taps:
    centers = (
        np.arange(size)[:, None] if new_size == size else np.maximum(_centers(new_size, spacing, align_corners), 0)
    )
    left = np.minimum(np.floor(centers), size - 1)
    fraction = np.clip(centers - left, 0, 1)
    return Taps.of(np.minimum(left + np.arange(2), size - 1), np.hstack([1 - fraction, fraction]), size)


def cubic_near(distance: Array, a: float = -0.75) -> Array:
    """Evaluate the bicubic (Keys) kernel at distances up to one."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Array, a: float = -0.75) -> Array:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _keys(distance: np.ndarray, a: float) -> np.ndarray:
    return np.where(distance <= 1, cubic_near(distance, a), np.where(distance < 2, cubic_far(distance, a), 0))


def _cubic(size: int, new_size: int, spacing: Any, align_corners: bool) -> Taps:
    centers = _centers(new_size, spacing, align_corners)
    left, offsets = np.minimum(np.floor(centers), size - 1), np.arange(-1, 3)
    weights = _keys(abs(np.clip(centers - left, 0, 1) - offsets), -0.75)
    return Taps.of(np.clip(left + offsets, 0, size - 1), weights, size)


def _antialiased(
    kernel: Callable[[np.ndarray], np.ndarray], radius: int, size: int, new_size: int, spacing: Any, align_corners: bool
) -> Taps:
    if new_size == size:
        if size > 1 and spacing != 1:
            raise _ambiguous(size, new_size)
        return Taps.of(np.arange(size)[:, None], np.ones(1), size)
    stretch = max(float(spacing), 1)
    centers = float(spacing) * (np.arange(new_size)[:, None] + 0.5)
    first = np.maximum(np.trunc(centers - radius * stretch + 0.5), 0)
    columns = first + np.arange(2 * np.ceil(radius * stretch) + 1)
    inside = columns < np.minimum(np.trunc(centers + radius * stretch + 0.5), size)
    weights = np.where(inside, kernel(abs(columns - centers + 0.5) / stretch), 0)
    sums = weights.sum(1, keepdims=True)
    return Taps.of(columns, weights / np.where(sums == 0, 1, sums), size)


def _maps(method: Method, shape: Ints, new_sizes: Ints, options: tuple[Any, ...], dtype: Any) -> list[Taps]:
    """Return each axis's `Taps`. `options` is `align_corners`, if the method has it, then each axis's scale factor."""
    align_corners = len(options) > len(new_sizes) and options[0]
    real = np.float64 if dtype == np.float64 else np.float32
    return [
        method(size, new_size, _spacing(size, new_size, scale, align_corners, real), align_corners)
        for size, new_size, scale in zip(shape[2:], new_sizes, options[-len(new_sizes) :], strict=True)
    ]


def _resize(method: Method, copies: bool, out: Out, x: Array, new_sizes: Ints, *options: Any) -> Array:
    if not copies and not is_float(x.dtype):
        raise Unsupported(f"interpolation of {x.dtype}, which PyTorch does in fixed point: convert to float first")
    return resample(x if copies else widen(x), _maps(method, x.shape, new_sizes, options, x.dtype))


def _resize_backward(method: Method, out: Out, grad: Array, new_sizes: Ints, shape: Ints, *options: Any) -> Array:
    return resample(widen(grad), [taps.transposed() for taps in _maps(method, shape, new_sizes, options, grad.dtype)])


_METHODS: dict[str, Method] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, lambda distance: np.maximum(1 - distance, 0), 1),
    "_upsample_bicubic2d_aa": partial(_antialiased, partial(_keys, a=-0.5), 2),
    "_upsample_lanczos2d_aa": partial(_antialiased, lambda d: np.where(d < 3, np.sinc(d) * np.sinc(d / 3), 0), 3),
}

RESIZING_OPS: set[Any] = set()
for name, method in _METHODS.items():
    if hasattr(aten, name):  # Lanczos is missing from older releases
        forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        lowering(forward.default)(partial(_resize, method, getattr(method, "func", None) is _nearest))
        lowering(backward.default)(partial(_resize_backward, method))
        RESIZING_OPS |= {forward, backward}
