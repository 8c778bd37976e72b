"""Folds the difference of two large tensors into a few thousand running sums, which keep its L2 norm.

Each element is added to one sum with a fixed random sign. That is linear, so the difference of two sketches is the
sketch of a difference, and its norm is right within about 2%. `artifact/sketch.py` has the form that is saved, which
any language can compute, and which takes several times as long.
"""

from __future__ import annotations

import functools

import numpy as np
import torch

from trainhlo.objects.tensors import is_inexact, widened

_SUMS = 4099  # a prime, so that one column of a matrix does not end in one sum
_WHOLE = 2**14  # elements, up to which a difference is its own sketch
_CHUNK = 64 * _SUMS


@functools.cache
def _signs() -> torch.Tensor:
    # NumPy's, since a draw of PyTorch's would be taken for one of the step.
    return torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 2 * _CHUNK))


def sketch_of_gap(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return the sketch of `value - other`, on the CPU. Elements that are not finite do not count."""
    if value.numel() <= _WHOLE or not is_inexact(value):
        return (widened(value) - widened(other)).cpu()
    parts = zip(value.reshape(-1).split(_CHUNK), other.expand(value.shape).reshape(-1).split(_CHUNK), strict=True)
    sums = widened(torch.zeros(_SUMS, dtype=value.dtype, device="cpu"))
    for index, (one, another) in enumerate(parts):
        gap = (widened(one) - widened(another)).cpu().nan_to_num_(0.0, 0.0, 0.0)
        gap.mul_(_signs()[index * 1031 % _CHUNK :][: len(gap)])  # each chunk has its own signs
        rows, rest = divmod(len(gap), _SUMS)
        sums += gap[: rows * _SUMS].view(rows, _SUMS).sum(0)
        sums[:rest] += gap[rows * _SUMS :]
    return sums
