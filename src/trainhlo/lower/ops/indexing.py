"""Reading and writing at computed indices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops.arithmetic import add, floor_divide, mul
from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    aten,
    cast,
    common_dtype,
    compute_dtype,
    expand,
    highest,
    is_float,
    is_nan,
    lowest,
    move_axis,
    pad_last,
    where,
    with_axis,
    zeros,
)
from trainhlo.lower.ops.lookup import (
    checked,
    flat_along,
    flat_index,
    poison,
    poison_unless,
    put,
    take,
    take_along,
    take_checked,
)
from trainhlo.lower.ops.registry import Unsupported, lowering


@dataclass(frozen=True)
class _Rows:
    """Advanced indexing as a lookup of rows, in a table whose first axis is all the indexed axes."""

    table: Array
    index: Array
    valid: Array
    order: list[int]  # the tensor's axes, as the table has them
    result_order: list[int]  # the axes of the rows, as PyTorch's result has them

    @staticmethod
    def of(x: Array, indices: Sequence[Array]) -> "_Rows":
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        if any(_is_mask(indices[axis]) for axis in axes):
            raise Unsupported("a boolean mask selects a number of elements that depends on the data")
        sizes = [x.shape[axis] for axis in axes]
        parts, valid = zip(*(checked(indices[axis], x.shape[axis], wrap=True) for axis in axes), strict=True)
        index = flat_index(parts, sizes)
        rest = [axis for axis in range(x.ndim) if axis not in axes]
        table = lax.transpose(x, axes + rest).reshape(math.prod(sizes), *(x.shape[axis] for axis in rest))
        # Adjacent indices leave their result in place; separated ones put it first.
        before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = range(index.ndim, index.ndim + len(rest))
        result_order = [*others[:before], *range(index.ndim), *others[before:]]
        return _Rows(table, index, reduce(lambda a, b: a & b, valid), axes + rest, result_order)


def _is_mask(index: Array) -> bool:
    return index.dtype in (np.bool_, np.uint8)


@lowering(aten.index.Tensor, aten._unsafe_index)
def index(out: Out, x: Array, indices: Sequence[Array]) -> Array:
    rows = _Rows.of(x, indices)
    valid = rows.valid.reshape(rows.valid.shape + (1,) * (rows.table.ndim - 1))
    return lax.transpose(where(valid, take(rows.table, rows.index), poison(x.dtype)), rows.result_order)


@lowering(aten.index_put, aten._unsafe_index_put)
def index_put(
    out: Out, x: Array, indices: Sequence[Array], values: Array, accumulate: bool, unsafe: bool = False
) -> Array:
    values = cast(values, x.dtype)
    indexed = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(indexed) == 1 and _is_mask(indexed[0][1]):
        return _masked_put(x, *indexed[0], values, accumulate)
    rows = _Rows.of(x, indices)
    shape = (*rows.index.shape, *rows.table.shape[1:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    values = expand(values, [shape[axis] for axis in rows.result_order])
    values = lax.transpose(values, np.argsort(rows.result_order).tolist())
    table = put(rows.table, rows.index, values, "sum" if accumulate else "set")
    result = lax.transpose(table.reshape([x.shape[axis] for axis in rows.order]), np.argsort(rows.order).tolist())
    return poison_unless(rows.valid, result)


def _masked_put(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    trailing = x.ndim - axis - mask.ndim
    if math.prod(values.shape[: max(values.ndim - trailing, 0)]) != 1:
        raise Unsupported("one value for each element that a boolean mask selects: their number depends on the data")
    values = values.reshape(values.shape[max(values.ndim - trailing, 0) :])
    mask = cast(mask, np.bool_).reshape(mask.shape + (1,) * trailing)
    return where(mask, add(x, expand(values, x.shape)) if accumulate else values, x)


@lowering(aten.index_select)
def index_select(out: Out, x: Array, dim: int, index: Array) -> Array:
    x, axis = with_axis(x, dim)
    return take_checked(x, index.reshape(index.size), axis).reshape(out.shape)


lowering(aten.take)(lambda out, x, index: take_checked(x.reshape(x.size), index, wrap=True))


@lowering(aten.put)
def put_flat(out: Out, x: Array, index: Array, values: Array, accumulate: bool) -> Array:
    return index_put(out, x.reshape(x.size), [index], values.reshape(index.shape), accumulate).reshape(out.shape)


@lowering(aten.gather)
def gather(out: Out, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    if not index.size:
        return zeros(out)
    x, axis = with_axis(x, dim)
    index, valid = checked(with_axis(index, dim)[0], x.shape[axis])
    return where(valid, take_along(x, index, axis), poison(x.dtype)).reshape(out.shape)


def _reduce_rows(x: Array, index: Array, rows: Array, how: str, include_self: bool) -> Array:
    if not include_self:
        neutral: dict[str, Callable[[Any], Array]] = {"amax": lowest, "amin": highest}
        x = put(x, index, neutral[how](x.dtype) if how in neutral else how == "prod")
    if how != "mean":
        return put(x, index, rows, how)
    counts = put(lax.full(x.shape[:1], include_self, np.int32), index, 1, "sum")
    counts = expand(cast(lax.max(counts, np.int32(1)), x.dtype).reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    return (lax.div if is_float(x.dtype) else floor_divide)(put(x, index, rows, "sum"), counts)


@lowering(aten.scatter_reduce)
def scatter_reduce(out: Out, x: Array, dim: int, index: Array, source: Array, how: str, include_self: bool) -> Array:
    if not index.size:
        return x
    x, axis = with_axis(x, dim)
    index, valid = checked(with_axis(index, dim)[0], x.shape[axis])
    if np.ndim(source):
        source = lax.slice(source, (0,) * index.ndim, index.shape)
    flat = _reduce_rows(x.reshape(x.size), flat_along(x.shape, index, axis), source, how, include_self)
    return poison_unless(valid, flat.reshape(out.shape))


@lowering(aten.scatter)
def scatter(out: Out, x: Array, dim: int, index: Array, source: Array, reduce: str | None = None) -> Array:
    return scatter_reduce(out, x, dim, index, source, {None: "set", "add": "sum", "multiply": "prod"}[reduce], True)


lowering(aten.scatter_add)(partial(scatter_reduce, how="sum", include_self=True))


@lowering(aten.index_reduce)
def index_reduce(
    out: Out, x: Array, dim: int, index: Array, source: Array, how: str, include_self: bool, wrap: bool = False
) -> Array:
    x, axis = with_axis(x, dim)
    index, valid = checked(index.reshape(index.size), x.shape[axis], wrap=wrap)
    rows = move_axis(source, axis, 0) if np.ndim(source) else source
    table = _reduce_rows(move_axis(x, axis, 0), index, rows, how, include_self)
    return poison_unless(valid, move_axis(table, 0, axis).reshape(out.shape))


@lowering(aten.index_add)
def index_add(out: Out, x: Array, dim: int, index: Array, source: Array, alpha: Array) -> Array:
    return index_reduce(out, x, dim, index, mul(source, cast(alpha, source.dtype)), "sum", True)


lowering(aten.index_copy)(partial(index_reduce, how="set", include_self=True))
lowering(aten.index_fill)(partial(index_reduce, how="set", include_self=True, wrap=True))


def _ranks(mask: Array) -> Array:
    """Count the true elements before each element of the flattened mask."""
    flags = cast(mask, np.int32).reshape(mask.size)
    return lax.cumsum(flags) - flags


@lowering(aten.masked_scatter)
def masked_scatter(out: Out, x: Array, mask: Array, source: Array) -> Array:
    mask = expand(mask, out.shape)
    return where(mask, take_checked(source.reshape(source.size), _ranks(mask)).reshape(out.shape), x)


@lowering(aten.masked_scatter_backward)
def masked_scatter_backward(out: Out, grad: Array, mask: Array, sizes: Ints) -> Array:
    mask = expand(mask, grad.shape)
    packed = put(lax.full((grad.size,), 0, grad.dtype), _ranks(mask), where(mask, grad, 0).reshape(grad.size), "sum")
    return pad_last(packed, [(0, out.size - grad.size, 0)]).reshape(out.shape)


@lowering(aten.nonzero_static)
def nonzero_static(out: Out, x: Array, size: int, fill_value: int) -> Array:
    is_nonzero = (x != 0).reshape(x.size)
    slots = where(
        is_nonzero, lax.min(_ranks(is_nonzero), np.int32(size)), size
    )  # the extra slot takes what is left over
    flat = put(lax.full((size + 1,), -1, np.int64), slots, lax.iota(np.int64, x.size))[:size, None]
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)], np.int64)
    return where(flat < 0, fill_value, lax.rem(lax.div(flat, strides[None]), np.array([x.shape], np.int64)))


def segment_ids(ends: Array, size: int) -> Array:
    """Count, for each of `size` positions, the non-negative `ends` that are at or before it."""
    marks = put(
        lax.full((size + 1,), 0, np.int32), lax.clamp(cast(0, ends.dtype), ends, cast(size, ends.dtype)), 1, "sum"
    )
    return lax.cumsum(marks)[:size]


@lowering(aten.repeat_interleave.Tensor)
def repeat_interleave(out: Out, repeats: Array, output_size: int) -> Array:
    ids = cast(segment_ids(lax.cumsum(repeats), out.size), out.dtype)
    return poison_unless((repeats >= 0) & (lax.reduce_sum(repeats, (0,)) == out.size), ids)


@lowering(aten.searchsorted)
def searchsorted(
    out: Out, edges: Array, x: Array, out_int32: bool, right: bool, side: str | None = None, sorter: Array = None
) -> Array:
    if sorter is not None:
        edges = gather(edges, edges, -1, sorter, False)
    dtype = common_dtype(edges, x)
    edges, x = cast(edges, dtype), lax.expand_dims(cast(x, dtype), (-1,))
    edges = lax.expand_dims(edges, (-2,)) if edges.ndim > 1 else edges
    passed = (edges <= x if right or side == "right" else edges < x) | is_nan(x)
    return lax.reduce_sum(cast(passed, np.int32), (passed.ndim - 1,))


lowering(aten.bucketize)(lambda out, x, edges, **options: searchsorted(out, edges, x, **options))


@lowering(aten.histc)
def histc(out: Out, x: Array, bins: int, low: Array, high: Array) -> Array:
    x = cast(x, compute_dtype(x.dtype) if is_float(x.dtype) else np.float32).reshape(x.size)
    if low == high and x.size:
        low, high = lax.reduce_min(x, (0,)), lax.reduce_max(x, (0,))
        low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    inside = (x >= low) & (x <= high)
    place = cast((x - low) * bins / cast(high - low, x.dtype), np.int32)
    return put(lax.full((bins,), 0, np.int32), where(inside, lax.min(place, np.int32(bins - 1)), 0), inside, "sum")
