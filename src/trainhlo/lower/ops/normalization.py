"""Batch, layer and group normalization: one formula and one gradient, over different axes.

The variance is taken in two passes. One pass would be faster, but it cancels where the mean is large.
"""

import math
from typing import Any

from jax import lax

from trainhlo.lower.ops.arrays import Array, Ints, Out, along, aten, cast, count, keep_sum, widen, zeros
from trainhlo.lower.ops.registry import lowering

Results = tuple[Array, ...]


def _mean(x: Array, axes: Ints) -> Array:
    return lax.div(keep_sum(x, axes), cast(count(x, axes), x.dtype))


def _moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    return mean, _mean(lax.square(lax.sub(x, mean)), axes)


def _inverse_std(variance: Array, eps: Array) -> Array:
    return lax.rsqrt(lax.add(variance, cast(eps, variance.dtype)))


def _fit(values: Array, shape: Ints, like: Array) -> Array:
    """Reshape and cast a weight or a statistic, so that it broadcasts against `like`."""
    return None if values is None else lax.reshape(cast(values, like.dtype), shape)


def _normalize(x: Array, mean: Array, scale: Array, weight: Array = None, bias: Array = None) -> Array:
    y = lax.mul(lax.sub(x, mean), scale)
    y = y if weight is None else lax.mul(y, weight)
    return y if bias is None else lax.add(y, bias)


def _project(grad: Array, normalized: Array, axes: Ints) -> Array:
    """Remove from a gradient the parts that would only move the mean and the variance."""
    along_variance = lax.mul(normalized, _mean(lax.mul(grad, normalized), axes))
    return lax.sub(lax.sub(grad, _mean(grad, axes)), along_variance)


def _backward(
    out: Out, grad: Array, x: Array, mean: Array, scale: Array, weight: Array, axes: Ints, shared: Ints, wanted: Ints
) -> Results:
    """Return a norm's gradients. Its statistics are over `axes`, and its weight and bias are `shared` over others."""
    normalized = _normalize(x, mean, scale)
    weighted = grad if weight is None else lax.mul(grad, weight)
    results = (
        lax.mul(_project(weighted, normalized, axes), scale) if wanted[0] else None,
        lax.reduce_sum(lax.mul(grad, normalized), shared) if wanted[1] else None,
        lax.reduce_sum(grad, shared) if wanted[2] else None,
    )
    return _shaped(out, results)


def _shaped(out: Out, results: Results) -> Results:
    return tuple(
        None if result is None or like is None else lax.reshape(result, like.shape) if like.size else zeros(like)
        for like, result in zip(out, results, strict=True)
    )


def _layer_layout(x: Array, shape: Ints) -> tuple[Ints, Ints, Ints]:
    leading = x.ndim - len(shape)
    return tuple(range(leading, x.ndim)), tuple(range(leading)), (1,) * leading + tuple(shape)


@lowering(aten.native_layer_norm)
def layer_norm(out: Out, x: Array, shape: Ints, weight: Array, bias: Array, eps: float) -> Results:
    x = widen(x)
    axes, _, affine = _layer_layout(x, shape)
    mean, variance = _moments(x, axes) if x.size else (zeros(out[1]), zeros(out[1]) + math.nan)
    scale = _inverse_std(variance, eps)
    return _normalize(x, mean, scale, _fit(weight, affine, x), _fit(bias, affine, x)), mean, scale


@lowering(aten.native_layer_norm_backward)
def layer_norm_backward(
    out: Out, grad: Array, x: Array, shape: Ints, mean: Array, scale: Array, weight: Array, bias: Array, wanted: Ints
) -> Results:
    x = widen(x)
    axes, shared, affine = _layer_layout(x, shape)
    grad, mean, scale = (cast(v, x.dtype) for v in (grad, mean, scale))
    return _backward(out, grad, x, mean, scale, _fit(weight, affine, x), axes, shared, wanted)


