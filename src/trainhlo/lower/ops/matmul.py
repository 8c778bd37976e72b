"""Matmuls. Precision is left to `jax.default_matmul_precision`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from trainhlo.hlo.grouped_matmul import NAME, grouped_matmul
from trainhlo.lower.ops.arithmetic import add, mul
from trainhlo.lower.ops.arrays import (
    Array,
    Ints,
    Out,
    aten,
    cast,
    compute_dtype,
    equals,
    expand,
    pad_last,
    promote,
)
from trainhlo.lower.ops.registry import Unsupported, lowering


@lowering(aten.mm, aten.bmm, aten.mv, aten.dot, aten._int_mm)
def matmul(out: Out, a: Array, b: Array, out_dtype: object = None) -> Array:
    batch = (0,) if a.ndim == 3 else ()
    numbers = (((a.ndim - 1,), (len(batch),)), (batch, batch))
    return lax.dot_general(a, cast(b, a.dtype), numbers, preferred_element_type=compute_dtype(out.dtype))


def _blend(out: Out, x: Array, product: Array, beta: Array, alpha: Array) -> Array:
    x, beta, alpha = promote(out, x, beta, alpha)
    product = mul(product, alpha)
    # With beta = 0 the addend is not read, so its NaNs do not spread.
    return product if equals(beta, 0) else add(product, expand(x, out.shape), beta)


@lowering(aten.addmm, aten.baddbmm, aten.addmv)
def addmm(out: Out, x: Array, a: Array, b: Array, out_dtype: object = None, *, beta: Array, alpha: Array) -> Array:
    return _blend(out, x, matmul(out, a, b), beta, alpha)


@lowering(aten.addbmm)
def addbmm(out: Out, x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> Array:
    return _blend(out, x, lax.reduce_sum(matmul(out, a, b), (0,)), beta, alpha)


@lowering(aten._trilinear)
def trilinear(out: Out, *args: Any) -> Array:
    """Lower `nn.Bilinear` and its gradients: three tensors gain axes of size one, and their product is summed."""
    tensors, gained, summed = promote(out, *args[:3]), args[3:6], args[6]
    axes = range(tensors[0].ndim + len(gained[0]))

    def without(dims: Ints) -> list[int]:
        return [axis for axis in axes if axis not in {dim % len(axes) for dim in dims}]

    operands = [item for tensor, dims in zip(tensors, gained, strict=True) for item in (tensor, without(dims))]
    return jnp.einsum(*operands, without(summed))


@lowering(aten._grouped_mm)
def grouped_mm(
    composite: Callable[..., Array], out: Out, a: Array, b: Array, offsets: Array, bias: Array, out_dtype: object
) -> Array:
    """Lower a mixture's experts to a composite, which a kernel can replace and a mesh can split by expert."""
    if bias is not None:
        raise Unsupported("a bias")
    if (offsets is None) != (a.ndim == b.ndim == 3):
        raise Unsupported("it needs offsets if an operand is a matrix, and only then")
    if offsets is None:
        return matmul(out, a, b)
    if a.ndim == 3:  # the groups divide the columns
        return grouped_mm(composite, out.update(shape=out.shape[::-1]), b.T, a.mT, offsets, bias, out_dtype).T
    if b.ndim == 3 and len(offsets) != len(b):
        raise Unsupported(f"it has {len(offsets)} offsets for {len(b)} matrices")
    # As in a slice, an offset past the end means the end.
    ends = jnp.clip(cast(offsets, jnp.int32), 0, len(a if b.ndim == 3 else b))
    return composite(NAME, grouped_matmul, out, a, cast(b, a.dtype), pad_last(ends, [(1, -1, 0)]), ends)
