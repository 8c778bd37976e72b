"""Steers round forms that IREE's compiler simplifies wrongly. Each pass leaves the module's meaning as it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type, to_attribute

_SUMS = ("stablehlo.reduce", "stablehlo.reduce_window", "stablehlo.dot_general", "stablehlo.convolution")
_RESHAPES = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim")


def _hide(user: ir.Op, position: int) -> None:
    with mlir.InsertionPoint(user), user.location:
        user.operands[position] = stablehlo.OptimizationBarrierOp([user.operands[position]]).results[0]


def _hide_apart(user: ir.Op, positions: Sequence[int], number: int) -> None:
    """Put operands behind a barrier with a number of its own, since equal barriers would be merged."""
    with mlir.InsertionPoint(user), user.location:
        label = stablehlo.constant(to_attribute(np.array(number, np.int32)))
        barrier = stablehlo.OptimizationBarrierOp([*(user.operands[position] for position in positions), label])
    for position, value in zip(positions, barrier.results, strict=False):
        user.operands[position] = value


def hide_constant_sums(module: ir.Module) -> ir.Module:
    """Put a barrier before each reduction of constants.

    IREE takes the sum of equal constants for one of them, and so miscounts the labels of a cross-entropy. It also folds
    the `argmax` of one element to a constant of the wrong width.
    """
    ops = ir.walk(module)
    constants = ir.constant_values(ops)
    for op in (op for op in ops if op.name == "stablehlo.reduce"):
        is_trivial = all(op.operands[0].type.shape[i] == 1 for i in ir.ints(op.attributes["dimensions"]))
        for position in range(len(op.results) if is_trivial else 1):
            if op.operands[position] in constants:
                _hide(op, position)
    return module


def separate_widened_kernels(module: ir.Module) -> ir.Module:
    """Put a barrier behind the conversion of a grouped convolution's kernel, whose two types IREE would mix up."""
    for op in ir.walk(module):
        is_grouped = op.name == "stablehlo.convolution" and op.attributes["feature_group_count"].value > 1
        if is_grouped and ir.producer(op.operands[1]) == "stablehlo.convert":
            _hide(op, 1)
    return module


def separate_window_starts(module: ir.Module) -> ir.Module:
    """Give each pooling a start value of its own. IREE would let two of one shape add into the same memory."""
    for number, op in enumerate(ir.walk(module)):
        if op.name != "stablehlo.reduce_window":
            continue
        sizes = zip(ir.ints(op.attributes["window_dimensions"]), op.operands[0].type.shape, strict=True)
        # A cumulative sum has whole axes for its window, and stays as it is so that IREE recognizes it.
        if op.operands[0].type != op.results[0].type or any(1 < window != size for window, size in sizes):
            _hide_apart(op, range(len(op.results), len(op.operands)), number)
    return module


def separate_pads(module: ir.Module) -> ir.Module:
    """Put a barrier between a `pad` with interior padding and another of its result, which IREE merges wrongly."""
    for op in ir.walk(module):
        if op.name == "stablehlo.pad" and ir.producer(op.operands[0]) == "stablehlo.pad":
            pads = (op, op.operands[0].owner)
            if any(any(ir.ints(pad.attributes["interior_padding"])) for pad in pads):
                _hide(op, 0)
    return module


def separate_gathered_slices(module: ir.Module) -> ir.Module:
    """Put a barrier between a `slice` and a `gather` from it. IREE fails on the two if the slice is one wide."""
    for op in ir.walk(module):
        if op.name == "stablehlo.gather":
            source = op.operands[0]
            while ir.producer(source) in _RESHAPES:
                source = source.owner.operands[0]
            if ir.producer(source) == "stablehlo.slice":
                _hide(op, 0)
    return module


