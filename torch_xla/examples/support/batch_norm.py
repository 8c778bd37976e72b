"""BatchNorm in plain ops, for the two routes whose own BatchNorm keeps other statistics than PyTorch's.

torch_xla updates `running_var` with the biased variance, and torchax updates nothing. Training never reads the
running statistics, so the loss shows neither fault.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    axes, per_channel = [0, *range(2, x.dim())], (1, -1, *[1] * (x.dim() - 2))
    if training or running_mean is None or running_var is None:
        mean = x.mean(axes)
        centred = x - mean.reshape(per_channel)
        variance = (centred * centred).mean(axes)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            running_mean.copy_((1 - momentum) * running_mean + momentum * mean.detach())
            running_var.copy_((1 - momentum) * running_var + momentum * count / (count - 1) * variance.detach())
    else:
        centred, variance = x - running_mean.reshape(per_channel), running_var
    scale = torch.rsqrt(variance + eps)
    y = centred * (scale if weight is None else scale * weight).reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


class PlainBatchNorm(TorchFunctionMode):
    """Inside `with PlainBatchNorm():`, every BatchNorm layer uses the function above. The model is not changed."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))
