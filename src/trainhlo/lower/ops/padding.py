"""Padding. PyTorch lists the amounts from the last axis backwards, and a negative amount crops."""

from collections.abc import Callable
from functools import partial

from jax import lax

from trainhlo.lower.ops.arrays import Array, Ints, Out, aten, expand, pad_last, pull_back, widen
from trainhlo.lower.ops.registry import lowering

Border = Callable[[Array, int, int], Array]


def _pairs(amounts: Ints) -> list[tuple[int, int]]:
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


@lowering(aten.constant_pad_nd)
def constant_pad(out: Out, x: Array, amounts: Ints, value: Array) -> Array:
    return pad_last(x, [(low, high, 0) for low, high in _pairs(amounts)], value)


def _reflected(x: Array, axis: int, width: int) -> Array:
    """Return the mirrored border before the first element or, for a negative width, after the last."""
    start = 1 if width > 0 else x.shape[axis] - 1 + width
    return lax.rev(lax.slice_in_dim(x, start, start + abs(width), axis=axis), (axis,))


def _replicated(x: Array, axis: int, width: int) -> Array:
    edge = lax.index_in_dim(x, 0 if width > 0 else -1, axis)
    return expand(edge, (*x.shape[:axis], abs(width), *x.shape[axis + 1 :]))


def _pad(border: Border, out: Out, x: Array, amounts: Ints) -> Array:
    pairs = _pairs(amounts)
    for axis, (low, high) in enumerate(pairs, x.ndim - len(pairs)):
        before = [border(x, axis, low)] if low > 0 else []
        after = [border(x, axis, -high)] if high > 0 else []
        x = lax.concatenate([*before, x, *after], axis)
    return pad_last(x, [(min(low, 0), min(high, 0), 0) for low, high in pairs])


def _pad_backward(border: Border, out: Out, grad: Array, x: Array, amounts: Ints) -> Array:
    return pull_back(lambda x: _pad(border, grad, x, amounts), x, widen(grad))


for mode, border in {"reflection": _reflected, "replication": _replicated}.items():
    for rank in (1, 2, 3):
        lowering(getattr(aten, f"{mode}_pad{rank}d"))(partial(_pad, border))
        lowering(getattr(aten, f"{mode}_pad{rank}d_backward"))(partial(_pad_backward, border))
