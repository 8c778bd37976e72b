"""Train from a saved step where PyTorch is not installed, and resume where the last run stopped.

Run: python examples/train_without_torch.py step --data train.npz --progress progress.safetensors

`train.npz` has one array for each input that `trainhlo inspect step` lists, with a row for each example.
Without it, the step learns the one batch that it was exported with.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import trainhlo


def read_data(exported: trainhlo.ExportedStep, path: Path | None) -> dict[str, np.ndarray]:
    if path is None:
        if exported.reference is None:
            sys.exit("this step was saved without a batch: pass --data")
        return exported.reference.cases[0].inputs
    try:
        data = dict(np.load(path))
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"cannot read {path} as an .npz file: {error}")
    names = [spec.name for spec in exported.signature.inputs]
    if sorted(data) != sorted(names) or len({array.shape[:1] for array in data.values()}) != 1:
        sys.exit(f"{path} needs the arrays {', '.join(names)}, with one number of rows")
    return data


def train(args: argparse.Namespace) -> None:
    exported = trainhlo.load(args.path)
    signature, data = exported.signature, read_data(exported, args.data)
    if exported.reference is not None:
        print(trainhlo.verify(exported, args.runtime))
    step = exported.compile(args.runtime)
    resuming = args.progress is not None and args.progress.exists()
    state = trainhlo.load_state(args.progress) if resuming else exported.initial_state

    rng = np.random.default_rng()
    for index in range(args.steps):
        arrays = [data[spec.name] for spec in signature.inputs]
        if args.data is not None:
            rows = rng.permutation(len(arrays[0]))[: signature.inputs[0].shape[0]]
            arrays = [array[rows] for array in arrays]
        batch, keywords = signature.unflatten_inputs(arrays)
        state, outputs = step(state, *batch, **keywords)
        # Reading a result waits for the device, so do it rarely.
        if index % 10 == 0 or index == args.steps - 1:
            print(f"step {index}: {outputs}")
    if args.progress is not None:
        trainhlo.save_state(state, args.progress)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the artifact's folder")
    parser.add_argument("--data", type=Path, help="an .npz file")
    parser.add_argument("--progress", type=Path, help="the state file to resume from and to save")
    parser.add_argument("--runtime", default="xla")
    parser.add_argument("--steps", type=int, default=30)
    try:
        train(parser.parse_args())
    except trainhlo.Error as error:
        sys.exit(str(error))
