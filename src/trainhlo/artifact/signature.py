"""The names, shapes and types of what a step takes and returns, and the checks that a call must pass."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import (
    DTYPES,
    NARROWER,
    cast_if_fits,
    describe,
    dtype_name,
    is_array,
    to_numpy,
    type_text,
)
from trainhlo.artifact.nesting import Nesting, flatten, nesting_of, tensor_names, unflatten
from trainhlo.errors import ArgumentError

MAX_TENSORS = 200_000


@dataclass(frozen=True)
class TensorSpec:
    """One argument or result of `@main`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    aliases: tuple[str, ...] = ()  # the other names of a tied tensor
    nonzero: bool = False  # a scalar that the program assumes is not 0
    narrowed: bool = False  # 64 bits wide in PyTorch; such values are taken if they fit

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "aliases", tuple(self.aliases))
        for name in (self.name, *self.aliases):
            # safetensors keeps the second name for itself.
            if not isinstance(name, str) or name in ("", "__metadata__"):
                raise ArgumentError(f"{name!r} cannot be the name of a tensor")
        if not all(type(size) is int and size >= 0 for size in self.shape):
            raise ArgumentError(f"{self.name} has the shape {self.shape}, but a step needs fixed sizes")
        if self.dtype not in DTYPES:
            raise ArgumentError(f"{self.name} is {self.dtype}, but a step takes and returns {', '.join(DTYPES)}")

    def __str__(self) -> str:
        return type_text(self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=object)) * np.dtype(self.dtype).itemsize

    def matches(self, value: Any) -> bool:
        return is_array(value) and tuple(value.shape) == self.shape and dtype_name(value) == self.dtype

    def accept(self, value: Any) -> Any:
        """The value as the step takes it: a number becomes an array, and anything that does not fit is refused."""
        if not self.matches(value):
            value = self._convert(value)
        if self.nonzero and not to_numpy(value).all():
            raise ArgumentError(
                f"{self.name} is 0, but the step was traced on the branch where it is not: "
                "use a tiny value, or export again with 0"
            )
        return value

    def _convert(self, value: Any) -> np.ndarray:
        same_shape = is_array(value) and tuple(value.shape) == self.shape
        # A schedule gives a Python or NumPy number, and `load_state` gives it back as a 64-bit scalar.
        is_number = isinstance(value, bool | int | float | np.number) or (
            same_shape and isinstance(value, np.ndarray) and value.dtype.name in NARROWER
        )
        was_wide = self.narrowed and same_shape and NARROWER.get(dtype_name(value)) == self.dtype
        if was_wide or (is_number and not self.shape):
            cast = cast_if_fits(to_numpy(value), self.dtype)
            if cast is None:
                shown = "a value" if self.shape else value
                raise ArgumentError(f"{self.name} holds {shown}, which does not fit the step's {self.dtype}")
            return cast
        raise ArgumentError(f"{self.name} is {describe(value)}, but the step takes {self}{self._advice(value)}")

    def _advice(self, value: Any) -> str:
        if not is_array(value):
            return ": pass a NumPy, JAX or PyTorch array"
        shape = tuple(value.shape)
        if shape == self.shape:
            return f": convert it to {self.dtype}"
        if shape and self.shape and shape[1:] == self.shape[1:] and shape[0] < self.shape[0]:
            return ": shapes are fixed at export, so drop or pad a short last batch (drop_last=True)"
        return ": shapes are fixed at export"


