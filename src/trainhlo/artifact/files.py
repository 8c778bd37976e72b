"""Writes files and folders so that an interruption loses nothing, and reads and writes safetensors files."""

import contextlib
import ctypes
import hashlib
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from trainhlo.errors import ArtifactError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn a failure of the file system or of safetensors into an `ArtifactError` that names the file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ArtifactError(f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode
    # safetensors writes an array's memory as it lies, whatever its strides.
    safetensors.numpy.save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path, metadata)
    path.chmod(mode)  # it also ignores the umask, and would leave the file readable by its owner only


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a safetensors file's tensors and metadata."""
    with reporting("read", path), safe_open(path, framework="numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def sibling(path: Path) -> Path:
    """Return an unused hidden path beside `path`. Being on the same file system, it can be renamed atomically."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file to write, and rename it to `path` once the block has succeeded."""
    with reporting("save to", Path(path)):
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = sibling(target)
        try:
            yield staging
            flush(staging)
            staging.replace(target)
            flush(target.parent)
        finally:
            staging.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt":  # Windows can open neither a folder, nor a file for syncing without writing
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step where the system can, and otherwise by renames that a failure undoes."""
    if _exchange_atomically(os.fsencode(first), os.fsencode(second)):
        return
    aside = sibling(second)
    try:
        second.rename(aside)
        first.rename(second)
    finally:
        if aside.exists():
            aside.rename(first if second.exists() else second)


def _exchange_atomically(first: bytes, second: bytes) -> bool:
    swap, current_folder = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(first, second, swap) == 0
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return renameat2 is not None and renameat2(current_folder, first, current_folder, second, swap) == 0
