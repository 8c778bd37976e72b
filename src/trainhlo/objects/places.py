"""Reads and writes the places that a heap walk finds: attributes, items, and the variables of functions."""

from __future__ import annotations

import collections
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.objects.links import UNSET, Link, Via, cell_value, instance_dict, slot_values
from trainhlo.objects.walk import Found

_MOVABLE = (Via.ATTRIBUTE, Via.ITEM, Via.CELL, Via.GLOBAL)
_SEQUENCES = (list, tuple, collections.deque)


def _store(holder: Any, link: Link) -> tuple[Any, Any] | None:
    """Return the dict that holds a link's value, and its key there. A class's own `__setattr__` is thus not run."""
    if link.via is Via.GLOBAL:
        return vars(sys.modules[link.key]) if link.key else holder.__globals__, link.label.rpartition(".")[2]
    if link.via is Via.ITEM:
        return (holder, link.key) if isinstance(holder, dict) else None
    if link.via is not Via.ATTRIBUTE or isinstance(holder, type) or link.label in slot_values(holder):
        return None
    if isinstance(holder, torch.Tensor) and link.label == "grad":
        return None
    stores = torch_private.module_stores(holder) if isinstance(holder, torch.nn.Module) else ()
    return next((each for each in stores if link.label in each), instance_dict(holder)), link.label


def fetch(holder: Any, link: Link) -> Any:
    """Return what `holder` has now where `link` was found, or `UNSET`."""
    if link.via not in _MOVABLE:
        return link.value
    if link.via is Via.CELL:
        return cell_value(holder.__closure__[link.key])
    if store := _store(holder, link):
        # `self.count += 1` starts from the class's number.
        inherited = getattr(type(holder), link.label, None) if link.via is Via.ATTRIBUTE else None
        return dict.get(*store, inherited if isinstance(inherited, numbers.Real) else UNSET)
    if link.via is Via.ATTRIBUTE:
        return getattr(holder, link.label, UNSET)
    return holder[link.key] if isinstance(holder, _SEQUENCES) and link.key in range(len(holder)) else UNSET


def can_assign(holder: Any, link: Link) -> bool:
    return link.via in _MOVABLE and not (link.via is Via.ITEM and isinstance(holder, tuple))


def assign(holder: Any, link: Link, value: Any) -> None:
    """Put a value where `link` was found or, for `UNSET`, remove what is there. A list grows and shrinks at its end."""
    if link.via is Via.CELL:
        cell = holder.__closure__[link.key]
        delattr(cell, "cell_contents") if value is UNSET else setattr(cell, "cell_contents", value)
    elif store := _store(holder, link):
        base: Any = collections.OrderedDict if isinstance(store[0], collections.OrderedDict) else dict
        base.pop(*store, None) if value is UNSET else base.__setitem__(*store, value)
    elif link.via is Via.ATTRIBUTE:
        base = type if isinstance(holder, type) else object
        base.__delattr__(holder, link.label) if value is UNSET else base.__setattr__(holder, link.label, value)
    elif value is UNSET:
        holder.pop()
    elif link.key == len(holder):
        holder.append(value)
    else:
        holder[link.key] = value


@dataclass(frozen=True)
class Address:
    """The way from an object to a place. It is followed anew each time, since what lies between may be replaced."""

    root: Any
    links: tuple[Link, ...]

    @classmethod
    def of(cls, found: Found) -> Address | None:
        """Return the address of what a walk has found, or None if nothing can be put there."""
        *inner, root = found.lineage()
        named = next((each for each in inner if each.parent and not isinstance(each.parent.value, tuple)), None)
        if found.is_hidden or named is None or named.link.via not in _MOVABLE:
            return None
        if any(each.link.via is Via.INSIDE and each.link.label != "__self__" for each in inner):
            return None
        links = (each.link._replace(value=None) if each.link.via in _MOVABLE else each.link for each in inner[::-1])
        return cls(root.value, tuple(links))

    @property
    def parent(self) -> Address:
        return Address(self.root, self.links[:-1])

    def place(self) -> Any:
        """Return a key that is equal for addresses that lead to one place now, as two closures' variable may be."""
        holder, link = self.parent.get(), self.links[-1]
        if holder is None or holder is UNSET:
            return self.parent.place(), link.label
        if link.via is Via.CELL:
            return id(holder.__closure__[link.key])
        if isinstance(holder, tuple):  # equal tuples may be one object
            return self.parent.place(), link.key
        store = _store(holder, link)
        return (id(store[0]), store[1]) if store else (id(holder), link.label)

    def get(self) -> Any:
        """Return what is there, or `UNSET` if the way ends before."""
        value = self.root
        for link in self.links:
            if value is UNSET or value is None:
                return UNSET
            value = fetch(value, link)
        return value

    def set(self, value: Any) -> None:
        """Put a value there. A tuple on the way is replaced by a new one."""
        holder, link = self.parent.get(), self.links[-1]
        if can_assign(holder, link):
            assign(holder, link, value)
        else:
            items = [*holder[: link.key], value, *holder[link.key + 1 :]]
            self.parent.set(getattr(type(holder), "_make", type(holder))(items))
