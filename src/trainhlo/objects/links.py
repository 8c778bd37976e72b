"""Lists what one Python object holds, and sums up its own value. `heap_walk.py` follows these links."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import contextvars
import ctypes
import datetime
import dis
import enum
import functools
import gc
import hashlib
import inspect
import io
import itertools
import numbers
import operator
import os
import pickle
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.aten.source import written_by

MAX_ITEMS = 10_000  # past this, only a container's length is watched
MAX_ARRAY_BYTES = 2**26
UNSET = "<unset>"  # the value of a variable that has none
CONTAINERS = (dict, list, tuple, collections.deque)
C_DATA: Any = ctypes.Array.__base__
CACHED_FUNCTION = type(functools.cache(abs))
_PLAIN = (type(None), str, bytes, numbers.Number, range, datetime.date, datetime.timedelta, torch.dtype, np.generic)
_CLOSED_PACKAGES = ("jax", "jaxlib", "sympy", "_pytest", "pluggy", "numpy", "torch.fx.graph", "torch._", "trainhlo.")
_OPEN_STANDARD_TYPES: tuple[type, ...] = (
    *(types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap),
    *(queue.Queue, threading.local, threading.Event, weakref.WeakValueDictionary, weakref.WeakKeyDictionary),
)


class Via(enum.Enum):
    """How an object holds another."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    CELL = enum.auto()  # a function's closure
    GLOBAL = enum.auto()  # of a function, or of a module that it uses
    CLASS = enum.auto()
    ARGUMENT = enum.auto()  # a default, or what a method or a partial has bound
    INSIDE = enum.auto()  # in a generator, an iterator, a cache or the like


class Link(NamedTuple):
    """One thing that an object holds."""

    via: Via
    label: str  # its part of a path
    value: Any
    key: Any = None  # an item's key, a cell's position, or the name of a global's module
    is_hidden: bool = False  # behind a weak reference or in a cache: watched, but never made state


def is_plain(value: Any) -> bool:
    """Return whether a value cannot change and holds nothing."""
    return type(value) in (int, float, str, bool) or isinstance(value, (SymbolicNumber, *_PLAIN))


