"""Ways to put one Python object back as it was."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

UNSET = "<unset>"


def for_container(container: Any) -> Callable[[], None]:
    """Gives the function that restores a container's present items. It uses no method that a subclass overrides."""
    bases = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
    base: Any = next(cls for cls in bases if isinstance(container, cls))

    def contents() -> list[Any]:
        is_dict = issubclass(base, dict)
        return list(itertools.chain.from_iterable(base.items(container)) if is_dict else base.__iter__(container))

    saved = contents()

    def refill() -> None:
        now = contents()
        if len(now) == len(saved) and all(map(operator.is_, now, saved)):
            return
        base.clear(container)
        if issubclass(base, dict):
            for key, item in zip(saved[::2], saved[1::2], strict=True):
                base.__setitem__(container, key, item)
        else:
            (set.update if base is set else base.extend)(container, saved)

    return refill


def rebind(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is UNSET:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def reset_class(cls: type, saved: dict[str, Any]) -> None:
    for name, value in list(vars(cls).items()):
        if name not in saved:
            delattr(cls, name)
        elif value is not saved[name]:
            setattr(cls, name, saved[name])


def reset_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
