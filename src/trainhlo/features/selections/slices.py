"""Rewrites a slice of fixed length at a computed position, such as `ring[at : at + 8]`, as a dynamic slice."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from trainhlo.aten import graph as g
from trainhlo.aten import schemas, torch_private
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.aten.storage import Storage
from trainhlo.aten.views import Geometry
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.numbers import Number, item, select
from trainhlo.capture.tracer import Tracer
from trainhlo.features.selections.indices import axes_of, is_mask
from trainhlo.features.selections.padding import Paddings, refuse_use

aten = torch.ops.aten
Window = tuple[Tracer, int, Node, int]  # the axis, the start and the length


class _Read(torch.autograd.Function):
    """Takes a window out of a tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        ctx.window, ctx.shape = window, x.shape
        return window[0].tensor(_sliced(window[0].node(x), window), x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _Write.apply(gradient.new_zeros(ctx.shape), gradient, ctx.window), None


class _Write(torch.autograd.Function):
    """Gives a tensor with its window replaced."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Tensor, window: Window) -> Tensor:
        ctx.window, tracer = window, window[0]
        return tracer.tensor(_updated(tracer.node(x), tracer.node(part), window), x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        part = _Read.apply(gradient, ctx.window)
        return _Write.apply(gradient, torch.zeros_like(part), ctx.window), part, None


def _sliced(x: Node, window: Window) -> Node:
    tracer, axis, start, length = window
    shape = (*x.meta.shape[:axis], length, *x.meta.shape[axis + 1 :])
    return tracer.position.located_graph().add(g.DYNAMIC_SLICE, (x, axis, start), Meta(shape, x.meta.dtype))


def _updated(x: Node, part: Node, window: Window) -> Node:
    tracer, axis, start, _ = window
    return tracer.position.located_graph().add(g.DYNAMIC_UPDATE_SLICE, (x, axis, start, part), x.meta)


class Slices(Feature):
    """Reads and writes such windows."""

    def __init__(self, paddings: Paddings) -> None:
        self._paddings, self._tracer = paddings, paddings.tracer
        self._is_write_tracked = False  # whether autograd records the write that is being dispatched

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if schemas.written_arguments(op):
            self._is_write_tracked = schemas.is_tracked(args, kwargs)

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            function in (torch.narrow, Tensor.narrow)
            and len(args) == 4
            and self._varies(start := self._number(args[2]))
        ):
            x, start = args[0], start + (start < 0) * args[0].shape[args[1]]
            function, args = (
                Tensor.__getitem__,
                (x, (*[slice(None)] * (args[1] % x.ndim), slice(start, start + args[3]))),
            )
        if function not in (Tensor.__getitem__, Tensor.__setitem__):
            return NotImplemented
        x, index, *value = args
        index = index if type(index) is tuple else (index,)
        windows, rest = [], list(index)
        for position, entry in enumerate(index):
            is_slice = isinstance(entry, slice)
            is_scalar = isinstance(entry, Tensor) and not entry.ndim and not is_mask(entry)
            if self._varies(
                start := self._number(
                    entry.start if is_slice else entry if is_scalar or type(entry) is Number else None
                )
            ):
                axis = axes_of(index, x.ndim)[position]
                windows.append(self._window(x, axis, start, self._number(entry.stop) if is_slice else None, is_slice))
                rest[position] = slice(None, None, entry.step) if is_slice else 0
        if not windows or None in windows:
            return NotImplemented
        if self._tracer.storage_of(x) in self._paddings.views:
            refuse_use("a slice at a computed position")
        if not value:
            for window in windows:
                x = self._view(x, window)
            return run(function, x, tuple(rest))
        self._tracer.storage_of(x).on_read = self._unless_forbidden(x)
        parts = [x]
        for window in windows:
            parts.append(_Read.apply(parts[-1], window))
        run(function, written := parts.pop(), tuple(rest), *value)
        for whole, window in zip(reversed(parts), reversed(windows), strict=True):
            written = _Write.apply(whole, written, window)
        x.copy_(written)
        return None

    def _unless_forbidden(self, x: Tensor) -> Any:
        """`x[a:b] += y` writes through a view and then assigns, which sets right what autograd has missed."""
        on_read = self._tracer.storage_of(x).on_read
        return None if on_read is _refuse_read else on_read

    def _number(self, bound: Any) -> Any:
        is_single = isinstance(bound, Tensor) and bound.numel() == 1 and not torch_private.is_wrapped(bound)
        if not is_single or self._tracer.assumptions.is_fixed(self._tracer.node(bound)):
            return bound
        return item(self._tracer, bound)

    def _varies(self, bound: Any) -> bool:
        return type(bound) is Number and bound.dtype is torch.int64 and not bound.is_fixed

    def _window(self, x: Tensor, axis: int, start: Number, stop: Any, is_slice: bool) -> Any:
        tracer, size = self._tracer, x.shape[axis]
        length = _difference(stop.node, start.node) if type(stop) is Number else None if is_slice else 1
        if length is None or not 0 < length <= size:
            return None
        # Python would cut a slice short at the end, or where a negative one reaches 0.
        is_inside = (start >= 0) & (start <= size - length) | (start >= -size) & (start <= -length - is_slice)
        what = f"a slice of {length}" if is_slice else "an index"
        tracer.checks.add(tracer.graph.negation(is_inside.node), f"{what} is not within the {size} of its axis")
        return tracer, axis, select(tracer, (start < 0).node, start + size, start).node, length

    def _view(self, x: Tensor, window: Window) -> Tensor:
        """Read a window, and keep it and `x` in step when either is written, as a view would be."""
        tracer, part = self._tracer, _Read.apply(x, window)
        whole, window_storage, geometry = tracer.storage_of(x), tracer.storage_of(part), Geometry.of(tracer.fake(x))

        def write_through() -> None:
            if self._is_write_tracked:
                whole.on_read = _refuse_read
            else:
                tracer.memory.write_at(
                    whole, geometry, _updated(tracer.memory.read_at(whole, geometry), window_storage.value, window)
                )

        def read_again() -> None:
            window_storage.on_read = lambda _: _sliced(tracer.memory.read_at(whole, geometry), window)

        window_storage.may_share[whole], whole.may_share[window_storage] = write_through, read_again
        return part


def _refuse_read(_: Storage) -> Node:
    refuse(
        "the step has written through a slice at a computed position, and autograd would not see that in the whole",
        "Assign to the slice: x[at : at + n] = value.",
    )


def _difference(first: Node, second: Node) -> int | None:
    """Return `first - second` if that is the same whatever the integers in them are."""
    terms: collections.Counter[Node | None] = collections.Counter()
    pending = [(first, 1), (second, -1)]
    while pending:
        node, factor = pending.pop()
        packet = getattr(getattr(node, "target", None), "overloadpacket", None)
        is_whole = isinstance(node, Node) and not any(
            x.meta.dtype.is_floating_point for x in (node, *node.operands) if isinstance(x.meta, Meta)
        )
        numbers = [g.number_in(argument) for argument in node.args] if packet is aten.mul else []
        if type(number := g.number_in(node)) is int:
            terms[None] += factor * number
        elif is_whole and packet in (aten.add, aten.sub) and node.kwargs.get("alpha") == 1:
            pending += [(node.args[0], factor), (node.args[1], factor if packet is aten.add else -factor)]
        elif is_whole and numbers.count(None) == 1:
            pending.append((node.args[numbers.index(None)], factor * numbers[1 - numbers.index(None)]))
        elif (
            is_whole
            and packet in (aten.view, aten._to_copy)
            and node.meta.dtype.itemsize >= node.args[0].meta.dtype.itemsize
        ):
            pending.append((node.args[0], factor))
        else:
            terms[node] += factor
    length = terms.pop(None, 0)
    return None if any(terms.values()) else length
