"""Gathers arrays that are sharded over processes on the first process's host.

The pieces travel through files, so that no device has to hold a whole array.
"""

import glob
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from trainhlo.artifact.disk import files
from trainhlo.errors import ArtifactError


def collect(arrays: Mapping[str, jax.Array], path: Path, use: Callable[[dict[str, np.ndarray]], None]) -> None:
    """Call `use(whole_arrays)` in the first process. Every process must call this; if one fails, all do."""
    parts = [path.with_name(f".{path.name}.part{process}") for process in range(jax.process_count())]
    local_part = parts[jax.process_index()]

    def write_own() -> None:
        pieces = {
            json.dumps([name, [span.start or 0 for span in shard.index]]): np.asarray(shard.data)
            for name, array in arrays.items()
            for shard in array.addressable_shards
        }
        with files.replacing(local_part) as staging:
            files.write_tensors(staging, pieces)

    def merge() -> None:
        if jax.process_index() != 0:
            return
        whole = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
        for part in parts:
            if not part.exists():
                raise ArtifactError(f"{part} is missing: save a sharded state to a folder that all processes share")
            for key, piece in files.read_tensors(part)[0].items():
                name, starts = json.loads(key)
                whole[name][tuple(map(slice, starts, np.add(starts, piece.shape)))] = piece
        use(whole)

    try:
        _together(write_own, path)
        _together(merge, path)
    finally:
        local_part.unlink(missing_ok=True)


def remove_parts(path: Path) -> None:
    """Remove the pieces beside a state that is now whole, also those of a save that was killed."""
    for part in path.parent.glob(f".{glob.escape(path.name)}.part*"):
        if part.suffix.removeprefix(".part").isdecimal():
            part.unlink(missing_ok=True)


def _together(work: Callable[[], None], path: Path) -> None:
    succeeded = False
    try:
        work()
        succeeded = True
    finally:
        outcomes = multihost_utils.process_allgather(np.array(succeeded))
    if not outcomes.all():
        raise ArtifactError(f"cannot save to {path}: process {outcomes.argmin()} failed, and says why")
