"""Describes a value that a traced call has left in a place, so that it can be built again after each real call."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainhlo.objects.contents import IS_WRITTEN_IN_PYTHON, is_open
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.summaries import summary
from trainhlo.objects.walk import is_same

_BUILT_IN = (object, dict, list, collections.OrderedDict, types.SimpleNamespace)


@dataclass(frozen=True)
class State:
    """A tensor or a number of the state."""

    name: str


@dataclass(frozen=True)
class Output:
    """A tensor or a number that no later call reads. The program returns it under this name."""

    name: str


@dataclass(eq=False)
class Constant:
    """A value that is the same in each call. `is_new` says that each call makes it anew."""

    value: Any
    is_new: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        is_alike = self.is_new and other.is_new and summary(self.value) == summary(other.value)
        return is_alike or is_same(self.value, other.value)


@dataclass
class Container:
    """A tuple, a list, a dict or a plain object that the step has made. `stays` says that only one call makes it."""

    cls: type
    parts: list[tuple[Via, str, Any, Skeleton]]  # with each place's label and key
    empty: Callable[[], Any] | None = field(compare=False)  # None for a tuple
    stays: bool = field(default=False, compare=False)


Skeleton = State | Output | Constant | Container


def empty_like(value: Any) -> Callable[[], Any] | None:
    """Return a function that makes an empty object of the same class, if its places are all there is to one."""
    cls: Any = type(value)
    if cls is collections.defaultdict:
        return functools.partial(cls, value.default_factory)
    if cls is collections.deque:
        return functools.partial(cls, maxlen=value.maxlen)
    is_python = all(base in _BUILT_IN or base.__flags__ & IS_WRITTEN_IN_PYTHON for base in cls.__mro__)
    if is_python and (cls in _BUILT_IN[1:] or is_open(cls)) and not isinstance(value, (torch.nn.Module, torch.Tensor)):
        return functools.partial(cls.__new__, cls)
    return None


def nodes(skeleton: Skeleton) -> Iterator[Skeleton]:
    yield skeleton
    for *_, part in skeleton.parts if isinstance(skeleton, Container) else ():
        yield from nodes(part)


def state_names(skeleton: Skeleton) -> list[str]:
    return [node.name for node in nodes(skeleton) if isinstance(node, State)]


def is_there(skeleton: Skeleton, value: Any) -> bool:
    """Return whether a value is what `build` would leave, given that its state exists and is written back."""
    if isinstance(skeleton, Container):
        kind: Any = type(value)
        if kind is not skeleton.cls or not (
            skeleton.stays or (skeleton.empty is None and len(value) == len(skeleton.parts))
        ):
            return False
        return all(is_there(part, _place(value, *link).get()) for *link, part in skeleton.parts)
    if isinstance(skeleton, Constant):
        return not skeleton.is_new and is_same(skeleton.value, value)
    return isinstance(skeleton, State)


def build(skeleton: Skeleton, present: Any, leaf: Callable[[State | Output], Any]) -> Any:
    """Return the value for a place that now holds `present`."""
    if isinstance(skeleton, Constant):
        is_mutable = skeleton.is_new and isinstance(skeleton.value, (np.ndarray, set, bytearray))
        return copy.copy(skeleton.value) if is_mutable else skeleton.value
    if not isinstance(skeleton, Container):
        return leaf(skeleton)
    if skeleton.empty is None:
        items = [build(part, UNSET, leaf) for *_, part in skeleton.parts]
        return getattr(skeleton.cls, "_make", skeleton.cls)(items)
    value = present if skeleton.stays and type(present) is skeleton.cls else skeleton.empty()
    for *link, part in skeleton.parts:
        place = _place(value, *link)
        place.assign(build(part, place.get(), leaf))
    return value


def _place(holder: Any, via: Any, label: Any, key: Any) -> Place:
    return Place(Place.root("", holder), via, label, None, key)
