"""Writes a composite for one device's share, with the plain ops that join the devices' results.

A tensor that differs between devices without being a share of anything, such as a term of a sum, is *stacked*: outside
the composite it has one more dimension in front, with a row for each of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import grouped_matmul, ir
from trainhlo.hlo.jax_private import mlir, sdy, stablehlo, tensor_type, to_attribute
from trainhlo.hlo.sharding import Axes, Layout, Sharding, share_shape, size_of
from trainhlo.passes.kernels import python_attributes
from trainhlo.passes.mesh import shardy, standard
from trainhlo.passes.splice import Splicer, as_module


class Share(NamedTuple):
    """How one call of a composite is split."""

    layout: Layout
    axes: dict[str, Axes]  # for each name in its rule
    summed: Sequence[Axes]  # for each result, the axes along which the devices have terms of it
    part: ir.Module | None  # whose `@main` is the decomposition for one share, unless nothing is split


def put_on_share(op: ir.Op, share: Share, decomposition: str, splicer: Splicer) -> None:
    """Replace a composite by a manual computation that holds the one for a share."""
    op.attributes["decomposition"] = mlir.FlatSymbolRefAttr.get(decomposition)
    mesh, operands, stacked = share.layout.mesh, list(op.operands), dict[int, Axes]()

    def call(function: Callable[..., Any], options: tuple[Any, ...], values: Sequence[ir.Value], kind: Any) -> ir.Value:
        return splicer.call(functools.partial(function, *options), (function, options), values, [kind])[0]

    with mlir.InsertionPoint(op), op.location:
        if standard.forward_name(op) == grouped_matmul.NAME and (axes := share.axes.get(standard.ROWS)):
            count, rows = size_of(mesh, axes), operands[0].type.shape[3 - operands[1].type.rank]
            for i in (2, 3):
                stacked[i] = axes
                operands[i] = call(_within_shares, (count, rows), [operands[i]], _stacked_type(operands[i].type, count))
        if is_mean := bool(share.axes) and standard.is_mean(op):
            attributes, count = python_attributes(op), size_of(mesh, share.axes["batch"])
            labels = operands[1 : 2 + attributes["weight"]]
            dtype = "float64" if ir.shape_and_dtype(operands[0].type)[1] == "float64" else "float32"
            weights = call(_weights, (count, attributes["ignore_index"], dtype), labels, tensor_type([count], dtype))
            if standard.is_backward(op):
                stacked[len(operands) - 1] = share.axes["batch"]
                operands[-1] = call(
                    _mean_backward, (), [operands[-1], weights], _stacked_type(operands[-1].type, count)
                )
        results = _manual_call(op, share, operands, stacked)
        for i, result in enumerate(op.results):
            if is_mean:
                join = _where_weighted if standard.is_backward(op) else _weighted_mean
                results[i] = call(join, (), [results[i], weights], result.type)
            elif share.summed[i]:
                results[i] = call(_sum_of_terms, (), [results[i]], result.type)
    ir.replace(op, results)


def _manual_call(op: ir.Op, share: Share, operands: list[ir.Value], stacked: dict[int, Axes]) -> list[ir.Value]:
    mesh, own = share.layout.mesh, share.layout
    arguments = tuple((stacked[i], *x) if i in stacked else x for i, x in enumerate(own.arguments))
    results = tuple((axes, *x) if axes else x for axes, x in zip(share.summed, own.results, strict=True))
    types = [
        _stacked_type(kind, size_of(mesh, axes)) if axes else kind
        for kind, axes in zip(op.results.types, share.summed, strict=True)
    ]

    def share_types(kinds: Sequence[Any], shardings: Sequence[Sharding]) -> list[Any]:
        shapes = (share_shape(mesh, sharding, kind.shape) for kind, sharding in zip(kinds, shardings, strict=True))
        return [mlir.RankedTensorType.get(shape, kind.element_type) for kind, shape in zip(kinds, shapes, strict=True)]

    inner_types = share_types([value.type for value in operands], arguments)
    manual = shardy.manual_computation(Layout(mesh, arguments, results), operands, types, inner_types)
    with mlir.InsertionPoint(ir.body(manual)):
        given = list(
            map(_reshaped, ir.body(manual).arguments, share_types([x.type for x in op.operands], own.arguments))
        )
        composite = op.clone()
        for position, value in enumerate(given):
            composite.operands[position] = value
        for result, kind in zip(composite.results, share_types(op.results.types, own.results), strict=True):
            result.set_type(kind)
        if standard.forward_name(op) == standard.FLASH_ATTENTION and min(x.type.rank for x in given[:2]) > 2:
            # One head of keys for all the queries is not split with them.
            groups = mlir.Attribute.parse(f"{max(given[0].type.shape[-3] // given[1].type.shape[-3], 1)} : i64")
            attributes = {entry.name: entry.attr for entry in ir.composite_attributes(op)}
            composite.attributes["composite_attributes"] = mlir.DictAttr.get(attributes | {"groups": groups})
        sdy.ReturnOp(list(map(_reshaped, composite.results, share_types(types, results))))
    return list(manual.results)


def _stacked_type(kind: Any, count: int) -> Any:
    return mlir.RankedTensorType.get([count, *kind.shape], kind.element_type)


def _reshaped(value: ir.Value, kind: Any) -> ir.Value:
    return value if value.type == kind else stablehlo.reshape(kind, value)


def _sum_of_terms(terms: jax.Array) -> jax.Array:
    is_narrow = jnp.issubdtype(terms.dtype, jnp.floating) and terms.dtype.itemsize < 4
    return terms.sum(0, jnp.float32 if is_narrow else terms.dtype).astype(terms.dtype)


# Each device's grouped matmul gets the part of each group that lies in its rows.


def _within_shares(count: int, rows: int, bounds: jax.Array) -> jax.Array:
    return jnp.clip(bounds - jnp.arange(count, dtype=bounds.dtype)[:, None] * (rows // count), 0, rows // count)


def grouped_decomposition(op: ir.Op, whole: ir.Module, layout: Layout) -> ir.Module:
    """Its loop cannot be partitioned, so it is written anew, with the precision of the `whole` decomposition."""
    settings = [x.attributes["precision_config"][0] for x in ir.walk(whole) if "precision_config" in x.attributes]
    operands = [
        jax.ShapeDtypeStruct(share_shape(layout.mesh, sharding, shape), np.dtype(dtype))
        for sharding, (shape, dtype) in zip(
            layout.arguments, (ir.shape_and_dtype(x.type) for x in op.operands), strict=True
        )
    ]
    dtype = np.dtype(ir.shape_and_dtype(op.result.type)[1])
    with jax.default_matmul_precision(stablehlo.PrecisionAttr(settings[0]).value.lower() if settings else None):
        return as_module(functools.partial(grouped_matmul.grouped_matmul, dtype=dtype), operands, [])


# Each device's cross-entropy is the mean over its own rows, so that a kernel needs no other form. The shares count
# unequally, since rows may be ignored or weighted. The mean of one that does not count at all is NaN.


def scale_mean(op: ir.Op, part: ir.Module, count: int) -> None:
    """With probabilities as targets, the decomposition divides by the whole batch's size, which is a constant."""
    returned = ir.operations(ir.main_function(part))[-1]
    for position, value in enumerate(list(returned.operands) if ir.is_float(op.operands[1]) else ()):
        with mlir.InsertionPoint(returned):
            factor = stablehlo.constant(to_attribute(np.array(count, ir.shape_and_dtype(value.type)[1])))
            returned.operands[position] = stablehlo.multiply(value, stablehlo.broadcast_in_dim(value.type, factor, []))


def _weights(count: int, ignore_index: int, dtype: str, target: jax.Array, *by_class: jax.Array) -> jax.Array:
    if jnp.issubdtype(target.dtype, jnp.floating):
        return jnp.ones(count, dtype)
    labels = target.astype(jnp.int32) if target.dtype.itemsize < 4 else target
    each = by_class[0].astype(dtype)[labels] if by_class else jnp.ones((), dtype)
    return jnp.where(labels == ignore_index, 0, each).reshape(count, -1).sum(1)


def _weighted_mean(means: jax.Array, weights: jax.Array) -> jax.Array:
    return (jnp.where(weights == 0, 0, means * weights).sum() / weights.sum()).astype(means.dtype)


def _mean_backward(gradient: jax.Array, weights: jax.Array) -> jax.Array:
    return (gradient * weights / weights.sum()).astype(gradient.dtype)


def _where_weighted(gradient: jax.Array, weights: jax.Array) -> jax.Array:
    counts = jnp.broadcast_to(weights[:, None] != 0, (len(weights), len(gradient) // len(weights)))
    return jnp.where(counts.reshape(-1, *[1] * (gradient.ndim - 1)), gradient, 0)
