"""What is set differently in PyTorch, the optimizers and the user's modules while a step is traced."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from trainhlo.aten import torch_private
from trainhlo.capture.guards import clock
from trainhlo.capture.trace import scalars
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.eager.heap_walk import Reach


def prepare(optimizer: Optimizer) -> None:
    """Chooses the plain, per-tensor form. All forms do the same arithmetic. `Reach.put_back` undoes it."""
    branches_on_step = isinstance(optimizer, (torch.optim.RAdam, torch.optim.ASGD))
    for group in optimizer.param_groups:
        for option, value in (("foreach", False), ("fused", False), ("capturable", branches_on_step)):
            if option in group:
                group[option] = value


def start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Without dampening, SGD's special first step equals an ordinary one from zero, which spares the program a flag."""
    if type(optimizer) is not torch.optim.SGD:
        return
    for group in optimizer.param_groups:
        if type(group["dampening"]) in (int, float) and group["dampening"] == 0 and group["momentum"] != 0:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


@contextlib.contextmanager
def _defined(namespace: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    saved = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in values:
            namespace.pop(name, None)
        namespace.update(saved)


def without_torch_compile() -> contextlib.AbstractContextManager[Any]:
    """A compiled model runs as written, so that its ops are seen. Nothing is compiled unless Dynamo is imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Turns off the back ends that make one opaque op of an RNN or of attention."""
    with contextlib.ExitStack() as stack:
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(torch_private.enable_backend, backend, backend.enabled)
            torch_private.enable_backend(backend, False)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextlib.contextmanager
def tracing(tracer: Tracer, reach: Reach, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    lasting = {id(found.value) for found in reach.found}
    stand_ins = [(math, name, function) for name, function in scalars.MATH.items()] + clock.stand_ins(tracer)
    by_original = {id(getattr(module, name)): function for module, name, function in stand_ins}
    advances = "the step advances an iterator, which the program would not do"
    guarded_next = clock.guard(tracer, next, advances, lambda source, *_: id(source) in lasting)
    builtins = scalars.BUILTINS | {"next": guarded_next}
    methods = (each for optimizer in optimizers for cls in type(optimizer).__mro__ for each in vars(cls).values())
    homes = (inspect.unwrap(method).__globals__ for method in methods if inspect.isfunction(method))
    namespaces = reach.namespaces | {id(home): home for home in homes}

    with contextlib.ExitStack() as stack:
        for namespace in namespaces.values():
            imported = {name: by_original[id(value)] for name, value in namespace.items() if id(value) in by_original}
            unshadowed = {name: function for name, function in builtins.items() if name not in namespace}
            stack.enter_context(_defined(namespace, imported | unshadowed))
        # BatchNorm with momentum=None calls float() on its counter.
        stack.enter_context(_defined(vars(torch.nn.modules.batchnorm), {"float": lambda count: count.item() * 1.0}))
        for holder, name, value in stand_ins + torch_private.tracing_overrides():
            stack.enter_context(mock.patch.object(holder, name, value))
        stack.enter_context(plain_kernels())
        stack.enter_context(without_torch_compile())
        if hasattr(torch.jit, "optimized_execution"):  # TorchScript rewrites a module after its first call
            stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*constructed with capturable=True")
        stack.callback(torch.clear_autocast_cache)
        yield
