"""Measures how far a correct chip may be off by its roundings, by rounding in other ways on XLA.

The allowance is the distance between XLA with and without that rounding. It is not taken from eager PyTorch's results,
since it would then grow by any fault of the module itself.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.artifact.arrays import is_exact, is_float8
from trainhlo.artifact.distance import NOISE_FACTOR, distance
from trainhlo.artifact.reference import Case
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, tensor_type
from trainhlo.passes import Pass, apply_passes
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.passes.inline import inline_calls, inline_composites
from trainhlo.passes.precision import is_widened_float8
from trainhlo.passes.splice import Splicer
from trainhlo.run.protocol import compile_module

DROPPED_BITS = {"tf32": 13, "bf16": 16}  # of float32's mantissa; the finest first
_NEAREST, _TOWARDS_ZERO = 0, 1  # any other rounding is at random, with that number as its seed
_COARSE_RUNS = 6
# The bits of a float32 that are rounded at random for noise: several times a runtime's error, or one bit of 16.
_NOISY_BITS = {"float32": 5, "float16": 14, "bfloat16": 17}
_APPROXIMATED = {
    f"stablehlo.{name}"
    for family in (
        "divide power sqrt rsqrt cbrt exponential exponential_minus_one log log_plus_one",
        "logistic tanh sine cosine tan atan2",
    )
    for name in family.split()
}


class Rounding(NamedTuple):
    """One way to round, and the factor on the error that it makes."""

    dropped: int  # bits of the operands of matmuls
    mode: int
    factor: float


def roundings(precision: str | None, runs: int) -> list[Rounding]:
    """List the emulations of a chip. `runs` of them round at random."""
    seeds = [int(seed) | 1 for seed in np.random.default_rng(0).integers(2**31, 2**32, runs)]
    if precision is None:
        return [Rounding(0, seed, NOISE_FACTOR) for seed in seeds]
    # The random ones are coarser than the chip, so that they also flip the ReLUs and the signs that the chip flips
    # only by bad luck.
    bits = DROPPED_BITS[precision]
    exact = [Rounding(bits, _NEAREST, 3.0), Rounding(bits, _TOWARDS_ZERO, 1.5)]
    return exact + [Rounding(bits + 1, seed, 1.5) for seed in seeds]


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
    """A module on XLA's CPU back end, with a `Rounding` as a further argument.

    With `everywhere`, a random rounding also moves what any correct runtime computes in its own way: the terms of sums,
    and the results of approximations. Round numbers stay as they are, so counters and masks stay exact.
    """

    def __init__(self, module: bytes, everywhere: bool = False) -> None:
        self._run = None
        with ir.opened(module) as parsed:
            self._count = len(ir.main_types(parsed)[1])
            has_products = any(_may_be_rounded(op) for op in ir.walk(parsed))
        if has_products or everywhere:
            rounded = functools.partial(_with_rounding, everywhere=everywhere)
            passes: list[Pass] = [drop_aliasing, inline_composites, inline_calls, rounded]
            self._run = compile_module(apply_passes(module, passes), "xla", "cpu")

    def run(self, rounding: Rounding, *arguments: np.ndarray) -> list[np.ndarray]:
        assert self._run is not None
        return list(map(np.asarray, self._run(*arguments, np.array(rounding[:2], np.uint32))))

    def allowances(
        self, arguments: Sequence[np.ndarray], precision: str | None, runs: int = _COARSE_RUNS
    ) -> list[Allowance]:
        """Return the allowance of each result of `@main`."""
        allowances = [Allowance()] * self._count
        if self._run is None:
            return allowances
        exact = self.run(Rounding(0, _TOWARDS_ZERO, 0), *arguments)
        for rounding in roundings(precision, runs):
            for i, (result, wanted) in enumerate(zip(self.run(rounding, *arguments), exact, strict=True)):
                if is_exact(wanted.dtype.name):
                    count = math.ceil(rounding.factor * np.sum(result != wanted))
                    allowances[i] = Allowance(elements=max(allowances[i].elements, count))
                elif math.isfinite(error := rounding.factor * distance(result, wanted)):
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


def _with_rounding(module: ir.Module, everywhere: bool) -> ir.Module:
    main, splicer = ir.main_function(module), Splicer(module)
    old = ir.function_type(main)
    setting = ir.body(main).add_argument(tensor_type([2], "uint32"), mlir.Location.unknown())
    ir.set_function_type(main, [*old.inputs, setting.type], old.results)

    def through(function: Any, value: ir.Value) -> ir.Value:
        return splicer.call(function, function, [value, setting], [value.type])[0]

    def may_be_noisy(value: ir.Value) -> bool:
        return ir.shape_and_dtype(value.type)[1] in _NOISY_BITS

    for op in ir.walk(main):
        is_noisy = everywhere and op.parent.name in ir.CONTROL_FLOW
        has_noisy_result = is_noisy and (op.name in _APPROXIMATED or _is_float8_matmul(op))
        with mlir.InsertionPoint(op):
            for i in _terms(op) if is_noisy else ():
                if may_be_noisy(op.operands[i]):
                    op.operands[i] = through(_noisy, op.operands[i])
            for i in _may_be_rounded(op):
                op.operands[i] = through(_rounded, op.operands[i])
            if has_noisy_result and may_be_noisy(op.result):
                ir.replace(op, [through(_noisy, op.clone().result)])
    return module


def _is_float8_matmul(op: ir.Op) -> bool:
    """Return whether an op sums terms that have no bits to lose, so that its result must lose some."""
    return op.name in ir.PRODUCTS and all(
        is_float8(ir.shape_and_dtype(value.type)[1]) or is_widened_float8(value) for value in op.operands
    )


def _terms(op: ir.Op) -> tuple[int, ...]:
    """Return the positions of the operands that an op sums in an order of its own."""
    if op.name in ir.PRODUCTS:
        return 0, 1
    position = {"stablehlo.reduce": 0, "stablehlo.reduce_window": 0, "stablehlo.scatter": 2}.get(op.name)
    return (position,) if position is not None and ir.is_just(op.regions[0], "stablehlo.add") else ()


def _noisy(x: jax.Array, setting: jax.Array) -> jax.Array:
    dropped = jnp.where(setting[1] > _TOWARDS_ZERO, jnp.uint32(_NOISY_BITS[x.dtype.name]), 0)
    return _rounded(x, jnp.stack([dropped, setting[1]]))


def _rounded(x: jax.Array, setting: jax.Array) -> jax.Array:
    dropped, rounding = setting
    bits, low = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32), (jnp.uint32(1) << dropped) - 1
    to_even, at_random = (low >> 1) + ((bits >> dropped) & 1), (bits * rounding >> 12) & low
    offset = jnp.where(rounding == _NEAREST, to_even, jnp.where(rounding == _TOWARDS_ZERO, 0, at_random))
    result = lax.bitcast_convert_type((bits + offset) & ~low, jnp.float32).astype(x.dtype)
    return jnp.where(jnp.isfinite(x) & jnp.isfinite(result), result, x)
