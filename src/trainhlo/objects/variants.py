"""Pairs each step function with its example batches. Each pair, a *variant*, becomes one program."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.artifact.manifest import MAX_PROGRAMS
from trainhlo.artifact.nesting import nesting_of
from trainhlo.aten.source import Line
from trainhlo.errors import ExportError

_USAGE = '{"train": (train_step, [(x, y), (x_last, y_last)])}'


class Example:
    """An example call of a step, for `export_steps`. Without keyword arguments, a plain tuple will do.

    Args:
        *args: The call's positional arguments. Tensors fix the shapes; other values become constants.
        **kwargs: Its keyword arguments, likewise.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        keywords = (f"{key}={describe(value)}" for key, value in self.kwargs.items())
        return f"Example({', '.join([*map(describe, self.args), *keywords])})"


@dataclass(eq=False)
class Variant:
    """One step function with one example batch."""

    name: str  # of the step in its job
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arg_names: tuple[str, ...]
    moves_key: bool = True  # whether its program advances the random key
    written: set[int] = field(default_factory=set)  # the positions of the argument tensors that it writes to

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, name: str = "step") -> Variant:
        if not callable(function):
            raise ExportError(f"step_fn is a {type(function).__name__}: pass the function that takes one step")
        if not isinstance(args, (tuple, list)):
            raise ExportError(f"args is a {type(args).__name__}: pass a tuple of the step's arguments, as in (batch,)")
        for leaf in tree.leaves((args, kwargs or {})):
            if not isinstance(leaf, torch.Tensor):
                raise ExportError(f"the example batch holds a {type(leaf).__name__}: pass torch tensors to export")
        return cls(name, function, tuple(args), dict(kwargs or {}), argument_names(function, len(args)))

    @property
    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)

    def named_arguments(self) -> dict[str, torch.Tensor]:
        """Return the example's tensors by their paths, such as `batch.x`."""
        named: dict[str, torch.Tensor] = {}
        arguments = dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs
        tree.walk(arguments, lambda path, leaf: named.update({".".join(map(str, path)): leaf}))
        return named

    def definition(self) -> list[Line]:
        """Return the line that defines the step, for refusals that no single line causes."""
        function = getattr(self.function, "func", self.function)
        function = inspect.unwrap(function.forward if isinstance(function, torch.nn.Module) else function)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return [Line(code.co_filename, code.co_firstlineno, code.co_name)] if code else []


def variants_of(steps: Any) -> list[Variant]:
    """Check the first argument of `export_steps`. Of a step's examples that one program takes, the first counts."""
    if not isinstance(steps, Mapping) or not steps:
        raise ExportError(f"export_steps takes a dict with one step or more, as in {_USAGE}")
    variants: dict[tuple[str, str], Variant] = {}
    for name, pair in steps.items():
        if not isinstance(name, str) or not name:
            raise ExportError(f"a step is named {name!r}: use a string, as in {_USAGE}")
        if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not callable(pair[0]):
            raise ExportError(f"the step {name!r} is {describe(pair)}: give its function and examples, as in {_USAGE}")
        function, examples = pair
        if not isinstance(examples, (tuple, list)) or not examples:
            raise ExportError(
                f"the step {name!r} needs a list of one example or more: [(x, y)], or [()] if it takes no arguments"
            )
        for example in examples:
            if not isinstance(example, (Example, tuple, list)):
                raise ExportError(
                    f"an example of the step {name!r} is {describe(example)}, and not the arguments of a call: "
                    "write [(x, y)], [(batch,)] or [trainhlo.Example(**batch)]"
                )
            call = example if isinstance(example, Example) else Example(*example)
            variant = Variant.of(function, call.args, call.kwargs, name)
            _check_callable_with(variant)
            layout = nesting_of(
                (variant.args, sorted(variant.kwargs.items())), "example", lambda _, leaf: describe(leaf)
            )
            variants.setdefault((name, repr(layout)), variant)
    if len(variants) > MAX_PROGRAMS:
        raise ExportError(
            f"a job may have {MAX_PROGRAMS} programs, not {len(variants)}: pad the batches to fewer shapes"
        )
    return list(variants.values())


def _check_callable_with(variant: Variant) -> None:
    try:
        signature = inspect.signature(variant.function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*variant.args, **variant.kwargs)
    except TypeError as error:
        example = Example(*variant.args, **variant.kwargs)
        raise ExportError(f"the step {variant.name!r} cannot be called with {example}: {error}") from None


def argument_names(function: Any, count: int) -> tuple[str, ...]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        names = [
            parameter.name
            for parameter in signature.parameters.values()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
    if isinstance(function, torch.fx.GraphModule):  # make_fx appends _1 to each name
        names = [re.sub(r"_1$", "", name) for name in names]
    return tuple(names[i] if i < len(names) else f"args.{i}" for i in range(count))
