"""Finds decompositions, which write an op without a lowering in terms of other ops. Nearly all are PyTorch's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainhlo.aten import torch_private
from trainhlo.lower.ops.resizing import RESIZING_OPS

aten = torch.ops.aten


def _as_strided_scatter(x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> Tensor:
    result = x.clone()
    result.as_strided(size, stride, offset).copy_(source)
    return result


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    grad, direction = grad.to(norms.dtype), v / norms
    grad_g = (grad * direction).sum_to_size(g.shape)
    return g / norms * (grad - direction * grad_g), grad_g


def _inverse(a: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    packed, swaps, info = aten.linalg_lu_factor_ex(a)
    inverse = aten.linalg_lu_solve(packed, swaps, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))
    return inverse.masked_fill(info[..., None, None] != 0, math.nan), info  # PyTorch would raise


_OWN: dict[Any, Callable[..., Any]] = {
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.linalg_inv_ex.default: _inverse,
    aten.linalg_lu.default: lambda a, pivot: aten.lu_unpack(*aten.linalg_lu_factor_ex(a, pivot=pivot)[:2]),
}


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    """Return a function with the op's arguments that calls simpler ops or returns NotImplemented."""
    if op.overloadpacket in RESIZING_OPS:
        return None  # these would guess at just the cases that the lowerings refuse
    return _OWN.get(op) or torch_private.decomposition(op)
