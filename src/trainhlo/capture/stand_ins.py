"""Stands in for the functions written in C that would need a `Number`'s value: `math`, `min`, `max`, `float`, `int`."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import gc
import itertools
import math
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.capture.lessons import Need
from trainhlo.capture.numbers import FUNCTIONS, Number, apply
from trainhlo.capture.tracer import Tracer

aten = torch.ops.aten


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
        may_join = Need.NO_GRADIENT_JOINS not in tracer.lessons.needs or not any(x.requires_grad for x in tensors)
        if tensors and may_join and all(each.numel() == 1 and each.is_floating_point() for each in tensors):
            wins = other > best if python is max else other < best
            chosen = torch.where(wins, other, best)
            is_tracked = chosen.grad_fn is not None and torch_private.unwrapped(chosen) is chosen
            return tracer.gradients.mark(chosen, tracer.graph.truth(tracer.node(wins))) if is_tracked else chosen
        if not tensors and Number in (type(best), type(other)):
            return apply(op, python, best, other)
        return python(best, other)

    return _when_recorded(
        python, lambda *args: functools.reduce(of_two, args) if args[1:] else NotImplemented, (Number, torch.Tensor)
    )


def extremes(tracer: Tracer) -> dict[str, Any]:
    """Return the stand-ins for the built-in `min` and `max`, which need no branch."""
    return {"min": _extreme(tracer, aten.minimum.default, min), "max": _extreme(tracer, aten.maximum.default, max)}


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _from_math(name: str) -> Callable[..., Any]:
    original = getattr(math, name)

    def recorded(*args: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and _is_fixed(each) for each in args):
            return NotImplemented
        numbers = [_as_number(each) for each in args]
        return FUNCTIONS[name](*numbers) if Number in map(type, numbers) else NotImplemented

    return _when_recorded(original, recorded, (Number, torch.Tensor))


def _is_fixed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's value can be had at export, in which case it is pinned as for any conversion."""
    number = _as_number(tensor)
    return type(number) is not Number or number.is_fixed


MATH = {name: _from_math(name) for name in FUNCTIONS if hasattr(math, name)}


def _conversion(original: Any, recorded: Callable[[Number], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        number = _as_number(args[0]) if len(args) == 1 and not kwargs else None
        return recorded(number) if type(number) is Number else original(*args, **kwargs)

    return convert


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch_private.FakeTensor) and value.ndim else len(value)


# Python insists that these built-ins return its own types. To shadow them would change `type(x) is float` as well, and
# for every thread. So just the calls of them get another name, in a copy of the code. Other values fare as before.
_CONVERSIONS = {
    "float": _conversion(float, lambda number: number * 1.0),
    "int": _conversion(int, math.trunc),
    "len": _length,
}


@functools.lru_cache(maxsize=1024)
def _recoded(code: types.CodeType, file: str) -> types.CodeType:
    """Return code in which, at any depth, each direct call of `float`, `int` or `len` goes to its stand-in."""
    bytecode, names = bytearray(code.co_code), list(code.co_names)
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        is_call = each.opname == "LOAD_GLOBAL" and (each.arg or 0) & 1 and following.opname != "LOAD_ATTR"
        if is_call and each.argval in _CONVERSIONS and len(names) < 128:  # or else the argument needs another byte
            names += {f"<trainhlo {each.argval}>"} - set(names)
            bytecode[each.offset + 1] = names.index(f"<trainhlo {each.argval}>") << 1 | 1
    constants = tuple(_recoded(each, file) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_code=bytes(bytecode), co_names=tuple(names), co_consts=constants)


@contextlib.contextmanager
def conversions_recorded(codes: Collection[types.CodeType]) -> Iterator[None]:
    """Have the functions with these codes call the stand-ins for `float`, `int` and `len` inside the block."""
    functions = [each for each in gc.get_referrers(*codes) if type(each) is types.FunctionType] if codes else []
    with contextlib.ExitStack() as stack:
        for function in functions:
            if _CONVERSIONS.keys().isdisjoint(function.__globals__):
                # These names stay, since another thread may still be in the copy when the block ends.
                vars(builtins).update({f"<trainhlo {name}>": each for name, each in _CONVERSIONS.items()})
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _recoded(function.__code__, function.__code__.co_filename)
        yield