@lowering(aten.native_group_norm)
def group_norm(
    out: Out, x: Array, weight: Array, bias: Array, batch: int, channels: int, area: int, groups: int, eps: float
) -> Results:
    x = widen(x).reshape(batch, groups, channels // groups, area)
    mean, variance = _moments(x, (2, 3))
    scale, affine = _inverse_std(variance, eps), (1, *x.shape[1:3], 1)
    return _shaped(out, (_normalize(x, mean, scale, _fit(weight, affine, x), _fit(bias, affine, x)), mean, scale))


@lowering(aten.native_group_norm_backward)
def group_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Array,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Ints,
) -> Results:
    x = widen(x).reshape(batch, groups, channels // groups, area)
    mean, scale = (_fit(v, (batch, groups, 1, 1), x) for v in (mean, scale))
    weight = _fit(weight, (1, *x.shape[1:3], 1), x)
    return _backward(out, _fit(grad, x.shape, x), x, mean, scale, weight, (2, 3), (0, 3), wanted)


def _per_channel(x: Array, *vectors: Array) -> list[Array]:
    return [None if v is None else along(cast(v, x.dtype), 1, x.ndim) for v in vectors]


@lowering(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit.default)
def batch_norm(
    out: Out,
    x: Array,
    weight: Array,
    bias: Array,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: Array,
    eps: float,
) -> Results:
    x, axes = widen(x), (0, *range(2, x.ndim))
    weight, bias, old_mean, old_var = _per_channel(x, weight, bias, running_mean, running_var)
    mean, variance = _moments(x, axes) if training else (old_mean, old_var)
    scale = _inverse_std(variance, eps)
    y = _normalize(x, mean, scale if weight is None else lax.mul(scale, weight), None, bias)
    if training and running_mean is not None:
        momentum, n = cast(momentum, x.dtype), count(x, axes)
        unbiased = variance * (n / (n - 1) if n > 1 else math.nan)
        running_mean = (1 - momentum) * old_mean + momentum * mean
        running_var = (1 - momentum) * old_var + momentum * unbiased
    return _shaped(out, (y, mean, scale, running_mean, running_var)[: len(out)])


@lowering(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(out: Out, x: Array, weight: Array, bias: Array, *options: Any) -> Results:
    return batch_norm(out, x, weight, bias, None, None, *options)


def _in_mode(training: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *args[:5], training, *args[5:]


@lowering(aten._native_batch_norm_legit_no_training)
def batch_norm_in_evaluation(out: Out, *args: Any) -> Results:
    return batch_norm(out, *_in_mode(False, args))


@lowering(aten._batch_norm_with_update, aten._batch_norm_with_update_functional)
def batch_norm_with_update(out: Out, *args: Any) -> Results:
    """Lower the batch norm whose fourth result is scratch space for cuDNN."""
    results = batch_norm((*out[:3], *out[4:]), *_in_mode(True, args))
    return *results[:3], zeros(out[3]), *results[3:]


@lowering(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    weight: Array,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    scale: Array,
    training: bool,
    eps: float,
    *unused: Any,
) -> Results:
    x, axes = widen(x), (0, *range(2, x.ndim))
    grad = cast(grad, x.dtype)
    if training:
        weight, mean, scale = _per_channel(x, weight, mean, scale)
    else:
        weight, mean, variance = _per_channel(x, weight, running_mean, running_var)
        scale = _inverse_std(variance, eps)
    # The weight is constant over the axes, so its gradient and the bias's are the two sums that the projection needs.
    normalized = _normalize(x, mean, scale)
    grad_weight, grad_bias = keep_sum(lax.mul(grad, normalized), axes), keep_sum(grad, axes)
    if training:
        n = cast(count(x, axes), x.dtype)
        grad = lax.sub(lax.sub(grad, lax.div(grad_bias, n)), lax.mul(normalized, lax.div(grad_weight, n)))
    return _shaped(out, (lax.mul(grad, scale if weight is None else lax.mul(scale, weight)), grad_weight, grad_bias))
