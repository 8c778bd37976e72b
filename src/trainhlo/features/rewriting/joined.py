"""Remembers which tensors stand for the two sides of a branch, since Python could tell them from the real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.source import written_by
from trainhlo.aten.storage import Storage
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.numbers import types_of
from trainhlo.capture.session import Session
from trainhlo.objects.calls import Listener

GiveUp = Callable[[], NoReturn]  # has the sides traced apart in the next attempt
_IN_PLACE = {spelling for op in ("add", "sub", "mul", "div", "pow") for spelling in (f"{op}_", f"__i{op}__")}


class _Joined(NamedTuple):
    """What one such tensor is on the paths."""

    tensor: torch.Tensor
    sides: dict[int, Any]  # by id
    number_types: set[type]  # if it is a Python number on some path, as after `loss = 0`
    give_up: GiveUp


class JoinedTensors(Feature, Listener):
    """Those of the present call. `on_new(may_be_number)` is called for each."""

    function_names = ("__hash__",)

    def __init__(self, session: Session, on_new: Callable[[bool], None]) -> None:
        self._tracer, self._calls, self._on_new = session.tracer, session.step.calls, on_new
        self._joined, self._has_numbers = dict[int, _Joined](), False

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        try:
            with self._calls.listening(self):
                yield
        finally:
            self._joined, self._has_numbers = {}, False

    def on_function(self, frame: FrameType) -> None:
        """Notice that the step looks for a tensor in a dict or a set."""
        if self._joined and frame.f_back and written_by(frame.f_back.f_code.co_filename) != "framework":
            self.check_identity(frame.f_locals.get("self"))

    def check_identity(self, value: Any) -> None:
        """Give up if a value is joined, since the step depends on which object it is."""
        if id(value) in self._joined and self._joined[id(value)].sides:
            self.give_up(value)

    def note(self, tensor: torch.Tensor, sides: Sequence[Any], give_up: GiveUp) -> None:
        """Take note that in eager PyTorch a tensor is one of some tensors and numbers."""
        joined = _Joined(tensor, {}, set(), give_up)
        for side in sides:
            if isinstance(side, torch.Tensor):
                joined.sides.update(self._sides(side))
                joined.number_types.update(self.number_types(side))
            else:
                joined.number_types.update(types_of(side))
        self._joined[id(tensor)] = joined
        self._has_numbers |= bool(joined.number_types)
        self._on_new(self._has_numbers)

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follow what the step does with a tensor that may be a number. `loss / 2` is one wherever `loss` is."""
        if not self._has_numbers or not args:
            return NotImplemented
        name, first = getattr(function, "__name__", ""), args[0]
        if self.number_types(first) and name in _IN_PLACE:
            return self._rebound(run, function, *args, **kwargs)
        tensors = tree.leaves((args, kwargs), of=torch.Tensor)
        if not tensors or not all(map(self.number_types, tensors)):
            return NotImplemented
        joined, caller = self._joined[id(tensors[0])], self._tracer.position.caller
        is_steps = caller is not None and written_by(caller.f_code.co_filename) != "framework"
        if is_steps and self._tracer.checks.may_be_caught((AttributeError, TypeError)):  # as a number would raise
            joined.give_up()
        result = run(function, *args, **kwargs)
        if isinstance(result, torch.Tensor) and id(result) not in self._joined:
            self._joined[id(result)] = _Joined(result, {}, joined.number_types | {float}, joined.give_up)
        return result

    def _rebound(self, run: Run, function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Do `loss += x`, which another name for `loss` sees on the paths with a tensor and not on the others."""
        joined, memory, storage = self._joined[id(tensor)], self._tracer.memory, self._tracer.storage_of(tensor)
        result = run(function, tensor.clone(), *args, **kwargs)
        memory.write_at(storage, storage.root, memory.read_at(storage, storage.root))
        forbid_reads(storage, joined.give_up)
        if all(map(self.number_types, tree.leaves((args, kwargs), of=torch.Tensor))):
            self._joined[id(result)] = _Joined(result, {}, joined.number_types | {float}, joined.give_up)
        return result

    def number_types(self, value: Any) -> set[type]:
        return self._joined[id(value)].number_types if id(value) in self._joined else set()

    def may_be_same(self, first: Any, second: Any) -> bool:
        """Return whether two different objects are one on some path."""
        return bool(self._joined) and not self._sides(first).keys().isdisjoint(self._sides(second))

    def give_up(self, *values: Any) -> NoReturn:
        next(self._joined[id(value)] for value in values if id(value) in self._joined).give_up()

    def _sides(self, value: Any) -> dict[int, Any]:
        return {id(value): value} | (self._joined[id(value)].sides if id(value) in self._joined else {})


def forbid_reads(storage: Storage, give_up: GiveUp) -> None:
    """Give up if a storage is read again, since its value is now known on some paths only."""

    def on_read(_: Storage) -> Node:
        # Autograd would refuse to read what has been written since it was saved, so the old value is the right one.
        if torch_private.running_autograd_node() is None:
            give_up()
        storage.on_read = on_read
        return storage.value

    storage.on_read = on_read
