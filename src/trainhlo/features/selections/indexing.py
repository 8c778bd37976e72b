"""Reads and writes by masks that depend on data, and by indices that are selections."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainhlo.capture.feature import Run
from trainhlo.capture.numbers import Number
from trainhlo.features.selections.indices import axes_of, is_mask
from trainhlo.features.selections.padding import Padding, Paddings, refuse_use
from trainhlo.features.selections.row_wise import row_wise

ADDING, SETTING = ("index_add", "scatter_add"), ("index_copy", "index_fill", "scatter")


class Indexing:
    """Each method is called where padding is handled. `run(function, ...)` makes the call that it stands for."""

    def __init__(self, paddings: Paddings) -> None:
        self._paddings, self._tracer = paddings, paddings.tracer

    def inside(self, index: Any, padding: Padding) -> Tensor:
        """Return an index along a padded axis, counted from its beginning."""
        paddings, first_padding = self._paddings, self._paddings.of(index)
        index = self._tracer.tensor(index.node) if type(index) is Number else torch.as_tensor(index)
        index = torch.where(index < 0, index + paddings.count(padding), index)
        if not first_padding or first_padding.rows is not padding.rows:
            is_inside = (index >= 0) & (index < paddings.count(padding))
            paddings.require(
                (paddings.filled(is_inside, first_padding, True) if first_padding else is_inside).all(),
                "an index is past a selection's end",
            )
        return paddings.mark(index, first_padding) if first_padding else index

    def plain(self, x: Tensor) -> Tensor:
        """Return a selection as a plain tensor, for an index that reads its real rows only."""
        copy = x.clone()
        self._tracer.storage_of(copy).may_share[self._tracer.storage_of(x)] = lambda: refuse_use("a write to one row")
        return copy

    def index(self, run: Run, function: Any, x: Tensor, index: tuple[Any, ...], *value: Any) -> Any:
        """Do `x[index]` or, given a value, `x[index] = value`."""
        paddings = self._paddings
        tensors = [entry for entry in index if isinstance(entry, Tensor)]
        masks = [
            tensor
            for tensor in tensors
            if is_mask(tensor) and tensor.ndim and tensor.numel() and self._paddings.varies(tensor)
        ]
        first_padding = paddings.of(x)
        if not (masks or first_padding or any(map(paddings.of, (*tensors, *value)))):
            return NotImplemented
        if (
            value
            and len(tensors) == len(masks) == 1
            and (filled := self._fill(run, x, index, *value)) is not NotImplemented
        ):
            return filled
        items: list[Any] = []
        for item, axis in zip(index, axes_of(index, x.ndim), strict=True):
            if any(item is mask for mask in masks):
                if item.shape != x.shape[axis : axis + item.ndim]:
                    refuse_use("indexing by a mask")
                columns = paddings.columns(item)
                if first_padding and axis <= first_padding.axis < axis + item.ndim:
                    paddings.common([first_padding, paddings.required(item, "indexing by a mask")])
                    x, first_padding = x if value else self.plain(x), None
                items += columns
            elif (
                first_padding
                and axis == first_padding.axis
                and item is not None
                and item is not Ellipsis
                and not isinstance(item, slice)
            ):
                items.append(self.inside(item, first_padding))
                x, first_padding = x if value else self.plain(x), None
            else:
                items.append(item)
        padding = next(filter(None, map(paddings.of, items)), None)
        if not value:
            result = row_wise(self._paddings, run, function, (x, tuple(items)), {})
            return paddings.repadded(result, paddings.of(result) or padding) if padding else result
        if padding is None:
            return row_wise(self._paddings, run, function, (x, tuple(items), *value), {})
        return self._assign(run, x, tuple(items), value[0], padding)

    def _fill(self, run: Run, x: Tensor, index: tuple[Any, ...], value: Any) -> Any:
        """Do `x[mask] = value` without a selection, if the same value goes to each place."""
        mask = next(entry for entry in index if isinstance(entry, Tensor))
        trailing = x.ndim - mask.ndim - axes_of(index, x.ndim)[[entry is mask for entry in index].index(True)]
        shape = value.shape if isinstance(value, Tensor) else ()
        is_plain = all(entry is mask or entry is Ellipsis or isinstance(entry, slice) for entry in index)
        if (
            self._paddings.of(value)
            or not is_plain
            or any(size != 1 for size in shape[: max(len(shape) - trailing, 0)])
        ):
            return NotImplemented
        if not self._paddings.of(x):
            return run(Tensor.__setitem__, x, index, value) if not self._paddings.of(mask) else refuse_use("assignment")
        if len(index) > 1 or shape:
            refuse_use("assignment by a mask")
        marks = row_wise(self._paddings, run, Tensor.__getitem__, (mask, (..., *[None] * trailing)), {})
        row_wise(self._paddings, run, Tensor.masked_fill_, (x, marks, value), {})
        return None

    def _assign(self, run: Run, x: Tensor, index: tuple[Any, ...], value: Any, padding: Padding) -> None:
        """Do `x[index] = value`. The padding writes the first row again, which does no harm."""
        paddings = self._paddings
        if paddings.of(x):
            refuse_use("assignment")
        shown = row_wise(self._paddings, run, Tensor.__getitem__, (x.detach(), index), {})
        padding = paddings.required(shown, "assignment")
        if isinstance(value, Tensor):
            axis, first_padding = padding.axis - shown.ndim + value.ndim, paddings.of(value)
            if first_padding and (first_padding.axis != axis or value.shape[axis] != shown.shape[padding.axis]):
                refuse_use("assignment")
            if first_padding:
                value = paddings.repadded(value, paddings.common([first_padding, padding]))
            elif axis >= 0 and value.shape[axis] != 1:
                rows = value.shape[axis]
                paddings.require(
                    paddings.count(padding) == rows, f"the mask does not have {rows} marks, one for each row"
                )
                first = [
                    x.narrow(first_padding.axis, 0, rows) if (first_padding := paddings.of(x)) else x for x in index
                ]
                return run(Tensor.__setitem__, x, tuple(first), value)
            else:
                value = paddings.repadded(value.expand(shown.shape), padding)
        written = x.clone()
        run(Tensor.__setitem__, written, index, value)
        x.copy_(torch.where(paddings.has_rows(padding), written, x))

    def put(self, run: Run, name: str, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
        paddings, target = self._paddings, x if name.endswith("_") else x.clone()
        if not accumulate:
            self.index(run, Tensor.__setitem__, target, tuple(indices), values)
            return target
        shown = self.index(run, Tensor.__getitem__, x.detach(), tuple(indices))
        if any(map(is_mask, indices)) or shown is NotImplemented:
            refuse_use(name)
        padding = paddings.required(shown, name)
        addends = row_wise(paddings, run, torch.add, (paddings.mark(torch.zeros_like(shown), padding), values), {})
        return target.index_put_(tuple(indices), paddings.filled(addends, padding, 0), True)

    def scatter(self, run: Run, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Tensor:
        """Do `index_add` or one of its kin, from a selection into a plain tensor."""
        paddings, stem = self._paddings, name.removesuffix("_")
        x, *operands = (
            *args,
            *(kwargs[key] for key in ("input", "dim", "index", "source", "src", "value") if key in kwargs),
        )
        dim, index, source = operands
        options = {key: value for key, value in kwargs.items() if key == "alpha"}
        operand_paddings = [
            paddings.required(tensor, name) for tensor in (index, source) if isinstance(tensor, Tensor) and tensor.ndim
        ]
        if operand_paddings[-1].axis != (dim % x.ndim if len(operand_paddings) > 1 or stem == "scatter" else 0) or (
            stem == "scatter" and operand_paddings[0].axis != operand_paddings[-1].axis
        ):
            refuse_use(name)
        paddings.common(operand_paddings)
        if stem in ADDING:
            return run(
                getattr(Tensor, name), x, dim, index, paddings.filled(source, operand_paddings[-1], False), **options
            )
        source = paddings.repadded(source, operand_paddings[-1]) if len(operand_paddings) > 1 else source
        result = torch.where(paddings.has_rows(padding), run(getattr(Tensor, stem), x, dim, index, source), x)
        return result if name == stem else x.copy_(result)
