"""Run with several CPU devices: what the tests of replicas do with a saved step."""

import sys

import jax
import jax.extend
import numpy as np

import trainhlo


def raw_replicas(module, replicas):
    """A user's runtime, which gives XLA the saved bytes as a program of that many replicas."""
    backend = jax.extend.backend.get_backend("cpu")
    devices = backend.devices()[:replicas]
    program = backend.compile_and_load(module, devices, jax.extend.backend.get_compile_options(replicas, 1))
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.sharding.PartitionSpec())

    def run(*stacks):
        with jax.enable_x64(True):
            rows = [
                [jax.device_put(np.array(stack[i]), device) for i, device in enumerate(devices)] for stack in stacks
            ]
            arrays = [jax.make_array_from_single_device_arrays(each[0].shape, sharding, each) for each in rows]
            return list(map(np.stack, program.execute_sharded(arrays).disassemble_into_single_device_arrays()))

    return run


def verify(*paths):
    for path in paths:
        for runtime in ("xla", raw_replicas):
            trainhlo.verify(trainhlo.load(path), runtime)


def train(path, batches_path):
    exported, batches = trainhlo.load(path), trainhlo.load_state(batches_path)
    step, state, losses = exported.compile(), exported.initial_state, []
    for batch in zip(*(batches[spec.name] for spec in exported.signature.inputs), strict=True):
        state, loss = step(state, *batch)
        losses.append(np.asarray(loss))
    trainhlo.save_state(state | {"losses": np.stack(losses)}, f"{path}.trained")


def stops_everywhere(path):
    exported, x = trainhlo.load(path), np.ones((16, 3), np.float32)
    x[-1] = np.inf
    try:
        exported.compile()(exported.initial_state, x, x[:, :2])
    except trainhlo.StepError as error:
        for name, before in exported.initial_state.items():
            assert all((shard.data == before).all() for shard in error.state[name].addressable_shards)
        print("stopped")


def shardy(path):
    exported, backend = trainhlo.load(path), jax.extend.backend.get_backend("cpu")
    options = jax.extend.backend.get_compile_options(1, 2)
    options.executable_build_options.use_spmd_partitioning = options.executable_build_options.use_shardy_partitioner = (
        True
    )
    with open(f"{path}/module.shardy.mlir") as file:
        program = backend.compile_and_load(file.read(), backend.devices()[:2], options)
    assert "all-reduce" in program.hlo_modules()[0].to_string()
    mesh = jax.sharding.Mesh(backend.devices()[:2], ("data",))

    def run(*arrays):
        axes = (["data"] * (i >= len(exported.signature.state)) for i in range(len(arrays)))
        shardings = [jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*each)) for each in axes]
        with jax.enable_x64(True):
            results = program.execute_sharded(jax.device_put(list(arrays), shardings))
            return [each[0] for each in results.disassemble_into_single_device_arrays()]

    trainhlo.verify(exported, lambda _: run)


if __name__ == "__main__":
    for call in sys.argv[1:]:
        name, *arguments = call.split()
        globals()[name](*arguments)
