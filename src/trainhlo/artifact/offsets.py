"""Stands for a later case's state by one byte for each element: the power of two that is added to its initial value.

An export rounds the state to such values before the eager call of that case, so the bytes lose nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

_SMALLEST, _LARGEST = 2.0**-100, 2.0**26
_POWERS = np.array([0.0, *np.ldexp(_SMALLEST, np.arange(127))], np.float32)
_OFFSETS = np.concatenate([_POWERS, -_POWERS])  # by code
_SIGN_AND_EXPONENT = np.uint32(0xFF800000)


@dataclass(frozen=True, eq=False)
class Offsets:
    """An array that is worked out from its codes whenever it is read, and so takes no memory meanwhile."""

    initial: np.ndarray
    codes: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        return self.initial.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return _moved(self.initial, _OFFSETS[self.codes])


def _moved(initial: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return (initial.astype(np.float32, copy=False) + offsets).astype(initial.dtype, copy=False)


def _offsets(array: np.ndarray, initial: np.ndarray) -> np.ndarray | None:
    """Round each element's offset towards 0. Return None if one is too large, or not finite."""
    with np.errstate(all="ignore"):
        offsets = np.subtract(array, initial, dtype=np.float32)
    offsets.view(np.uint32)[...] &= _SIGN_AND_EXPONENT
    sizes = np.abs(offsets)
    offsets *= sizes >= _SMALLEST
    return offsets if sizes.max() < _LARGEST else None


def rounded(array: np.ndarray, initial: np.ndarray) -> np.ndarray | None:
    """Return an array that has codes, and lies between the two given: so a variance stays positive."""
    offsets = _offsets(array, initial)
    return None if offsets is None else _moved(initial, offsets)


def encoded(array: np.ndarray, initial: np.ndarray) -> Offsets | None:
    """Return the array as offsets, or None if they cannot give it exactly."""
    if (offsets := _offsets(array, initial)) is None:
        return None
    # The sum was rounded, so an offset may seem a little less than its power of two.
    offsets[_moved(initial, offsets) != array] *= 2
    bits = offsets.view(np.uint32)
    codes = (np.maximum((bits >> 23).astype(np.uint8), 26) - 26) | (bits >> 31 << 7).astype(np.uint8)
    result = Offsets(initial, codes)
    return result if np.array_equal(result, array) else None
