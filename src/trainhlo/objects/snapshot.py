"""Remembers everything that a step can change, and puts it back. Export thereby leaves the user's objects untouched."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import itertools
import operator
import queue
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.objects import tensors
from trainhlo.objects.links import (
    C_DATA,
    CACHED_FUNCTION,
    MAX_ARRAY_BYTES,
    UNSET,
    Link,
    Via,
    cell_value,
    generator_state,
    instance_dict,
    slot_values,
)
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import identity, is_same, plain, unusable
from trainhlo.objects.walk import Found

Undo = Callable[[], Any]


class Snapshot:
    """A step's containers, attributes, variables, gradients and generators as they are now.

    `put_back` may be called many times, and is called at the end of a `with` block. Tracing never writes to a real
    tensor, so the values of the state and its gradients are copied only `with_values`. `copies` has those, by state
    name, that the caller has made already.
    """

    def __init__(
        self, step: Step, *, with_values: bool = False, copies: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        self.heap, self._usage = step.walk(), step.usage
        self._settings = [*_keep_torch_settings(step), _keep_container(step.objects)]
        self._undo = [(found, list(self._keep(found))) for found in self.heap.found]
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}  # the tensor, its data, a copy
        self._own: set[int] | None = None  # the objects that the step may have changed, if another thread is alive
        if with_values:
            state = [(entry.get(), (copies or {}).get(name)) for name, entry in step.entries().items()]
            self.keep_values(state + [(found.value.grad, None) for found in self.heap.tensors() if found.value.is_leaf])

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.put_back()

    def add_leaf(self, tensor: torch.Tensor) -> None:
        """Also keep the gradient of a tensor that the heap walk may have missed, and that tracing has just met."""
        gradient = None if isinstance(tensor.grad, torch_private.FakeTensor) else tensor.grad
        self._settings.append(functools.partial(setattr, tensor, "grad", gradient))

    def keep_values(self, pairs: Iterable[tuple[Any, torch.Tensor | None]]) -> None:
        """Also keep the values of real tensors, each given with a copy if there is one. Anything else is ignored."""
        uncopied = {}
        for tensor, copy in pairs:
            is_real = isinstance(tensor, torch.Tensor) and not isinstance(tensor, torch_private.FakeTensor)
            if is_real and tensor.is_sparse:  # such as SGD's momentum for a sparse gradient
                self._settings.append(functools.partial(_refill_sparse, tensor, tensor.detach().clone()))
            elif is_real and id(tensor) not in self._values and not unusable(tensor):
                memory = plain(tensor).data
                if copy is not None and (copy.dtype, copy.device) == (memory.dtype, memory.device):
                    self._values[id(tensor)] = (tensor, memory, copy)
                else:
                    uncopied[id(tensor)] = (tensor, memory)
        lacking = [pair for key, pair in uncopied.items() if key not in self._values]
        for (tensor, memory), copy in zip(lacking, tensors.copies([pair[1] for pair in lacking]), strict=True):
            self._values[id(tensor)] = (tensor, memory, copy)

    def overwritten(self) -> list[Found]:
        """List the tensors that no longer have the values that were kept."""
        kept = ((found, self._values.get(id(found.value))) for found in self.heap.tensors())
        return [found for found, values in kept if values and not is_same(*values[1:])]

    def put_back(self) -> None:
        """Make everything as it was when the snapshot was taken, except what only another thread can have changed."""
        for tensor, memory, copy in self._values.values():
            if identity(tensor) != identity(memory):
                tensor.data = memory
            if not is_same(memory, copy):  # an expanded or read-only tensor cannot be written to
                memory.copy_(copy)
        places = self.heap.the_steps()
        self._own = None if places is None else {id(found.value) for found in places}
        # In reverse, so that the earliest record of an object wins.
        undos = [undo for found, own in self._undo if self._own is None or id(found.value) in self._own for undo in own]
        for undo in (*reversed(self._settings), *reversed(undos)):
            undo()

    def _keep(self, found: Found) -> Iterator[Undo]:
        value, links = found.value, self.heap.links
        if isinstance(value, (list, collections.deque)) and found.link.label in self._usage.names_of_others:
            yield _keep_container(value, self._with_newcomers)
        elif isinstance(value, (dict, list, set, collections.deque, bytearray)):
            yield _keep_container(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= MAX_ARRAY_BYTES:
            yield functools.partial(np.copyto, value, value.copy())
        elif generator := generator_state(value):
            yield functools.partial(generator[1], generator[0])
        elif isinstance(value, types.FunctionType):
            variables = [_keep_cell(cell) for cell in value.__closure__ or ()]
            variables += [keep_names(namespace, names) for _, namespace, names in links.global_names(value)]
            yield lambda: [undo() for undo in variables if self._is_own(value, Link(Via.CELL, "", None))]
        elif isinstance(value, type) and links.is_users(value):
            yield self._keep_attributes(value, lambda: dict(vars(value)), setattr, delattr)
        elif isinstance(value, torch.Tensor) and value.is_leaf and not isinstance(value, torch_private.FakeTensor):
            yield functools.partial(_reset_leaf, value, value.requires_grad, value.grad)
            for name, hooks in torch_private.gradient_hooks(value).items():
                if not hooks:
                    yield lambda name=name: (torch_private.gradient_hooks(value)[name] or {}).clear()  # type: ignore[misc]
        elif isinstance(value, queue.SimpleQueue):
            yield functools.partial(self._refill_queue, value, _queued(value))
        elif undo := _keep_built_in(value):
            yield undo
        if links.is_open(value):
            stores = torch_private.module_stores(value) if isinstance(value, torch.nn.Module) else ()
            yield from (_keep_container(each) for each in stores if isinstance(each, dict))
            yield _keep_container(instance_dict(value), functools.partial(self._with_others_work, value))
            if slot_values(value):
                slots = functools.partial(slot_values, value)
                yield self._keep_attributes(value, slots, object.__setattr__, object.__delattr__)

    def _is_own(self, holder: Any, link: Link) -> bool:
        return self._own is None or self._usage.touches(holder, link)

    def _keep_attributes(self, holder: Any, read: Callable[[], dict[str, Any]], assign: Any, delete: Any) -> Undo:
        saved = read()

        def reset() -> None:
            now = read()
            for name in saved.keys() | now.keys():
                old, new = saved.get(name, UNSET), now.get(name, UNSET)
                if old is not new and self._is_own(holder, Link(Via.ATTRIBUTE, name, new)):
                    delete(holder, name) if old is UNSET else assign(holder, name, old)

        return reset

    def _refill_queue(self, waiting: queue.SimpleQueue[Any], saved: list[Any]) -> None:
        if not _are_same(_queued(waiting), saved):
            for item in self._with_newcomers(saved, [waiting.get() for _ in range(waiting.qsize())]):
                waiting.put(item)

    def _with_others_work(self, holder: Any, saved: list[Any], now: list[Any]) -> list[Any]:
        """Return an object's saved attributes, with the present values of those that the step does not use."""
        old, new = (dict(zip(each[::2], each[1::2], strict=True)) for each in (saved, now))
        links = (Link(Via.ATTRIBUTE, name, new.get(name)) for name in old | new)
        kept = {link.label: (old if self._is_own(holder, link) else new).get(link.label, UNSET) for link in links}
        return [each for pair in kept.items() if pair[1] is not UNSET for each in pair]

    def _with_newcomers(self, saved: list[Any], now: list[Any]) -> list[Any]:
        """Return the saved items of a list that another thread uses too, and those that it may have added."""
        old, traced = set(map(id, saved)), (torch_private.FakeTensor, SymbolicNumber)
        added = [each for each in now if id(each) not in old and not tree.leaves(each, of=traced)]
        return saved if self._own is None else saved + added


