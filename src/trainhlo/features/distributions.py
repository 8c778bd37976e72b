"""Validates the arguments and samples of `torch.distributions` with checks, where PyTorch would branch on the data."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.per_thread import Replacement
from trainhlo.capture.checks import Checks
from trainhlo.capture.feature import Feature

_INIT = Distribution.__init__
_SCALAR = torch.Size()
_ROUNDINGS = 16  # that a sum may be further from 1 than PyTorch allows, since a runtime adds in another order


class Distributions(Feature):
    """Patches `Distribution` while tracing."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks

    def around_call(self) -> AbstractContextManager[None]:
        return per_thread.replaced(_replacements(self._checks))


def _replacements(checks: Checks) -> list[Replacement]:
    def require(distribution: Distribution, constraint: Any, value: Any, cause: str) -> None:
        is_written = torch_private.asks_for_validation(distribution)
        is_needed = checks.validates or is_written or checks.may_be_caught((ValueError,))
        if is_needed and not constraints.is_dependent(constraint):
            checks.require_all(_satisfies(constraint, value), cause, (ValueError,), value, is_written)

    def init(self: Any, batch_shape: Any = _SCALAR, event_shape: Any = _SCALAR, validate_args: Any = None) -> None:
        _INIT(self, batch_shape, event_shape, validate_args=False)
        if torch_private.set_validation(self, validate_args):
            with contextlib.suppress(NotImplementedError):
                for name, constraint in self.arg_constraints.items():
                    if name in vars(self) or not isinstance(getattr(type(self), name, None), lazy_property):
                        cause = f"{type(self).__name__}'s {name} breaks its constraint"
                        require(self, constraint, getattr(self, name, None), cause)

    def validate_sample(self: Distribution, value: torch.Tensor) -> None:
        with contextlib.suppress(NotImplementedError):
            require(self, self.support, value, f"a value is outside the support of {type(self).__name__}")

    return [(Distribution, "__init__", init), (Distribution, torch_private.SAMPLE_VALIDATOR, validate_sample)]


def _satisfies(constraint: Any, value: torch.Tensor) -> torch.Tensor:
    while isinstance(constraint, constraints.independent):  # it only reshapes, which a selection cannot follow
        constraint = constraint.base_constraint
    if constraint is constraints.simplex and value.is_floating_point():
        slack = 1e-6 + _ROUNDINGS * torch.finfo(value.dtype).eps
        return (value.detach() >= 0).all(-1) & ((value.detach().sum(-1) - 1).abs() < slack)
    return torch.as_tensor(constraint.check(value.detach() if isinstance(value, torch.Tensor) else value))
