"""Writes the rarer collectives with an `all_gather` over all replicas. That sends more."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import collectives, ir
from trainhlo.hlo.sharding import replica_count
from trainhlo.passes.fitting.rules import rule

Groups = tuple[tuple[int, ...], ...]


def _groups(op: ir.Op) -> Groups:
    return tuple(map(tuple, collectives.groups_of(op).tolist()))


def _own(table: np.ndarray) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(jnp.asarray(table, jnp.int32), collectives.replica_id(), keepdims=False)


@rule("collective_permute")
def _permute(op: ir.Op) -> "partial[Any]":
    return partial(_from_source, _groups(op), replica_count(op))


def _from_source(pairs: Groups, count: int, x: jax.Array) -> jax.Array:
    sources = np.full(count, count)  # a replica that is no target gets zeros
    for source, target in pairs:
        sources[target] = source
    rows = jnp.concatenate([collectives.all_gather(x[None], 0, count), jnp.zeros_like(x)[None]])
    return jax.lax.dynamic_index_in_dim(rows, _own(sources), keepdims=False)


@rule("all_to_all")
def _all_to_all(op: ir.Op) -> "partial[Any] | None":
    dimensions = (op.attributes[f"{name}_dimension"].value for name in ("split", "concat"))
    return partial(_from_each, _groups(op), *dimensions) if len(op.operands) == 1 else None


def _from_each(groups: Groups, split: int, concat: int, x: jax.Array) -> jax.Array:
    members = np.array(groups)
    group, position = np.divmod(np.argsort(members.ravel()), members.shape[1])
    size = x.shape[split] // members.shape[1]
    rows = jax.lax.dynamic_slice_in_dim(
        collectives.all_gather(x[None], 0, members.size), _own(position * size), size, split + 1
    )
    parts = [jax.lax.dynamic_index_in_dim(rows, _own(peer), keepdims=False) for peer in members[group].T]
    return jnp.concatenate(parts, concat)
