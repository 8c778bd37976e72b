"""Inspects the user's real tensors: which memory one shows, and whether a step may use it."""

from typing import Any

import torch


def identity(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for tensors that show the same memory in the same way, as `p` and `p.data` do."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def addresses(tensor: torch.Tensor) -> range:
    """Return the range of addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def unusable(tensor: torch.Tensor) -> tuple[str, str] | None:
    """Return why a step cannot use a tensor and what to do instead, or None if it can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "a lazy module that has no weights yet", "Call the model once before the export."
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "a sparse, nested or quantized tensor", "Use a dense tensor."
    if tensor.device.type in ("meta", "xla", "lazy"):
        return f"a tensor on the {tensor.device.type} device", "Keep the model and the batch on the CPU or a GPU."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, which runs ops in its own way", "Use plain tensors."
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated tensor", "Call resolve_conj().resolve_neg() on it before the export."
    return None
