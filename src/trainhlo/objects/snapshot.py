"""Remembers everything that a walk has found, and puts it back. Export thereby leaves the user's objects untouched."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import itertools
import mmap
import operator
import queue
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.objects import tensors
from trainhlo.objects.contents import CACHED_FUNCTION
from trainhlo.objects.place import UNSET, Place
from trainhlo.objects.summaries import C_DATA, generator_state, summary
from trainhlo.objects.tensors import identity, is_same, plain, unusable
from trainhlo.objects.walk import Walk

Undo = Callable[[], Any]

_REFILLED = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
# The snapshots of an export share one copy of an array that does not change.
_array_copies: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


class Snapshot:
    """The objects of a walk as they are now. `put_back` may be called many times, and ends a `with` block.

    Tracing never writes to a real tensor, so a tensor's values are kept only on request.
    """

    def __init__(self, walk: Walk) -> None:
        self.walk, self._usage = walk, walk.usage
        self._undos: list[tuple[Place, list[Undo]]] = []
        self._further: list[Undo] = []
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}  # the tensor, its data, a copy
        self._spares_other_threads = False
        self.catch_up()

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.put_back()

    def catch_up(self) -> None:
        """Keep the objects that the walk has found since."""
        self._undos += [(place, list(self._keep(place))) for place in self.walk.objects[len(self._undos) :]]

    def also(self, undo: Undo) -> None:
        """Have `put_back` end by calling a function."""
        self._further.append(undo)

    def add_leaf(self, tensor: torch.Tensor) -> None:
        """Also keep the gradient of a tensor that tracing has just met, if the walk has missed it."""
        if id(tensor) not in self.walk.children:
            gradient = None if isinstance(tensor.grad, torch_private.FakeTensor) else tensor.grad
            self.also(functools.partial(setattr, tensor, "grad", gradient))

    def keep_values(self, pairs: Iterable[tuple[Any, torch.Tensor | None]]) -> None:
        """Also keep the values of real tensors, each given with a copy if there is one. Anything else is ignored."""
        uncopied = {}
        for tensor, copy in pairs:
            is_real = isinstance(tensor, torch.Tensor) and not isinstance(tensor, torch_private.FakeTensor)
            if is_real and tensor.is_sparse:  # such as SGD's momentum for a sparse gradient
                self.also(functools.partial(_refill_sparse, tensor, tensor.detach().clone()))
            elif is_real and id(tensor) not in self._values and not unusable(tensor):
                memory = plain(tensor).data
                if copy is not None and (copy.dtype, copy.device) == (memory.dtype, memory.device):
                    self._values[id(tensor)] = (tensor, memory, copy)
                else:
                    uncopied[id(tensor)] = (tensor, memory)
        lacking = [pair for key, pair in uncopied.items() if key not in self._values]
        for (tensor, memory), copy in zip(lacking, tensors.copies([pair[1] for pair in lacking]), strict=True):
            self._values[id(tensor)] = (tensor, memory, copy)

    def overwritten(self) -> list[Place]:
        """List the tensors that no longer have the values that were kept."""
        kept = ((place, self._values.get(id(place.value))) for place in self.walk.tensors())
        return [place for place, values in kept if values and not is_same(*values[1:])]

    def put_back(self, only: Collection[Place] | None = None) -> None:
        """Make everything as it was when the snapshot was taken, except what only another thread can have changed."""
        for tensor, memory, copy in self._values.values():
            if identity(tensor) != identity(memory):
                tensor.data = memory
            if not is_same(memory, copy):  # an expanded or read-only tensor cannot be written to
                memory.copy_(copy)
        places = self.walk.used_by_the_step()
        self._spares_other_threads, used = places is not None, {id(place.value) for place in places or ()}
        for holder, undos in reversed(self._undos):  # so that the earliest record of an object wins
            if (places is None or id(holder.value) in used) if only is None else holder in only:
                for undo in undos:
                    undo()
                self._put_back_places(holder)
        for undo in reversed(self._further):
            undo()

    def _put_back_places(self, holder: Place) -> None:
        """Undo the changes to attributes and variables. A container's items have been put back, in their order."""
        for change in () if type(holder.value) in (*_REFILLED, tuple) else list(self.walk.changes_in(holder)):
            is_the_steps = not self._spares_other_threads or self._usage.touches(change.place)
            if change.place.can_assign and not change.place.is_item and is_the_steps:
                change.place.assign(change.before)

    def _keep(self, place: Place) -> Iterator[Undo]:
        """Yield the functions that put back what an object has apart from attributes and variables."""
        value = place.value
        if isinstance(value, (list, collections.deque)) and place.label in self._usage.names_of_other_threads:
            yield keep_container(value, self._with_newcomers)
        elif isinstance(value, _REFILLED):
            yield keep_container(value)
        elif isinstance(value, torch.nn.Module):
            yield from (
                keep_container(store) for store in torch_private.module_stores(value) if isinstance(store, dict)
            )
        elif isinstance(value, torch.Tensor):
            if value.is_leaf and not isinstance(value, torch_private.FakeTensor):
                empty_hooks = [name for name, hooks in torch_private.gradient_hooks(value).items() if not hooks]
                yield functools.partial(_reset_leaf, value, value.requires_grad, value.grad, empty_hooks)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            if (copy := _array_copies.get(key := (id(value), value.dtype, place.summary))) is None:
                copy = _array_copies[key] = np.array(value)
            yield lambda: None if summary(value) == place.summary else np.copyto(value, copy)
        elif generator := generator_state(value):
            yield functools.partial(generator[1], generator[0])
        elif isinstance(value, queue.SimpleQueue):
            yield functools.partial(self._refill_queue, value, _queued(value))
        elif isinstance(value, C_DATA):
            yield functools.partial(ctypes.memmove, ctypes.addressof(value), bytes(value), ctypes.sizeof(value))
        elif isinstance(value, array.array):
            yield functools.partial(value.__setitem__, slice(None), value[:])
        elif isinstance(value, (memoryview, mmap.mmap)):
            with contextlib.suppress(TypeError, ValueError):  # it has gaps, or is released
                if not memoryview(value).readonly:
                    yield functools.partial(_refill_view, value, bytes(memoryview(value).cast("B")))
        elif isinstance(value, CACHED_FUNCTION) and not value.cache_info().currsize:
            yield value.cache_clear
        elif isinstance(value, contextvars.ContextVar):
            with contextlib.suppress(LookupError):
                yield functools.partial(value.set, value.get())

    def _refill_queue(self, waiting: queue.SimpleQueue[Any], saved: list[Any]) -> None:
        if not _are_same(_queued(waiting), saved):
            for item in self._with_newcomers(saved, [waiting.get() for _ in range(waiting.qsize())]):
                waiting.put(item)

    def _with_newcomers(self, saved: list[Any], now: list[Any]) -> list[Any]:
        """Return the saved items of a list that another thread uses too, and those that it may have added."""
        old, traced = set(map(id, saved)), (torch_private.FakeTensor, SymbolicNumber)
        added = [item for item in now if id(item) not in old and not tree.leaves(item, of=traced)]
        return saved + added if self._spares_other_threads else saved


