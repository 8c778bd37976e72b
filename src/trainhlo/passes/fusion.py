"""Puts barriers in a module where a compiler would fuse ops to its own harm."""

import math
from collections.abc import Iterator

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type

_READS_MEMORY = (
    "stablehlo.dot_general",
    "stablehlo.convolution",
    "stablehlo.reduce",
    "stablehlo.optimization_barrier",
    "func.return",
)
_READS_WINDOWS = ("stablehlo.slice", "stablehlo.pad")
# XLA takes these for cheap, and would compute a rotary embedding's table again for each row and head.
_COSTLY = ("stablehlo.sine", "stablehlo.cosine")
_LARGE = 4096  # below this, a kernel of its own costs more than computing twice
_LONG, _CHOICES = 32, ("stablehlo.compare", "stablehlo.select")
_VECTOR = 64
_MAX_PARTS = 8
_RELAYS = ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim", "stablehlo.reverse")
_FUSES = ir.ELEMENTWISE | {"stablehlo.gather", "stablehlo.bitcast_convert", "stablehlo.concatenate"}
_MAX_READS = 14  # a kernel may join two such expressions, before and after a reduction, and has results too


def compute_once(module: ir.Module) -> ir.Module:
    """Put a barrier after each value that is cheaper to keep in memory than to compute again for each user.

    XLA's CPU back end copies a cheap op into each of its users, also where one user needs the value in memory anyway. A
    residual network then adds up all its earlier blocks again in every block, and an optimizer computes each moment
    twice. A small choice is kept if its expression is long, or LayerDrop's code grows with the square of its layers.
    """
    lengths: dict[ir.Value, int] = {}  # how many ops each user would get a copy of
    for op in ir.operations(ir.main_function(module)):
        if op.name in ir.ELEMENTWISE or op.name in ir.MOVES_VALUES:
            length = 1 + sum(lengths.get(operand, 0) for operand in set(op.operands))
            is_fusible = op.name in ir.ELEMENTWISE or op.name == "stablehlo.pad"
            is_large = is_fusible and math.prod(op.result.type.shape) >= _LARGE
            is_long = not is_large and length > _LONG and op.name in _CHOICES and len(set(_users(op.result))) > 1
            if op.name in _COSTLY or is_long or (is_large and _is_better_kept(op.result)):
                _keep(op.result)
            else:
                lengths[op.result] = min(length, _LONG)
    return module


def _is_better_kept(value: ir.Value) -> bool:
    users = [user.name for user in set(_users(value))]
    if len(users) > 1 and not set(users).isdisjoint(_READS_MEMORY):
        return True
    windows = sum(name in _READS_WINDOWS for name in users)
    # A window on merged axes would cost a division for each element.
    merges = (use.owner.operation for use in value.uses if use.owner.operation.name == "stablehlo.reshape")
    return windows > 3 or (windows > 0 and any(op.result.type.rank < value.type.rank for op in merges))


def _users(value: ir.Value) -> Iterator[ir.Op]:
    for use in value.uses:
        user = use.owner.operation
        yield from _users(user.result) if ir.is_view(user) else (user,)


def keep_kernels_vectorized(module: ir.Module) -> ir.Module:
    """Put a barrier after each op with which XLA would compute a whole kernel value by value.

    Those are a slice at a computed position, as in a loop, and the padding of 16-bit floats. Without this, an LSTM
    takes 27% longer, and a Llama in bfloat16 4%.
    """
    for op in ir.walk(module):
        if op.name in ("stablehlo.dynamic_slice", "stablehlo.pad"):
            shape, dtype = ir.shape_and_dtype(op.result.type)
            if math.prod(shape) >= _VECTOR and (op.name != "stablehlo.pad" or dtype in ("bfloat16", "float16")):
                _keep(op.result)
    return module


def separate_concatenated_parts(module: ir.Module) -> ir.Module:
    """Put a barrier after each part of a long `concatenate`, so that the parts are not computed in one kernel.

    One of IREE's kernels may bind 32 buffers, and gradient clipping stacks more norms than that.
    """
    for op in ir.walk(module):
        if op.name == "stablehlo.concatenate" and len(op.operands) > _MAX_PARTS:
            _separate_parts(op)
    return module


def _separate_parts(concatenate: ir.Op) -> None:
    for i in range(len(concatenate.operands)):
        user, index = concatenate, i
        while ir.producer(user.operands[index]) in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
            user, index = user.operands[index].owner, 0
        part = user.operands[index]
        if ir.producer(part):
            with mlir.InsertionPoint(user):
                barrier = stablehlo.OptimizationBarrierOp([part])
            barrier.move_after(part.owner)
            user.operands[index] = barrier.results[0]


def limit_fused_reads(module: ir.Module) -> ir.Module:
    """Cut each elementwise expression that reads many tensors into pieces, with barriers.

    One of IREE's kernels may bind 32 buffers, and a sum over a model's weights or gradients reads more than that.
    """
    reads: dict[ir.Value, set[ir.Value]] = {}
    for op in ir.walk(module):
        if op.name == "stablehlo.iota" or (op.name == "stablehlo.constant" and op.attributes["value"].is_splat):
            reads[op.result] = set()
        elif op.name in _FUSES:
            parts = {part: reads.get(part, {part}) for part in map(_before_relays, op.operands)}
            for part in sorted(parts, key=lambda part: -len(parts[part])):
                if len(parts[part]) > 1 and len(set().union(*parts.values())) > _MAX_READS:
                    parts[part] = {_keep(part)}
            reads[op.result] = set().union(*parts.values())
    return module


def pack_scalar_arguments(module: ir.Module) -> ir.Module:
    """Have the ops read many scalar arguments, such as Adam's step counts, out of one copy of them all.

    In a step with branches, as wav2vec2's is, IREE may join the scalar ops of the whole optimizer in one kernel, where
    each argument takes one of the 32 buffers. Other steps are spared the copy: it slows a tiny one by a fifth.
    """
    main = ir.main_function(module)
    block, scalar, kept = ir.body(main), tensor_type((), "float32"), ir.passed_on(main)
    scalars = [value for i, value in enumerate(block.arguments) if value.type == scalar and i not in kept]
    if len(scalars) > _MAX_READS and any(op.name == "stablehlo.if" for op in ir.walk(main)):
        with mlir.InsertionPoint.at_block_begin(block):
            rows = [stablehlo.reshape(tensor_type((1,), "float32"), value) for value in scalars]
            (packed,) = stablehlo.OptimizationBarrierOp([stablehlo.concatenate(rows, 0)]).results
            for i, (value, row) in enumerate(zip(scalars, rows, strict=True)):
                copy = stablehlo.reshape(scalar, stablehlo.slice(packed, [i], [i + 1], [1]))
                value.replace_all_uses_except(copy, row.owner.operation)
    return module


def _before_relays(value: ir.Value) -> ir.Value:
    while ir.producer(value) in _RELAYS:
        value = value.owner.operands[0]
    return value


def _keep(value: ir.Value) -> ir.Value:
    """Put a barrier between an op's result and all its users, and return what they now read."""
    with mlir.InsertionPoint.after(value.owner), value.owner.location:
        barrier = stablehlo.OptimizationBarrierOp([value])
    value.replace_all_uses_except(barrier.results[0], barrier.operation)
    return barrier.results[0]
