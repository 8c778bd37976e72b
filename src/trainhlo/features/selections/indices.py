"""Reads the index in `x[index]`."""

from typing import Any

import torch


def is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def axes_of(index: tuple[Any, ...], ndim: int) -> list[int]:
    """Return the axis of `x` at which each item of an index begins."""
    spans = [0 if x is None or x is Ellipsis or type(x) is bool else x.ndim if is_mask(x) else 1 for x in index]
    axes, axis = [], 0
    for item, span in zip(index, spans, strict=True):
        axes.append(axis)
        axis += ndim - sum(spans) if item is Ellipsis else span
    return axes
