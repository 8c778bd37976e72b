"""Sums up one Python value in a form that can be compared later. What the value holds is left to `contents.py`."""

from __future__ import annotations

import array
import contextlib
import ctypes
import datetime
import enum
import functools
import io
import itertools
import mmap
import numbers
import operator
import os
import pathlib
import pickle
import queue
import random
import re
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.objects.place import SEQUENCES, dict_class

MAX_ITEMS = 10_000  # past this, a container's plain items are compared as a whole, and cannot become state
CONTAINERS = (dict, *SEQUENCES)
C_DATA: Any = ctypes.Array.__base__
BUFFERS = (bytearray, array.array, memoryview, C_DATA)
PLAIN: tuple[type, ...] = (
    *(type(None), str, bytes, numbers.Number, np.generic, range, re.Pattern, pathlib.PurePath),
    *(datetime.date, datetime.timedelta, torch.dtype, torch.device),
)
_LARGE_ARRAY = 2**26  # bytes


class Items(NamedTuple):
    """The summary of a container."""

    kind: type
    length: int
    keys: list[Any]
    rest: Any  # what lies past `MAX_ITEMS`


def is_plain(value: Any) -> bool:
    """Return whether a value cannot change and holds nothing."""
    return type(value) in (int, float, str, bool) or isinstance(value, (SymbolicNumber, *PLAIN))


def generator_state(value: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return a random generator's state and the function that sets it, or None for another object."""
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return value.getstate(), value.setstate
    if value is np.random or isinstance(value, np.random.RandomState):
        return value.get_state(), value.set_state
    if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(value, "bit_generator", value)
        return bits.state, functools.partial(setattr, bits, "state")
    return None


def summary(value: Any) -> Any:
    """Return something comparable that changes when the value itself does."""
    if isinstance(value, SymbolicNumber):
        return "number"
    if is_plain(value):
        return (type(value), value) if isinstance(value, (str, bytes)) else repr(value)
    if isinstance(value, torch.Tensor):
        is_fake = isinstance(value, torch_private.FakeTensor)
        return ("tensor", tuple(value.shape)) if is_fake else ("tensor", id(value), value.requires_grad)
    if isinstance(value, dict):
        base = dict_class(value)
        return Items(
            type(value), len(value), _keys(value), [_plain_rest(base.keys(value)), _plain_rest(base.values(value))]
        )
    if isinstance(value, CONTAINERS):
        return Items(type(value), len(value), [], _plain_rest(value))
    if isinstance(value, np.ndarray):
        return value.shape, _checksum(value)
    if generator := generator_state(value):
        return pickle.dumps(generator[0])
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    if isinstance(value, BUFFERS):
        with contextlib.suppress(ValueError):  # a view that is released
            return type(value), bytes(value)
    if isinstance(value, (itertools.count, enum.Enum)):
        return repr(value)
    if value is os.environ:
        return dict(value)
    with contextlib.suppress(OSError, ValueError):  # it is closed
        if isinstance(value, mmap.mmap):
            return value.tell(), _checksum(np.frombuffer(value, np.uint8))
        if isinstance(value, io.IOBase):
            return value.tell() if value.readable() and value not in (sys.stdout, sys.stderr) else "output"
    if isinstance(value, queue.SimpleQueue):
        return value.qsize()
    if isinstance(value, Iterator):
        return type(value), operator.length_hint(value)
    if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return getattr(value, "__qualname__", value.__name__)
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, (np.ufunc, operator.itemgetter, operator.attrgetter, np.dtype, types.MethodDescriptorType)):
        return repr(value)
    return type(value)


def _checksum(values: np.ndarray) -> int:
    if not values.flags.writeable and values.nbytes > _LARGE_ARRAY:  # such as a data set that is mapped from a file
        return values.ctypes.data
    flat = np.ascontiguousarray(values).reshape(-1)
    return zlib.crc32(flat.tobytes() if flat.dtype.hasobject or not flat.nbytes else flat.view(np.uint8).data)


def _plain_rest(items: Any) -> list[Any] | None:
    """List the items past `MAX_ITEMS`, with None for those that are not plain, and so have places of their own."""
    if len(items) <= MAX_ITEMS:
        return None
    rest = list(itertools.islice(items, MAX_ITEMS, None))
    others = unusual_types(rest)
    return [None if type(item) in others else item for item in rest] if others else rest


def unusual_types(items: Any) -> set[type]:
    """Return the types among some items that are not plain. A traced number's is among them."""
    return {kind for kind in set(map(type, items)) if not issubclass(kind, PLAIN)}


def _keys(mapping: dict[Any, Any]) -> list[Any]:
    """List a dict's keys in their order. Of a key that is an object, such as a tensor, only the type counts."""
    keys = list(itertools.islice(dict_class(mapping).keys(mapping), MAX_ITEMS))
    return [
        repr(key) if shows_value(key) else torch.Tensor if isinstance(key, torch.Tensor) else type(key) for key in keys
    ]


def shows_value(key: Any) -> bool:
    """Return whether a key is known by its value, and not by its identity."""
    if type(key) is tuple:
        return all(map(shows_value, key))
    return isinstance(key, enum.Enum) or (is_plain(key) and not isinstance(key, SymbolicNumber))
