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


def _grouped_product(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    groups = () if a.ndim != b.ndim else (len(a if offs is None else offs),)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


def _lstm_cell(gates: Tensor, hidden_gates: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape), gates.new_empty(gates.shape)


def _gru_cell(gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, width = grad.shape
    gates = [grad.new_empty(batch, 3 * width) for _ in range(2)]
    return *gates, grad.new_empty(batch, width), *(grad.new_empty(3 * width) if has_bias else None for _ in gates)


def _with_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# What these ops return, in place of a fake kernel that is missing, reads the data or refuses float32.
# On a GPU, ctc_loss asks these whether to use the vendor's kernel. torch 2.9 has only the first.
_CTC_CHOICES = [getattr(aten, name) for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss") if hasattr(aten, name)]

FAKE_KERNELS: dict[Any, Callable[..., Any]] = {
    **{op: lambda *_: False for packet in _CTC_CHOICES for op in (packet.default, packet.Tensor)},
    aten._ctc_loss.Tensor: _ctc_results,
    aten._ctc_loss_backward.default: _like_input,
    aten._ctc_loss_backward.Tensor: _like_input,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _with_mask,
    aten._grouped_mm.default: _grouped_product,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._weight_norm_interface_backward.default: lambda grad, v, g, *_: (torch.empty_like(v), torch.empty_like(g)),
    aten.fake_quantize_per_channel_affine_cachemask.default: _with_mask,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _with_mask,
    aten.fractional_max_pool3d_backward.default: _like_input,
    aten.histc.default: lambda x, bins=100, *_: x.new_empty(bins),
    aten.multi_margin_loss_backward.default: _like_input,
    aten.multilabel_margin_loss_backward.default: _like_input,
}


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """PyTorch raises on a negative variance. A program cannot, and gives NaN."""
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
    """Given lists of lengths, PyTorch writes them straight into a tensor's memory."""
    frames, labels = (torch.as_tensor(each).to(log_probs.device) for each in (input_lengths, target_lengths))
    return torch.ctc_loss(log_probs, targets, frames, labels, *args, **kwargs)


def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """The gradient of a tensor `value` goes through `unique` in PyTorch, and through a mask here."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return torch.index_fill(input, dim, index, value)
    marks = torch.zeros_like(input).index_fill(dim, index, 1)  # NaN if an index is out of range
    return torch.where(marks == 1, value.to(input.dtype), input + marks)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own form would give a row of zeros for a class that is out of range."""
    if num_classes < 1 or input.dtype != torch.int64:
        return F.one_hot(input, num_classes)
    classes, column = torch.arange(num_classes, device=input.device), input.unsqueeze(-1)
    return (column == classes).long().masked_fill((column < 0) | (column >= num_classes), torch.iinfo(torch.int64).min)


# Functions that read the data where they need not, and forms of them that do not. Called above autograd.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.one_hot: _one_hot,
    torch.ctc_loss: _ctc_loss,
    torch.index_fill: _index_fill,
    Tensor.index_fill: _index_fill,
}
