"""Pooling. Indices are positions in the flattened map, and a tied window points at its first maximum."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    along,
    aten,
    cast,
    expand,
    highest,
    is_nan,
    lowest,
    pad_last,
    total,
    where,
    widen,
)
from trainhlo.lower.ops.lookup import checked, flat_index, poison_unless, put_along, take_along
from trainhlo.lower.ops.registry import lowering
from trainhlo.lower.ops.separable import Taps, read_windows, resample

# Up to this many slices are written out one by one. Larger windows use a gather or a scatter.
MAX_SLICES = 27


@dataclass(frozen=True)
class _Axis:
    """The windows along one axis. Their number comes from PyTorch's result, which settles `ceil_mode`."""

    size: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. Negative if it stops short."""
        return (self.windows - 1) * self.stride + self.extent - self.padding - self.size

    def taps(self) -> np.ndarray:
        """Return the input positions that each window reads, padding included."""
        return np.arange(self.windows)[:, None] * self.stride - self.padding + np.arange(self.kernel) * self.dilation


def _axes(
    rank: int, x: Any, pooled: Any, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[_Axis]:
    options = (tuple(v) * (rank // len(v)) for v in (kernel, stride or kernel, padding, dilation))
    return [_Axis(*values) for values in zip(x.shape[-rank:], pooled.shape[-rank:], *options, strict=True)]


def _padded(x: Array, axes: Sequence[_Axis], value: Array) -> Array:
    return pad_last(x, [(axis.padding, axis.overhang, 0) for axis in axes], value)


def _window_sums(x: Array, kernel: Ints, stride: Ints) -> Array:
    ones = (1,) * (x.ndim - len(kernel))
    return lax.reduce_window(x, cast(0, x.dtype), lax.add, (*ones, *kernel), (*ones, *stride), "VALID")


def _divisors(axes: Sequence[_Axis], include_padding: bool, override: int | None, dtype: Any) -> Array:
    if override:
        return cast(override, dtype)
    counts = []
    for i, axis in enumerate(axes):
        margin = axis.padding if include_padding else 0
        inside = ((axis.taps() >= -margin) & (axis.taps() < axis.size + margin)).sum(1)
        counts.append(
            along(lax.convert_element_type(inside, dtype), i, len(axes)) if np.ptp(inside) else cast(inside[0], dtype)
        )
    return math.prod(counts[1:], start=counts[0])


def _avg_pool(
    rank: int, out: Out, x: Array, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, *divisor: Any
) -> Array:
    x, axes = widen(x), _axes(rank, x, out, kernel, stride, padding)
    sums = _window_sums(_padded(x, axes, 0), [axis.kernel for axis in axes], [axis.stride for axis in axes])
    return lax.div(sums, expand(_divisors(axes, divisor[0], divisor[1], x.dtype), sums.shape))


def _avg_pool_backward(
    rank: int, out: Out, grad: Array, x: Array, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, *divisor: Any
) -> Array:
    grad, axes = widen(grad), _axes(rank, x, grad, kernel, stride, padding)
    shares = grad / _divisors(axes, divisor[0], divisor[1], grad.dtype)
    if all(axis.kernel == axis.stride for axis in axes):
        return _unpadded(expand(_by_phase(shares, rank), _phase_shape(grad, axes, [a.windows for a in axes])), axes)
    config = [(a.kernel - 1 - a.padding, a.kernel - 1 - a.overhang, a.stride - 1) for a in axes]
    return _window_sums(pad_last(shares, config), [axis.kernel for axis in axes], [1] * rank)


# The backward passes see each padded input axis as two: which stride it is in, and the phase within that stride.


def _by_phase(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[:-rank], *itertools.chain(*((size, 1) for size in x.shape[-rank:])))


def _phase_shape(grad: Array, axes: Sequence[_Axis], strides: Ints) -> tuple[int, ...]:
    pairs = ((count, axis.stride) for count, axis in zip(strides, axes, strict=True))
    return (*grad.shape[: -len(axes)], *itertools.chain(*pairs))


def _unpadded(x: Array, axes: Sequence[_Axis]) -> Array:
    leading = x.ndim - 2 * len(axes)
    sizes = [x.shape[i] * x.shape[i + 1] for i in range(leading, x.ndim, 2)]
    config = [(-axis.padding, axis.size + axis.padding - size, 0) for axis, size in zip(axes, sizes, strict=True)]
    return pad_last(x.reshape(*x.shape[:leading], *sizes), config)


def _flat_positions(coordinates: Sequence[np.ndarray], sizes: Ints) -> Array:
    """Combine per-axis coordinates into flat positions, on the device so that the module stays small."""
    rank, grids = sum(c.ndim for c in coordinates), []
    for i, c in enumerate(coordinates):
        shape = (1,) * (i * c.ndim) + c.shape + (1,) * (rank - (i + 1) * c.ndim)
        grids.append(lax.reshape(lax.convert_element_type(c, np.int32), shape))
    return flat_index(grids, sizes)


def _max_of_windows(x: Array, taps: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """Pool the maximum of any windows. `taps` has, for each axis, the positions that each window reads."""
    leading = x.ndim - len(taps)
    place = _flat_positions(taps, x.shape[leading:])
    for i, columns in enumerate(taps):
        x = read_windows(x, columns, leading + 2 * i)
    return _first_maximum(x, place, tuple(range(leading + 1, x.ndim, 2)))


def _first_maximum(x: Array, place: Array, axes: Ints) -> tuple[Array, Array]:
    """Return the largest value and its place. As in PyTorch, the last NaN beats everything."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier = a[1] < b[1]
        wins = where(is_nan(a[0]), ~(is_nan(b[0]) & earlier), (a[0] > b[0]) | ((a[0] == b[0]) & earlier))
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    return lax.reduce((x, expand(place, x.shape)), (lowest(x.dtype), highest(place.dtype)), better, axes)