def _queued(waiting: queue.SimpleQueue[Any]) -> list[Any]:
    """List a queue's items. Its own methods show them only by giving them up."""
    items = [item for item in gc.get_referents(waiting) if item is not queue.SimpleQueue]
    items = items[0] if sys.version_info < (3, 13) else items  # there it is a list, with the taken ones in front
    return items[len(items) - waiting.qsize() :]


def keep_container(container: Any, merge: Callable[[list[Any], list[Any]], list[Any]] | None = None) -> Undo:
    """Return the function that refills a container with its present contents, or with `merge(those, its later ones)`.

    It avoids a subclass's methods, which may do more. A dict's contents are its keys and values in turn.
    """
    base: Any = next(cls for cls in _REFILLED if isinstance(container, cls))
    is_dict = issubclass(base, dict)

    def contents() -> list[Any]:
        return list(itertools.chain.from_iterable(base.items(container)) if is_dict else base.__iter__(container))

    saved = contents()

    def refill() -> None:
        now = contents()
        if _are_same(now, saved) or _are_same(now, wanted := merge(saved, now) if merge else saved):
            return
        if not is_dict:
            base.clear(container)
            (set.update if base is set else base.extend)(container, wanted)
            return
        # Another thread may be reading, so keys stay where they can.
        keys, kept = wanted[::2], set(map(id, wanted[::2]))
        staying = [key for key in now[::2] if id(key) in kept]
        is_in_order = _are_same(staying, keys[: len(staying)])
        for key in now[::2]:
            if id(key) not in kept or not is_in_order:
                base.__delitem__(container, key)
        present = dict(zip(map(id, now[::2]), now[1::2], strict=True))
        for key, item in zip(keys, wanted[1::2], strict=True):
            if present.get(id(key), UNSET) is not item or not base.__contains__(container, key):
                base.__setitem__(container, key, item)

    return refill


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill_view(buffer: memoryview | mmap.mmap, saved: bytes) -> None:
    if bytes(buffer) != saved:
        memoryview(buffer).cast("B")[:] = saved


def _refill_sparse(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(saved)


def _reset_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None, empty_hooks: list[str]) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
    for name in empty_hooks:
        (torch_private.gradient_hooks(tensor)[name] or {}).clear()
