"""Traces Python numbers that are known only when the program runs: hyper-parameters, counters, results of `item()`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import BOOLEAN, COLLECTIVES, INPUT, Graph, Meta, Node, SymbolicNumber, ancestors
from trainhlo.aten.source import refuse
from trainhlo.capture.assumptions import REPORT, VALUE, Reason
from trainhlo.capture.checks import Errors
from trainhlo.capture.tracer import Tracer
from trainhlo.objects.calls import unreported
from trainhlo.objects.entries import is_number

aten = torch.ops.aten

_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
# Python raises where these give NaN or infinity.
_PARTIAL: dict[Any, Errors] = {
    **dict.fromkeys((math.sqrt, math.log, math.log1p, math.log2, math.log10, math.asin, math.acos), (ValueError,)),
    **dict.fromkeys((math.exp, math.expm1, math.sinh, math.cosh), (OverflowError,)),
    operator.pow: (OverflowError, ZeroDivisionError),
}
_GROWING = (operator.add, operator.sub, operator.mul, operator.pow)
NARROW = "the step counts in a NumPy integer of 8 or 16 bits, which wraps around", "Use a Python int, or a tensor."
_SMALL_STEP = 2**32  # to pass 64 bits by adding less, a run would need billions of steps


def _kind(number: Any) -> torch.dtype:
    if type(number) is Number:
        return number.dtype
    if isinstance(number, bool):
        return torch.bool
    return torch.int64 if isinstance(number, numbers.Integral) else torch.float32


def types_of(number: Any) -> set[type]:
    return number.types if type(number) is Number else {type(_from_numpy(number))}


def _from_numpy(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _common_dtype(operands: Sequence[Any], is_double: bool, is_float: bool = False) -> torch.dtype:
    kinds = set(map(_kind, operands))
    is_float |= torch.float32 in kinds
    return (
        torch.float64
        if torch.float64 in kinds or (is_float and is_double)
        else torch.float32
        if is_float
        else torch.int64
    )


def _node(graph: Graph, number: Any, dtype: torch.dtype) -> Node:
    return graph.cast(number.node, dtype) if type(number) is Number else graph.full(number, Meta((), dtype))


def apply(op: Any, python: Callable[..., Any], *operands: Any, gives: str = "same", **kwargs: Any) -> Any:
    """Record `op` on numbers; `python` is the same function for plain ones. `gives` is "same", "float" or "bool"."""
    if not all(isinstance(operand, (numbers.Real, np.bool_)) for operand in operands):
        return NotImplemented
    is_numpy = any(isinstance(operand, np.generic) or getattr(operand, "is_numpy", False) for operand in operands)
    if gives == "same" and any(isinstance(operand, np.integer) and operand.itemsize < 4 for operand in operands):
        refuse(*NARROW)
    operands = tuple(map(_from_numpy, operands))
    tracer = next(operand.tracer for operand in operands if type(operand) is Number)
    is_double = any(operand.is_double for operand in operands if type(operand) is Number)
    dtype = _common_dtype(operands, is_double, gives == "float")
    graph = tracer.position.located_graph()
    if dtype is torch.int64 and any(type(operand) is int and not -(2**63) <= operand < 2**63 for operand in operands):
        refuse("the step computes with an integer that needs more than 64 bits", "Keep it below 2**63.")
    nodes = tuple(_node(graph, operand, dtype) for operand in operands)
    known = [operand.known if type(operand) is Number else operand for operand in operands]
    node = graph.add(op, nodes, Meta((), torch.bool if gives == "bool" else dtype), kwargs)
    result = Number(tracer, node, None if None in known else python(*known), is_double)
    result.is_numpy = is_numpy
    may_be_whole = all(types_of(operand) & {int, bool} for operand in operands)
    if may_be_whole and dtype.is_floating_point and gives == "same":
        result.may_be(int, like=operands)
    if result.known is None and not is_numpy:
        _check_as_python(python, operands, nodes, result)
    return result


def _check_as_python(python: Any, operands: Sequence[Any], nodes: Sequence[Node], result: Number) -> None:
    """Add a check where Python raises and a program gives NaN or infinity. An optimizer's own counts need none."""
    graph, checks = result.tracer.graph, result.tracer.checks
    if python in _DIVISIONS and getattr(operands[1], "is_double", False):
        checks.require(graph.truth(nodes[1]), "a number is divided by zero", (ZeroDivisionError,))
    if not result.is_double:
        return
    if isinstance(result, float) and python in _PARTIAL and (python is not operator.pow or _may_leave_reals(*operands)):
        are_finite = graph.all_of((_is_below(graph, node, math.inf), True) for node in nodes if not node.is_constant)
        holds = graph.select(are_finite, _is_below(graph, result.node, math.inf), graph.full(True, BOOLEAN))
        checks.require(holds, f"{python.__name__} is given a number outside its domain, or overflows", _PARTIAL[python])
    elif result.dtype is torch.int64 and python in _GROWING and _may_grow_fast(python, operands):
        estimates = tuple(graph.cast(node, torch.float32) for node in nodes)
        estimate = graph.add(result.raw_node.target, estimates, estimates[0].meta, result.raw_node.kwargs)
        checks.require(_is_below(graph, estimate, 2.0**63 - 2.0**47), "an integer passes 64 bits", ())
    elif python is operator.mod and type(operands[0]) is Number and len(operands[0].types) > 1:
        checks.require(_is_below(graph, nodes[0], 2.0**53), "a power is too large for its remainder to be exact", ())