def _inside(axis: _Axis) -> np.ndarray:
    """Return the positions that windows read, with those on padding moved to the nearest one on the input."""
    taps = axis.taps()
    first = np.where(taps >= 0, taps, axis.size - 1).min(1, keepdims=True)
    last = np.where(taps < axis.size, taps, 0).max(1, keepdims=True)
    return np.clip(np.clip(taps, first, last), 0, axis.size - 1)


def _max_pool(rank: int, out: Out, x: Array, *options: Any) -> tuple[Array, Array]:
    axes = _axes(rank, x, out[0], *options[:4])
    if math.prod(axis.kernel for axis in axes) > MAX_SLICES:
        return _max_of_windows(x, [_inside(axis) for axis in axes])
    sizes, leading = x.shape[-rank:], x.shape[:-rank]
    padded, strides = _padded(x, axes, lowest(x.dtype)), [1] * len(leading) + [axis.stride for axis in axes]
    taps, shifts = [], []
    for offsets in itertools.product(*(range(0, axis.extent, axis.dilation) for axis in axes)):
        stops = [offset + (a.windows - 1) * a.stride + 1 for offset, a in zip(offsets, axes, strict=True)]
        taps.append(lax.slice(padded, [0] * len(leading) + list(offsets), [*leading, *stops], strides))
        shifts.append(flat_index(offsets, sizes))
    peak, shift = taps[0], lax.full(out[0].shape, shifts[0])
    for tap, tap_shift in zip(taps[1:], shifts[1:], strict=True):
        wins = (tap > peak) | is_nan(tap)
        peak, shift = lax.select(wins, tap, peak), where(wins, tap_shift, shift)
    corner = _flat_positions([axis.taps()[:, 0] for axis in axes], sizes)
    first_inside = _flat_positions([_inside(axis)[:, 0] for axis in axes], sizes)
    return peak, where(peak == lowest(x.dtype), first_inside, corner + shift)  # the padding ties with the lowest value


def _scatter_to_map(rank: int, out: Out, values: Array, indices: Array, how: str) -> Array:
    planes, area = math.prod(out.shape[:-rank]), math.prod(out.shape[-rank:])
    indices, valid = checked(indices.reshape(planes, -1), area)
    result = put_along(lax.full((planes, area), 0, values.dtype), indices, values.reshape(planes, -1), 1, how)
    return poison_unless(valid, result).reshape(out.shape)


