"""Stands for a large result by a few hundred sums of its elements, from which a distance can still be measured.

Each element is added to one sum with a fixed random sign. That is linear, so the difference of two sketches is the
sketch of the difference, and it keeps that difference's L2 norm within about 3%.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

SUMS = 509  # a prime, so that one column of a matrix does not end in one sum
_BLOCK = 1024 * SUMS


@dataclass(frozen=True, eq=False)
class Sketch:
    """What a saved reference keeps of a large result. All of that result's elements were finite."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sums: np.ndarray


def sums_of(array: np.ndarray) -> np.ndarray:
    """Return the sums for an array of float32 or half precision. They are finite if all its elements are."""
    sums, values = np.zeros(SUMS), array.reshape(-1)
    for number, start in enumerate(range(0, values.size, _BLOCK)):
        block = values[start : start + _BLOCK]
        padded = np.zeros(-(-block.size // SUMS) * SUMS, np.float32)
        padded[: block.size] = block
        stream = hashlib.shake_128(str(number).encode()).digest(-(-padded.size // 8))
        signs = np.unpackbits(np.frombuffer(stream, np.uint8), count=padded.size).astype(np.uint32) << 31
        with np.errstate(invalid="ignore"):
            sums += (padded.view(np.uint32) ^ signs).view(np.float32).reshape(-1, SUMS).sum(0, dtype=np.float64)
    return sums
