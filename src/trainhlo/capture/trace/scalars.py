"""Traces Python numbers that are known only when the program runs: hyper-parameters and the results of `item()`."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import INPUT, Meta, Node, SymbolicNumber
from trainhlo.capture.trace.assumptions import BRANCH, PRINT, Reason
from trainhlo.capture.trace.dispatch_mode import Tracer

aten = torch.ops.aten


def _kind(number: Any) -> torch.dtype:
    if type(number) is Number:
        return number.dtype
    if isinstance(number, bool):
        return torch.bool
    return torch.int64 if isinstance(number, numbers.Integral) else torch.float32


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _apply(op: Any, python: Callable[..., Any], *operands: Any, gives: str = "same", **kwargs: Any) -> Any:
    """Record `op` on numbers; `python` is the same function for plain ones. `gives` is "same", "float" or "bool"."""
    if not all(map(_is_number, operands)):
        return NotImplemented
    operands = tuple(each.item() if isinstance(each, np.generic) else each for each in operands)
    tracer = next(each.tracer for each in operands if type(each) is Number)
    kinds = {_kind(each) for each in operands}
    is_float = gives == "float" or torch.float32 in kinds
    is_double = any(each.is_double for each in operands if type(each) is Number)
    is_wide = torch.float64 in kinds or (is_float and is_double)
    dtype = torch.float64 if is_wide else torch.float32 if is_float else torch.int64
    graph = tracer.position.located_graph()
    nodes = tuple(
        graph.cast(each.node, dtype) if type(each) is Number else graph.full(each, Meta((), dtype)) for each in operands
    )
    known = [each.known if type(each) is Number else each for each in operands]
    node = graph.add(op, nodes, Meta((), torch.bool if gives == "bool" else dtype), kwargs)
    return Number(tracer, node, None if None in known else python(*known), is_double)


def _binary(op: Any, python: Callable[..., Any], **options: Any) -> tuple[Any, Any]:
    return (
        lambda self, other: _apply(op, python, self, other, **options),
        lambda self, other: _apply(op, python, other, self, **options),
    )


def _comparison(op: Any, python: Callable[..., Any]) -> Any:
    def compare(self: Number, other: Any) -> Any:
        # `weight_decay != 0` only asks whether a feature is on, and holds for every other value that it may get.
        asks_if_on = python in (operator.eq, operator.ne, operator.gt, operator.le)
        if asks_if_on and type(other) in (int, float) and other == 0 and self.assume_nonzero():
            return python(self.known, 0)
        return _apply(op, python, self, other, gives="bool")

    return compare


class Number(SymbolicNumber):
    """A node that passes for a Python float, int or bool, so that optimizers can run their ordinary code.

    Arithmetic on it is recorded. Asking for its value pins the inputs behind it, or is refused.
    """

    shape = ()
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, node: Node, known: float | None = None, is_double: bool = False) -> None:
        self.tracer, self.dtype = tracer, node.meta.dtype
        self.is_double = is_double  # whether arithmetic on it is done in float64, as Python's is
        self.known = known  # its exact value at export, if it follows from hyper-parameters alone
        self._node, self._call = node, tracer.position.call_number

    @property
    def node(self) -> Node:
        return (
            self._node
            if self._call == self.tracer.position.call_number
            else self.tracer.earlier_values.read(self._node, self)
        )

    @property
    def raw_node(self) -> Node:
        return self._node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool if self.dtype is torch.bool else float if self.dtype.is_floating_point else int

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        # Having this lets a Number through torch's argument parser, to `FunctionMode`.
        return NotImplemented

    def value(self, reason: Reason = BRANCH) -> Any:
        """Return the plain number at export, which pins the inputs that it is computed from."""
        found = self.tracer.assumptions.value(self.node, reason)
        with torch_private.without_modes():
            return found.item() if self.known is None else self.known

    def assume_nonzero(self) -> bool:
        """Return whether this is a positive hyper-parameter. If so, the program assumes that it never becomes 0."""
        if self.known is None or self.known <= 0 or self.node.target != INPUT:
            return False
        self.tracer.assumptions.assume_nonzero(self.node)
        return True

    __add__, __radd__ = _binary(aten.add.Tensor, operator.add, alpha=1)
    __sub__, __rsub__ = _binary(aten.sub.Tensor, operator.sub, alpha=1)
    __mul__, __rmul__ = _binary(aten.mul.Tensor, operator.mul)
    __truediv__, __rtruediv__ = _binary(aten.div.Tensor, operator.truediv, gives="float")
    __floordiv__, __rfloordiv__ = _binary(aten.div.Tensor_mode, operator.floordiv, rounding_mode="floor")
    __mod__, __rmod__ = _binary(aten.remainder.Tensor, operator.mod)
    __rpow__ = _binary(aten.pow.Tensor_Tensor, operator.pow, gives="float")[1]
    __eq__ = _comparison(aten.eq.Tensor, operator.eq)
    __ne__ = _comparison(aten.ne.Tensor, operator.ne)
    __lt__ = _comparison(aten.lt.Tensor, operator.lt)
    __le__ = _comparison(aten.le.Tensor, operator.le)
    __gt__ = _comparison(aten.gt.Tensor, operator.gt)
    __ge__ = _comparison(aten.ge.Tensor, operator.ge)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is float and exponent == 0.5:
            return _apply(aten.sqrt.default, math.sqrt, self, gives="float")
        stays_whole = type(exponent) is int and exponent >= 0
        return _apply(aten.pow.Tensor_Tensor, operator.pow, self, exponent, gives="same" if stays_whole else "float")

    def __neg__(self) -> Any:
        return _apply(aten.neg.default, operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _apply(aten.abs.default, abs, self)

    def __bool__(self) -> bool:
        return self.assume_nonzero() or bool(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __int__(self) -> int:
        return int(self.value())

    def __index__(self) -> int:
        return operator.index(self.value())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value(), digits)

    def __hash__(self) -> int:
        return hash(self.value())

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __format__(self, spec: str) -> str:
        if not self.tracer.position.is_tracing:
            return "<a number that the program computes>"
        return format(self.value(PRINT) if self.known is None else self.known, spec)

    def __repr__(self) -> str:
        return format(self)


def item(tracer: Tracer, tensor: torch.Tensor) -> Any:
    """Return what `tensor.item()` gives while a step is traced: a `Number`, or a plain number for a constant."""
    node = tracer.node(tensor)
    # A step count is a constant in the first step only, and both steps must give the same ops.
    if node.is_constant and not tracer.position.optimizer_depth:
        with torch_private.without_modes():
            return tracer.assumptions.value(node).item()
    dtype = node.meta.dtype
    if dtype not in (torch.bool, torch.float64):
        dtype = torch.float32 if dtype.is_floating_point else torch.int64
    graph = tracer.position.located_graph()
    # An optimizer's count is exact in float32, and its bias correction must not need float64 of every chip.
    is_double = not (tracer.position.optimizer_depth and _is_count(node))
    return Number(tracer, graph.cast(graph.reshape(node, ()), dtype), is_double=is_double)


def _is_count(node: Node) -> bool:
    """Return whether a node is a constant or an input, plus constants."""
    while not node.is_constant and node.target in (aten.add.Tensor, aten.add.Scalar, aten._to_copy.default):
        node, *others = sorted(node.operands, key=lambda operand: operand.is_constant)
        if not all(other.is_constant for other in others):
            return False
    return node.is_constant or node.target == INPUT


def _when_recorded(
    original: Any, recorded: Callable[..., Any], kinds: tuple[type, ...] = (Number,)
) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and any(issubclass(type(arg), kinds) for arg in args):
            result = recorded(*args)
            if result is not NotImplemented:
                return result
        return original(*args, **kwargs)

    return replacement


def _extreme(tracer: Tracer, op: Any, python: Any) -> Callable[..., Any]:
    def of_two(best: Any, other: Any) -> Any:
        tensors = [each for each in (best, other) if isinstance(each, torch.Tensor)]
        if tensors and all(each.numel() == 1 and each.is_floating_point() for each in tensors):
            chosen = torch.where(other > best if python is max else other < best, other, best)
            tracer.choices.mark(chosen)
            return chosen
        if not tensors and Number in (type(best), type(other)):
            return _apply(op, python, best, other)
        return python(best, other)

    return _when_recorded(
        python, lambda *args: functools.reduce(of_two, args) if args[1:] else NotImplemented, (Number, torch.Tensor)
    )


def _elementary(name: str) -> Callable[..., Any]:
    original, op = getattr(math, name), getattr(aten, name).default
    return _when_recorded(original, lambda x, *more: NotImplemented if more else _apply(op, original, x, gives="float"))


# C functions cannot be overloaded, so these stand in for them while a step is traced.
MATH = {
    name: _elementary(name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "cos", "sin", "tanh")
}
MATH["pow"] = _when_recorded(math.pow, lambda base, exponent: (base * 1.0) ** exponent)


def extremes(tracer: Tracer) -> dict[str, Any]:
    """Return the stand-ins for the built-in `min` and `max`, which would branch on a tensor or a `Number`."""
    return {"min": _extreme(tracer, aten.minimum.default, min), "max": _extreme(tracer, aten.maximum.default, max)}
