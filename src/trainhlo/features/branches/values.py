"""Makes one Python value of the two that the sides of a branch have left in one place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.storage import Storage
from trainhlo.capture import numbers
from trainhlo.capture.numbers import Number
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches import presence
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.rewriting.joined import JoinedTensors, forbid_reads
from trainhlo.objects.entries import is_number
from trainhlo.objects.summaries import is_plain


class Unjoinable(Exception):
    """The sides of a branch differ in more than the values of tensors and numbers."""


class Gradient(NamedTuple):
    """What is in a `.grad`."""

    tensor: Tensor | None
    exists: presence.Presence


class Count(NamedTuple):
    """A number of our own."""

    value: int | Node


@dataclass(eq=False)
class Unjoined:
    """What a local variable holds if its sides could not be joined. That matters only if it is read."""

    condition: Node
    sides: tuple[Any, Any]  # if true, and if false
    give_up: Callable[[], NoReturn]


class Joiner:
    """Joins the values of one statement. `give_up` is called if the step later does what a join cannot follow."""

    def __init__(
        self, tracer: Tracer, gradients: Gradients, tensors: JoinedTensors, give_up: Callable[[], NoReturn]
    ) -> None:
        self._tracer, self.gradients, self._tensors, self._give_up = tracer, gradients, tensors, give_up
        self._containers: set[tuple[Node, int]] = set()
        self._joined: dict[tuple[Node, int, int], tuple[Any, Any, Any]] = {}  # so that two names keep one object
        self.is_old: Callable[[Any], bool] = lambda _: False  # whether an object was there before the statement

    def join(self, condition: Node, if_true: Any, if_false: Any) -> Any:
        if if_true is if_false:
            return if_true
        if (key := (condition, id(if_true), id(if_false))) not in self._joined:
            self._joined[key] = self._join(condition, if_true, if_false), if_true, if_false
        return self._joined[key][0]

    def join_local(self, condition: Node, if_true: Any, if_false: Any) -> Any:
        try:
            return self.join(condition, if_true, if_false)
        except Unjoinable:
            return Unjoined(condition, (if_true, if_false), self._give_up)

    def _join(self, condition: Node, first: Any, second: Any) -> Any:
        graph, sides = self._tracer.graph, (first, second)
        if isinstance(first, Node):
            return graph.select(condition, first, second)
        if isinstance(first, Count):
            counts = (
                side.value if isinstance(side.value, Node) else graph.full(side.value, Meta((), torch.int64))
                for side in sides
            )
            return first if first == second else Count(graph.select(condition, *counts))
        if isinstance(first, Gradient):
            return self._gradient(condition, first, second)
        if type(first) is type(second) is not Number and is_plain(first) and repr(first) == repr(second):
            return first
        if all(map(is_number, sides)):
            number = numbers.select(self._tracer, condition, first, second)
            number.give_up = self._give_up
            return number
        if any(isinstance(side, Tensor) for side in sides):
            return self._tensor(condition, first, second)
        is_fresh = type(first) in (list, dict) and not any(map(self.is_old, sides))
        if type(first) is not type(second) or not (is_fresh or isinstance(first, tuple)) or len(first) != len(second):
            raise Unjoinable
        if is_fresh:  # which two variables may share on one side only
            if not self._containers.isdisjoint(keys := {(condition, id(side)) for side in sides}):
                raise Unjoinable
            self._containers |= keys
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
        one, other = (0 if side.tensor is None else side.tensor for side in (first, second))
        tensor = self._tensor(condition, one, other, may_fill=True)
        return Gradient(tensor, presence.choice(condition, first.exists, second.exists))

    def _tensor(self, condition: Node, first: Any, second: Any, may_fill: bool = False) -> Tensor:
        tracer = self._tracer
        tensors = [side for side in (first, second) if isinstance(side, Tensor)]
        numbers = [side for side in (first, second) if is_number(side)]
        like = tensors[0]
        is_scalar = like.ndim == 0 and like.is_floating_point()  # which does all that a number does
        if len(tensors) == 1 and not (numbers and (may_fill or is_scalar)):
            raise Unjoinable
        for tensor in tensors:
            is_plain_tensor = type(tensor) in (Tensor, torch.nn.Parameter, torch_private.FakeTensor)
            is_usual = is_plain_tensor and tensor.layout == torch.strided and not torch_private.is_wrapped(tensor)
            if (
                not is_usual
                or any(feature.row_counts(tensor) for feature in tracer.features)
                or (Meta.of(tensor), tensor.device) != (Meta.of(like), like.device)
            ):
                raise Unjoinable
            if tensor.requires_grad and (tensor.is_leaf or not self.gradients.may_join):
                raise Unjoinable
        sides = first, second
        if numbers and type(numbers[0]) is Number:
            first, second = (
                side if side is like else tracer.tensor(side.node).to(like.dtype) for side in (first, second)
            )
        with torch.enable_grad():
            joined = self.gradients.select(condition, first, second)
        self._may_be(joined, tensors)
        self._tensors.note(joined, tensors if may_fill else sides, self._give_up)
        return joined

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a clone that passes for the tensor itself, as long as only one of the two is used after a write."""
        with torch.enable_grad():
            clone = tensor.clone()
        self._may_be(clone, [tensor])
        self._tensors.note(clone, [tensor], self._give_up)
        return clone

    def _may_be(self, tensor: Tensor, originals: list[Tensor]) -> None:
        """In eager PyTorch `tensor` is one of the originals, so a write to either makes the other's value unknown."""
        joined_storage = self._tracer.storage_of(tensor)
        for storage in map(self._tracer.storage_of, originals):
            for other in (storage, *storage.may_share):
                if other is not joined_storage:
                    joined_storage.may_share[other] = functools.partial(self.forbid, other)
                    other.may_share[joined_storage] = functools.partial(self.forbid, joined_storage)

    def forbid(self, storage: Storage) -> None:
        forbid_reads(storage, self._give_up)
