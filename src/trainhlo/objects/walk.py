"""Finds the Python objects that a step can reach, and tells whether they have changed between two walks."""

from __future__ import annotations

import collections
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.objects.links import CONTAINERS, UNSET, Link, Links, Via, is_plain, summary
from trainhlo.objects.usage import Usage

_BULK = 256  # items under one name, past which they are walked only if the step uses that name
_NAMED_ALONE = (Via.CELL, Via.GLOBAL, Via.CLASS, Via.ARGUMENT)


@dataclass(slots=True, eq=False)
class Found:
    """One object that a walk has reached, and the way to it, such as `trainer.model.fc`."""

    link: Link
    path: str
    key: str  # its own variable or attribute name
    parent: Found | None
    is_hidden: bool = False  # a link on the way to it is

    @property
    def value(self) -> Any:
        return self.link.value

    def lineage(self) -> Iterator[Found]:
        found: Found | None = self
        while found is not None:
            yield found
            found = found.parent


class HeapWalk:
    """A record of all that a step function reaches through variables, attributes and items.

    The walk happens once, in the constructor. It starts from the objects `declared` in `state=`, so that those give the
    paths. It leaves out bulky data, such as a data set, for as long as the step is not seen to use it. With
    `only_declared`, it goes no further than they lead.
    """

    def __init__(
        self,
        steps: Sequence[Callable[..., Any]],
        declared: Mapping[str, Any],
        usage: Usage,
        only_declared: bool = False,
    ) -> None:
        self.links = Links(steps)
        self.usage = usage
        self.found: list[Found] = []  # each object once
        self.places: dict[str, tuple[Any, Found]] = {}  # path -> (summary, what is there)
        self.held: dict[int, list[Found]] = {}  # by the id of the holder
        self._paths: dict[int, str] = {}
        self._items: collections.Counter[str] = collections.Counter()
        self._hidden: list[Found] = []
        own = [*(("", getattr(each, "__self__", each)) for each in steps), *(("step_fn", each) for each in steps)]
        self.roots = [_root(name, value) for name, value in (*declared.items(), *own)]
        self._generators = [_root("random", random), _root("numpy.random", np.random)]
        self._environment = _root("os.environ", os.environ)
        self._walk(self.roots[: len(declared)])
        if not only_declared:
            self._walk([*self.roots[len(declared) :], *self._generators])
            self._walk([self._environment])
        self._walk(self._hidden, enters_hidden=True)  # last, so that what has an open path gets that one

    def _walk(self, roots: list[Found], enters_hidden: bool = False) -> None:
        pending = collections.deque(roots)
        while pending:
            found = pending.popleft()
            value, path = found.value, found.path
            if found.is_hidden and not enters_hidden:
                self._hidden.append(found)
                continue
            while path in self.places:
                path += "'"
            if is_plain(value):
                self.places[path] = (summary(value), found)
            elif id(value) in self._paths:
                is_value = isinstance(value, (torch.Tensor, tuple))
                self.places[path] = (summary(value) if is_value else ("same as", self._paths[id(value)]), found)
            elif self._is_set_aside(found):
                size = value.size if isinstance(value, np.ndarray) else len(value)
                self.places[path] = ((type(value), size), found)
            else:
                self.places[path], self._paths[id(value)] = (summary(value), found), path
                self.found.append(found)
                self.held[id(value)] = [_child(found, link) for link in self.links.of(value)]
                pending += self.held[id(value)]

    def _is_set_aside(self, found: Found) -> bool:
        value = found.value
        if not isinstance(value, (*CONTAINERS, set, frozenset, np.ndarray)) and value is not torch.default_generator:
            return False
        named = next(each for each in found.lineage() if each.link.via is not Via.ITEM)
        if named.parent is None:
            return False
        if value is torch.default_generator:
            self.usage.note_generator(named.parent.value, named.link)
            return False
        size = value.nbytes // 1024 if isinstance(value, np.ndarray) else len(found.value)
        if size <= 8 and named is found:  # such as a layer's strides, which a large model has many of
            return False
        self._items[named.link.label] += size
        return self._items[named.link.label] > _BULK and self.usage.set_aside(named.parent.value, named.link)

    def tensors(self) -> list[Found]:
        return [found for found in self.found if isinstance(found.value, torch.Tensor)]

    def array_memory(self) -> dict[str, range]:
        """Return the addresses of each NumPy array by its path. A tensor may share that memory."""
        arrays = (found for found in self.found if isinstance(found.value, np.ndarray))
        return {found.path: range(*np.lib.array_utils.byte_bounds(found.value)) for found in arrays}

    def the_steps(self) -> set[Found] | None:
        """Return the places that the step may have changed, or None if there is no other thread to change any."""
        if not self.usage.has_company or self.usage.handed_over_at is not None:
            return None
        pending = [*self.roots, self._environment, *(self._generators if self.usage.names("random") else ())]
        places, entered = set(pending), set()
        while pending:
            if id(holder := pending.pop().value) not in entered:
                entered.add(id(holder))
                used = [found for found in self.held.get(id(holder), ()) if self.usage.touches(holder, found.link)]
                places.update(used)
                pending += used
        return places

    def changes(self, earlier: HeapWalk) -> list[tuple[Found | None, Found | None]]:
        """List (what `earlier` found, what this walk found) for each path at which the step has made them differ."""
        absent = (UNSET, None)
        paths = earlier.places | self.places
        pairs = [(earlier.places.get(path, absent), self.places.get(path, absent)) for path in paths]
        changed = [(old[1], new[1]) for old, new in pairs if old[0] != new[0]]
        if not changed or (own := self.the_steps()) is None:
            return changed
        own |= earlier.the_steps() or set()
        values = {id(found.value) for found in own if not is_plain(found.value)}
        return [pair for pair in changed if any(each in own or (each and id(each.value) in values) for each in pair)]


def _root(name: str, value: Any) -> Found:
    return Found(Link(Via.ARGUMENT, name, value), name, name, None)


def _child(parent: Found, link: Link) -> Found:
    is_alone = link.via in _NAMED_ALONE or not parent.path
    key = link.label if is_alone or link.via is not Via.ITEM else f"{parent.key}.{link.label}"
    path = link.label if is_alone else f"{parent.path}.{link.label}"
    return Found(link, path, key, parent, parent.is_hidden or link.is_hidden)