def _keep_cell(cell: types.CellType) -> Undo:
    held = cell_value(cell)
    return lambda: None if held is UNSET else setattr(cell, "cell_contents", held)


def _keep_built_in(value: Any) -> Undo | None:
    if isinstance(value, C_DATA):
        return functools.partial(ctypes.memmove, ctypes.addressof(value), bytes(value), ctypes.sizeof(value))
    if isinstance(value, array.array):
        return functools.partial(value.__setitem__, slice(None), value[:])
    if isinstance(value, CACHED_FUNCTION) and not value.cache_info().currsize:
        return value.cache_clear
    if isinstance(value, contextvars.ContextVar):
        with contextlib.suppress(LookupError):
            return functools.partial(value.set, value.get())
    return None


def _queued(waiting: queue.SimpleQueue[Any]) -> list[Any]:
    """List a queue's items. Its own methods show them only by giving them up."""
    items = [each for each in gc.get_referents(waiting) if each is not queue.SimpleQueue]
    items = items[0] if sys.version_info < (3, 13) else items  # there it is a list, with the taken ones in front
    return items[len(items) - waiting.qsize() :]


def keep_names(namespace: dict[str, Any], names: Iterable[str]) -> Undo:
    """Return the function that gives these variables their present values again, or deletes those that have none."""
    saved = {name: namespace.get(name, UNSET) for name in names}

    def rebind() -> None:
        for name, value in saved.items():
            if value is UNSET:
                namespace.pop(name, None)
            else:
                namespace[name] = value

    return rebind


def _keep_torch_settings(step: Step) -> Iterator[Undo]:
    yield functools.partial(torch.set_grad_enabled, torch.is_grad_enabled())
    if not step.usage.spares_generator():
        yield functools.partial(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            yield functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _keep_container(container: Any, merge: Callable[[list[Any], list[Any]], list[Any]] | None = None) -> Undo:
    """Return the function that refills a container with its present contents, or with `merge(those, its later ones)`.

    It avoids a subclass's methods, which may do more. A dict's contents are its keys and values in turn.
    """
    bases = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
    base: Any = next(cls for cls in bases if isinstance(container, cls))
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


def _refill_sparse(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(saved)


def _reset_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
