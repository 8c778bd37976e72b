"""Measures how far a result is from the expected one, as `docs/reference/format.md` defines it."""

import math

import numpy as np

from trainhlo.artifact.arrays import is_exact
from trainhlo.artifact.sketch import Sketch, sums_of

NOISE_FACTOR = 4  # a tolerance has this many times the noise that was measured


def share_of_update(is_half: bool) -> float:
    return 3e-2 if is_half else 1e-3


def tolerance_without_noise(update: float, size: float, is_half: bool) -> float:
    """Return the least tolerance of a result, given the norms of its update and of its value."""
    return share_of_update(is_half) * update + 2**-22 * size + 1e-12


def distance(got: np.ndarray, expected: np.ndarray | Sketch) -> float:
    """Return the L2 norm of the difference, or infinity if NaNs and infinities are not in the same places."""
    if isinstance(expected, Sketch):
        return distance(sums_of(got), expected.sums)
    expected = np.asarray(expected)  # a tensor that must come back as it went in may be stored as offsets
    if is_exact(expected.dtype.name):
        differs = got != expected
        # Large integers that differ can be equal as floats.
        gap = np.linalg.norm(got[differs].astype(np.float64) - expected[differs].astype(np.float64))
        return max(float(gap), float(np.any(differs)))
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    got, expected = got.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(got) & np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
            return math.inf
        got, expected = got[finite], expected[finite]
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(got - expected))
