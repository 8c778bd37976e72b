"""Writes one process's blocks to its shard file, and reads any part of a tensor back from the files that have it."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainhlo.artifact import blocks
from trainhlo.artifact.arrays import describe, digest, dtype_name, frozen
from trainhlo.artifact.disk import mapped, state_paths, tensor_file
from trainhlo.artifact.disk.tensor_file import Pending, TensorFile
from trainhlo.errors import ArtifactError

_DIGESTS = "trainhlo.shard.digests"


def layout_of(name: str, array: Any) -> dict[str, Any]:
    """Return the index's entry for a JAX array. Every process works out the same."""
    files = blocks.writers(array, first=zlib.crc32(name.encode()))
    return {"dtype": dtype_name(array), "shape": array.shape, "block": blocks.block_shape(array), "files": files}


def write(path: Path, process: int, arrays: Mapping[str, Any], layouts: Mapping[str, Any]) -> dict[str, Any]:
    """Write the blocks that are this process's to write, and return the index's entry for the file."""
    local = blocks.LocalBlocks()
    tensors = {
        f"{name}/{number}": Pending(layout["dtype"], layout["block"], fetch)
        for name, layout in layouts.items()
        for number, fetch in local.of(arrays[name], layout["block"]).items()
        if layout["files"][number] == process
    }
    tensor_file.write(path, tensors, lambda digests: {_DIGESTS: json.dumps(digests)})
    file = TensorFile(path)
    return {"name": path.name, "bytes": file.size, "header": file.header_digest()}


class ShardFile:
    """An open shard file. The index vouches for its header, and the header for each block."""

    def __init__(self, folder: Path, entry: Mapping[str, Any]) -> None:
        if not state_paths.SHARD.fullmatch(entry["name"]):
            raise ValueError(entry["name"])
        self._file = file = TensorFile(folder / entry["name"])
        self._digests: dict[str, str] = {}
        if file.size != entry["bytes"]:
            cause = "is truncated" if file.size < entry["bytes"] else "was altered"
            raise ArtifactError(f"{file.path} {cause}: it has {file.size:,} bytes, but {entry['bytes']:,} were saved")
        if file.header_digest() != entry["header"]:
            raise ArtifactError(f"{file.path} was altered, or is from another save: it does not match its checksum")

    def block(self, name: str, number: int) -> np.ndarray:
        try:
            self._digests = self._digests or json.loads(self._file.metadata[_DIGESTS])
            values = self._file.read(key := f"{name}/{number}")
            if digest(values) == self._digests[key]:
                return values
        except (KeyError, ValueError):
            pass  # it was written into since it was opened
        raise ArtifactError(f"{self._file.path} was altered: its part of {name} does not match its checksum")


def tensors_in(folder: Path, index: Mapping[str, Any]) -> dict[str, Any]:
    """Open the shard files that an index lists, and return their tensors. The small ones are read at once."""
    shard_files = [ShardFile(folder, entry) for entry in index["files"]]
    tensors = {name: SavedTensor(name, layout, shard_files) for name, layout in index["tensors"].items()}
    return {name: tensor if tensor.nbytes >= mapped.LARGE else np.asarray(tensor) for name, tensor in tensors.items()}


class SavedTensor(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor in shard files. Slicing reads and checks only the blocks that it needs, and `np.asarray` all of them."""

    def __init__(self, name: str, layout: Mapping[str, Any], shard_files: Sequence[ShardFile]) -> None:
        self.shape, self.dtype = tuple(layout["shape"]), np.dtype(layout["dtype"])
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self._name, self._block = name, tuple(layout["block"])
        self._files = [shard_files[process] for process in layout["files"]]

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > self.ndim or not all(type(part) in (slice, int) for part in parts):
            return np.asarray(self)[index]
        box, rest = list(blocks.whole(self.shape)), list[Any]()
        for axis, part in enumerate(parts):
            if isinstance(chosen := range(self.shape[axis])[part], int):
                box[axis] = slice(chosen, chosen + 1)
            else:
                box[axis] = slice(min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1) if chosen else slice(0, 0)
            rest.append(0 if isinstance(chosen, int) else slice(None, None, chosen.step))
        return self._read(tuple(box))[tuple(rest)]

    def _read(self, box: blocks.Box) -> np.ndarray:
        values = np.empty([span.stop - span.start for span in box], self.dtype)
        for number, spans in blocks.overlapping(box, self.shape, self._block):
            values[blocks.within(spans, box)] = self._files[number].block(self._name, number)[blocks.within(box, spans)]
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"{self._name} is in files, so it cannot be an array without a copy")
        return np.asarray(self._read(blocks.whole(self.shape)), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, SavedTensor) for target in targets):
            raise TypeError(f"{self._name} is in files, and cannot be written to: take np.asarray of it first")
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, SavedTensor) else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        """Offer NumPy's methods, such as `mean`, on a copy. Those that write raise, since the write would be lost."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(f"a SavedTensor has no {name}: take np.asarray of it first")
        return lambda *args, **options: getattr(frozen(self), name)(*args, **options)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:  # a copy or a pickle cannot take the open files along
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"SavedTensor({self._name}, {describe(self)})"
