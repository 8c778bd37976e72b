"""Cuts an array on devices into equal blocks, and copies it to the host piece by piece.

A block lies within one shard and is a few megabytes at most, so any other split can be read with little waste.
Blocks are numbered in row-major order.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import spans_processes, to_numpy

BLOCK_BYTES = 2**22
Box = tuple[slice, ...]


def block_shape(array: Any) -> tuple[int, ...]:
    """Return the shape of a JAX array's shard, with its longest dimension divided until it is small."""
    block = [max(size, 1) for size in array.sharding.shard_shape(array.shape)]
    while math.prod(block) * array.dtype.itemsize > BLOCK_BYTES:
        # A large prime would leave a sliver, and a vast number of blocks.
        cuts = [(axis, parts) for axis, size in enumerate(block) for parts in range(2, 64) if size % parts == 0]
        if not cuts:
            break
        axis, parts = max(cuts, key=lambda cut: block[cut[0]])
        block[axis] //= parts
    return tuple(block)


def bounds(index: Box, shape: Sequence[int]) -> Box:
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def within(inner: Box, outer: Box) -> Box:
    """Return the index, into an array that holds `outer`, of what it shares with `inner`."""
    return tuple(
        slice(max(part.start, span.start) - span.start, min(part.stop, span.stop) - span.start)
        for part, span in zip(inner, outer, strict=True)
    )


def overlapping(box: Box, shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Yield the number and the bounds of each block that has elements of `box`."""
    if any(span.start >= span.stop for span in box):
        return
    grid = [size // edge for size, edge in zip(shape, block, strict=True)]
    ranges = (range(span.start // edge, -(-span.stop // edge)) for span, edge in zip(box, block, strict=True))
    for cell in itertools.product(*ranges):
        spans = tuple(slice(i * edge, (i + 1) * edge) for i, edge in zip(cell, block, strict=True))
        yield int(np.ravel_multi_index(cell, grid)), spans


def writers(array: Any, first: int) -> list[int]:
    """Return the process that writes each block. Those that hold the same shard take turns, starting at `first`."""
    holders = _holders(array.sharding, array.shape, block_shape(array))
    return [processes[turn % len(processes)] for turn, processes in enumerate(holders, first)]


@functools.lru_cache(maxsize=64)  # a model's layers are alike
def _holders(sharding: Any, shape: tuple[int, ...], block: tuple[int, ...]) -> list[list[int]]:
    holders: dict[int, set[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        for number, _ in overlapping(bounds(index, shape), shape, block):
            holders.setdefault(number, set()).add(device.process_index)
    return [sorted(holders[number]) for number in sorted(holders)]


class LocalBlocks:
    """Reads the blocks that this process holds. Only the shard that was last asked for stays on the host."""

    def __init__(self) -> None:
        self._source: Any = None
        self._values = np.empty(0)

    def of(self, array: Any, block: Sequence[int]) -> dict[int, Callable[[], np.ndarray]]:
        """Return a function that fetches it, by the number of each block that is whole here, shard after shard."""
        shards = _shards(array) if spans_processes(array) else [(whole(array.shape), array)]
        return {
            number: functools.partial(self._fetch, source, within(spans, box))
            for box, source in shards
            for number, spans in overlapping(box, array.shape, block)
            if within(box, spans) == whole(block)
        }

    def _fetch(self, source: Any, index: Box) -> np.ndarray:
        if source is not self._source:
            self._source, self._values = None, np.empty(0)
            self._source, self._values = source, host_copy(source)
        return self._values[index]


def _shards(array: Any) -> list[tuple[Box, Any]]:
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    return [(bounds(shard.index, array.shape), shard.data) for shard in distinct.values()]


def host_copy(array: Any) -> np.ndarray:
    """Like `to_numpy`, but a JAX array does not keep the copy for the rest of its life."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array) or spans_processes(array) or not array.addressable_shards:
        return to_numpy(array)

    def fetch(data: Any) -> np.ndarray:  # through another array over the same buffer
        return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))

    if len(shards := _shards(array)) == 1:
        return fetch(shards[0][1])
    values = np.empty(array.shape, array.dtype)
    for box, data in shards:
        values[box] = fetch(data)
    return values