@dataclass(frozen=True)
class Signature:
    """`@main(*state, *inputs) -> (*state, *outputs)`, and how inputs and outputs nest in Python."""

    state: tuple[TensorSpec, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nesting: dict[str, Nesting]  # of "args", "kwargs" and "outputs"

    def __post_init__(self) -> None:
        specs = (*self.state, *self.inputs, *self.outputs)
        if len(specs) > MAX_TENSORS:
            raise ArgumentError(f"a step may take and return at most {MAX_TENSORS:,} tensors, not {len(specs):,}")
        names = Counter(name for spec in specs for name in (spec.name, *spec.aliases))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ArgumentError(f"two tensors are named {repeated[0]}")
        nested = {key: tensor_names(self.nesting[key]) for key in ("args", "kwargs", "outputs")}
        listed = [spec.name for spec in self.inputs], [spec.name for spec in self.outputs]
        if (nested["args"] + nested["kwargs"], nested["outputs"]) != listed:
            raise ArgumentError("the nesting does not name the inputs and outputs in their order")

    @classmethod
    def from_example(
        cls,
        state: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        outputs: Any,
        aliases: Mapping[str, Sequence[str]] | None = None,
        nonzero: Collection[str] = (),
        arg_names: Sequence[str] = (),
    ) -> "Signature":
        """The signature of a step that takes and returns values like these; only their shapes and dtypes are read.

        Inputs are named after `arg_names` and their keywords, and otherwise `args.0`, `args.1` and so on.
        """
        aliases = aliases or {}
        if unknown := {*aliases, *nonzero} - state.keys():
            raise ArgumentError(f"{min(unknown)} has aliases or is marked nonzero, but is not in the state")
        state_specs = tuple(
            _spec_of(name, value, tuple(aliases.get(name, ())), name in nonzero) for name, value in state.items()
        )
        taken = {name for spec in state_specs for name in (spec.name, *spec.aliases)}
        specs: list[TensorSpec] = []

        def name_leaf(path: str, value: Any) -> str:
            while path in taken:
                path += "_"
            taken.add(path)
            specs.append(_spec_of(path, value))
            return path

        def nest(values: Sequence[Any], names: Sequence[str]) -> list[Nesting]:
            return [nesting_of(value, name, name_leaf, 1) for value, name in zip(values, names, strict=True)]

        kwargs = kwargs or {}
        positional = [arg_names[i] if i < len(arg_names) else f"args.{i}" for i in range(len(args))]
        nesting: dict[str, Nesting] = {
            "args": {"kind": "tuple", "items": nest(args, positional)},
            "kwargs": {"kind": "dict", "keys": list(kwargs), "items": nest(list(kwargs.values()), list(kwargs))},
        }
        input_count = len(specs)
        nesting["outputs"] = nesting_of(outputs, "outputs", name_leaf)
        return cls(state_specs, tuple(specs[:input_count]), tuple(specs[input_count:]), nesting)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        return self.state + self.inputs

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        return self.state + self.outputs

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """A call's arrays in the order of `inputs`, each one checked."""
        values = [
            *flatten(self.nesting["args"], tuple(args), "args"),
            *flatten(self.nesting["kwargs"], kwargs or {}, "kwargs"),
        ]
        return [spec.accept(value) for spec, value in zip(self.inputs, values, strict=True)]

    def unflatten_inputs(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `(args, kwargs)` of a call, from arrays in the order of `inputs`."""
        remaining = iter(arrays)
        return unflatten(self.nesting["args"], remaining), unflatten(self.nesting["kwargs"], remaining)

    def unflatten_outputs(self, arrays: Sequence[Any]) -> Any:
        return unflatten(self.nesting["outputs"], iter(arrays))

    def flatten_state(self, state: Mapping[str, Any]) -> list[Any]:
        """The state's values in the order of `state`. Checks the names; `TensorSpec.accept` checks a value."""
        if not isinstance(state, Mapping):
            raise ArgumentError(f"the state is {describe(state)}, not a dict: call step(state, *batch)")
        if len(state) == len(self.state):
            values = [state.get(spec.name) for spec in self.state]
            if all(value is not None for value in values):
                return values
        names = [spec.name for spec in self.state]
        if unknown := state.keys() - set(names):
            raise ArgumentError(self._unknown_name(min(map(str, unknown))))
        missing = [name for name in names if state.get(name) is None]
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ArgumentError(f"the state lacks {missing[0]}{more}: start from initial_state")

    def _unknown_name(self, name: str) -> str:
        for spec in self.state:
            if name in spec.aliases:
                return f"{name} is tied to {spec.name}, and the state holds it under that name only"
        message = f"the step has no state named {name}"
        if ".param_groups." in name:
            message += " (a hyper-parameter that was 0 or off at export is not in the program)"
        close = difflib.get_close_matches(name, [spec.name for spec in self.state], n=1)
        return message + (f"; the nearest name is {close[0]}" if close else "")


def _spec_of(name: str, value: Any, aliases: tuple[str, ...] = (), nonzero: bool = False) -> TensorSpec:
    if not is_array(value):
        raise ArgumentError(f"{name} is {describe(value)}, not an array")
    return TensorSpec(name, tuple(map(int, value.shape)), dtype_name(value), aliases, nonzero)
