"""Expresses views as pure ops: how to read a view from its parent, and how to write one back."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from trainhlo.aten.graph import Graph, Meta, Node
from trainhlo.aten.source import refuse

aten = torch.ops.aten


class Geometry(NamedTuple):
    """Which elements of a storage a tensor shows. Tensors that agree on it hold the same values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def may_repeat(self) -> bool:
        """Return whether it may show an element twice, as an expanded or unfolded tensor does."""
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < span:
                return True
            span += (size - 1) * stride
        return False


class ViewOp(NamedTuple):
    """One view op on the way from a tensor to a view of it."""

    op: Any
    args: tuple[Any, ...]  # after the viewed tensor
    meta: Meta


_RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze}
_SPLITS = {aten.split, aten.split_with_sizes}


def ops_of(op: Any, args: tuple[Any, ...], parent: Geometry, views: list[Geometry]) -> list[list[ViewOp]]:
    """List, for each result of a view op, the steps that lead to it from `parent`. `args` includes defaults."""
    metas = [Meta(view.shape, view.dtype) for view in views]
    if op.overloadpacket in _SPLITS:
        dim = args[1] % len(parent.shape)
        edges = itertools.pairwise([0, *itertools.accumulate(view.shape[dim] for view in views)])
        return [[ViewOp(aten.slice.Tensor, (dim, *edge, 1), meta)] for edge, meta in zip(edges, metas, strict=True)]
    if op.overloadpacket is aten.unbind:
        return [[ViewOp(aten.select.int, (args[0], index), meta)] for index, meta in enumerate(metas)]
    if op.overloadpacket in _RESHAPES and op is not aten.view.dtype:
        return [[ViewOp(aten.view.default, (), metas[0])]]
    return [[ViewOp(op, args, meta)] for meta in metas]


def strided_ops(root: Geometry, view: Geometry) -> list[ViewOp]:
    """Find steps from the root of a storage to any geometry on it, such as `as_strided` gives."""
    order = sorted(range(len(root.shape)), key=lambda dim: -root.strides[dim])
    sizes = tuple(root.shape[dim] for dim in order)
    spans = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    dense = all(size == 1 or root.strides[dim] == span for dim, size, span in zip(order, sizes, spans, strict=True))
    total, start = math.prod(sizes), view.offset - root.offset
    last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    if not dense or root.dtype != view.dtype or (0 not in view.shape and not 0 <= start <= last < total):
        refuse("as_strided shows memory that is not part of its tensor", "Call contiguous() on the tensor first.")

    def step(op: Any, args: tuple[Any, ...], shape: Any) -> ViewOp:
        return ViewOp(op, args, Meta(tuple(shape), view.dtype))

    steps = [step(aten.permute.default, (tuple(order),), sizes)] if order != sorted(order) else []
    # Most such views are a box in the storage, once that is folded along the view's own strides.
    dims = sorted((dim for dim, size in enumerate(view.shape) if size != 1), key=lambda dim: -view.strides[dim])
    pitches = [total, *(view.strides[dim] for dim in dims), 1]
    if all(inner and outer % inner == 0 for outer, inner in itertools.pairwise(pitches)) and total:
        folded = [outer // inner for outer, inner in itertools.pairwise(pitches)]
        corner = [start % outer // inner for outer, inner in itertools.pairwise(pitches)]
        box = [*(view.shape[dim] for dim in dims), 1]
        if all(low + size <= limit for low, size, limit in zip(corner, box, folded, strict=True)):
            steps.append(step(aten.view.default, (), folded))
            for axis, (low, size) in enumerate(zip(corner, box, strict=True)):
                if size != folded[axis]:
                    folded[axis] = size
                    steps.append(step(aten.slice.Tensor, (axis, low, low + size, 1), folded))
            if dims != sorted(dims):
                back = (*(dims.index(dim) for dim in sorted(dims)), len(dims))
                steps.append(step(aten.permute.default, (back,), [box[axis] for axis in back]))
            return [*steps, step(aten.view.default, (), view.shape)]
    flat = step(aten.view.default, (), (total,))
    return [*steps, flat, step(aten.as_strided.default, (view.strides, start), view.shape)]


def _arange(graph: Graph, start: int, count: int, stride: int) -> Node:
    meta = Meta((count,), torch.int64)
    if stride == 0:
        return graph.full(start, meta)
    return graph.add(aten.arange.start_step, (start, start + count * stride, stride), meta, {"dtype": torch.int64})


def read(graph: Graph, parent: Node, step: ViewOp) -> Node:
    """Return the node for the view that `step` takes of `parent`."""
    shape = step.meta.shape
    if step.op is aten.view.default:
        return graph.reshape(parent, shape)
    if step.op is aten.expand.default:
        return graph.expand(parent, shape)
    if step.op is aten.as_strided.default:
        strides, start = step.args
        positions = graph.full(start, Meta(shape, torch.int64))
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            along = graph.reshape(_arange(graph, 0, size, stride), (size,) + (1,) * (len(shape) - dim - 1))
            positions = graph.add(aten.add.Tensor, (positions, along), positions.meta, {"alpha": 1})
        return graph.add(aten.index.Tensor, (parent, (positions,)), step.meta)
    return graph.add(step.op, (parent, *step.args), step.meta)


def write(graph: Graph, parent: Node, step: ViewOp, value: Node) -> Node:
    """Return `parent` with the part that `step` shows replaced by `value`."""
    op, meta = step.op, parent.meta
    if op is aten.view.default:
        return graph.reshape(value, meta.shape)
    if op in (aten.t.default, aten.transpose.int):
        return graph.add(op, (value, *step.args), meta)
    if op is aten.permute.default:
        order = [dim % len(meta.shape) for dim in step.args[0]]
        return graph.add(op, (value, tuple(order.index(dim) for dim in range(len(order)))), meta)
    if op is aten.slice.Tensor:
        return graph.add(aten.slice_scatter.default, (parent, value, *step.args), meta)
    if op is aten.select.int:
        return graph.add(aten.select_scatter.default, (parent, value, *step.args), meta)
    if op is aten.view.dtype:
        return graph.add(op, (value, meta.dtype), meta)
    if step.meta.dtype != meta.dtype:
        inverse = aten.view_as_real if op is aten.view_as_complex.default else aten.view_as_complex
        return graph.add(inverse.default, (value,), meta)
    # Any other view: the same view of the elements' numbers says where each value goes.
    count = math.prod(meta.shape)
    numbers = graph.reshape(_arange(graph, 0, count, 1), meta.shape)
    positions = read(graph, numbers, step._replace(meta=Meta(step.meta.shape, torch.int64)))
    flat = graph.reshape(parent, (count,))
    return graph.reshape(graph.add(aten.index_put.default, (flat, (positions,), value, False), flat.meta), meta.shape)
