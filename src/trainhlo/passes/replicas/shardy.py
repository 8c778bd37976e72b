"""Tells a partitioner that reads Shardy's dialect how the batch is split."""

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir


def annotate(module: ir.Module, count: int, split: list[bool]) -> None:
    """Add a mesh of `count` devices, and the sharding of each argument and result of `@main`."""
    main, (arguments, results) = ir.main_function(module), ir.main_types(module)
    with mlir.InsertionPoint(main):
        ir.parse(f'sdy.mesh @mesh = <["data"={count}]>').body.operations[0].clone()
    for key, types, flags in (("arg_attrs", arguments, split), ("res_attrs", results, [False] * len(results))):
        existing = (
            [list(attributes) for attributes in main.attributes[key]] if key in main.attributes else [[]] * len(types)
        )
        entries = []
        for (shape, _), flag, others in zip(types, flags, existing, strict=True):
            axes = ", ".join('{"data"}' if flag and not axis else "{}" for axis in range(len(shape)))
            sharding = mlir.Attribute.parse(f"#sdy.sharding<@mesh, [{axes}]>")
            entries.append(
                mlir.DictAttr.get({attribute.name: attribute.attr for attribute in others} | {"sdy.sharding": sharding})
            )
        main.attributes[key] = mlir.ArrayAttr.get(entries)
    module.operation.attributes["mhlo.num_partitions"] = mlir.Attribute.parse(f"{count} : i32")
