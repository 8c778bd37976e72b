"""Says along which axes an op can be computed in shares."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.hlo.lookup_attributes import Lookup


class Split(NamedTuple):
    """A tensor's axis, seen as [outer, replica, rest]. A reshape that merges the batch into time makes `outer` > 1."""

    axis: int
    outer: int = 1


class Along(NamedTuple):
    """One way to share an op: the axis of each operand, or None for the whole, and that of the results."""

    operands: tuple[int | None, ...]
    result: int | None
    combiner: str = "add"  # of the replicas' results, if those have no axis


def ways(op: ir.Op) -> list[Along]:
    if op.name in ir.ELEMENTWISE or (op.name == "stablehlo.bitcast_convert" and _shape(op) == op.result.type.shape):
        return list(_where(op, lambda axis: True))
    return list(_RULES.get(op.name.removeprefix("stablehlo."), lambda op: ())(op))


def reshaped(split: Split, shape: list[int], new_shape: list[int], count: int) -> Split | None:
    """Return where a split is after a reshape, or None if an edge between two axes cuts through it."""
    before = math.prod(shape[: split.axis]) * split.outer
    for axis in range(len(new_shape)):
        start, end = math.prod(new_shape[:axis]), math.prod(new_shape[: axis + 1])
        if end and before % start == 0 and end % (before * count) == 0:
            return Split(axis, before // start)
    return None


def _shape(op: ir.Op) -> list[int]:
    return op.operands[0].type.shape


def _where(op: ir.Op, is_untouched: Callable[[int], bool]) -> Iterator[Along]:
    """For an op whose operands are scalars or have the results' axes."""
    for axis, size in enumerate(op.results[0].type.shape):
        axes = tuple(axis if value.type.rank else None for value in op.operands)
        if all(value.type.shape[axis] == size for value in op.operands if value.type.rank) and is_untouched(axis):
            yield Along(axes, axis)


def _ints(op: ir.Op, name: str) -> list[int]:
    return ir.ints(op.attributes[name])


def _is_in_place(op: ir.Op, axis: int) -> bool:
    names = ("window_dimensions", "window_strides", "base_dilations")
    is_padded = "padding" in op.attributes and np.array(op.attributes["padding"])[axis].any()
    return not is_padded and all(_ints(op, name)[axis] == 1 for name in names if name in op.attributes)


def _broadcast(op: ir.Op) -> Iterator[Along]:
    sources = {
        axis: source_axis
        for source_axis, axis in enumerate(_ints(op, "broadcast_dimensions"))
        if _shape(op)[source_axis] > 1
    }
    return (Along((sources.get(axis),), axis) for axis in range(op.result.type.rank))


def _combiner(op: ir.Op, start: ir.Value) -> str | None:
    """Return an op's combiner, if it does no harm that every replica begins with `start`."""
    names = ("maximum", "minimum", "and", "or", *["add"] * ir.is_zero(start))
    return next((name for name in names if ir.is_just(op.regions[0], f"stablehlo.{name}")), None)


def _reduce(op: ir.Op) -> Iterator[Along]:
    count, reduced = len(op.results), _ints(op, "dimensions")
    for axis in range(len(_shape(op))):
        operands = (axis,) * count + (None,) * count
        if axis not in reduced:
            yield Along(operands, axis - sum(each < axis for each in reduced))
        elif count == 1 and (combiner := _combiner(op, op.operands[1])):
            yield Along(operands, None, combiner)


def _dot_general(op: ir.Op) -> Iterator[Along]:
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = list(zip(numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions, strict=True))
    summed = list(zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True))
    left, right = (
        [axis for axis in range(op.operands[side].type.rank) if all(pair[side] != axis for pair in batch + summed)]
        for side in (0, 1)
    )
    kept: list[tuple[int | None, ...]] = [*batch, *((axis, None) for axis in left), *((None, axis) for axis in right)]
    yield from (Along(pair, axis) for axis, pair in enumerate(kept))
    yield from (Along(pair, None) for pair in summed)


def _convolution(op: ir.Op) -> Iterator[Along]:
    conv = Convolution.of(op)
    if conv.batch_groups == 1:
        yield Along((conv.lhs_order[0], None), conv.out_order[0])
    if conv.feature_groups == 1:  # a weight's gradient has the batch where a layer has its input features
        yield Along((conv.lhs_order[1], conv.rhs_order[1]), None)


def _lookup_axes(op: ir.Op) -> Iterator[tuple[int | None, int | None, int]]:
    """Yield the axes of a gather's or scatter's operand, indices and windows that go together."""
    lookup = Lookup.of(op, recovers_batch=False)
    along, count = {position: axis for axis, position in lookup.batch}, len(lookup.positions)
    for position in range(count):
        yield along.get(position), position + (position >= lookup.index_axis), lookup.order[position]
    for axis, source_axis in zip(lookup.kept, lookup.order[count:], strict=True):
        if lookup.window[axis] == lookup.shape[axis] and axis not in dict(lookup.indexed):
            yield axis, None, source_axis


def _scatter(op: ir.Op) -> Iterator[Along]:
    for axes in _lookup_axes(op) if len(op.results) == 1 else ():
        if axes[0] is not None:
            yield Along(axes, axes[0])
        elif combiner := _combiner(op, op.operands[0]):
            yield Along(axes, None, combiner)


def _sorted_axis(op: ir.Op) -> int:
    return (op.attributes["dimension"].value if "dimension" in op.attributes else -1) % len(_shape(op))


_RULES: dict[str, Callable[[ir.Op], Iterator[Along]]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": lambda op: (Along((source_axis,), axis) for axis, source_axis in enumerate(_ints(op, "permutation"))),
    "slice": lambda op: _where(op, lambda axis: True),
    "dynamic_slice": lambda op: _where(op, lambda axis: True),
    "dynamic_update_slice": lambda op: _where(op, lambda axis: True),
    "concatenate": lambda op: _where(op, lambda axis: True),
    "pad": lambda op: _where(
        op, lambda axis: not _ints(op, "edge_padding_low")[axis] | _ints(op, "interior_padding")[axis]
    ),
    "reverse": lambda op: _where(op, lambda axis: axis not in _ints(op, "dimensions")),
    "sort": lambda op: _where(op, lambda axis: axis != _sorted_axis(op)),
    "reduce_window": lambda op: _where(op, lambda axis: _is_in_place(op, axis)),
    "select_and_scatter": lambda op: _where(op, lambda axis: _is_in_place(op, axis)),
    "reduce": _reduce,
    "dot_general": _dot_general,
    "convolution": _convolution,
    "gather": lambda op: (Along(axes[:2], axes[2]) for axes in _lookup_axes(op)),
    "scatter": _scatter,
}
