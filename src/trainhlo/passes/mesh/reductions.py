"""Makes the sums across devices send less. XLA does that only later, and only for some of its back ends."""

import numpy as np

from trainhlo.hlo import collectives, ir
from trainhlo.hlo.jax_private import mlir, to_attribute
from trainhlo.passes.simplify import simplify

_VIEWS = ("stablehlo.transpose", "stablehlo.reshape")


def shorten_reductions(module: ir.Module, replicas: int) -> ir.Module:
    """Move each `all_reduce` behind the views and additions that follow it, and into the slice that keeps a share."""
    for op in ir.walk(ir.main_function(module)):
        if op.name in (*_VIEWS, "stablehlo.add") and all(map(_is_lone_sum, op.operands)):
            _sum_afterwards(op)
        elif op.name == "stablehlo.dynamic_slice":
            _scatter(op, replicas)
    return simplify(module)


def _is_lone_sum(value: ir.Value) -> bool:
    """Return whether a value comes from an `all_reduce` that adds, and has one reader."""
    is_reduced = ir.producer(value) == collectives.ALL_REDUCE and len(value.owner.results) == 1
    return is_reduced and len(list(value.uses)) == 1 and ir.is_just(value.owner.regions[0], "stablehlo.add")


def _sum_afterwards(op: ir.Op) -> None:
    """Such as the three gradients of attention's input, which each device has a term of."""
    first, *others = sums = [value.owner.operation for value in op.operands]
    groups = {frozenset(map(frozenset, collectives.groups_of(each).tolist())) for each in sums}
    if len(groups) > 1 or any(each.parent != op.parent for each in sums):
        return
    for position, each in enumerate(sums):
        op.operands[position] = each.operands[0]
    first.move_after(op)
    first.result.set_type(op.result.type)
    op.result.replace_all_uses_with(first.result)
    first.operands[0] = op.result
    for other in others:
        other.erase()


def _scatter(cut: ir.Op, replicas: int) -> None:
    """Write a `reduce_scatter`, which sends half as much, if each device keeps another share of a sum."""
    source, casts = cut.operands[0], list[ir.Op]()
    while len(list(source.uses)) == 1 and ir.producer(source) == "stablehlo.convert":
        casts.insert(0, source.owner.operation)
        source = casts[0].operands[0]
    if not _is_lone_sum(source) or source.owner.operation.parent != cut.parent:
        return
    reduce, whole, share = source.owner.operation, source.type.shape, cut.result.type.shape
    dimensions, groups = [i for i in range(len(whole)) if whole[i] != share[i]], collectives.groups_of(reduce)
    if len(dimensions) != 1 or whole[i := dimensions[0]] != share[i] * groups.shape[1]:
        return
    starts = _by_replica(cut.operands[1 + i], replicas)
    if starts is None or (np.sort(starts[groups]) != np.arange(0, whole[i], share[i])).any():
        return
    in_order = np.take_along_axis(groups, np.argsort(starts[groups]), 1)
    attributes = {"replica_groups": to_attribute(in_order), "scatter_dimension": mlir.Attribute.parse(f"{i} : i64")}
    with mlir.InsertionPoint(reduce), reduce.location:
        kinds = [mlir.RankedTensorType.get(share, op.result.type.element_type) for op in (reduce, *casts)]
        scatter = mlir.Operation.create(
            collectives.REDUCE_SCATTER, kinds[:1], [reduce.operands[0]], attributes, regions=1
        )
        ir.body(reduce).append_to(scatter.regions[0])
    ir.replace(reduce, [scatter.result])
    for cast, kind in zip(casts, kinds[1:], strict=True):
        cast.result.set_type(kind)
    ir.replace(cut, [cut.operands[0]])


def _by_replica(number: ir.Value, replicas: int) -> np.ndarray | None:
    """Return a number's value in each replica. XLA looks the start of a share up in tables."""
    producer = ir.producer(number).removeprefix("stablehlo.")
    if producer == "replica_id":
        return np.arange(replicas)
    if producer in ("reshape", "convert"):
        return _by_replica(number.owner.operands[0], replicas)
    if producer == "dynamic_slice" and len(number.owner.operands) == 2:
        table, positions = number.owner.operands[0], _by_replica(number.owner.operands[1], replicas)
        if ir.producer(table) == "stablehlo.constant" and positions is not None and not ir.is_float(table):
            return np.take(np.array(table.owner.attributes["value"], np.int64), positions, mode="clip")
    return None
