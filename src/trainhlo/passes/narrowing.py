"""Replaces a module's 64-bit types by 32-bit ones, for hardware that has none."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainhlo.artifact.narrowing import NARROWER_IN_MODULE, narrow_array
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import tensor_type, to_attribute
from trainhlo.hlo.location import Origin
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.simplify import simplify

# These read or make the bits of a value, so they mean something else on a narrower one.
_DEPEND_ON_WIDTH = {
    f"stablehlo.{name}"
    for name in ("bitcast_convert", "count_leading_zeros", "popcnt", "rng_bit_generator", "shift_left")
}
# The first operand with which each of these fills.
_FILLS: dict[str, Callable[[ir.Op], int]] = {
    "stablehlo.select": lambda op: 1,
    "stablehlo.pad": lambda op: 1,
    "stablehlo.reduce": lambda op: len(op.results),
    "stablehlo.reduce_window": lambda op: len(op.results),
}
_ORDERS = ir.MOVES_VALUES | {f"stablehlo.{name}" for name in ("select", "maximum", "minimum", "clamp")}


def narrow_types(module: ir.Module) -> ir.Module:
    """Give every 64-bit value a 32-bit type. Raises `ArgumentError` for a constant or an op that needs all 64 bits."""
    ops = ir.walk(simplify(inline_calls(module)))  # so that the uses of a constant can be followed
    for op in ops:
        if op.name in _DEPEND_ON_WIDTH and any(x.type != _narrow_type(x.type) for x in (*op.operands, *op.results)):
            raise ArgumentError(f"cannot narrow the step: {op.name}{_place(op)} works on the bits of a 64-bit value")
    for op in ops:
        if op.name == "stablehlo.constant" and op.result.type != _narrow_type(op.result.type):
            op.attributes["value"] = to_attribute(_narrow_constant(op))
        if op.name == "func.func":
            old = ir.function_type(op)
            ir.set_function_type(op, list(map(_narrow_type, old.inputs)), list(map(_narrow_type, old.results)))
        for value in (*op.results, *ir.block_arguments(op)):
            value.set_type(_narrow_type(value.type))
    return module


def _narrow_type(wide: Any) -> Any:
    shape, dtype = ir.shape_and_dtype(wide)
    return tensor_type(shape, NARROWER_IN_MODULE[dtype]) if dtype in NARROWER_IN_MODULE else wide


def _place(op: ir.Op) -> str:
    layer = Origin.of(op).layer
    return f" in {layer}" if layer else ""


def _stands_for_a_limit(constant: ir.Value, is_float: bool, is_limit: bool) -> bool:
    """Return whether a constant that is too large may become the largest value that fits.

    That holds where it fills: as a mask's "minus a lot", a lookup's value out of range, or the start of a maximum. An
    integer that is just some large number must also never be computed with or returned.
    """
    if is_float and is_limit:
        return True
    pending, seen = [(constant, False)], set[ir.Value]()
    while pending:
        value, is_filled = pending.pop()
        for use in value.uses:
            user = use.owner.operation
            fills = user.name in _FILLS and use.operand_number >= _FILLS[user.name](user)
            is_compared = user.name == "stablehlo.compare" and is_filled
            if is_compared or (fills and (is_float or is_limit)):
                continue
            reduces = user.name.startswith("stablehlo.reduce") and len(user.regions)
            if not (user.name in _ORDERS or (reduces and any(ir.is_just(user.regions[0], x) for x in _ORDERS))):
                return False
            pending += [(result, is_filled or fills) for result in set(user.results) - seen]
            seen.update(user.results)
    return True


def _narrow_constant(op: ir.Op) -> np.ndarray:
    values = np.array(op.attributes["value"])
    dtype = NARROWER_IN_MODULE[values.dtype.name]
    if values.dtype.kind in "iuf":
        wide, slim = ((np.finfo if values.dtype.kind == "f" else np.iinfo)(kind) for kind in (values.dtype, dtype))
        beyond = np.isfinite(values) & ((values < slim.min) | (values > slim.max))
        is_limit = bool(np.isin(values[beyond], (wide.min, wide.max)).all())
        if beyond.any() and _stands_for_a_limit(op.result, values.dtype.kind == "f", is_limit):
            values = np.where(beyond, values.clip(slim.min, slim.max), values)
    cast = narrow_array(f"a constant{_place(op)}", values)
    if (vanished := values[(cast == 0) & (values != 0)]).size:
        raise ArgumentError(
            f"cannot narrow the step: a constant{_place(op)} holds {vanished[0]}, which is 0 in {dtype}"
        )
    return cast
