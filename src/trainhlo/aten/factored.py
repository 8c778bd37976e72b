"""Writes the ops that return an LU factorization as a by-product in terms of that factorization.

PyTorch's kernels may factor a contiguous matrix's transpose, and their gradients look at the strides to tell. A graph
has no strides, so the choice is made while tracing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainhlo.aten import torch_private

aten = torch.ops.aten


@functools.cache
def _factors_transpose(op: Any, device: torch.device) -> bool:
    """Ask PyTorch's own kernel what it does with a contiguous matrix, since its versions differ."""
    with torch_private.without_modes():
        a = torch.tensor([[1.0, 0.5], [0.0, 1.0]], dtype=torch.float32, device=device)
        packed = op(a, a)[1] if op is aten._linalg_solve_ex.default else op(a)[-2]
        return bool(packed[1, 0])


def _is_transposed(op: Any, a: Tensor) -> bool:
    return a.is_contiguous() and not a.is_complex() and _factors_transpose(op, a.device)


def _signed_diagonal(op: Any, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return numbers whose product is the determinant, and the factorization."""
    packed, swaps, _ = aten.linalg_lu_factor_ex(a.mT if _is_transposed(op, a) else a)
    diagonal, stays = packed.diagonal(0, -2, -1), swaps == torch.arange(1, a.shape[-1] + 1, device=a.device)
    return torch.where(stays, diagonal, -diagonal), packed, swaps


def _det(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factors = _signed_diagonal(aten._linalg_det.default, a)
    return diagonal.prod(-1), *factors


def _slogdet(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factors = _signed_diagonal(aten._linalg_slogdet.default, a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *factors


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    is_transposed = _is_transposed(aten._linalg_solve_ex.default, a)
    packed, swaps, info = aten.linalg_lu_factor_ex(a.mT if is_transposed else a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = aten.linalg_lu_solve(packed, swaps, b.unsqueeze(-1) if is_vector else b, left=left, adjoint=is_transposed)
    x.masked_fill_(info[..., None, None] != 0, math.nan)  # PyTorch would raise
    return x.squeeze(-1) if is_vector else x, packed, swaps, info


FACTORED: dict[Any, Callable[..., tuple[Tensor, ...]]] = {
    aten._linalg_det.default: _det,
    aten._linalg_slogdet.default: _slogdet,
    aten._linalg_solve_ex.default: _solve,
}
