"""Rewrites the torch functions that make a selection or are given one."""

from __future__ import annotations

import functools
import inspect
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.source import refuse
from trainhlo.capture.assumptions import SHAPE
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.numbers import Number
from trainhlo.features.selections import reductions
from trainhlo.features.selections.indexing import ADDING, SETTING, Indexing
from trainhlo.features.selections.padding import Lengths, Padding, Paddings, refuse_use
from trainhlo.features.selections.row_wise import row_wise

_FINDERS = {
    torch.nonzero,
    Tensor.nonzero,
    torch.argwhere,
    Tensor.argwhere,
    torch.where,
    torch.masked_select,
    Tensor.masked_select,
}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_GET_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_FACTORIES = {"zeros", "ones", "full", "empty", "rand", "randn", "randint", "arange"}
_FACTORIES |= {"new_zeros", "new_ones", "new_full", "new_empty", "expand", "repeat"}
_LOOKUPS = ("gather", "index_select")
_AUTOGRAD = ("backward", "grad", "register_hook", "retain_grad", "requires_grad_", "stride", "split", "chunk")


class Selections(Feature):
    """Picks the rule for each function."""

    def __init__(self, paddings: Paddings) -> None:
        self._paddings, self._tracer = paddings, paddings.tracer
        self._indexing = Indexing(paddings)

    def around_call(self) -> AbstractContextManager[None]:
        return per_thread.replaced(_size_replacements() if self._tracer.attempts.memory(Lengths).reach_the_step else [])

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        paddings = self._paddings
        if not paddings.views and function not in _FINDERS and function not in _INDEXERS:
            return NotImplemented
        leaves = tree.leaves((args, kwargs), of=(Tensor, Number))
        padded = [padding for leaf in leaves if (padding := paddings.of(leaf))]
        if padded and torch_private.is_in_custom_function():
            refuse_use("a custom autograd.Function")
        if padded and reductions.is_loss(function):
            return reductions.loss(paddings, run, function, args, kwargs)
        if inspect.isfunction(function) and function.__globals__ is vars(F):
            return NotImplemented  # the calls that it makes come here one by one
        with paddings.handled():
            if function in _INDEXERS:
                return self._indexing.index(
                    run, function, args[0], args[1] if type(args[1]) is tuple else args[1:2], *args[2:]
                )
            if function in _FINDERS and (function is not torch.where or len(leaves) == len(args) + len(kwargs) == 1):
                return self._find(run, function, leaves, kwargs)
            if getattr(function, "__name__", "") in _FACTORIES and any(map(paddings.bound_of, leaves)):
                return self._make(run, function, args, kwargs)
            return self._on_selection(run, function, args, kwargs, padded[0]) if padded else NotImplemented

    def _find(self, run: Run, function: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> Any:
        if not self._paddings.varies(tensors[-1]) or not tensors[-1].numel() or "out" in kwargs:
            return NotImplemented
        if function.__name__ == "masked_select":
            if any(map(self._paddings.of, tensors)):
                refuse_use("masked_select")
            x, mask = torch.broadcast_tensors(*tensors)
            return self._indexing.index(run, Tensor.__getitem__, x, (mask,))
        is_tuple = function is torch.where or kwargs.get("as_tuple")
        return self._paddings.columns(tensors[0]) if is_tuple else self._paddings.nonzero(tensors[0])

    def _on_selection(
        self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding
    ) -> Any:
        paddings, name = self._paddings, getattr(function, "__name__", "")
        first_padding = paddings.of(args[0]) if args else None
        if first_padding and (function == _GET_SHAPE or name in ("size", "numel", "nelement", "__len__")):
            return self._size(name, args[0], first_padding, *args[1:], **kwargs)
        if name in _AUTOGRAD and (name not in ("split", "chunk") or _dim(args, kwargs, 2) == padding.axis):
            refuse_use(f"{name}()")
        if (
            name in reductions.NAMES
            and args
            and (result := reductions.reduce(paddings, function, args, kwargs)) is not NotImplemented
        ):
            return result
        if not first_padding and name.removesuffix("_") in (*ADDING, *SETTING) and "reduce" not in kwargs:
            return self._indexing.scatter(run, name, args, kwargs, padding)
        if not first_padding and name.removesuffix("_") == "index_put":
            return self._indexing.put(run, name, *args, **kwargs)
        if (
            not first_padding
            and name.removesuffix("_") == "masked_scatter"
            and len(args) == 3
            and not paddings.of(args[1])
            and not padding.axis
        ):
            values = paddings.count(padding) * math.prod(args[2].shape[1:])
            paddings.require(
                args[1].expand_as(args[0]).sum() <= values, "the mask has more marks than there are values"
            )
            return run(function, *args[:2], args[2].clone())
        if first_padding and name in _LOOKUPS and len(args) == 3 and _dim(args, kwargs, 1) == first_padding.axis:
            args = (self._indexing.plain(args[0]), args[1], self._indexing.inside(args[2], first_padding))
        if (
            first_padding and first_padding.axis and function is F.linear
        ):  # which would flatten the padded axis with those before it
            moved = row_wise(self._paddings, run, torch.movedim, (args[0], first_padding.axis, 0), {})
            return row_wise(
                self._paddings,
                run,
                torch.movedim,
                (row_wise(self._paddings, run, function, (moved, *args[1:]), kwargs), 0, first_padding.axis),
                {},
            )
        if first_padding and name in ("view", "reshape"):
            return self._reshape(run, function, args, kwargs)
        if first_padding and name == "squeeze" and _dim(args, kwargs, 1, first_padding.axis) == first_padding.axis:
            paddings.require(
                paddings.count(first_padding) != 1, "squeeze() would drop the axis of a selection that has one row"
            )
        return row_wise(self._paddings, run, function, args, kwargs)

    def _size(self, name: str, x: Tensor, padding: Padding, dim: Any = None) -> Any:
        if name == "__len__" and padding.axis == 0:
            self._tracer.assumptions.before_value()
            refuse(SHAPE[0], "Use x.shape[0] in place of len(x).")
        shape = (*x.shape[: padding.axis], self._paddings.length(x, padding), *x.shape[padding.axis + 1 :])
        if name in ("numel", "nelement"):
            return math.prod(shape)
        return shape[0] if name == "__len__" else shape if dim is None else shape[dim]

    def _bounded(self, size: Any) -> Any:
        return bounded[1] if (bounded := self._paddings.bound_of(size)) else size

    def _reshape(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        sizes = tree.leaves((args[1:], kwargs), of=(int, Number))
        result = row_wise(self._paddings, run, function, *tree.map_leaves(self._bounded, (args, kwargs), of=Number))
        padding = self._paddings.of(result)
        if not sizes or not padding or (type(sizes[padding.axis]) is int and sizes[padding.axis] != -1):
            refuse_use("a reshape to fixed sizes")
        return result

    def _make(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Call a factory, such as `torch.zeros`, with a selection's length among its sizes."""
        paddings, name = self._paddings, function.__name__
        nested = [argument for argument in (*args, kwargs.get("size")) if isinstance(argument, (tuple, list))]
        sizes = nested[0] if nested else [argument for argument in args if not isinstance(argument, Tensor)]
        axes = [axis for axis, size in enumerate(sizes) if paddings.bound_of(size)]
        if len(axes) != 1 or (name == "arange" and len(sizes) > 1) or (name.startswith("rand") and axes[0]):
            refuse_use(f"{name}()")
        padding, bound = paddings.bound_of(sizes[axes[0]]) or refuse_use(name)
        if name in ("expand", "repeat") and paddings.of(args[0]):
            return row_wise(self._paddings, run, function, *tree.map_leaves(self._bounded, (args, kwargs), of=Number))
        args, kwargs = tree.map_leaves(self._bounded, (args, kwargs), of=Number)
        result = run(function, *args, **kwargs)
        if result.shape[axes[0]] != bound:
            refuse_use(f"{name}()")
        return paddings.repadded(result, padding._replace(axis=axes[0]))


def _unparsed(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tree.leaves((args, kwargs), of=Number):
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)
        return function(*args, **kwargs)

    return call


def _size_replacements() -> list[Replacement]:
    """List stand-ins for the functions that take sizes. PyTorch's parser would ask a `Number` for its value."""
    homes = ((Tensor if hasattr(Tensor, name) else torch, name) for name in (*_FACTORIES, "view", "reshape"))
    return [(home, name, _unparsed(getattr(home, name))) for home, name in homes]


def _dim(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, default: int = 0) -> Any:
    dim = kwargs.get("dim", args[position] if len(args) > position else default)
    return dim % args[0].ndim if isinstance(dim, int) else dim
