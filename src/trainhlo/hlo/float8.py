"""Converts between floats and the bytes of float8, as JAX functions that need no float8 from a compiler."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

EXPONENT_ONLY = np.dtype(ml_dtypes.float8_e8m0fnu)  # it has no sign, no mantissa and no zero
_SIGN = 0x80


def _byte_of(number: float, dtype: Any) -> int:
    return int(np.array(number).astype(dtype).view(np.uint8))


def _layouts(wide: Any, narrow: Any) -> tuple[int, int]:
    """Return how many more bits the wide type's mantissa has, and what turns its exponent into the narrow one's."""
    big, small = ml_dtypes.finfo(wide), ml_dtypes.finfo(narrow)
    return big.nmant - small.nmant, (small.minexp - big.minexp) << small.nmant


def to_bytes(x: jax.Array, dtype: Any) -> jax.Array:
    """Round float32 or float64 to the nearest float8, ties to even. What is too large becomes infinity, or else NaN."""
    if dtype == EXPONENT_ONLY:
        return _exponents(x)
    limits, (dropped, offset) = ml_dtypes.finfo(dtype), _layouts(x.dtype, dtype)
    signed = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    bits = signed & np.iinfo(signed.dtype).max
    normal = ((bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped) - offset
    subnormal = jnp.rint(abs(x) / float(limits.smallest_subnormal)).astype(bits.dtype)
    code = jnp.where(abs(x) < float(limits.tiny), subnormal, normal)
    code = jnp.where(code > _byte_of(float(limits.max), dtype), _byte_of(np.inf, dtype), code)
    code = jnp.where(x != x, _byte_of(np.nan, dtype), code)
    is_negative = signed < 0 if _byte_of(-0.0, dtype) else (signed < 0) & (code != 0)
    return jnp.where(is_negative, code | _SIGN, code).astype(jnp.uint8)


def _exponents(x: jax.Array) -> jax.Array:
    """Round as PyTorch does, which ignores the sign and takes the larger power of two at a tie."""
    if x.dtype == np.float64:  # cut to float32's bits, since rounding to them could make a tie
        x = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int64) & -(2**29), x.dtype).astype(jnp.float32)
    bits, half = lax.bitcast_convert_type(x, jnp.uint32) & 0x7FFFFFFF, 2**22
    return jnp.where(bits == half, 0, jnp.minimum((bits + half) >> 23, 255)).astype(jnp.uint8)


def from_bytes(stored: jax.Array, dtype: Any) -> jax.Array:
    """Return the float32 that each byte stands for."""
    code = stored.astype(jnp.int32)
    if dtype == EXPONENT_ONLY:
        return jnp.where(code == 255, np.nan, lax.bitcast_convert_type(jnp.maximum(code << 23, 2**22), jnp.float32))
    limits, (dropped, offset), size = ml_dtypes.finfo(dtype), _layouts(np.float32, dtype), code & (_SIGN - 1)
    normal = lax.bitcast_convert_type((size + offset) << dropped, jnp.float32)
    x = jnp.where(size < 2**limits.nmant, size.astype(jnp.float32) * float(limits.smallest_subnormal), normal)
    x = jnp.where(code >= _SIGN, -x, x)
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    for special in np.flatnonzero(~np.isfinite(values)).tolist():
        x = jnp.where(code == special, values[special], x)
    return x
