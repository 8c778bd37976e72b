"""Estimates the memory that a step needs, from the lifetimes of its module's values.

It assumes a compiler that runs the ops in their order, updates the state in place, copies nothing for a reshape, a
transpose or a broadcast, and fuses an elementwise op that only one kernel reads. One that does less needs more.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.excerpt import values_read

_VIEWS = {f"stablehlo.{name}" for name in ("reshape", "transpose", "optimization_barrier")}
_FREE = _VIEWS | {f"stablehlo.{name}" for name in ("broadcast_in_dim", "broadcast", "iota", "constant")}
_FUSED = ir.ELEMENTWISE | ir.MOVES_VALUES | {"stablehlo.bitcast_convert"}
_FUSES = _FUSED | {"stablehlo.reduce"}


def size_of(value: ir.Value) -> int:
    shape, dtype = ir.shape_and_dtype(value.type)
    width = np.dtype(dtype).itemsize if dtype in np.sctypeDict else 1  # NumPy lacks the types of 8 bits and fewer
    return math.prod(shape) * width if hasattr(value.type, "shape") else 0


def bytes_moved(op: ir.Op) -> int:
    """Return the bytes that an op reads and writes if it is not fused. Views and broadcasts move none."""
    if op.name in _FREE or op.name in ir.CONTROL_FLOW or ir.callee(op):
        return 0
    written = sum(map(size_of, op.results))
    sources = []
    for value in op.operands:
        while ir.producer(value) in _FREE and len(value.owner.operands) == 1:
            value = value.owner.operands[0]
        sources.append(size_of(value))
    if op.name in ("stablehlo.gather", "stablehlo.slice", "stablehlo.dynamic_slice"):
        sources[0] = min(sources[0], written)  # a lookup does not read its whole table
    return sum(sources) + written


def peak_bytes(block: Any, in_place: Collection[ir.Value] = ()) -> int:
    """Return the most bytes that a block's values take at once. Those `in_place` go where an argument was."""
    ops = [op.operation for op in block.operations]
    reads = {op: values_read([op]) for op in ops}
    updates = set(map(_behind_views, in_place))
    stored = _stored(ops, reads) - updates
    # A value without memory of its own keeps alive what it is computed from.
    needs: dict[ir.Value, set[ir.Value]] = {}
    last_read: dict[ir.Value, ir.Op] = {}
    for op in ops:
        sources = set().union(*(needs.get(value, ()) for value in reads[op]))
        last_read |= dict.fromkeys([*sources, *stored.intersection(op.results)], op)
        needs |= {x: {x} if x in stored else set() if x in updates else sources for x in op.results}
    freed: dict[ir.Op, list[int]] = {}
    for value, op in last_read.items():
        freed.setdefault(op, []).append(size_of(value))
    live = peak = 0
    for op in ops:
        new = sum(size_of(value) for value in op.results if value in stored)
        overwrites = op.name in ir.ELEMENTWISE and new in freed.get(op, ())
        inside = max((peak_bytes(region.blocks[0]) for region in op.regions), default=0)
        peak = max(peak, live + inside + new * (not overwrites))
        live += new - sum(freed.get(op, ()))
    return peak


def _behind_views(value: ir.Value) -> ir.Value:
    while ir.producer(value) in _VIEWS and len(value.owner.operands) == 1:
        value = value.owner.operands[0]
    return value


def _stored(ops: list[ir.Op], reads: Mapping[ir.Op, list[ir.Value]]) -> set[ir.Value]:
    """Return the values that are written to memory."""
    kernels: defaultdict[ir.Value, set[ir.Op]] = defaultdict(set)  # that read a value, each known by its last op
    needed_whole: set[ir.Value] = set()
    stored: set[ir.Value] = set()
    for op in (op for op in reversed(ops) if op.name not in _VIEWS):
        own = {
            value
            for value in op.results
            if value in needed_whole or (op.name not in _FREE and (op.name not in _FUSED or len(kernels[value]) > 1))
        }
        stored |= own
        sources = set(map(_behind_views, reads[op]))
        for source in sources:
            kernels[source] |= kernels[op.result] if op.name in _FUSED and not own else {op}
        needed_whole |= set() if op.name in _FUSES and op.name != "stablehlo.broadcast_in_dim" else sources
    return stored
