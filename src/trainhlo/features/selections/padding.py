"""Represents a *selection*, such as `x[mask]`, as a tensor that is padded along one axis to the most rows it can have.

The padding repeats the first row, so it is as harmless to compute on as that one, and its gradient is zero. Whatever
mixes rows, as a sum does, masks it first. An empty selection has no row to repeat, so it passes on no gradient at all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.source import calling_frame, refuse, written_by
from trainhlo.aten.storage import Storage
from trainhlo.aten.views import Geometry
from trainhlo.capture.assumptions import SHAPE
from trainhlo.capture.feature import Feature
from trainhlo.capture.numbers import Number
from trainhlo.capture.tracer import Tracer


class Padding(NamedTuple):
    """Says that only the first `rows * width` places along an axis are real."""

    axis: int
    rows: Node
    width: int = 1  # more than 1 once rows have been flattened


def refuse_use(what: str) -> NoReturn:
    refuse(
        f"{what} is given a tensor whose shape depends on the data, and its padding would reach the result", SHAPE[1]
    )


@dataclass
class Lengths:
    """What earlier attempts have found."""

    reach_the_step: bool = False  # which may then pass one on as a size


class Paddings(Feature):
    """Knows which tensors of the present call are padded, and masks them."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._lengths: dict[Node, tuple[Padding, int]] = {}  # those handed to Python, each with its bound
        self.views: dict[Storage, dict[Geometry, Padding]] = {}  # of each storage that holds a selection
        self._is_handled = False

    def begin_call(self) -> None:
        self.views.clear()

    def before_read(self, tensor: Tensor) -> None:
        if self.views and not self._is_handled and self.tracer.storage_of(tensor) in self.views:
            refuse(*SHAPE)

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.views and torch_private.running_autograd_node() is None:
            for tensor in tree.leaves((args, kwargs), of=Tensor):
                self.before_read(tensor)

    def row_counts(self, tensor: Tensor) -> list[Node]:
        views = self.views.get(self.tracer.storage_of(tensor), {}) if self.views else {}
        return list(dict.fromkeys(padding.rows for padding in views.values()))

    def of(self, value: Any) -> Padding | None:
        if not isinstance(value, torch_private.FakeTensor) or not self.tracer.memory.knows(value):
            return None
        views = self.views.get(self.tracer.memory.storage(value))
        return None if views is None else views.get(Geometry.of(value)) or refuse_use("a view")

    def required(self, tensor: Tensor, what: str) -> Padding:
        return self.of(tensor) or refuse_use(what)

    def mark(self, tensor: Tensor, padding: Padding) -> Tensor:
        self.views.setdefault(self.tracer.memory.storage(tensor), {})[Geometry.of(tensor)] = padding
        return tensor

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Let the ops inside the block have padded operands. Their results count as plain until they are marked."""
        before, self._is_handled = self._is_handled, True
        try:
            yield
        finally:
            self._is_handled = before

    def varies(self, tensor: Tensor) -> bool:
        """Return whether a mask or an index depends on data. If not, it is applied at export."""
        if torch_private.is_wrapped(tensor):
            return False
        return bool(self.of(tensor)) or not self.tracer.assumptions.is_fixed(self.node(tensor))

    def node(self, tensor: Tensor) -> Node:
        return Recorder.node(self.tracer, tensor)

    def count(self, padding: Padding) -> Tensor:
        """Return how many places are real."""
        count = self.tracer.tensor(padding.rows)
        return count if padding.width == 1 else count * padding.width

    def length(self, tensor: Tensor, padding: Padding) -> Number:
        """Return what Python sees as the size of the padded axis."""
        frame, lengths = calling_frame(), self.tracer.attempts.memory(Lengths)
        if frame and written_by(frame.f_code.co_filename) != "framework" and not lengths.reach_the_step:
            lengths.reach_the_step = True
            self.tracer.attempts.trace_again("the step asks for the length of a selection")
        node = self.node(self.count(padding))
        self._lengths[node] = padding, tensor.shape[padding.axis]
        return Number(self.tracer, node, is_double=True)

    def bound_of(self, size: Any) -> tuple[Padding, int] | None:
        """Return the padding and the bound behind a size, if it came from `length`."""
        return self._lengths.get(size.raw_node) if type(size) is Number else None

    def _places(self, tensor: Tensor, padding: Padding) -> Tensor:
        places = torch.arange(tensor.shape[padding.axis], device=tensor.device)
        return places.view(-1, *[1] * (tensor.ndim - padding.axis - 1))

    def filled(self, tensor: Tensor, padding: Padding, value: Any) -> Tensor:
        """Return a plain tensor that has `value` in place of the padding."""
        return torch.where(self._places(tensor, padding) < self.count(padding), tensor, value)

    def repadded(self, tensor: Tensor, padding: Padding) -> Tensor:
        """Return a selection with the real rows of `tensor`, whatever its other rows hold."""
        first = tensor.detach().narrow(padding.axis, 0, min(padding.width, tensor.shape[padding.axis]))
        if padding.width > 1:
            first = first.index_select(padding.axis, self._places(tensor, padding).flatten() % padding.width)
        filler = torch.where(self.has_rows(padding), first, torch.zeros_like(first))
        return self.mark(self.filled(tensor, padding, filler), padding)

    def has_rows(self, padding: Padding) -> Tensor:
        return self.tracer.tensor(padding.rows) > 0

    def gated(self, operand: Tensor, padding: Padding) -> Tensor:
        """Return an operand that gets no gradient from an empty selection."""
        is_tracked = operand.requires_grad and torch.is_grad_enabled() and not self.of(operand)
        return torch.where(self.has_rows(padding), operand, operand.detach()) if is_tracked else operand

    def require(self, holds: Tensor, cause: str) -> None:
        graph = self.tracer.graph
        self.tracer.checks.add(graph.negation(graph.truth(self.node(holds))), cause)

    def common(self, paddings: list[Padding]) -> Padding:
        """Return the first of some paddings, whose counts must be equal."""
        for other in paddings[1:]:
            if other.width != paddings[0].width:
                refuse_use("an op on two selections")
            if other.rows is not paddings[0].rows:
                differ = self.tracer.graph.add(torch.ops.aten.ne.Tensor, (other.rows, paddings[0].rows), g.BOOLEAN)
                self.tracer.checks.add(differ, "two selections that must have as many rows as each other do not")
        return paddings[0]

    def nonzero(self, mask: Tensor) -> Tensor:
        """Do what `torch.nonzero` does."""
        first_padding = self.of(mask)
        mask = mask != 0 if first_padding is None else self.filled(mask != 0, first_padding, False)
        positions = torch.nonzero_static(mask, size=mask.numel())
        return self.repadded(positions, Padding(0, self.node(mask.sum())))

    def columns(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Do what `torch.nonzero(mask, as_tuple=True)` does."""
        positions = self.nonzero(mask if mask.ndim else mask[None])
        padding = self.required(positions, "nonzero")
        return tuple(self.mark(column, padding) for column in positions.unbind(1))
