"""Sorting and selection. Among equal values the first comes first, and NaN is the largest."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, cast, index_dtype, is_nan, keep_sum, positions, where, with_axis
from trainhlo.lower.ops.lookup import take_along
from trainhlo.lower.ops.reductions import amax, amin
from trainhlo.lower.ops.registry import lowering

Pair = tuple[Array, ...]


def _sorted(x: Array, axis: int, descending: bool = False) -> Pair:
    flip = partial(lax.rev, dimensions=(axis,)) if descending else lambda x: x
    return tuple(map(flip, lax.sort((flip(x), flip(positions(x.shape, axis))), axis, is_stable=True)))


def _shaped(out: Out, results: Pair) -> Pair:
    return tuple(result.reshape(out[0].shape) for result in results)


@lowering(aten.sort)
def sort(out: Out, x: Array, dim: int, descending: bool, stable: bool | None = None) -> Pair:
    return _shaped(out, _sorted(*with_axis(x, dim), descending))


@lowering(aten.topk)
def topk(out: Out, x: Array, k: int, dim: int, largest: bool, in_order: bool) -> Pair:
    x, axis = with_axis(x, dim)
    return _shaped(
        out, tuple(lax.slice_in_dim(y, 0, k if out[0].ndim else 1, axis=axis) for y in _sorted(x, axis, largest))
    )


@lowering(aten.kthvalue)
def kthvalue(out: Out, x: Array, k: int, dim: int, keepdim: bool) -> Pair:
    x, axis = with_axis(x, dim)
    return _shaped(out, tuple(lax.index_in_dim(y, k - 1, axis) for y in _sorted(x, axis)))


def _median(skip_nan: bool, out: Out, x: Array, dim: int, keepdim: bool = False) -> Pair:
    x, axis = with_axis(x, dim)
    numbers = keep_sum(cast(~is_nan(x), np.int32), (axis,))
    middle = lax.max(numbers - 1, np.int32(0)) >> 1
    rank = middle if skip_nan else where(numbers < x.shape[axis], numbers, middle)
    return _shaped(out, tuple(take_along(y, rank, axis) for y in _sorted(x, axis)))


def _median_of_all(skip_nan: bool, out: Out, x: Array) -> Array:
    return _median(skip_nan, (out,), x.reshape(x.size), 0)[0] if x.size else cast(np.nan, out.dtype)


for op, skip_nan in ((aten.median, False), (aten.nanmedian, True)):
    lowering(op.dim)(partial(_median, skip_nan))
    lowering(op.default)(partial(_median_of_all, skip_nan))


@lowering(aten.mode)
def mode(out: Out, x: Array, dim: int, keepdim: bool) -> Pair:
    """Return the smallest of the most frequent values, and its last position."""
    x, axis = with_axis(x, dim)
    values, indices = _sorted(x, axis)
    place = positions(x.shape, axis)
    previous = take_along(values, lax.max(place - 1, cast(0, place.dtype)), axis)
    run_length = place - lax.cummax(where(values != previous, place, 0), axis)
    end = lax.expand_dims(lax.argmax(run_length, axis, place.dtype), (axis,))
    return _shaped(out, (take_along(values, end, axis), take_along(indices, end, axis)))


def _position(find: Callable[..., Array], out: Out, x: Array, dim: int | None, keepdim: bool) -> Array:
    x, axis = (x.reshape(x.size), 0) if dim is None else with_axis(x, dim)
    return find(cast(x, np.int8) if x.dtype == bool else x, axis, index_dtype(x.shape[axis])).reshape(out.shape)


argmax = lowering(aten.argmax)(partial(_position, lax.argmax))
argmin = lowering(aten.argmin)(partial(_position, lax.argmin))
lowering(aten.max.dim)(lambda out, *args: (amax(out[0], *args), argmax(out[1], *args)))
lowering(aten.min.dim)(lambda out, *args: (amin(out[0], *args), argmin(out[1], *args)))
