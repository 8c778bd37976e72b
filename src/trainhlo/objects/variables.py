"""Describes state that lives outside modules and optimizers: what a step keeps in Python from one call to the next."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.state_names import GRADIENT
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta, SymbolicNumber
from trainhlo.objects.links import CONTAINERS, UNSET, Link, Via, is_plain
from trainhlo.objects.places import Address

# The dtypes that hold Python's numbers, each of which can stand for those before it.
NUMBER_DTYPES = (torch.bool, torch.int64, torch.float64)


def is_number(value: Any) -> bool:
    """Return whether a value is a plain, a NumPy or a traced number. An enum's member is none."""
    return type(value) in (bool, int, float) or isinstance(value, (np.bool_, np.integer, np.floating, SymbolicNumber))


def number_dtype(*values: Any) -> torch.dtype:
    """Return the dtype that holds all these numbers."""
    ranks = (0 if isinstance(each, (bool, np.bool_)) else 2 - isinstance(each, numbers.Integral) for each in values)
    return NUMBER_DTYPES[max(ranks)]


@dataclass(eq=False)
class Variable:
    """A variable, attribute, item or `.grad` that is state. It can be the holder of a `naming.Entry`.

    It *exists* while it holds a number or, unless `is_number`, a tensor of the type `meta`. It may hold None before.
    """

    address: Address
    meta: Meta
    is_number: bool = False
    is_rebound: bool = True  # or else its tensor stays, and is written in place
    has_history: bool = False  # a call leaves a tensor that still hangs on autograd's graph

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.address.root, torch.Tensor) and self.address.links[0].label == GRADIENT

    def __getitem__(self, _: Any) -> Any:
        """Return its value, or None if it does not exist."""
        value = self.address.get()
        fits = is_number(value) if self.is_number else isinstance(value, torch.Tensor) and Meta.of(value) == self.meta
        return value if fits else None

    def __setitem__(self, _: Any, value: Any) -> None:
        self.address.set(value)


def variable_write(
    name: str, key: str, owner: Any, value: torch.Tensor, exists: bool | None
) -> Callable[[], Any] | None:
    """Return the function that gives the variable `name` its value on `owner`, or None if that has no such place.

    `exists` is the variable's flag, if it has one.
    """
    address, rest = Address(owner, ()), name.removeprefix(f"{key}.").split(".")
    while rest and (holder := address.get()) is not None and holder is not UNSET:
        address = Address(owner, (*address.links, _link_to(holder, rest.pop(0))))
    target, holder = address.get(), address.parent.get()
    if isinstance(holder, torch.nn.Module):  # its layers and weights must be there already
        parameters, buffers, children = torch_private.module_stores(holder)
        label = address.links[-1].label
        if label in parameters or label in children or (exists is None and (label in buffers or target is UNSET)):
            return None
    is_item = len(rest) == 1 and rest[0].isdecimal()  # of a tuple that is still None, as an LSTM's state may be
    is_usual = target is None or target is UNSET or is_number(target) or isinstance(target, torch.Tensor)
    if is_plain(holder) or (isinstance(holder, list) and address.links[-1].key not in range(len(holder))):
        return None
    if name == key or (rest and not is_item) or not is_usual or (isinstance(holder, torch.optim.Optimizer) and rest):
        return None
    if exists is False:
        return lambda: address.set(None) if isinstance(target, torch.Tensor) else None
    is_python = not value.ndim and value.dtype in NUMBER_DTYPES and not isinstance(target, torch.Tensor)
    like = holder if isinstance(holder, torch.Tensor) else target
    new = value.item() if is_python else value.to(like.device if isinstance(like, torch.Tensor) else None, copy=True)
    if not is_item:
        return functools.partial(address.set, new)

    def set_item() -> None:
        items = dict(enumerate(address.get() if type(address.get()) is tuple else ())) | {int(rest[0]): new}
        address.set(tuple(map(items.get, range(max(items) + 1))))

    return set_item


def _link_to(holder: Any, label: str) -> Link:
    if isinstance(holder, dict):
        return Link(Via.ITEM, label, None, next((key for key in holder if str(key) == label), label))
    is_item = isinstance(holder, CONTAINERS) and label.isdecimal()
    return Link(Via.ITEM, label, None, int(label)) if is_item else Link(Via.ATTRIBUTE, label, None)
