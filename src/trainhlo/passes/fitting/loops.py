"""Writes out the rounds of a loop, for a chip that has none."""

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute
from trainhlo.hlo.loops import counter_of


def unroll(loop: ir.Op) -> bool:
    """Replace a counting loop by its rounds, and return whether it was one."""
    if not (counter := counter_of(loop)):
        return False
    condition, body = (region.blocks[0] for region in loop.regions)
    values = list(loop.operands)
    dtype = ir.shape_and_dtype(values[counter.position].type)[1]
    with mlir.InsertionPoint(loop), loop.location:
        for index in range(counter.rounds):
            arguments = list(values)
            arguments[counter.position] = stablehlo.constant(to_attribute(np.array(index, dtype)))
            results = ir.inlined(body, arguments)
            if counter.may_end_early:  # once the condition is false, the values stay, and so it stays false
                (goes_on,) = ir.inlined(condition, values)
                pairs = zip(results, values, strict=True)
                results = [old if new == old else stablehlo.select(goes_on, new, old) for new, old in pairs]
            values = results
    ir.replace(loop, values)
    return True
