"""Losses whose speed matters, and those that PyTorch has no decomposition for."""

import math

import numpy as np
from jax import lax

from trainhlo.lower.ops.activations import log_sigmoid
from trainhlo.lower.ops.arrays import Array, Out, aten, cast, keep_sum, positions, promote, where, widen
from trainhlo.lower.ops.lookup import checked, take, take_along
from trainhlo.lower.ops.registry import lowering

NONE, MEAN, SUM = range(3)


def _sum(x: Array) -> Array:
    return lax.reduce_sum(x, tuple(range(x.ndim)))


def _reduce(losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    return _sum(losses) / losses.size if reduction == MEAN else _sum(losses)


@lowering(aten.mse_loss)
def mse_loss(out: Out, x: Array, target: Array, reduction: int) -> Array:
    x, target = promote(out, x, target)
    return _reduce(lax.square(x - target), reduction)


@lowering(aten.mse_loss_backward)
def mse_loss_backward(out: Out, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    grad, x, target = promote(out, grad, x, target)
    return (2 / max(x.size, 1) if reduction == MEAN else 2) * (x - target) * grad


@lowering(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    out: Out, x: Array, target: Array, weight: Array, pos_weight: Array, reduction: int
) -> Array:
    x, target, weight, pos_weight = promote(out, x, target, weight, pos_weight)
    log_p = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x - log_p
    return _reduce(losses if weight is None else losses * weight, reduction)


def _labels(x: Array, target: Array, weight: Array, ignore_index: int) -> tuple[Array, Array, Array, Array, int]:
    """Return the labels, their weights, which count and which are bad, each with a class axis; and that axis."""
    axis = min(x.ndim - 1, 1)
    target = cast(target, np.int64).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    label, valid = checked(target, x.shape[axis])
    counts = target != ignore_index
    weights = cast(counts, x.dtype) if weight is None else where(counts, take(cast(weight, x.dtype), label), 0)
    return label, weights, counts, counts & ~valid, axis


@lowering(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    out: Out, x: Array, target: Array, weight: Array, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    x = widen(x)
    label, weights, counts, bad, axis = _labels(x, target, weight, ignore_index)
    # A masked sum fuses with the log-softmax before it, where a gather would need that in memory.
    picked = keep_sum(where(positions(x.shape, axis) == label, x, 0), (axis,))
    losses = where(bad, math.nan, where(counts, -picked * weights, 0))
    if reduction == NONE:
        return losses.reshape(out[0].shape), _sum(weights) if x.ndim == 1 else cast(0, x.dtype)
    return _sum(losses) / _sum(weights) if reduction == MEAN else _sum(losses), _sum(weights)


@lowering(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    out: Out, grad: Array, x: Array, target: Array, weight: Array, reduction: int, ignore_index: int, total: Array
) -> Array:
    grad, x, total = promote(out, grad, x, total)
    label, weights, counts, bad, axis = _labels(x, target, weight, ignore_index)
    grad = grad.reshape(label.shape) if reduction == NONE else grad / total if reduction == MEAN else grad
    slope = where(bad, math.nan, where(counts, -grad * weights, 0))
    return where(positions(x.shape, axis) == label, slope, 0)


def _as_rows(x: Array) -> Array:
    """Return a margin loss's scores with one row for each sample, also if they have no batch axis."""
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _margin_slope(grad: Array, rows: Array, reduction: int) -> Array:
    """Return the factor that each row's hinge terms get in the gradient."""
    return grad.reshape(-1, 1) / (rows.size if reduction == MEAN else rows.shape[1])


@lowering(aten.multi_margin_loss_backward)
def multi_margin_loss_backward(
    out: Out, grad: Array, x: Array, target: Array, p: int, margin: float, weight: Array, reduction: int
) -> Array:
    grad, rows, weight = promote(out, grad, _as_rows(x), weight)
    label, valid = checked(target.reshape(-1, 1), rows.shape[1])
    is_label = positions(rows.shape, 1) == label
    excess = margin - take_along(rows, label, 1) + rows
    slopes = where((excess > 0) & ~is_label, 2 * excess if p == 2 else cast(1, rows.dtype), 0)
    slopes = slopes if weight is None else slopes * take(weight.reshape(-1), label)
    slopes = where(is_label, -keep_sum(slopes, (1,)), slopes) * _margin_slope(grad, rows, reduction)
    return where(valid, slopes, math.nan).reshape(out.shape)


def _label_pairs(rows: Array, target: Array) -> tuple[Array, Array, Array]:
    """Return how often each class is a label, by how much it fails to lead each other class, and the bad rows."""
    target = target.reshape(rows.shape)
    listed = lax.cumsum(cast(target < 0, np.int32), 1) == 0  # a row's labels end at its first -1
    # A label that is listed twice counts twice.
    matches = listed[:, None, :] & (target[:, None, :] == lax.iota(target.dtype, rows.shape[1])[:, None])
    times = lax.reduce_sum(cast(matches, rows.dtype), (2,))
    excess = 1 - rows[:, :, None] + rows[:, None, :]
    counts = (excess > 0) & (times > 0)[:, :, None] & (times == 0)[:, None, :]
    return times, where(counts, excess, 0), lax.reduce_or((target < -1) | (target >= rows.shape[1]), (1,))


# In torch 2.9, the decomposition takes the padding after a row's labels for class 0.
@lowering(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(out: Out, x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    [rows] = promote(out[0], _as_rows(x))
    times, excess, bad = _label_pairs(rows, target)
    losses = where(bad, math.nan, lax.reduce_sum(times[:, :, None] * excess, (1, 2)) / rows.shape[1])
    return _reduce(losses, reduction).reshape(out[0].shape), (times > 0).reshape(out[1].shape)


@lowering(aten.multilabel_margin_loss_backward)
def multilabel_margin_loss_backward(
    out: Out, grad: Array, x: Array, target: Array, reduction: int, is_target: Array
) -> Array:
    grad, rows = promote(out, grad, _as_rows(x))
    times, excess, bad = _label_pairs(rows, target)
    pairs = where(excess > 0, times[:, :, None], 0)
    slopes = (lax.reduce_sum(pairs, (1,)) - lax.reduce_sum(pairs, (2,))) * _margin_slope(grad, rows, reduction)
    return where(bad[:, None], math.nan, slopes).reshape(out.shape)
