"""Finds the Python objects that a step can reach, and tells what has changed among them."""

from __future__ import annotations

import collections
import mmap
import operator
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.objects.contents import Contents
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.summaries import CONTAINERS, is_plain, shows_value, summary
from trainhlo.objects.usage import Usage

_BULK = 256  # items under one name, past which they are walked only if the step uses that name
_GENERATORS = {"random": random, "numpy.random": np.random}


class Change(NamedTuple):
    """A place as it was and as it is. One of the two is None if it did not exist."""

    old: Place | None
    new: Place | None

    @property
    def place(self) -> Place:
        return self.new or self.old  # type: ignore[return-value]

    @property
    def before(self) -> Any:
        return self.old.stored if self.old else UNSET

    @property
    def after(self) -> Any:
        return self.new.stored if self.new else UNSET


class Walk:
    """A record of all that some roots lead to, through variables, attributes and items. `walk` makes one.

    Attributes:
        objects: The first place of each object.
        places: Every place by its path, to which a prime is added if it is taken.
        children: The places in each object, by its id.
    """

    def __init__(self, contents: Contents, usage: Usage) -> None:
        self.contents, self.usage = contents, usage
        self.roots: list[Place] = []
        self.objects: list[Place] = []
        self.places: dict[str, Place] = {}
        self.children: dict[int, list[Place]] = {}
        self._paths: dict[int, str] = {}
        self._items: collections.Counter[str] = collections.Counter()

    def extend(self, *groups: Sequence[Place], without: Walk | None = None) -> Walk:
        """Walk from each group of roots in turn, breadth first, so that an object gets the shortest early path."""
        hidden: list[Place] = []
        for roots in groups:
            self.roots += roots
            self._visit(roots, hidden, without)
        self._visit(hidden, None, without)  # last, so that what has an open path gets that one
        return self

    def _visit(self, roots: Iterable[Place], postponed: list[Place] | None, without: Walk | None) -> None:
        pending = collections.deque(roots)
        while pending:
            place = pending.popleft()
            value, path = place.value, place.path
            if place.is_hidden and postponed is not None:
                postponed.append(place)
                continue
            while path in self.places:
                path += "'"
            self.places[path] = place
            if is_plain(value):
                place.summary = summary(value)
            elif id(value) in self._paths:
                is_value = isinstance(value, (torch.Tensor, tuple))
                place.summary = summary(value) if is_value else ("same as", self._paths[id(value)])
            elif without is not None and without.has_entered(value):
                place.summary = None
            elif self._is_skipped(place):
                place.summary = type(value), _size(value)
            else:
                place.summary, self._paths[id(value)] = summary(value), path
                self.objects.append(place)
                if type(value) is operator.attrgetter:  # it holds names that no code has
                    self.usage.add_attributes(re.findall(r"\w+", repr(value)))
                self.children[id(value)] = self.contents.of(place)
                pending += self.children[id(value)]

    def _is_skipped(self, place: Place) -> bool:
        """Leave out bulky data, such as a data set, for as long as the step is not seen to use it."""
        value = place.value
        if (
            not isinstance(value, (*CONTAINERS, set, frozenset, np.ndarray, mmap.mmap))
            and value is not torch.default_generator
        ):
            return False
        named = next(ancestor for ancestor in place.lineage() if not ancestor.is_item)
        if named.parent is None:
            return False
        if value is torch.default_generator:
            self.usage.note_generator(named)
            return False
        size = _size(value)
        if size <= 8 and named is place:  # such as a layer's strides, which a large model has many of
            return False
        self._items[named.label] += size
        return self._items[named.label] > _BULK and self.usage.skip(named)

    def has_entered(self, value: Any) -> bool:
        return id(value) in self.children and (not isinstance(value, type) or self.contents.is_entered(value))

    def place_of(self, value: Any) -> Place | None:
        """Return the first place of an object."""
        return self.places.get(self._paths.get(id(value), UNSET))

    def tensors(self) -> list[Place]:
        return [place for place in self.objects if isinstance(place.value, torch.Tensor)]

    def array_memory(self) -> dict[str, range]:
        """Return the addresses of each NumPy array by its path. A tensor may share that memory."""
        arrays = (place for place in self.objects if isinstance(place.value, np.ndarray))
        return {place.path: range(*np.lib.array_utils.byte_bounds(place.value)) for place in arrays}

    def used_by_the_step(self) -> set[Place] | None:
        """Return the places that the step may have changed, or None if there is no other thread to change any."""
        if not self.usage.has_other_threads or self.usage.handed_over_at is not None:
            return None
        draws = self.usage.names("random")
        pending = [root for root in self.roots if draws or root.label not in _GENERATORS]
        places, entered = set(pending), set()
        while pending:
            if id(holder := pending.pop().value) not in entered:
                entered.add(id(holder))
                used = list(filter(self.usage.touches, self.children.get(id(holder), ())))
                places.update(used)
                pending += used
        return places

    def changes_in(self, holder: Place) -> Iterator[Change]:
        """Compare one of the `objects` with itself as it is now. Yield each place that holds another object."""
        old, new = self.children[id(holder.value)], self.contents.of(holder)
        if len(old) != len(new) or any(
            a.stored is not b.stored or a.label != b.label for a, b in zip(old, new, strict=True)
        ):
            before, after = ({_slot(place): place for place in places} for places in (old, new))
            changes = (Change(before.get(slot), after.get(slot)) for slot in before | after)
            yield from (change for change in changes if not is_same(change.before, change.after))


def _size(value: Any) -> int:
    """Count a container's items, or the kilobytes of plain memory."""
    if isinstance(value, mmap.mmap):
        return 0 if value.closed else len(value) // 1024
    return value.nbytes // 1024 if isinstance(value, np.ndarray) else len(value)


def _slot(place: Place) -> Any:
    if place.via is not Via.ITEM:
        return place.via, place.label
    return place.via, repr(place.key) if shows_value(place.key) else id(place.key)


def is_same(first: Any, second: Any) -> bool:
    """Return whether two values are one object, or equal plain values of one type."""
    if first is second:
        return True
    return type(first) is type(second) and is_plain(first) and summary(first) == summary(second) != "number"


def process_roots() -> list[Place]:
    """List what every step can reach without a variable."""
    return [Place.root(name, value) for name, value in (*_GENERATORS.items(), ("os.environ", os.environ))]


def diff(before: Walk, after: Walk) -> list[Change]:
    """Compare two walks path by path. List the places at which the step has made their summaries differ."""
    pairs = (Change(before.places.get(path), after.places.get(path)) for path in before.places | after.places)
    changes = [pair for pair in pairs if not pair.old or not pair.new or pair.old.summary != pair.new.summary]
    if not changes or (used := after.used_by_the_step()) is None:
        return changes
    used |= before.used_by_the_step() or set()
    values = {id(place.value) for place in used if not is_plain(place.value)}
    return [pair for pair in changes if any(place in used or (place and id(place.value) in values) for place in pair)]
