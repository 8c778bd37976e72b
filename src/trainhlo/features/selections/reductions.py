"""Reduces over the padded axis of a selection, with the padding masked: sums, means, extremes and losses."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.features.selections.padding import Padding, Paddings, refuse_use

_EXTREMES = {"max": -1, "amax": -1, "argmax": -1, "min": 1, "amin": 1, "argmin": 1}
# What stands in for the padding, so that it does not count.
_NEUTRAL = {
    **dict.fromkeys(("sum", "nansum", "any", "count_nonzero", "cumsum", "norm", "linalg_vector_norm"), False),
    **dict.fromkeys(("prod", "all"), True),
    **dict.fromkeys(("logsumexp", "softmax", "log_softmax"), -math.inf),
}
_KEEP_THE_AXIS = ("cumsum", "softmax", "log_softmax")
NAMES = {*_NEUTRAL, *_EXTREMES, "mean", "var", "std"}


def reduce(paddings: Paddings, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function of `NAMES` whose first argument is padded. Return NotImplemented if it spares that axis."""
    name, (x, *rest) = function.__name__, args
    padding = paddings.of(x)
    if padding is None or tree.leaves((rest, kwargs), of=Tensor):
        return NotImplemented
    is_norm = name.endswith("norm")
    axes_given = kwargs.get("dim", kwargs.get("axis", rest[is_norm] if len(rest) > is_norm else None))
    dims = [dim % x.ndim for dim in tree.leaves(axes_given, of=int) if type(dim) is int] or list(range(x.ndim))
    if padding.axis not in dims:
        return NotImplemented
    if name in ("mean", "var", "std"):
        return _moment(paddings, name, x, padding, dims, [*rest, *kwargs], kwargs)
    if (
        is_norm
        and (order := kwargs.get("p", kwargs.get("ord", rest[0] if rest else 2))) != "fro"
        and not _is_positive(order)
    ):
        refuse_use(name)
    if name in _EXTREMES:
        if padding.axis and len(dims) > 1 and name.startswith("arg"):
            refuse_use(name)
        paddings.require(paddings.has_rows(padding), f"{name}() is given an empty selection")
        limits = torch.iinfo(x.dtype) if not x.is_floating_point() and x.dtype is not torch.bool else None
        low, high = (
            (limits.min, limits.max) if limits else (-math.inf, math.inf) if x.is_floating_point() else (False, True)
        )
        return function(paddings.filled(x, padding, high if _EXTREMES[name] > 0 else low), *rest, **kwargs)
    result = function(paddings.filled(x, padding, _NEUTRAL[name]), *rest, **kwargs)
    return paddings.repadded(result, padding) if name in _KEEP_THE_AXIS else result


def _is_positive(order: Any) -> bool:
    return order is None or (isinstance(order, (int, float)) and order > 0)


def _moment(
    paddings: Paddings,
    name: str,
    x: Tensor,
    padding: Padding,
    dims: list[int],
    given: list[Any],
    kwargs: dict[str, Any],
) -> Tensor:
    flags = [value for value in given if type(value) is bool]
    names = ("keepdim",) if name == "mean" else ("unbiased", "keepdim")
    options: dict[str, Any] = dict(zip(names, flags, strict=False)) | kwargs
    if options.keys() - {"dim", "axis", "keepdim", "unbiased", "correction", "dtype"}:
        refuse_use(name)
    dtype = options.get("dtype") or x.dtype
    wide = x.to(torch.promote_types(dtype, torch.float32))
    count = paddings.count(padding) * math.prod(x.shape[dim] for dim in dims if dim != padding.axis)
    result = paddings.filled(wide, padding, 0).sum(dims, keepdim=True) / count
    if name != "mean":
        correction = options.get("correction", options.get("unbiased", True))
        squares = paddings.filled(wide - result, padding, 0).square().sum(dims, keepdim=True)
        result = squares / (count - float(1 if correction is None else correction)).clamp(min=0)
        # As in PyTorch, a deviation of 0 has a gradient of 0.
        result = torch.where(result == 0, 0, torch.where(result == 0, 1, result).sqrt()) if name == "std" else result
    return (result if options.get("keepdim") else result.squeeze(dims)).to(dtype)


def is_loss(function: Any) -> bool:
    is_functional = inspect.isfunction(function) and function.__globals__ is vars(F)
    return is_functional and "reduction" in inspect.signature(function).parameters


def loss(paddings: Paddings, run: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Compute one of `torch.nn.functional`'s losses for each row, and then reduce it as was asked for."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named, how = bound.arguments, bound.arguments["reduction"]
    is_weighted = named.get("weight") is not None and function in (F.mse_loss, F.l1_loss, F.huber_loss)
    if named.get("size_average") is not None or named.get("reduce") is not None or is_weighted:
        refuse_use(function.__name__)
    if function is F.ctc_loss:
        return run(function, **named | _targets_in_rows(paddings, **named))
    losses = run(function, **named | {"reduction": "none"})
    if how == "none":
        return losses
    with paddings.handled():
        padding = paddings.required(losses, function.__name__)
        total = reduce(paddings, Tensor.sum, (losses,), {})
        if how == "batchmean":
            return total / (len(losses) if padding.axis else paddings.count(padding))
        if how == "mean" and "ignore_index" in named and not named["target"].is_floating_point():
            counts = paddings.filled(named["target"] != named["ignore_index"], padding, False)
            classes = torch.where(counts, named["target"], 0)
            weight = (counts if named["weight"] is None else named["weight"][classes] * counts).sum()
            return total / weight
        return total if how == "sum" else reduce(paddings, Tensor.mean, (losses,), {})


def _targets_in_rows(paddings: Paddings, targets: Tensor, target_lengths: Any, **others: Any) -> dict[str, Tensor]:
    """Turn CTC's targets, which follow one another in a selection, into its other form: a padded row for each."""
    if targets.ndim != 1 or others["log_probs"].ndim != 3 or any(map(paddings.of, (target_lengths, *others.values()))):
        refuse_use("ctc_loss")
    with paddings.handled():
        padding = paddings.required(targets, "ctc_loss")
        lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
        paddings.require(lengths.sum() == paddings.count(padding), "the targets' lengths are not their number in all")
        # A target that is longer than the input has no path, however long it is.
        width = min(len(targets), len(others["log_probs"]) + 1)
        places = lengths.cumsum(0) - lengths + torch.arange(width, device=targets.device)
        rows = targets[places.clamp(0, len(targets) - 1)]
        return {"targets": rows, "target_lengths": lengths.clamp(max=width).flatten()}
