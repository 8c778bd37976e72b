"""Cholesky and LU factorizations, and the solves that use them, as loops of plain ops over the columns."""

import math

import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, cast, expand, keep_sum, positions, where, widen
from trainhlo.lower.ops.matrices import identity, product, solve_triangular
from trainhlo.lower.ops.registry import Unsupported, lowering


def _row(x: Array, i: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, i, 1, x.ndim - 2)


def _column(x: Array, i: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, i, 1, x.ndim - 1)


def _grid(x: Array) -> tuple[Array, Array]:
    """Return the numbers of a matrix's rows and of its columns, ready to broadcast."""
    return positions((x.shape[-2], 1), 0), positions((1, x.shape[-1]), 1)


def _first_failure(x: Array, fails: Array) -> Array:
    """Return LAPACK's `info`: the first place on the diagonal, counted from 1, at which `fails` holds, or else 0."""
    row, column = _grid(x)
    never = x.shape[-1] + 1
    first = lax.reduce_min(where(fails & (row == column), row + 1, never), (x.ndim - 2, x.ndim - 1))
    return where(first == never, 0, first)


@lowering(aten.linalg_cholesky_ex)
def cholesky_ex(out: Out, a: Array, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    """Factor each matrix from one of its triangles. One that is not positive definite gives NaN throughout."""
    a = widen(a.mT if upper else a)
    if not a.size:
        return a, lax.full(out[1].shape, 0, np.int32)
    row, column = _grid(a)

    def eliminate(i: Array, x: Array) -> Array:
        entries = _column(x, i)
        root = lax.sqrt(_row(entries, i))
        entries = where(row == i, root, entries / root)
        return where(column == i, entries, where(column > i, x - entries * entries.mT, x))

    factor = where(row >= column, lax.fori_loop(np.int32(0), np.int32(a.shape[-1]), eliminate, a), 0)
    info = _first_failure(factor, ~(factor > 0))
    factor = where(info[..., None, None] == 0, factor, math.nan)
    return factor.mT if upper else factor, info


if hasattr(aten, "cholesky"):  # later versions of PyTorch have only the one above
    lowering(aten.cholesky)(lambda out, a, upper: cholesky_ex((out, out), a, upper, True)[0])


@lowering(aten.cholesky_solve)
def cholesky_solve(out: Out, b: Array, factor: Array, upper: bool) -> Array:
    lower = factor.mT if upper else factor
    return solve_triangular(out, lower.mT, solve_triangular(out, lower, b, False, True, False), True, True, False)


@lowering(aten.cholesky_inverse)
def cholesky_inverse(out: Out, factor: Array, upper: bool) -> Array:
    return cholesky_solve(out, identity(factor.shape, factor.dtype), factor, upper)


def _swap_rows(x: Array, i: Array, other: Array) -> Array:
    """Exchange row `i` with row `other`, which differs from matrix to matrix and has the shape (..., 1, 1)."""
    row, _ = _grid(x)
    chosen = keep_sum(where(row == other, x, 0), (x.ndim - 2,))
    return where(row == i, chosen, where(row == other, _row(x, i), x))


@lowering(aten.linalg_lu_factor_ex)
def lu_factor(out: Out, a: Array, pivot: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    """Eliminate with the largest entry of each column as its pivot. The results are packed as LAPACK packs them."""
    if not pivot:
        raise Unsupported("pivot=False")
    a, steps = widen(a), min(a.shape[-2:])
    swaps = lax.full((*a.shape[:-2], 1, steps), 0, np.int32)
    if not a.size:
        return a, swaps.reshape(out[1].shape), lax.full(out[2].shape, 0, np.int32)
    row, column = _grid(a)

    def eliminate(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, swaps = state
        sizes = where(row >= i, lax.abs(_column(x, i)), -1)
        largest = lax.expand_dims(lax.argmax(sizes, x.ndim - 2, np.int32), (-1,))
        x = _swap_rows(x, i, largest)
        top = _row(x, i)
        corner = _column(top, i)
        ratios = _column(x, i) / where(corner == 0, 1, corner)
        x = where((row > i) & (column >= i), where(column == i, ratios, x - ratios * top), x)
        return x, where(_grid(swaps)[1] == i, largest + 1, swaps)

    packed, swaps = lax.fori_loop(np.int32(0), np.int32(steps), eliminate, (a, swaps))
    return packed, swaps.reshape(out[1].shape), _first_failure(packed, packed == 0)


def _permutation(swaps: Array, size: int, dtype: np.dtype) -> Array:
    """Return the matrix that exchanges rows as the factorization did."""
    order = positions((*swaps.shape[:-1], size, 1), swaps.ndim - 1)
    if swaps.size:
        targets = swaps[..., None, :] - 1
        order = lax.fori_loop(
            np.int32(0), np.int32(swaps.shape[-1]), lambda i, x: _swap_rows(x, i, _column(targets, i)), order
        )
    return cast(order == positions((1, size), 1), dtype)


@lowering(aten.linalg_lu_solve)
def lu_solve(out: Out, packed: Array, swaps: Array, b: Array, left: bool, adjoint: bool) -> Array:
    packed, b = widen(packed), expand(widen(b), out.shape)
    b, size = b if left else b.mT, packed.shape[-1]
    permutation = expand(_permutation(swaps, size, packed.dtype), (*b.shape[:-1], size))
    if adjoint == left:
        x = solve_triangular(out, packed.mT, b, False, True, False)
        x = product(permutation.mT, solve_triangular(out, packed.mT, x, True, True, True))
    else:
        x = solve_triangular(out, packed, product(permutation, b), False, True, True)
        x = solve_triangular(out, packed, x, True, True, False)
    return x if left else x.mT


@lowering(aten.lu_unpack)
def lu_unpack(out: Out, packed: Array, swaps: Array, *_: bool) -> tuple[Array, Array, Array]:
    packed, (row, column), steps = widen(packed), _grid(packed), min(packed.shape[-2:])
    lower = where(row > column, packed, identity(packed.shape, packed.dtype))[..., :steps]
    upper = where(row <= column, packed, 0)[..., :steps, :]
    return _permutation(swaps, packed.shape[-2], packed.dtype).mT, lower, upper
