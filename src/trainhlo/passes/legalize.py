"""Rewrites ops and types that a runtime rejects as others that it accepts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.jax_private import func, mlir, stablehlo, tensor_type, to_attribute
from trainhlo.passes.splice import Splicer

Ints = tuple[int, ...]

_OF_NOTHING = (*ir.PRODUCTS, "stablehlo.reduce", "stablehlo.pad")


def expand_max_pool_gradients(module: ir.Module) -> ir.Module:
    """Write the `select_and_scatter` of max pooling's gradient as slices and selects. IREE rejects that op."""
    splicer = Splicer(module)
    for op in ir.walk(module):
        if op.name == "stablehlo.select_and_scatter" and (expanded := max_pool_gradient(op)):
            splicer.replace(op, expanded, expanded.args)
    return module


def max_pool_gradient(op: ir.Op) -> functools.partial[jax.Array] | None:
    """Return a `select_and_scatter` as a JAX function of its operands, if it is the gradient of max pooling."""
    return functools.partial(_max_pool_gradient, *_window_of(op)) if _is_max_pool_gradient(op) else None


def _is_max_pool_gradient(op: ir.Op) -> bool:
    """Recognize the one use that JAX and torch_xla have for `select_and_scatter`."""
    if not (ir.is_just(op.regions[0], "stablehlo.compare") and ir.is_just(op.regions[1], "stablehlo.add")):
        return False
    direction = ir.body(op).operations[0].attributes["comparison_direction"]
    return stablehlo.ComparisonDirectionAttr(direction).value == "GE"


def _window_of(op: ir.Op) -> tuple[Ints, Ints, Ints]:
    rank, attributes = op.result.type.rank, op.attributes
    strides = ir.ints(attributes["window_strides"]) if "window_strides" in attributes else [1] * rank
    lows = np.array(attributes["padding"])[:, 0].tolist() if "padding" in attributes else [0] * rank
    return tuple(ir.ints(attributes["window_dimensions"])), tuple(strides), tuple(lows)


def _max_pool_gradient(
    sizes: Ints, strides: Ints, lows: Ints, x: jax.Array, grad: jax.Array, start: jax.Array
) -> jax.Array:
    spans = (np.array(grad.shape) - 1) * strides + 1
    offsets = [np.subtract(tap, lows) for tap in itertools.product(*map(range, sizes))]

    def window(array: jax.Array, offset: np.ndarray) -> jax.Array:
        padding = [(-low, low + span - size, 0) for low, span, size in zip(offset, spans, x.shape, strict=True)]
        return lax.slice(lax.pad(array, jnp.zeros((), array.dtype), padding), [0] * x.ndim, spans, strides)

    best, chosen = jnp.zeros_like(grad), jnp.full(grad.shape, -1, jnp.int32)
    for i, offset in enumerate(offsets):
        value, inside = window(x, offset), window(jnp.ones(x.shape, bool), offset)
        wins = inside & ((chosen < 0) | ~(best >= value))
        best, chosen = jnp.where(wins, value, best), jnp.where(wins, i, chosen)
    result = jnp.full(x.shape, start)
    for i, offset in enumerate(offsets):
        padding = list(zip(offset, x.shape - offset - spans, np.subtract(strides, 1), strict=True))
        result += lax.pad(jnp.where(chosen == i, grad, 0), jnp.zeros((), grad.dtype), padding)
    return result


def fold_empty_operands(module: ir.Module) -> ir.Module:
    """Replace each matmul, reduction or padding of a tensor without elements by the value that it must give.

    IREE crashes on a matmul over an empty axis, such as the gradient of a layer that has seen no tokens.
    """
    for op in ir.walk(module):
        if op.name in _OF_NOTHING and any(0 in x.type.shape for x in op.operands):
            with mlir.InsertionPoint(op), op.location:
                if op.name in ir.PRODUCTS:
                    fills = [stablehlo.constant(to_attribute(np.zeros((), ir.shape_and_dtype(op.result.type)[1])))]
                else:
                    fills = list(op.operands)[len(op.results) :]
                pairs = zip(op.results, fills, strict=True)
                ir.replace(op, [stablehlo.broadcast_in_dim(result.type, fill, []) for result, fill in pairs])
    return module


