"""Reads the attributes and shapes of a `stablehlo.gather` or `stablehlo.scatter` into one plain form."""

from dataclasses import dataclass
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Lookup:
    """Each position of the indices names a window of the operand. A gather returns those; a scatter is given them."""

    shape: tuple[int, ...]  # of the operand
    window: tuple[int, ...]  # its size along each axis of the operand
    positions: tuple[int, ...]  # the shape of the indices, without `index_axis`
    index_axis: int
    indexed: Pairs  # an axis of the operand, and the component of an index that says where its window starts
    batch: Pairs  # an axis of the operand, and the axis of the positions that goes along it
    kept: tuple[int, ...]  # the axes of the operand that the windows still have
    order: tuple[int, ...]  # the axes of the tensor of windows: those of the positions, and then those for `kept`

    @property
    def spread(self) -> tuple[int, ...]:
        """The shape of all windows, with every axis of the operand."""
        return self.positions + self.window

    @classmethod
    def of(cls, op: ir.Op, recovers_batch: bool = True) -> "Lookup":
        if op.name == "stablehlo.gather":
            numbers: Any = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
            indices, windows, own_axes = op.operands[1], op.result, numbers.offset_dims
            targets, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
            batch = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        else:
            numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
            indices, windows, own_axes = op.operands[len(op.results)], op.operands[-1], numbers.update_window_dims
            targets, dropped = numbers.scattered_dims_to_operand_dims, numbers.inserted_window_dims
            batch = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
        shape, index_axis, along = tuple(op.operands[0].type.shape), numbers.index_vector_dim, dict(batch)
        for component, axis in _counted_components(indices, index_axis) if recovers_batch else ():
            target = targets[component]
            if target in dropped and shape[target] == indices.type.shape[axis] and axis not in along.values():
                along[target] = axis
        kept = tuple(axis for axis in range(len(shape)) if axis not in (*dropped, *along))
        sizes = dict(zip(kept, (windows.type.shape[axis] for axis in own_axes), strict=True))
        return cls(
            shape,
            tuple(sizes.get(axis, 1) for axis in range(len(shape))),
            tuple(size for axis, size in enumerate(indices.type.shape) if axis != index_axis),
            index_axis,
            tuple((axis, component) for component, axis in enumerate(targets) if axis not in along),
            tuple((axis, own - (own > index_axis)) for axis, own in along.items()),
            kept,
            (*(axis for axis in range(windows.type.rank) if axis not in own_axes), *own_axes),
        )


def _counted_components(indices: ir.Value, index_axis: int) -> list[tuple[int, int]]:
    """List the components that only count along an axis. That is how StableHLO 1.0 writes a batch axis."""
    if ir.producer(indices) != "stablehlo.concatenate" or indices.owner.attributes["dimension"].value != index_axis:
        return []
    axes, component = [], 0
    for part in indices.owner.operands:
        if ir.producer(part) == "stablehlo.iota" and part.type.shape[index_axis] == 1:
            axes.append((component, part.owner.attributes["iota_dimension"].value))
        component += part.type.shape[index_axis]
    return [(component, axis) for component, axis in axes if axis != index_axis]
