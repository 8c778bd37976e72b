"""The fake that stands in for each real tensor that a step touches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Origin


@dataclass(eq=False)
class Twin:
    real: torch.Tensor
    fake: torch.Tensor
    storage: Storage
    start: Node  # what it holds when a call begins
    path: str | None  # how the step reaches it, if it was there before the step ran
    rebound_at: Origin | None = None  # where the step assigned to its `.data`


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tensors that show the same memory in the same way, such as `p` and `p.data`."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def overlapping(twins: list[Twin]) -> list[tuple[Twin, Twin]]:
    """Pairs that may show some of the same memory."""
    ordered = sorted((twin for twin in twins if twin.real.data_ptr()), key=lambda twin: twin.real.data_ptr())
    pairs = []
    for index, twin in enumerate(ordered):
        for later in itertools.islice(ordered, index + 1, None):
            if later.real.data_ptr() >= addresses(twin.real).stop:
                break
            if later.real.device == twin.real.device:
                pairs.append((twin, later))
    return pairs


def unusable(tensor: torch.Tensor) -> tuple[str, str] | None:
    """What is wrong with a real tensor, and the way out."""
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
