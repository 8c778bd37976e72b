"""Lists the places that one Python object has. `walk.py` follows them from object to object."""

from __future__ import annotations

import argparse
import collections
import contextlib
import contextvars
import csv
import dis
import enum
import functools
import gc
import inspect
import io
import itertools
import multiprocessing.sharedctypes
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.aten.source import written_by
from trainhlo.objects.place import SEQUENCES, Place, Via, cell_value, dict_class, instance_dict, slot_values
from trainhlo.objects.summaries import MAX_ITEMS, is_plain, shows_value, unusual_types

CACHED_FUNCTION = type(functools.cache(abs))
_CLOSED_PACKAGES = ("_pytest", "pluggy")  # their objects lead to the whole process
_CLOSED_IN_TORCH = ("torch.fx.graph", "torch._")
_OPEN_STANDARD_TYPES: tuple[type, ...] = (
    *(types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap),
    *(queue.Queue, threading.local, threading.Event, multiprocessing.sharedctypes.SynchronizedBase),
    *(csv.DictReader, csv.DictWriter, weakref.WeakValueDictionary, weakref.WeakKeyDictionary, weakref.WeakSet),
)
IS_WRITTEN_IN_PYTHON = 1 << 9  # or at least made at run time: a flag of a class


def author(value: Any) -> str:
    """Do for a function, a class or a module what `written_by` does for a file."""
    if isinstance(value, types.FunctionType):
        return written_by(value.__code__.co_filename)
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    namespace = getattr(module, "__dict__", {})
    file = namespace.get("__file__")
    writer = written_by(file) if file else "framework" if namespace.get("__spec__") else "user"
    # A class from `exec`, `type` or `make_dataclass` claims a module of Python's, which knows nothing of it.
    if writer == "framework" and isinstance(value, type) and value.__flags__ & IS_WRITTEN_IN_PYTHON:
        is_claimed = value.__module__ in ("builtins", "types", "abc") and value.__qualname__ not in namespace
        return "user" if is_claimed else writer
    return writer


@functools.lru_cache(maxsize=4096)
def is_open(cls: type) -> bool:
    """Return whether the attributes of a class's instances are places."""
    if issubclass(cls, (*_OPEN_STANDARD_TYPES, torch.nn.Module, types.FunctionType)):
        return True
    # An enum's member is a constant that the whole process shares, so the numbers in it must not become state.
    if issubclass(cls, (type, types.ModuleType, enum.Enum)):
        return False
    module = str(cls.__module__)
    package = module.partition(".")[0]
    if package == "trainhlo" and cls.__bases__ != (object,):  # such as our subclass of a library's trainer
        return any(author(base) != "framework" and is_open(base) for base in cls.__mro__[1:])
    if author(cls) == "framework":
        return package == "torch" and not module.startswith(_CLOSED_IN_TORCH)
    return author(cls) == "user" or package not in _CLOSED_PACKAGES


