"""Chooses the JAX devices of a mesh, and runs one device's module on all of them under `jax.shard_map`."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainhlo.errors import ArgumentError, CompileError
from trainhlo.hlo import collectives, ir
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.hlo.sharding import BY_BATCH, DATA, Layout, Sizes, mesh_text, share_index
from trainhlo.run.xla import gpu


class Placement(NamedTuple):
    """JAX's sharding for each argument and result of `@main`."""

    arguments: tuple[Any, ...]
    results: tuple[Any, ...]

    @classmethod
    def of(cls, layout: Layout, devices: Sequence[Any]) -> "Placement":
        mesh = Mesh(np.reshape(devices, tuple(layout.mesh.values())), tuple(layout.mesh))
        shardings = {
            sharding: NamedSharding(mesh, PartitionSpec(*(axes or None for axes in sharding)))
            for sharding in {*layout.arguments, *layout.results}
        }
        return cls(*(tuple(map(shardings.__getitem__, each)) for each in (layout.arguments, layout.results)))


def ask_for_cpu_devices(count: int) -> None:
    """Have JAX split the CPU into this many devices, unless it has started already."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def listed(devices: Any) -> list[Any]:
    """Return a user's devices, or by default all. Those of one process come together."""
    gpu.leave_memory_for_pytorch()
    devices = jax.devices() if devices is None else list(devices.flat) if isinstance(devices, np.ndarray) else devices
    if not isinstance(devices, Sequence) or not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise ArgumentError(f"devices takes a list of JAX devices, such as jax.devices()[:2], not {devices!r}")
    if len(set(devices)) < len(devices):
        raise ArgumentError(f"devices has a device twice: {devices}")
    return sorted(devices, key=lambda device: device.process_index)


def chosen(devices: Any, mesh: Sizes) -> tuple[Any, ...]:
    """Return a mesh's devices, in row-major order."""
    available, count = listed(devices), math.prod(mesh.values())
    if devices is not None and len(available) != count:
        raise ArgumentError(f"the mesh {mesh_text(mesh)} needs {count} devices, and devices lists {len(available)}")
    if len(available) < count:
        raise ArgumentError(f"the mesh {mesh_text(mesh)} needs {count} devices, and {_too_few(available, count)}")
    if devices is None and available[count - 1].process_index != available[-1].process_index:
        raise ArgumentError(f"the mesh {mesh_text(mesh)} would leave a process idle: all have {len(available)} devices")
    if not any(device in jax.local_devices(backend=device.client) for device in available[:count]):
        raise ArgumentError("devices lists none of this process's")
    return tuple(available[:count])


def following(first: Any, count: int) -> tuple[Any, ...]:
    """Return the devices of this process for a step that has several replicas."""
    devices = jax.local_devices(backend=first.client)
    if len(devices := devices[devices.index(first) :]) < count:
        raise CompileError(f"the step has {count} replicas, and {_too_few(devices, count)}")
    return tuple(devices[:count])


def _too_few(devices: Sequence[Any], count: int) -> str:
    return (
        f"JAX has {len(devices)} {devices[0].platform} devices for them. "
        f"On a CPU, set JAX_NUM_CPU_DEVICES={count} before Python starts"
    )


def own_rows(mesh: Sizes, devices: Sequence[Any], batch_size: int) -> slice:
    """Return the rows of a batch that this process's devices work on."""
    own = [number for number, device in enumerate(devices) if device.process_index == device.client.process_index()]
    if DATA not in mesh or len(own) == len(devices):
        return slice(0, batch_size)
    spans = {(rows.start, rows.stop) for n in own for rows in share_index(mesh, BY_BATCH, (batch_size,), n)}
    if sum(stop - start for start, stop in spans) != max(spans)[1] - min(spans)[0]:
        raise ArgumentError(f"on the mesh {mesh_text(mesh)}, this process's rows have gaps: make {DATA} the first axis")
    return slice(min(spans)[0], max(spans)[1])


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
            if op.name not in (collectives.ALL_TO_ALL, collectives.PERMUTE):
                op.attributes["use_global_device_ids"] = mlir.UnitAttr.get()
        elif op.name == "stablehlo.replica_id":
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, [stablehlo.partition_id()])
    return module
