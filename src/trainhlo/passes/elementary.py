"""Writes out the elementary functions that IREE gets wrong at their edges or lacks, and that a chip may lack."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type
from trainhlo.passes.splice import Splicer

# Pi / 2 in short parts, whose products with a quadrant's number are exact.
_HALF_PI = {
    "float32": ("0x1.92p0", "0x1.fb4p-12", "0x1.4442d2p-24"),
    "float64": ("0x1.921fb5p0", "0x1.110b46p-26", "0x1.1a62633145c07p-54"),
}


def _is_negative(x: jax.Array) -> jax.Array:
    return (x < 0) | (1 / x < 0)  # -0 too


def power(base: jax.Array, exponent: jax.Array, of_positive: Callable[..., jax.Array] = lax.pow) -> jax.Array:
    """Complete `exp(exponent * log(base))`, as IREE has it, which is NaN for a negative base and for 0 to the 0."""
    size = jnp.where((exponent == 0) | (abs(base) == 1), 1, of_positive(abs(base), exponent))
    size = jnp.where((base == 0) & (abs(exponent) > 0), jnp.where(exponent > 0, 0, jnp.inf).astype(size.dtype), size)
    is_whole = lax.floor(exponent) == exponent
    is_odd = is_whole & (lax.floor(exponent / 2) * 2 != exponent)
    is_negative = _is_negative(base)
    return jnp.where((base < 0) & (base != -jnp.inf) & ~is_whole, jnp.nan, jnp.where(is_negative & is_odd, -size, size))


def sine(x: jax.Array, quarter_turns: int = 0) -> jax.Array:
    quadrant = lax.round(x * (2 / math.pi))
    for part in map(float.fromhex, _HALF_PI[x.dtype.name]):
        x = x - quadrant * part
    quadrant += quarter_turns
    quadrant -= 4 * lax.floor(quadrant / 4)
    sine = cosine = jnp.ones_like(x)
    for n in range(_terms(x, 10, 18), 0, -2):  # Taylor's series, to full precision within an eighth of a turn
        sine, cosine = 1 - sine * x * x / (n * (n + 1)), 1 - cosine * x * x / (n * (n - 1))
    value = jnp.where((quadrant == 1) | (quadrant == 3), cosine, x * sine)
    return jnp.where(quadrant >= 2, -value, value)


def _terms(x: jax.Array, in_float32: int, in_float64: int) -> int:
    return in_float64 if x.dtype == jnp.float64 else in_float32


def small_expm1(x: jax.Array) -> jax.Array:
    """Return `exp(x) - 1` for `x` within 1/2 of 0."""
    series = jnp.ones_like(x)
    for n in range(_terms(x, 9, 16), 1, -1):
        series = 1 + series * x / n
    return series * x


def small_log1p(x: jax.Array) -> jax.Array:
    """Return `log(1 + x)` for `x` from -1/3 to 1/2, as `2 * atanh(x / (2 + x))`."""
    ratio, series = x / (2 + x), jnp.zeros_like(x)
    for n in range(_terms(x, 11, 23), 0, -2):
        series = 2 / n + ratio * ratio * series
    return ratio * series


def expm1(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 1 / 2, small_expm1(x), lax.exp(x) - 1)


def log1p(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 1 / 3, small_log1p(x), lax.log(1 + x))


def tanh(x: jax.Array) -> jax.Array:
    grown = expm1(2 * jnp.clip(x, -20, 20))
    return grown / (grown + 2)


def _remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    size = abs(b)
    rest = jnp.where(abs(a) < size, abs(a), abs(a) - lax.floor(abs(a) / size) * size)
    rest = jnp.where(rest < 0, rest + size, rest)
    return jnp.where(a < 0, -rest, rest)


def atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    small, large = jnp.minimum(abs(x), abs(y)), jnp.maximum(abs(x), abs(y))
    slope = jnp.where(large == 0, 0, jnp.where(small == large, 1, small / large))
    for _ in range(2):  # each halves the angle, so that a dozen terms of Taylor's series suffice
        slope = slope / (1 + lax.sqrt(1 + slope * slope))
    series = jnp.zeros_like(slope)
    for n in range(23, 0, -2):
        series = 1 / n - slope * slope * series
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - 4 * slope * series, 4 * slope * series)
    angle = jnp.where(_is_negative(x), math.pi - angle, angle)
    return jnp.where(_is_negative(y), -angle, angle)


_FLOAT64: dict[str, Callable[..., jax.Array]] = {
    "stablehlo.sine": sine,
    "stablehlo.cosine": lambda x: sine(x, 1),
    "stablehlo.tan": lambda x: sine(x) / sine(x, 1),
    "stablehlo.atan2": atan2,
    "stablehlo.exponential_minus_one": expm1,
    "stablehlo.log_plus_one": log1p,
    "stablehlo.tanh": tanh,
    "stablehlo.remainder": _remainder,
}


def complete_powers(module: ir.Module) -> ir.Module:
    """Give `power` its right value for a negative base and for a base or exponent of 0."""
    splicer = Splicer(module)
    for op in ir.walk(module):
        if op.name == "stablehlo.power" and ir.is_float(op.result):
            splicer.replace(op, power, op.name)
    return module


def expand_in_float64(module: ir.Module) -> ir.Module:
    """Write out the float64 functions that IREE's CPU back end cannot link, or computes poorly near 0.

    Arithmetic on `item()` may use them. A cosine that divides, as in a tangent, is taken in float64 as well, since
    IREE's float32 one has few right digits near its zeros.
    """
    for op in ir.walk(module):
        if op.name == "stablehlo.cosine" and ir.is_float(op.result) and any(map(_divides, op.result.uses)):
            with mlir.InsertionPoint(op), op.location:
                wide = stablehlo.convert(tensor_type(op.result.type.shape, "float64"), op.operands[0])
                ir.replace(op, [stablehlo.convert(op.result.type, stablehlo.cosine(wide))])
    splicer = Splicer(module)
    for op in ir.walk(module):
        if op.name in _FLOAT64 and ir.shape_and_dtype(op.result.type)[1] == "float64":
            splicer.replace(op, _FLOAT64[op.name], op.name)
    return module


def _divides(use: Any) -> bool:
    return use.owner.operation.name == "stablehlo.divide" and use.operand_number == 1