class Contents:
    """Lists the places of any object.

    The globals of a function and the attributes of a class are listed at once for the user's own code, and for the
    package of a step. For other installed code that would be too much, so `installed.py` adds what turns out to matter,
    by its id, to `also`. With `everywhere`, all classes and modules are entered.
    """

    def __init__(self, steps: Iterable[Callable[..., Any]], also: Collection[int], everywhere: bool = False) -> None:
        self._homes = {(getattr(inspect.unwrap(step), "__module__", None) or "").partition(".")[0] for step in steps}
        self._also, self._everywhere = also, everywhere

    def is_entered(self, value: Any, anywhere: bool = False) -> bool:
        """Return whether a function's globals, or the attributes of a class or a module, are places."""
        if id(value) in self._also:
            return True
        if self._everywhere and isinstance(value, types.FunctionType):
            return False
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        package, written = str(name).partition(".")[0], author(value)
        is_wanted = package in self._homes or ((anywhere or self._everywhere) and package not in _CLOSED_PACKAGES)
        return written == "user" or (written == "package" and is_wanted)

    def of(self, place: Place) -> list[Place]:
        """List the places in the object that was found at `place`."""
        if isinstance(place.value, torch_private.FakeTensor):
            return []
        kind: Any = type(place.value)
        return [*self._by_type(place), *(self._attributes(place) if is_open(kind) else _added_attributes(place))]

    def _by_type(self, place: Place) -> Iterator[Place]:
        value = place.value
        # Containers are copied in one call, since another thread may be changing them.
        if isinstance(value, dict):
            pairs = list(dict_class(value).items(value))
            for position in _positions([item for _, item in pairs]):
                key, item = pairs[position]
                yield Place(place, Via.ITEM, str(key if isinstance(key, (str, int)) else position), item, key)
                if not shows_value(key) and not isinstance(key, torch.Tensor):
                    yield Place(place, Via.INSIDE, f"key{position}", key)
        elif isinstance(value, SEQUENCES):
            items, via = list(value), Via.ELEMENT if isinstance(value, tuple) else Via.ITEM
            yield from (Place(place, via, str(index), items[index], index) for index in _positions(items))
        elif isinstance(value, types.FunctionType):
            yield from self._variables(place)
        elif isinstance(value, types.MethodType):
            yield Place(place, Via.ARGUMENT, "self", value.__self__)
            yield Place(place, Via.ARGUMENT, "method", value.__func__)
        elif isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
            if not isinstance(value.__self__, types.ModuleType):
                yield Place(place, Via.INSIDE, "__self__", value.__self__)
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield Place(place, Via.ARGUMENT, "method", value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, functools.partial):
            yield from (Place(place, Via.ARGUMENT, name, item) for name, item in _bound_arguments(value))
        elif isinstance(value, type):
            for name, item in list(vars(value).items()) if self.is_entered(value) else ():
                if not name.startswith("__") or isinstance(item, types.FunctionType):
                    yield Place(place, Via.ATTRIBUTE, name, item)
        elif isinstance(value, torch.Tensor):
            hooks = torch_private.gradient_hooks(value).items()
            yield from (Place(place, Via.INSIDE, name, hook or None) for name, hook in hooks)
        else:
            yield from _inside(place)

    def _attributes(self, place: Place) -> Iterator[Place]:
        value = place.value
        stores = torch_private.module_stores(value) if isinstance(value, torch.nn.Module) else ()
        for store in (*stores, instance_dict(value), slot_values(value)):
            for name, item in list(store.items()):
                is_graph_constant = isinstance(value, torch.fx.GraphModule) and name.startswith("_tensor_constant")
                if not is_graph_constant and not any(item is other for other in stores):
                    yield Place(place, Via.ATTRIBUTE, name, item)
        yield from (Place(place, Via.CLASS, cls.__name__, cls) for cls in type(value).__mro__ if self.is_entered(cls))

    def _variables(self, place: Place) -> Iterator[Place]:
        function, code = place.value, place.value.__code__
        for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            yield Place(place, Via.CELL, name, cell_value(cell), position)
        defaults = reversed(list(enumerate(function.__defaults__ or ())))
        for name, (position, item) in zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False):
            yield Place(place, Via.DEFAULT, name, item, position)
        yield from (Place(place, Via.DEFAULT, name, item) for name, item in (function.__kwdefaults__ or {}).items())
        for module, namespace, names in self._namespaces(function) if self.is_entered(function) else ():
            for name in (name for name in names if name in namespace):
                yield Place(place, Via.GLOBAL, f"{module}.{name}" if module else name, namespace[name], module)

    def _namespaces(self, function: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], tuple[str, ...]]]:
        """Yield (module's name, namespace, names) for the globals that a function may use. Its own has ""."""
        global_names, all_names = names_in(function.__code__)
        yield "", function.__globals__, global_names
        pending = [space.get(name) for space in (function.__globals__, sys.modules) for name in all_names]
        pending += [cell_value(cell) for cell in function.__closure__ or ()]
        seen: set[int] = set()
        while pending:
            module: Any = pending.pop()
            is_module = issubclass(type(module), types.ModuleType) and sys.modules.get(module.__name__) is module
            if not is_module or id(module) in seen:
                continue
            seen.add(id(module))
            if self.is_entered(module, anywhere=id(function) in self._also):
                yield module.__name__, vars(module), all_names
                pending += [vars(module).get(name) for name in all_names]
            elif id(function) in self._also:  # a number or a flag may be kept even on a module of Python's
                yield (
                    module.__name__,
                    vars(module),
                    tuple(name for name in all_names if is_plain(vars(module).get(name))),
                )


