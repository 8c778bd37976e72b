"""Defines `Route`: the way to a place, without the objects on it. So a program keeps no model alive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.objects.contents import Contents
from trainhlo.objects.place import FIXED, UNSET, Place, Via


@dataclass(frozen=True)
class Route:
    """One link, from the route of its holder. The first is a root: the step function, or an object in `state=`."""

    parent: Route | None
    via: Via
    label: str = field(compare=False)
    key: Any  # as in `Place`, but a route for a key that is a tensor; the `id` for a root
    path: str = field(compare=False)
    name: str = ""  # the label, unless it only counts the items of a dict
    root: Any = field(default=None, compare=False)

    @classmethod
    def to(cls, place: Place, place_of: Callable[[Any], Place | None]) -> Route:
        """Return the route to a place. `place_of` finds a tensor that is a key on the way."""
        if place.parent is None:
            return cls(None, place.via, place.label, id(place.value), place.path, root=place.value)
        key = place.key
        if isinstance(key, torch.Tensor) and (home := place_of(key)):
            key = cls.to(home, place_of)
        name = "" if place.is_item else place.label
        return cls(cls.to(place.parent, place_of), place.via, place.label, key, place.path, name)

    def attribute(self, name: str) -> Route:
        return Route(self, Via.ATTRIBUTE, name, None, f"{self.path}.{name}", name)

    def follow(self, contents: Contents) -> Place:
        """Return the place that it leads to now. Its value is `UNSET` if the way ends early."""
        if self.parent is None:
            return Place.root(self.label, self.root)
        parent = self.parent.follow(contents)
        key = self.key.follow(contents).value if isinstance(self.key, Route) else self.key
        if self.via in FIXED:
            same = (place for place in contents.of(parent) if (place.via, place.label) == (self.via, self.label))
            return next(same, Place(parent, self.via, self.label, UNSET))
        if self.label == "grad" and not getattr(parent.value, "is_leaf", True):  # to ask would warn
            return Place(parent, self.via, self.label, UNSET)
        try:
            value = Place(parent, self.via, self.label, None, key).read(parent.value) if _is_there(parent) else UNSET
        except (AttributeError, LookupError, TypeError):  # the holder is of another kind now
            value = UNSET
        return Place(parent, self.via, self.label, value, key)


def _is_there(place: Place) -> bool:
    return place.value is not None and place.value is not UNSET


def spot(place: Place) -> Any:
    """Return a key that is equal for all ways to one place. Equal tuples may be one object, so they do not count."""
    if place.parent is None:
        return id(place.value)
    if place.via is Via.ELEMENT or not _is_there(place.parent):
        return spot(place.parent), place.label
    try:
        return place.location_as_found()
    except (AttributeError, LookupError, TypeError):
        return spot(place.parent), place.label


def getter(place: Place) -> Callable[[], Any]:
    """Return a quick `place.get` for a shortened place."""
    if place.parent is None:
        return place.get
    if place.via is Via.ELEMENT:
        outer, index = getter(place.parent), place.key
        return lambda: items[index] if type(items := outer()) is tuple and index < len(items) else place.get()
    is_in_dict = place.via is Via.ITEM and place.parent.parent is None and isinstance(place.holder, dict)
    return functools.partial(dict.get, place.holder, place.key, UNSET) if is_in_dict else place.get


def shortened(place: Place, may_change: Callable[[Place], bool]) -> Place:
    """Return the same place with a way that begins at the last holder which stays, so that it is quick to follow."""
    if place.parent is None:
        return place
    is_moving = may_change(place.parent) or place.via is Via.ELEMENT
    parent = shortened(place.parent, may_change) if is_moving else Place.root("", place.holder)
    return Place(parent, place.via, place.label, place.value if place.via in FIXED else None, place.key)
