"""`grid_sample`. JAX differentiates the forward formula, whose selects give PyTorch's slopes at the borders."""

import itertools
import math
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import lax

from trainhlo.lower.ops.arithmetic import round_to_even
from trainhlo.lower.ops.arrays import Array, Out, aten, cast, move_axis, positions, total, where, widen
from trainhlo.lower.ops.lookup import flat_index, take
from trainhlo.lower.ops.registry import lowering
from trainhlo.lower.ops.resizing import cubic_far, cubic_near

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _bounded(position: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = where(position < low, low - position, position - low)
        rest, flips = lax.rem(distance, cast(max(span, 1), distance.dtype)), lax.floor(distance / max(span, 1))
        position = where(lax.rem(flips, cast(2, flips.dtype)) == 0, rest, span - rest) + low
    return position if padding == ZEROS else where(position <= 0, 0, where(position >= size - 1, size - 1, position))


def _taps(coordinate: Array, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Array, Array]]:
    """Return the (position, weight) pairs that a coordinate in [-1, 1] reads along one axis."""
    position = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if mode != BICUBIC:
        position = _bounded(position, size, padding, align_corners)
    if mode == NEAREST:
        return [(round_to_even(position), cast(1, position.dtype))]
    left = lax.floor(position)
    t = position - left
    if mode == BILINEAR:
        return [(left, 1 - t), (left + 1, t)]
    weights = cubic_far(t + 1), cubic_near(t), cubic_near(1 - t), cubic_far(2 - t)
    return [(_bounded(left + i, size, padding, align_corners), weight) for i, weight in enumerate(weights, -1)]


def _sample(x: Array, grid: Array, *options: Any) -> Array:
    sizes, shape = x.shape[2:], grid.shape[:-1]
    pixels = move_axis(x, 1, -1).reshape(x.shape[0] * math.prod(sizes), x.shape[1])
    # The grid lists the last axis first.
    taps = [_taps(lax.index_in_dim(grid, -1 - i, len(shape), False), size, *options) for i, size in enumerate(sizes)]

    def term(corner: tuple[tuple[Array, Array], ...]) -> Array:
        places, weights = zip(*corner, strict=True)
        inside = reduce(lax.bitwise_and, ((p >= 0) & (p < size) for p, size in zip(places, sizes, strict=True)))
        coordinates = [positions(shape, 0), *(cast(where(inside, p, 0), np.int32) for p in places)]
        values = take(pixels, flat_index(coordinates, (x.shape[0], *sizes)))
        return where(inside[..., None], values, 0) * reduce(lax.mul, weights)[..., None]

    return move_axis(total(map(term, itertools.product(*taps))), -1, 1)


@lowering(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(out: Out, x: Array, grid: Array, *options: Any) -> Array:
    return _sample(widen(x), widen(grid), *options)


@lowering(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(out: Out, grad: Array, x: Array, grid: Array, *options: Any) -> tuple[Array, Array]:
    return jax.vjp(lambda x, grid: _sample(x, grid, *options[:3]), widen(x), widen(grid))[1](widen(grad))