def trim_convolution_inputs(module: ir.Module) -> ir.Module:
    """Pad a convolution's input to just what its windows read, where a stride leaves rows over.

    IREE rejects such rows along an axis on which the kernel or the result is one wide.
    """
    for op in ir.walk(module):
        if op.name == "stablehlo.convolution":
            _trim_input(op)
    return module


def _trim_input(op: ir.Op) -> None:
    conv, x = Convolution.of(op), op.operands[0]
    high_padding = np.array(op.attributes["padding"])[:, 1] if "padding" in op.attributes else [0] * len(conv.axes)
    low, high, interior = ([0] * x.type.rank for _ in range(3))
    for i, axis in zip(conv.lhs_order[2:], conv.axes, strict=True):
        last_read = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.kernel_dilation
        low[i], interior[i] = axis.low, axis.input_dilation - 1
        high[i] = last_read - axis.low - (axis.size - 1) * axis.input_dilation
    if all(high[i] == old for i, old in zip(conv.lhs_order[2:], high_padding, strict=True)):
        return
    with mlir.InsertionPoint(op), op.location:
        zero = stablehlo.constant(to_attribute(np.zeros((), ir.shape_and_dtype(x.type)[1])))
        op.operands[0] = stablehlo.pad(x, zero, low, high, interior)
    for name in {"padding", "lhs_dilation"}.intersection(ir.attribute_names(op)):
        del op.attributes[name]


def replace_deprecated_ops(module: ir.Module) -> ir.Module:
    """Replace `broadcast` and `dot`, which StableHLO's interpreter lacks, by their general forms."""
    if any(op.name in ("stablehlo.broadcast", "stablehlo.dot") for op in ir.walk(module)):
        ir.run_passes(module, "func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})")
    return module


def put_batch_first(module: ir.Module) -> ir.Module:
    """Compute each convolution with the batch as its result's first dimension, and transpose it afterwards.

    jaxlib 0.10's interpreter ends the process on a result whose features come first, as a weight gradient's do.
    """
    for op in ir.walk(module):
        if op.name == "stablehlo.convolution":
            _put_batch_first(op)
    return module


def _put_batch_first(op: ir.Op) -> None:
    conv = Convolution.of(op)
    (lhs_batch, lhs_feature, *lhs_space), (rhs_out, rhs_in, *rhs_space) = conv.lhs_order, conv.rhs_order
    out_space = list(range(2, len(conv.out_order)))
    shape, dtype = ir.shape_and_dtype(op.result.type)
    with mlir.InsertionPoint(op):
        plain = op.clone()
        plain.attributes["dimension_numbers"] = stablehlo.ConvDimensionNumbers.get(
            lhs_batch, lhs_feature, lhs_space, rhs_in, rhs_out, rhs_space, 0, 1, out_space
        )
        plain.result.set_type(tensor_type([shape[i] for i in conv.out_order], dtype))
        ir.replace(op, [stablehlo.transpose(plain.result, np.argsort(conv.out_order).tolist())])


def return_readable_types(module: ir.Module) -> ir.Module:
    """Make `@main` return bfloat16 and float8 as float32, and a complex result as its real and imaginary parts.

    StableHLO's interpreter returns MLIR attributes, and NumPy cannot read attributes of those types.
    """
    main = ir.main_function(module)
    *_, old_return = ir.body(main).operations
    values = []
    with mlir.InsertionPoint(old_return):
        for value in old_return.operands:
            shape, dtype = ir.shape_and_dtype(value.type)
            if dtype.startswith("complex"):
                values += [stablehlo.real(value), stablehlo.imag(value)]
            elif dtype.startswith(("bfloat16", "float8")):
                values.append(stablehlo.convert(tensor_type(shape, "float32"), value))
            else:
                values.append(value)
        func.ReturnOp(values)
    old_return.erase()
    ir.set_function_type(main, ir.function_type(main).inputs, [value.type for value in values])
    return module