def _may_grow_fast(python: Any, operands: Sequence[Any]) -> bool:
    limit = _SMALL_STEP if python in (operator.add, operator.sub) else 1
    return not any(
        isinstance(operand, bool) or (type(operand) is int and abs(operand) <= limit) for operand in operands
    )


def _may_leave_reals(base: Any, exponent: Any) -> bool:
    is_decay = type(base) is float and 0 < base <= 1
    return not is_decay and not (type(exponent) is int and exponent >= 0)


def _is_below(graph: Graph, node: Node, limit: float) -> Node:
    return graph.add(aten.lt.Scalar, (graph.add(aten.abs.default, (node,), node.meta), limit), BOOLEAN)


def _bitwise(op: Any, python: Callable[..., Any]) -> Callable[..., Any]:
    def combine(self: Number, other: Any) -> Any:
        result = apply(op, python, self, other)
        return result != 0 if isinstance(self, bool) and isinstance(other, bool) else result

    return combine


def _rounding(op: Any, python: Callable[..., Any]) -> Callable[..., Any]:
    def to_integer(self: Number) -> Any:
        if self.is_fixed:
            return python(self.value())
        rounded = apply(op, python, self) if isinstance(self, float) else self
        if rounded is not self and self.is_double:
            is_finite, fits = (_is_below(self.tracer.graph, self.node, limit) for limit in (math.inf, 2.0**63))
            holds = is_finite if self.tracer.checks.may_be_caught((ValueError, OverflowError)) else fits
            cause = "NaN, infinity or a number beyond 64 bits is made an int"
            self.tracer.checks.require(holds, cause, (ValueError, OverflowError))
        return Number(self.tracer, self.tracer.graph.cast(rounded.node, torch.int64), None, self.is_double)

    return to_integer


def _binary(op: Any, python: Callable[..., Any], **options: Any) -> tuple[Any, Any]:
    return (
        lambda self, other: apply(op, python, self, other, **options),
        lambda self, other: apply(op, python, other, self, **options),
    )


def _comparison(op: Any, python: Callable[..., Any]) -> Any:
    def compare(self: Number, other: Any) -> Any:
        # `weight_decay != 0` only asks whether a feature is on, and holds for every other value that it may get.
        asks_if_on = python in (operator.eq, operator.ne, operator.gt, operator.le)
        if asks_if_on and type(other) in (int, float) and other == 0 and self.assume_nonzero():
            return python(self.known, 0)
        if type(other) is Number and other.raw_node is self.raw_node and not isinstance(self, float):
            return python(0, 0)  # as when two shapes have the length of one selection
        return apply(op, python, self, other, gives="bool")

    return compare


