"""Gives `bincount` the fixed length that its `minlength` asks for."""

from typing import Any

import torch
from torch import Tensor

from trainhlo.capture.feature import Feature, Run
from trainhlo.features.selections.padding import Paddings


class Counts(Feature):
    """A larger value would make the result longer in eager PyTorch, so the program has a check for it."""

    def __init__(self, paddings: Paddings) -> None:
        self._paddings = paddings

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function not in (torch.bincount, Tensor.bincount):
            return NotImplemented
        named = dict(zip(("input", "weights", "minlength"), args, strict=False)) | kwargs
        values, weights, length = named["input"], named.get("weights"), named.get("minlength", 0)
        is_valid = values.ndim == 1 and not values.is_floating_point() and values.dtype is not torch.bool
        if type(length) is not int or length < 1 or not is_valid or not self._paddings.varies(values):
            return NotImplemented
        values = run(Tensor.long, values)
        with self._paddings.handled():
            fits = ((values >= 0) & (values < length)).all()
            self._paddings.require(fits, f"bincount is given a value that is negative, or not below minlength={length}")
        if weights is None:
            weights = run(torch.ones_like, values)
        elif weights.dtype is not torch.float32:
            weights = run(Tensor.double, weights)
        zeros = torch.zeros(length, dtype=weights.dtype, device=values.device)
        return run(Tensor.index_add, zeros, 0, values, weights)
