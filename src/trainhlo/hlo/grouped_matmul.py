"""Defines the grouped matmul of a mixture of experts in plain StableHLO: a loop that does one matmul for each *tile*.

A tile is a fixed number of rows, of which one group uses all or some. Empty groups and rows in no group have no tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

NAME = "trainhlo.grouped_matmul"
_MIN_TILE, _MAX_TILE = 8, 512


class _Tile(NamedTuple):
    """One round's part of the axis that the groups divide."""

    group: jax.Array
    start: jax.Array
    is_in_group: jax.Array  # for each of its rows
    is_first: jax.Array  # of its group

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, len(self.is_in_group), axis, allow_negative_indices=False)

    def where(self, inside: jax.Array, outside: jax.Array, axis: int) -> jax.Array:
        """Choose by a select, since a multiplication by 0 would let another group's NaN through."""
        return lax.select(lax.broadcast_in_dim(self.is_in_group, inside.shape, (axis,)), inside, outside)


def grouped_matmul(lhs: jax.Array, rhs: jax.Array, starts: jax.Array, ends: jax.Array, dtype: Any) -> jax.Array:
    """Multiply group by group. Group `g` is `starts[g]:ends[g]`, and the groups ascend and do not overlap.

    `[m, k] x [groups, k, n]` gives `[m, n]`, where the groups divide `m`, and rows in no group are zeros.
    `[m, k] x [k, n]` gives `[groups, m, n]`, where they divide `k`. Precision is left to `jax.default_matmul_precision`.
    """
    shape = (len(lhs), rhs.shape[-1])
    result = jnp.zeros(shape if rhs.ndim == 3 else (len(starts), *shape), dtype)
    if 0 in (*lhs.shape, *rhs.shape, len(starts)):
        return result
    sum_dtype = jnp.promote_types(dtype, jnp.float32)

    def multiply_rows(tile: _Tile, result: jax.Array) -> jax.Array:
        weight = lax.dynamic_index_in_dim(rhs, tile.group, keepdims=False, allow_negative_indices=False)
        rows = lax.dot(tile.of(lhs, 0), weight, preferred_element_type=sum_dtype).astype(dtype)
        rows = tile.where(rows, tile.of(result, 0), 0)
        return lax.dynamic_update_slice_in_dim(result, rows, tile.start, 0, allow_negative_indices=False)

    def add_terms(tile: _Tile, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        result, total = carried  # only the present group's sum is kept unrounded
        parts = tile.of(lhs, 1), tile.of(rhs, 0)
        left, right = (tile.where(part, jnp.zeros_like(part), axis) for part, axis in zip(parts, (1, 0), strict=True))
        terms = lax.dot(left, right, preferred_element_type=sum_dtype)
        total = lax.select(tile.is_first, terms, total + terms)
        matrix = total.astype(dtype)
        return lax.dynamic_update_index_in_dim(result, matrix, tile.group, 0, allow_negative_indices=False), total

    if rhs.ndim == 3:
        return _for_each_tile(multiply_rows, result, starts, ends, len(lhs))
    return _for_each_tile(add_terms, (result, jnp.zeros(shape, sum_dtype)), starts, ends, len(rhs))[0]


def _tile_size(rows: int, groups: int) -> int:
    """Return a power of two up to half of an average group, so that the groups' last tiles add at most half the work."""
    size = 1 << max(rows // (2 * groups), _MIN_TILE).bit_length() - 1
    return min(size, _MAX_TILE, rows)


def _for_each_tile(
    update: Callable[[_Tile, Any], Any], initial: Any, starts: jax.Array, ends: jax.Array, rows: int
) -> Any:
    """Return what `update(tile, value)` makes of an initial value, tile after tile."""
    groups, zero = len(starts), jnp.int32(0)
    size = _tile_size(rows, groups)
    most_tiles = (rows + min(groups, rows) * (size - 1)) // size
    starts, ends = lax.max(starts, zero), lax.min(ends, jnp.int32(rows))
    last_end = jnp.where(starts < ends, ends, zero).max()

    def goes_on(carried: Any) -> jax.Array:
        count, done, _ = carried
        # The count tells `inspect` the most that the loop costs, and lets `convert` unroll it.
        return (count < most_tiles) & (done < last_end)

    def advance(carried: Any) -> Any:
        count, done, value = carried
        rest = lax.max(starts, done)  # where each group goes on
        group, start, end = (
            jnp.where(rest < ends, x, jnp.int32(limit)).min()
            for x, limit in ((lax.iota(jnp.int32, groups), groups - 1), (rest, rows), (ends, rows))
        )
        # A tile must lie within the tensor, so one near the end begins early.
        first_row = lax.min(start, jnp.int32(rows - size))
        positions = first_row + lax.iota(jnp.int32, size)
        is_first = ((starts == start) & (starts < ends)).any()
        tile = _Tile(group, first_row, (start <= positions) & (positions < end), is_first)
        return count + 1, lax.min(first_row + size, end), update(tile, value)

    return lax.while_loop(goes_on, advance, (zero, zero, initial))[2]
