"""Applies PyTorch's rules for dtypes, broadcasting and axes to JAX arrays. All lowerings share these helpers."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from trainhlo.artifact.arrays import is_float8
from trainhlo.aten.convert import numpy_dtype
from trainhlo.hlo import float8
from trainhlo.lower.ops.registry import Unsupported, lowering

aten = torch.ops.aten
prims = torch.ops.prims

Array: TypeAlias = Any  # a JAX array, a NumPy constant or, where the schema allows one, a Python number
Out: TypeAlias = Any  # a jax.ShapeDtypeStruct, or a tuple of them
Ints: TypeAlias = Sequence[int]


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: Any) -> bool:
    return np.dtype(dtype).kind == "c"


def is_number(value: Any) -> bool:
    return isinstance(value, (bool, int, float, complex))


def equals(value: Array, number: float) -> bool:
    """Return whether `value` is known, while tracing, to be this number."""
    return not isinstance(value, jax.Array) and np.ndim(value) == 0 and bool(value == number)


@cache
def compute_dtype(dtype: Any) -> np.dtype:
    """Return the dtype that PyTorch computes in: float32 for narrower floats, and otherwise `dtype`."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def cast(value: Array, dtype: Any) -> Array:
    if not is_number(value) and value.dtype == dtype:
        return value
    if np.iscomplexobj(value) and not is_complex(dtype):
        raise Unsupported("complex operands")
    if is_float8(np.dtype(dtype).name):
        return _to_float8(jnp.asarray(value), np.dtype(dtype))
    if isinstance(value, jax.Array):
        return lax.convert_element_type(value, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(value).astype(dtype)


def _to_float8(x: Array, dtype: np.dtype) -> Array:
    """Round as the installed PyTorch does. StableHLO leaves open what becomes of a number that is too large."""
    saturates, rounds_once = _float8_rules(dtype.name)
    if x.dtype not in (jnp.float16, jnp.bfloat16) and not (x.dtype == np.float64 and rounds_once):
        x = cast(x, np.float32)
    if dtype == float8.EXPONENT_ONLY:
        return lax.bitcast_convert_type(float8.to_bytes(widen(x), dtype), dtype)
    if saturates:
        largest = float(jnp.finfo(dtype).max)
        x = lax.clamp(cast(-largest, x.dtype), x, cast(largest, x.dtype))
    return lax.convert_element_type(x, dtype)


@cache
def _float8_rules(name: str) -> tuple[bool, bool]:
    """Return whether a cast saturates, and whether one from float64 skips float32. Both differ between releases."""
    dtype = getattr(torch, name)
    below_tie = 2 - torch.finfo(dtype).eps / 2 - 2**-40
    large, rounded = torch.tensor([math.inf, below_tie], dtype=torch.float64, device="cpu").to(dtype).tolist()
    return math.isfinite(large), rounded < 2


def widen(x: Array) -> Array:
    """Cast a real array to its `compute_dtype`."""
    if is_complex(x.dtype):
        raise Unsupported("complex operands")
    return cast(x, compute_dtype(x.dtype))


def promote(out: Out, *values: Array) -> list[Array]:
    """Cast the values to the dtype that `out` is computed in. None and strings pass through."""
    dtype = compute_dtype(out.dtype)
    return [value if value is None or isinstance(value, str) else cast(value, dtype) for value in values]


def common_dtype(a: Array, b: Array) -> np.dtype:
    """Return the dtype that PyTorch compares two operands in."""
    kinds: list[Any] = [type(v) if is_number(v) else (np.dtype(v.dtype).name, min(v.ndim, 1)) for v in (a, b)]
    return _result_type(*kinds)


@cache
def _result_type(*kinds: Any) -> np.dtype:
    if all(isinstance(kind, type) for kind in kinds):
        return np.result_type(*kinds)
    a, b = (
        kind() if isinstance(kind, type) else torch.empty((1,) * kind[1], dtype=getattr(torch, kind[0]), device="meta")
        for kind in kinds
    )
    return numpy_dtype(torch.result_type(a, b))


def expand(x: Array, shape: Ints) -> Array:
    shape = tuple(shape)
    if np.shape(x) == shape:
        return x
    return lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - np.ndim(x), len(shape))))


