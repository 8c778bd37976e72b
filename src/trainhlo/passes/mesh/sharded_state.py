"""Has state that is split over the batch's axis work as in FSDP: it is gathered for use, and updated in shares.

Left alone, a partitioner may spread that split from the weights to the activations, and gather the batch instead.
"""

import itertools
from collections.abc import Mapping, Sequence

from trainhlo.hlo import collectives, ir
from trainhlo.hlo.jax_private import mlir
from trainhlo.hlo.sharding import Sharding
from trainhlo.passes.mesh import shardy
from trainhlo.passes.mesh.standard import is_update

# These are computed in whatever shares their readers have.
_ANY_SHARES = {f"stablehlo.{name}" for name in ("broadcast_in_dim", "constant", "iota", "if", "case")} | {""}
_READS_SHARES = {"stablehlo.reduce", "stablehlo.return", "func.return"}
_VIEWS = ("stablehlo.transpose", "stablehlo.reshape")
_NEAR = 32  # ops between two uses, up to which a gathered weight is kept


def gather_for_use(module: ir.Module, in_use: Mapping[int, Sharding], at_rest: Sequence[Sharding]) -> None:
    """Follow each such tensor through the elementwise ops of its update, and give what borders on them `in_use`."""
    main = ir.main_function(module)
    arguments, seen = ir.body(main).arguments, set()
    for position, sharding in in_use.items():
        pending, shape = [arguments[position]], arguments[position].type.shape
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            uses = [(use.owner.operation, use.operand_number) for use in value.uses]
            is_border = ir.producer(value) not in _ANY_SHARES and not _is_elementwise(value.owner.operation)
            for reader, number in uses:
                # Gradients come in across the border, and weights go out.
                if is_border == (_is_elementwise(reader) or reader.name in _READS_SHARES):
                    with mlir.InsertionPoint(reader), reader.location:
                        crossed = shardy.constrained(value, sharding)
                        crossed = shardy.constrained(crossed, at_rest[position]) if is_border else crossed
                    reader.operands[number] = crossed
                    seen.add(crossed)
            ops = [reader for reader, _ in uses] + ([value.owner.operation] if ir.producer(value) else [])
            for op in filter(_is_elementwise, ops):
                tensors = (x for x in (*op.operands, *op.results) if x.type.shape == shape)
                pending += (x for x in tensors if ir.producer(x) not in _ANY_SHARES - {"", "stablehlo.if"})


def _is_elementwise(op: ir.Op) -> bool:
    return op.name in ir.ELEMENTWISE or is_update(op)


def gather_twice(module: ir.Module) -> ir.Module:
    """Gather each weight again for the backward pass, or every device would hold them all in between."""
    ops = ir.operations(ir.main_function(module))
    positions = {op: position for position, op in enumerate(ops)}
    for gather in (op for op in ops if op.name == collectives.ALL_GATHER):
        cast = [gather.operands[0].owner.operation] if ir.producer(gather.operands[0]) == "stablehlo.convert" else []
        if ir.producer([*cast, gather][0].operands[0]):
            continue
        views, uses = [gather], []
        for view in views:  # the list grows
            for use in view.results[0].uses:
                reader = use.owner.operation
                if reader.name in _VIEWS:
                    views.append(reader)
                else:
                    uses.append((reader, use.operand_number))
        if not all(reader in positions for reader, _ in uses):
            continue
        uses.sort(key=lambda use: positions[use[0]])
        gaps = [positions[later] - positions[earlier] for (earlier, _), (later, _) in itertools.pairwise(uses)]
        if gaps and max(gaps) > _NEAR:
            late, copies = uses[gaps.index(max(gaps)) + 1 :], dict[ir.Value, ir.Value]()
            with mlir.InsertionPoint(late[0][0]):
                ir.clone_ops([*cast, *views], copies)
            for reader, number in late:
                reader.operands[number] = copies[reader.operands[number]]
    return module
