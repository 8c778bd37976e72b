"""Converts NumPy's arrays and dtypes to and from PyTorch's, bfloat16 and float8 included."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a CPU tensor's bytes, uncopied if they are in order. Unlike `numpy()`, this keeps it resizable."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return np.from_dlpack(flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8))


def to_torch(array: Any) -> torch.Tensor:
    """Return a torch tensor as it is, and a copy of anything else that NumPy converts."""
    if isinstance(array, torch.Tensor):
        return array
    array = np.array(array, order="C")
    if array.dtype.kind in "fib" and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)
