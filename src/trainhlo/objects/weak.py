"""Refers to the user's objects without keeping them alive, also to those that take no weak reference."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from trainhlo.objects.constants import SCALARS
from trainhlo.objects.place import cell_value

_SEARCHED = 100_000  # objects, for a cycle. One that is missed costs memory, and no more.


class _Loan:
    """Holds a cell, a dict or the like until nothing else does."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def is_last_holder(self) -> bool:
        return self.value is not None and sys.getrefcount(self.value) == 2  # the attribute and the argument


_loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()  # one for each object, by its id


def _end_loans(phase: str, info: dict[str, int]) -> None:
    has_ended = info["generation"] > 0
    while has_ended:  # what one loan lets go of may have held the object of another
        has_ended = False
        for entry in _loans.valuerefs():
            if (loan := entry()) and loan.is_last_holder():
                loan.value, has_ended = None, True


gc.callbacks.append(_end_loans)


def reference(value: Any) -> Callable[[], Any]:
    """Return a getter like `weakref.ref(value)`, for any value. It gives None once the value is gone."""
    if _is_data(value):
        return lambda: value
    with contextlib.suppress(TypeError):
        return weakref.ref(value)
    loan = _loans.get(id(value))
    if loan is None or loan.value is not value:
        if _holds_itself(value):  # the loan would never end
            return lambda: None
        loan = _loans[id(value)] = _Loan(value)
    return loan


def _holds_itself(value: Any) -> bool:
    seen: set[int] = set()
    pending = gc.get_referents(value)
    while pending and len(seen) < _SEARCHED:
        if (item := pending.pop()) is value:
            return True
        if gc.is_tracked(item) and id(item) not in seen and not issubclass(type(item), (type, types.ModuleType)):
            seen.add(id(item))
            if type(item) is types.FunctionType:
                seen |= {id(item.__globals__), id(vars(builtins))}
            pending += gc.get_referents(item)
    return False


def cell_of(function: types.FunctionType, position: int, depth: int = 0) -> Callable[[], types.CellType]:
    """Return a getter for a variable of a closure. It may outlive the function, and its value may outlive both."""
    cell = function.__closure__[position]  # type: ignore[index]
    if _is_data(cell_value(cell)):
        return lambda: cell
    lent, owner, value = reference(cell), weakref.ref(function), weakly(cell_value(cell), depth)
    return lambda: lent() or (alive.__closure__[position] if (alive := owner()) else types.CellType(value()))  # type: ignore[index]


def globals_of(function: types.FunctionType) -> Callable[[], Any]:
    owner, name = weakref.ref(function), function.__globals__.get("__name__", "")
    if getattr(sys.modules.get(name), "__dict__", None) is function.__globals__:
        return lambda: getattr(sys.modules.get(name), "__dict__", None)
    lent = reference(function.__globals__)
    return lambda: alive.__globals__ if (alive := owner()) else lent()


def weakly(value: Any, depth: int = 6) -> Callable[[], Any]:
    """Return a getter for a value that does not keep it alive. It raises `ReferenceError` once the value is gone.

    A lambda, a method or a container that only the export has held is put together again from its parts.
    """
    if _is_data(value):
        return lambda: value
    original, again = reference(value), _from_parts(value, depth - 1) if depth else _gone
    return lambda: again() if (alive := original()) is None else alive


def _from_parts(value: Any, depth: int) -> Callable[[], Any]:
    if type(value) in (dict, list, tuple):
        keys, kind = list(value) if type(value) is dict else None, type(value)
        items = [weakly(item, depth) for item in (value.values() if keys else value)]
        return lambda: dict(zip(keys, (item() for item in items), strict=True)) if keys else kind(x() for x in items)
    if isinstance(value, types.MethodType):
        method, instance = weakly(value.__func__, depth), weakly(value.__self__, depth)
        return lambda: types.MethodType(method(), instance())
    if type(value) is functools.partial:
        inner, args, keywords = (weakly(part, depth) for part in (value.func, value.args, value.keywords))
        return lambda: functools.partial(inner(), *args(), **keywords())
    if not isinstance(value, types.FunctionType):
        return _gone
    code, namespace = value.__code__, globals_of(value)
    defaults, keyword_defaults = weakly(value.__defaults__, depth), weakly(value.__kwdefaults__, depth)
    cells = [cell_of(value, position, depth) for position in range(len(code.co_freevars))]

    def function() -> types.FunctionType:
        again = types.FunctionType(code, namespace() or _gone(), None, defaults(), tuple(cell() for cell in cells))
        again.__kwdefaults__ = keyword_defaults()
        return again

    return function


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) is types.SimpleNamespace:
        value = vars(value)
    if type(value) in (dict, list, tuple) and depth:
        return all(_is_data(item, depth - 1) for item in (value.values() if type(value) is dict else value))
    return isinstance(value, SCALARS)


def _gone() -> Any:
    raise ReferenceError
