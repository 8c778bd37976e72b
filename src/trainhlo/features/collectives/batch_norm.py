"""Stands in for `SyncBatchNorm`, whose kernels PyTorch has only for GPUs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainhlo.aten import per_thread
from trainhlo.features.collectives.groups import check_group, is_initialized

_STOCK_FORWARD = nn.SyncBatchNorm.forward
_plain: Callable[[Any, Tensor], Tensor] = nn.BatchNorm1d.forward  # the layer itself says how many axes it takes


class _Stacked(torch.autograd.Function):
    """Every process's tensor, along a new first axis. Each gets the gradient of all their losses."""

    @staticmethod
    def forward(_: Any, own: Tensor) -> Tensor:
        dist.all_gather(rows := [own.new_empty(own.shape) for _ in range(dist.get_world_size())], own.contiguous())
        return torch.stack(rows)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return summed_share(gradients[0].unbind())


def summed_share(gradients: Sequence[Tensor]) -> Tensor:
    """Return the gradient of this process's part of an `all_gather`, given those of all parts."""
    own = gradients[0].new_empty(gradients[0].shape)
    dist.reduce_scatter(own, [gradient.contiguous() for gradient in gradients])
    return own


def _forward(synchronized: Callable[[Any, Tensor], Tensor], layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    if not layer.training or dist.get_world_size(layer.process_group) == 1:
        return _plain(layer, x)
    check_group(layer.process_group)
    return synchronized(layer, x)


def _from_statistics(layer: Any, x: Tensor) -> Tensor:
    """Send only each channel's mean and variance, as PyTorch does. All processes have batches of one size."""
    wide, per_channel = x.to(torch.promote_types(x.dtype, torch.float32)), (-1, *[1] * (x.ndim - 2))
    own = torch.stack(torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    variances, means = _Stacked.apply(own).unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    if layer.track_running_stats:
        with torch.no_grad():
            count, batches = len(means) * x.numel() // x.shape[1], layer.num_batches_tracked.add_(1)
            momentum = 1 / batches.to(wide.dtype) if layer.momentum is None else layer.momentum
            for running, new in (layer.running_mean, mean), (layer.running_var, variance * (count / (count - 1))):
                running.copy_((1 - momentum) * running.to(new.dtype) + momentum * new)
    y = (wide - mean.view(per_channel)) * (variance + layer.eps).rsqrt().view(per_channel)
    y = y if layer.weight is None else y * layer.weight.view(per_channel)
    return (y if layer.bias is None else y + layer.bias.view(per_channel)).to(x.dtype)


def _from_whole_batch(layer: Any, x: Tensor) -> Tensor:
    """Compute the same with PyTorch's plain kernel, which can thus judge `_from_statistics`."""
    return _plain(layer, _Stacked.apply(x).flatten(0, 1)).narrow(0, dist.get_rank() * len(x), len(x)).clone()


def traced() -> per_thread.Replacement:
    return nn.SyncBatchNorm, "forward", lambda layer, input: _forward(_from_statistics, layer, input)


def also_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Let the eager calls of an export run the layer on a CPU. Once there is a process group, PyTorch raises there."""

    def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return (functools.partial(_forward, _from_whole_batch) if input.is_cpu else _STOCK_FORWARD)(layer, input)

    return per_thread.replaced([(nn.SyncBatchNorm, "forward", forward)] if is_initialized() else [])
