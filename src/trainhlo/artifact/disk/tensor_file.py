"""Writes and reads a safetensors file one tensor at a time. The library's writer needs all of them in memory."""

import contextlib
import functools
import hashlib
import json
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainhlo.artifact.arrays import dense, describe, digest, type_text
from trainhlo.artifact.disk import files, mapped
from trainhlo.errors import ArtifactError

MAX_HEADER_BYTES = 10**8  # of safetensors
METADATA = "__metadata__"
_READ_BYTES = 2**22
_CODES = {dtype: code for code, dtype in files.DTYPES.items()}


class Pending(NamedTuple):
    """A tensor that is brought to the host only when its turn comes."""

    dtype: str
    shape: tuple[int, ...]
    fetch: Callable[[], np.ndarray]


def write(path: Path, tensors: Mapping[str, Pending], metadata: Callable[[dict[str, str]], dict[str, str]]) -> None:
    """Write a file and flush it. `metadata` is given the tensors' digests, and its length must not depend on them."""
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: -np.dtype(tensors[name].dtype).itemsize):  # so that all are aligned
        dtype, shape, _ = tensors[name]
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}

    def header() -> bytes:
        text = json.dumps({METADATA: metadata(digests)} | entries, separators=(",", ":")).encode()
        if len(text) > MAX_HEADER_BYTES:
            raise ArtifactError(
                f"a state file would list {len(entries):,} tensors, over safetensors' limit of 100 MB for their names "
                "and shapes: stack small tensors"
            )
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def append(name: str, tensor: Pending) -> None:
        array = dense(tensor.fetch())
        if describe(array) != (expected := type_text(tensor.dtype, tensor.shape)):
            raise ArtifactError(f"{name} says that it is {expected}, but its values are {describe(array)}")
        digests[name] = digest(array)
        file.write(_bytes_of(array))

    digests = dict.fromkeys(entries, "0" * 64)
    with path.open("wb") as file:
        file.write(header())
        for name in entries:
            append(name, tensors[name])
        file.seek(0)
        file.write(header())
    with files.open_tensors(path):  # so that nothing which the library refuses can replace a good file
        files.flush(path)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class TensorFile:
    """An open safetensors file. It stays readable when a save replaces it, and is closed with its last user."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        with files.reporting("read", path):
            if not path.is_file():
                raise ArtifactError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
            self._file = path.open("rb")
            self.close = weakref.finalize(self, self._file.close)
            self.size = os.fstat(self._file.fileno()).st_size
            self._data_start = 8 + min(int.from_bytes(self._file.read(8), "little"), MAX_HEADER_BYTES)

    def _fill(self, buffer: memoryview, offset: int) -> memoryview:
        with self._lock, files.reporting("read", self.path):
            self._file.seek(offset)
            if self._file.readinto(buffer) < len(buffer):
                raise ArtifactError(f"{self.path} is truncated")
        return buffer

    def _chunks(self, start: int, end: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(end - start, _READ_BYTES)))
        return (self._fill(buffer[: end - offset], offset) for offset in range(start, end, _READ_BYTES))

    def _sha256(self, prefix: str, start: int, end: int) -> str:
        hasher = hashlib.sha256(prefix.encode())
        for chunk in self._chunks(start, end):
            hasher.update(chunk)
        return hasher.hexdigest()

    def header_digest(self) -> str:
        return self._sha256("", 8, self._data_start)

    @functools.cached_property
    def _header(self) -> tuple[dict[str, files.StoredTensor], dict[str, str]]:
        with self._lock, files.reporting("read", self.path):
            return files.read_header(self._file)

    @property
    def metadata(self) -> dict[str, str]:
        return self._header[1]

    @property
    def names(self) -> list[str]:
        return list(self._header[0])

    def digest(self, name: str) -> str:
        """Return a tensor's digest. It does not read through the mapping, whose pages would stay in this process."""
        shape, dtype, start, nbytes = self._header[0][name]
        return self._sha256(type_text(dtype, shape), start, start + nbytes)

    def read(self, name: str) -> np.ndarray:
        stored = self._header[0][name]
        with self._lock, files.reporting("read", self.path):
            return stored.read(self._file)

    def mapped_if_large(self, name: str) -> np.ndarray:
        shape, dtype, start, nbytes = self._header[0][name]
        # Windows would not let a later save replace a mapped file.
        if nbytes < mapped.LARGE or self.size < mapped.WORTH_A_FILE or os.name == "nt" or self._mapping is None:
            return self.read(name)
        return np.ndarray(shape, dtype, self._mapping, start)

    @functools.cached_property
    def _mapping(self) -> mmap.mmap | None:
        # The system refuses to copy on write what is larger than its memory, and some file systems map nothing.
        for access in (mmap.ACCESS_COPY, mmap.ACCESS_READ):
            with contextlib.suppress(OSError):
                return mmap.mmap(self._file.fileno(), 0, access=access)
        return None
