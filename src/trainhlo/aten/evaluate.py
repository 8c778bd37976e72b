"""Computes a node's value with eager PyTorch, for the self-check and for when Python needs one during tracing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import to_numpy
from trainhlo.aten import graph as g
from trainhlo.aten import grouped_mm, recurrence, schemas
from trainhlo.aten.convert import to_torch
from trainhlo.aten.randomness import threefry

aten = torch.ops.aten

# These look at their operands' strides. Eager's autograd gives them dense tensors, and a graph has no such copies.
_NEEDS_DENSE = {
    aten._cdist_backward.default,
    aten._embedding_bag.default,
    aten._embedding_bag_backward.default,
    aten._embedding_bag_forward_only.default,
    aten._pdist_backward.default,
    aten._pdist_forward.default,
    aten._weight_norm_interface.default,
    aten._weight_norm_interface_backward.default,
    aten.as_strided_scatter.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten.view.dtype,
    aten.view_as_complex.default,
}
_MONOTONIC = {aten.add, aten.sub, aten.mul, aten.floor, aten.ceil, aten.round, aten.trunc}  # beside a constant
_MONOTONIC |= {aten._to_copy, aten.copy, aten.view, aten.squeeze, aten.select}
# `torch.distributed`'s name for each of StableHLO's combiners.
REDUCTIONS = {"add": "SUM", "multiply": "PRODUCT", "minimum": "MIN", "maximum": "MAX"}
REDUCTIONS |= {"and": "BAND", "or": "BOR", "xor": "BXOR"}


def settled(node: g.Node) -> bool | None:
    """Return False for `torch.rand([]) < 0`, which LayerDrop asks even when it is off, and otherwise None."""
    if node.target is aten.lt.Scalar and node.args[0].target == g.UNIFORM and node.args[1] <= 0:
        return False
    return None


def ends_of_sample(node: g.Node) -> list[int] | None:
    """Return the least and the most that an integer such as `int(torch.rand(1) * 3)` can be. For others, None."""
    sample = node
    while sample.target != g.UNIFORM:
        varying = [operand for operand in sample.operands if not operand.is_constant]
        if len(varying) != 1 or getattr(sample.target, "overloadpacket", None) not in _MONOTONIC:
            return None
        if not (sample.meta.dtype.is_floating_point or sample.meta.dtype in (torch.int32, torch.int64)):
            return None  # it may wrap around
        sample = varying[0]
    if node.meta.dtype.is_floating_point:
        return None
    ends = (torch.full(sample.meta.shape, end, dtype=torch.float32) for end in (0, 1 - 2**-24))
    return sorted(int(evaluate(node, {sample: end})) for end in ends)


def evaluate(result: g.Node, known: Mapping[g.Node, torch.Tensor]) -> torch.Tensor:
    """Return a node's value, computed on the CPU. `known` must have the value of every input that it needs."""
    return evaluate_all([result], known, torch.device("cpu"))[0]


def evaluate_all(results: Sequence[g.Node], known: Mapping[g.Node, torch.Tensor], device: torch.device) -> list[Any]:
    """Return the values of several nodes. Other values are freed after their last use, and `known` is not written."""
    nodes = g.ancestors(results, stop=known)
    last_use = {operand: node for node in nodes if node not in known for operand in node.operands}
    values: dict[g.Node, Any] = {}
    kept = set(results)
    for node in nodes:
        if node in known:
            values[node] = known[node].to(device)
            continue
        try:
            values[node] = _value(node, values, device)
        except Exception as error:  # harmless on the side of a branch that is not taken
            values[node] = error
        for operand in node.operands:
            if last_use[operand] is node and operand not in kept:
                values.pop(operand, None)
    return [_unless_failed(values[node]) for node in results]


