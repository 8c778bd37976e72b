"""Stands in for the built-in functions that would need a traced number's value, or could tell it from a real one."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from trainhlo.aten import torch_private
from trainhlo.capture import clock
from trainhlo.capture.numbers import FUNCTIONS, Number, extreme, types_of
from trainhlo.features.rewriting.joined import JoinedTensors
from trainhlo.objects.entries import is_number

Function = Callable[..., Any]


class StandIns:
    """Each does what its original does, unless it is given a traced or a joined value."""

    def __init__(self, joined: JoinedTensors) -> None:
        self._joined = joined
        self.of_tensors: Callable[[Any, Any, Any], Any] = lambda python, *pair: python(pair)  # for `min` and `max`
        table: dict[Any, Function] = {
            **{getattr(math, name): _from_math(name) for name in FUNCTIONS if hasattr(math, name)},
            **clock.STAND_INS,
            float: _conversion(float, lambda number: number * 1.0),
            int: _conversion(int, math.trunc),
            len: _length,
            **{python: functools.partial(self._extreme, python) for python in (min, max)},
            **{python: functools.partial(self._ask, python) for python in (isinstance, hasattr, torch.is_tensor)},
            type: self._type,
            getattr: self._getattr,
            id: self._id,
            operator.is_: self.is_same,
            operator.is_not: self.is_other,
            **{python: self._passing_on(python) for python in _TAKE_FUNCTIONS},
        }
        self._table = {id(original): stand_in for original, stand_in in table.items()}

    def add(self, original: Any, stand_in: Function) -> None:
        self._table[id(original)] = stand_in

    def of(self, function: Any) -> Any:
        """Return what to call in place of a function. That goes by the object, whatever its name in the code."""
        if type(function) is functools.partial and id(function.func) in self._table:
            return functools.partial(self.of(function.func), *function.args, **function.keywords)
        return self._table.get(id(function), function)

    def _passing_on(self, python: Any) -> Function:
        position = _TAKE_FUNCTIONS[python]

        def call(*args: Any, **kwargs: Any) -> Any:
            positional = (self.of(arg) if index == position else arg for index, arg in enumerate(args))
            return python(
                *positional,
                **{name: self.of(value) if name in ("key", "func") else value for name, value in kwargs.items()},
            )

        return call

    def _extreme(self, python: Any, *args: Any, **options: Any) -> Any:
        """Do what `min` or `max` does, without a branch."""
        if options.get("key") is not None or not args:
            return python(*args, **options | {"key": self.of(options.get("key"))})

        def of_two(best: Any, other: Any) -> Any:
            if isinstance(best, torch.Tensor) or isinstance(other, torch.Tensor):
                return self.of_tensors(python, best, other)
            return extreme(python, best, other) if is_number(best) and is_number(other) else python(best, other)

        items = args if args[1:] else list(args[0])
        return functools.reduce(of_two, items) if items else python(items, **options)

    def _ask(self, question: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a question about a value's type, as it is answered on every path."""
        value = args[0] if args else None
        examples = [kind() for kind in (value.types if type(value) is Number else self._joined.number_types(value))]
        if not examples:
            return question(*args, **kwargs)
        examples += [] if type(value) is Number else [value]
        answer, *others = (question(example, *args[1:], **kwargs) for example in examples)
        return answer if all(other is answer for other in others) else self._doubt(value)

    def _type(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3:
            return type(*args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]}, **kwargs)
        kind = self._ask(type, *args, **kwargs)
        return torch.Tensor if kind is torch_private.FakeTensor else getattr(kind, "stands_for", kind)

    def _doubt(self, value: Any) -> NoReturn:
        if type(value) is not Number:
            self._joined.give_up(value)
        value.doubt_type()

    def _getattr(self, value: Any, name: str, /, *default: Any) -> Any:
        is_traced = type(value) is Number or self._joined.number_types(value)
        return (
            default[0]
            if default and is_traced and not self._ask(hasattr, value, name)
            else getattr(value, name, *default)
        )

    def _id(self, value: Any, /) -> int:
        self._joined.check_identity(value)
        return id(value)

    def class_of(self, value: Any) -> Any:
        """Answer `value.__class__`."""
        is_traced = type(value) is Number or isinstance(value, torch_private.FakeTensor)
        return self._type(value) if is_traced else value.__class__

    def is_same(self, first: Any, second: Any) -> Any:
        """Answer `first is second`."""
        if first is second:
            return True
        for one, other in ((first, second), (second, first)):
            if self._joined.may_be_same(one, other) or type(other) in self._joined.number_types(one):
                self._joined.give_up(one, other)
            if type(one) is Number and is_number(other) and not one.is_numpy and one.types & types_of(other):
                if len(one.types) > 1 or (one.give_up and not isinstance(one, bool)):
                    self._doubt(one)
                if len(types_of(other)) == 1:
                    return one != one if type(other) is float and math.isnan(other) else one == other
        return False

    def is_other(self, first: Any, second: Any) -> Any:
        return self.is_same(first, second) == False  # noqa: E712  # `not` would branch

    def exact(self, value: Any) -> Any:
        """Return a value whose type or identity C is going to test, as for a `match` or in `a is b is c`."""
        self._joined.check_identity(value)
        if type(value) in (tuple, list):
            items = list(map(self.exact, value))
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if self._joined.number_types(value) or (type(value) is Number and len(value.types) > 1):
            self._doubt(value)
        return bool(value) if type(value) is Number and isinstance(value, bool) else value


# The position of the function that each of these calls.
_TAKE_FUNCTIONS: dict[Any, int | None] = {
    **dict.fromkeys((map, filter, functools.reduce, itertools.starmap), 0),
    itertools.accumulate: 1,
    sorted: None,
}


def contains(item: Any, container: Any) -> Any:
    """Answer `item in container`. A set or a dict would ask a traced number for its hash, and so for its value."""
    is_hashed = isinstance(container, (dict, set, frozenset, type({}.keys())))
    if type(item) is Number and is_hashed and not item.is_fixed:
        return any(item == key for key in container if isinstance(key, numbers.Real))
    return item in container


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _from_math(name: str) -> Function:
    original = getattr(math, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = [_as_number(arg) for arg in args]
        result = FUNCTIONS[name](*operands) if Number in map(type, operands) and not kwargs else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


def _conversion(original: Any, recorded: Callable[[Number], Any]) -> Function:
    def convert(*args: Any, **kwargs: Any) -> Any:
        number = _as_number(args[0]) if len(args) == 1 and not kwargs else None
        if type(number) is not Number:
            return original(*args, **kwargs)
        result = recorded(number)
        if type(result) is Number:
            result.types = {original}
        return result

    return convert


def _length(value: Any, /) -> Any:
    return value.shape[0] if isinstance(value, torch_private.FakeTensor) and value.ndim else len(value)
