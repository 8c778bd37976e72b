"""Saves and loads a run's progress, which is the state alone, as one safetensors file."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from trainhlo.artifact import arrays, left_out
from trainhlo.artifact.arrays import DTYPES, describe, is_array, spans_processes, to_numpy
from trainhlo.artifact.disk import files, shards
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.handover import usable

_CHECKSUM, _LEFT_OUT = "trainhlo.state.checksum", "trainhlo.state.without"
_BYTES_CHECKSUM = "trainhlo.state.sha256"  # in older files. It covers neither dtypes nor shapes
_MAX_HEADER_BYTES = 10**8  # of safetensors


def save_state(state: Mapping[str, Any], path: files.PathLike, *, without: Collection[str] = ()) -> None:
    """Write a state to a safetensors file. An interrupted save leaves what was there before.

    If the state is sharded over processes, each of them calls this with the same path on a shared file system.

    Args:
        state: Arrays and numbers by name, such as a compiled step returns.
        path: The file. If it exists, it must be one that `save_state` wrote.
        without: The names to leave out, such as a job's `frozen`. To resume, use `initial_state | load_state(path)`.
            The file has their checksums, so a step refuses that state if they have other values.

    Raises:
        ArgumentError: A value is not numeric or was donated to a later call of the step, or `without` has a name that
            the state lacks.
        ArtifactError: The path holds something else, or cannot be written.
    """
    if not isinstance(state, Mapping):
        raise ArgumentError(f"the state is {describe(state)}, not a dict: call save_state(state, path)")
    state = usable(state)
    path, omitted = files.located(path), _checked_names(without, state)
    digests = left_out.check(state.values(), state)
    sharded = {name: value for name, value in state.items() if spans_processes(value)}
    tensors = {name: _host_array(name, state[name]) for name in state if name not in sharded and name not in omitted}

    def write(gathered: dict[str, np.ndarray]) -> None:
        digests.update({name: left_out.digest_of(gathered.pop(name, state[name])) for name in state if name in omitted})
        _write(tensors | gathered, digests, path)

    shards.collect(sharded, path, write) if sharded else write({})


def _checked_names(without: Any, state: Mapping[str, Any]) -> set[str]:
    if isinstance(without, str) or not isinstance(without, Iterable):
        raise ArgumentError(f"without= is {describe(without)}: give a collection of state names, such as job.frozen")
    if unknown := (names := set(without)) - state.keys():
        raise ArgumentError(f"without= names {min(map(str, unknown))}, which is not in the state")
    return names


def _write(tensors: Mapping[str, np.ndarray], digests: dict[str, str], path: Path) -> None:
    metadata = {_LEFT_OUT: json.dumps(digests)} if digests else {}
    metadata[_CHECKSUM] = _checksum(tensors, metadata)
    with files.replacing(path) as staging:
        if not _is_replaceable(path):
            raise ArtifactError(f"{path} exists and is not a saved state, so it is left alone: choose another path")
        files.write_tensors(staging, tensors, metadata)
    shards.remove_parts(path)


def load_state(path: files.PathLike) -> dict[str, np.ndarray]:
    """Read a saved state.

    Args:
        path: A file that `save_state` wrote, or any other safetensors file.

    Returns:
        NumPy arrays by name, which a compiled step and `restore` take.

    Raises:
        ArtifactError: The file is missing, is damaged or does not match its checksum.
    """
    path = files.located(path)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ArtifactError(f"{path} {problem}: name a file that save_state wrote")
    tensors, metadata = files.read_tensors(path)
    if (_CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors, metadata)) or (
        _BYTES_CHECKSUM in metadata and metadata[_BYTES_CHECKSUM] != _bytes_checksum(tensors)
    ):
        raise ArtifactError(f"{path} was altered: it does not match its checksum")
    if _LEFT_OUT in metadata:
        try:
            left_out.remember(tensors.values(), left_out.LeftOut(path, dict(json.loads(metadata[_LEFT_OUT]))))
        except (RecursionError, TypeError, ValueError):
            raise ArtifactError(f"{path} was altered: its metadata {_LEFT_OUT} is malformed") from None
    return tensors


def _host_array(name: str, value: Any) -> np.ndarray:
    if not isinstance(name, str) or name == "__metadata__":
        raise ArgumentError(f"{name!r} cannot be the name of a tensor")
    if is_array(value) or isinstance(value, bool | int | float):
        array = to_numpy(value)
        if array.dtype.name in DTYPES:
            return array
    raise ArgumentError(f"{name} is {describe(value)}, but a state holds numeric arrays and numbers")


def _is_replaceable(path: Path) -> bool:
    """Return whether a path is free, or holds a saved state, whole or truncated."""
    if not path.exists():  # asked first, since another save may make the file at any moment, but never removes it
        return True
    if not path.is_file():
        return False
    try:
        with safe_open(path, framework="numpy") as file:
            return not {_CHECKSUM, _BYTES_CHECKSUM}.isdisjoint(file.metadata() or {})
    except SafetensorError:
        with path.open("rb") as raw:
            length = raw.read(8)  # of the header, which is padded to 8 bytes
        header_bytes = int.from_bytes(length, "little")
        is_length = len(length) not in (1, 2, 3) and header_bytes % 8 == 0 and header_bytes < _MAX_HEADER_BYTES
        return is_length and files.begins_like(path, b'{"__metadata__":{"trainhlo.state.', offset=8)


def _checksum(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    content = [{name: arrays.digest(tensor) for name, tensor in tensors.items()}, metadata.get(_LEFT_OUT)]
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _bytes_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].ravel().view(np.uint8).data)
    return digest.hexdigest()
