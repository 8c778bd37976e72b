"""Remembers everything that a step can change, and puts it back. Export thereby leaves the user's objects untouched."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.eager import heap_walk, naming
from trainhlo.eager.heap_walk import UNSET, HeapWalk
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import identity, unusable

Undo = Callable[[], Any]


class Snapshot:
    """A step's containers, attributes, variables, gradients and generators as they are now.

    `put_back` may be called many times, and is called at the end of a `with` block. Tracing never writes to a real
    tensor, so the values of the state and its gradients are copied only `with_values`.
    """

    def __init__(self, step: Step, *, with_values: bool = False) -> None:
        self.heap = HeapWalk(step.function, step.objects)
        self._undo = [*_keep_torch_settings(), _keep_container(step.objects)]
        for found in self.heap.found:
            self._undo += self._keep(found.value)
        if with_values:
            tensors = [entry.get() for entry in naming.entries(step.objects).values()]
            tensors += [found.value.grad for found in self.heap.tensors() if found.value.is_leaf]
            usable = {id(each): each for each in tensors if isinstance(each, torch.Tensor) and not unusable(each)}
            self._undo += map(_keep_value, usable.values())

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.put_back()

    def add_leaf(self, tensor: torch.Tensor) -> None:
        """Also keep the gradient of a tensor that the heap walk may have missed, and that tracing has just met."""
        gradient = None if isinstance(tensor.grad, torch_private.FakeTensor) else tensor.grad
        self._undo.append(functools.partial(setattr, tensor, "grad", gradient))

    def put_back(self) -> None:
        """Make everything as it was when the snapshot was taken."""
        for undo in reversed(self._undo):  # so that the earliest record of an object wins
            undo()

    def _keep(self, value: Any) -> Iterator[Undo]:
        if isinstance(value, (dict, list, set, collections.deque, bytearray)):
            yield _keep_container(value)
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= heap_walk.MAX_ARRAY_BYTES:
            yield functools.partial(np.copyto, value, value.copy())
        elif generator := heap_walk.generator_state(value):
            yield functools.partial(generator[1], generator[0])
        elif isinstance(value, types.FunctionType):
            for cell in value.__closure__ or ():
                if (held := heap_walk.cell_value(cell)) is not UNSET:
                    yield functools.partial(setattr, cell, "cell_contents", held)
            yield from (keep_names(namespace, names) for _, namespace, names in self.heap.global_names(value))
        elif isinstance(value, type) and self.heap.is_users(value):
            yield functools.partial(_reset_class, value, dict(vars(value)))
        elif isinstance(value, torch.Tensor) and value.is_leaf and not isinstance(value, torch_private.FakeTensor):
            yield functools.partial(_reset_leaf, value, value.requires_grad, value.grad)
            for name, hooks in torch_private.gradient_hooks(value).items():
                if not hooks:
                    yield lambda name=name: (torch_private.gradient_hooks(value)[name] or {}).clear()  # type: ignore[misc]
        if self.heap.is_open(value):
            stores = torch_private.module_stores(value) if isinstance(value, torch.nn.Module) else ()
            yield from (
                _keep_container(each) for each in (heap_walk.instance_dict(value), *stores) if isinstance(each, dict)
            )
            yield from (
                functools.partial(object.__setattr__, value, *slot) for slot in heap_walk.slot_values(value).items()
            )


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


def _keep_torch_settings() -> Iterator[Undo]:
    yield functools.partial(torch.set_grad_enabled, torch.is_grad_enabled())
    yield functools.partial(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        yield functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _keep_value(tensor: torch.Tensor) -> Undo:
    memory, value = tensor.data, tensor.detach().clone()

    def refill() -> None:
        if identity(tensor) != identity(memory):
            tensor.data = memory
        if 0 not in memory.stride() or not torch.equal(memory, value):  # an expanded tensor cannot be written to
            memory.copy_(value)

    return refill


def _keep_container(container: Any) -> Undo:
    """Return the function that refills a container. It avoids a subclass's methods, which may do more."""
    bases = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
    base: Any = next(cls for cls in bases if isinstance(container, cls))

    def contents() -> list[Any]:
        is_dict = issubclass(base, dict)
        return list(itertools.chain.from_iterable(base.items(container)) if is_dict else base.__iter__(container))

    saved = contents()

    def refill() -> None:
        now = contents()
        if len(now) == len(saved) and all(map(operator.is_, now, saved)):
            return
        base.clear(container)
        if issubclass(base, dict):
            for key, item in zip(saved[::2], saved[1::2], strict=True):
                base.__setitem__(container, key, item)
        else:
            (set.update if base is set else base.extend)(container, saved)

    return refill


def _reset_class(cls: type, saved: dict[str, Any]) -> None:
    for name, value in list(vars(cls).items()):
        if name not in saved:
            delattr(cls, name)
        elif value is not saved[name]:
            setattr(cls, name, saved[name])


def _reset_leaf(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
