"""Makes tracing follow eager PyTorch where PyTorch itself would treat fake tensors otherwise."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from trainhlo.artifact import tree
from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.aten.per_thread import Replacement

_AS_SUBCLASS = Tensor.as_subclass
_CHECK_WITH = getattr(*torch_private.CHECK_WITH)
_IS_FAST = mha.get_fastpath_enabled
_ENCODE = nn.TransformerEncoder.forward


def as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """Stand in for `Tensor.as_subclass`, which fails on a fake tensor."""
    with torch_private.without_function_modes():
        alias = torch.ops.aten.alias.default(tensor)
    return with_class(alias, cls) if isinstance(alias, torch_private.FakeTensor) else _AS_SUBCLASS(tensor, cls)


def has_own_rules(cls: Any) -> bool:
    """Return whether a subclass of `Tensor` has its own `__torch_function__`."""
    bases = (base for base in cls.__mro__ if base not in (Tensor, nn.Parameter, torch_private.FakeTensor))
    return issubclass(cls, Tensor) and any("__torch_function__" in vars(base) for base in bases)


def with_class(fake: Tensor, cls: Any) -> Tensor:
    """Make a fake tensor an instance of a subclass of `Tensor`, whose methods and `__torch_function__` then run."""
    if cls not in (Tensor, nn.Parameter):
        fake.__class__ = cls if issubclass(cls, torch_private.FakeTensor) else _fake_class(cls)
    return fake


@functools.lru_cache(maxsize=256)
def _fake_class(cls: Any) -> type:
    def torch_function(_: type, function: Any, types: Any, *rest: Any, **options: Any) -> Any:
        types = tuple(getattr(kind, "stands_for", kind) for kind in types)
        return cls.__torch_function__(function, types, *rest, **options)

    members = {"stands_for": cls, "__torch_function__": classmethod(torch_function), "__module__": cls.__module__}
    return type(cls.__name__, (cls, torch_private.FakeTensor), members)


def laid_out_as_attention(result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Give the result of attention the strides that eager's kernel would, which a call on a few rows shows."""

    def small(tensor: Tensor) -> Tensor:
        shape = [min(size, 8) if axis in (0, tensor.ndim - 2) else size for axis, size in enumerate(tensor.shape)]
        if tensor is mask and tensor.ndim:
            shape[-1] = min(shape[-1], 8)
        made = torch.empty_permuted(shape, _axis_order(tensor), dtype=tensor.dtype, device=tensor.device)
        return made.fill_(1).requires_grad_(tensor.requires_grad)

    mask = kwargs.get("attn_mask", args[3] if len(args) > 3 else None)
    if result.ndim != 4 or torch_private.is_wrapped(result) or tree.leaves((args, kwargs), of=SymbolicNumber):
        return result
    if kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):  # the reference takes the math form then
        return result
    with torch_private.without_modes(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        samples, options = tree.map_leaves(small, (args, kwargs), of=Tensor)
        shown = nn.functional.scaled_dot_product_attention(*samples, **options)
    if shown.is_contiguous():
        return result
    return torch.empty_permuted(result.shape, _axis_order(shown), dtype=result.dtype, device=result.device).copy_(
        result
    )


def _axis_order(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or math.inf))


class _Packs(Exception):
    """The encoder has begun to pack its input."""


class _NoLayers(list[nn.Module]):
    """A list of layers that can be looked at, but runs none in a loop."""

    def __iter__(self) -> Any:
        return iter(())


def _would_pack(encoder: nn.TransformerEncoder, *args: Any) -> bool:
    """Ask PyTorch's own code whether eager takes the fast path for padding that is all at the end."""

    def pack(*_: Any, **__: Any) -> None:
        raise _Packs

    hollow = copy.copy(encoder)
    vars(hollow).update(layers=_NoLayers(encoder.layers), norm=None)
    try:
        with per_thread.replaced([(mha, "get_fastpath_enabled", _IS_FAST), *torch_private.as_if_unwatched(pack)]):
            _ENCODE(hollow, *args)
    except _Packs:
        return True
    return False


def _encode(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Tensor:
    """Run a `TransformerEncoder`. Its fast path, which tracing cannot take, leaves zeros at padded positions."""
    args = (src, mask, src_key_padding_mask, is_causal)
    if src_key_padding_mask is None or encoder.layers[0].training or not _would_pack(encoder, *args):
        return _ENCODE(encoder, *args)
    padded = src_key_padding_mask.bool()
    at_the_end = torch.arange(src.shape[1], device=src.device) >= padded.logical_not().sum(1, keepdim=True)
    if not getattr(encoder, "mask_check", True):
        src_key_padding_mask = padded = at_the_end
    layers = copy.copy(encoder)
    vars(layers).update(norm=None)
    encoded = _ENCODE(layers, src, mask, src_key_padding_mask, is_causal)
    encoded = encoded.masked_fill((padded & (padded == at_the_end).all()).unsqueeze(-1), 0)
    return encoded if encoder.norm is None else encoder.norm(encoded)


def _check_with(error: type, condition: Any, message: Any) -> None:
    """Stand in for what `torch._check` and its kin call, which takes no flag but Python's own."""
    _CHECK_WITH(error, bool(condition) if isinstance(condition, bool) else condition, message)


REPLACEMENTS: list[Replacement] = [
    (*torch_private.CHECK_WITH, _check_with),
    (Tensor, "as_subclass", as_subclass),
    (mha, "get_fastpath_enabled", lambda: False),
    (nn.TransformerEncoder, "forward", _encode),
]
