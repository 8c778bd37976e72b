"""Makes a region of a function that clips gradients. Its operands are the gradients, and not the weights."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import utils

from trainhlo.aten.per_thread import Replacement

_NAMES = ("clip_grad_norm_", "clip_grad_value_")


def replacements(function: Any, run_region: Callable[..., Any]) -> list[Replacement]:
    """Return what has `run_region(run, args, kwargs)` called for such a function, which no function mode sees."""
    # Importing torch_xla gives one home a function of its own, and the step may hold either.
    homes = (utils, utils.clip_grad)
    names = [name for name in _NAMES if any(getattr(home, name) is function for home in homes)]
    return [(home, name, _as_region(getattr(home, name), run_region)) for home in homes for name in names]


def _as_region(function: Any, run_region: Callable[..., Any]) -> Callable[..., Any]:
    def on_gradients(gradients: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        holders = [
            types.SimpleNamespace(grad=gradient, device=gradient.device, dtype=gradient.dtype) for gradient in gradients
        ]
        return function(holders, *args, **kwargs)

    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        with torch.no_grad():
            return run_region(on_gradients, (gradients, *args), kwargs) if gradients else function([], *args, **kwargs)

    return clip
