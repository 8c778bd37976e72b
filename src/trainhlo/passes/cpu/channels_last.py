"""Moves the channel axis of convolutions' inputs and outputs to the end."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.jax_private import mlir, stablehlo

# Attributes with one entry for each axis, and attributes that name axes.
_PER_AXIS = {
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
    "stablehlo.reduce_window": ("window_dimensions", "window_strides", "base_dilations", "window_dilations"),
    "stablehlo.select_and_scatter": ("window_dimensions", "window_strides"),
}


def move_channels_last(module: ir.Module) -> ir.Module:
    """Make convolutions work on channels-last tensors, and keep that layout through the ops between them.

    XLA's CPU back end transposes around each convolution, and fuses the transposes into the neighbouring ops, which
    then read memory with a stride. Here each moved result is transposed back for its users. A user that can be moved
    too reads the moved result directly, which leaves most of those transposes unused.
    """
    mover = _Mover()
    for op in ir.operations(ir.main_function(module)):
        if op.name == "stablehlo.convolution":
            mover.move_convolution(op)
        elif mover.moved and (rule := _adapt_elementwise if op.name in ir.ELEMENTWISE else _RULES.get(op.name)):
            mover.move(op, rule)
    return module


# A rule adapts an op's attributes to operands whose `axis` is last, and says which axis of the results is last then.
# None says that the op cannot be moved, and is as it was.
Rule = Callable[[ir.Op, int], int | None]


class _Mover:
    """Moves ops one after the other, and remembers which values have a channels-last form."""

    def __init__(self) -> None:
        self.moved: dict[ir.Value, tuple[ir.Value, int]] = {}  # a value: its moved form, and the axis

    def move(self, op: ir.Op, rule: Rule) -> None:
        moved = next((self.moved[value] for value in op.operands if value in self.moved), None)
        if moved is None or (result_axis := rule(op, moved[1])) is None:
            return
        for position, value in enumerate(op.operands):
            if value.type.rank:
                self._move_operand(op, position, moved[1])
        self._move_results(op, result_axis)

    def move_convolution(self, op: ir.Op) -> None:
        conv = Convolution.of(op)
        lhs, rhs, out = conv.lhs_order, conv.rhs_order, conv.out_order
        if conv.is_weight_gradient:  # both operands are maps, and the result is none
            self._move_operand(op, 0, lhs[0])
            self._move_operand(op, 1, rhs[0])
            lhs, rhs = _renumbered(lhs, lhs[0], len(lhs)), _renumbered(rhs, rhs[0], len(rhs))
        else:
            self._move_operand(op, 0, lhs[1])
            self._move_results(op, out[1])
            lhs, out = _renumbered(lhs, lhs[1], len(lhs)), _renumbered(out, out[1], len(out))
        op.attributes["dimension_numbers"] = stablehlo.ConvDimensionNumbers.get(
            lhs[0], lhs[1], lhs[2:], rhs[1], rhs[0], rhs[2:], out[0], out[1], out[2:]
        )

    def _move_operand(self, op: ir.Op, position: int, axis: int) -> None:
        value = op.operands[position]
        moved, moved_axis = self.moved.get(value, (value, value.type.rank - 1))
        if moved_axis != axis:
            with mlir.InsertionPoint(op), op.location:
                moved = _with_axis_last(value, axis)
        op.operands[position] = moved

    def _move_results(self, op: ir.Op, axis: int) -> None:
        for result in op.results:
            if axis >= result.type.rank - 1:
                continue
            result.set_type(_moved_type(result, axis))
            with mlir.InsertionPoint.after(op), op.location:
                restored = stablehlo.transpose(result, np.argsort(_order(axis, result.type.rank)).tolist())
            result.replace_all_uses_except(restored, restored.owner.operation)
            self.moved[restored] = result, axis


def _with_axis_last(value: ir.Value, axis: int) -> ir.Value:
    if ir.producer(value) != "stablehlo.broadcast_in_dim":
        return stablehlo.transpose(value, _order(axis, value.type.rank))
    targets = _renumbered(ir.ints(value.owner.attributes["broadcast_dimensions"]), axis, value.type.rank)
    return stablehlo.broadcast_in_dim(_moved_type(value, axis), value.owner.operands[0], list(targets))


def _moved_type(value: ir.Value, axis: int) -> mlir.Type:
    shape = value.type.shape
    return mlir.RankedTensorType.get([shape[i] for i in _order(axis, len(shape))], value.type.element_type)


def _order(axis: int, rank: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


def _renumbered(axes: Sequence[int], moved: int, rank: int) -> tuple[int, ...]:
    return tuple(map(_order(moved, rank).index, axes))


def _set(op: ir.Op, name: str, values: Sequence[int]) -> None:
    op.attributes[name] = mlir.DenseI64ArrayAttr.get(list(values))


def _adapt_elementwise(op: ir.Op, axis: int) -> int:
    return axis


def _adapt_per_axis(op: ir.Op, axis: int) -> int | None:
    attributes, order = op.attributes, _order(axis, op.operands[0].type.rank)
    if "window_dimensions" in attributes and ir.ints(attributes["window_dimensions"])[axis] > 1:
        return None  # the order within a window decides ties
    for name in _PER_AXIS[op.name]:
        if name in attributes:
            _set(op, name, [ir.ints(attributes[name])[i] for i in order])
    if "padding" in attributes:
        padding: Any = np.array(attributes["padding"])[order]
        attributes["padding"] = mlir.DenseElementsAttr.get(padding)
    return axis


def _adapt_concatenate(op: ir.Op, axis: int) -> int:
    dimension = op.attributes["dimension"]
    (moved,) = _renumbered([dimension.value], axis, op.result.type.rank)
    op.attributes["dimension"] = mlir.IntegerAttr.get(dimension.type, moved)
    return axis


def _adapt_reduce(op: ir.Op, axis: int) -> int:
    reduced, rank = ir.ints(op.attributes["dimensions"]), op.operands[0].type.rank
    _set(op, "dimensions", sorted(_renumbered(reduced, axis, rank)))
    return rank if axis in reduced else axis - sum(each < axis for each in reduced)


def _adapt_broadcast(op: ir.Op, axis: int) -> int:
    targets = ir.ints(op.attributes["broadcast_dimensions"])
    reordered = [targets[i] for i in _order(axis, len(targets))]
    _set(op, "broadcast_dimensions", _renumbered(reordered, targets[axis], op.result.type.rank))
    return targets[axis]


def _adapt_reshape(op: ir.Op, axis: int) -> int | None:
    """Move a reshape only if it keeps the axis whole, with as many values before it."""
    old, new = op.operands[0].type.shape, op.result.type.shape
    kept = (i for i, size in enumerate(new) if size == old[axis] and math.prod(new[:i]) == math.prod(old[:axis]))
    return next(kept, None)


_RULES: dict[str, Rule] = dict.fromkeys(_PER_AXIS, _adapt_per_axis) | {
    "stablehlo.concatenate": _adapt_concatenate,
    "stablehlo.reduce": _adapt_reduce,
    "stablehlo.broadcast_in_dim": _adapt_broadcast,
    "stablehlo.reshape": _adapt_reshape,
}
