"""Makes PyTorch run the same ordinary ops when a step is traced and when its reference is recorded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainhlo.aten import per_thread, torch_private
from trainhlo.objects.calls import profile_function
from trainhlo.objects.place import Via
from trainhlo.objects.walk import Walk


@contextlib.contextmanager
def _flag(backend: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(backend, name)
    torch_private.set_flag(backend, name, value)
    try:
        yield
    finally:
        torch_private.set_flag(backend, name, before)


@contextlib.contextmanager
def plain_kernels(of_attention: bool = True) -> Iterator[None]:
    """Turn off the back ends that make one opaque op of an RNN or of attention."""
    math_only = sdpa_kernel(SDPBackend.MATH) if of_attention else contextlib.nullcontext()
    with _flag(torch.backends.mkldnn, "enabled", False), _flag(torch.backends.cudnn, "enabled", False), math_only:
        yield


@contextlib.contextmanager
def exact_cudnn() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to TF32, which it does by default. The program does not."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        # The older switch cannot be read once the newer ones disagree with it, so it is moved where it can be.
        with contextlib.suppress(RuntimeError):
            if cudnn.allow_tf32:
                stack.enter_context(_flag(cudnn, "allow_tf32", False))
        for kind in (cudnn.conv, cudnn.rnn):
            if kind.fp32_precision == "tf32":
                stack.enter_context(_flag(kind, "fp32_precision", "ieee"))
        yield


def compiled_cond(walk: Walk) -> contextlib.AbstractContextManager[None]:
    """Let `torch.cond` compile its sides. Otherwise it drops gradients."""
    original = torch.cond

    def cond(*args: Any, **kwargs: Any) -> Any:
        # The compiler would take a profile function for part of the step.
        with profile_function(None), torch_private.without_modes(), torch.compiler.set_stance("default"):
            return original(*args, **kwargs)

    return replaced_everywhere([(torch, "cond", cond)], walk)


@contextlib.contextmanager
def replaced_everywhere(replacements: list[per_thread.Replacement], walk: Walk) -> Iterator[None]:
    """Apply replacements on this thread, also to the copies that `from torch import cond` has made in a walk."""
    by_original = {id(getattr(holder, name)): function for holder, name, function in replacements}
    with contextlib.ExitStack() as stack:
        for place in walk.places.values():
            is_copy = id(place.value) in by_original and place.via in (Via.GLOBAL, Via.CELL)
            if is_copy and place.read(place.holder) is place.value:
                stack.callback(place.assign, place.value)
                place.assign(per_thread.only_here(by_original[id(place.value)], place.value))
        stack.enter_context(per_thread.replaced(replacements))
        yield
