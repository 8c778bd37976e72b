"""Rules for `gather` and `scatter`. Both become a mask that says which row of a table each position means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.lookup_attributes import Lookup
from trainhlo.passes.fitting.rules import Unfit, rule

Array = jax.Array
MAX_MASK = 2**32  # elements
_COMBINERS: dict[str, tuple[Any, Any]] = {
    "stablehlo.add": (jnp.add, jnp.sum),
    "stablehlo.multiply": (jnp.multiply, jnp.prod),
    "stablehlo.maximum": (jnp.maximum, jnp.max),
    "stablehlo.minimum": (jnp.minimum, jnp.min),
}


@dataclass(frozen=True)
class _Table:
    """A lookup as [batch, row, column] for its operand, and [batch, position, column] for what is read or written."""

    lookup: Lookup
    by_product: bool

    @property
    def _groups(self) -> tuple[list[int], list[int], list[int]]:
        """The operand's axes that make the batch, the rows and the columns."""
        batch, rows = [axis for axis, _ in self.lookup.batch], [axis for axis, _ in self.lookup.indexed]
        return batch, rows, [axis for axis in range(len(self.lookup.shape)) if axis not in (*batch, *rows)]

    @property
    def _spread_groups(self) -> tuple[list[int], list[int], list[int]]:
        """Likewise for `Lookup.spread`."""
        (batch, rows, columns), count = self._groups, len(self.lookup.positions)
        batch_axes = [axis for _, axis in self.lookup.batch]
        others = [axis for axis in range(count) if axis not in batch_axes]
        return batch_axes + [count + a for a in batch], others + [count + a for a in rows], [count + a for a in columns]

    @property
    def _part(self) -> list[int]:
        """The shape of the operand's part that the windows can reach."""
        return [self.lookup.window[i] if i in self._groups[2] else size for i, size in enumerate(self.lookup.shape)]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of batches, positions, rows and columns."""
        batches, rows, columns = (math.prod(self._part[axis] for axis in group) for group in self._groups)
        return batches, math.prod(self.lookup.spread[axis] for axis in self._spread_groups[1]), rows, columns

    def rows(self, operand: Array) -> Array:
        return grouped(lax.slice(operand, [0] * operand.ndim, self._part), self._groups)

    def with_rows(self, operand: Array, rows: Array) -> Array:
        part = _ungrouped(rows, self._groups, self._part)
        return part if part.shape == operand.shape else lax.dynamic_update_slice(operand, part, [0] * part.ndim)

    def from_windows(self, windows: Array) -> Array:
        return grouped(windows.transpose(self.lookup.order).reshape(self.lookup.spread), self._spread_groups)

    def to_windows(self, found: Array, shape: tuple[int, ...]) -> Array:
        spread, order = _ungrouped(found, self._spread_groups, self.lookup.spread), self.lookup.order
        return spread.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def mask(self, indices: Array, clamps: bool) -> Array:
        """Return [batch, position, row]. A gather clamps its windows; a scatter drops those that stick out."""
        lookup, count = self.lookup, len(self.lookup.positions)
        if indices.ndim > count:
            indices = jnp.moveaxis(indices, lookup.index_axis, -1)
        indices = indices.reshape(*lookup.positions, -1)
        shape = [1 if axis in self._spread_groups[2] else size for axis, size in enumerate(lookup.spread)]
        row, is_inside = jnp.zeros(shape, np.int32), jnp.ones(shape, bool)
        for axis, component in lookup.indexed:
            starts = lax.broadcast_in_dim(indices[..., component], shape, range(count))
            start = jnp.clip(starts, 0, min(lookup.shape[axis] - lookup.window[axis], jnp.iinfo(starts.dtype).max))
            row = (
                row * lookup.shape[axis] + start.astype(np.int32) + lax.broadcasted_iota(np.int32, shape, count + axis)
            )
            is_inside &= start == starts
        row = grouped(row if clamps else jnp.where(is_inside, row, -1), self._spread_groups)
        return row == lax.broadcasted_iota(np.int32, self.sizes[:3], 2)

    def sums(self, mask: Array, values: Array) -> Array:
        """Return [batch, i, column]: the sum of `values[batch, j, column]` over the `j` with `mask[batch, i, j]`."""
        if not self.by_product:
            chosen = jnp.where(mask[..., None], values[:, None], jnp.zeros((), values.dtype))
            return chosen.any(2) if values.dtype == bool else chosen.sum(2, dtype=values.dtype)
        # 0 times infinity is NaN, so such values are counted apart. A NaN counts as both infinities.
        wide = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        parts = jnp.where(abs(wide) < jnp.inf, wide, 0), ~(wide < jnp.inf), ~(wide > -jnp.inf)
        total, above, below = (
            jnp.matmul(mask.astype(wide.dtype), part.astype(wide.dtype), precision="highest") for part in parts
        )
        return (jnp.where(above > 0, jnp.inf, total) + jnp.where(below > 0, -jnp.inf, 0)).astype(values.dtype)


def grouped(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """Merge each group of axes into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _ungrouped(x: Array, groups: tuple[list[int], ...], shape: Any) -> Array:
    order = [axis for group in groups for axis in group]
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def check_mask_size(size: int) -> None:
    if size > MAX_MASK:
        raise Unfit(f"a mask of {size:,} elements, over the limit of {MAX_MASK:,}: export a smaller batch")


