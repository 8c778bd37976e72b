"""Rules for elementwise ops. In the end they need only arithmetic, `compare`, `select` and `convert`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.passes import elementary
from trainhlo.passes.fitting.rules import rule

Array = jax.Array
# The first part is short, so that its product with an exponent is exact.
_LN2 = (float.fromhex("0x1.62ep-1"), float.fromhex("0x1.0bfbe8e7bcd5ep-15"))


def _halving(x: Array) -> list[int]:
    """Return the powers of two, from the greatest down, that add up to any exponent of `x`'s type."""
    return [2**k for k in reversed(range(jnp.finfo(x.dtype).nexp - 1))]


def _exponential(x: Array) -> Array:
    limit = float(jnp.finfo(x.dtype).maxexp * 1.25 * math.log(2))
    x = jnp.where(x > limit, limit, jnp.where(x < -limit, -limit, x))
    exponent = lax.floor(x / math.log(2) + 0.5)
    result, left = 1 + elementary.small_expm1((x - exponent * _LN2[0]) - exponent * _LN2[1]), abs(exponent)
    for step in (_halving(x)[0], *_halving(x)):
        result = jnp.where(left >= step, result * jnp.where(x < 0, 2.0**-step, 2.0**step).astype(x.dtype), result)
        left = jnp.where(left >= step, left - step, left)
    return result


def _log(x: Array) -> Array:
    mantissa, exponent = x, jnp.zeros_like(x)
    for step in (*_halving(x), 1):  # until the mantissa is between 1/sqrt(2) and sqrt(2)
        is_large, is_small = mantissa >= 2.0 ** (step - 0.5), mantissa < 2.0 ** (0.5 - step)
        mantissa = jnp.where(is_large, mantissa * 2.0**-step, jnp.where(is_small, mantissa * 2.0**step, mantissa))
        exponent = jnp.where(is_large, exponent + step, jnp.where(is_small, exponent - step, exponent))
    result = elementary.small_log1p(mantissa - 1) + exponent * math.log(2)
    return jnp.where(x > 0, jnp.where(x == jnp.inf, x, result), jnp.where(x == 0, -jnp.inf, jnp.nan).astype(x.dtype))


def _is_fixed_point(x: Array) -> Array:
    return jnp.where(x == 0, True, x == jnp.inf)


def _sqrt(x: Array) -> Array:
    guess = lax.exp(lax.log(x) / 2)
    return jnp.where(_is_fixed_point(x), x, (guess + x / guess) / 2)


def _cbrt(x: Array) -> Array:
    guess = lax.exp(lax.log(abs(x)) / 3)
    return jnp.where(_is_fixed_point(abs(x)), x, lax.sign(x) * (2 * guess + abs(x) / guess / guess) / 3)


def _floor(x: Array) -> Array:
    whole = x.astype(f"int{8 * x.dtype.itemsize}").astype(x.dtype)
    return jnp.where(abs(x) < 2.0 ** jnp.finfo(x.dtype).nmant, jnp.where(whole > x, whole - 1, whole), x)


def _round(x: Array, ties_to_even: bool) -> Array:
    down = lax.floor(abs(x))
    goes_up = lax.floor(down / 2) * 2 != down if ties_to_even else True
    return lax.sign(x) * jnp.where(jnp.where(abs(x) - down == 0.5, goes_up, abs(x) - down > 0.5), down + 1, down)


def _integer_power(base: Array, exponent: Array) -> Array:
    result, square, left = jnp.ones_like(base), base, abs(exponent)
    for _ in range(8 * base.dtype.itemsize):
        result = jnp.where(left & 1 == 1, result * square, result)
        square, left = square * square, left >> 1
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, result)


