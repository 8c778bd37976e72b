"""Generates the random bits of an exported step: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011).

The functions take NumPy or JAX arrays alike, with `xp` as that library, so the eager reference draws exactly what the
program draws. `jax.random` is not used: its bits depend on global settings, and it lowers differently on each platform.
"""

from typing import Any

import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PIECE = 2**15


def threefry(key: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """Encrypt two uint32 vectors with a uint32[2] key."""
    words = (key[:1], key[1:], key[:1] ^ key[1:] ^ np.uint32(0x1BD11BDA))
    left, right = left + words[0], right + words[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = left ^ ((right << np.uint32(bits)) | (right >> np.uint32(32 - bits)))
        left, right = left + words[block % 3], right + (words[(block + 1) % 3] + np.uint32(block))
    return left, right


def first_rng(seed: int) -> np.ndarray:
    """Return the initial value of the state `rng`: the seed, and 0 for the number of steps taken."""
    return np.array([seed, 0], np.uint32)


def next_rng(rng: Any) -> Any:
    return rng + np.array([0, 1], np.uint32)


def draw_key(xp: Any, rng: Any, ordinal: Any) -> Any:
    """Return the key of a step's draw number `ordinal`."""
    number = np.array([ordinal], np.uint32) if isinstance(ordinal, int) else ordinal.astype(np.uint32).reshape(1)
    return xp.concatenate(threefry(rng, number, np.zeros(1, np.uint32)))


def uniform(xp: Any, key: Any, shape: tuple[int, ...]) -> Any:
    """Draw float32 multiples of 2**-24 in [0, 1)."""

    def at(positions: Any) -> Any:
        bits, _ = threefry(key, positions, np.zeros(1, np.uint32))
        return (bits >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)

    positions = xp.arange(int(np.prod(shape)), dtype=np.uint32)
    if xp is np:  # which makes a hundred passes, so it is several times as fast on pieces that stay in the cache
        return np.concatenate(list(map(at, np.array_split(positions, len(positions) // _PIECE + 1)))).reshape(shape)
    return at(positions).reshape(shape)
