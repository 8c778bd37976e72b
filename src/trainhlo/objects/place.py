"""Defines `Place`: where a Python value is kept, and the way to it. State, guards, undoing and branches all use it."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import numbers
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainhlo.aten import torch_private

UNSET = "<unset>"  # the value of a place that has none
SEQUENCES = (list, tuple, collections.deque)


class Via(enum.Enum):
    """How an object holds a value."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    ELEMENT = enum.auto()  # of a tuple, or of a list that is likewise replaced as a whole
    CELL = enum.auto()  # of a function's closure
    GLOBAL = enum.auto()  # of a function, or of a module that it uses
    DEFAULT = enum.auto()  # of a function's parameter
    CLASS = enum.auto()
    ARGUMENT = enum.auto()  # what a method or a partial has bound
    INSIDE = enum.auto()  # in a generator, a set, a cache or the like


FIXED = (Via.CLASS, Via.ARGUMENT, Via.INSIDE)
_NAMED_ALONE = (Via.CELL, Via.GLOBAL, Via.DEFAULT, Via.CLASS, Via.ARGUMENT)


class Place:
    """A variable, an attribute or an item, with the chain of places that leads to it from a root.

    Attributes:
        label: Its part of the path.
        key: An item's key, a cell's or a default's position, or the name of a global's module.
        stored: What was there when it was found.
        value: The same, or what that refers to if it is a weak reference.
        path: Its dotted name, such as `trainer.model.fc`.
        is_hidden: Whether it is behind a weak reference or in a cache. Such a place is watched, but never state.
        summary: Set by a walk; see `contents.summary`.
    """

    __slots__ = ("is_hidden", "key", "label", "parent", "path", "stored", "summary", "value", "via")
    summary: Any

    def __init__(
        self, parent: Place | None, via: Via, label: str, value: Any, key: Any = None, is_hidden: bool = False
    ) -> None:
        self.parent, self.via, self.label, self.key = parent, via, label, key
        self.stored, self.value = value, strong(value)
        self.path: str = f"{parent.path}.{label}" if parent and parent.path and via not in _NAMED_ALONE else label
        self.is_hidden: bool = is_hidden or self.value is not value or (parent is not None and parent.is_hidden)

    @classmethod
    def root(cls, name: str, value: Any) -> Place:
        return cls(None, Via.ARGUMENT, name, value)

    @classmethod
    def item(cls, container: Any, key: Any) -> Place:
        return cls(cls.root("", container), Via.ITEM, "", None, key)

    @property
    def holder(self) -> Any:
        """The object that it was found in."""
        return self.parent and self.parent.value

    @property
    def is_item(self) -> bool:
        return self.via is Via.ITEM or self.via is Via.ELEMENT

    @property
    def name(self) -> str:
        """Its own variable's or attribute's name, followed by its keys."""
        return f"{self.parent.name}.{self.label}" if self.is_item and self.parent and self.parent.path else self.label

    @property
    def can_assign(self) -> bool:
        """Whether `assign` can change it."""
        return self.via not in FIXED and self.via is not Via.ELEMENT

    @property
    def can_set(self) -> bool:
        """Whether `set` can change it."""
        return self.can_assign or (self.via is Via.ELEMENT and self.parent is not None and self.parent.can_set)

    def lineage(self) -> Iterator[Place]:
        """Yield it and the places that lead to it, back to the root."""
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent

    def without_values(self) -> Place:
        """Return a copy that keeps alive only what cannot be looked up again."""
        value = self.value if self.via in FIXED else None
        return Place(self.parent and self.parent.without_values(), self.via, self.label, value, self.key)

    def location(self) -> Any:
        """Return a key that is equal for all ways that now lead here, as two closures' may."""
        holder = self.parent.get() if self.parent else None
        if self.parent and (holder is None or holder is UNSET or self.via is Via.ELEMENT):  # equal tuples may be one
            return self.parent.location(), self.label
        return self._location_in(holder)

    def location_as_found(self) -> Any:
        return self._location_in(self.holder)

    def _location_in(self, holder: Any) -> Any:
        if self.via is Via.CELL:
            return id(holder.__closure__[self.key])
        return (id(store[0]), store[1]) if (store := self._store(holder)) else (id(holder), self.label)

    def get(self) -> Any:
        """Follow the way anew, since what lies on it may be replaced. Return what is there now, or `UNSET`."""
        if self.parent is None:
            return self.value
        holder = self.parent.get()
        return UNSET if holder is UNSET or holder is None else self.read(holder)

    def set(self, value: Any) -> None:
        """Follow the way anew, and put a value there. A tuple on the way is replaced by a new one."""
        assert self.parent is not None
        holder = self.parent.get()
        if self.via is Via.ELEMENT:
            items = [*holder[: self.key], value, *holder[self.key + 1 :]]
            self.parent.set(getattr(type(holder), "_make", type(holder))(items))
        else:
            self._write(holder, value)

    def assign(self, value: Any) -> None:
        """Put a value into the `holder` or, for `UNSET`, remove what is there. A list grows and shrinks at its end."""
        self._write(self.holder, value)

    def read(self, holder: Any) -> Any:
        """Return what this place holds in an object, or `UNSET`."""
        if self.via in FIXED:
            return self.value
        if self.via is Via.CELL:
            return cell_value(holder.__closure__[self.key])
        if store := self._store(holder):
            # `self.count += 1` starts from the class's number.
            inherited = getattr(type(holder), self.label, None) if self.via is Via.ATTRIBUTE else None
            return dict.get(*store, inherited if isinstance(inherited, numbers.Real) else UNSET)
        if self.via is Via.ATTRIBUTE:
            return getattr(holder, self.label, UNSET)
        try:
            return (holder.__defaults__ if self.via is Via.DEFAULT else holder)[self.key]
        except (LookupError, TypeError):
            return UNSET

    def reader(self) -> tuple[Callable[[Any, Any], Any], Any, Any] | None:
        """Return a quick function and two arguments with which it reads this place, if that can change.

        The function may raise once the place is gone.
        """
        holder = self.holder
        if self.via in FIXED:
            return None
        if self.via is Via.CELL:
            return getattr, holder.__closure__[self.key], "cell_contents"
        if store := self._store(holder):
            return dict.get, *store
        if self.via is Via.ATTRIBUTE:
            return (
                (operator.getitem, vars(holder), self.label)
                if isinstance(holder, type)
                else (getattr, holder, self.label)
            )
        return (Place.read, self, holder) if self.via is Via.DEFAULT else (operator.getitem, holder, self.key)

    def _write(self, holder: Any, value: Any) -> None:
        if self.via is Via.CELL:
            cell = holder.__closure__[self.key]
            delattr(cell, "cell_contents") if value is UNSET else setattr(cell, "cell_contents", value)
        elif store := self._store(holder):
            base = dict_class(store[0])
            base.pop(*store, None) if value is UNSET else base.__setitem__(*store, value)
        elif self.via is Via.ATTRIBUTE:
            base = type if isinstance(holder, type) else object
            base.__delattr__(holder, self.label) if value is UNSET else base.__setattr__(holder, self.label, value)
        elif self.via is Via.DEFAULT:
            holder.__defaults__ = (*holder.__defaults__[: self.key], value, *holder.__defaults__[self.key + 1 :])
        elif value is UNSET:
            holder.pop()
        elif isinstance(holder, SEQUENCES) and self.key == len(holder):
            holder.append(value)  # type: ignore[union-attr]
        else:
            holder[self.key] = value

    def _store(self, holder: Any) -> tuple[Any, Any] | None:
        """Return the dict that has the value, and its key there. A class's own `__setattr__` is thus not run."""
        if self.via is Via.ITEM:
            return (holder, self.key) if isinstance(holder, dict) else None
        if self.via is Via.GLOBAL:
            return vars(sys.modules[self.key]) if self.key else holder.__globals__, self.label.rpartition(".")[2]
        if self.via is Via.DEFAULT:
            return (holder.__kwdefaults__, self.label) if self.key is None else None
        if self.via is not Via.ATTRIBUTE or isinstance(holder, type) or self.label in _slots(holder):
            return None
        if isinstance(holder, torch.Tensor) and self.label in ("grad", "requires_grad"):
            return None
        stores = torch_private.module_stores(holder) if isinstance(holder, torch.nn.Module) else ()
        return next((store for store in stores if self.label in store), instance_dict(holder)), self.label


def strong(value: Any) -> Any:
    """Return what a weak reference or proxy refers to, or None if that is gone. Return anything else as it is."""
    if type(value) in weakref.ProxyTypes:
        try:
            return value.__reduce_ex__.__self__
        except (ReferenceError, AttributeError):
            return None
    return value() if issubclass(type(value), weakref.ref) else value


def dict_class(mapping: dict[Any, Any]) -> Any:
    """Return the built-in class that knows a dict's order. A subclass's own methods may do more than they say."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        attributes = vars(value) if isinstance(value, threading.local) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _slots(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    return _slots_of_class(cls)


@functools.lru_cache(maxsize=4096)
def _slots_of_class(cls: type) -> dict[str, Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def slot_values(value: Any) -> dict[str, Any]:
    values = {}
    for name, member in _slots(value).items():
        with contextlib.suppress(AttributeError):
            values[name] = member.__get__(value)
    return values
