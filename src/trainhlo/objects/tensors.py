"""Inspects the user's real tensors: which memory one shows, and whether a step may use it."""

import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.disk import mapped
from trainhlo.aten import torch_private
from trainhlo.aten.convert import as_bytes
from trainhlo.aten.views import Geometry
from trainhlo.objects import away


def identity(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for tensors that show the same memory in the same way, as `p` and `p.data` do."""
    away.bring_home(tensor)
    with torch_private.without_function_modes():
        if (
            tensor.layout != torch.strided
            or torch.nn.parameter.is_lazy(tensor)
            or tensor.is_meta
            or not tensor.data_ptr()
        ):
            return id(tensor)
        return tensor.device, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def span(tensor: torch.Tensor) -> int:
    """Return how many elements of its storage lie from a tensor's first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def addresses(tensor: torch.Tensor) -> range:
    """Return the range of addresses from a tensor's first byte to its last."""
    return range(tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.element_size() * (not tensor.is_meta))


def may_repeat(tensor: torch.Tensor) -> bool:
    """Return whether a tensor may show an element twice, as an expanded or unfolded one does."""
    return Geometry.of(tensor).may_repeat()


def checksum(tensor: torch.Tensor) -> int:
    """Return a checksum of all of a tensor's values."""
    return zlib.crc32(as_bytes(plain(tensor).cpu()).data)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as a `torch.Tensor` without a history. A subclass's own methods do not run."""
    away.bring_home(tensor)
    with torch_private.without_function_modes():
        return tensor.detach()


def like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Give plain values the class, the attributes and the `requires_grad` of an argument."""
    with torch_private.without_function_modes():
        has_class = type(original) in (torch.Tensor, type(values))  # a DTensor keeps its class through `plain`
        tensor = values if has_class else torch_private.leaf_of_class(values, type(original))
        vars(tensor).update(vars(original))
        return tensor.requires_grad_(original.requires_grad)


def reached_leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """List the tensors to whose `.grad` a backward pass through this one would add."""
    leaves, seen, pending = [], set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (child for child, _ in node.next_functions)
            leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves


def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors of one shape and dtype have the same values, NaNs included."""
    if has_float8(first):  # PyTorch lacks the kernels for what follows
        return first is second or first.view(torch.uint8).equal(second.view(torch.uint8))
    return (
        first is second
        or first.equal(second)
        or (
            first.is_floating_point()
            and bool(first.sum().isnan())
            and bool(((first == second) | (first.isnan() & second.isnan())).all())
        )
    )


def copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy plain tensors, for reading only. Large ones of the CPU go to a file, and one repeated value stays one."""

    def is_one_value(tensor: torch.Tensor) -> bool:
        return tensor.numel() > 1 and not any(tensor.stride())

    large = {
        i: tensor
        for i, tensor in enumerate(tensors)
        if tensor.is_cpu and tensor.nbytes >= mapped.LARGE and not is_one_value(tensor)
    }
    is_worth_it = sum(tensor.nbytes for tensor in large.values()) >= mapped.WORTH_A_FILE
    spilled = dict(zip(large, mapped.spilled(map(as_bytes, large.values())), strict=True)) if is_worth_it else {}

    def copy(position: int, tensor: torch.Tensor) -> torch.Tensor:
        if position in spilled:
            return torch.from_numpy(spilled[position]).view(tensor.dtype).view(tensor.shape)
        return tensor[(0,) * tensor.ndim].clone().expand(tensor.shape) if is_one_value(tensor) else tensor.clone()

    return [copy(*pair) for pair in enumerate(tensors)]


def copies_by_name(tensors: Mapping[str, torch.Tensor], earlier: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy the tensors, except those that equal their `earlier` copy, which stands in for them."""

    def is_new(name: str, value: torch.Tensor) -> bool:
        old = earlier.get(name)
        return old is None or (old.dtype, old.shape) != (value.dtype, value.shape) or not is_same(value, old)

    new = {name: value for name, value in tensors.items() if is_new(name, value)}
    new = dict(zip(new, copies(list(new.values())), strict=True))
    return {name: new[name] if name in new else earlier[name] for name in tensors}


def read_only(copy: torch.Tensor) -> np.ndarray:
    """Return one of our own copies as a read-only array, which a step keeps without copying it again."""
    array = to_numpy(copy)
    array.flags.writeable = False
    return array


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def has_float8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in a dtype that can hold differences: float32 at least, and int64 for integers."""
    if has_float8(tensor):  # PyTorch promotes it to nothing
        return tensor.float()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32) if is_inexact(tensor) else torch.int64)


def norm(tensor: torch.Tensor) -> float:
    """Return the L2 norm of the finite elements."""
    values = widened(tensor) if is_inexact(tensor) else tensor.double()
    if math.isfinite(quick := float(torch.linalg.vector_norm(values))):
        return quick
    finite = values.to(torch.promote_types(values.dtype, torch.float64)).nan_to_num(0.0, 0.0, 0.0)
    return min(float(torch.linalg.vector_norm(finite)), sys.float_info.max / 2**8)


def is_sparse_constant(value: Any) -> bool:
    """Return whether a value is a sparse matrix that needs no gradient, such as a graph's edges."""
    if not isinstance(value, torch.Tensor) or value.layout not in (
        torch.sparse_coo,
        torch.sparse_csr,
        torch.sparse_csc,
    ):
        return False
    with torch_private.without_modes():
        return value.ndim == 2 and not value.dense_dim() and not value.requires_grad


def unusable(tensor: torch.Tensor) -> tuple[str, str] | None:
    """Return why a step cannot use a tensor and what to do instead, or None if it can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "a lazy module that has no weights yet", "Call the model once before the export."
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "a sparse, nested or quantized tensor", "Use a dense tensor."
    if tensor.device.type in ("xla", "lazy"):
        return f"a tensor on the {tensor.device.type} device", "Keep the model and the batch on the CPU or a GPU."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, which runs ops in its own way", "Use plain tensors."
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated tensor", "Call resolve_conj().resolve_neg() on it before the export."
    return None