def _unless_failed(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    return value


def _value(node: g.Node, values: Mapping[g.Node, Any], device: torch.device) -> Any:
    if g.is_select(node):
        chosen = _unless_failed(values[node.args[1 if _unless_failed(values[node.args[0]]) else 2]])
        return chosen.to(node.meta.dtype).expand(node.meta.shape)
    args, kwargs = tree.map_leaves(lambda each: _unless_failed(values[each]), (node.args, node.kwargs), of=g.Node)
    if isinstance(node.target, str):
        return _builtin(node, args, device)
    return _conformed(_run(node.target, args, kwargs, device), node.meta)


def _builtin(node: g.Node, args: tuple[Any, ...], device: torch.device) -> Any:
    match node.target:
        case g.CONSTANT:
            return args[0].tensor.to(device)
        case g.PICK:
            return args[0][args[1]]
        case g.MARK | g.CARRIED | g.BARRIER:
            return args[0]
        case g.COMPOSITE:
            body = args[0].body
            return evaluate_all(body.results, dict(zip(body.parameters, args[1], strict=True)), device)
        case g.DRAW_KEY:
            return to_torch(threefry.draw_key(np, to_numpy(args[0]), int(args[1])))
        case g.NEXT_RNG:
            return to_torch(threefry.next_rng(to_numpy(args[0])))
        case g.UNIFORM:
            return torch.from_numpy(threefry.uniform(np, to_numpy(args[0]), node.meta.shape)).to(device)
        case g.ALL_REDUCE | g.ALL_GATHER | g.REDUCE_SCATTER | g.BROADCAST:
            return _communicated(node.target, args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        case g.DYNAMIC_SLICE:
            return args[0].narrow(args[1], int(args[2]), node.meta.shape[args[1]])
        case g.DYNAMIC_UPDATE_SLICE:
            x, axis, start, update = args
            return x.slice_scatter(update, axis, int(start), int(start) + update.shape[axis])
        case g.RECURRENCE:
            return recurrence.unrolled(recurrence.Layer(*args[0]), recurrence.Operands(*args[1]))
        case g.RECURRENCE_BACKWARD:
            return recurrence.unrolled_gradients(recurrence.Layer(*args[0]), recurrence.Operands(*args[1]), args[3])
    raise KeyError(f"the value of {node} is unknown")


def _communicated(kind: str, own: torch.Tensor, option: Any, count: int) -> torch.Tensor:
    """Do a collective with the other processes, which evaluate the same graph."""
    dist = torch.distributed
    if kind == g.ALL_GATHER:
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(count)], own)
        return torch.cat(parts, option)
    if kind == g.BROADCAST:
        dist.broadcast(own, option)
        return own
    dist.all_reduce(own, getattr(dist.ReduceOp, REDUCTIONS[option]))
    return own.chunk(count)[dist.get_rank()] if kind == g.REDUCE_SCATTER else own


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Any:
    """Call an op as a node means it: on values, whatever their strides, and with writes as further results."""
    named = schemas.rebind(op, args, kwargs)
    written = schemas.written_arguments(op)
    if op in _NEEDS_DENSE or op.namespace != "aten":
        named = tree.map_leaves(torch.Tensor.contiguous, named, of=torch.Tensor)
    if op.overloadpacket.__name__.startswith("_scaled_mm"):  # it wants all by rows but `mat2`, which is by columns
        named = tree.map_leaves(lambda x: x.clone(memory_format=torch.contiguous_format), named, of=torch.Tensor)
        named["mat2"] = named["mat2"].t().contiguous().t()
    named |= {name: tree.map_leaves(torch.clone, named[name], of=torch.Tensor) for name in written}
    if op is aten.view.default:
        return aten.reshape(*args)
    if op is grouped_mm.OP:
        return grouped_mm.strictly(args, kwargs)
    if "device" in named:
        named["device"] = device
    args, kwargs = schemas.unbind(op, named, placed=True)
    result = op(*schemas.with_lists(args), **kwargs)
    if not written:
        return result
    returned_tensors = [] if schemas.returns_what_it_writes(op) else tree.leaves(result, of=torch.Tensor)
    return *returned_tensors, *tree.leaves([named[name] for name in written], of=torch.Tensor)


def _conformed(value: Any, meta: Any) -> Any:
    return value.to(meta.dtype) if isinstance(meta, g.Meta) and value.dtype != meta.dtype else value
