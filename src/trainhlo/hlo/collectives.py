"""Writes StableHLO's collectives over all replicas, as JAX functions, and says how a module is spread over replicas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import call_module, mlir, tensor_type

OPS = frozenset(f"stablehlo.{name}" for name in ("all_reduce", "all_gather", "reduce_scatter"))
_COUNT, _SPLIT = "mhlo.num_replicas", ("trainhlo.split_arguments", "trainhlo.split_results")


class Replicas(NamedTuple):
    """How many copies of a module run together, and of which arguments and results each has a share."""

    number: int
    arguments: tuple[bool, ...]
    results: tuple[bool, ...]

    @classmethod
    def of(cls, module: ir.Module) -> "Replicas":
        attributes = module.operation.attributes
        split = [set(ir.ints(attributes[key])) if key in attributes else set() for key in _SPLIT]
        flags = (
            tuple(i in flags for i in range(len(types)))
            for flags, types in zip(split, ir.main_types(module), strict=True)
        )
        return cls(attributes[_COUNT].value if _COUNT in attributes else 1, *flags)

    def mark(self, module: ir.Module) -> None:
        """Write this into a module's attributes."""
        if self.number > 1:
            attributes, i32 = module.operation.attributes, mlir.IntegerType.get_signless(32)
            attributes[_COUNT] = mlir.IntegerAttr.get(i32, self.number)
            for key, flags in zip(_SPLIT, (self.arguments, self.results), strict=True):
                attributes[key] = mlir.ArrayAttr.get(
                    [mlir.IntegerAttr.get(i32, i) for i in np.flatnonzero(flags).tolist()]
                )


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
