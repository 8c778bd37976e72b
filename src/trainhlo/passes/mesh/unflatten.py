"""Keeps the dimensions apart that PyTorch merges for a matmul, where a merged one could not be split.

Attention merges the batch with the heads, and a layer that has time first merges that with the batch. A device's share
of such a dimension is not one range of it, so a partitioner would gather the tensor and repeat the work everywhere.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.passes.mesh.shardy import Shardings
from trainhlo.passes.simplify import simplify

Dimension = tuple[ir.Value, int]
Sizes = list[list[int]]  # what each dimension of a tensor is cut into


def unflatten(module: ir.Module, shardings: Shardings) -> bool:
    """Rewrite the ops that work on such a dimension, and return whether there were any."""
    ops = [op for op in ir.walk(ir.main_function(module)) if op.parent.name in ir.CONTROL_FLOW]
    merges = [merge for op in ops if op.name == "stablehlo.reshape" for merge in _merges(op, shardings)]
    if not merges:
        return False
    ties = {op: list(_ties(op)) for op in ops}
    tied: dict[Dimension, list[Dimension]] = defaultdict(list)
    for first, second in itertools.chain.from_iterable(ties.values()):
        tied[first].append(second)
        tied[second].append(first)
    factors: dict[Dimension, list[int]] = {}
    for dimension, sizes in merges:
        pending = [dimension]
        while pending:
            if (dimension := pending.pop()) not in factors:
                factors[dimension] = sizes
                pending += tied[dimension]

    def sizes_of(value: ir.Value) -> Sizes:
        return [factors.get((value, i), [size]) for i, size in enumerate(value.type.shape)]

    changed = [
        (op, list(map(sizes_of, op.operands)), sizes_of(op.result))
        for op in ops
        if any(first in factors for first, _ in ties[op])
    ]
    for op, operand_sizes, result_sizes in changed:
        _rewrite(op, operand_sizes, result_sizes)
    if changed:
        simplify(module)  # each reshape back cancels the next op's
    return bool(changed)


def _merges(reshape: ir.Op, shardings: Shardings) -> Iterator[tuple[Dimension, list[int]]]:
    """Yield each dimension on one side that hides a split one of the other, with the sizes to cut it into."""
    for apart, merged in itertools.permutations((reshape.operands[0], reshape.result)):
        starts, bounds = ([1, *itertools.accumulate(x.type.shape, operator.mul)] for x in (apart, merged))
        cuts = {start for start, axes in zip(starts, shardings.get(apart, ()), strict=False) if axes}
        for position, (low, high) in enumerate(itertools.pairwise(bounds)):
            if inside := sorted(cut for cut in cuts if low < cut < high and cut % low == high % cut == 0):
                yield (merged, position), [b // a for a, b in itertools.pairwise([low, *inside, high])]


def _is_filled(value: ir.Value) -> bool:
    """Such a value is shared among ops that have nothing to do with each other."""
    return ir.producer(value) == "stablehlo.broadcast_in_dim" and not value.owner.operands[0].type.rank


def _ties(op: ir.Op) -> Iterator[tuple[Dimension, Dimension]]:
    """Yield the pairs of an op's dimensions that are one and the same. Other ops than these keep their form."""
    operands, name = list(op.operands), op.name.removeprefix("stablehlo.")
    if op.name in ir.ELEMENTWISE:
        tensors = [value for value in operands if value.type.rank and not _is_filled(value)]
        yield from (((op.result, i), (value, i)) for value in tensors for i in range(value.type.rank))
    elif name == "transpose":
        order = ir.ints(op.attributes["permutation"])
        yield from (((op.result, i), (operands[0], source)) for i, source in enumerate(order))
    elif name == "broadcast_in_dim" and operands[0].type.rank:
        sources = {i: source for source, i in enumerate(ir.ints(op.attributes["broadcast_dimensions"]))}
        for i, size in enumerate(op.result.type.shape):
            is_kept = i in sources and operands[0].type.shape[sources[i]] == size
            yield (op.result, i), (operands[0], sources[i]) if is_kept else (op.result, i)
    elif name == "reduce" and len(op.results) == 1:
        reduced, kept = ir.ints(op.attributes["dimensions"]), itertools.count()
        for i in range(operands[0].type.rank):
            yield (operands[0], i), (operands[0], i) if i in reduced else (op.result, next(kept))
    elif name == "dot_general":
        batch, summed = ir.dot_dimensions(op)
        yield from (
            ((operands[0], i), (operands[1], j)) for pair in (batch, summed) for i, j in zip(*pair, strict=True)
        )
        free = [
            (x, i) for side, x in enumerate(operands) for i in range(x.type.rank) if i not in batch[side] + summed[side]
        ]
        yield from (((op.result, i), source) for i, source in enumerate([(operands[0], i) for i in batch[0]] + free))


def _rewrite(op: ir.Op, sizes: list[Sizes], result: Sizes) -> None:
    """Have an op take and give the dimensions apart, between reshapes."""
    if op.name in ir.ELEMENTWISE:
        sizes = [result if own else own for own in sizes]
    elif op.name == "stablehlo.transpose":
        op.attributes["permutation"] = _array(_moved(ir.ints(op.attributes["permutation"]), sizes[0]))
    elif op.name == "stablehlo.reduce":
        op.attributes["dimensions"] = _array(_moved(ir.ints(op.attributes["dimensions"]), sizes[0]))
    elif op.name == "stablehlo.broadcast_in_dim":
        targets = ir.ints(op.attributes["broadcast_dimensions"])
        sizes = [[[1] * len(result[i]) if own == [1] else own for own, i in zip(sizes[0], targets, strict=True)]]
        op.attributes["broadcast_dimensions"] = _array(_moved(targets, result))
    else:
        moved: Any = (
            _moved(dimensions, own)
            for pair in ir.dot_dimensions(op)
            for dimensions, own in zip(pair, sizes, strict=True)
        )
        op.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*moved)
    with mlir.InsertionPoint(op), op.location:
        for position, own in enumerate(sizes):
            op.operands[position] = stablehlo.reshape(_type(op.operands[position], own), op.operands[position])
        apart = op.clone().result
        apart.set_type(_type(apart, result))
        ir.replace(op, [stablehlo.reshape(op.result.type, apart)])


def _moved(dimensions: Sequence[int], sizes: Sizes) -> list[int]:
    starts = [0, *itertools.accumulate(map(len, sizes))]
    return [new for old in dimensions for new in range(starts[old], starts[old + 1])]


def _array(values: list[int]) -> mlir.Attribute:
    return mlir.DenseI64ArrayAttr.get(values)


def _type(value: ir.Value, sizes: Sizes) -> mlir.Type:
    return mlir.RankedTensorType.get([size for own in sizes for size in own], value.type.element_type)
