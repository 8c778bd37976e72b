"""Rules for the ops that combine many elements: matmuls, reductions, windows and sorting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.excerpt import cut
from trainhlo.hlo.jax_private import call_module, mlir, stablehlo, tensor_type
from trainhlo.passes import convolutions, legalize
from trainhlo.passes.fitting.lookups import check_mask_size, grouped
from trainhlo.passes.fitting.rules import ints, rule

Array = jax.Array
Ints = tuple[int, ...]
_IN_A_BODY = ir.ELEMENTWISE | {"stablehlo.constant", "stablehlo.bitcast_convert"}


@dataclass(frozen=True)
class _Body:
    """An op's region of scalar ops, as a JAX function of whole arrays."""

    module: bytes
    reads: Ints  # the region's arguments that the module takes
    dtypes: tuple[str, ...]  # of its results

    @classmethod
    def of(cls, op: ir.Op) -> "_Body | None":
        (*ops, returned), arguments = ir.operations(op), list(ir.body(op).arguments)
        made = {value for op in ops for value in op.results}
        if not ({op.name for op in ops} <= _IN_A_BODY and made.issuperset(returned.operands)):
            return None
        excerpt = cut(ops, list(returned.operands), {})
        if not set(excerpt.inputs) <= set(arguments):
            return None
        dtypes = tuple(ir.shape_and_dtype(value.type)[1] for value in returned.operands)
        return cls(excerpt.module, tuple(map(arguments.index, excerpt.inputs)), dtypes)

    def __call__(self, *arrays: Array) -> list[Array]:
        arrays = tuple(jnp.broadcast_arrays(*arrays))
        results = [(arrays[0].shape, dtype) for dtype in self.dtypes]
        return call_module(partial(self._for_shape, arrays[0].shape), [arrays[i] for i in self.reads], results)

    def _for_shape(self, shape: Ints) -> ir.Module:
        module = ir.parse(self.module)
        main = ir.main_function(module)
        for op in ir.walk(main):
            for value in (*op.results, *ir.block_arguments(op)):
                value.set_type(tensor_type(shape, ir.shape_and_dtype(value.type)[1]))
            if op.name == "stablehlo.constant":
                scalar = op.attributes["value"].get_splat_value()
                op.attributes["value"] = mlir.DenseElementsAttr.get_splat(op.result.type, scalar)
        edges = ir.body(main).arguments, ir.operations(main)[-1].operands
        ir.set_function_type(main, *([value.type for value in values] for values in edges))
        return module


@rule("convolution")
def _convolution(op: ir.Op) -> partial[Any]:
    return partial(convolutions.apply, convolutions.sliced_product, Convolution.of(op))


rule("select_and_scatter")(legalize.max_pool_gradient)


@rule("dot_general")
def _dot_general(op: ir.Op) -> partial[Any]:
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    lhs = tuple(numbers.lhs_batching_dimensions), tuple(numbers.lhs_contracting_dimensions)
    rhs = tuple(numbers.rhs_batching_dimensions), tuple(numbers.rhs_contracting_dimensions)
    return partial(_summed_products, lhs, rhs, *ir.shape_and_dtype(op.result.type))


def _summed_products(lhs: tuple[Ints, Ints], rhs: tuple[Ints, Ints], shape: Ints, dtype: str, *pair: Array) -> Array:
    def as_matrices(x: Array, batch: Ints, summed: Ints) -> Array:
        groups = batch, [axis for axis in range(x.ndim) if axis not in batch + summed], summed
        return grouped(x.astype("float32" if dtype in ("float16", "bfloat16") else dtype), groups)

    products = as_matrices(pair[0], *lhs)[:, :, None] * as_matrices(pair[1], *rhs)[:, None]
    return products.sum(3, dtype=None if dtype == "bool" else products.dtype).astype(dtype).reshape(shape)


@rule("reduce_window")
def _reduce_window(op: ir.Op) -> partial[Any] | None:
    edges = np.array(op.attributes["padding"]).tolist() if "padding" in op.attributes else None
    padding = tuple(
        (*(edges[axis] if edges else (0, 0)), dilation - 1) for axis, dilation in enumerate(ints(op, "base_dilations"))
    )
    sizes, dilations, strides = (ints(op, name) for name in ("window_dimensions", "window_dilations", "window_strides"))
    body = _Body.of(op)
    return partial(_over_windows, body, padding, sizes, dilations, strides) if body else None


