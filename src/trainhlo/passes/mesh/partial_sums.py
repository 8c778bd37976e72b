"""Checks that one device's part of a decomposition needs nothing of the others, but for a sum of its results."""

import numpy as np

from trainhlo.hlo import collectives, ir
from trainhlo.hlo.sharding import Axes, Sizes, axes_within, size_of
from trainhlo.passes.mesh.standard import Unsplittable

_LINEAR = ir.MOVES_VALUES | {f"stablehlo.{name}" for name in ("add", "subtract", "negate", "select")}
_BILINEAR = {"stablehlo.multiply", "stablehlo.dot_general"}
_NEEDS_OTHERS = "split as the step's tensors are, it needs values that other devices have"


def drop_sums(module: ir.Module, mesh: Sizes, checks: bool = True) -> list[Axes]:
    """Remove each `all_reduce`, and return the axes over which each result must then be summed."""
    main = ir.main_function(module)
    for op in ir.walk(module):
        if op.name == "stablehlo.replica_id":
            raise Unsplittable("its result depends on where a share lies in the whole tensor")
        if op.name in collectives.OPS and (op.name != collectives.ALL_REDUCE or op.parent != main):
            raise Unsplittable(_NEEDS_OTHERS)
    partial: dict[ir.Value, frozenset[str]] = {}
    flags: set[ir.Value] = set()  # such as whether all indices are valid, of which only this share's are then known
    *ops, returned = ir.operations(main)
    for op in ops:
        sources = [x for nested in ir.walk(op) for x in nested.operands if x in partial or x in flags]
        if op.name == collectives.ALL_REDUCE and ir.shape_and_dtype(op.results[0].type)[1] == "bool":
            flags.update(op.results)
        elif op.name == collectives.ALL_REDUCE:
            group = collectives.groups_of(op)[0]
            axes = axes_within(mesh, group)
            if not ir.is_just(op.regions[0], "stablehlo.add") or size_of(mesh, axes) != len(group):
                raise Unsplittable(_NEEDS_OTHERS)
            partial |= {
                y: partial.get(x, frozenset()).union(axes) for x, y in zip(op.operands, op.results, strict=True)
            }
        elif sources and op.name in ir.MOVES_VALUES and flags.issuperset(op.operands):
            flags.add(op.result)
        elif sources:
            if checks and not _is_linear(op, partial, flags):
                raise Unsplittable(_NEEDS_OTHERS)
            if axes_of_sources := [partial[x] for x in sources if x in partial]:
                partial |= dict.fromkeys(op.results, axes_of_sources[0])
    if flags.intersection(returned.operands):
        raise Unsplittable(_NEEDS_OTHERS)
    sums = [tuple(axis for axis in mesh if axis in partial.get(value, ())) for value in returned.operands]
    for op in ops:
        if op.name == collectives.ALL_REDUCE:
            ir.replace(op, list(op.operands))
    return sums


def _is_linear(op: ir.Op, partial: dict[ir.Value, frozenset[str]], flags: set[ir.Value]) -> bool:
    """Return whether an op's results on the devices' terms add up to its result on their sum."""
    operands = list(op.operands)
    if op.name == "stablehlo.select":
        condition, *operands = operands
        if condition in flags and not any(map(_is_nan, operands)):  # a NaN in one term reaches the sum
            return False
        if not any(x in partial or x in flags for x in operands):
            return True
    if flags.intersection(operands):
        return False
    if op.name in _BILINEAR:
        return sum(x in partial for x in operands) == 1
    is_sum = op.name == "stablehlo.reduce" and ir.is_just(op.regions[0], "stablehlo.add")
    is_cast = op.name == "stablehlo.convert" and ir.is_float(op.result)
    terms = {partial.get(x) for x in operands if not ir.is_zero(x) and not _is_nan(x)}
    return (op.name in _LINEAR or is_sum or is_cast) and len(terms) == 1


def _is_nan(value: ir.Value) -> bool:
    value = ir.before_broadcasts(value)
    is_constant = ir.producer(value) == "stablehlo.constant" and ir.is_float(value)
    return is_constant and bool(np.isnan(ir.constant_array(value.owner)).all())
