"""Changes PyTorch, the optimizers and the user's modules for as long as a step is traced."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from trainhlo.aten import torch_private
from trainhlo.capture.trace import scalars
from trainhlo.eager.backends import plain_kernels
from trainhlo.eager.heap_walk import HeapWalk
from trainhlo.eager.snapshot import keep_names


def prepare(optimizer: Optimizer) -> None:
    """Switch an optimizer to its per-tensor form, which does the same arithmetic. The snapshot undoes this."""
    branches_on_step = isinstance(optimizer, (torch.optim.RAdam, torch.optim.ASGD))
    for group in optimizer.param_groups:
        for option, value in (("foreach", False), ("fused", False), ("capturable", branches_on_step)):
            if option in group:
                group[option] = value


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
def applied(
    heap: HeapWalk, optimizers: Iterable[Optimizer], guarded: list[tuple[Any, str, Any]], guarded_next: Any
) -> Iterator[None]:
    """Apply all patches for one traced call. `guarded` has the guards' own, as (holder, attribute, replacement).

    A replacement also goes into the globals of the user's modules and of the optimizers' modules, where
    `from math import sqrt` has copied the original and where built-ins can be shadowed.
    """
    replacements = [(math, name, function) for name, function in scalars.MATH.items()] + guarded
    by_original = {id(getattr(module, name)): function for module, name, function in replacements}
    builtins = scalars.BUILTINS | {"next": guarded_next}
    methods = (each for optimizer in optimizers for cls in type(optimizer).__mro__ for each in vars(cls).values())
    homes = (inspect.unwrap(method).__globals__ for method in methods if inspect.isfunction(method))
    namespaces = heap.namespaces | {id(home): home for home in homes}

    with contextlib.ExitStack() as stack:

        def define(namespace: dict[str, Any], values: dict[str, Any]) -> None:
            stack.callback(keep_names(namespace, values))
            namespace.update(values)

        for namespace in namespaces.values():
            imported = {name: by_original[id(value)] for name, value in namespace.items() if id(value) in by_original}
            unshadowed = {name: function for name, function in builtins.items() if name not in namespace}
            define(namespace, imported | unshadowed)
        # BatchNorm with momentum=None calls float() on its counter.
        define(vars(torch.nn.modules.batchnorm), {"float": lambda count: count.item() * 1.0})
        for holder, name, value in replacements + torch_private.tracing_overrides():
            stack.enter_context(mock.patch.object(holder, name, value))
        stack.enter_context(plain_kernels())
        stack.enter_context(torch_private.without_torch_compile())
        if hasattr(torch.jit, "optimized_execution"):  # TorchScript rewrites a module after its first call
            stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*constructed with capturable=True")
        stack.callback(torch.clear_autocast_cache)
        yield
