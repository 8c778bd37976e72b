"""Changes PyTorch, the optimizers and the user's modules for as long as a step is traced."""

from __future__ import annotations

import builtins as python
import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.per_thread import Replacement
from trainhlo.capture import eager_paths, stand_ins
from trainhlo.objects.backends import plain_kernels
from trainhlo.objects.snapshot import keep_names
from trainhlo.objects.walk import HeapWalk


def prepare(optimizer: Optimizer) -> None:
    """Switch an optimizer to its per-tensor form, which does the same arithmetic. The snapshot undoes this."""
    torch_private.unscale_outside(optimizer)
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
    heap: HeapWalk, optimizers: Iterable[Optimizer], guarded: list[Replacement], builtins: dict[str, Any]
) -> Iterator[None]:
    """Apply all patches for one traced call, on this thread alone. `guarded` and `builtins` have the guards' own.

    A replacement also goes into the globals of the user's modules and of the optimizers' modules, where
    `from math import sqrt` has copied the original and where built-ins can be shadowed.
    """
    replacements = [(math, name, function) for name, function in stand_ins.MATH.items()] + guarded
    by_original = {id(getattr(module, name)): function for module, name, function in replacements}
    methods = (each for optimizer in optimizers for cls in type(optimizer).__mro__ for each in vars(cls).values())
    homes = (inspect.unwrap(method).__globals__ for method in methods if inspect.isfunction(method))
    namespaces = heap.links.namespaces | {id(home): home for home in homes}

    with contextlib.ExitStack() as stack:

        def define(namespace: dict[str, Any], values: dict[str, Any]) -> None:
            stack.callback(keep_names(namespace, values))
            for name, value in values.items():
                original = namespace.get(name) or getattr(python, name)
                namespace[name] = value if isinstance(value, type) else per_thread.only_here(value, original)

        for namespace in namespaces.values():
            imported = {
                name: by_original[id(each)] for name, each in list(namespace.items()) if id(each) in by_original
            }
            define(namespace, imported | {name: each for name, each in builtins.items() if name not in namespace})
        for namespace, name in torch_private.branching_updates():
            define(namespace, {name: functools.partial(_as_if_compiled, namespace[name])})
        stack.enter_context(per_thread.replaced(replacements + eager_paths.REPLACEMENTS))
        # The function mode sees to attention, except inside TorchScript.
        scripts = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
        stack.enter_context(plain_kernels(of_attention=any(isinstance(each.value, scripts) for each in heap.found)))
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
