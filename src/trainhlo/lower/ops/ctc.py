"""Connectionist temporal classification. The lengths may be tensors, so they can change from batch to batch."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, cast, expand, pad_last, positions, stack, where, widen, zeros
from trainhlo.lower.ops.lookup import checked, take, take_along
from trainhlo.lower.ops.registry import lowering

# Stands for log(0), and keeps the derivative of a sum of impossible paths finite.
_IMPOSSIBLE = -1e30


def _log_add(*terms: Array) -> Array:
    terms = stack(terms, 0)
    peak = lax.stop_gradient(lax.reduce_max(terms, (0,)))
    return peak + lax.log(lax.reduce_sum(lax.exp(terms - peak), (0,)))


def _lengths(lengths: Any) -> Array:
    return cast(np.array(lengths) if isinstance(lengths, tuple) else lengths, np.int32).reshape(-1, 1)


def _losses(log_probs: Array, targets: Array, frames: Array, letters: Array, blank: int) -> Array:
    """Return each sequence's negative log-likelihood. The states are its letters, with a blank around each."""
    steps, batch, classes = log_probs.shape
    fits = (frames >= 0) & (frames <= steps) & (letters >= 0) & (letters <= targets.shape[-1])
    if targets.ndim == 1:  # all targets, one after the other
        ends = lax.cumsum(letters, 0)
        places = ends - letters + lax.iota(np.int32, min(targets.size, steps))
        fits, targets = fits & (ends <= targets.size), take(targets, checked(places, targets.size)[0])
    targets, valid = checked(where(positions(targets.shape, 1) < letters, targets, blank), classes)
    states = pad_last(targets, [(1, 1, 1)], blank) if targets.size else lax.full((batch, 1), blank, np.int32)
    state = positions(states.shape, 1)
    may_skip = states != pad_last(states, [(2, -2, 0)], blank)
    emissions = take_along(log_probs, expand(states, (steps, *states.shape)), 2)

    def advance(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        time, emission = frame
        previous, skipped = (pad_last(alpha, [(n, -n, 0)], _IMPOSSIBLE) for n in (1, 2))
        reached = _log_add(alpha, previous, where(may_skip, skipped, _IMPOSSIBLE)) + emission
        return where(time < frames, where(reached < _IMPOSSIBLE, _IMPOSSIBLE, reached), alpha), None

    start = where(state == 0, cast(0, log_probs.dtype), _IMPOSSIBLE)
    alpha, _ = lax.scan(advance, start, (lax.iota(np.int32, steps), emissions))
    last_two = (lax.reduce_max(where(state == 2 * letters - i, alpha, 2 * _IMPOSSIBLE), (1,)) for i in (0, 1))
    likelihood = _log_add(*last_two)
    losses = where(likelihood < _IMPOSSIBLE / 2, math.inf, -likelihood)
    return where(lax.reduce_and(valid, (1,)) & fits.reshape(batch), losses, math.nan)


@lowering(aten._ctc_loss)
def ctc_loss(
    out: Out, log_probs: Array, targets: Array, frames: Any, letters: Any, blank: int, zero_infinity: bool
) -> tuple[Array, Array]:
    # Only the backward below receives the second result.
    return _losses(widen(log_probs), targets, _lengths(frames), _lengths(letters), blank), zeros(out[1])


@lowering(aten._ctc_loss_backward)
def ctc_loss_backward(
    out: Out,
    grad: Array,
    log_probs: Array,
    targets: Array,
    frames: Any,
    letters: Any,
    losses: Array,
    log_alpha: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    log_probs, frames = widen(log_probs), _lengths(frames)
    losses, pull = jax.vjp(lambda x: _losses(x, targets, frames, _lengths(letters), blank), log_probs)
    # PyTorch adds the probabilities, a term that the log-softmax before the loss cancels.
    slopes = (pull(lax.full_like(losses, 1))[0] + lax.exp(log_probs)) * widen(grad)[:, None]
    slopes = where(lax.is_finite(losses)[:, None], slopes, math.nan)
    slopes = where((losses == math.inf)[:, None], 0, slopes) if zero_infinity else slopes
    return where(positions(out.shape, 0) < frames, slopes, 0)
