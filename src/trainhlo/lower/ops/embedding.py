"""Embedding tables and bags."""

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, cast, compute_dtype, lowest, where, widen, zeros
from trainhlo.lower.ops.indexing import segment_ids
from trainhlo.lower.ops.lookup import checked, poison_unless, put, put_along, take, take_checked
from trainhlo.lower.ops.reductions import vector_norm
from trainhlo.lower.ops.registry import Unsupported, lowering

SUM, MEAN, MAX = range(3)

lowering(aten.embedding)(lambda out, table, ids, *options: take_checked(table, ids))


def _tally(ids: Array, size: int, weights: Array = 1) -> Array:
    return put(lax.full((size,), 0, np.int32), ids, weights, "sum")


@lowering(aten.embedding_dense_backward)
def embedding_backward(out: Out, grad: Array, ids: Array, size: int, padding_idx: int, by_frequency: bool) -> Array:
    ids, valid = checked(ids.reshape(ids.size), size)
    rows = widen(grad).reshape(ids.size, out.shape[1])
    if padding_idx >= 0:
        rows = where((ids == padding_idx)[:, None], 0, rows)
    if by_frequency:
        rows = rows / cast(take(_tally(ids, size), ids), rows.dtype)[:, None]
    return poison_unless(valid, put(lax.full(out.shape, 0, rows.dtype), ids, rows, "sum"))


@lowering(aten.embedding_renorm)
def embedding_renorm(out: Out, table: Array, ids: Array, max_norm: float, order: float) -> Array:
    ids, valid = checked(ids.reshape(ids.size), table.shape[0], wrap=True)
    rows = widen(take(table, ids))
    norms = vector_norm(rows, order, (1,))[:, None]
    return poison_unless(valid, put(table, ids, where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)))


def _bags(ids: Array, offsets: Array, bags: int, padding_idx: int) -> tuple[Array, Array, Array]:
    """Return each id's bag, whether the id counts, and how many ids count in each bag."""
    bag = segment_ids(offsets[1:], ids.size)
    counts = bag < bags
    if padding_idx >= 0:
        counts = counts & (ids != padding_idx)
    bag = where(counts, bag, 0)
    return bag, counts, _tally(bag, bags, counts)


def _divisors(sizes: Array, dtype: np.dtype) -> Array:
    return cast(lax.max(sizes, np.int32(1)), dtype)[:, None]


@lowering(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    out: Out,
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Array, ...]:
    shape, dtype = out[0].shape, compute_dtype(out[0].dtype)
    bag, counts, sizes = _bags(ids, offsets, shape[0], padding_idx)
    rows = widen(take_checked(table, ids))
    winners = zeros(out[3])
    if mode == MAX:
        rows = where(counts[:, None], rows, lowest(dtype))
        result = put(lax.full(shape, lowest(dtype)), bag, rows, "amax")
        place = where(counts[:, None] & (rows == take(result, bag)), lax.iota(np.int32, ids.size)[:, None], ids.size)
        first = put(lax.full(shape, ids.size, np.int32), bag, place, "amin")
        winners = where(sizes[:, None] > 0, take_checked(ids, first), 0)
        result = where(sizes[:, None] > 0, result, 0)
    else:
        rows = rows if weights is None else rows * widen(weights)[:, None]
        result = put(lax.full(shape, 0, dtype), bag, where(counts[:, None], rows, 0), "sum")
        result = result / _divisors(sizes, dtype) if mode == MEAN else result
    if offsets.size:
        ordered = lax.concatenate([offsets[:1] == 0, offsets[1:] >= offsets[:-1], offsets[-1:] <= ids.size], 0)
        result = poison_unless(ordered, result)
    # The backward lowerings work the bags out again from the offsets: what PyTorch saves varies with the device.
    return result, zeros(out[1]), zeros(out[2]), winners


@lowering(aten._embedding_bag_backward)
def embedding_bag_backward(
    out: Out,
    grad: Array,
    ids: Array,
    offsets: Array,
    offset2bag: Array,
    bag_size: Array,
    winners: Array,
    size: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array,
    padding_idx: int,
) -> Array:
    if sparse:
        raise Unsupported("sparse gradients: pass sparse=False")
    if by_frequency:
        raise Unsupported("scale_grad_by_freq=True, on which PyTorch's own CPU and CUDA kernels disagree")
    bag, counts, sizes = _bags(ids, offsets, grad.shape[0], padding_idx)
    grad = widen(grad)
    if mode == MAX:
        winners, valid = checked(winners, size)
        table = put_along(lax.full(out.shape, 0, grad.dtype), winners, where(sizes[:, None] > 0, grad, 0), 0, "sum")
        return poison_unless(valid, table)
    rows = take(grad / _divisors(sizes, grad.dtype) if mode == MEAN else grad, bag)
    rows = rows if weights is None else rows * widen(weights)[:, None]
    return embedding_backward(out, where(counts[:, None], rows, 0), ids, size, -1, False)


@lowering(aten._embedding_bag_per_sample_weights_backward)
def per_sample_weights_backward(
    out: Out, grad: Array, table: Array, ids: Array, offsets: Array, offset2bag: Array, mode: int, padding_idx: int
) -> Array:
    bag, counts, _ = _bags(ids, offsets, grad.shape[0], padding_idx)
    return where(counts, lax.reduce_sum(widen(take(grad, bag)) * widen(take_checked(table, ids)), (1,)), 0)