class Number(SymbolicNumber):
    """A node that passes for a Python float, int or bool, so that optimizers can run their ordinary code.

    Arithmetic on it is recorded. Asking for its value pins the inputs behind it, branches, or is refused.
    """

    shape = ()
    is_numpy = False  # whether it would be NumPy's, whose arithmetic never raises

    def __init__(self, tracer: Tracer, node: Node, known: float | None = None, is_double: bool = False) -> None:
        self.tracer, self.dtype = tracer, node.meta.dtype
        self.is_double = is_double  # whether arithmetic on it is done in float64, as Python's is
        self.known = known  # its exact value at export, if it follows from hyper-parameters alone
        self._node, self._call = node, tracer.position.call_number
        self.types = {self.__class__}  # those that the real number has on some path or in some call
        self.give_up: Callable[[], NoReturn] | None = None  # has the paths traced apart, if it has a type for each
        self.may_be()

    def may_be(self, *types: type, like: Iterable[Any] = ()) -> None:
        """Take note of further types that the real number may have, which come from the numbers `like`."""
        self.types = self.types.union(types)
        self.give_up = next(
            (source.give_up for source in like if type(source) is Number and source.give_up), self.give_up
        )
        for feature in self.tracer.features if self.tracer.position.is_tracing else ():
            feature.after_number(self)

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
        if len(getattr(self, "types", ())) > 1 and self.tracer.position.is_in_step() and _python_asks(sys._getframe(1)):
            self.doubt_type()
        return bool if self.dtype is torch.bool else float if self.dtype.is_floating_point else int

    def doubt_type(self) -> NoReturn:
        """Stop, since the step depends on which of its `types` this number has."""
        if self.give_up:
            self.give_up()
        kinds = " or ".join(sorted(kind.__name__ for kind in self.types))
        refuse(
            f"the step asks for the type of a number that is {kinds}, depending on the call",
            "Give it one type throughout, as in `total = 0.0`, and keep a flag for the first call.",
        )

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        # Having this lets a Number through torch's argument parser, to `FunctionMode`.
        return NotImplemented

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if threading.get_ident() != self.tracer.position.thread:
            return getattr(function, method)(
                *(+operand if type(operand) is Number else operand for operand in operands), **options
            )
        if method == "__call__" and not options and function.__name__ in _UFUNCS and all(map(is_number, operands)):
            return _UFUNCS[function.__name__](*map(_as_numpys, operands))
        return getattr(function, method)(*_values(operands), **options)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with contextlib.suppress(KeyError, TypeError):
            if is_number(args[0]):
                return _ARRAY_FUNCTIONS[function](*args, **kwargs)
        return function(*_values(args), **_values(kwargs))

    @property
    def is_fixed(self) -> bool:
        return self.tracer.assumptions.is_fixed(self.node)

    def value(self, reason: Reason = VALUE) -> Any:
        """Return the plain number at export, which pins the inputs that it is computed from."""
        tensor = self.tracer.assumptions.value(self.node, reason)
        with torch_private.without_modes():
            return tensor.item() if self.known is None else self.known

    @functools.cached_property
    def example(self) -> Any:
        """Its value in a call on the example batch, or 0 if that cannot be had. This assumes nothing of the program."""
        with contextlib.suppress(Exception), torch.no_grad():
            if self.known is None and not any(node.target in COLLECTIVES for node in ancestors([self._node])):
                return evaluate(self._node, self.tracer.assumptions.examples).item()
        return self.known or self.__class__()

    def assume_nonzero(self) -> bool:
        """Return whether this is a positive hyper-parameter. If so, the program assumes that it never becomes 0."""
        if self.known is None or self.known <= 0 or self.node.target != INPUT:
            return False
        self.tracer.assumptions.nonzero.add(self.node)
        return True

    __add__, __radd__ = _binary(aten.add.Tensor, operator.add, alpha=1)
    __sub__, __rsub__ = _binary(aten.sub.Tensor, operator.sub, alpha=1)
    __mul__, __rmul__ = _binary(aten.mul.Tensor, operator.mul)
    __truediv__, __rtruediv__ = _binary(aten.div.Tensor, operator.truediv, gives="float")
    __floordiv__, __rfloordiv__ = _binary(aten.div.Tensor_mode, operator.floordiv, rounding_mode="floor")
    __mod__, __rmod__ = _binary(aten.remainder.Tensor, operator.mod)
    __eq__ = _comparison(aten.eq.Tensor, operator.eq)
    __ne__ = _comparison(aten.ne.Tensor, operator.ne)
    __lt__ = _comparison(aten.lt.Tensor, operator.lt)
    __le__ = _comparison(aten.le.Tensor, operator.le)
    __gt__ = _comparison(aten.gt.Tensor, operator.gt)
    __ge__ = _comparison(aten.ge.Tensor, operator.ge)

    __and__ = __rand__ = _bitwise(aten.bitwise_and.Tensor, operator.and_)
    __or__ = __ror__ = _bitwise(aten.bitwise_or.Tensor, operator.or_)
    __xor__ = __rxor__ = _bitwise(aten.bitwise_xor.Tensor, operator.xor)
    __floor__ = _rounding(aten.floor.default, math.floor)
    __ceil__ = _rounding(aten.ceil.default, math.ceil)
    __trunc__ = _rounding(aten.trunc.default, math.trunc)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __lshift__(self, places: Any) -> Any:
        return self * _power_of_two(places)

    def __rlshift__(self, number: Any) -> Any:
        return number * _power_of_two(self)

    def __rshift__(self, places: Any) -> Any:
        return _shifted_right(self, places)

    def __rrshift__(self, number: Any) -> Any:
        return _shifted_right(number, self)

    def __invert__(self) -> Any:
        return -self - 1

    def __rpow__(self, base: Any) -> Any:
        power = apply(aten.pow.Tensor_Tensor, operator.pow, base, self, gives="float")
        if type(power) is Number and isinstance(base, int) and not isinstance(self, float):
            power.may_be(int)  # unless the exponent is negative
        return power

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is Number:
            return exponent.__rpow__(self)
        if type(exponent) is float and exponent == 0.5:
            return apply(aten.sqrt.default, math.sqrt, self, gives="float")
        stays_whole = type(exponent) is int and exponent >= 0
        return apply(aten.pow.Tensor_Tensor, operator.pow, self, exponent, gives="same" if stays_whole else "float")

    def __neg__(self) -> Any:
        return apply(aten.neg.default, operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply(aten.abs.default, abs, self)

    def __bool__(self) -> bool:
        if self.known is not None:
            if self.assume_nonzero():
                return True
            self.tracer.assumptions.before_value(self.node)
            return bool(self.value())
        return self.tracer.assumptions.truth(self.node)

    def __float__(self) -> float:
        self.tracer.assumptions.before_value(self.node)
        return float(self.value())

    def __int__(self) -> int:
        self.tracer.assumptions.before_value(self.node)
        return int(self.value())

    def __index__(self) -> int:
        return operator.index(self.value())

    def __round__(self, digits: int | None = None) -> Any:
        if self.is_fixed:
            return round(self.value(), digits)
        if digits is None:
            return _rounding(aten.round.default, round)(self)
        return apply(aten.round.default, round, self * 10**digits, gives="float") / 10**digits

    def __hash__(self) -> int:
        self.tracer.assumptions.before_value(self.node)
        return hash(self.value())

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.value(REPORT),)

    def __format__(self, spec: str) -> str:
        if not self.tracer.position.is_tracing:
            return "<a number that the program computes>"
        return format(self.value(REPORT) if self.known is None else self.known, spec)

    def __repr__(self) -> str:
        return format(self)


