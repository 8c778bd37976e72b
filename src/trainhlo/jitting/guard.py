"""Tells in microseconds that a survey still holds. It may say no although a new survey would find the same facts."""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import mmap
import operator
import os
import queue
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.jitting.routes import getter, shortened
from trainhlo.jitting.survey import Role, Survey, fact_of, is_gradient
from trainhlo.objects.contents import is_open
from trainhlo.objects.place import UNSET, Place, instance_dict
from trainhlo.objects.summaries import BUFFERS, CONTAINERS, MAX_ITEMS, is_plain
from trainhlo.objects.tensors import is_sparse_constant
from trainhlo.objects.walk import is_same

_CHANGE_INSIDE = (np.ndarray, mmap.mmap, queue.SimpleQueue, contextvars.ContextVar, *BUFFERS)
_TYPE, _GRADIENT = operator.attrgetter("shape", "dtype", "device"), operator.attrgetter("grad")


@dataclass
class _Fact:
    """A place that may get another object, or whose object may change inside."""

    get: Callable[[], Any]
    role: Role | None
    fact: Any
    known: Any = None  # in a tuple: a value that has this fact and cannot change

    def holds(self) -> bool:
        value = self.get()
        if self.known and value is self.known[0]:
            return True
        if fact_of(value, self.role) != self.fact:
            return False
        is_fixed = is_plain(value) or (type(value) is tuple and all(map(is_plain, value)))
        self.known = (value,) if is_fixed else None
        return True


class Guard:
    """The objects of one survey, laid out so that most are compared without running Python. Turn modes off for it."""

    def __init__(self, survey: Survey) -> None:
        self._reads: list[tuple[Any, Any, Any]] = []  # each a function and its two arguments
        self._dicts: list[Any] = []
        self._lists: list[Any] = []
        self._weights: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []
        self._sets: list[set[Any]] = []
        self._by_fact: list[_Fact] = []
        for place in survey.places.values():
            self._watch_place(place, survey)
        for place in survey.entered:
            if not survey.may_change(place):
                self._watch_contents(place.value)
        self._values, self._keys = self._read(), list(itertools.chain.from_iterable(self._dicts))
        self._members = list(map(set, self._sets))
        self._lengths, self._types = self._measure(), self._tensor_types()

    def _watch_place(self, place: Place, survey: Survey) -> None:
        role, value = survey.role_of(place), place.value
        if is_gradient(place) and role in (None, Role.CONSTANT):
            self._weights.append(place.holder)
            return
        may_change = survey.may_change(place) or value is UNSET
        if not may_change and (reader := place.reader() if place.parent else None):
            self._reads.append(reader)
        is_frozen = role is Role.PINNED or is_sparse_constant(value)
        is_large = isinstance(value, CONTAINERS) and len(value) > MAX_ITEMS
        if may_change or is_frozen or is_large or isinstance(value, _CHANGE_INSIDE) or value is os.environ:
            self._by_fact.append(_Fact(getter(shortened(place, survey.may_change)), role, fact_of(value, role)))
        elif isinstance(value, set):
            self._sets.append(value)

    def _watch_contents(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._tensors += [] if value.is_nested or torch.nn.parameter.is_lazy(value) else [value]
            self._reads += [
                (getattr, value, name) for name in ("requires_grad", *torch_private.GRADIENT_HOOKS.values())
            ]
            self._dicts += [hooks for hooks in torch_private.gradient_hooks(value).values() if hooks is not None]
            return
        if isinstance(value, dict):
            self._dicts.append(value)
        elif isinstance(value, (list, collections.deque)):
            self._lists.append(value)
        elif isinstance(value, types.FunctionType):
            self._reads.append((getattr, value, "__code__"))
        elif isinstance(value, functools.partial):
            self._dicts.append(value.keywords)
            self._reads += [(dict.get, value.keywords, name) for name in value.keywords]
        elif isinstance(value, torch.nn.Module):
            self._dicts += [store for store in torch_private.module_stores(value) if isinstance(store, dict)]
        kind: Any = type(value)
        if isinstance(value, type):
            self._lists.append(vars(value))
        elif is_open(kind) and kind is not types.FunctionType:
            self._lists.append(instance_dict(value))
            self._reads.append((getattr, value, "__class__"))

    def _read(self) -> list[Any]:
        return list(itertools.starmap(operator.call, self._reads))

    def _measure(self) -> list[int]:
        return [*map(len, self._dicts), *map(len, self._lists)]

    def _tensor_types(self) -> list[Any]:
        return [*map(_TYPE, self._tensors), *map(type, map(_GRADIENT, self._weights))]

    def _has_same_keys(self) -> bool:
        keys = itertools.chain.from_iterable(self._dicts)
        return self._measure() == self._lengths and all(map(operator.is_, keys, self._keys))

    def holds(self) -> bool:
        try:
            values = self._read()
            if not all(map(operator.is_, values, self._values)):
                if not all(map(is_same, values, self._values)):
                    return False
                self._values = values
            return (
                self._has_same_keys()
                and self._tensor_types() == self._types
                and self._sets == self._members
                and all(map(_Fact.holds, self._by_fact))
            )
        except (AttributeError, LookupError, TypeError, ValueError):  # a place is gone
            return False

    def is_outdated(self) -> bool:
        """Return whether it holds an object that has been replaced, and would only keep that alive."""
        try:
            return any(
                now is not old and not is_plain(old) for now, old in zip(self._read(), self._values, strict=True)
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            return True
