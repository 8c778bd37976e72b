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

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, len(self.is_in_group), axis, allow_negative_indices=False)

    def matrix_in(self, stack: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(stack, self.group, keepdims=False, allow_negative_indices=False)

    def where(self, inside: jax.Array, outside: jax.Array, axis: int) -> jax.Array:
        """Choose by a select, since a multiplication by 0 would let another group's NaN through."""
        return lax.select(lax.broadcast_in_dim(self.is_in_group, inside.shape, (axis,)), inside, outside)


def grouped_matmul(lhs: jax.Array, rhs: jax.Array, starts: jax.Array, ends: jax.Array, dtype: Any) -> jax.Array:
    """Multiply group by group. Group `g` is `starts[g]:ends[g]`, and the groups ascend and do not overlap.

    `[m, k] x [groups, k, n]` gives `[m, n]`, where the groups divide `m`, and rows in no group are zeros.
    `[m, k] x [k, n]` gives `[groups, m, n]`, where they divide `k`. Precision is left to JAX's default for matmuls.
    """
    shape = (len(lhs), rhs.shape[-1]) if rhs.ndim == 3 else (len(starts), len(lhs), rhs.shape[-1])
    if 0 in (*lhs.shape, *rhs.shape, len(starts)):
        return jnp.zeros(shape, dtype)
    # Rounded once, after the loop. XLA in jax 0.10 would also convert all of a bfloat16 result in each round.
    zeros = jnp.zeros(shape, jnp.promote_types(dtype, jnp.float32))

    def multiply_rows(tile: _Tile, result: jax.Array) -> jax.Array:
        rows = lax.dot(tile.of(lhs, 0), tile.matrix_in(rhs), preferred_element_type=result.dtype)
        rows = tile.where(rows, tile.of(result, 0), 0)
        return lax.dynamic_update_slice_in_dim(result, rows, tile.start, 0, allow_negative_indices=False)

    def add_terms(tile: _Tile, result: jax.Array) -> jax.Array:
        left, right = tile.of(lhs, 1), tile.of(rhs, 0)
        left, right = tile.where(left, jnp.zeros_like(left), 1), tile.where(right, jnp.zeros_like(right), 0)
        total = tile.matrix_in(result) + lax.dot(left, right, preferred_element_type=result.dtype)
        return lax.dynamic_update_index_in_dim(result, total, tile.group, 0, allow_negative_indices=False)

    update, rows = (multiply_rows, len(lhs)) if rhs.ndim == 3 else (add_terms, len(rhs))
    return _for_each_tile(update, zeros, starts, ends, rows).astype(dtype)


def _tile_size(rows: int, groups: int) -> int:
    """Return a power of two up to half of an average group, so that part-filled tiles add at most half the work."""
    size = 1 << max(rows // (2 * groups), _MIN_TILE).bit_length() - 1
    return min(size, _MAX_TILE, rows)


def _for_each_tile(
    update: Callable[[_Tile, jax.Array], jax.Array], initial: jax.Array, starts: jax.Array, ends: jax.Array, rows: int
) -> jax.Array:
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
        # The groups ascend, so the first that has rows left has the least number, start and end of those that do.
        rest = lax.max(starts, done)
        group, start, end = (
            jnp.where(rest < ends, x, jnp.int32(limit)).min()
            for x, limit in ((lax.iota(jnp.int32, groups), groups - 1), (rest, rows), (ends, rows))
        )
        # A tile must lie within the tensor, so one near the end begins early.
        first_row = lax.min(start, jnp.int32(rows - size))
        positions = first_row + lax.iota(jnp.int32, size)
        tile = _Tile(group, first_row, (start <= positions) & (positions < end))
        return count + 1, lax.min(first_row + size, end), update(tile, value)

    return lax.while_loop(goes_on, advance, (zero, zero, initial))[2]
