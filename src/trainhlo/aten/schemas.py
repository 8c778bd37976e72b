"""Answers questions from an op's schema: what its arguments are, which it writes, and what its pure form is."""

from __future__ import annotations

import functools
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten.torch_private import schema

aten = torch.ops.aten

# Where a tensor lives is no part of its value.
PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
# The ops whose result holds whatever its memory held before.
UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)


@functools.cache
def _parameters(op: Any) -> list[tuple[str, bool, Any]]:
    return [(argument.name, argument.kwarg_only, argument.default_value) for argument in schema(op).arguments]


def bind(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, in the schema's order and with defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, _, default) in enumerate(_parameters(op))
    }


def unbind(op: Any, named: dict[str, Any], placed: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn the result of `bind` into the `(args, kwargs)` that a lowering gets or, if `placed`, that the op takes."""
    kept = [(name, by_keyword) for name, by_keyword, _ in _parameters(op) if placed or name not in PLACEMENT]
    args = tuple(named[name] for name, by_keyword in kept if not by_keyword)
    return args, {name: named[name] for name, by_keyword in kept if by_keyword and name in named}


def rebind(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name a node's arguments, which lack the placement. What it leaves out is None if positional, or the device."""
    positional = iter(args)
    return {
        name: kwargs.get(name) if by_keyword or name in PLACEMENT else next(positional, default)
        for name, by_keyword, default in _parameters(op)
        if not by_keyword or name in kwargs or name == "device"
    }


@functools.cache
def written_arguments(op: Any) -> tuple[str, ...]:
    return tuple(arg.name for arg in schema(op).arguments if arg.alias_info and arg.alias_info.is_write)


@functools.cache
def returns_what_it_writes(op: Any) -> bool:
    results = schema(op).returns
    return bool(results) and all(result.alias_info and result.alias_info.is_write for result in results)


@functools.cache
def pure_counterpart(op: Any) -> Any:
    """Return the op that computes the same without writing, such as `add` for `add_`, or None."""
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")

    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = schema(overload).arguments
        return [(arg.name, str(arg.type)) for arg in arguments if not arg.is_out and arg.name not in PLACEMENT]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    candidates = [overload for overload in overloads if not written_arguments(overload)]
    exact = [overload for overload in candidates if inputs(overload) == inputs(op)]
    # An out= factory takes its dtype from `out`.
    typed = [overload for overload in candidates if inputs(overload) == [*inputs(op), ("dtype", "Optional[int]")]]
    return next(iter(exact + typed), None)


def with_lists(args: tuple[Any, ...]) -> list[Any]:
    """Turn tuples among the arguments into lists, which PyTorch's Python kernels expect."""
    return [list(arg) if isinstance(arg, tuple) else arg for arg in args]


def is_tracked(args: Any, kwargs: Any) -> bool:
    """Return whether autograd records the op that is being dispatched with these arguments."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tree.leaves((args, kwargs), of=torch.Tensor))
