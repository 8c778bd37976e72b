"""CPU devices beside JAX's own one, so that a mesh runs in the test's process."""

import functools

import jax
import jax.extend
import numpy as np
from jaxlib import _jax

import trainhlo
from trainhlo.tools import inspection, meshes

TENSOR_PARALLEL = {f"*.{name}_proj": "colwise" for name in ("q", "k", "v", "gate", "up")}
TENSOR_PARALLEL |= {"*.o_proj": "rowwise", "*.down_proj": "rowwise"}


@functools.cache
def client():
    return _jax.get_tfrt_cpu_client(num_devices=8)


def mesh(axes, **options):
    return trainhlo.Mesh(axes, devices=client().devices()[: np.prod(list(axes.values()))], **options)


def raw_replicas(module, replicas):
    """A user's runtime, which gives XLA the saved bytes as a program of that many replicas."""
    devices = client().devices()[:replicas]
    program = client().compile_and_load(module, devices, jax.extend.backend.get_compile_options(replicas, 1))
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.sharding.PartitionSpec())

    def run(*stacks):
        with jax.enable_x64(True):
            rows = [
                [jax.device_put(np.array(stack[i]), device) for i, device in enumerate(devices)] for stack in stacks
            ]
            arrays = [jax.make_array_from_single_device_arrays(each[0].shape, sharding, each) for each in rows]
            return list(map(np.stack, program.execute_sharded(arrays).disassemble_into_single_device_arrays()))

    return run


def split(exported, axes, kernels=None, **options):
    """Convert a step and verify it. Return what `inspect` says of one device, and the composites that are inlined."""
    inlined = {}
    part = meshes.for_each_device(exported, trainhlo.Mesh(axes, **options), inlined)
    trainhlo.verify(part, raw_replicas, kernels=kernels)
    return inspection.summarize(part), inlined


def sent(summary, name):
    return sum(row["sent_bytes"] for row in summary["collectives"] if row["name"] == f"stablehlo.{name}")


def operands(summary, name):
    (form,) = [form for form in summary["composites"] if form["name"] == name]
    return list(form["operands"])
