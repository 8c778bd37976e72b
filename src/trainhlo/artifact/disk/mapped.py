"""Keeps large arrays in mapped files. The system reads their pages when needed, and may drop them again."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainhlo.artifact.arrays import dense
from trainhlo.artifact.disk import files

LARGE = 2**16  # bytes of an array; smaller ones stay in ordinary memory
WORTH_A_FILE = 2**22  # bytes of all large arrays together, since each mapping keeps a file open
_ALIGNMENT = 64


class _Source:
    """An open file, which can be mapped again also after a save has replaced it."""

    def __init__(self, file: BinaryIO) -> None:
        self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)


class _SavedBytes(mmap.mmap):
    """The mapping behind a loaded step's arrays."""

    source: _Source


def spilled(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Write rows of bytes to a temporary file as they come, and return copies that lie there.

    The file has no name, and goes when the last copy does. It is written and then mapped, and not written through the
    mapping, since a full disk would then kill the process.
    """
    spans = []
    with (
        files.reporting("keep tensors in TMPDIR, which is", Path(tempfile.gettempdir())),
        tempfile.TemporaryFile() as file,
    ):
        for array in arrays:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), array.nbytes))
            file.write(array.data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [np.ndarray(size, np.uint8, mapping, offset) for offset, size in spans]


def tensors_in(checked: Any, file: BinaryIO) -> dict[str, np.ndarray]:
    """Return a safetensors file's tensors, read-only. `checked` is the same file from `files.open_tensors`."""
    stored, tensors = files.read_header(file)[0], {}
    # Windows would not let a later save replace a mapped file.
    if os.name != "nt" and os.fstat(file.fileno()).st_size >= WORTH_A_FILE:
        mapping = _SavedBytes(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.source = _Source(file)
        for name, (shape, dtype, start, nbytes) in stored.items():
            if nbytes >= LARGE:
                tensors[name] = np.ndarray(shape, dtype, mapping, start)
    tensors = {name: tensors[name] if name in tensors else stored[name].read(file) for name in checked.keys()}  # noqa: SIM118
    for array in tensors.values():
        array.flags.writeable = False
    return tensors


def fresh_copies(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return copies that may be written to. That of a mapped array takes memory only for the pages that are."""
    private: dict[_Source, mmap.mmap] = {}

    def copy(array: np.ndarray) -> np.ndarray:
        if not isinstance(saved := array.base, _SavedBytes) or not array.flags.aligned:
            return array.copy() if array.flags.c_contiguous else dense(array)
        if saved.source not in private:
            private[saved.source] = mmap.mmap(saved.source.descriptor, 0, access=mmap.ACCESS_COPY)
        offset = array.ctypes.data - np.frombuffer(saved, np.uint8).ctypes.data
        return np.ndarray(array.shape, array.dtype, private[saved.source], offset)

    return {name: copy(array) for name, array in arrays.items()}
