"""Writes one replica's module for a step whose batch is split among several.

Shares are followed through the ops. A sum over the batch ends in an `all_reduce`. An op that cannot work on shares,
such as a sort of the batch, gets its operands by an `all_gather`. So the replicas compute what the whole step does.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from trainhlo.hlo import collectives, ir
from trainhlo.hlo.excerpt import values_read
from trainhlo.hlo.jax_private import func, mlir, tensor_type
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.legalize import replace_deprecated_ops
from trainhlo.passes.replicas.axes import Split, reshaped, ways
from trainhlo.passes.simplify import simplify
from trainhlo.passes.splice import Splicer

_REBUILT = ir.ELEMENTWISE | ir.MOVES_VALUES | {"stablehlo.bitcast_convert"}
_MAX_DEPTH = 200


def partition(module: ir.Module, count: int, is_split: Sequence[bool], may_stay: Sequence[bool]) -> list[bool]:
    """Rewrite a module in place, given which arguments are split along their first axis.

    Returns which results are split likewise. Only those of `may_stay` are; the others are whole on every replica.
    """
    old = ir.main_function(inline_calls(replace_deprecated_ops(module)))
    builder = _Builder(module, count)
    splits = [Split(0) if flag else None for flag in is_split]
    types = list(map(builder.share_type, ir.body(old).arguments, splits))
    with mlir.InsertionPoint(old):
        main: Any = func.FuncOp("replica", (types, []))
    with mlir.InsertionPoint(main.add_entry_block()):
        for value, split, share in zip(ir.body(old).arguments, splits, main.arguments, strict=True):
            builder.define(value, split, share)
        builder.add_all(ir.operations(old)[:-1])
        returned = list(ir.operations(old)[-1].operands)
        stays = [flag and builder.splits.get(x) == Split(0) for x, flag in zip(returned, may_stay, strict=True)]
        results = [builder.get(value, Split(0) if flag else None) for value, flag in zip(returned, stays, strict=True)]
        func.ReturnOp(results)
    old.erase()
    main.attributes["sym_name"] = mlir.StringAttr.get("main")
    ir.set_function_type(main.operation, types, [value.type for value in results])
    simplify(inline_calls(module))
    return stays


class _Builder:
    """Adds the replica's ops at the insertion point. It knows each value of the whole step in one or more forms."""

    def __init__(self, module: ir.Module, count: int) -> None:
        self._count, self._splicer, self._functions = count, Splicer(module), ir.functions(module)
        self.splits: dict[ir.Value, Split] = {}  # of the values that are computed in shares
        self._forms: dict[tuple[ir.Value, Split | None], ir.Value] = {}

    def define(self, value: ir.Value, split: Split | None, own: ir.Value) -> None:
        self._forms[value, split] = own
        self.splits |= {value: split} if split else {}

    def share_type(self, value: ir.Value, split: Split | None) -> Any:
        if split is None:
            return value.type
        shape, dtype = ir.shape_and_dtype(value.type)
        return tensor_type([size // self._count if i == split.axis else size for i, size in enumerate(shape)], dtype)

    def add_all(self, ops: Sequence[ir.Op]) -> None:
        for op in ops:
            with op.location:
                self._add(op)

    def _add(self, op: ir.Op) -> None:
        shared = [(i, self.splits[value]) for i, value in enumerate(op.operands) if value in self.splits]
        if shared and op.name == "stablehlo.optimization_barrier":
            splits = [self.splits.get(value) for value in op.operands]
            for triple in zip(op.results, splits, self._copy(op, splits, splits), strict=True):
                self.define(*triple)
            return
        if shared and op.name == "stablehlo.composite":  # a kernel for it would know nothing of the other replicas
            body = ir.body(self._functions[ir.callee(op) or ""])
            copies, (*inner, returned) = dict(zip(body.arguments, op.operands, strict=True)), body.operations
            with mlir.InsertionPoint(op):
                cloned = ir.clone_ops([inner_op.operation for inner_op in inner], copies)
            self.add_all(cloned)
            for value, result in zip(op.results, map(copies.__getitem__, returned.operands), strict=True):
                self.define(value, self.splits.get(result), self.get(result, self.splits.get(result)))
            return
        # The largest operand stays as it is.
        for position, split in sorted(shared, key=lambda pair: -math.prod(op.operands[pair[0]].type.shape)):
            if plan := self._plan(op, position, split):
                operands, result, combiner = plan
                for value, share in zip(op.results, self._copy(op, operands, [result] * len(op.results)), strict=True):
                    self.define(value, result, share if result else self._call(_reduced, combiner, share, share.type))
                return
        for value, share in zip(op.results, self._copy(op, [None] * len(op.operands), None), strict=True):
            self.define(value, None, share)

    def _plan(
        self, op: ir.Op, position: int | None, split: Split
    ) -> tuple[list[Split | None], Split | None, str] | None:
        """Return the splits of the operands and the results, given that of one operand or, for None, of the result."""
        if op.name == "stablehlo.reshape":
            shapes = op.operands[0].type.shape, op.result.type.shape
            other = reshaped(split, *(shapes[::-1] if position is None else shapes), self._count)
            return other and (([other], split, "") if position is None else ([split], other, ""))
        for way in ways(op):
            if (way.result if position is None else way.operands[position]) == split.axis:
                *operands, result = (None if x is None else Split(x, split.outer) for x in (*way.operands, way.result))
                return operands, result, way.combiner
        return None

    def get(self, value: ir.Value, split: Split | None, depth: int = 0) -> ir.Value:
        """Return a value as a whole, or this replica's share of it."""
        if (value, split) not in self._forms:
            if split is None:
                gathered = self._call(_gathered, self.splits[value], self.get(value, self.splits[value]), value.type)
            # Masks and random bits are made in shares from the start, so that no replica makes those of all.
            elif (
                value not in self.splits
                and ir.producer(value) in _REBUILT
                and depth < _MAX_DEPTH
                and (plan := self._plan(value.owner.operation, None, split))
            ):
                (gathered,) = self._copy(value.owner.operation, plan[0], [split], depth + 1)
            else:
                gathered = self._call(_share, split, self.get(value, None), self.share_type(value, split))
            self._forms[value, split] = gathered
        return self._forms[value, split]

    def _copy(
        self, op: ir.Op, operands: Sequence[Split | None], results: Sequence[Split | None] | None, depth: int = 0
    ) -> list[ir.Value]:
        shares = [self.get(value, split, depth) for value, split in zip(op.operands, operands, strict=True)]
        captured = values_read([inner.operation for region in op.regions for inner in region.blocks[0].operations])
        local = set(ir.block_arguments(op))
        (copy,) = ir.clone_ops([op], {value: self.get(value, None) for value in captured if value not in local})
        for position, value in enumerate(shares):
            copy.operands[position] = value
        for value, split in zip(copy.results, results or (), strict=False):
            value.set_type(self.share_type(value, split))
        for name in {"limit_indices", "slice_sizes"}.intersection(ir.attribute_names(copy)):
            sizes = zip(ir.ints(copy.attributes[name]), shares[0].type.shape, strict=True)
            copy.attributes[name] = mlir.DenseI64ArrayAttr.get(list(map(min, sizes)))
        return list(copy.results)

    def _call(self, function: Callable[..., jax.Array], option: Any, value: ir.Value, result_type: Any) -> ir.Value:
        return self._splicer.call(partial(function, option, self._count), (function, option), [value], [result_type])[0]


def _reduced(combiner: str, count: int, x: jax.Array) -> jax.Array:
    return collectives.all_reduce(x, combiner, count)


def _gathered(split: Split, count: int, x: jax.Array) -> jax.Array:
    before, after = x.shape[: split.axis], x.shape[split.axis + 1 :]
    rows = x.reshape(*before, split.outer, x.shape[split.axis] // split.outer, *after)
    return collectives.all_gather(rows, split.axis + 1, count).reshape(*before, x.shape[split.axis] * count, *after)


def _share(split: Split, count: int, x: jax.Array) -> jax.Array:
    before, size, after = x.shape[: split.axis], x.shape[split.axis] // count, x.shape[split.axis + 1 :]
    rows = x.reshape(*before, split.outer, count, size // split.outer, *after)
    return lax.dynamic_slice_in_dim(rows, collectives.replica_id(), 1, split.axis + 1).reshape(*before, size, *after)
