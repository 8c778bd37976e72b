"""Saves and loads a run's progress, which is the state alone: one safetensors file, or a file for each process."""

import contextlib
import functools
import hashlib
import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainhlo.artifact import blocks, left_out, processes
from trainhlo.artifact.arrays import DTYPES, describe, dtype_name, is_array, spans_processes, to_numpy, type_text
from trainhlo.artifact.disk import files, shards, state_paths, tensor_file
from trainhlo.artifact.disk.state_paths import BYTES_CHECKSUM, CHECKSUM, INDEX
from trainhlo.artifact.disk.tensor_file import Pending, TensorFile
from trainhlo.artifact.manifest import json_digest
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.handover import usable

_LEFT_OUT, _SHARDS = "trainhlo.state.without", "trainhlo.state.shards"


def save_state(state: Mapping[str, Any], path: files.PathLike, *, without: Collection[str] = ()) -> None:
    """Write a state to a safetensors file, one tensor at a time. An interrupted save leaves what was there before.

    If the state is sharded over processes, each of them calls this with the same path on a shared file system, and
    writes its own shards. The path is then a folder. What is not sharded is taken from process 0.

    Args:
        state: Arrays and numbers by name, such as a compiled step returns.
        path: The file or folder. If it exists, it must be one that `save_state` wrote.
        without: The names to leave out, such as a job's `frozen`. To resume, use `initial_state | load_state(path)`.
            The file has their checksums, so a step refuses that state if they have other values.

    Raises:
        ArgumentError: A value is not numeric or was donated to a later call of the step, `without` has a name that
            the state lacks, or the processes have different names or shapes.
        ArtifactError: The path holds something else or cannot be written, or another process has failed.
    """
    if not isinstance(state, Mapping):
        raise ArgumentError(f"the state is {describe(state)}, not a dict: call save_state(state, path)")
    path = files.located(path)
    if any(map(spans_processes, state.values())):
        _save_together(state, path, without)
        return
    tensors, omitted, digests = _contents(state := usable(state), without)
    digests |= {name: left_out.digest_of(state[name]) for name in omitted}
    with state_paths.replacing(path) as new:
        _write(new, tensors, {_LEFT_OUT: digests})


def _contents(state: Mapping[str, Any], without: Any) -> tuple[dict[str, Pending], list[str], dict[str, Any]]:
    """Return the tensors to save, the names to leave out, and the digests of what an earlier save has left out."""
    if isinstance(without, str) or not isinstance(without, Iterable):
        raise ArgumentError(f"without= is {describe(without)}: give a collection of state names, such as job.frozen")
    if unknown := (omitted := set(without)) - state.keys():
        raise ArgumentError(f"without= names {min(map(str, unknown))}, which is not in the state")
    absent = left_out.check(state.values(), state)
    tensors = {name: _pending(name, value) for name, value in state.items() if name not in omitted}
    return tensors, [name for name in state if name in omitted], absent


def _pending(name: str, value: Any) -> Pending:
    if not isinstance(name, str) or name == tensor_file.METADATA:
        raise ArgumentError(f"{name!r} cannot be the name of a tensor")
    is_foreign = isinstance(value, bool | int | float) or (is_array(value) and dtype_name(value) not in DTYPES)
    array = to_numpy(value) if is_foreign and not isinstance(value, jax.Array) else value
    if not is_array(array) or dtype_name(array) not in DTYPES:
        raise ArgumentError(f"{name} is {describe(value)}, but a state holds numeric arrays and numbers")
    return Pending(dtype_name(array), tuple(map(int, array.shape)), functools.partial(blocks.host_copy, array))


def _write(path: Path, tensors: Mapping[str, Pending], notes: Mapping[str, Any]) -> None:
    metadata = {key: json.dumps(note, separators=(",", ":")) for key, note in notes.items() if note}
    tensor_file.write(path, tensors, lambda digests: {CHECKSUM: _checksum(digests, metadata)} | metadata)


