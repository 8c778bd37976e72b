"""Shortens chains of views, which are the ops that only rearrange a tensor."""

import math
from typing import NamedTuple

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo


class _Run(NamedTuple):
    """A loop over a source tensor's memory."""

    size: int
    stride: int


def shorten_views(module: ir.Module) -> ir.Module:
    """Replace each chain of reshapes and transposes by one that has at most one transpose.

    XLA cancels two transposes only where they meet. With a reshape between them, it copies the tensor.
    """
    # For each view: its source, and the nested loops that read the source in the view's order.
    views: dict[ir.Value, tuple[ir.Value, list[_Run]]] = {}
    for op in ir.operations(ir.main_function(module)):
        if not ir.is_view(op) or _size(op.result) < 2:
            continue
        operand, order = op.operands[0], _order(op)
        whole = [_Run(_size(operand), 1)]
        source, runs = views.get(operand, (operand, whole))
        axes = _by_axis(runs, operand.type.shape) if order else [runs]
        if axes is None:
            source, axes = operand, _by_axis(whole, operand.type.shape) or []
        runs = _merged([run for axis in order or [0] for run in axes[axis]])
        result = op.result
        if source != operand:
            with mlir.InsertionPoint(op), op.location:
                result = _build(source, runs, result.type.shape)
            ir.replace(op, [result])
        views[result] = source, runs
    return module


def _size(value: ir.Value) -> int:
    return math.prod(value.type.shape)


def _order(view: ir.Op) -> list[int]:
    """Return the operand's axes in the order that the result has them, or nothing for a reshape."""
    if view.name == "stablehlo.transpose":
        return ir.ints(view.attributes["permutation"])
    if view.name == "stablehlo.broadcast_in_dim":
        targets = ir.ints(view.attributes["broadcast_dimensions"])
        return sorted(range(len(targets)), key=targets.__getitem__)
    return []


def _by_axis(runs: list[_Run], shape: list[int]) -> list[list[_Run]] | None:
    """Split the loops at the edges of the axes. Return None if an edge does not divide a loop."""
    waiting, axes = runs[::-1], []
    for size in shape:
        axis = []
        while size > 1:
            run = waiting.pop()
            if run.size > size and run.size % size == 0:
                waiting.append(_Run(run.size // size, run.stride))
                run = _Run(size, run.stride * run.size // size)
            elif size % run.size:
                return None
            axis.append(run)
            size //= run.size
        axes.append(axis)
    return axes


def _merged(runs: list[_Run]) -> list[_Run]:
    merged = runs[:1]
    for run in runs[1:]:
        if merged[-1].stride == run.size * run.stride:
            merged[-1] = _Run(merged[-1].size * run.size, run.stride)
        else:
            merged.append(run)
    return merged


def _build(source: ir.Value, runs: list[_Run], shape: list[int]) -> ir.Value:
    if len(runs) > 1:
        stored = sorted(runs, key=lambda run: -run.stride)
        source = stablehlo.transpose(_reshape(source, [run.size for run in stored]), list(map(stored.index, runs)))
    return _reshape(source, shape)


def _reshape(value: ir.Value, shape: list[int]) -> ir.Value:
    if value.type.shape == shape:
        return value
    return stablehlo.reshape(mlir.RankedTensorType.get(shape, value.type.element_type), value)
