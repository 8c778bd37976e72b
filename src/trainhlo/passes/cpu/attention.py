"""Computes attention for a few heads and a block of queries at a time, so that the scores stay in a CPU's cache.

A block has all its keys, so the backward computes the weights again and needs nothing of the forward. Under a causal
mask, given as a flag or as a tensor, early blocks leave out the keys that none of their queries may see.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.passes.attention_calls import MIN_SCORES, Call, calls_in
from trainhlo.passes.splice import Splicer

Array = jax.Array
BLOCK_ROWS = 128
SCORES_FOR_A_CORE = 2**18  # in one block. Fewer leave the cores idle, and more leave their caches
MAX_STAGES = 4  # blocks that read the same keys share a loop, and each loop is more to compile
_HIDDEN = 1e30  # a key whose additive mask is this far below its row's greatest has no weight


def attend_in_blocks(module: ir.Module) -> ir.Module:
    """Replace the attention composites on long sequences.

    Without this, a Llama needs twice the scratch memory at 2,048 tokens, and 25% more time at 512 in bfloat16.
    """
    splicer = Splicer(module)
    for op, call in calls_in(module):
        if call.query[2] * call.key[2] >= MIN_SCORES:
            splicer.replace(op, functools.partial(in_blocks, call), call)
    ir.run_passes(module, "symbol-dce")
    return module


def _stages(is_causal: bool, mask: Array | None, keys: int, rows: int, blocks: int) -> list[tuple[int, Any]]:
    """Return for each stage the number of keys that it reads, and the block before which it ends."""
    needed: Any = np.minimum(rows * np.arange(1, blocks + 1), keys) if is_causal else np.full(blocks, keys)
    sizes = {int(needed[run[-1]]) for run in np.array_split(range(blocks), MAX_STAGES) if len(run)}
    if mask is not None and mask.shape[2] > 1 and mask.shape[3] > 1:
        wide = mask.astype(np.float32)
        is_seen = mask if mask.dtype == bool else ~(wide < wide.max(3, keepdims=True) - _HIDDEN)
        by_block = is_seen.reshape(-1, blocks, rows, keys).any((0, 2))
        last = jnp.where(by_block, lax.iota(np.int32, keys) + 1, 0).max(1)
        # A stage takes the blocks up to the first that needs more keys.
        needed = lax.cummax(jnp.minimum(last, needed.astype(np.int32)))
        sizes = {math.ceil(keys * (stage + 1) / MAX_STAGES) for stage in range(MAX_STAGES)}
    return [(size, (needed <= size).sum(dtype=np.int32)) for size in sorted(sizes)]


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.einsum(subscripts, a.astype(b.dtype), b, precision="highest", preferred_element_type=wide)


def _powers(call: Call, query: Array, key: Array, mask: Array | None, first_row: Any) -> tuple[Array, Array]:
    """Return a block's weights before they are normalized, and the factor that does that."""
    scores = _matmul("hqd,hkd->hqk", query, key) * call.scale
    if call.is_causal:
        rows, columns = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (1, 2))
        scores = jnp.where(columns <= rows + first_row, scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    top = scores.max(2, keepdims=True)
    powers = lax.optimization_barrier(jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top)))
    return powers, 1 / jnp.maximum(powers.sum(2, keepdims=True), 1)  # PyTorch gives zeros where no key may be seen


def _block(call: Call, first_row: Any, operands: Sequence[Any]) -> list[Array]:
    """Return a block's output, or its gradients of the queries, the keys and the values."""
    query, key, value, mask, gradient = operands
    powers, factor = _powers(call, query, key, mask, first_row)
    if gradient is None:
        return [_matmul("hqk,hkd->hqd", powers, value) * factor]
    of_weights = _matmul("hqd,hkd->hqk", gradient, value)
    mean = (powers * of_weights).sum(2, keepdims=True) * factor
    of_scores = powers * (of_weights - mean) * (factor * call.scale)
    of_value = _matmul("hqk,hqd->hkd", powers, (gradient * factor).astype(gradient.dtype))
    return [_matmul("hqk,hkd->hqd", of_scores, key), _matmul("hqk,hqd->hkd", of_scores, query), of_value]


