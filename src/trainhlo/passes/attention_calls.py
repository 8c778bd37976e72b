"""Finds the attention composites that a kernel could replace."""

from collections.abc import Iterator
from typing import NamedTuple

from trainhlo.hlo import ir
from trainhlo.passes.kernels import python_attributes

FORWARD, BACKWARD = "trainhlo.attention", "trainhlo.attention_backward"
MIN_SCORES = 512 * 512  # of one head, from which a sequence counts as long


class Call(NamedTuple):
    """What one composite computes. Its operands are the query, key and value, any mask, and any gradient."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    dtype: str  # of the output. Under autocast, operands may be wider
    scale: float
    is_causal: bool
    has_mask: bool
    gradients: tuple[int, ...]  # the operands that the backward gives a gradient for; none for the forward


def calls_in(module: ir.Module) -> Iterator[tuple[ir.Op, Call]]:
    """Yield the calls on four dimensions without dropout, whose draws are the step's own, or a mask that trains."""
    for op in ir.walk(module):
        if op.name != "stablehlo.composite" or op.attributes["name"].value not in (FORWARD, BACKWARD):
            continue
        attributes, is_backward = python_attributes(op), op.attributes["name"].value == BACKWARD
        has_mask, gradients = bool(attributes.get("mask")), tuple(attributes.get("grad_operands", ()))
        if attributes.get("dropout_p") != 0 or len(op.operands) != 3 + has_mask + is_backward or 3 in gradients:
            continue
        query, key, value = (ir.shape_and_dtype(operand.type)[0] for operand in list(op.operands)[:3])
        is_plain = all(len(shape) == 4 and 0 not in shape for shape in (query, key, value))
        if is_plain and query[0] == key[0] and key[:3] == value[:3] and query[1] % key[1] == 0:
            dtype = ir.shape_and_dtype((list(op.operands)[-1] if is_backward else op.results[0]).type)[1]
            yield op, Call(query, key, dtype, attributes["scale"], attributes["is_causal"], has_mask, gradients)
