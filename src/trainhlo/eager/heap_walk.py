"""Finds the Python objects that a step can reach, and tells whether they have changed between two walks."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import datetime
import dis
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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.aten.source import written_by

# A data set in a list must not make export slow. Past this, only a container's length is watched.
MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 2**26
UNSET = "<unset>"  # the value of a variable that has none
_PLAIN = (type(None), numbers.Number, str, bytes, range, datetime.date, datetime.timedelta, torch.dtype, np.generic)
_CLOSED_PACKAGES = ("jax", "jaxlib", "sympy", "_pytest", "pluggy", "numpy", "torch.fx.graph", "torch._", "trainhlo.")
_OPEN_STANDARD_TYPES: tuple[type, ...] = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
)
_OPEN_STANDARD_TYPES += (collections.ChainMap, queue.Queue, threading.local)


@dataclass(slots=True)
class Found:
    """One object that a walk has reached, and the way to it, such as `trainer.model.fc`."""

    value: Any
    path: str
    key: str  # its own variable or attribute name
    parent: Found | None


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
    """Return something comparable that changes when the value itself does. Its children are not looked at."""
    if isinstance(value, SymbolicNumber):
        return "number"
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, torch.Tensor):
        is_fake = isinstance(value, torch_private.FakeTensor)
        return ("tensor", tuple(value.shape)) if is_fake else ("tensor", id(value), value.requires_grad)
    if isinstance(value, np.ndarray):
        sample = value.flat[:: 1 + value.nbytes // MAX_ARRAY_BYTES]
        return value.shape, hashlib.sha256(sample.tobytes()).digest()
    if generator := generator_state(value):
        return pickle.dumps(generator[0])
    if isinstance(value, (set, frozenset, bytearray)):
        return frozenset(value) if isinstance(value, (set, frozenset)) else bytes(value)
    if isinstance(value, (dict, list, tuple, collections.deque)):
        return type(value), len(value)
    if isinstance(value, (itertools.count, array.array)):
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


class HeapWalk:
    """A record of all that a step function reaches through variables, attributes and items.

    The walk happens once, in the constructor. It starts from the objects `declared` in `state=`, so that those give the
    paths.
    """

    def __init__(self, step_fn: Callable[..., Any], declared: Mapping[str, Any]) -> None:
        self._home = (getattr(inspect.unwrap(step_fn), "__module__", None) or "").partition(".")[0]
        self._bound = getattr(step_fn, "__self__", step_fn)
        self.found: list[Found] = []
        self.places: dict[str, tuple[Any, Found]] = {}  # path -> (summary, what is there)
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's functions
        self._paths: dict[int, str] = {}
        roots: list[Mapping[str, Any]] = [
            declared,
            {"": self._bound, "step_fn": step_fn, "random": random, "numpy.random": np.random},
        ]
        roots.append({"os.environ": os.environ})
        for root in roots:
            self._walk([Found(value, name, name, None) for name, value in root.items()])

    def _walk(self, roots: list[Found]) -> None:
        pending = collections.deque(roots)
        while pending:
            found = pending.popleft()
            value, path = found.value, found.path
            while path in self.places:
                path += "'"
            is_leaf = isinstance(value, (SymbolicNumber, *_PLAIN))
            first_path = None if is_leaf or isinstance(value, (torch.Tensor, tuple)) else self._paths.get(id(value))
            self.places[path] = (("same as", first_path) if first_path is not None else summary(value), found)
            if is_leaf or id(value) in self._paths:
                continue
            self._paths[id(value)] = path
            self.found.append(found)
            for style, label, child in self.children(value):
                bare = style == "variable" or not found.path
                key = label if bare or style == "attribute" else f"{found.key}.{label}"
                pending.append(Found(child, label if bare else f"{found.path}.{label}", key, found))

    def tensors(self) -> list[Found]:
        return [found for found in self.found if isinstance(found.value, torch.Tensor)]

    def array_memory(self) -> dict[str, range]:
        """Return the addresses of each NumPy array by its path. A tensor may share that memory."""
        arrays = (found for found in self.found if isinstance(found.value, np.ndarray))
        return {found.path: range(*np.lib.array_utils.byte_bounds(found.value)) for found in arrays}

    def changes(self, earlier: HeapWalk) -> list[tuple[Found | None, Found | None]]:
        """List (what `earlier` found, what this walk found) for each path at which they differ."""
        absent = (UNSET, None)
        pairs = [
            (earlier.places.get(path, absent), self.places.get(path, absent)) for path in earlier.places | self.places
        ]
        return [(old[1], new[1]) for old, new in pairs if old[0] != new[0]]

    def is_users(self, value: Any) -> bool:
        """Return whether a function, class or module is the user's code, or of the step's own package."""
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
        is_function = isinstance(value, types.FunctionType)
        file = value.__code__.co_filename if is_function else getattr(sys.modules.get(name), "__file__", None)
        if file is None:
            return name == "__main__"
        return written_by(file) == "user" or (written_by(file) == "package" and name.partition(".")[0] == self._home)

    def is_open(self, value: Any) -> bool:
        """Return whether the walk enters an object's attributes. It keeps out of libraries' internals."""
        if isinstance(value, (*_OPEN_STANDARD_TYPES, torch.nn.Module, types.FunctionType)):
            return True
        module = type(value).__module__ or ""
        if isinstance(value, (type, types.ModuleType)) or module.startswith(_CLOSED_PACKAGES):
            return False
        return module == "__main__" or module.partition(".")[0] not in sys.stdlib_module_names

    def children(self, value: Any) -> Iterator[tuple[str, str, Any]]:
        """Yield (style, label, child) for what a value holds. A style is "variable", "attribute" or "item"."""
        if isinstance(value, torch_private.FakeTensor):
            return
        if isinstance(value, dict):
            for position, (key, item) in enumerate(itertools.islice(dict.items(value), MAX_ITEMS)):
                yield "item", str(key if isinstance(key, (str, int)) else position), item
        elif isinstance(value, (list, tuple, collections.deque)):
            yield from (("item", str(i), item) for i, item in enumerate(itertools.islice(value, MAX_ITEMS)))
        elif isinstance(value, types.MethodType):
            yield from (("variable", "self", value.__self__), ("variable", "method", value.__func__))
        elif isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)) and not isinstance(
            value.__self__, types.ModuleType
        ):
            yield "attribute", "__self__", value.__self__
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield "variable", "method", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, functools.partial):
            yield from self._partial_children(value)
        elif isinstance(value, types.FunctionType):
            yield from self._function_children(value)
        elif isinstance(value, types.GeneratorType) and value.gi_frame is not None:
            yield "attribute", "position", value.gi_frame.f_lasti
            yield from (("attribute", name, item) for name, item in value.gi_frame.f_locals.items())
        elif type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
            inner = (each for each in gc.get_referents(value) if isinstance(each, Iterator))
            yield from (("item", str(i), each) for i, each in enumerate(inner))
        elif isinstance(value, type) and self.is_users(value):
            for name, item in vars(value).items():
                if not name.startswith("__") or isinstance(item, types.FunctionType):
                    yield "attribute", name, item
        elif isinstance(value, torch.Tensor):
            for name, hooks in torch_private.gradient_hooks(value).items():
                yield "attribute", name, hooks or None
        if self.is_open(value):
            yield from self._attributes(value)

    def _attributes(self, value: Any) -> Iterator[tuple[str, str, Any]]:
        stores = torch_private.module_stores(value) if isinstance(value, torch.nn.Module) else ()
        for store in (*stores, instance_dict(value), slot_values(value)):
            for name, item in list(store.items()):
                is_graph_constant = isinstance(value, torch.fx.GraphModule) and name.startswith("_tensor_constant")
                if not is_graph_constant and not any(item is each for each in stores):
                    yield "attribute", name, item
        for cls in type(value).__mro__:
            if self.is_users(cls):
                yield "variable", cls.__name__, cls

    def _partial_children(self, value: functools.partial[Any]) -> Iterator[tuple[str, str, Any]]:
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            names = list(inspect.signature(value.func).parameters)
        for position, item in enumerate(value.args):
            yield "variable", names[position] if position < len(names) else f"arg{position}", item
        yield from (("variable", name, item) for name, item in value.keywords.items())
        yield "variable", "function", value.func

    def _function_children(self, function: types.FunctionType) -> Iterator[tuple[str, str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield "variable", name, cell_value(cell)
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        yield from (("variable", name, item) for name, item in (*defaults, *(function.__kwdefaults__ or {}).items()))
        for prefix, namespace, names in self.global_names(function):
            yield from (("variable", prefix + name, namespace[name]) for name in names if name in namespace)

    def global_names(self, function: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], tuple[str, ...]]]:
        """Yield (prefix, namespace, names) for the globals that a user's function may use, in any module."""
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
            if _is_module(module) and id(module) not in seen and self.is_users(module):
                seen.add(id(module))
                yield f"{module.__name__}.", vars(module), all_names
                pending += [vars(module).get(name) for name in all_names]


def _is_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType)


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