def _max_pool_backward(rank: int, out: Out, grad: Array, x: Array, *options: Any) -> Array:
    """Each input element looks at the few windows that cover it, and takes the gradient of those that chose it."""
    axes = _axes(rank, x, grad, *options[:4])
    reach = [-(-axis.extent // axis.stride) for axis in axes]
    if math.prod(reach) > MAX_SLICES:
        return _scatter_to_map(rank, out, grad, options[-1], "sum")
    strides = [axis.windows + n - 1 for axis, n in zip(axes, reach, strict=True)]
    coordinates = [np.arange(n * a.stride).reshape(n, a.stride) - a.padding for n, a in zip(strides, axes, strict=True)]
    place = _flat_positions(coordinates, x.shape[-rank:])
    grad, indices = widen(grad), cast(options[-1], place.dtype)

    def share(lags: Ints) -> Array:
        config = [(lag, n - 1 - lag, 0) for lag, n in zip(lags, reach, strict=True)]
        chosen, slope = (_by_phase(pad_last(v, config), rank) for v in (indices, grad))
        return where(chosen == place, slope, 0)

    return _unpadded(total(map(share, itertools.product(*map(range, reach)))), axes)


def _adaptive_windows(size: int, windows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's positions, filled up by repeating the last, and which are not such fillers."""
    index = np.arange(windows)[:, None]
    start, stop = index * size // windows, -(-(index + 1) * size // windows)
    taps = start + np.arange((stop - start).max())
    return np.minimum(taps, stop - 1), taps < stop


def _averages(rank: int, x: Any, pooled: Any) -> list[Taps]:
    maps = []
    for size, windows in zip(x.shape[-rank:], pooled.shape[-rank:], strict=True):
        taps, inside = _adaptive_windows(size, windows)
        maps.append(Taps.of(taps, inside / inside.sum(1, keepdims=True), size))
    return maps


def _adaptive_avg_pool(rank: int, out: Out, x: Array, sizes: Ints) -> Array:
    return resample(widen(x), _averages(rank, x, out))


def _adaptive_avg_pool_backward(rank: int, out: Out, grad: Array, x: Array) -> Array:
    return resample(widen(grad), [taps.transposed() for taps in _averages(rank, x, grad)])


def _adaptive_max_pool(rank: int, out: Out, x: Array, sizes: Ints) -> tuple[Array, Array]:
    pairs = zip(x.shape[-rank:], out[0].shape[-rank:], strict=True)
    return _max_of_windows(x, [_adaptive_windows(size, windows)[0] for size, windows in pairs])


def _fractional_max_pool(rank: int, out: Out, x: Array, kernel: Ints, sizes: Ints, samples: Array) -> tuple[Array, ...]:
    planes, coordinates = math.prod(x.shape[:-rank]), []
    samples = widen(samples).reshape(-1, rank)[:planes]
    for i, (size, windows, width) in enumerate(zip(x.shape[-rank:], sizes, kernel, strict=True)):
        sample = samples[:, 1 - i if rank == 2 else i, None]  # the 2-D kernel lists the width's sample first
        spacing = cast(size - width, sample.dtype) / cast(max(windows - 1, 1), sample.dtype)
        index = lax.iota(sample.dtype, windows)
        start = cast((index + sample) * spacing, np.int32) - cast(sample * spacing, np.int32)
        taps = where(index == windows - 1, size - width, start)[:, :, None] + lax.iota(np.int32, width)
        coordinates.append(taps.reshape(planes, *[1] * (2 * i), windows, width, *[1] * (2 * (rank - i - 1))))
    place = flat_index(coordinates, x.shape[-rank:])
    values = take_along(x.reshape(planes, -1), place.reshape(planes, -1), 1).reshape(place.shape)
    return tuple(y.reshape(out[0].shape) for y in _first_maximum(values, place, tuple(range(2, place.ndim, 2))))


def _indexed_backward(rank: int, out: Out, grad: Array, *args: Any) -> Array:
    return _scatter_to_map(rank, out, grad, args[-1], "sum")


def _max_unpool(rank: int, out: Out, x: Array, indices: Array, *args: Any) -> Array:
    return _scatter_to_map(rank, out, x, indices, "set")


_LOWERINGS: dict[str, Any] = {
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _indexed_backward,
    "fractional_max_pool{}d": _fractional_max_pool,
    "fractional_max_pool{}d_backward": _indexed_backward,
    "max_unpool{}d": _max_unpool,
}

for (name, function), rank in itertools.product(_LOWERINGS.items(), (2, 3)):
    lowering(getattr(aten, name.format(rank)))(partial(function, rank))
