"""Elementwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import (
    Array,
    Out,
    aten,
    cast,
    common_dtype,
    equals,
    expand,
    is_complex,
    is_float,
    is_nan,
    lowest,
    pointwise,
    prims,
    promote,
    where,
)
from trainhlo.lower.ops.registry import Unsupported, lowering

_DIRECT: dict[Any, Callable[..., Array]] = {
    aten.acos: lax.acos,
    aten.acosh: lax.acosh,
    aten.asin: lax.asin,
    aten.asinh: lax.asinh,
    aten.atan: lax.atan,
    aten.atan2: lax.atan2,
    aten.atanh: lax.atanh,
    aten.bitwise_and: lax.bitwise_and,
    aten.bitwise_left_shift: lax.shift_left,
    aten.bitwise_not: lax.bitwise_not,
    aten.bitwise_or: lax.bitwise_or,
    aten.bitwise_xor: lax.bitwise_xor,
    aten.cos: lax.cos,
    aten.cosh: lax.cosh,
    aten.exp2: lambda x: lax.pow(cast(2, x.dtype), x),  # lax.exp2 is inexact at whole numbers
    aten.expm1: lax.expm1,
    aten.log: lax.log,
    aten.log1p: lax.log1p,
    aten.maximum: lax.max,
    aten.minimum: lax.min,
    aten.clamp_max: lax.min,
    aten.clamp_min: lax.max,
    aten.rsqrt: lax.rsqrt,
    aten.sin: lax.sin,
    aten.sinh: lax.sinh,
    aten.sqrt: lax.sqrt,
    aten.tan: lax.tan,
    aten.__lshift__: lax.shift_left,
}
for op, function in _DIRECT.items():
    pointwise(op)(function)

pointwise(aten.neg, prims.neg, complex_ok=True)(lax.neg)
pointwise(aten.exp, complex_ok=True)(lax.exp)
pointwise(aten.reciprocal, complex_ok=True)(lambda x: lax.div(cast(1, x.dtype), x))


@pointwise(aten.mul, prims.mul, complex_ok=True)
def mul(a: Array, b: Array) -> Array:
    if equals(b, 1):
        return a
    return lax.bitwise_and(a, b) if a.dtype == bool else lax.mul(a, b)


@pointwise(aten.add, prims.add, complex_ok=True)
def add(a: Array, b: Array, alpha: Array = 1) -> Array:
    return (lax.bitwise_or if a.dtype == bool else lax.add)(a, mul(b, alpha))


@pointwise(aten.sub, prims.sub, complex_ok=True)
def sub(a: Array, b: Array, alpha: Array = 1) -> Array:
    return lax.sub(a, mul(b, alpha))


@pointwise(aten.rsub, complex_ok=True)
def rsub(a: Array, b: Array, alpha: Array = 1) -> Array:
    return sub(b, a, alpha)


@pointwise(aten.addcmul)
def addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return lax.add(x, mul(mul(a, value), b))


@pointwise(aten.addcdiv)
def addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return lax.add(x, lax.div(mul(a, value), b))


@pointwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    # Going from the nearer end makes weights 0 and 1 exact.
    near_start = lax.abs(weight) < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * lax.sub(end, start)


def _signs_differ(rest: Array, divisor: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


pointwise(aten.fmod)(lax.rem)


@pointwise(aten.remainder)
def remainder(a: Array, b: Array) -> Array:
    rest = lax.rem(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@pointwise(aten.floor_divide)
def floor_divide(a: Array, b: Array) -> Array:
    rest = lax.rem(a, b)
    quotient = lax.div(a - rest, b)
    quotient = where(_signs_differ(rest, b), quotient - 1, quotient)
    return where(b == 0, lax.div(a, b), lax.round(quotient)) if is_float(a.dtype) else quotient


@pointwise(aten.div, complex_ok=True)
def div(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return trunc(lax.div(a, b)) if rounding_mode == "trunc" else lax.div(a, b)


@pointwise(aten.pow)
def power(base: Array, exponent: Array) -> Array:
    if isinstance(exponent, np.ndarray) and not exponent.ndim:
        number = float(exponent)
        if abs(number) == 0.5:
            return lax.sqrt(base) if number > 0 else lax.rsqrt(base)
        if number.is_integer() and (-2 <= number <= 4 if is_float(base.dtype) else number >= 0):
            return lax.integer_pow(base, int(number))
    return lax.pow(base, exponent) if is_float(base.dtype) else _integer_power(base, exponent)


def _integer_power(base: Array, exponent: Array) -> Array:
    def square_and_multiply(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, factor, bits = state
        return where((bits & 1) == 1, result * factor, result), factor * factor, bits >> 1

    shape = np.broadcast_shapes(base.shape, exponent.shape)
    start = tuple(expand(x, shape) for x in (cast(1, base.dtype), base, exponent))
    result = lax.fori_loop(0, 8 * base.dtype.itemsize, square_and_multiply, start)[0]
    return where((exponent < 0) & (absolute(None, base) != 1), 0, result)


@lowering(aten.abs)
def absolute(out: Out, x: Array) -> Array:
    return x if x.dtype.kind in "bu" else lax.abs(x)


@pointwise(aten.sign, aten.sgn)
def sign(x: Array) -> Array:
    if x.dtype == bool:
        return x
    return where(is_nan(x), 0, lax.sign(x)) if is_float(x.dtype) else lax.sign(x)


@lowering(aten.signbit)
def signbit(out: Out, x: Array) -> Array:
    if not is_float(x.dtype):
        return x < 0
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}")) < 0


@pointwise(aten.copysign)
def copysign(magnitude: Array, source: Array) -> Array:
    return where(signbit(None, source), -lax.abs(magnitude), lax.abs(magnitude))


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_float(x.dtype) else x


trunc = pointwise(aten.trunc)(_rounding(lambda x: where(x < 0, lax.ceil(x), lax.floor(x))))
pointwise(aten.floor)(_rounding(lax.floor))
pointwise(aten.ceil)(_rounding(lax.ceil))
pointwise(aten.frac)(lambda x: x - trunc(x))
round_to_even = _rounding(lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN))


@lowering(aten.round)
def round_(out: Out, x: Array, decimals: int = 0) -> Array:
    x, scale = promote(out, x, 10 ** abs(decimals))
    if decimals == 0:
        return round_to_even(x)
    return round_to_even(x * scale) / scale if decimals > 0 else round_to_even(x / scale) * scale


@pointwise(aten.clamp)
def clamp(x: Array, low: Array, high: Array) -> Array:
    x = x if low is None else lax.max(x, low)
    return x if high is None else lax.min(x, high)


pointwise(aten.fmax)(lambda a, b: where(is_nan(b) | (a > b), a, b))
pointwise(aten.fmin)(lambda a, b: where(is_nan(b) | (a < b), a, b))


@pointwise(aten.bitwise_right_shift, aten.__rshift__)
def right_shift(x: Array, bits: Array) -> Array:
    return (lax.shift_right_logical if x.dtype.kind == "u" else lax.shift_right_arithmetic)(x, bits)


@pointwise(aten.hypot)
def hypot(a: Array, b: Array) -> Array:
    a, b = lax.abs(a), lax.abs(b)
    large, small = lax.max(a, b), lax.min(a, b)
    length = where(large == 0, 0, large * lax.sqrt(1 + lax.square(small / large)))
    return where((a == math.inf) | (b == math.inf), math.inf, length)


@pointwise(aten.logaddexp)
def logaddexp(a: Array, b: Array) -> Array:
    gap = where(a == b, 0, lax.abs(a - b))  # equal infinities have no difference
    return lax.max(a, b) + lax.log1p(lax.exp(-gap))


pointwise(aten.logaddexp2)(lambda a, b: logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))
pointwise(aten.xlogy)(lambda a, b: where((a == 0) & ~is_nan(b), 0, a * lax.log(b)))
pointwise(aten.special_xlog1py)(lambda a, b: where((a == 0) & ~is_nan(b), 0, a * lax.log1p(b)))
pointwise(aten.ldexp)(lambda x, exponent: x * lax.pow(cast(2, x.dtype), exponent))


@lowering(aten.nextafter)
def nextafter(out: Out, x: Array, toward: Array) -> Array:
    return lax.nextafter(*(expand(cast(operand, out.dtype), out.shape) for operand in (x, toward)))


def _logarithm(base: int, x: Array) -> Array:
    """Take a logarithm that is exact at powers of the base, because the result is often rounded down."""
    y = lax.log(x) / math.log(base)
    return where(lax.pow(cast(base, x.dtype), lax.round(y)) == x, lax.round(y), y)


pointwise(aten.log2)(partial(_logarithm, 2))
pointwise(aten.log10)(partial(_logarithm, 10))


@lowering(aten.frexp)
def frexp(out: Out, x: Array) -> tuple[Array, Array]:
    """Split a float by its bits, since devices flush subnormal numbers to zero in arithmetic."""
    (x,) = promote(out[0], x)
    limits, whole = jnp.finfo(x.dtype), np.dtype(f"int{8 * x.dtype.itemsize}")
    width, half = int(limits.nmant), int(limits.maxexp) - 2  # `half` is the exponent field of 0.5
    magnitude = lax.bitcast_convert_type(x, whole) & int(np.iinfo(whole).max)
    subnormal = (magnitude >> width) == 0
    normal = where(subnormal, lax.bitcast_convert_type(cast(magnitude, x.dtype), whole), magnitude)
    exponent = (normal >> width) - half
    exponent = where(subnormal, exponent - half - width, exponent)
    mantissa = lax.bitcast_convert_type((normal & (2**width - 1)) | (half << width), x.dtype)
    ordinary = (magnitude != 0) & lax.is_finite(x)
    return where(ordinary, copysign(mantissa, x), x), where(ordinary, exponent, 0)


@lowering(aten.nan_to_num)
def nan_to_num(out: Out, x: Array, nan: Array, posinf: Array, neginf: Array) -> Array:
    if is_complex(x.dtype):
        raise Unsupported("complex operands")
    if not is_float(x.dtype):
        return x
    limits = jnp.finfo(x.dtype)
    finite = where(x == math.inf, float(limits.max) if posinf is None else posinf, x)
    finite = where(x == lowest(x.dtype), float(limits.min) if neginf is None else neginf, finite)
    return where(is_nan(x), 0 if nan is None else nan, finite)


def _comparison(compare: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def lower(out: Out, a: Array, b: Array) -> Array:
        dtype = common_dtype(a, b)
        return compare(*(expand(cast(x, dtype), out.shape) for x in (a, b)))

    return lower


for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowering(getattr(aten, name))(_comparison(getattr(lax, name)))

lowering(aten.isnan)(lambda out, x: is_nan(x))
lowering(aten.isinf)(lambda out, x: abs(x) == math.inf if is_float(x.dtype) else _never(out, x))
lowering(aten.isposinf)(lambda out, x: x == math.inf if is_float(x.dtype) else _never(out, x))
lowering(aten.isneginf)(lambda out, x: x == -math.inf if is_float(x.dtype) else _never(out, x))


def _never(out: Out, x: Array) -> Array:
    if is_complex(x.dtype):
        raise Unsupported("complex operands")
    return lax.full(out.shape, False)


def _logical(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda out, *operands: function(*(expand(cast(x, np.bool_), out.shape) for x in operands))


for name in ("and", "or", "xor", "not"):
    lowering(getattr(aten, f"logical_{name}"))(_logical(getattr(lax, f"bitwise_{name}")))


@lowering(aten.where.self, prims.where)
def select(out: Out, condition: Array, a: Array, b: Array) -> Array:
    return where(cast(condition, np.bool_), cast(a, out.dtype), cast(b, out.dtype))


@lowering(aten.masked_fill)
def masked_fill(out: Out, x: Array, mask: Array, value: Any) -> Array:
    return select(out, mask, value, x)
