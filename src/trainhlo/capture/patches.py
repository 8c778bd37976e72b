"""Changes PyTorch and the optimizers for as long as a step is traced."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from trainhlo.aten import per_thread, torch_private
from trainhlo.capture import eager_paths
from trainhlo.objects.backends import plain_kernels
from trainhlo.objects.walk import Walk


def prepare(optimizer: Optimizer) -> None:
    """Switch an optimizer to its per-tensor form, which does the same arithmetic. The snapshot undoes this."""
    torch_private.unscale_outside(optimizer)
    branches_on_step = isinstance(optimizer, (torch.optim.RAdam, torch.optim.ASGD))
    for group in optimizer.param_groups:
        for option, value in (("foreach", False), ("fused", False), ("capturable", branches_on_step)):
            if option in group:
                group[option] = value


def is_stock(optimizer: Optimizer) -> bool:
    return vars(torch.optim).get(type(optimizer).__name__) is type(optimizer)


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Give SGD zero momentum buffers. Without dampening, its first step then needs no `stepped` flag."""
    if type(optimizer) is not torch.optim.SGD:
        return
    for group in optimizer.param_groups:
        if type(group["dampening"]) in (int, float) and group["dampening"] == 0 and group["momentum"] != 0:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


@contextlib.contextmanager
def applied(walk: Walk) -> Iterator[None]:
    """Wrap one traced call. `walk` has the step's objects."""
    with contextlib.ExitStack() as stack:
        updates = [
            (*home, functools.partial(_as_if_compiled, getattr(*home))) for home in torch_private.branching_updates()
        ]
        stack.enter_context(per_thread.replaced(updates + eager_paths.REPLACEMENTS))
        # The function mode sees to attention, except inside TorchScript.
        scripts = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
        stack.enter_context(plain_kernels(of_attention=any(isinstance(place.value, scripts) for place in walk.objects)))
        stack.enter_context(torch_private.without_torch_compile())
        if hasattr(torch.jit, "optimized_execution"):  # TorchScript rewrites a module after its first call
            stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*constructed with capturable=True")
        warnings.filterwarnings("ignore", ".*`lr_scheduler.step")  # on a path that skips the optimizer's first step
        stack.callback(torch.clear_autocast_cache)
        yield


def _as_if_compiled(update: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an optimizer's capturable form without its check that the parameters and step counts are on a GPU."""
    with per_thread.replaced([(torch.compiler, "is_compiling", lambda: True)]):
        return update(*args, **kwargs)