def _python_asks(frame: FrameType) -> bool:
    """Return whether the standard library looks at a type, as `singledispatch` does. Other code is rewritten for it."""
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return module != "abc" and module in sys.stdlib_module_names


def _power_of_two(places: Any) -> Any:
    if type(places) is not Number:
        return 1 << places
    checks = places.tracer.checks
    checks.require((places >= 0).node, "a shift is negative", (ValueError,))
    checks.require((places < 63).node, "an integer passes 64 bits", ())
    return apply(aten.bitwise_left_shift.Tensor, operator.lshift, 1, places)


def _shifted_right(number: Any, places: Any) -> Any:
    if type(places) is Number:
        places.tracer.checks.require((places >= 0).node, "a shift is negative", (ValueError,))
    return apply(aten.bitwise_right_shift.Tensor, operator.rshift, number, extreme(min, places, 63))


def _plain_elsewhere(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method, so that a thread which watches the step's objects finds a plain number's behaviour there."""

    @functools.wraps(method)
    def either(self: Number, *args: Any) -> Any:
        position = self.tracer.position
        if threading.get_ident() == position.thread:
            return unreported(method, self, *args)
        position.has_visitor = True
        plain, *others = (operand.example if type(operand) is Number else operand for operand in (self, *args))
        # An int leaves arithmetic with a float to that float.
        plain = float(plain) if any(type(other) is float for other in others) else plain
        return getattr(plain, name)(*others)

    return either


for _name, _method in list(vars(Number).items()):
    if hasattr(int, _name) and inspect.isfunction(_method) and _name not in ("__init__", "__reduce_ex__"):
        setattr(Number, _name, _plain_elsewhere(_name, _method))


def _as_numpys(number: Any) -> Any:
    if type(number) is not Number:
        return _from_numpy(number)
    twin = Number(number.tracer, number.node, number.known, number.is_double)
    twin.is_numpy = True
    return twin


def _values(nested: Any) -> Any:
    return tree.map_leaves(lambda number: number.value(), nested, of=Number)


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


def select(tracer: Tracer, condition: Node, if_true: Any, if_false: Any) -> Number:
    """Return one of two numbers, by a boolean scalar."""
    graph, sides = tracer.position.located_graph(), [_from_numpy(side) for side in (if_true, if_false)]
    traced = [side for side in sides if type(side) is Number]
    is_double = not traced or any(side.is_double for side in traced)
    dtype = torch.bool if set(map(_kind, sides)) == {torch.bool} else _common_dtype(sides, is_double)
    selected = Number(tracer, graph.select(condition, *(_node(graph, side, dtype) for side in sides)), None, is_double)
    selected.may_be(*types_of(if_true), *types_of(if_false), like=sides)
    return selected


def extreme(python: Any, best: Any, other: Any) -> Any:
    """Do what the built-in `min` or `max` does with two numbers. Beside NaN, that is to keep the first."""
    if Number not in (type(best), type(other)):
        return python(best, other)
    if not any(isinstance(side, (float, np.floating)) for side in (best, other)):
        result = apply(aten.maximum.default if python is max else aten.minimum.default, python, best, other)
        return result != 0 if isinstance(best, bool) and isinstance(other, bool) else result
    op, compare = (aten.gt.Tensor, operator.gt) if python is max else (aten.lt.Tensor, operator.lt)
    wins = apply(op, compare, other, best, gives="bool")
    result = select(wins.tracer, wins.node, other, best)
    if wins.known is not None:
        result.known = python(side.known if type(side) is Number else side for side in (best, other))
    return result


def _elementary(name: str) -> Callable[..., Any]:
    op, python = getattr(aten, name).default, getattr(math, name)
    return lambda x, *more: NotImplemented if more else apply(op, python, x, gives="float")


_NATURAL_LOGARITHM = _elementary("log")


def _logarithm(x: Any, base: Any = None) -> Any:
    if base is not None:
        return _logarithm(x) / _logarithm(base)
    return _NATURAL_LOGARITHM(x) if type(x) is Number else math.log(x)


_ELEMENTARY: tuple[str, ...] = (
    "sqrt",
    "exp",
    "expm1",
    "log1p",
    "log2",
    "log10",
    "cos",
    "sin",
    "tan",
    "tanh",
    "atan",
    "erf",
)
_ELEMENTARY += ("asin", "acos", "sinh", "cosh")
# Functions of `math` and NumPy by name, for arguments of which at least one is a `Number`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _elementary(name) for name in _ELEMENTARY},
    "log": _logarithm,
    "pow": lambda base, exponent: (base * 1.0) ** exponent,
    "fabs": lambda x: abs(x) * 1.0,
    "isnan": lambda x: apply(aten.ne.Tensor, operator.ne, x, x, gives="bool"),
    "isinf": lambda x: abs(x * 1.0) == math.inf,
    "isfinite": lambda x: abs(x * 1.0) < math.inf,
}
_UFUNCS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    **{name: getattr(operator, short) for name, short in (("add", "add"), ("subtract", "sub"), ("multiply", "mul"))},
    **{"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow},
    **{"less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge},
    **{"equal": operator.eq, "not_equal": operator.ne, "absolute": abs, "negative": operator.neg},
    "arctan": FUNCTIONS["atan"],
    "square": lambda x: x * x,
    "floor": functools.partial(apply, aten.floor.default, np.floor, gives="float"),
    "ceil": functools.partial(apply, aten.ceil.default, np.ceil, gives="float"),
    "rint": functools.partial(apply, aten.round.default, np.rint, gives="float"),
    "minimum": functools.partial(apply, aten.minimum.default, min),
    "maximum": functools.partial(apply, aten.maximum.default, max),
}


def _clip(x: Any, a_min: Any, a_max: Any) -> Any:
    x = x if a_min is None else np.maximum(x, a_min)
    return x if a_max is None else np.minimum(x, a_max)


def _interpolate(x: Any, xp: Sequence[float], fp: Sequence[float]) -> Any:
    segments = zip(itertools.pairwise(xp), itertools.pairwise(fp), strict=True)
    rises = ((high - low) * (_clip((x - a) / (b - a), 0, 1) if b > a else x >= a) for (a, b), (low, high) in segments)
    return sum(rises, fp[0] * 1.0)


_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {np.clip: _clip, np.interp: _interpolate}
