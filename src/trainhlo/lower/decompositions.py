"""Ops without a lowering, written in terms of other ops. Nearly all of these are PyTorch's own decompositions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _as_strided_scatter(x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> Tensor:
    result = x.clone()
    result.as_strided(size, stride, offset).copy_(source)
    return result


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    grad, direction = grad.to(norms.dtype), v / norms
    grad_g = (grad * direction).sum_to_size(g.shape)
    return g / norms * (grad - direction * grad_g), grad_g


_OWN: dict[Any, Callable[..., Any]] = {
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
}


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    """A function with the op's signature that calls simpler ops. It may return NotImplemented."""
    if "upsample" in op.name():
        return None  # these would guess at just the cases that the lowerings refuse
    return _OWN.get(op) or decomposition_table.get(op)