def separate_unsigned_factors(module: ir.Module) -> ir.Module:
    """Put a barrier before each factor of a product that was converted from booleans or unsigned integers.

    IREE would move the conversion into the product and make it a signed one: `mask.float() @ x` changes its sign.
    """
    ops = ir.walk(module)
    constants, converted = ir.constant_values(ops), set()
    for op in ops:
        if op.name == "stablehlo.convert" and ir.shape_and_dtype(op.operands[0].type)[1].startswith(("bool", "uint")):
            converted.add(op.result)
        elif op.name in ir.ELEMENTWISE or op.name in ir.MOVES_VALUES:
            # Arithmetic with constants, such as a product with 1, may be simplified away.
            if any(x in converted for x in op.operands) and all(x in converted or x in constants for x in op.operands):
                converted.add(op.result)
        elif op.name in ir.PRODUCTS:
            for position in (0, 1):
                if op.operands[position] in converted:
                    _hide(op, position)
    return module


def separate_loops(module: ir.Module) -> ir.Module:
    """Put a barrier of its own before each loop.

    IREE would schedule work from either side of it together, and find a cycle. It would also let two loops that start
    from the same zeros write into the same memory.
    """
    for number, op in enumerate(ir.walk(module)):
        if op.name == "stablehlo.while":
            _hide_apart(op, [len(op.operands) - 1], number)
    return module


def convert_before_reshaping(module: ir.Module) -> ir.Module:
    """Move each `convert` in front of the reshapes and transposes that lead to it.

    IREE does the same, but can leave values with the wrong type: an `int32` for an `int64`, or another shape.
    """
    for op in ir.walk(module):
        if op.name != "stablehlo.convert":
            continue
        chain, source = [], op.operands[0]
        while ir.producer(source) in _RESHAPES:
            chain.append(source.owner)
            source = source.owner.operands[0]
        if chain:
            dtype = ir.shape_and_dtype(op.result.type)[1]
            with mlir.InsertionPoint(op), op.location:
                value = stablehlo.convert(tensor_type(source.type.shape, dtype), source)
                for step in reversed(chain):
                    (copy,) = ir.clone_ops([step], {step.operands[0]: value})
                    (value := copy.result).set_type(tensor_type(step.result.type.shape, dtype))
            ir.replace(op, [value])
    return module


def separate_crossed_sums(module: ir.Module) -> ir.Module:
    """Put a barrier after each sum or product that meets itself along other axes, as in `s[:, None] + s[None]`.

    IREE would fuse the two, and read rows of the sum that it has not computed yet. Pairwise distances do this.
    """
    # For each value: the sums in it, each with the axis of the sum that lies along each of its own axes.
    sums: dict[ir.Value, dict[ir.Value, tuple[Any, ...]]] = {}
    crossed: dict[ir.Value, None] = {}
    for op in ir.walk(module):
        if op.name in _SUMS:
            sums |= {x: {x: tuple(i if size > 1 else None for i, size in enumerate(x.type.shape))} for x in op.results}
        elif op.name in _RESHAPES:
            sums[op.result] = {x: _moved(op, axes) for x, axes in sums.get(op.operands[0], {}).items()}
        elif op.name in ir.ELEMENTWISE:
            terms = sums[op.result] = {}
            for source, axes in (term for x in op.operands if x.type.rank for term in sums.get(x, {}).items()):
                if terms.setdefault(source, axes) != axes:
                    crossed[source] = None
    for source in crossed:
        with mlir.InsertionPoint.after(source.owner), source.owner.location:
            barrier = stablehlo.OptimizationBarrierOp([source])
        source.replace_all_uses_except(barrier.results[0], barrier.operation)
    return module


def _moved(op: ir.Op, axes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return, for each axis of a reshape's, transpose's or broadcast's result, what lay along it in the operand."""
    old, new = op.operands[0].type.shape, op.result.type.shape
    if op.name == "stablehlo.transpose":
        return tuple(axes[i] for i in ir.ints(op.attributes["permutation"]))
    if op.name == "stablehlo.broadcast_in_dim":
        places = dict(zip(ir.ints(op.attributes["broadcast_dimensions"]), axes, strict=True))
        return tuple(map(places.get, range(len(new))))
    long = [axis for axis, size in zip(axes, old, strict=True) if size > 1]
    if [size for size in old if size > 1] == [size for size in new if size > 1]:
        return tuple(long.pop(0) if size > 1 else None for size in new)
    return tuple(hash((axes, tuple(old), i)) for i in range(len(new)))  # equal only for the same way there