def _over_windows(body: _Body, padding: Any, sizes: Ints, dilations: Ints, strides: Ints, *given: Array) -> list[Array]:
    starts = given[len(given) // 2 :]
    arrays = [lax.pad(x, start, padding) if np.any(padding) else x for x, start in zip(given, starts, strict=False)]
    for axis in reversed(range(len(sizes))):  # in this order, a tie goes to the first element as it would one by one
        arrays = _along(body, arrays, axis, sizes[axis], dilations[axis])
        arrays = [lax.slice_in_dim(x, 0, None, strides[axis], axis) for x in arrays]
    return body(*starts, *arrays)


def _along(body: _Body, arrays: Sequence[Array], axis: int, size: int, dilation: int) -> list[Array]:
    """Combine each `size` neighbours. A window is two of half its size, so a cumulative sum takes few ops."""

    def joined(left: Sequence[Array], right: Sequence[Array], offset: int) -> list[Array]:
        right = [lax.slice_in_dim(x, offset * dilation, None, axis=axis) for x in right]
        return body(*(lax.slice_in_dim(x, 0, right[0].shape[axis], axis=axis) for x in left), *right)

    if size == 1:
        return list(arrays)
    if size % 2:
        return joined(_along(body, arrays, axis, size - 1, dilation), arrays, size - 1)
    halves = _along(body, arrays, axis, size // 2, dilation)
    return joined(halves, halves, size // 2)


@rule("reduce")
def _reduce(op: ir.Op) -> partial[Any] | None:
    body = _Body.of(op)
    return partial(_by_halves, body, ints(op, "dimensions")) if body else None


def _by_halves(body: _Body, axes: Ints, *given: Array) -> list[Array]:
    starts = given[len(given) // 2 :]
    kept = [axis for axis in range(given[0].ndim) if axis not in axes]
    shape = [given[0].shape[axis] for axis in kept]
    arrays = [x.transpose(*kept, *sorted(axes)).reshape(*shape, -1) for x in given[: len(starts)]]
    leftovers = []
    while (size := arrays[0].shape[-1]) > 1:
        leftovers += [[x[..., -1] for x in arrays]] * (size % 2)
        arrays = body(*(lax.slice_in_dim(x, i, size - size % 2, 2, -1) for i in (0, 1) for x in arrays))
    arrays = body(*starts, *(x[..., 0] for x in arrays))
    for leftover in reversed(leftovers):
        arrays = body(*arrays, *leftover)
    return arrays


@rule("sort")
def _sort(op: ir.Op) -> partial[Any] | None:
    shape, body = op.operands[0].type.shape, _Body.of(op)
    axis = op.attributes["dimension"].value if "dimension" in op.attributes else -1
    check_mask_size(math.prod(shape) * shape[axis])
    return partial(_by_rank, body, axis) if body else None


def _by_rank(is_less: _Body, axis: int, *given: Array) -> list[Array]:
    """Compare each element with every other, and put it behind those that come before it."""
    arrays = [jnp.moveaxis(x, axis, -1) for x in given]
    (less,) = is_less(*(factor for x in arrays for factor in (x[..., :, None], x[..., None, :])))
    first, second = (lax.broadcasted_iota(np.int32, less.shape, less.ndim - i) for i in (2, 1))
    ranks = (less | (~less.swapaxes(-1, -2) & (first < second))).sum(-2, dtype=np.int32)
    chosen = (jnp.where(ranks[..., None, :] == first, x[..., None, :], jnp.zeros((), x.dtype)) for x in arrays)
    return [jnp.moveaxis(x.any(-1) if x.dtype == bool else x.sum(-1, dtype=x.dtype), -1, axis) for x in chosen]


def _batch_norm(function: Any, op: ir.Op) -> partial[Any]:
    return partial(function, op.attributes["epsilon"].value, op.attributes["feature_index"].value)


def _normalized(eps: float, axis: int, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    return jnp.moveaxis((x - mean) * lax.rsqrt(variance + eps) * scale + offset, -1, axis)


def _batch_norm_training(eps: float, axis: int, x: Array, scale: Array, offset: Array) -> tuple[Array, ...]:
    rows = jnp.moveaxis(x, axis, -1).reshape(-1, len(scale))
    mean = rows.mean(0)
    variance = jnp.square(rows - mean).mean(0)
    return _normalized(eps, axis, x, scale, offset, mean, variance), mean, variance


def _batch_norm_grad(
    eps: float, axis: int, x: Array, scale: Array, mean: Array, variance: Array, grad: Array
) -> tuple[Array, ...]:
    others, count, inverse = tuple(range(x.ndim - 1)), x.size // len(scale), lax.rsqrt(variance + eps)
    x, grad = (jnp.moveaxis(x, axis, -1) - mean) * inverse, jnp.moveaxis(grad, axis, -1)
    of_scale, of_offset = (grad * x).sum(others), grad.sum(others)
    return jnp.moveaxis(scale * inverse * (grad - (of_offset + x * of_scale) / count), -1, axis), of_scale, of_offset


rule("batch_norm_inference")(partial(_batch_norm, _normalized))
rule("batch_norm_training")(partial(_batch_norm, _batch_norm_training))
rule("batch_norm_grad")(partial(_batch_norm, _batch_norm_grad))
