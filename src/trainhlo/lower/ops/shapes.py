"""Ops that only move elements.

The graph has no strides, so a view and its `_copy` form are the same op. The recorder writes `squeeze` and `unsqueeze`
as `view`, and `split` and `unbind` as slices, so only their `_copy` forms are here.
"""

import itertools
import math
from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops import arrays
from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    along,
    aten,
    cast,
    move_axis,
    pad_last,
    positions,
    prims,
    pull_back,
    where,
    widen,
    with_axis,
    zeros,
)
from trainhlo.lower.ops.lookup import take
from trainhlo.lower.ops.registry import Unsupported, lowering


@lowering(
    *(aten.view, aten.view_copy, aten._reshape_alias_copy, aten._reshape_copy, aten.squeeze_copy, aten.unsqueeze_copy),
    *(prims.squeeze, prims.reshape, prims.collapse_view, prims.split_dim),
)
def reshape(out: Out, x: Array, *args: Any) -> Array:
    return lax.reshape(x, out.shape)


@lowering(aten.view.dtype, aten.view_copy.dtype)
def bitcast(out: Out, x: Array, dtype: object) -> Array:
    if {x.dtype.kind, out.dtype.kind} & {"b", "c"}:
        raise Unsupported("a view of bool or complex bits as another dtype")
    if out.dtype.itemsize > x.dtype.itemsize:
        x = x.reshape(*out.shape, -1)
    return lax.bitcast_convert_type(x, out.dtype).reshape(out.shape)


@lowering(aten.resize, aten.resize_as)
def resize(out: Out, x: Array, *args: Any) -> Array:
    return pad_last(x.reshape(-1), [(0, math.prod(out.shape) - x.size, 0)]).reshape(out.shape)


lowering(aten.expand, aten.expand_copy)(lambda out, x, size, implicit: arrays.expand(x, out.shape))
lowering(prims.broadcast_in_dim)(lambda out, x, shape, dims: lax.broadcast_in_dim(x, out.shape, dims))
lowering(aten.t, aten.t_copy)(lambda out, x: lax.transpose(x, range(x.ndim)[::-1]))


@lowering(aten.permute, aten.permute_copy, prims.transpose)
def permute(out: Out, x: Array, dims: Ints) -> Array:
    return lax.transpose(x, [dim % x.ndim for dim in dims])


@lowering(aten.transpose, aten.transpose_copy)
def transpose(out: Out, x: Array, a: int, b: int) -> Array:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return lax.transpose(x, order)


@lowering(aten.flip, prims.rev)
def flip(out: Out, x: Array, dims: Ints) -> Array:
    return lax.rev(x, [dim % x.ndim for dim in dims]) if x.ndim else x


@lowering(aten.repeat)
def repeat(out: Out, x: Array, repeats: Ints) -> Array:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    tiled = tuple(itertools.chain(*zip(repeats, shape, strict=True)))
    return lax.broadcast_in_dim(x.reshape(shape), tiled, range(1, len(tiled), 2)).reshape(out.shape)


@lowering(aten.cat)
def cat(out: Out, parts: tuple[Array, ...], dim: int) -> Array:
    parts = tuple(cast(part, out.dtype) for part in parts if part.size)
    return lax.concatenate(parts, dim % out.ndim) if parts else zeros(out)


@lowering(aten.stack)
def stack(out: Out, parts: tuple[Array, ...], dim: int) -> Array:
    return arrays.stack([cast(part, out.dtype) for part in parts], dim % out.ndim)


@lowering(aten.split_copy, aten.split_with_sizes_copy)
def split(out: Out, x: Array, sizes: Any, dim: int) -> tuple[Array, ...]:
    edges = itertools.accumulate((part.shape[dim] for part in out), initial=0)
    return tuple(lax.slice_in_dim(x, start, stop, axis=dim % x.ndim) for start, stop in itertools.pairwise(edges))


@lowering(aten.unbind_copy)
def unbind(out: Out, x: Array, dim: int) -> tuple[Array, ...]:
    return tuple(select(part, x, dim, i) for i, part in enumerate(out))


