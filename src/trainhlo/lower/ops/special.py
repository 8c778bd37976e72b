"""Special functions: the error, gamma and Bessel functions and their relatives."""

import math

from jax import lax
from jax.scipy import special
from numpy.polynomial import Polynomial

from trainhlo.hlo.jax_private import chlo_function
from trainhlo.lower.ops.arrays import Array, Out, aten, cast, pointwise, promote, total, where
from trainhlo.lower.ops.registry import lowering

# For these two, newer JAX would call a kernel of its own, which other compilers lack.
_lgamma, _digamma = chlo_function("lgamma"), chlo_function("digamma")

pointwise(aten.erf)(lax.erf)
pointwise(aten.erfc)(lax.erfc)
pointwise(aten.erfinv)(lax.erf_inv)
pointwise(aten.lgamma)(_lgamma)
pointwise(aten.igamma)(lax.igamma)
pointwise(aten.igammac)(lax.igammac)
pointwise(aten.special_ndtri)(special.ndtri)
pointwise(aten.special_i0e)(lax.bessel_i0e)
pointwise(aten.special_i1e)(lax.bessel_i1e)
pointwise(aten.i0, aten.special_modified_bessel_i0)(lambda x: lax.bessel_i0e(x) * lax.exp(lax.abs(x)))
pointwise(aten.special_i1, aten.special_modified_bessel_i1)(lambda x: lax.bessel_i1e(x) * lax.exp(lax.abs(x)))
pointwise(aten.sinc)(lambda x: where(x == 0, 1, lax.sin(math.pi * x) / (math.pi * x)))


@pointwise(aten.digamma)
def digamma(x: Array) -> Array:
    return where(x == 0, lax.div(cast(-1, x.dtype), x), _digamma(x))


@lowering(aten.polygamma)
def polygamma(out: Out, order: int, x: Array) -> Array:
    x, n = promote(out, x, order)
    if order == 0:
        return digamma(x)
    # JAX's series holds for positive arguments only. Reflection adds a derivative of cot, a polynomial in cot.
    cotangent, derivative = 1 / lax.tan(math.pi * (x - lax.round(x))), Polynomial([0, 1])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    poles = total(c * lax.integer_pow(cotangent, k) for k, c in enumerate(derivative.coef.tolist()) if c)
    positive = lax.polygamma(n, where(x > 0, x, 1 - x))
    at_pole = math.inf if order % 2 else -math.inf
    return where(x > 0, positive, where(x == lax.floor(x), at_pole, (-1) ** order * positive - math.pi * poles))


@pointwise(aten.special_erfcx)
def erfcx(x: Array) -> Array:
    # Far out erfc underflows, and the asymptotic series is accurate to the last bit instead.
    start, terms = (25, 8) if x.dtype.itemsize == 8 else (8, 5)
    ratio = -0.5 / (x * x)
    series = total(math.prod(range(1, 2 * k, 2)) * lax.integer_pow(ratio, k) for k in range(terms))
    return where(x < start, lax.exp(x * x) * lax.erfc(x), series / (x * math.sqrt(math.pi)))


@pointwise(aten.special_log_ndtr)
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return where(x < -1, lax.log(erfcx(-t) / 2) - t * t, lax.log1p(-lax.erfc(t) / 2))
