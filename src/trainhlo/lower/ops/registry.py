"""The table from ATen ops to their lowerings.

A lowering is `fn(out, *args, **kwargs)`. `out` is the `jax.ShapeDtypeStruct` that PyTorch gives the result, or a
tuple of them with None where there is no tensor. The rest follows the op's schema with every default filled in:
tensors are JAX arrays, lists are tuples, keyword-only arguments are keywords. `device`, `layout`, `pin_memory`,
`memory_format` and `non_blocking` are left out. The interpreter checks each result's shape and casts it to `out`'s
dtype. A lowering that meets an option it lacks raises `Unsupported`; the op's decomposition is then tried.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}


class Unsupported(Exception):
    """The op cannot be lowered with these arguments. The message says which."""


def lowering(*ops: Any) -> Callable[[Lowering], Lowering]:
    """Register a function for single overloads (`aten.add.Tensor`) or for all overloads of an op (`aten.add`)."""

    def register(function: Lowering) -> Lowering:
        for op in ops:
            if op in LOWERINGS:
                raise ValueError(f"{op} has two lowerings")
            LOWERINGS[op] = function
        return function

    return register