@lowering(aten.select, aten.select_copy)
def select(out: Out, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@lowering(aten.slice, aten.slice_copy)
def slice_(out: Out, x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    if out.shape == x.shape:
        return x
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@lowering(aten.slice_backward)
def spread(out: Out, part: Array, sizes: Ints, dim: int, start: int | None, end: int | None, step: int) -> Array:
    """Lower the gradient of a slice: zeros, with `part` where the slice is."""
    if not part.size:
        return zeros(out)
    first = slice(start, end).indices(sizes[dim])[0]
    config = [(0, 0, 0)] * part.ndim
    config[dim] = (first, sizes[dim] - first - (part.shape[dim] - 1) * step - 1, step - 1)
    return pad_last(part, config)


@lowering(aten.select_backward)
def select_backward(out: Out, grad: Array, sizes: Ints, dim: int, index: int) -> Array:
    return spread(out, lax.expand_dims(grad, (dim,)), sizes, dim, index, None, 1)


@lowering(aten.slice_scatter)
def slice_scatter(out: Out, x: Array, part: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    axis, part = dim % x.ndim, cast(part, x.dtype)
    if not part.size or part.shape == x.shape:
        return part if part.size else x
    if step == 1:
        first = slice(start, end).indices(x.shape[axis])[0]
        return lax.dynamic_update_slice(x, part, [np.int32(first * (i == axis)) for i in range(x.ndim)])
    written = np.zeros(x.shape[axis], bool)
    written[start:end:step] = True
    return where(along(written, axis, x.ndim), spread(out, part, x.shape, dim, start, end, step), x)


@lowering(aten.select_scatter)
def select_scatter(out: Out, x: Array, part: Array, dim: int, index: int) -> Array:
    return slice_scatter(out, x, lax.expand_dims(part, (dim,)), dim, index, None, 1)


def _plane_last(rank: int, dim1: int, dim2: int) -> list[int]:
    plane = [dim1 % rank, dim2 % rank]
    return [axis for axis in range(rank) if axis not in plane] + plane


@lowering(aten.diagonal, aten.diagonal_copy)
def diagonal(out: Out, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    if not out.size:
        return zeros(out)
    columns = x.shape[dim2]
    flat = lax.transpose(x, _plane_last(x.ndim, dim1, dim2)).reshape(*out.shape[:-1], -1)
    first = offset if offset >= 0 else -offset * columns
    return lax.slice_in_dim(flat, first, first + (out.shape[-1] - 1) * (columns + 1) + 1, columns + 1, flat.ndim - 1)


@lowering(aten.diagonal_scatter)
def diagonal_scatter(out: Out, x: Array, part: Array, offset: int, dim1: int, dim2: int) -> Array:
    if not part.size:
        return x
    order = _plane_last(x.ndim, dim1, dim2)
    first = max(offset, 0)
    by_column = pad_last(cast(part, x.dtype), [(first, x.shape[dim2] - first - part.shape[-1], 0)])
    by_column = lax.transpose(lax.expand_dims(by_column, (-2,)), np.argsort(order).tolist())
    return where(positions(x.shape, order[-1]) - positions(x.shape, order[-2]) == offset, by_column, x)


lowering(aten.diag_embed)(lambda out, x, *plane: diagonal_scatter(out, zeros(out), x, *plane))
lowering(aten.diagonal_backward)(lambda out, grad, sizes, *plane: diagonal_scatter(out, zeros(out), grad, *plane))


def _above_diagonal(x: Array) -> Array:
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


lowering(aten.tril)(lambda out, x, offset: where(_above_diagonal(x) <= offset, x, 0))
lowering(aten.triu)(lambda out, x, offset: where(_above_diagonal(x) >= offset, x, 0))


@lowering(aten.unfold, aten.unfold_copy)
def unfold(out: Out, x: Array, dim: int, size: int, step: int) -> Array:
    x, axis = with_axis(x, dim)
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return move_axis(take(x, starts[:, None] + np.arange(size), axis), axis + 1, -1).reshape(out.shape)


@lowering(aten.unfold_backward)
def unfold_backward(out: Out, grad: Array, sizes: Ints, dim: int, size: int, step: int) -> Array:
    return pull_back(lambda x: unfold(grad, x, dim, size, step), out, widen(grad)) if grad.size else zeros(out)
