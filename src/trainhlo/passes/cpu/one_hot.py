"""Turns a sum under a one-hot mask into a lookup."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.passes.splice import Splicer

_LARGE = 1 << 16  # below this, compiling the lookup costs more than it ever saves


def look_up_one_hot_sums(module: ir.Module) -> ir.Module:
    """Replace each large `sum(where(iota == labels, values, 0), axis)` by a gather.

    Cross-entropy has two such sums. XLA's CPU back end would write each masked tensor, which is as large as the logits,
    to memory.
    """
    splicer = Splicer(module)
    for op in ir.operations(ir.main_function(module)):
        if op.name == "stablehlo.reduce" and (match := _match(op)):
            axis, values, labels = match
            splicer.replace(op, functools.partial(_look_up, axis), ("look_up", axis), [values, labels])
    return module


def _match(reduce: ir.Op) -> tuple[int, ir.Value, ir.Value] | None:
    """Return the axis, the values and the labels of a one-hot sum, or None for another reduction."""
    masked, axes = reduce.operands[0], ir.ints(reduce.attributes["dimensions"])
    if ir.producer(masked) != "stablehlo.select" or len(axes) != 1 or np.prod(masked.type.shape) < _LARGE:
        return None
    mask, values, otherwise = masked.owner.operands
    is_sum = ir.is_just(reduce.regions[0], "stablehlo.add") and ir.is_zero(reduce.operands[1])
    if not (is_sum and ir.is_zero(otherwise) and ir.producer(mask) == "stablehlo.compare"):
        return None
    positions, labels = mask.owner.operands
    matches = (
        stablehlo.ComparisonDirectionAttr(mask.owner.attributes["comparison_direction"]).value == "EQ"
        and ir.producer(positions) == "stablehlo.iota"
        and positions.owner.attributes["iota_dimension"].value == axes[0]
        and ir.shape_and_dtype(labels.type)[1] in ("int32", "int64")
        and _is_constant_along(labels, axes[0])
        and reduce.result.type.element_type == values.type.element_type
    )
    return (axes[0], values, labels) if matches else None


def _is_constant_along(value: ir.Value, axis: int) -> bool:
    if ir.producer(value) != "stablehlo.broadcast_in_dim":
        return False
    targets = ir.ints(value.owner.attributes["broadcast_dimensions"])
    return axis not in targets or value.owner.operands[0].type.shape[targets.index(axis)] == 1


def _look_up(axis: int, values: jax.Array, labels: jax.Array) -> jax.Array:
    labels = lax.slice_in_dim(labels, 0, 1, axis=axis)
    picked = jnp.take_along_axis(values, labels, axis, mode="clip")
    return lax.select((labels >= 0) & (labels < values.shape[axis]), picked, jnp.zeros_like(picked)).squeeze(axis)
