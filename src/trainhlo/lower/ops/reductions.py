"""Reductions and running reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops.arithmetic import logaddexp, power
from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    aten,
    axes_of,
    cast,
    compute_dtype,
    count,
    is_complex,
    is_nan,
    keep_max,
    keep_sum,
    positions,
    prims,
    promote,
    where,
    widen,
    with_axis,
)
from trainhlo.lower.ops.registry import lowering

Dims = int | Ints | None
Reducer = Callable[[Array, Ints], Array]


def _accumulator(out: Out, x: Array) -> Array:
    """PyTorch converts to the result's dtype first, and then accumulates in at least float32."""
    return cast(cast(x, out.dtype), compute_dtype(out.dtype))


def _reduction(reducer: Reducer, on_bool: Reducer | None = None) -> Callable[..., Array]:
    def lower(out: Out, x: Array, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
        function = on_bool if on_bool and out.dtype == bool else reducer
        return function(_accumulator(out, x), axes_of(x, dims)).reshape(out.shape)

    return lower


def _mean(x: Array, axes: Ints) -> Array:
    return lax.div(lax.reduce_sum(x, axes), cast(count(x, axes), x.dtype))


def _logsumexp(x: Array, axes: Ints) -> Array:
    peak = keep_max(widen(x), axes)
    peak = where(lax.is_finite(peak), peak, 0)
    return lax.log(keep_sum(lax.exp(x - peak), axes)) + peak


lowering(aten.sum, prims.sum)(_reduction(lax.reduce_sum, lax.reduce_or))
lowering(aten.nansum)(_reduction(lambda x, axes: lax.reduce_sum(where(is_nan(x), 0, x), axes)))
lowering(aten.prod)(_reduction(lax.reduce_prod, lax.reduce_and))
lowering(aten.mean)(_reduction(_mean))
lowering(aten.logsumexp)(_reduction(_logsumexp))
amax = lowering(aten.amax, aten.max.default)(_reduction(lax.reduce_max, lax.reduce_or))
amin = lowering(aten.amin, aten.min.default)(_reduction(lax.reduce_min, lax.reduce_and))
lowering(aten.aminmax)(lambda out, x, dim, keepdim: (amin(out[0], x, dim), amax(out[1], x, dim)))


def _truth(reducer: Reducer) -> Callable[..., Array]:
    def lower(out: Out, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        # Unlike the other reductions, these take an empty list to mean no axes.
        return reducer(cast(x, np.bool_), () if dims == () else axes_of(x, dims)).reshape(out.shape)

    return lower


lowering(aten.any, aten._is_any_true)(_truth(lax.reduce_or))
lowering(aten.all, aten._is_all_true)(_truth(lax.reduce_and))


@lowering(aten.var_mean.correction)
def var_mean(out: Out, x: Array, dims: Dims, correction: float | None, keepdim: bool) -> tuple[Array, Array]:
    x, axes = widen(x), axes_of(x, dims)
    mean = keep_sum(x, axes) / count(x, axes)
    freedom = max(count(x, axes) - (1 if correction is None else correction), 0)
    variance = lax.reduce_sum(lax.square(x - mean), axes) / freedom
    return variance.reshape(out[0].shape), mean.reshape(out[0].shape)


@lowering(aten.std_mean.correction)
def std_mean(out: Out, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    variance, mean = var_mean(out, *args, **kwargs)
    return lax.sqrt(variance), mean


lowering(aten.var.correction)(lambda out, *args, **kwargs: var_mean((out,), *args, **kwargs)[0])
lowering(aten.std.correction)(lambda out, *args, **kwargs: std_mean((out,), *args, **kwargs)[0])


def vector_norm(x: Array, order: float, axes: Ints) -> Array:
    if order == 2:
        return lax.sqrt(lax.reduce_sum(lax.square(x), axes))
    if order == 0:
        return lax.reduce_sum(cast(x != 0, x.dtype), axes)
    if math.isinf(order):
        return (lax.reduce_max if order > 0 else lax.reduce_min)(lax.abs(x), axes)
    return power(lax.reduce_sum(power(lax.abs(x), cast(order, x.dtype)), axes), cast(1 / order, x.dtype))


@lowering(aten.linalg_vector_norm, aten.norm)
def norm(out: Out, x: Array, order: float | None, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Array:
    (x,) = promote(out, lax.abs(x) if is_complex(x.dtype) else x)
    return vector_norm(x, 2 if order is None else order, axes_of(x, dims)).reshape(out.shape)


def _running(scan: Callable[..., Array]) -> Callable[..., Array]:
    def lower(out: Out, x: Array, dim: int, **dtype: Any) -> Array:
        x, axis = with_axis(_accumulator(out, x), dim)
        return scan(x, axis).reshape(out.shape)

    return lower


lowering(aten.cumsum)(_running(lax.cumsum))
lowering(aten.cumprod)(_running(lax.cumprod))
lowering(aten.logcumsumexp)(_running(lambda x, axis: lax.associative_scan(logaddexp, widen(x), axis=axis)))


def _running_extreme(replaces: Callable[[Array, Array], Array]) -> Callable[..., tuple[Array, ...]]:
    def later_wins_ties(old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, ...]:
        wins = is_nan(new[0]) | replaces(new[0], old[0])
        return lax.select(wins, new[0], old[0]), lax.select(wins, new[1], old[1])

    def lower(out: Out, x: Array, dim: int) -> tuple[Array, ...]:
        x, axis = with_axis(x, dim)
        results = lax.associative_scan(later_wins_ties, (x, positions(x.shape, axis)), axis=axis)
        return tuple(result.reshape(out[0].shape) for result in results)

    return lower


lowering(aten.cummax)(_running_extreme(lax.ge))
lowering(aten.cummin)(_running_extreme(lax.le))