def strong(value: Any) -> Any:
    """Return what a weak reference or proxy refers to, or None if that is gone. Return anything else as it is."""
    if type(value) in weakref.ProxyTypes:
        try:
            return value.__reduce_ex__.__self__
        except (ReferenceError, AttributeError):
            return None
    return value() if issubclass(type(value), weakref.ref) else value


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
    """Return something comparable that changes when the value itself does. What it holds is not looked at."""
    if isinstance(value, SymbolicNumber):
        return "number"
    if is_plain(value):
        return (type(value), value) if isinstance(value, (str, bytes)) else repr(value)
    if isinstance(value, torch.Tensor):
        is_fake = isinstance(value, torch_private.FakeTensor)
        return ("tensor", tuple(value.shape)) if is_fake else ("tensor", id(value), value.requires_grad)
    if isinstance(value, dict):
        return type(value), len(value), _keys(value)
    if isinstance(value, CONTAINERS):
        return type(value), len(value)
    if isinstance(value, np.ndarray):
        sample = value.flat[:: 1 + value.nbytes // MAX_ARRAY_BYTES]
        return value.shape, hashlib.sha256(sample.tobytes()).digest()
    if generator := generator_state(value):
        return pickle.dumps(generator[0])
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    if isinstance(value, (bytearray, array.array, C_DATA)):
        return type(value), bytes(value)
    if isinstance(value, (itertools.count, enum.Enum)):
        return repr(value)
    if value is os.environ:
        return dict(value)
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return value.tell() if value.readable() and value not in (sys.stdout, sys.stderr) else "output"
    if isinstance(value, queue.SimpleQueue):
        return value.qsize()
    if isinstance(value, Iterator):
        return type(value), operator.length_hint(value)
    if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return getattr(value, "__qualname__", value.__name__)
    return value.__code__ if isinstance(value, types.FunctionType) else type(value)


def _dict_class(mapping: dict[Any, Any]) -> Any:
    """Return the built-in class that knows a dict's order. A subclass's own methods may do more than list it."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _keys(mapping: dict[Any, Any]) -> list[Any]:
    """List a dict's keys in their order. Of a key that is an object, such as a tensor, only the type counts."""
    keys = list(itertools.islice(_dict_class(mapping).keys(mapping), MAX_ITEMS))
    return [repr(key) if all(map(_shows_value, key if type(key) is tuple else (key,))) else type(key) for key in keys]


def _shows_value(key: Any) -> bool:
    return isinstance(key, enum.Enum) or (is_plain(key) and not isinstance(key, SymbolicNumber))


class Links:
    """Lists the links of any object. It keeps out of libraries' internals, except those of the steps' packages."""

    def __init__(self, steps: Iterable[Callable[..., Any]]) -> None:
        self._homes = {(getattr(inspect.unwrap(each), "__module__", None) or "").partition(".")[0] for each in steps}
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's functions

    def is_users(self, value: Any) -> bool:
        """Return whether a function, class or module is the user's code, or of the step's own package."""
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
        is_function = isinstance(value, types.FunctionType)
        file = value.__code__.co_filename if is_function else getattr(sys.modules.get(name), "__file__", None)
        if file is None:
            return name == "__main__"
        return written_by(file) == "user" or (written_by(file) == "package" and name.partition(".")[0] in self._homes)

    def is_open(self, value: Any) -> bool:
        """Return whether an object's attributes are links."""
        if isinstance(value, (*_OPEN_STANDARD_TYPES, torch.nn.Module, types.FunctionType)):
            return True
        module = type(value).__module__ or ""
        # An enum's member is a constant that the whole process shares, so the numbers in it must not become state.
        if isinstance(value, (type, types.ModuleType, enum.Enum)) or module.startswith(_CLOSED_PACKAGES):
            return False
        return module == "__main__" or module.partition(".")[0] not in sys.stdlib_module_names

    def of(self, value: Any) -> Iterator[Link]:
        """Yield what a value holds, with weak references followed."""
        if isinstance(value, torch_private.FakeTensor):
            return
        for link in itertools.chain(self._by_type(value), self._attributes(value) if self.is_open(value) else ()):
            held = strong(link.value)
            yield link if held is link.value else link._replace(value=held, is_hidden=True)

    def _by_type(self, value: Any) -> Iterator[Link]:
        # Containers are copied in one call, since another thread may be changing them.
        if isinstance(value, dict):
            for position, (key, item) in enumerate(list(itertools.islice(_dict_class(value).items(value), MAX_ITEMS))):
                yield Link(Via.ITEM, str(key if isinstance(key, (str, int)) else position), item, key)
        elif isinstance(value, CONTAINERS):
            yield from (
                Link(Via.ITEM, str(i), item, i) for i, item in enumerate(list(itertools.islice(value, MAX_ITEMS)))
            )
        elif isinstance(value, types.FunctionType):
            yield from self._variables(value)
        elif isinstance(value, types.MethodType):
            yield from (Link(Via.ARGUMENT, "self", value.__self__), Link(Via.ARGUMENT, "method", value.__func__))
        elif isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
            if not isinstance(value.__self__, types.ModuleType):
                yield Link(Via.INSIDE, "__self__", value.__self__)
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield Link(Via.ARGUMENT, "method", value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, functools.partial):
            yield from _bound_arguments(value)
        elif isinstance(value, type) and self.is_users(value):
            for name, item in list(vars(value).items()):
                if not name.startswith("__") or isinstance(item, types.FunctionType):
                    yield Link(Via.ATTRIBUTE, name, item)
        elif isinstance(value, torch.Tensor):
            yield from (
                Link(Via.INSIDE, name, each or None) for name, each in torch_private.gradient_hooks(value).items()
            )
        else:
            yield from _inside(value)

    def _attributes(self, value: Any) -> Iterator[Link]:
        stores = torch_private.module_stores(value) if isinstance(value, torch.nn.Module) else ()
        for store in (*stores, instance_dict(value), slot_values(value)):
            for name, item in list(store.items()):
                is_graph_constant = isinstance(value, torch.fx.GraphModule) and name.startswith("_tensor_constant")
                if not is_graph_constant and not any(item is each for each in stores):
                    yield Link(Via.ATTRIBUTE, name, item)
        yield from (Link(Via.CLASS, cls.__name__, cls) for cls in type(value).__mro__ if self.is_users(cls))

    def _variables(self, function: types.FunctionType) -> Iterator[Link]:
        code = function.__code__
        for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            yield Link(Via.CELL, name, cell_value(cell), position)
        names, values = reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())
        defaults = (*zip(names, values, strict=False), *(function.__kwdefaults__ or {}).items())
        yield from (Link(Via.ARGUMENT, name, item) for name, item in defaults)
        for module, namespace, used in self.global_names(function):
            for name in (name for name in used if name in namespace):
                yield Link(Via.GLOBAL, f"{module}.{name}" if module else name, namespace[name], module)

    def global_names(self, function: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], tuple[str, ...]]]:
        """Yield (module's name, namespace, names) for the globals that a user's function may use. Its own has ""."""
        if not self.is_users(function):
            return
        named, all_names = _names(function.__code__)
        self.namespaces[id(function.__globals__)] = function.__globals__
        yield "", function.__globals__, named
        pending = [function.__globals__.get(name, sys.modules.get(name)) for name in all_names]
        pending += [cell_value(cell) for cell in function.__closure__ or ()]
        seen: set[int] = set()
        while pending:
            module: Any = pending.pop()
            if issubclass(type(module), types.ModuleType) and id(module) not in seen and self.is_users(module):
                seen.add(id(module))
                yield module.__name__, vars(module), all_names
                pending += [vars(module).get(name) for name in all_names]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that a function and its inner functions use, and all the names that they use."""
    found = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += _names(inner)[0]
            names += _names(inner)[1]
    return tuple(dict.fromkeys(found)), tuple(dict.fromkeys(names))


def _bound_arguments(value: functools.partial[Any]) -> Iterator[Link]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        names = list(inspect.signature(value.func).parameters)
    for position, item in enumerate(value.args):
        yield Link(Via.ARGUMENT, names[position] if position < len(names) else f"arg{position}", item)
    yield from (Link(Via.ARGUMENT, name, item) for name, item in value.keywords.items())
    yield Link(Via.ARGUMENT, "function", value.func)


def _inside(value: Any) -> Iterator[Link]:
    """Yield what the built-in types hold that have neither items nor attributes for it."""
    if isinstance(value, types.GeneratorType) and value.gi_frame is not None:
        yield Link(Via.INSIDE, "position", value.gi_frame.f_lasti)
        yield from (Link(Via.INSIDE, name, item) for name, item in value.gi_frame.f_locals.items())
    elif type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
        inner = (each for each in gc.get_referents(value) if isinstance(each, Iterator))
        yield from (Link(Via.INSIDE, str(i), each) for i, each in enumerate(inner))
    elif isinstance(value, types.MappingProxyType):
        yield from (Link(Via.INSIDE, "mapping", each, is_hidden=True) for each in gc.get_referents(value))
    elif isinstance(value, contextvars.ContextVar):
        with contextlib.suppress(LookupError):
            yield Link(Via.INSIDE, "value", value.get(), is_hidden=True)
    elif isinstance(value, CACHED_FUNCTION):
        yield Link(Via.ARGUMENT, "function", value.__wrapped__, is_hidden=True)
        yield from (Link(Via.INSIDE, f"result{i}", each, is_hidden=True) for i, each in enumerate(_results(value)))


def _results(function: Any) -> list[Any]:
    """List the results in a function's cache that could be changed in place. The cache itself may grow freely."""
    parts = [each for each in gc.get_referents(function) if each is not vars(function)]
    # The table of keys is the last dict among them. A bounded cache shows its results before that.
    table = next((each for each in reversed(parts) if type(each) is dict), {})
    is_bounded = function.cache_parameters()["maxsize"] is not None
    results = [each for each in parts if each is not table] if is_bounded else list(table.values())
    fixed = (type, types.FunctionType, tuple, torch.Tensor)
    changeable = (each for each in results if not (is_plain(each) or isinstance(each, fixed) or type(each) is object))
    return sorted(itertools.islice(changeable, MAX_ITEMS), key=id)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        found = vars(value) if isinstance(value, threading.local) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def slot_values(value: Any) -> dict[str, Any]:
    held = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        held[name] = member.__get__(value)
    return held
