"""Makes PyTorch run the same ordinary ops when a step is traced and when its reference is recorded."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainhlo.aten import per_thread, torch_private
from trainhlo.eager.usage import trace_function


@contextlib.contextmanager
def plain_kernels(of_attention: bool = True) -> Iterator[None]:
    """Turn off the back ends that make one opaque op of an RNN or of attention."""
    with contextlib.ExitStack() as stack:
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(torch_private.enable_backend, backend, backend.enabled)
            torch_private.enable_backend(backend, False)
        if of_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextlib.contextmanager
def compiled_cond(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Let `torch.cond` compile its sides, also where the user has imported it. Otherwise it drops gradients."""
    original = torch.cond

    def cond(*args: Any, **kwargs: Any) -> Any:
        # The compiler would take a trace function for part of the step.
        with trace_function(None), torch_private.without_modes(), torch.compiler.set_stance("default"):
            return original(*args, **kwargs)

    with per_thread.replaced([(torch, "cond", cond)]), contextlib.ExitStack() as stack:
        for namespace in namespaces:
            for name in [name for name, value in namespace.items() if value is original]:
                stack.callback(namespace.__setitem__, name, original)
                namespace[name] = per_thread.only_here(cond, original)
        yield
