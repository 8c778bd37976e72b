"""Train a saved step on many devices and hosts, with no new export. It learns the batch that it was exported with.

One process, four CPU devices, sharded parameters and optimizer state:

    JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py step --shard-state

Two processes, one command each (--process-id 0 and 1):

    python examples/data_parallel.py step --coordinator 127.0.0.1:7777 --processes 2 --process-id 0

With --progress FILE the run saves as it goes and resumes from that file, on any number of devices.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

import trainhlo


def train(args: argparse.Namespace) -> None:
    exported = trainhlo.load(args.path)
    if exported.reference is None:
        sys.exit("this step was saved without a batch to train on")
    step = exported.compile(device=trainhlo.DataParallel(shard_state=args.shard_state))

    # The step was exported for the whole batch, and each process feeds its own rows.
    whole = [exported.reference.cases[0].inputs[spec.name] for spec in exported.signature.inputs]
    own = [np.split(array, jax.process_count())[jax.process_index()] if array.ndim else array for array in whole]
    batch, keywords = step.signature.unflatten_inputs(own)

    resuming = args.progress is not None and args.progress.exists()
    state = trainhlo.load_state(args.progress) if resuming else exported.initial_state
    for done in range(int(state.pop("steps done", 0)) + 1, args.steps + 1):
        state, outputs = step(state, *batch, **keywords)
        if done % args.save_every == 0 or done == args.steps:
            if args.progress is not None:
                trainhlo.save_state(state | {"steps done": done}, args.progress)  # in every process
            if jax.process_index() == 0:
                print(f"step {done} on {jax.device_count()} devices: {outputs}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the artifact's folder")
    parser.add_argument("--shard-state", action="store_true", help="keep 1/N of the state on each device")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--progress", type=Path, help="the state file, on a disk that all processes share")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    args = parser.parse_args()
    if args.save_every < 1 or not 0 <= args.process_id < args.processes:
        parser.error("--save-every must be at least 1, and --process-id between 0 and --processes less 1")
    if args.processes > 1:
        if args.coordinator is None:
            parser.error("several processes need --coordinator")
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",  # the flags say everything, so ask no cloud service
            heartbeat_timeout_seconds=10,  # how soon the others exit when one process dies
        )
    try:
        train(args)
    except trainhlo.Error as error:
        sys.exit(str(error))
