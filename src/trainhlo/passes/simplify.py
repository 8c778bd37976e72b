"""Removes the ops that a reader would find needless. No rule changes a result, not even by a rounding."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute

Settled = Callable[[ir.Value], ir.Value]

_VIEWS = _RESHAPE, _TRANSPOSE, _BROADCAST = "stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim"
_REAL = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{u}int{2**k}" for u in ("", "u") for k in range(3, 7)
}
# The operand that changes nothing when it has this value.
_NEUTRAL = {"add": ((0, 0), (1, 0)), "subtract": ((1, 0),), "multiply": ((0, 1), (1, 1)), "divide": ((1, 1),)}
_NEUTRAL |= {"or": _NEUTRAL["add"], "and": _NEUTRAL["multiply"]}
_PURE = (
    ir.ELEMENTWISE | ir.MOVES_VALUES | {f"stablehlo.{name}" for name in ("constant", "iota", "gather", "dot_general")}
)
_FOLDED: dict[str, Callable[..., Any]] = {
    "stablehlo.add": operator.add,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.negate": operator.neg,
    "stablehlo.abs": operator.abs,
    "stablehlo.maximum": np.maximum,
    "stablehlo.minimum": np.minimum,
    "stablehlo.and": operator.and_,
    "stablehlo.or": operator.or_,
    "stablehlo.xor": operator.xor,
    "stablehlo.not": np.invert,
}
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}


def simplify(module: ir.Module) -> ir.Module:
    """Fold constants, shorten chains of views, keep one of equal ops, and erase what nothing reads."""
    for function in ir.functions(module).values():
        _simplify_block(ir.body(function))
    return module


def remove_redundant_ops(module: ir.Module) -> ir.Module:
    """Merge and erase ops without any rule, for a runner whose passes have chosen their forms.

    Unlike `simplify`, this may have a region read a value from outside, which both built-in compilers accept.
    """
    for function in ir.functions(module).values():
        _erase_unused(ir.body(function))
    ir.run_passes(module, "cse")
    return module


def _simplify_block(block: Any) -> None:
    """Work within a block, unlike MLIR's `cse`, so that no region comes to read a value from outside."""
    seen: dict[Any, ir.Value] = {}

    def settled(value: ir.Value) -> ir.Value:
        """Return the simplest value that equals the result of a new or an unvisited op."""
        op = value.owner.operation
        if op.name == "stablehlo.constant" and ir.shape_and_dtype(value.type)[1] not in _REAL:
            return value  # older bindings abort when asked for a complex attribute
        with mlir.InsertionPoint(op), op.location:
            for rule in (_as_constant, _as_operand, _as_shorter_view, _as_direct_matmul):
                if (simpler := rule(op, settled)) is not None:
                    return simpler
        attributes = (op.attributes[i].attr for i in range(len(op.attributes)))
        return seen.setdefault((op.name, value.type, *op.operands, *attributes), value)

    for op in [op.operation for op in block.operations]:
        for region in op.regions:
            _simplify_block(region.blocks[0])
        if op.name in _PURE and (simpler := settled(op.result)) != op.result:
            op.result.replace_all_uses_with(simpler)
    _erase_unused(block)


def _erase_unused(block: Any) -> None:
    for op in reversed([op.operation for op in block.operations]):
        is_pure = op.name in _PURE or op.name in ("stablehlo.reduce", "stablehlo.dynamic_slice", "stablehlo.replica_id")
        if is_pure and all(next(iter(result.uses), None) is None for result in op.results):
            op.erase()


def _filling(value: ir.Value) -> np.ndarray | None:
    """Return the one number that a value is known to be filled with. NaNs and subnormals are left to the device."""
    value = ir.before_broadcasts(value)
    dtype = ir.shape_and_dtype(value.type)[1]
    if ir.producer(value) != "stablehlo.constant" or dtype not in _REAL:
        return None
    attribute = value.owner.attributes["value"]
    number = np.array(attribute.get_splat_value().value).astype(dtype) if attribute.is_splat else None
    return number if number is not None and _is_ordinary(number) else None


def _is_ordinary(number: np.ndarray) -> bool:
    return "float" not in number.dtype.name or bool(number == 0 or abs(number) >= ml_dtypes.finfo(number.dtype).tiny)


def _as_constant(op: ir.Op, settled: Settled) -> ir.Value | None:
    numbers = list(itertools.takewhile(lambda number: number is not None, map(_filling, op.operands)))
    if op.name == _BROADCAST or not numbers or len(numbers) < len(op.operands):
        return None
    shape, dtype = ir.shape_and_dtype(op.result.type)
    first: Any = numbers[0]
    with np.errstate(all="ignore"):
        if op.name in _FOLDED:
            result = _FOLDED[op.name](*numbers)
        elif op.name == "stablehlo.compare" and "TOTALORDER" not in str(op):
            result = _COMPARISONS[stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value](
                *numbers
            )
        elif op.name in (_RESHAPE, _TRANSPOSE, "stablehlo.slice", "stablehlo.reverse") or (
            op.name == "stablehlo.convert" and dtype in _REAL and first.astype(dtype).item() == first.item()
        ):
            result = first
        else:
            return None
    if not _is_ordinary(result := np.asarray(result).astype(dtype)):
        return None
    scalar = settled(stablehlo.constant(to_attribute(result)))
    return settled(stablehlo.broadcast_in_dim(op.result.type, scalar, [])) if shape else scalar


