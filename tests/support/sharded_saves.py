"""One of two processes with two devices each, which save and load sharded states under a folder and are then killed.

    python sharded_saves.py FOLDER HOST:PORT PROCESS

What each process has seen goes to `seen<PROCESS>.json`, for tests/artifact/test_shards.py to judge.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import ml_dtypes
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import trainhlo
from trainhlo.artifact import blocks
from trainhlo.artifact.disk import files, tensor_file

BLOCK_BYTES = 2**14
TENSORS = {
    "rows": ((256, 192), "float32", ("a",)),
    "columns": ((256, 192), ml_dtypes.bfloat16, (None, "b")),
    "both": ((6, 128, 90), "int64", ("b", None, "a")),
    "two axes": ((256, 67), "float32", (("b", "a"),)),
    "small/0": ((4, 3), "bool", ("a",)),
    "empty": ((4, 0), "float32", ("a",)),
    "replicated": ((200, 100), "float32", ()),
}
CHANGES = [
    (before, after, can_exchange)
    for before, after in [("nothing", "shards"), ("file", "shards"), ("shards", "shards"), ("shards", "file")]
    for can_exchange in (True, False)
]


def values(step):
    rng = np.random.default_rng(step)
    tensors = {name: rng.integers(-99, 99, shape).astype(dtype) for name, (shape, dtype, _) in TENSORS.items()}
    return tensors | {"both": tensors["both"] << 40, "host": np.arange(3.0), "steps done": step}


def placed(value, spec, grid=(2, 2)):
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), grid), ("a", "b")), PartitionSpec(*spec))
    with jax.enable_x64(True):
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def sharded(step):
    return (state := values(step)) | {name: placed(state[name], spec) for name, (*_, spec) in TENSORS.items()}


def outcome(call, *args, **options):
    try:
        call(*args, **options)
    except trainhlo.Error as error:
        return f"{type(error).__name__}: {error}"
    return "done"


@contextlib.contextmanager
def copying_at_each_moment(home):
    """Copy `home` as a kill would leave it before each call that changes its names."""
    numbers = itertools.count()

    def copy(frame, event, function):
        if event == "c_call" and function.__name__ in ("rename", "replace", "symlink", "unlink", "rmdir", "fsync"):
            shutil.copytree(home, home.with_name(str(next(numbers))), symlinks=True, copy_function=os.link)

    sys.setprofile(copy)
    try:
        yield
    finally:
        sys.setprofile(None)


def change_forms(folder, is_first):
    states = {step: sharded(step) for step in (1, 2, 3)}

    def save(form, step, path):
        if form == "shards" or (form == "file" and is_first):
            trainhlo.save_state(states[step] if form == "shards" else values(step), path)

    for before, after, can_exchange in CHANGES:
        (home := folder / f"{before}-{after}-{can_exchange}" / "home").mkdir(parents=True, exist_ok=True)
        with (
            contextlib.nullcontext() if can_exchange else mock.patch.object(files, "exchange_at_once", lambda *_: False)
        ):
            save(before, 1, home / "progress")
            with copying_at_each_moment(home) if is_first else contextlib.nullcontext():
                save(after, 2, home / "progress")


def main(folder, process):
    blocks.BLOCK_BYTES, state, seen = BLOCK_BYTES, sharded(1), {}
    trainhlo.save_state(state, folder / "progress")
    loaded = trainhlo.load_state(folder / "progress")
    moved = {name: placed(loaded[name], (None, "a"), (4, 1)) for name in ("rows", "columns", "both")}
    with jax.set_mesh(moved["rows"].sharding.mesh):
        trainhlo.save_state(loaded | moved, folder / "moved")

    for name, other in {
        "name": state | {"extra": 1},
        "shape": state | {"host": np.ones(4)},
        "split": state | {"rows": placed(values(1)["rows"], (None, "a"))},
        "value": state | {"host": "text"},
    }.items():
        seen[name] = outcome(trainhlo.save_state, other if process else state, folder / "progress")
    seen["folder"] = outcome(trainhlo.save_state, state, folder / f"disk{process}" / "progress")
    seen["foreign"] = outcome(trainhlo.save_state, state, folder)
    with (
        mock.patch.object(tensor_file, "write", side_effect=OSError(28, "No space left"))
        if process
        else contextlib.nullcontext()
    ):
        seen["full"] = outcome(trainhlo.save_state, sharded(2), folder / "progress")

    frozen = ["rows", "both", "replicated"]
    trainhlo.save_state(state, folder / "without", without=frozen)
    loaded = trainhlo.load_state(folder / "without")
    for name, weights in {"same frozen": state | moved, "other frozen": sharded(2)}.items():
        resumed = state | {"rows": weights["rows"]} | loaded
        seen[name] = outcome(trainhlo.save_state, resumed, folder / name, without=frozen)

    change_forms(folder, process == 0)
    (folder / f"seen{process}.json").write_text(json.dumps(seen))

    trainhlo.save_state(state, folder / "killed" / "progress")
    if process:
        calls, fetch = itertools.count(), blocks.host_copy
        blocks.host_copy = lambda data: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 3 else fetch(data)
    print(outcome(trainhlo.save_state, sharded(2), folder / "killed" / "progress"), flush=True)
    os._exit(1)  # JAX would wait for the other


if __name__ == "__main__":
    _, folder, address, process = sys.argv
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    main(Path(folder), int(process))
