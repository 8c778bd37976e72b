"""Linear maps along one axis in which each result reads a few inputs: resizing and adaptive averaging."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, cast, expand, where
from trainhlo.lower.ops.lookup import take


@dataclass(frozen=True)
class Taps:
    """A sparse matrix: `result[rows[i]] += weights[i] * x[columns[i]]`."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    shape: tuple[int, int]

    @staticmethod
    def of(columns: np.ndarray, weights: np.ndarray, size: int) -> "Taps":
        """Build the matrix from one row of columns and weights for each result."""
        rows, columns, weights = np.broadcast_arrays(np.arange(len(columns))[:, None], columns, weights)
        used = weights != 0
        return Taps(rows[used], columns[used].astype(np.int64), weights[used], (len(rows), size))

    def transposed(self) -> "Taps":
        return Taps(self.columns, self.rows, self.weights, self.shape[::-1])

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each result's columns and weights, filled up with weight zero."""
        order = np.argsort(self.rows, kind="stable")
        rows = self.rows[order]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = (self.shape[0], slots.max(initial=0) + 1)
        columns, weights = np.zeros(shape, np.int64), np.zeros(shape)
        columns[rows, slots], weights[rows, slots] = self.columns[order], self.weights[order]
        return columns, weights


def read_windows(x: Array, columns: np.ndarray, axis: int) -> Array:
    """Do what `take` does, but without a gather where the windows tile the axis or repeat each element."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeats = columns.size // size
    if not np.array_equal(columns.ravel(), np.arange(size).repeat(repeats)):
        return take(x, columns, axis)
    repeated = expand(x.reshape(*before, size, 1, *after), (*before, size, repeats, *after))
    return repeated.reshape(*before, *columns.shape, *after)


def resample(x: Array, maps: Sequence[Taps]) -> Array:
    """Apply one map to each of the trailing axes."""
    for axis, taps in enumerate(maps, x.ndim - len(maps)):
        columns, weights = taps.table()
        terms = read_windows(x, columns, axis)
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        if not weights.all():
            terms = where(weights != 0, terms, 0)  # or an infinity would turn a filler into NaN
        if np.ptp(weights):
            terms = terms * cast(weights, x.dtype)
        x = lax.squeeze(terms, (axis + 1,)) if columns.shape[1] == 1 else lax.reduce_sum(terms, (axis + 1,))
        if not np.ptp(weights) and weights.flat[0] != 1:
            x = x * float(weights.flat[0])
    return x
