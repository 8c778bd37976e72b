"""Run with several CPU devices: what the tests of replicas do with a saved step."""

import sys

import numpy as np
from many_devices import raw_replicas

import trainhlo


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


if __name__ == "__main__":
    for call in sys.argv[1:]:
        name, *arguments = call.split()
        globals()[name](*arguments)
