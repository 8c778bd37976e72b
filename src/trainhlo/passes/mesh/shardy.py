"""Writes and reads the annotations of Shardy, the dialect in which partitioners learn how tensors are split."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, sdy, stablehlo
from trainhlo.hlo.sharding import Layout, Sharding, padded, sharding_of
from trainhlo.passes.inline import inline_calls, inline_composites

SHARDING = "sdy.sharding"
Shardings = dict[ir.Value, Sharding]  # a value that is not listed is whole


def _attribute(sharding: Sharding, rank: int) -> Any:
    dimensions = ("{" + ", ".join(f'"{axis}"' for axis in axes) + "}" for axes in padded(sharding, rank))
    return mlir.Attribute.parse(f"#sdy.sharding<@mesh, [{', '.join(dimensions)}]>")


def per_value(shardings: Iterable[Sharding], types: Iterable[Any]) -> Any:
    pairs = zip(shardings, types, strict=True)
    return sdy.TensorShardingPerValueAttr.get([_attribute(sharding, kind.rank) for sharding, kind in pairs])


def _read(attribute: Any) -> Sharding:
    """Return a sharding, up to where it uses only a part of an axis."""
    return sharding_of(
        (axis.name for axis in itertools.takewhile(lambda axis: axis.sub_axis_info is None, map(sdy.AxisRefAttr, axes)))
        for axes in (sdy.DimensionShardingAttr(x).axes for x in sdy.TensorShardingAttr(attribute).dimension_shardings)
    )


def declare(module: ir.Module, layout: Layout, open_results: Collection[int] = ()) -> None:
    """Add the mesh, and the sharding of each argument and result of `@main` that is not left open."""
    main = ir.main_function(module)
    if not any(op.operation.name == "sdy.mesh" for op in module.body.operations):
        axes = ", ".join(f'"{axis}"={size}' for axis, size in layout.mesh.items())
        with mlir.InsertionPoint(main):
            ir.parse(f"sdy.mesh @mesh = <[{axes}]>").body.operations[0].clone()
    module.operation.attributes["mhlo.num_partitions"] = mlir.Attribute.parse(f"{layout.replicas} : i32")
    for key, types, shardings in zip(("arg_attrs", "res_attrs"), ir.main_types(module), layout[1:], strict=True):
        entries = []
        for position, ((shape, _), sharding) in enumerate(zip(types, shardings, strict=True)):
            entry = {x.name: x.attr for x in main.attributes[key][position]} if key in main.attributes else {}
            if key == "arg_attrs" or position not in open_results:
                entry[SHARDING] = _attribute(sharding, len(shape))
            entries.append(mlir.DictAttr.get(entry))
        main.attributes[key] = mlir.ArrayAttr.get(entries)


def constrained(value: ir.Value, sharding: Sharding) -> ir.Value:
    return sdy.sharding_constraint(value, _attribute(sharding, value.type.rank))


def manual_computation(
    layout: Layout, operands: Sequence[ir.Value], result_types: Sequence[Any], share_types: Sequence[Any]
) -> ir.Op:
    """Add an op whose block, which is still empty, takes one device's shares of the operands."""
    op = sdy.ManualComputationOp(
        result_types,
        operands,
        per_value(layout.arguments, (value.type for value in operands)),
        per_value(layout.results, result_types),
        sdy.ManualAxesAttr.get(list(map(mlir.StringAttr.get, layout.mesh))),
    ).operation
    op.regions[0].blocks.append(*share_types)
    return op


def propagate(module: ir.Module) -> Shardings:
    """Return how Shardy would split the values of `@main`. It works on a copy, in which composites are inlined."""
    main, copy = ir.main_function(module), ir.parse(ir.bytecode(module))
    ops = ir.walk(main)
    ir.run_passes(copy, "strip-debuginfo")
    for number, op in enumerate(ir.walk(ir.main_function(copy))):
        if op.name == "stablehlo.composite" and len(op.results):  # a barrier stays, and stands for its results
            with mlir.InsertionPoint(op):
                barrier = stablehlo.OptimizationBarrierOp(list(op.clone().results)).operation
            ir.replace(op, list(barrier.results))
            op = barrier
        op.location = mlir.Location.name(str(number))
    ir.run_passes(inline_calls(inline_composites(copy)), "sdy-propagation-pipeline")

    arguments = zip(
        ir.body(main).arguments, main.attributes["arg_attrs"] if ir.body(main).arguments else (), strict=True
    )
    shardings = {value: _read(attributes[SHARDING]) for value, attributes in arguments}
    shardings |= {op.result: _read(op.attributes["sharding"]) for op in ops if op.name == "sdy.sharding_constraint"}
    known: dict[Any, list[Sharding]] = {}
    for op in ir.walk(ir.main_function(copy)):
        if SHARDING in op.attributes and (name := ir.location_name(op.location)):
            if (attribute := op.attributes[SHARDING]) not in known:
                known[attribute] = list(map(_read, sdy.TensorShardingPerValueAttr(attribute).shardings))
            shardings.update(zip(ops[int(name)].results, known[attribute], strict=False))
    return shardings
