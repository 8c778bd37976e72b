"""Moves an optimizer's update to a runtime, for a framework that calls `optimizer.step()` itself."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from trainhlo.jitting.function import jit


def for_gradients(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `jit`'s options for a program that only clips or applies gradients, and so has no layer to keep whole."""
    return {name: value for name, value in options.items() if name not in ("composites", "kernels", "lowerings")}


def jitted_update(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, options: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """Make `optimizer.step` run on the runtime inside the block. A closure that it is given runs first, as it is."""
    usual_step = optimizer.step

    @jit(state={"model": dict(model.named_parameters()), "optimizer": optimizer}, **for_gradients(options))
    def update() -> None:
        usual_step()

    @functools.wraps(usual_step)  # a scheduler looks for the mark that it has left there
    def step(closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        update()
        return loss

    return mock.patch.object(optimizer, "step", step)
