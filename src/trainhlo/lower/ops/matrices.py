"""Matrix functions as loops of plain ops. JAX's own versions become calls into LAPACK."""

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Ints, Out, aten, cast, expand, keep_max, keep_sum, positions, where, widen
from trainhlo.lower.ops.registry import lowering


def product(a: Array, b: Array) -> Array:
    batch = tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)), lax.Precision.HIGHEST)


def identity(shape: Ints, dtype: np.dtype) -> Array:
    return cast(positions(shape, len(shape) - 2) == positions(shape, len(shape) - 1), dtype)


@lowering(aten.linalg_matrix_exp)
def matrix_exp(out: Out, x: Array) -> Array:
    """Exponentiate by scaling and squaring. Taylor's series is accurate once the norm is at most one."""
    x, rows, columns = widen(x), x.ndim - 2, x.ndim - 1
    norm = keep_max(keep_sum(lax.abs(x), (rows,)), (columns,))
    halvings = where(lax.is_finite(norm) & (norm > 1), lax.ceil(lax.log(norm) / np.log(2).item()), 0)
    x = x / lax.pow(cast(2, x.dtype), halvings)
    result = unit = identity(x.shape, x.dtype)
    for order in range(18 if x.dtype.itemsize == 8 else 10, 0, -1):
        result = unit + product(x, result) / order
    most = cast(lax.reduce_max(halvings, tuple(range(x.ndim))), np.int32)
    return lax.fori_loop(np.int32(0), most, lambda i, y: where(i < halvings, product(y, y), y), result)


@lowering(aten.linalg_solve_triangular)
def solve_triangular(out: Out, a: Array, b: Array, upper: bool, left: bool, unitriangular: bool) -> Array:
    a, b = (expand(widen(x), (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    if not left:
        return solve_triangular(out, a.mT, b.mT, not upper, True, unitriangular).mT
    size, rows = a.shape[-1], a.ndim - 2
    row = positions((size, 1), 0)

    def eliminate(step: Array, x: Array) -> Array:
        i = size - 1 - step if upper else step
        column = lax.dynamic_slice_in_dim(a, i, 1, rows + 1)
        solved = lax.dynamic_slice_in_dim(x, i, 1, rows)
        solved = solved if unitriangular else solved / lax.dynamic_slice_in_dim(column, i, 1, rows)
        return where(row == i, solved, where(row < i if upper else row > i, x - column * solved, x))

    return lax.fori_loop(np.int32(0), np.int32(size), eliminate, b) if b.size else b


@lowering(aten.triangular_solve)
def triangular_solve(out: Out, b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> tuple[Array, Array]:
    solution = solve_triangular(out[0], a.mT if transpose else a, b, upper != transpose, True, unit)
    return solution, expand(a, out[1].shape)
