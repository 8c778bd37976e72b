"""Holds the gather and the scatter that all indexing goes through, and decides what a bad index does.

A compiled program cannot raise, and StableHLO would quietly clamp or drop an index that is out of range. Here it gives
`poison` instead: in the elements that were read, or in the whole of the tensor that was written.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    cast,
    compute_dtype,
    expand,
    highest,
    index_dtype,
    is_complex,
    is_float,
    lowest,
    where,
)

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_SCATTERS = {
    "set": lax.scatter,
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "amax": lax.scatter_max,
    "amin": lax.scatter_min,
}


def poison(dtype: Any) -> Array:
    """Return the value that marks a bad index: NaN, or else the dtype's least plausible value."""
    if is_float(dtype) or is_complex(dtype):
        return cast(math.nan, dtype)
    return lowest(dtype) if np.dtype(dtype).kind == "i" else highest(dtype)


def poison_unless(valid: Array, x: Array) -> Array:
    """Return `x` if all of `valid` holds, and otherwise poison in its shape."""
    return where(lax.reduce_and(valid, tuple(range(valid.ndim))), x, poison(x.dtype))


def checked(index: Array, size: int, *, wrap: bool = False) -> tuple[Array, Array]:
    """Return an index that is safe to use, and where the given one was in range. With `wrap`, -1 is the last."""
    if index.dtype.itemsize < 4 or size >= 2**31:
        index = cast(index, np.int64)
    if wrap:
        index = where(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    return where(valid, cast(index, index_dtype(size)), 0), valid


def flat_index(indices: Sequence[Array], sizes: Ints) -> Array:
    """Return the row-major position of in-range coordinates, which broadcast against each other."""
    dtype = index_dtype(math.prod(sizes))
    flat = cast(indices[0], dtype)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + cast(index, dtype)
    return flat


def take(x: Array, index: Array, axis: int = 0) -> Array:
    """Look up an in-range `index` along one axis of `x`. The axes of `index` replace that axis."""
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if not x.size or not index.size:
        return lax.full(shape, 0, x.dtype)
    numbers = lax.GatherDimensionNumbers(tuple(i for i in range(x.ndim) if i != axis), (axis,), (axis,))
    column = cast(index, index_dtype(x.shape[axis])).reshape(-1, 1)
    return lax.gather(x, column, numbers, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), mode=_IN_BOUNDS).reshape(shape)


def take_checked(x: Array, index: Array, axis: int = 0, *, wrap: bool = False) -> Array:
    index, valid = checked(index, x.shape[axis], wrap=wrap)
    return where(
        lax.expand_dims(valid, range(index.ndim, index.ndim + x.ndim - axis - 1)), take(x, index, axis), poison(x.dtype)
    )


def put(x: Array, index: Array, rows: Array, how: str = "set") -> Array:
    """Return `x` with `rows` combined into its rows at an in-range `index`. `how` is a key of `_SCATTERS`."""
    if not x.size or not index.size:
        return x
    dtype = x.dtype if how == "set" else compute_dtype(x.dtype)
    if x.dtype == bool:
        dtype, how = np.dtype(np.int8), {"sum": "amax", "prod": "amin"}.get(how, how)
    rows = expand(cast(cast(rows, x.dtype), dtype), (*index.shape, *x.shape[1:])).reshape(index.size, *x.shape[1:])
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    column = cast(index, index_dtype(x.shape[0])).reshape(-1, 1)
    return cast(_SCATTERS[how](cast(x, dtype), column, rows, numbers, mode=_IN_BOUNDS), x.dtype)


def flat_along(shape: Ints, index: Array, axis: int) -> Array:
    """Return the positions that `torch.gather` reads in a flattened tensor of this shape."""
    coordinates = [lax.broadcasted_iota(index.dtype, index.shape, i) for i in range(len(shape))]
    coordinates[axis] = index
    return flat_index(coordinates, shape)


def take_along(x: Array, index: Array, axis: int) -> Array:
    return take(x.reshape(x.size), flat_along(x.shape, index, axis))


def put_along(x: Array, index: Array, values: Array, axis: int, how: str) -> Array:
    return put(x.reshape(x.size), flat_along(x.shape, index, axis), values, how).reshape(x.shape)