def _cut(x: Array | None, spans: dict[int, tuple[Any, int]]) -> Any:
    """Slice some axes, each by a start and a size. An axis that is broadcast stays whole."""
    if x is None:
        return None
    whole = [(np.int32(0), size) for size in x.shape]
    starts, sizes = zip(
        *(spans.get(axis, part) if part[1] > 1 else part for axis, part in enumerate(whole)), strict=True
    )
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _heads(call: Call, rows: int, stages: list[tuple[int, Any]], operands: Sequence[Any]) -> list[Array]:
    """Return what `_block` does, for all the blocks of some heads."""
    query, key, value, mask, gradient = operands
    wide = jnp.promote_types(query.dtype, jnp.float32)
    by_query = jnp.zeros((*query.shape[:2], (query if call.gradients else value).shape[2]), wide)
    by_key, start = [jnp.zeros(operand.shape, wide) for operand in (key, value) if call.gradients], np.int32(0)

    def advance(keys: int, index: Array, totals: list[Array]) -> list[Array]:
        first_row = index.astype(np.int32) * rows  # beside float64, JAX counts in 64 bits
        queries, masks, gradients = (_cut(x, {1: (first_row, rows)}) for x in (query, mask, gradient))
        masks = None if mask is None else masks[..., :keys]
        block_result, *more = _block(call, first_row, (queries, key[:, :keys], value[:, :keys], masks, gradients))
        placed = lax.dynamic_update_slice_in_dim(totals[0], block_result, first_row, 1, allow_negative_indices=False)
        return [placed, *map(lax.add, totals[1:], more)]

    for keys, end in stages:
        starting = [by_query, *(gradient[:, :keys] for gradient in by_key)]
        by_query, *sums = lax.fori_loop(start, end, functools.partial(advance, keys), starting)
        by_key, start = [lax.dynamic_update_slice_in_dim(*pair, 0, 1) for pair in zip(by_key, sums, strict=True)], end
    return [by_query.astype(call.dtype), *by_key]


def in_blocks(call: Call, *operands: Array) -> list[Array]:
    """Return what the composite would."""
    (batch, heads, length, _), (_, groups, keys, _) = operands[0].shape, operands[1].shape
    blocks = math.ceil(length / BLOCK_ROWS)
    rows = math.ceil(length / blocks)
    fitting = SCORES_FOR_A_CORE * (os.cpu_count() or 1) // (rows * keys)
    together = max(count for count in range(1, max(min(fitting, heads), 1) + 1) if heads % count == 0)

    def padded(x: Array) -> Array:
        return x if x.shape[2] == 1 else jnp.pad(x, [(0, 0), (0, 0), (0, blocks * rows - length), (0, 0)])

    query, key, value = (operand.astype(call.dtype) for operand in operands[:3])
    mask = padded(operands[3].reshape((1, 1, 1, 1, *operands[3].shape)[-4:])) if call.has_mask else None
    key, value = (jnp.repeat(operand, heads // groups, 1) for operand in (key, value))
    whole = padded(query), key, value, mask, padded(operands[-1]) if call.gradients else None
    stages = _stages(call.is_causal, mask, keys, rows, blocks)

    def some_heads(index: Array) -> list[Array]:
        row, first = lax.div(index, np.int32(heads)), lax.rem(index, np.int32(heads))
        parts = [None if x is None else _cut(x, {0: (row, 1), 1: (first, together)})[0] for x in whole]
        return _heads(call, rows, stages, parts)

    by_query, *by_key = lax.map(some_heads, together * lax.iota(np.int32, batch * heads // together))
    by_query = by_query.reshape(batch, heads, blocks * rows, -1)[:, :, :length]
    if not call.gradients:
        return [by_query]
    gradients = [by_query, *(gradient.reshape(batch, groups, -1, *gradient.shape[2:]).sum(2) for gradient in by_key)]
    return [gradients[i].astype(call.dtype).astype(operands[i].dtype) for i in call.gradients]