def _save_together(state: Mapping[str, Any], path: Path, without: Any) -> None:
    """Have each process write its shards into a hidden folder, which the first makes, completes and moves in."""
    process = jax.process_index()
    with processes.together(path) as plans:
        tensors, omitted, digests = _contents(state := usable(state), without)
        layouts = {name: shards.layout_of(name, state[name]) for name in tensors if spans_processes(state[name])}
        plan = {name: _planned(state[name], tensors.get(name)) for name in [*tensors, *omitted]}
        plans.append(json_digest(plan := plan | {"the path's last part": path.name}))
    if len(set(plans)) > 1:
        processes.refuse_disagreement(plan, path)
    with contextlib.ExitStack() as saving:
        with processes.together(path) as hidden:
            if process == 0:
                (new := saving.enter_context(state_paths.replacing(path))).mkdir()
                hidden += new.parts[-2:]
        with processes.together(path) as written, files.reporting("save to", path):
            if not (new := path.resolve().parent.joinpath(*hidden)).is_dir():
                raise ArtifactError(f"{new} is missing: save a sharded state to one path that all processes share")
            entry = shards.write(new / state_paths.shard_name(new, process), process, state, layouts)
            written.append((entry, {name: left_out.share_of(state[name], process) for name in omitted}))
        with processes.together(path), saving:
            if process == 0:
                entries, shares = zip(*written, strict=True)
                for entry in entries:
                    shards.ShardFile(new, entry)  # raises unless it has arrived here
                digests |= {name: left_out.joined(state[name], [share[name] for share in shares]) for name in omitted}
                whole = {name: tensor for name, tensor in tensors.items() if name not in layouts}
                _write(new / INDEX, whole, {_LEFT_OUT: digests, _SHARDS: {"files": entries, "tensors": layouts}})


def _planned(value: Any, tensor: Pending | None) -> str:
    """Describe how a value is to be saved, in words that must be the same in every process."""
    text = type_text(tensor.dtype, tensor.shape) if tensor else "left out"
    if not spans_processes(value):
        return text
    placement = zlib.crc32(json.dumps(blocks.writers(value, first=0)).encode())
    return f"{text} in blocks of {list(blocks.block_shape(value))} (placement {placement:08x})"


def load_state(path: files.PathLike) -> dict[str, Any]:
    """Open a saved state. This needs no mesh, and no memory for its large tensors.

    Args:
        path: A file or folder that `save_state` wrote, or any other safetensors file.

    Returns:
        NumPy arrays by name, which a compiled step and `restore` take. The large ones are mapped, copy on write. A
        large tensor that was sharded over processes stays in its files: a slice of it, or `np.asarray`, reads them.

    Raises:
        ArtifactError: A file is missing, is damaged or does not match its checksum. The values of a tensor that stays
            in its files are checked when they are read.
    """
    path = files.located(path)
    while True:
        version = _version(path)
        try:
            return _load(path)
        except ArtifactError:
            if _version(path) == version:  # or else a save has replaced it meanwhile
                raise


def _version(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = state_paths.index_of(path).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _load(path: Path) -> dict[str, Any]:
    if not (index := state_paths.index_of(path)).is_file():
        problem = f"has no {INDEX}" if path.is_dir() else "is not a file" if path.exists() else "does not exist"
        raise ArtifactError(f"{path} {problem}: name a file or folder that save_state wrote")
    with contextlib.closing(TensorFile(index)) as file:
        with files.open_tensors(index):  # which checks the header
            metadata = file.metadata
        tensors: dict[str, Any] = {name: file.mapped_if_large(name) for name in file.names}
        is_ours = not metadata.keys().isdisjoint({CHECKSUM, _SHARDS})
        if (is_ours and metadata.get(CHECKSUM) != _checksum({n: file.digest(n) for n in tensors}, metadata)) or (
            BYTES_CHECKSUM in metadata and metadata[BYTES_CHECKSUM] != _bytes_checksum(tensors)
        ):
            raise ArtifactError(f"{index} was altered: it does not match its checksum")
    try:
        if (key := _SHARDS) in metadata:
            tensors |= shards.tensors_in(index.parent, json.loads(metadata[key]))
        if (key := _LEFT_OUT) in metadata:
            left_out.remember(tensors.values(), left_out.LeftOut(path, dict(json.loads(metadata[key]))))
    except (LookupError, RecursionError, TypeError, ValueError):
        raise ArtifactError(f"{index} was altered: its metadata {key} is malformed") from None
    return dict(sorted(tensors.items()))


def _checksum(digests: Mapping[str, str], metadata: Mapping[str, str]) -> str:
    return json_digest([digests, metadata.get(_LEFT_OUT), *([metadata[_SHARDS]] if _SHARDS in metadata else [])])


def _bytes_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].ravel().view(np.uint8).data)
    return digest.hexdigest()
