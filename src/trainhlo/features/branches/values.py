"""Makes one Python value of the two that the sides of a branch have left in one place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import step_frames, written_by
from trainhlo.aten.storage import Storage
from trainhlo.capture import numbers, presence
from trainhlo.capture.lessons import Need
from trainhlo.capture.numbers import Number
from trainhlo.capture.tracer import Tracer
from trainhlo.objects.links import is_plain
from trainhlo.objects.usage import Usage
from trainhlo.objects.variables import is_number


class Unjoinable(Exception):
    """The sides of a branch differ in more than the values of tensors and numbers."""


class Gradient(NamedTuple):
    """What is in a `.grad`."""

    tensor: Tensor | None
    exists: presence.Presence


class Count(NamedTuple):
    """A number of our own."""

    value: int | Node


class Joiner:
    """Joins the values of one statement. `give_up` is called if the step later does what a join cannot follow."""

    def __init__(self, tracer: Tracer, usage: Usage, give_up: Callable[[], NoReturn]) -> None:
        self._tracer, self._usage, self._give_up = tracer, usage, give_up
        self._joined: dict[tuple[Node, int, int], tuple[Any, Any, Any]] = {}  # so that two names keep one object
        self.is_old: Callable[[Any], bool] = lambda _: False  # whether an object was there before the statement

    def join(self, condition: Node, if_true: Any, if_false: Any) -> Any:
        if if_true is if_false:
            return if_true
        if (key := (condition, id(if_true), id(if_false))) not in self._joined:
            self._joined[key] = self._join(condition, if_true, if_false), if_true, if_false
        return self._joined[key][0]

    def _join(self, condition: Node, first: Any, second: Any) -> Any:
        graph, sides = self._tracer.graph, (first, second)
        if isinstance(first, Node):
            return graph.select(condition, first, second)
        if isinstance(first, Count):
            counts = (
                x.value if isinstance(x.value, Node) else graph.full(x.value, Meta((), torch.int64)) for x in sides
            )
            return first if first == second else Count(graph.select(condition, *counts))
        if isinstance(first, Gradient):
            return self._gradient(condition, first, second)
        if type(first) is type(second) is not Number and is_plain(first) and repr(first) == repr(second):
            return first
        if all(map(is_number, sides)):
            if self._usage.singles_out_bools and any(isinstance(each, bool) for each in sides):
                raise Unjoinable
            if first.__class__ is not second.__class__ and _may_test_types():
                raise Unjoinable
            return numbers.select(self._tracer, condition, first, second)
        if any(isinstance(each, Tensor) for each in sides):
            return self._tensor(condition, first, second)
        is_fresh = type(first) in (list, dict) and not any(map(self.is_old, sides))
        if type(first) is not type(second) or not (is_fresh or isinstance(first, tuple)) or len(first) != len(second):
            raise Unjoinable
        if isinstance(first, dict):
            if not all(a is b or (type(a) is type(b) is str and a == b) for a, b in zip(first, second, strict=True)):
                raise Unjoinable
            return {key: self.join(condition, first[key], second[key]) for key in first}
        items = [self.join(condition, *pair) for pair in zip(first, second, strict=True)]
        if isinstance(first, torch.Size) and any(type(item) is Number for item in items):
            raise Unjoinable
        return getattr(type(first), "_make", type(first))(items)

    def _gradient(self, condition: Node, first: Gradient, second: Gradient) -> Gradient:
        if first.tensor is second.tensor:
            return first
        one, other = (0 if each.tensor is None else each.tensor for each in (first, second))
        tensor = self._tensor(condition, one, other, may_fill=True)
        return Gradient(tensor, presence.choice(condition, first.exists, second.exists))

    def _tensor(self, condition: Node, first: Any, second: Any, may_fill: bool = False) -> Tensor:
        tracer = self._tracer
        tensors = [each for each in (first, second) if isinstance(each, Tensor)]
        numbers = [each for each in (first, second) if is_number(each)]
        like = tensors[0]
        is_scalar = like.ndim == 0 and like.is_floating_point()  # which does all that a number does
        if len(tensors) == 1 and not (numbers and (may_fill or (is_scalar and not _may_test_types()))):
            raise Unjoinable
        for each in tensors:
            is_plain_tensor = type(each) in (Tensor, torch.nn.Parameter, torch_private.FakeTensor)
            is_usual = is_plain_tensor and each.layout == torch.strided and not torch_private.is_wrapped(each)
            if (
                not is_usual
                or tracer.storage_of(each) in tracer.padded
                or (Meta.of(each), each.device) != (Meta.of(like), like.device)
            ):
                raise Unjoinable
            if each.requires_grad and (each.is_leaf or Need.NO_GRADIENT_JOINS in tracer.lessons.needs):
                raise Unjoinable
        if numbers and type(numbers[0]) is Number:
            first, second = (x if x is like else tracer.tensor(x.node).to(like.dtype) for x in (first, second))
        with torch.enable_grad():
            joined = tracer.gradients.select(condition, first, second)
        self._may_be(joined, tensors)
        return joined

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a clone that passes for the tensor itself, as long as only one of the two is used after a write."""
        with torch.enable_grad():
            clone = tensor.clone()
        self._may_be(clone, [tensor])
        return clone

    def _may_be(self, tensor: Tensor, originals: list[Tensor]) -> None:
        """In eager PyTorch `tensor` is one of the originals, so a write to either makes the other's value unknown."""
        own = self._tracer.storage_of(tensor)
        for storage in map(self._tracer.storage_of, originals):
            for other in (storage, *storage.may_share):
                if other is not own:
                    own.may_share[other] = functools.partial(self.forbid, other)
                    other.may_share[own] = functools.partial(self.forbid, own)

    def forbid(self, storage: Storage) -> None:
        """Give the statement up if this storage is read again."""

        def on_read(_: Storage) -> Node:
            # Autograd would refuse to read what has been written since it was saved, so the old value is the right one.
            if torch_private.running_autograd_node() is None:
                self._give_up()
            storage.on_read = on_read
            return storage.value

        storage.on_read = on_read


def _may_test_types() -> bool:
    """Return whether the running code might notice that a value has the type of the other side."""
    codes = (frame.f_code for frame in step_frames() if written_by(frame.f_code.co_filename) != "framework")
    return any(not {"isinstance", "is_tensor", "type", "hasattr"}.isdisjoint(code.co_names) for code in codes)