# By the kinds of dtype: f for floats, i and u for integers, b for booleans.
_FORMULAS: list[tuple[str, str, Callable[..., Any]]] = [
    ("exponential", "f", _exponential),
    ("log", "f", _log),
    ("exponential_minus_one", "f", elementary.expm1),
    ("log_plus_one", "f", elementary.log1p),
    ("tanh", "f", elementary.tanh),
    ("logistic", "f", lambda x: 1 / (1 + lax.exp(-x))),
    ("sqrt", "f", lambda x: jnp.where(_is_fixed_point(x), x, x * lax.rsqrt(x))),
    ("sqrt", "f", _sqrt),
    ("rsqrt", "f", lambda x: 1 / lax.sqrt(x)),
    ("cbrt", "f", _cbrt),
    ("power", "f", partial(elementary.power, of_positive=lambda base, exponent: lax.exp(exponent * lax.log(base)))),
    ("power", "iu", _integer_power),
    ("sine", "f", elementary.sine),
    ("cosine", "f", partial(elementary.sine, quarter_turns=1)),
    ("tan", "f", lambda x: lax.sin(x) / lax.cos(x)),
    ("atan2", "f", elementary.atan2),
    ("floor", "f", _floor),
    ("ceil", "f", lambda x: -lax.floor(-x)),
    ("round_nearest_afz", "f", partial(_round, ties_to_even=False)),
    ("round_nearest_even", "f", partial(_round, ties_to_even=True)),
    ("is_finite", "f", lambda x: abs(x) < jnp.inf),
    ("remainder", "iu", lambda a, b: a - lax.div(a, b) * b),
    ("abs", "fi", lambda x: jnp.where(x < 0, -x, jnp.where(x == 0, 0, x))),
    ("sign", "fi", lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))),
    ("negate", "fiu", lambda x: x * np.array(-1).astype(x.dtype)),
    ("subtract", "fiu", lambda a, b: a + -b),
    ("maximum", "fiub", lambda a, b: jnp.where(a != a, a, jnp.where(a > b, a, b))),
    ("minimum", "fiub", lambda a, b: jnp.where(a != a, a, jnp.where(a < b, a, b))),
    ("clamp", "fiub", lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    ("not", "b", lambda x: jnp.where(x, False, True)),
    ("not", "iu", lambda x: np.array(-1).astype(x.dtype) - x),
    ("and", "b", lambda a, b: jnp.where(a, b, a)),
    ("and", "iu", lambda a, b: a + b - (a | b)),
    ("or", "b", lambda a, b: jnp.where(a, a, b)),
    ("or", "iu", lambda a, b: a + b - (a & b)),
    ("xor", "b", lambda a, b: a != b),
    ("xor", "iu", lambda a, b: (a | b) - (a & b)),
    ("shift_left", "iu", lambda x, count: x * _two_to_the(count)),
    (
        "shift_right_logical",
        "u",
        lambda x, count: jnp.where(_two_to_the(count) == 0, 0, lax.div(x, _two_to_the(count))),
    ),
]


def _two_to_the(count: Array) -> Array:
    """Return `1 << count`, which is 0 for a count past the width."""
    result, bits = jnp.where((count < 0) | (count >= 8 * count.dtype.itemsize), 0, jnp.ones_like(count)), 1
    while bits < 8 * count.dtype.itemsize:
        result, bits = jnp.where(count & bits == 0, result, result * jnp.array(2**bits, count.dtype)), 2 * bits
    return result


def _kind(dtype: str) -> str:
    return "f" if "float" in dtype else dtype[0]


def _computed(formula: Callable[..., Any], dtype: str, *operands: Array) -> Array:
    """Apply a formula as devices do, which is in float32 for 16-bit floats."""
    is_half = operands[0].dtype.name in ("float16", "bfloat16")
    return formula(*(x.astype(jnp.float32) if is_half else x for x in operands)).astype(dtype)


def _by_formula(kinds: str, formula: Callable[..., Any], op: ir.Op) -> partial[Any] | None:
    operand, result = (ir.shape_and_dtype(value.type)[1] for value in (op.operands[0], op.result))
    return partial(_computed, formula, result) if _kind(operand) in kinds else None


for _name, _kinds, _formula in _FORMULAS:
    rule(_name)(partial(_by_formula, _kinds, _formula))
