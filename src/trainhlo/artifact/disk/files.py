"""Writes files and folders so that an interruption loses nothing, and reads and writes safetensors files."""

import contextlib
import ctypes
import errno
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from trainhlo.artifact.arrays import dense
from trainhlo.artifact.disk import staging
from trainhlo.errors import ArtifactError

PathLike = str | os.PathLike[str]
DTYPES = {  # by safetensors' names
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}


@contextlib.contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn a failure of the file system or of safetensors into an `ArtifactError` that names the file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ArtifactError(f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}") from error


def located(path: PathLike) -> Path:
    """Return a user's path with `~` expanded. A shell does that, but not in a Python string or after `--output=`."""
    return Path(os.path.expanduser(path))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def begins_like(path: Path, beginning: bytes, offset: int = 0) -> bool:
    """Return whether a file has these bytes at `offset`, or as many of them as a truncated one can."""
    with path.open("rb") as file:
        file.seek(offset)
        return beginning.startswith(file.read(len(beginning)))


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: dense(array) for name, array in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except SafetensorError as error:
        if "header too large" not in str(error):
            raise
        raise ArtifactError(
            f"{path.name} would list {len(tensors):,} tensors, over safetensors' limit of 100 MB for their names and "
            "shapes: stack small tensors, or export with reference=False"
        ) from None
    with _unless_refused():
        path.chmod(mode)  # it also ignores the umask, and would leave the file readable by its owner only


def open_tensors(path: Path) -> Any:
    """Open a safetensors file, as a context manager. It stays readable when the file is replaced."""
    with reporting("read", path):
        return safe_open(path, framework="numpy")


class StoredTensor(NamedTuple):
    """Where a tensor lies in a safetensors file. That library's own reader cannot give NumPy a float8 array."""

    shape: list[int]
    dtype: str
    start: int
    nbytes: int

    def read(self, file: BinaryIO) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        file.seek(self.start)
        if file.readinto(array.reshape(-1).view(np.uint8)) != self.nbytes:  # type: ignore[attr-defined]
            raise ArtifactError(f"{file.name} is truncated")
        return array


def read_header(file: BinaryIO) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return the tensors and the metadata that a file lists. `open_tensors` must have accepted it."""
    file.seek(0)
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, start, tensors = header.pop("__metadata__", None) or {}, file.tell(), {}
    for name in sorted(header):
        shape, dtype, (first, end) = (header[name][key] for key in ("shape", "dtype", "data_offsets"))
        if dtype not in DTYPES:
            raise ArtifactError(f"{name} is {dtype} in {file.name}, and no step takes that type")
        tensors[name] = StoredTensor(shape, DTYPES[dtype], start + first, end - first)
    return tensors, metadata


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    with reporting("read", path), open_tensors(path), path.open("rb") as file:
        tensors, metadata = read_header(file)
        return {name: tensor.read(file) for name, tensor in tensors.items()}, metadata


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Go on if the file system does not offer what the block asks for, as CIFS and FUSE may not. Real faults pass."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def keep_permissions(old: Path, new: Path) -> None:
    """Give a file or folder the mode and the group of the one that it replaces, if there is one."""
    with _unless_refused():
        if os.name != "nt":
            os.chown(new, -1, old.stat().st_gid)
    with _unless_refused():
        new.chmod(stat.S_IMODE(old.stat().st_mode))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file to write, and rename it to `path` once the block has succeeded."""
    with reporting("save to", Path(path)):
        target = located(path).resolve()
        # In a folder, since safetensors writes to a temporary file of its own beside it.
        with staging.beside(target, _remove) as folder:
            yield (new := folder / target.name)
            flush(new)
            keep_permissions(target, new)
            new.replace(target)
            flush(target.parent)


def _remove(path: Path) -> None:
    if path.is_dir():
        for entry in path.iterdir():
            entry.unlink()
        path.rmdir()
    else:
        path.unlink()


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt":  # Windows can open neither a folder, nor a file for syncing without writing
        return
    with _unless_refused() if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, and otherwise by renames that a failure undoes."""
    if exchange_at_once(first, second):
        return
    aside = staging.sibling(second)
    try:
        second.rename(aside)
        first.rename(second)
    finally:
        if aside.exists():
            aside.rename(first if second.exists() else second)


def exchange_at_once(first: Path, second: Path) -> bool:
    """Swap two folders if the system can do that in one step, and return whether it could."""
    return _exchange_atomically(os.fsencode(first), os.fsencode(second))


def _exchange_atomically(first: bytes, second: bytes) -> bool:
    swap, current_folder = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(first, second, swap) == 0
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return renameat2 is not None and renameat2(current_folder, first, current_folder, second, swap) == 0
