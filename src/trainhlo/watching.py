"""Stops a compiled step when Python has moved on from what its program was exported with."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.aten import torch_private
from trainhlo.aten.program import Program
from trainhlo.errors import ArgumentError, ExportError
from trainhlo.handover import usable
from trainhlo.objects.entries import is_number
from trainhlo.objects.lookouts import Lookout, Lookouts
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import like, plain
from trainhlo.objects.weak import weakly

_JIT = "trainhlo.jit follows such changes by itself."
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class _Unreadable:
    """Stands in for a number while the step is traced again. If that gives the same program, it is never read."""

    def _fail(self, *_: Any) -> Any:
        raise TypeError("the step reads this number")

    __bool__ = __eq__ = __hash__ = __repr__ = _fail


class Watch:
    """Called with the state before each step. `trace(step)` gives the modules of a step as its objects are now."""

    def __init__(
        self, step: Step, programs: list[Program], modules: list[Any], trace: Callable[[Step], list[Any]]
    ) -> None:
        state, written = programs[0].state, set().union(*(program.written() for program in programs))
        entries = step.entries()
        self._state, self._written = set(state), written
        self._lookouts = Lookouts(step.walk(), programs[0].varying - self._state)
        self._digests, self._trace = _digests(modules), trace
        self._weights = [weakref.ref(x.get()) for x in entries.values() if x.kind == PARAMETER and x.name in written]
        self._writes = self._count_writes()
        self._carry, self._declared = len(step.carried), weakly(step.declared and dict(step.declared))
        self._calls = [
            (dataclasses.replace(x, function=int, args=(), kwargs={}), weakly(x.function), _blank(x.example))
            for x in step.given_variants
        ]
        _watches.add(self)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of an exported step watches nothing

    def __call__(self, state: Mapping[str, Any]) -> None:
        frozen = []
        for lookout, value in self._lookouts.changes():
            if lookout.path.rstrip("'") in self._state:
                self._check_state(lookout, value, usable(state))
            else:
                frozen.append((lookout, value))
        if frozen:
            self._check_frozen(frozen)

    def saw(self, names: Collection[str]) -> None:
        for lookout, value in self._lookouts.changes():
            if lookout.path.rstrip("'") in names:
                lookout.see(value)
        self._writes = self._count_writes()

    def _count_writes(self) -> list[int]:
        weights = (weight for reference in self._weights if (weight := reference()) is not None)
        return [torch_private.write_count(weight) for weight in weights]

    def _check_state(self, lookout: Lookout, value: Any, state: Mapping[str, Any]) -> None:
        name = lookout.path.rstrip("'")
        trains_in_eager_too = name in self._written and self._count_writes() != self._writes
        if name in state and not trains_in_eager_too and not _is_close(value, to_numpy(state[name])):
            change = f"was {lookout.seen!r:.40} and is {value!r:.40} now" if is_number(value) else "has changed"
            raise ArgumentError(
                f"{name} {change} in Python, but the program takes it from the state, which has another value. "
                f"Set state[{name!r}] too, or use trainhlo.step_scheduler for a scheduler. {_JIT}"
            )
        lookout.see(value)

    def _check_frozen(self, changes: list[tuple[Lookout, Any]]) -> None:
        """The step's code names these places. Trace again, to see whether the program depends on them."""
        numbers = [lookout for lookout, value in changes if _is_count(value) and _is_count(lookout.seen)]
        if numbers and self._is_same_program([lookout.path for lookout in numbers]):
            for lookout in numbers:
                lookout.mark = _is_count  # or else a counter would cost a trace in each call
        elif not self._is_same_program([]):
            lookout, value = next((x for x in changes if x[0].path.endswith("training")), changes[0])
            is_shown = tree.is_constant(value)
            change = (
                f"was {lookout.seen!r:.80} at export and is {value!r:.80} now"
                if is_shown
                else "has changed since the export"
            )
            others = (
                f" (and so have {', '.join(x.path for x, _ in changes[:4] if x is not lookout)})" if changes[1:] else ""
            )
            raise ArgumentError(
                f"{lookout.path} {change}{others}, but the program has frozen it. Set it back, export again, or pass "
                f"it to the step as a tensor. {_JIT}"
            )
        for lookout, value in changes:
            lookout.see(value)

    def _is_same_program(self, unreadable: list[str]) -> bool:
        try:
            calls = ((x, function(), example()) for x, function, example in self._calls)
            variants = [dataclasses.replace(x, function=f, args=args, kwargs=kwargs) for x, f, (args, kwargs) in calls]
            step = Step(variants, self._declared(), self._carry)
            walk = step.run(step.walk)
        except (ReferenceError, ExportError):  # nothing is left to trace, so the name must do
            return False
        places = [walk.places.get(path) for path in unreadable]
        if not all(place and place.can_set for place in places):
            return False
        try:
            for place in filter(None, places):
                place.set(_Unreadable())
            return _digests(self._trace(Step(variants, self._declared(), self._carry))) == self._digests
        except (ReferenceError, ExportError):
            return False
        finally:
            for place in filter(None, places):
                place.set(place.stored)
            self._writes = self._count_writes()  # tracing counts as a write


def saw(names: Collection[str]) -> None:
    """Take note that trainhlo itself has just set these names of the state in Python, or has taken them from there."""
    for watch in list(_watches):
        watch.saw(names)


def _is_count(value: Any) -> bool:
    return is_number(value) and not isinstance(value, bool)


def _blank(example: Any) -> Callable[[], Any]:
    """Return a function that makes zeros like an example. Tracing needs no more."""
    devices = [leaf.device for leaf in tree.leaves(example)]
    shapes = tree.map_leaves(lambda leaf: like(leaf, torch.empty_like(plain(leaf), device="meta")), example)

    def zeros() -> Any:
        remaining = iter(devices)
        return tree.map_leaves(lambda leaf: like(leaf, torch.zeros_like(plain(leaf), device=next(remaining))), shapes)

    return zeros


def _digests(modules: list[Any]) -> list[bytes]:
    return [hashlib.sha256(module).digest() for module in modules]


def _is_close(value: Any, array: np.ndarray) -> bool:
    if not isinstance(value, torch.Tensor) and not is_number(value):
        return False
    mine = to_numpy(value)
    return mine.shape == array.shape and bool(
        np.allclose(mine.astype(complex), array.astype(complex), 2**-22, 0, equal_nan=True)
    )
