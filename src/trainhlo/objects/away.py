"""Lets a tensor's values stay on a runtime until PyTorch needs them.

Such a tensor is *away*. It is still the object that the user holds, with its shape and its place in the model, but it
has no memory, and its class is a subclass that fetches the values for the first torch function that needs them.
A *dropped* gradient is one whose values the program has not kept. Its class raises instead.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.views import Geometry
from trainhlo.errors import Error
from trainhlo.run.processes import gathered

LOCK = threading.RLock()  # held during a call, which may reuse the memory that another thread would fetch
KEEP_GRADS = "Use trainhlo.jit(step_fn, keep_grads=True), or compute what you need in the step and return it."
_DROPPED = f"this gradient was applied by a step under trainhlo.jit, which has not kept its values. {KEEP_GRADS}"
_UNSEEN = (
    "trainhlo.jit has this tensor on its runtime, and this call reads memory without asking: pass tensor.detach(). "
    "If it is a gradient that the step has applied, use keep_grads=True."
)
_TRIP, _IS_PRIVATE = "_trainhlo_trip", "_trainhlo_is_private"
_FACTS = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "is_leaf",
    "grad_fn",
    "is_sparse",
    "is_cuda",
    "is_cpu",
    "is_meta",
)
_SETTABLE: list[Any] = [Tensor.requires_grad, Tensor.grad]
# These work without the values.
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_FACTS, "nbytes", "itemsize")),
    *(access for attribute in _SETTABLE for access in (attribute.__get__, attribute.__set__)),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.element_size, Tensor.stride, Tensor.__len__),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.is_contiguous, Tensor.requires_grad_, Tensor.__hash__),
}


class Trip:
    """Where an away tensor's values are: in `array`, on the runtime and device that `host` stands for."""

    __slots__ = ("array", "host")

    def __init__(self, array: Any, host: Any) -> None:
        self.array, self.host = array, host


class Away:
    """The first base of an away tensor's class. The second is the tensor's own."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # for `type(weight)(values)`
        return cls.__bases__[1](*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            with torch_private.without_function_modes():
                return function(*args, **(kwargs or {}))
        return torch_private.uncompiled(_call_at_home)(function, args, kwargs or {})

    def detach(self: Any) -> Any:
        bring_home(self)
        # `Parameter(weight)` has taken the weight for one of another class, and wants that class back.
        is_wrapped = type(self) is Parameter and sys._getframe(1).f_code is Parameter.__new__.__code__
        return Parameter(self) if is_wrapped else self.detach()

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        bring_home(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        bring_home(self)
        return copy.deepcopy(self, memo)


def _call_at_home(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (tensors := tree.leaves((args, kwargs), of=Away)):
        with torch_private.without_function_modes():  # `torch.compile` asks again, when they are at home
            return function(*args, **kwargs)
    for tensor in tensors:
        bring_home(tensor)
    return function(*args, **kwargs)


@functools.cache
def _away_class(cls: type) -> type:
    return type(cls.__name__, (Away, cls), {"__slots__": (), "__module__": cls.__module__})


class Dropped(Tensor):
    """A dropped gradient. While its weight is at home it has memory, full of NaN, for `backward()` to add to."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            with torch_private.without_function_modes():
                return function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") not in ("zero_", "_foreach_zero_"):
            raise Error(_DROPPED)
        for gradient in tree.leaves(args, of=Dropped):
            _fill(gradient, 0)
            gradient.__class__ = Tensor
        return function(*args)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {tuple(self.shape)} that trainhlo.jit has not kept>"


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with torch_private.without_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _new_memory(like: Tensor) -> Tensor:
    memory = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    setattr(memory.untyped_storage(), _IS_PRIVATE, True)
    return memory


def _fill(gradient: Tensor, value: float) -> None:
    with unwatched():
        gradient.data = _new_memory(gradient).fill_(value)


def blank(like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor without memory, to be sent away."""
    with unwatched():
        return torch_private.without_memory(like, device, _UNSEEN)


def own_class(tensor: Tensor) -> type:
    return type(tensor).__bases__[1] if isinstance(tensor, Away) else type(tensor)


def trip_of(tensor: Tensor) -> Trip | None:
    return vars(tensor).get(_TRIP)


def can_leave(tensor: Tensor) -> bool:
    """Return whether nobody could see a tensor's memory but through the tensor itself."""
    is_plain = tensor.is_leaf and not tensor.is_inference() and not Geometry.of(tensor).may_repeat()
    if not is_plain or torch_private.has_other_holders(tensor) or (tensor.is_cpu and tensor.is_shared()):
        return False
    # Memory that PyTorch has not allocated may be a NumPy array's. But pretrained weights are mapped from their file.
    storage = tensor.untyped_storage()
    if not hasattr(storage, _IS_PRIVATE):
        setattr(storage, _IS_PRIVATE, storage.resizable() or _is_copy_of_file(storage.data_ptr()))
    return getattr(storage, _IS_PRIVATE)


def _is_copy_of_file(address: int) -> bool:
    maps = Path("/proc/self/maps")
    ranges = re.findall(rb"(?m)^(\w+)-(\w+) ...p \w+ \S+ [1-9]", maps.read_bytes() if maps.exists() else b"")
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def send_away(tensor: Tensor, trip: Trip) -> Tensor:
    """Release a tensor's memory, and that of its dropped gradient. Return the tensor."""
    with unwatched():
        # In this order, here and on the way home, Ctrl-C can come anywhere.
        tensor.__class__ = _away_class(type(tensor))
        vars(tensor)[_TRIP] = trip
        for each in (tensor, tensor.grad) if type(tensor.grad) is Dropped else (tensor,):
            each.data = blank(each, each.device)
    return tensor


def bring_home(tensor: Tensor) -> None:
    """Give a tensor its values, if it is away. Its gradient comes along, since `backward()` adds to that unseen."""
    if not isinstance(tensor, Away):
        return
    with LOCK, unwatched():
        if trip := trip_of(tensor):
            tensor.data = _new_memory(tensor).copy_(to_torch(gathered(trip.array)))
        if type(gradient := tensor.grad) is Dropped:
            _fill(gradient, math.nan)
        elif gradient is not None:
            bring_home(gradient)
        if trip:
            del vars(tensor)[_TRIP]
            trip.array = None
        tensor.__class__ = own_class(tensor)


def drop_gradient(weight: Tensor) -> None:
    with unwatched():
        gradient = torch_private.leaf_of_class(blank(weight, weight.device), Dropped)
        if not isinstance(weight, Away):
            _fill(gradient, math.nan)
        weight.grad = gradient


@contextlib.contextmanager
def at_home(tensor: Tensor, unknown: set[int]) -> Iterator[None]:
    """Bring a tensor home for an export. Inside the block, its dropped gradient is a plain tensor of NaN.

    Then its id is added to `unknown`.
    """
    bring_home(tensor)
    with torch_private.without_function_modes():
        gradient: Any = tensor.grad if tensor.is_leaf else None
    if isinstance(gradient, Dropped) and gradient.shape != tensor.shape:  # the loop has resized the weight
        tensor.grad = gradient = None
    if not isinstance(gradient, Dropped):
        yield
        return
    gradient.__class__ = Tensor  # type: ignore[assignment]
    unknown.add(id(tensor))
    try:
        yield
    finally:
        gradient.__class__ = Dropped
