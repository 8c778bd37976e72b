"""Gives a function that has no source the stand-ins through its globals, which is all that can be done for it."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

from trainhlo.objects.contents import names_in

Routed = Callable[[Any], Any]


@functools.cache
def _shadow(original: Any, routed: Routed) -> Any:
    """Return what passes for a function or a class, and calls its stand-in on the step's thread."""
    if original is math:
        shadows = {name: _shadow(value, routed) for name, value in vars(math).items() if callable(value)}
        return types.SimpleNamespace(**vars(math) | shadows)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = routed(original)(*args, **kwargs)
        return _shadow(result, routed) if original is type and result in (float, int, type) else result

    if not isinstance(original, type):
        return call
    methods = {
        "__call__": staticmethod(call),
        "__instancecheck__": lambda _, value: isinstance(value, original),
        "__subclasscheck__": lambda _, cls: issubclass(cls, original),
        "__eq__": lambda own, other: other is own or other is original,
        "__hash__": lambda _: hash(original),
    }
    return type("Shadow", (type,), methods)(original.__name__, (original,), {})


@contextlib.contextmanager
def shadowed(code: types.CodeType, namespace: dict[str, Any], routed: Routed) -> Iterator[None]:
    """Inside the block, have the globals and built-ins of some code that have stand-ins lead to those."""
    names = names_in(code)[0]
    # What `type` returns must be the shadow that the code compares it with.
    names += ("float", "int") if "type" in names else ()
    values = {name: namespace.get(name, getattr(builtins, name, None)) for name in names}
    shadows = {
        name: _shadow(value, routed) for name, value in values.items() if value is math or _has_stand_in(value, routed)
    }
    try:
        namespace.update(shadows)
        yield
    finally:
        for name in shadows:
            is_builtin = getattr(builtins, name, None) is values[name]
            namespace.pop(name, None) if is_builtin else namespace.update({name: values[name]})


def _has_stand_in(value: Any, routed: Routed) -> bool:
    return routed(value) is not value and (
        value in (float, int, type) or not isinstance(value, (type, functools.partial))
    )


def asks_unseen(code: types.CodeType, has_flags: bool, has_mixed_types: bool) -> str | None:
    """Return a question in some code that no shadow can answer rightly, if there is one."""
    instructions = list(dis.get_instructions(code))
    operands = (
        operand
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IS_OP"
        for operand in instructions[index - 2 : index]
    )
    if has_flags and any(operand.argrepr in ("True", "False") for operand in operands):
        return "`is True`"
    return "torch.is_tensor" if has_mixed_types and "is_tensor" in code.co_names else None
