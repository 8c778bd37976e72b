"""Tracks which node is the present value of each fake tensor. A write goes to a storage, so all views see it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.aten import torch_private, views
from trainhlo.aten.graph import Graph, Node
from trainhlo.aten.source import Origin
from trainhlo.aten.views import Geometry, ViewOp


@dataclass(eq=False)
class Storage:
    """The memory that a tensor and its views share. The *root* is the tensor that it was allocated for."""

    handle: Any  # keeps the storage's id from being reused
    root: Geometry
    values: dict[Geometry, Node]  # the root's value, and those of views that were read since the last write
    parents: dict[Geometry, tuple[Geometry, list[ViewOp]]] = field(default_factory=dict)
    # Set while the value is one that an earlier call left; it gives the node that a read sees.
    on_read: Callable[[Storage], Node] | None = None
    written_at: Origin | None = None
    # Other storages that are the same memory in some calls, with what to do about each when this one is written.
    may_share: dict[Storage, Callable[[], Any]] = field(default_factory=dict)

    @property
    def value(self) -> Node:
        return self.values[self.root]

    def reset(self, value: Node) -> None:
        self.values, self.on_read, self.written_at, self.may_share = {self.root: value}, None, None, {}

    def report_next_read(self, on_read: Callable[[Storage], Node]) -> None:
        """Keep the value for the next call, which sees `on_read(storage)` if it reads before it writes."""
        self.on_read, self.written_at, self.may_share = on_read, None, {}


@dataclass
class Journal:
    """What is needed to undo the writes since some moment."""

    born: set[Storage] = field(default_factory=set)  # allocated since then
    before: dict[Storage, Storage] = field(default_factory=dict)  # a copy of each of the others that was written
    has_tracked_write: bool = False  # autograd has recorded one of those writes
    is_final: bool = False  # something else has happened that cannot be undone, such as a backward pass

    def undo(self) -> None:
        for storage, old in self.before.items():
            storage.values, storage.on_read, storage.written_at = old.values, old.on_read, old.written_at


class Memory:
    """All storages of a trace. It turns reads and writes of fake tensors into pure nodes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.storages: dict[int, Storage] = {}
        self.accesses: list[tuple[Storage, bool]] | None = None  # if a list: each read, and each write as True
        self.journals: list[Journal] = []
        # In torch 2.9, the garbage collector strips a fake tensor of its attributes if Python holds it only through a
        # cycle, although autograd still needs it. So they are kept to the end of a traced call.
        self.kept: list[torch.Tensor] = []

    def knows(self, fake: torch.Tensor) -> bool:
        return torch_private.storage_id(fake) in self.storages

    def storage(self, fake: torch.Tensor) -> Storage:
        return self.storages[torch_private.storage_id(fake)]

    def allocate(self, fake: torch.Tensor, value: Node, is_old: bool = False) -> torch.Tensor:
        """Register a fake tensor as the root of a new storage that holds `value`, and return it.

        With `is_old` it stands for memory that was there all along.
        """
        root = Geometry.of(fake)
        storage = self.storages[torch_private.storage_id(fake)] = Storage(fake.untyped_storage(), root, {root: value})
        for journal in () if is_old else self.journals:
            journal.born.add(storage)
        self.kept.append(fake)
        return fake

    def link(self, view: torch.Tensor, parent: Geometry, steps: list[ViewOp]) -> None:
        """Record that `steps` lead from the tensor with the geometry `parent` to `view`."""
        storage, geometry = self.storage(view), Geometry.of(view)
        if parent != storage.root:
            self._parent(storage, parent)  # tied to the root first, so that the links cannot form a cycle
        if geometry != storage.root:
            storage.parents.setdefault(geometry, (parent, steps))

    def read(self, fake: torch.Tensor) -> Node:
        """Return the node that is a fake tensor's present value."""
        if self.accesses is not None:
            self.accesses.append((self.storage(fake), False))
        return self.read_at(self.storage(fake), Geometry.of(fake))

    def forget_callbacks(self) -> None:
        for storage in self.storages.values():
            storage.on_read, storage.may_share = None, {}

    def read_as_left(self, fake: torch.Tensor) -> Node:
        """Return a fake tensor's value after tracing, when reads are no longer reported."""
        self.storage(fake).on_read = None
        return self.read(fake)

    def write(self, fake: torch.Tensor, value: Node) -> None:
        """Make `value` a fake tensor's value, and update each tensor that it is a view of."""
        self.write_at(self.storage(fake), Geometry.of(fake), value)

    def note_final(self) -> None:
        for journal in self.journals:
            journal.is_final = True

    def write_at(self, storage: Storage, geometry: Geometry, value: Node) -> None:
        """Do what `write` does, for the tensor that has this geometry in a storage."""
        if self.accesses is not None:
            self.accesses.append((storage, True))
        for journal in self.journals:
            if storage not in journal.born and storage not in journal.before:
                journal.before[storage] = copy.copy(storage)
        values = {geometry: value} | self._untouched_siblings(storage, geometry)
        while geometry != storage.root:
            view, (geometry, steps) = geometry, self._parent(storage, geometry)
            if geometry.may_repeat():  # its other copies of an element would overwrite the new one
                geometry, steps = storage.root, views.strided_ops(storage.root, view)
            parents = [self.read_at(storage, geometry)]
            for step in steps[:-1]:
                parents.append(views.read(self.graph, parents[-1], step))
            for parent, step in zip(reversed(parents), reversed(steps), strict=True):
                value = views.write(self.graph, parent, step, value)
            values[geometry] = value
        storage.values, storage.on_read, storage.written_at = values, None, self.graph.origin
        for react in list(storage.may_share.values()):
            react()

    def _parent(self, storage: Storage, geometry: Geometry) -> tuple[Geometry, list[ViewOp]]:
        if geometry not in storage.parents:
            storage.parents[geometry] = (storage.root, views.strided_ops(storage.root, geometry))
        return storage.parents[geometry]

    def read_at(self, storage: Storage, geometry: Geometry) -> Node:
        if (on_read := storage.on_read) is not None:
            storage.on_read = None
            storage.values = {storage.root: on_read(storage)}
        if geometry not in storage.values:
            parent, steps = self._parent(storage, geometry)
            value = self.read_at(storage, parent)
            for step in steps:
                value = views.read(self.graph, value, step)
            storage.values[geometry] = value
        return storage.values[geometry]

    def _untouched_siblings(self, storage: Storage, written: Geometry) -> dict[Geometry, Node]:
        """Return the values of other chunks that a write misses. RNN cells write gate after gate."""

        def chunk(geometry: Geometry) -> tuple[Any, ...] | None:
            parent, steps = storage.parents.get(geometry, (None, []))
            if len(steps) != 1 or steps[0].op is not torch.ops.aten.slice.Tensor or parent is None:
                return None
            dim, start, end, _ = steps[0].args
            return (parent, dim), *slice(start, end).indices(parent.shape[dim])[:2]

        mine = chunk(written)
        if mine is None or mine[0][0].may_repeat():
            return {}
        return {
            geometry: self.read_at(storage, geometry)
            for geometry in list(storage.parents)
            if (other := chunk(geometry)) and other[0] == mine[0] and (other[2] <= mine[1] or mine[2] <= other[1])
        }
