"""Writes out the rounds of a loop, for a chip that has none."""

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute
from trainhlo.hlo.loops import counter_of


def unroll(loop: ir.Op) -> bool:
    """Replace a counting loop by its rounds, and return whether it was one."""
    if not (counter := counter_of(loop)):
        return False
    (position, rounds), values = counter, list(loop.operands)
    dtype = ir.shape_and_dtype(values[position].type)[1]
    with mlir.InsertionPoint(loop), loop.location:
        for index in range(rounds):
            values[position] = stablehlo.constant(to_attribute(np.array(index, dtype)))
            values = ir.inlined(loop.regions[1].blocks[0], values)
    ir.replace(loop, values)
    return True