def _as_operand(op: ir.Op, _: Settled) -> ir.Value | None:
    operands, name = list(op.operands), op.name.removeprefix("stablehlo.")
    if name in ("convert", "reshape", "slice") and operands[0].type == op.result.type:
        return operands[0]
    if name == "select":
        choice = True if operands[1] == operands[2] else _filling(operands[0])
        return None if choice is None else operands[1 if choice else 2]
    for position, neutral in _NEUTRAL.get(name, ()):
        number = _filling(operands[position])
        if number is None or number != neutral or (name == "and" and number.dtype != bool):
            continue
        # -0.0 + 0.0 is 0.0.
        if neutral or not ir.is_float(op.result) or np.signbit(number) == (name == "add"):
            return operands[1 - position]
    return None


def _axes(view: ir.Op) -> list[int] | None:
    """Return the result's axis for each of the operand's, or -1 for one of size 1. None if a reshape merges axes."""
    shape = view.operands[0].type.shape
    if view.name == _RESHAPE:
        targets = [axis for axis, size in enumerate(view.result.type.shape) if size != 1]
        if [view.result.type.shape[axis] for axis in targets] != [size for size in shape if size != 1]:
            return None
        return [-1 if size == 1 else targets.pop(0) for size in shape]
    if view.name == _TRANSPOSE:
        targets = np.argsort(ir.ints(view.attributes["permutation"])).tolist()
    else:
        targets = ir.ints(view.attributes["broadcast_dimensions"])
    return [-1 if size == 1 else axis for size, axis in zip(shape, targets, strict=True)]


def _as_shorter_view(op: ir.Op, settled: Settled) -> ir.Value | None:
    if op.name not in _VIEWS or 0 in op.result.type.shape:
        return None
    source, axes, kind = op.operands[0], _axes(op), op.result.type
    inner = source.owner.operation if ir.producer(source) in _VIEWS else None
    if op.name != _RESHAPE and source.type.rank and _view_name(source, axes or [], kind) == _RESHAPE:
        return settled(stablehlo.reshape(kind, source))
    if inner is None:
        return None
    first, source = _axes(inner), inner.operands[0]
    if op.name == inner.name == _RESHAPE:
        return settled(stablehlo.reshape(kind, source))
    if first is None or (axes is None and any(axis >= 0 for axis in first)):
        return None
    both = [axis if axis < 0 or axes is None else axes[axis] for axis in first]
    name = _view_name(source, both, kind)
    if name == _RESHAPE:
        return settled(stablehlo.reshape(kind, source))
    if (targets := _completed(both, kind.shape, keeps_order=name == _BROADCAST)) is None:
        return None
    if name == _TRANSPOSE and source.type.rank == kind.rank:
        return settled(stablehlo.transpose(source, np.argsort(targets).tolist()))
    return settled(stablehlo.broadcast_in_dim(kind, source, targets)) if name == _BROADCAST else None


def _view_name(source: ir.Value, axes: list[int], kind: Any) -> str:
    if math.prod(source.type.shape) != math.prod(kind.shape):
        return _BROADCAST
    moved = [axis for axis in axes if axis >= 0]
    return _RESHAPE if moved == sorted(moved) else _TRANSPOSE


def _completed(axes: list[int], shape: list[int], keeps_order: bool) -> list[int] | None:
    """Find places for the axes of size 1. A broadcast must keep the order: some compilers take no other."""
    targets: list[int] = []
    for axis in axes:
        start = targets[-1] + 1 if targets and keeps_order else 0
        free = (i for i in range(start, len(shape)) if i not in axes and i not in targets)
        targets.append(axis if axis >= 0 else next(free, -1))
    return None if -1 in targets or (keeps_order and targets != sorted(targets)) else targets


def _as_direct_matmul(op: ir.Op, settled: Settled) -> ir.Value | None:
    """Have a matmul read a matrix that is transposed as it is."""
    if op.name != "stablehlo.dot_general" or _TRANSPOSE not in map(ir.producer, op.operands):
        return None
    batch, summed = ir.dot_dimensions(op)
    for side, value in enumerate(op.operands):
        order = ir.ints(value.owner.attributes["permutation"]) if ir.producer(value) == _TRANSPOSE else []
        is_matrix = len(order) == len(batch[side]) + 2 and len(summed[side]) == 1
        if is_matrix and all(order[axis] == axis for axis in batch[side]):
            summed[side] = [order[axis] for axis in summed[side]]
            direct = op.clone()
            direct.operands[side] = value.owner.operands[0]
            direct.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(
                batch[0], batch[1], summed[0], summed[1]
            )
            return settled(direct.result)
    return None
