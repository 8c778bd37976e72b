"""Reads StableHLO's collectives, and writes those over all replicas as JAX functions."""

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import call_module, mlir, tensor_type
from trainhlo.hlo.lifetimes import size_of

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE = OPS = tuple(
    f"stablehlo.{name}" for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")
)


def groups_of(op: ir.Op) -> np.ndarray:
    """Return a row for each group of replicas that a collective joins. For a permutation, that is each pair."""
    return np.array(op.attributes["source_target_pairs" if op.name == PERMUTE else "replica_groups"])


def bytes_sent(op: ir.Op) -> int:
    """Return what each replica sends for a collective, if it passes the parts round a ring."""
    size, count = sum(map(size_of, op.operands)), groups_of(op).shape[1]
    if op.name == PERMUTE:
        return size
    return size * (count - 1) if op.name == ALL_GATHER else (1 + (op.name == ALL_REDUCE)) * size * (count - 1) // count


def _collective(name: str, x: jax.Array, shape: tuple[int, ...], count: int, combiner: str, more: str) -> jax.Array:
    def module() -> ir.Module:
        with mlir.Location.unknown():
            operand_type, result, scalar = (tensor_type(dimensions, x.dtype) for dimensions in (x.shape, shape, ()))
        body = f"""({{ ^bb0(%a: {scalar}, %b: {scalar}):
            %c = stablehlo.{combiner} %a, %b : {scalar}
            stablehlo.return %c : {scalar} }})"""
        groups = f"replica_groups = dense<[{list(range(count))}]> : tensor<1x{count}xi64>"
        return ir.parse(f"""func.func @main(%x: {operand_type}) -> {result} {{
            %y = "stablehlo.{name}"(%x) {body * bool(combiner)} {{{groups}{more}}} : ({operand_type}) -> {result}
            return %y : {result} }}""")

    return x if count == 1 else call_module(module, [x], [(shape, x.dtype.name)])[0]


def all_reduce(x: jax.Array, combiner: str, count: int) -> jax.Array:
    """Combine the replicas' values with the StableHLO op of that name."""
    return _collective("all_reduce", x, x.shape, count, combiner, "")


def all_gather(x: jax.Array, axis: int, count: int) -> jax.Array:
    """Concatenate the replicas' values."""
    shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
    return _collective("all_gather", x, shape, count, "", f", all_gather_dim = {axis}")


def reduce_scatter(x: jax.Array, combiner: str, count: int) -> jax.Array:
    """Combine the replicas' values, and keep this one's share of the first axis."""
    shape = (len(x) // count, *x.shape[1:])
    return _collective("reduce_scatter", x, shape, count, combiner, ", scatter_dimension = 0")


def broadcast(x: jax.Array, source: int, count: int) -> jax.Array:
    """Return one replica's value. It is a sum with zeros, since few compilers have `collective_broadcast`."""
    contribution = jnp.where(replica_id() == source, x, jnp.zeros_like(x))
    return all_reduce(contribution, "or" if x.dtype == bool else "add", count)


def replica_id() -> jax.Array:
    text = "func.func @main() -> tensor<ui32> { %0 = stablehlo.replica_id : tensor<ui32>\n return %0 : tensor<ui32> }"
    return call_module(lambda: ir.parse(text), [], [((), "uint32")])[0]
