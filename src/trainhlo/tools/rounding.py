"""Measures how far a correct chip may be off if it rounds the operands of matmuls, by doing so on XLA.

The allowance is the distance between XLA with and without that rounding. It is not taken from eager PyTorch's results,
since it would then grow by any fault of the module itself.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.artifact.arrays import is_exact
from trainhlo.artifact.distance import distance
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, tensor_type
from trainhlo.passes import apply_passes
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.passes.inline import inline_calls, inline_composites
from trainhlo.passes.splice import Splicer
from trainhlo.run.protocol import compile_module

DROPPED_BITS = {"tf32": 13, "bf16": 16}  # of float32's mantissa; the finest first
_NEAREST, _TOWARDS_ZERO = 0, 1  # any other rounding is at random, with that number as its seed
# Each emulation: its rounding, how many more bits it drops, and the factor on its error. The random ones are coarser
# than the chip, so that they also flip the ReLUs and the signs that the chip flips only by bad luck.
_EMULATIONS = (
    (_NEAREST, 0, 3.0),
    (_TOWARDS_ZERO, 0, 1.5),
    *((seed, 1, 1.5) for seed in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xD3A2646D)),
)


def checked_precision(precision: Any) -> str | None:
    """Return the name of a precision as this module has it. Raises `ArgumentError` for an unknown one."""
    name = str(precision).lower().replace("bfloat16", "bf16")
    if precision is not None and name not in DROPPED_BITS:
        raise ArgumentError(f"precision is {precision!r}: use 'bf16' or 'tf32', or leave it out for exact matmuls")
    return None if precision is None else name


class Allowance(NamedTuple):
    """How far rounded matmuls may move one result."""

    norm: float = 0.0
    elements: int = 0  # of an integer or boolean result


class Emulator:
    """A module on XLA's CPU back end, with the rounding of its matmuls as a further argument."""

    def __init__(self, module: bytes) -> None:
        self._run = None
        with ir.opened(module) as parsed:
            self._count = len(ir.main_types(parsed)[1])
            has_products = any(_may_be_rounded(op) for op in ir.walk(parsed))
        if has_products:
            passes = [drop_aliasing, inline_composites, inline_calls, _round_operands]
            self._run = compile_module(apply_passes(module, passes), "xla", "cpu")

    def allowances(self, arguments: Sequence[np.ndarray], precision: str) -> list[Allowance]:
        """Return the allowance of each result of `@main`."""
        allowances = [Allowance()] * self._count
        if self._run is None:
            return allowances
        exact = list(map(np.asarray, self._run(*arguments, np.array([0, _TOWARDS_ZERO], np.uint32))))
        for rounding, coarser, factor in _EMULATIONS:
            results = self._run(*arguments, np.array([DROPPED_BITS[precision] + coarser, rounding], np.uint32))
            for i, (result, wanted) in enumerate(zip(map(np.asarray, results), exact, strict=True)):
                if is_exact(wanted.dtype.name):
                    allowances[i] = Allowance(
                        elements=max(allowances[i].elements, math.ceil(factor * np.sum(result != wanted)))
                    )
                elif math.isfinite(error := factor * distance(result, wanted)):
                    allowances[i] = Allowance(max(allowances[i].norm, error))
        return allowances


def widened(case: Case, signature: Signature, arguments: Sequence[np.ndarray], allowed: Sequence[Allowance]) -> Case:
    """Add the allowances to a case. A result that rounding may move as far as the step does is no longer judged."""
    tolerance, leeway, unjudged = dict(case.tolerance), dict(case.leeway), dict.fromkeys(case.unjudged)
    for position, (spec, (norm, count)) in enumerate(zip(signature.results, allowed, strict=True)):
        name, expected = spec.name, case.expected[spec.name]
        before = arguments[position] if position < len(signature.state) else np.zeros(spec.shape, spec.dtype)
        tolerance[name] += norm
        leeway |= {name: leeway.get(name, 0) + count} if count else {}
        if (count and count >= expected.size) or (norm and norm >= distance(before, expected)):
            unjudged[name] = None
    return dataclasses.replace(case, tolerance=tolerance, leeway=leeway, unjudged=tuple(unjudged))


def _may_be_rounded(op: ir.Op) -> list[int]:
    dtypes = (ir.shape_and_dtype(value.type)[1] for value in op.operands) if op.name in ir.PRODUCTS else ()
    return [i for i, dtype in enumerate(dtypes) if dtype in ("float32", "float16")]


def _round_operands(module: ir.Module) -> ir.Module:
    main, splicer = ir.main_function(module), Splicer(module)
    old = ir.function_type(main)
    setting = ir.body(main).add_argument(tensor_type([2], "uint32"), mlir.Location.unknown())
    ir.set_function_type(main, [*old.inputs, setting.type], old.results)
    for op in ir.walk(main):
        for i in _may_be_rounded(op):
            with mlir.InsertionPoint(op):
                (op.operands[i],) = splicer.call(_rounded, "round", [op.operands[i], setting], [op.operands[i].type])
    return module


def _rounded(x: jax.Array, setting: jax.Array) -> jax.Array:
    dropped, rounding = setting
    bits, low = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32), (jnp.uint32(1) << dropped) - 1
    to_even, at_random = (low >> 1) + ((bits >> dropped) & 1), (bits * rounding >> 12) & low
    offset = jnp.where(rounding == _NEAREST, to_even, jnp.where(rounding == _TOWARDS_ZERO, 0, at_random))
    result = lax.bitcast_convert_type((bits + offset) & ~low, jnp.float32).astype(x.dtype)
    return jnp.where(jnp.isfinite(x) & jnp.isfinite(result), result, x)
