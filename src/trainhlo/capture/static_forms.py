"""Ops whose shapes are static although PyTorch cannot trace them on fake tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _like_input(grad: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def _ctc_results(log_probs: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    # The second result's width depends on the longest target, but the lowering of the backward does not read it.
    steps, batch, _classes = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 1)


# What these ops return, in place of a fake kernel that is missing or that reads the data.
FAKE_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._ctc_loss.Tensor: _ctc_results,
    aten._ctc_loss_backward.default: _like_input,
    aten._ctc_loss_backward.Tensor: _like_input,
    aten.multi_margin_loss_backward.default: _like_input,
    aten.multilabel_margin_loss_backward.default: _like_input,
}


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """PyTorch raises on a negative variance. A program cannot, and gives NaN."""
    if not isinstance(var, Tensor):
        var = torch.ones_like(input) * var
    if var.shape == input.shape[:-1] != input.shape:
        var = var.unsqueeze(-1)
    if var.shape not in (input.shape, (*input.shape[:-1], 1)) and not _broadcasts_on_one_axis(var, input):
        raise ValueError("var is of incorrect size")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not valid")
    floored = var * torch.where(var < 0, math.nan, 1.0).to(var.dtype)
    with torch.no_grad():  # the gradient passes the floor
        floored.clamp_(min=eps)
    losses = 0.5 * (floored.log() + (input - target) ** 2 / floored + full * math.log(2 * math.pi))
    return losses if reduction == "none" else getattr(losses, reduction)()


def _broadcasts_on_one_axis(var: Tensor, x: Tensor) -> bool:
    return var.ndim == x.ndim and sum(a for a, b in zip(var.shape, x.shape, strict=True) if a != b) == 1


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """The gradient of a tensor `value` goes through `unique` in PyTorch, and through a mask here."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return torch.index_fill(input, dim, index, value)
    marks = torch.zeros_like(input).index_fill(dim, index, 1)  # NaN if an index is out of range
    return torch.where(marks == 1, value.to(input.dtype), input + marks)


# Functions that read the data where they need not, and forms of them that do not. Called above autograd.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.gaussian_nll_loss: _gaussian_nll_loss,
    torch.index_fill: _index_fill,
    Tensor.index_fill: _index_fill,
}
