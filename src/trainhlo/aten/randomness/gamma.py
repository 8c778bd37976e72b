"""Gamma and Dirichlet draws, and their slopes by the concentration, in plain torch ops and without a loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Supply = Callable[[Any], Tensor]  # shape -> random numbers

_ROUNDS = 8  # each rejects with a probability under 0.05, so all do for fewer than 4 draws in 10**11
_NODES, _SPACING = 64, 0.28  # of the quadrature. They reach far enough for concentrations down to 1e-4


def _log_gamma_draw(concentration: Tensor, uniform: Supply, gaussian: Supply) -> Tensor:
    """Draw the logarithm of a gamma variable by Marsaglia and Tsang's method (ACM TOMS 26, 2000).

    The variable itself would underflow for a small concentration. If every round rejects, the proposals' median stands.
    """
    alpha = concentration.to(torch.promote_types(concentration.dtype, torch.float32))
    is_small, shape = alpha < 1, (_ROUNDS, *alpha.shape)
    center = torch.where(is_small, alpha + 1, alpha) - 1 / 3
    offsets = gaussian(shape) * (9 * center).rsqrt()
    is_accepted = (offsets > -1) & (uniform(shape).log() < 3 * center * _log1p_past_cubic(offsets))
    offset = torch.zeros_like(center)
    for i in range(_ROUNDS):
        offset = torch.where(is_accepted[i], offsets[i], offset)
    # A draw for alpha + 1, times a uniform number to the power of 1 / alpha, is one for alpha.
    shrink = torch.where(is_small, uniform(alpha.shape).log() / alpha, 0)
    return torch.where(alpha < 0, math.nan, center.log() + 3 * offset.log1p() + shrink)


def _log1p_past_cubic(x: Tensor) -> Tensor:
    """Return `log1p(x)` less its Taylor terms up to the cube. If it cancelled, runtimes would disagree on draws."""
    square = x * x
    series = square * square * (-1 / 4 + x * (1 / 5 + x * (-1 / 6 + x * (1 / 7 - x / 8))))
    return torch.where(x.abs() < 0.1, series, x.log1p() - x + square * (1 / 2 - x / 3))


def gamma(concentration: Tensor, uniform: Supply, gaussian: Supply) -> Tensor:
    """Draw as `aten._standard_gamma` does: never 0. `uniform` must not give 0 either."""
    return _log_gamma_draw(concentration, uniform, gaussian).exp().clamp(min=torch.finfo(concentration.dtype).tiny)


def dirichlet(concentration: Tensor, uniform: Supply, gaussian: Supply) -> Tensor:
    """Draw as `aten._sample_dirichlet` does: never 0 or 1."""
    limits = torch.finfo(concentration.dtype)
    return _log_gamma_draw(concentration, uniform, gaussian).softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2)


# A draw x keeps its quantile as the concentration moves. Its slope is thus the integral of density times score over
# the tail above x, or minus that over the tail below, divided by the density at x. PyTorch's kernels approximate this.


def _tail(is_upper: Tensor, steepness: Tensor) -> tuple[Tensor, Tensor]:
    """Return nodes and signed weights, along a new last axis, for an integral from 0 to plus or minus infinity."""
    t = torch.arange(_NODES, dtype=torch.float64, device=steepness.device) * _SPACING - 3
    crowding = (-t).exp()  # the nodes crowd towards 0, and grow geometrically away from it
    nodes = torch.where(is_upper, 1.0, -1.0) / (1 + steepness) * (t - crowding).exp()
    return nodes, nodes * (1 + crowding) * _SPACING


def gamma_slope(concentration: Tensor, draw: Tensor) -> Tensor:
    """Compute `aten._standard_gamma_grad`. The integral runs over the shift of `log(x)`."""
    alpha, x = concentration.double().unsqueeze(-1), draw.double().unsqueeze(-1)
    shift, weights = _tail(x > alpha + 1, (alpha - x).abs() + x.sqrt())
    density = (alpha * shift - x * (shift.clamp(max=50).exp() - 1)).exp()
    score = x.log() - alpha.digamma() + shift
    return (x * weights * density * score).sum(-1).masked_fill(concentration == 0, 0).to(draw.dtype)


def dirichlet_slope(draw: Tensor, concentration: Tensor, total: Tensor) -> Tensor:
    """Compute `aten._dirichlet_grad`, a beta draw's slope over `1 - x`. The integral runs over the logit's shift."""
    x, alpha, both = (tensor.double().unsqueeze(-1) for tensor in (draw, concentration, total))
    shift, weights = _tail(x * (both + 2) > alpha + 1, (alpha - both * x).abs() + (both * x * (1 - x)).sqrt())
    spread = torch.logaddexp((1 - x).log(), x.log() + shift)
    density = (alpha * shift - both * spread).exp()
    score = x.log() - alpha.digamma() + both.digamma() + (shift - spread)
    is_fixed = (concentration == 0) | (concentration == total)
    return (x * weights * density * score).sum(-1).masked_fill(is_fixed, 0).to(draw.dtype)