def _added_attributes(place: Place) -> Iterator[Place]:
    """Yield what a step may keep on an object that is otherwise closed, such as a logger or a module of settings."""
    value = place.value
    kind: Any = type(value)
    is_unlisted = kind is types.ModuleType and sys.modules.get(value.__name__) is not value
    if is_unlisted or not issubclass(kind, (type, types.ModuleType, enum.Enum)):
        for name, item in list(instance_dict(value).items()):
            is_added = isinstance(item, (int, float, SymbolicNumber, torch.Tensor)) and name not in _own_names(kind)
            if not name.startswith("_") and (is_added or is_unlisted):
                yield Place(place, Via.ATTRIBUTE, name, item)


@functools.lru_cache(maxsize=4096)
def _own_names(cls: type) -> frozenset[str]:
    methods = (item for base in cls.__mro__ for item in vars(base).values() if isinstance(item, types.FunctionType))
    return frozenset(name for method in methods for name in method.__code__.co_names)


def _positions(items: list[Any]) -> Iterable[int]:
    """Return the positions of the items that get a place. The summary of their container has the others."""
    unusual = unusual_types(items[MAX_ITEMS:])
    later = (index for index in range(MAX_ITEMS, len(items)) if type(items[index]) in unusual)
    return itertools.chain(range(min(len(items), MAX_ITEMS)), later if unusual else ())


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that a function and its inner functions use, and all the names that they use."""
    global_names = [
        instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")
    ]
    all_names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            global_names += names_in(inner)[0]
            all_names += names_in(inner)[1]
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))


def _bound_arguments(value: functools.partial[Any]) -> Iterator[tuple[str, Any]]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        names = list(inspect.signature(value.func).parameters)
    for position, item in enumerate(value.args):
        yield names[position] if position < len(names) else f"arg{position}", item
    yield from value.keywords.items()
    yield "function", value.func


def _inside(place: Place) -> Iterator[Place]:
    """Yield what the built-in types hold that have neither items nor attributes for it."""
    value, parts, is_hidden = place.value, dict[str, Any](), False
    if isinstance(value, (set, frozenset)) or (isinstance(value, np.ndarray) and value.dtype == object):
        members = list(value.flat if isinstance(value, np.ndarray) else value)
        unusual = unusual_types(members)
        parts = {str(index): member for index, member in enumerate(members) if type(member) in unusual}
    elif isinstance(value, slice):
        parts = {"start": value.start, "stop": value.stop, "step": value.step}
    elif isinstance(value, types.GeneratorType) and value.gi_frame is not None:
        parts = {"position": value.gi_frame.f_lasti, **value.gi_frame.f_locals}
    elif is_builtin_iterator(value):
        parts = {str(index): part for index, part in enumerate(gc.get_referents(value)) if isinstance(part, Iterator)}
    elif isinstance(value, types.MappingProxyType):
        parts, is_hidden = {"mapping": gc.get_referents(value)[0]}, True
    elif isinstance(value, contextvars.ContextVar):
        with contextlib.suppress(LookupError):
            parts, is_hidden = {"value": value.get()}, True
    elif isinstance(value, CACHED_FUNCTION):
        yield Place(place, Via.ARGUMENT, "function", value.__wrapped__, is_hidden=True)
        parts, is_hidden = {f"result{index}": result for index, result in enumerate(_results(value))}, True
    yield from (Place(place, Via.INSIDE, name, part, is_hidden=is_hidden) for name, part in parts.items())


def is_builtin_iterator(value: Any) -> bool:
    """Return whether a value is an iterator that is written in C. A file counts if it can only be read."""
    if not isinstance(getattr(type(value), "__next__", None), types.WrapperDescriptorType):
        return False
    return not isinstance(value, io.IOBase) or (not value.closed and not value.writable())


def _results(function: Any) -> list[Any]:
    """List the results in a function's cache that could be changed in place. The cache itself may grow freely."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    # The table of keys is the last dict among them. A bounded cache shows its results before that.
    table = next((part for part in reversed(parts) if type(part) is dict), {})
    is_bounded = function.cache_parameters()["maxsize"] is not None
    results = [part for part in parts if part is not table] if is_bounded else list(table.values())
    fixed = (type, types.FunctionType, tuple, torch.Tensor)
    changeable = (
        result for result in results if not (is_plain(result) or isinstance(result, fixed) or type(result) is object)
    )
    return sorted(itertools.islice(changeable, MAX_ITEMS), key=id)