def along(vector: Array, axis: int, rank: int) -> Array:
    """Reshape a vector so that it broadcasts along one axis of an array of this rank."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


def where(condition: Array, a: Array, b: Array) -> Array:
    """Select as `lax.select` does, but with broadcasting. One branch may be a Python number."""
    dtype = b.dtype if is_number(a) else a.dtype
    shape = np.broadcast_shapes(np.shape(condition), np.shape(a), np.shape(b))
    return lax.select(expand(condition, shape), expand(cast(a, dtype), shape), expand(cast(b, dtype), shape))


def is_nan(x: Array) -> Array:
    return lax.ne(x, x)


def zeros(like: Out) -> Array:
    return lax.full(like.shape, 0, like.dtype)


def lowest(dtype: Any) -> Array:
    dtype = np.dtype(dtype)
    return cast(-math.inf if is_float(dtype) else False if dtype.kind == "b" else np.iinfo(dtype).min, dtype)


def highest(dtype: Any) -> Array:
    dtype = np.dtype(dtype)
    return cast(math.inf if is_float(dtype) else True if dtype.kind == "b" else np.iinfo(dtype).max, dtype)


def with_axis(x: Array, dim: int) -> tuple[Array, int]:
    """Return `x` and the non-negative axis that `dim` means. A 0-dim `x` becomes a vector, as in PyTorch."""
    return (x, dim % x.ndim) if x.ndim else (x.reshape(1), 0)


def axes_of(x: Array, dims: int | Ints | None) -> tuple[int, ...]:
    """Return the axes that a reduction runs over. No dims means all of them."""
    dims = (dims,) if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def count(x: Array, axes: Iterable[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def keep_sum(x: Array, axes: Ints) -> Array:
    """Sum over axes, and keep them with size one."""
    return lax.expand_dims(lax.reduce_sum(x, tuple(axes)), tuple(axes))


def keep_max(x: Array, axes: Ints) -> Array:
    return lax.expand_dims(lax.reduce_max(x, tuple(axes)), tuple(axes))


def total(terms: Iterable[Array]) -> Array:
    return reduce(lambda a, b: a + b, terms)


def move_axis(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return lax.transpose(x, order)


def positions(shape: Ints, axis: int) -> Array:
    """Return each element's index along one axis."""
    return lax.broadcasted_iota(index_dtype(shape[axis]), tuple(shape), axis)


def index_dtype(size: int) -> Any:
    return np.int32 if size < 2**31 else np.int64


def stack(parts: Sequence[Array], axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, (axis,)) for part in parts], axis)


def pad_last(x: Array, config: Sequence[tuple[int, int, int]], value: Array = 0) -> Array:
    """Pad the trailing axes by (low, high, interior) amounts. Negative amounts crop."""
    config = [(0, 0, 0)] * (x.ndim - len(config)) + list(config)
    grow = [(max(low, 0), max(high, 0), interior) for low, high, interior in config]
    if any(map(any, grow)):
        x = lax.pad(x, cast(value, x.dtype), grow)
    start = [max(-low, 0) for low, _, _ in config]
    stop = [size + min(high, 0) for size, (_, high, _) in zip(x.shape, config, strict=True)]
    return lax.slice(x, start, stop) if any(start) or tuple(stop) != x.shape else x


def pull_back(function: Callable[[Array], Array], like: Out, grad: Array) -> Array:
    """Return the gradient of a linear function whose argument has the shape of `like`."""
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(like.shape, grad.dtype))(grad)[0]


def pointwise(*ops: Any, complex_ok: bool = False) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Register an elementwise formula for ops. Its operands arrive in the compute dtype, ready to broadcast."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        @lowering(*ops)
        def lower(out: Out, *args: Any, **kwargs: Any) -> Array:
            if is_complex(out.dtype) and not complex_ok:
                raise Unsupported("complex operands")
            operands = [expand(x, out.shape) if np.ndim(x) else x for x in promote(out, *args)]
            options = dict(zip(kwargs, promote(out, *kwargs.values()), strict=True))
            return expand(formula(*operands, **options), out.shape)

        return formula

    return register
