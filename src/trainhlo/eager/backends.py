"""Makes PyTorch run the same ordinary ops when a step is traced and when its reference is recorded."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainhlo.aten import torch_private


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Turn off the back ends that make one opaque op of an RNN or of attention."""
    with contextlib.ExitStack() as stack:
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(torch_private.enable_backend, backend, backend.enabled)
            torch_private.enable_backend(backend, False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
