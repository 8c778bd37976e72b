"""Rounds a large state before a later eager call, so that an artifact needs one byte for each of its elements."""

from __future__ import annotations

import torch

from trainhlo.artifact import offsets
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.cases import WORTH_PACKING, is_large
from trainhlo.artifact.state_names import GRADIENT, PARAMETER, SLOT
from trainhlo.aten.convert import to_torch
from trainhlo.objects.tensors import copies_by_name, is_same, may_repeat, plain
from trainhlo.reference.runner import EagerRunner, Tensors


def coarsen(runner: EagerRunner, earlier: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Round the weights, gradients and slots that have changed, in place. Return each with its old values.

    `earlier` has copies of the state that may still be right.
    """
    changed = {}
    for name, entry in runner.step.entries().items():
        value, initial = entry.get(), runner.initial.get(name)
        is_trained = entry.kind in (PARAMETER, SLOT) or name.endswith(f".{GRADIENT}")
        if is_trained and torch.is_tensor(value) and initial is not None and is_large(to_numpy(initial)):
            value = plain(value).data
            is_alike = (value.layout, value.shape, value.dtype) == (initial.layout, initial.shape, initial.dtype)
            if is_alike and not may_repeat(value) and not is_same(value.cpu(), initial):
                changed[name] = value
    if sum(value.nbytes for value in changed.values()) <= WORTH_PACKING:
        return []
    old = copies_by_name({name: value.cpu() for name, value in changed.items()}, earlier)
    for name, value in changed.items():
        if (coarse := offsets.rounded(to_numpy(value), to_numpy(runner.initial[name]))) is not None:
            value.copy_(to_torch(coarse))
    return [(value, old[name]) for name, value in changed.items()]
