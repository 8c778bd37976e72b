"""Distances between all pairs of rows."""

import math

import numpy as np
from jax import lax

from trainhlo.lower.ops.arithmetic import power
from trainhlo.lower.ops.arrays import Array, Out, aten, cast, where, widen, zeros
from trainhlo.lower.ops.lookup import put, take
from trainhlo.lower.ops.reductions import vector_norm
from trainhlo.lower.ops.registry import lowering


def _norms(differences: Array, p: float) -> Array:
    return vector_norm(differences, p, (differences.ndim - 1,))


def _slopes(grad: Array, differences: Array, p: float) -> Array:
    # The norms are computed again, so that the largest difference equals its norm to the bit.
    grad, norms, signs = widen(grad)[..., None], _norms(differences, p)[..., None], lax.sign(differences)
    if p == math.inf:
        return where(lax.abs(differences) == norms, grad * signs, 0)
    if p in (0, 1):
        return grad * signs * p
    slopes = grad * signs * power(lax.abs(differences) / norms, cast(p - 1, norms.dtype))
    return where(differences == 0, 0, slopes)


def _across(a: Array, b: Array) -> Array:
    return widen(a)[..., :, None, :] - widen(b)[..., None, :, :]


@lowering(aten._cdist_forward)
def cdist(out: Out, a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return _norms(_across(a, b), p) if a.size and b.size else zeros(out)


@lowering(aten._cdist_backward)
def cdist_backward(out: Out, grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    if not a.size or not b.size:
        return zeros(out)
    slopes = _slopes(grad, _across(a, b), p)
    return lax.reduce_sum(slopes, (slopes.ndim - 2,)).reshape(out.shape)


def _within(x: Array) -> tuple[Array, np.ndarray, np.ndarray]:
    first, second = np.triu_indices(x.shape[0], 1)
    return take(widen(x), first) - take(widen(x), second), first, second


@lowering(aten._pdist_forward)
def pdist(out: Out, x: Array, p: float) -> Array:
    return _norms(_within(x)[0], p) if x.size else zeros(out)


@lowering(aten._pdist_backward)
def pdist_backward(out: Out, grad: Array, x: Array, p: float, distances: Array) -> Array:
    differences, first, second = _within(x)
    slopes = _slopes(grad, differences, p)
    return put(put(lax.full(out.shape, 0, slopes.dtype), first, slopes, "sum"), second, -slopes, "sum")
