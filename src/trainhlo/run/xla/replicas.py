"""Runs one replica's module on several devices of this process, under `jax.shard_map`."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainhlo.errors import CompileError
from trainhlo.hlo import collectives, ir
from trainhlo.hlo.collectives import Replicas
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.run.xla.parallel import Placement

_AXIS = "replica"


def ask_for_cpu_devices(count: int) -> None:
    """Have JAX split the CPU into this many devices, unless it has started already."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def placement(replicas: Replicas, first: Any) -> Placement:
    """Put the replicas on the device `first` and those that follow it."""
    devices = jax.local_devices(backend=first.client)
    devices = devices[devices.index(first) :][: replicas.number]
    if len(devices) < replicas.number:
        raise CompileError(
            f"the step has {replicas.number} replicas, and JAX has {len(devices)} {first.platform} devices for them. "
            f"On a CPU, set JAX_NUM_CPU_DEVICES={replicas.number} before Python starts"
        )
    mesh = Mesh(np.array(devices), (_AXIS,))
    shardings = {split: NamedSharding(mesh, PartitionSpec(*[_AXIS] * split)) for split in (False, True)}
    return Placement(*(tuple(map(shardings.__getitem__, flags)) for flags in (replicas.arguments, replicas.results)))


def whole_shapes(replicas: Replicas, arguments: Sequence[Any]) -> list[Any]:
    pairs = zip(arguments, replicas.arguments, strict=True)
    return [((shape[0] * replicas.number, *shape[1:]) if split else shape, dtype) for (shape, dtype), split in pairs]


def on_each(call: Callable[..., list[jax.Array]], where: Placement) -> Callable[..., list[jax.Array]]:
    arguments, results = ([sharding.spec for sharding in shardings] for shardings in where)
    mesh = where.results[0].mesh
    return jax.shard_map(call, mesh=mesh, in_specs=tuple(arguments), out_specs=results, check_vma=False)


def as_partitions(module: ir.Module) -> ir.Module:
    """Address the collectives to partitions, which is what `jit` calls its devices."""
    channels = itertools.count(1)
    for op in ir.walk(module):
        if op.name in collectives.OPS:
            op.attributes["channel_handle"] = stablehlo.ChannelHandle.get(next(channels), 1)
            op.attributes["use_global_device_ids"] = mlir.UnitAttr.get()
        elif op.name == "stablehlo.replica_id":
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, [stablehlo.partition_id()])
    return module
