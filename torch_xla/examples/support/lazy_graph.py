"""Copies a trainer to the XLA device so that each of its tensors becomes an argument of the traced graph."""

import copy
import itertools
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch_xla.examples.trainer import Trainer, stateful


def to_device(tensor: Tensor) -> Tensor:
    """Move a tensor. A scalar travels with an axis, or torch_xla would make it a constant or share its buffer."""
    if tensor.dim():
        return tensor.detach().to(torch_xla.device())
    return tensor.detach()[None].to(torch_xla.device())[0].clone()


def copy_to_device(trainer: Trainer) -> Trainer:
    """Copy a trainer, with its parameters, buffers, optimizer slots and learning rates on the XLA device."""
    modules = nn.ModuleList(each for each in stateful(trainer).values() if isinstance(each, nn.Module))
    slots = (slot for slots in trainer.optimizer.state.values() for slot in slots.values() if torch.is_tensor(slot))
    moved: dict[int, Any] = {id(tensor): to_device(tensor) for tensor in itertools.chain(modules.buffers(), slots)}
    moved |= {id(p): nn.Parameter(to_device(p), p.requires_grad) for p in modules.parameters()}
    lazy = copy.deepcopy(trainer, memo=moved)
    for group in lazy.optimizer.param_groups:
        # SGD reads a tensor rate back to the host, unless it requires a gradient.
        group["lr"] = to_device(torch.tensor(float(group["lr"]))).requires_grad_()
        # Adam reads its step count back unless it is capturable, and the kernels for lists of tensors read the rate.
        settings = {"capturable": True, "foreach": False, "fused": False}
        group.update({name: value for name, value in settings.items() if name in group})
    return lazy
