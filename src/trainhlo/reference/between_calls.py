"""Remembers the step's objects between two eager calls, without keeping the gradients' memory from being freed."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from trainhlo.artifact.disk.mapped import LARGE
from trainhlo.artifact.state_names import GRADIENT
from trainhlo.objects import tensors
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.step import Step


class _Gradient:
    """A weight's gradient, which is made anew from its copy if nothing else has held on to it."""

    def __init__(self, weight: torch.Tensor, gradient: torch.Tensor, copy: torch.Tensor) -> None:
        self._weight, self._copy, self._strides = weight, copy, gradient.stride()
        self._tensor = weakref.ref(gradient)

    def put_back(self) -> None:
        weight = self._weight
        if (gradient := self._tensor()) is None:
            gradient = torch.empty_strided(weight.shape, self._strides, dtype=self._copy.dtype, device=weight.device)
            self._tensor = weakref.ref(gradient)
        gradient.data.copy_(self._copy)
        weight.grad = gradient


def between_calls(step: Step, copies: Mapping[str, torch.Tensor], latest: dict[str, torch.Tensor]) -> Snapshot:
    """Take a snapshot with values. `copies` has those, by state name, that the caller has made already.

    Most steps make new gradients in each call, so each plain snapshot would hold the model's size in old ones.
    `latest` has copies of gradients that may still be right, by the weights' names, and is given the new ones.
    """
    named = ((name, entry.get()) for name, entry in reversed(step.entries().items()))
    weights = {id(value): (name, value) for name, value in named if _has_loose_gradient(value)}.values()
    copied: dict[str, Any] = {name: copies.get(f"{name}.{GRADIENT}") for name, _ in weights}
    lacking = {name: weight.grad for name, weight in weights if copied[name] is None}
    latest |= tensors.copies_by_name(lacking, latest)
    copied |= {name: latest[name] for name in lacking}
    gradients = [(weight, weight.grad, copied[name]) for name, weight in weights]
    for weight, *_ in gradients:
        weight.grad = None
    snapshot = step.snapshot(with_values=True, copies=copies)
    for weight, gradient, copy in gradients:
        weight.grad = gradient
        snapshot.also(_Gradient(weight, gradient, copy).put_back)
    return snapshot


def _has_loose_gradient(value: object) -> bool:
    """Return whether a tensor has a large, plain gradient that is no part of a larger buffer."""
    gradient = value.grad if isinstance(value, torch.Tensor) and value.is_leaf else None
    if gradient is None or type(gradient) is not torch.Tensor or gradient.is_sparse or gradient.requires_grad:
        return False
    return LARGE <= gradient.nbytes == gradient.untyped_storage().nbytes() and not tensors.may_repeat(gradient)