def _table(op: ir.Op, by_product: bool) -> _Table | None:
    table = _Table(Lookup.of(op), by_product)
    if by_product and not (ir.is_float(op.results[0]) and table.sizes[3] > 1):
        return None
    check_mask_size(math.prod(table.sizes[: 3 if by_product else 4]))
    return table


def _gather(op: ir.Op, by_product: bool) -> partial[Any] | None:
    table = _table(op, by_product)
    return partial(_gathered, table, tuple(op.result.type.shape)) if table else None


def _gathered(table: _Table, shape: tuple[int, ...], operand: Array, indices: Array) -> Array:
    return table.to_windows(table.sums(table.mask(indices, clamps=True), table.rows(operand)), shape)


def _scatter(op: ir.Op, by_product: bool) -> partial[Any] | None:
    block = ir.body(op)
    overwrites = list(block.operations[0].operands) == [block.arguments[1]] and len(block.operations) == 1
    combiner = next((name for name in _COMBINERS if ir.is_just(op.regions[0], name)), None)
    if len(op.results) > 1 or not (overwrites or combiner):
        return None
    is_sum = overwrites or combiner == "stablehlo.add"
    table = _table(op, by_product) if is_sum or not by_product else None
    return partial(_scattered, table, combiner) if table else None


def _scattered(table: _Table, combiner: str | None, operand: Array, indices: Array, updates: Array) -> Array:
    if not updates.size:
        return operand
    mask, rows, values = (
        table.mask(indices, clamps=False).swapaxes(1, 2),
        table.rows(operand),
        table.from_windows(updates),
    )
    if combiner is None:  # the last write wins, as on a CPU
        positions = lax.broadcasted_iota(np.int32, mask.shape, 2)
        last = jnp.where(mask, positions, -1).max(2, keepdims=True)
        return table.with_rows(operand, jnp.where(last >= 0, table.sums(positions == last, values), rows))
    combine, reduce = _COMBINERS[combiner]
    if combiner == "stablehlo.add":
        return table.with_rows(operand, combine(rows, table.sums(mask, values)))
    neutral = jnp.ones((), rows.dtype) if combiner == "stablehlo.multiply" else rows[:, :, None]
    combined = reduce(jnp.where(mask[..., None], values[:, None], neutral), 2).astype(rows.dtype)
    return table.with_rows(operand, combine(rows, combined))


for _by_product in (True, False):
    rule("gather")(partial(_gather, by_product=_by_product))
    rule("scatter")(partial(_scatter, by_product=_by_product))
