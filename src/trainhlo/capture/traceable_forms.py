"""Replaces the few torch functions that read their data although their results have fixed shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainhlo.aten import torch_private


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Compute the loss without PyTorch's branch on a negative variance, which gives NaN here."""
    if not isinstance(var, Tensor):
        var = torch.ones_like(input) * var
    if input.ndim and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    if var.ndim != input.ndim or [a for a, b in zip(var.shape, input.shape, strict=True) if a != b] not in ([], [1]):
        raise ValueError("var is of incorrect size")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not valid")
    floored = var * torch.where(var < 0, math.nan, 1.0).to(var.dtype)
    with torch.no_grad():  # the gradient passes the floor
        floored.clamp_(min=eps)
    losses = 0.5 * (floored.log() + (input - target) ** 2 / floored + full * math.log(2 * math.pi))
    return losses if reduction == "none" else getattr(losses, reduction)()


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Pass the lengths as tensors. PyTorch would write lists of them straight into a tensor's memory."""
    frames, labels = (torch.as_tensor(lengths).to(log_probs.device) for lengths in (input_lengths, target_lengths))
    return torch.ctc_loss(log_probs, targets, frames, labels, *args, **kwargs)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Fill through a mask. In PyTorch, the gradient of a tensor `value` goes through `unique`."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return torch.index_fill(input, dim, index, value)
    marks = torch.zeros_like(input).index_fill(dim, index, 1)  # NaN if an index is out of range
    return torch.where(marks == 1, value.to(input.dtype), input + marks)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Encode classes so that one out of range is noticed. PyTorch's traceable form would give a row of zeros."""
    if num_classes < 1 or input.dtype != torch.int64:
        return F.one_hot(input, num_classes)
    classes, column = torch.arange(num_classes, device=input.device), input.unsqueeze(-1)
    return (column == classes).long().masked_fill((column < 0) | (column >= num_classes), torch.iinfo(torch.int64).min)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(gradient.isfinite().all().logical_not(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def _move_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, grown = found_inf.reshape(()) != 0, scale * growth
    is_due = streak + 1 == interval
    scale.copy_(torch.where(overflowed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    streak.copy_(torch.where(overflowed | is_due, 0, streak + 1))
    return scale


# Functions that read the data where they need not, and forms of them that do not. Called above autograd.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.one_hot: _one_hot,
    **dict(zip(torch_private.scaler_kernels(), (_unscale, _move_scale), strict=True)),
    torch.ctc_loss: _ctc_loss,
    torch.index_fill: _index_fill,
    Tensor.index_fill: _index_fill,
}
