"""Describes what a step takes and returns, and checks each call against that."""

import dataclasses
import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trainhlo.artifact import state_names
from trainhlo.artifact.arrays import (
    DTYPES,
    NARROWER,
    cast_if_fits,
    describe,
    dtype_name,
    is_array,
    scaled,
    share_memory,
    to_numpy,
    type_text,
)
from trainhlo.artifact.nesting import Nesting, arguments_text, flatten, nesting_of, tensor_names, text_of, unflatten
from trainhlo.errors import ArgumentError
from trainhlo.hlo.sharding import BY_BATCH, DATA, Layout, Sharding, sharding_of, share_shape, size_of

MAX_TENSORS = 200_000
MAX_REPLICAS = 65_536
COPY, SET, DELETE = "copy", "set", "delete"


class Edited(NamedTuple):
    """The outputs of a step that changes its arguments, with those *edits*.

    An edit is `(COPY, an input's position, array)`, `(SET, path, value)` or `(DELETE, path, None)`. A path has the keys
    that lead from `(args, kwargs)` to an item of a list, a dict or a dataclass.
    """

    outputs: Any
    edits: list[tuple[str, Any, Any]]


@dataclass(frozen=True)
class TensorSpec:
    """The description of one argument or result of a step.

    Attributes:
        name: Its name in the state, or among the inputs or outputs.
        shape: Its fixed sizes.
        dtype: Its element type, such as "float32".
        aliases: The other names of a tied tensor.
        nonzero: Whether the program assumes that this scalar is not 0, as it does of a momentum that was on.
        narrowed: Whether it has 64 bits in PyTorch and 32 here.
        kind: For state, one of "parameter", "buffer", "slot", "hyper-parameter", "flag", "key" and "variable".
            Otherwise None.
        owner: The key in `state=` of the module, optimizer or tensor that it belongs to, if there is one.
        overwrites: For an input that the step writes to, the inputs that it reads afterwards. They may not share its
            memory.
        split: In a step for several replicas, whether each has its share of the first axis. If not, all have the whole.
        initial: For state that the artifact has no values of: "zeros", or "unknown" if it was on the meta device.
        sharding: In a step for a mesh, the axes that split each dimension, up to the last that is split.

    Raises:
        ArgumentError: A field has a value that the format cannot hold.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    aliases: tuple[str, ...] = ()
    nonzero: bool = False
    narrowed: bool = False
    # Not compared: they describe the tensor, and two routes to one program need not know them equally well.
    kind: str | None = field(default=None, compare=False)
    owner: str | None = field(default=None, compare=False)
    overwrites: tuple[str, ...] = field(default=(), compare=False)
    split: bool = False
    initial: str | None = None
    sharding: Sharding = field(default=(), compare=False)  # a job's state has none, and its programs have their own

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "aliases", tuple(self.aliases))
        object.__setattr__(self, "overwrites", tuple(self.overwrites))
        object.__setattr__(self, "sharding", sharding_of(self.sharding))
        for name in (self.name, *self.aliases, *self.overwrites):
            # safetensors keeps the second name for itself.
            if not isinstance(name, str) or name in ("", "__metadata__"):
                raise ArgumentError(f"{name!r} cannot be the name of a tensor")
        if not all(type(size) is int and size >= 0 for size in self.shape):
            raise ArgumentError(f"{self.name} has the shape {self.shape}, but a step needs fixed sizes")
        if self.dtype not in DTYPES:
            raise ArgumentError(f"{self.name} is {self.dtype}, but a step takes and returns {', '.join(DTYPES)}")
        if self.kind not in (None, *state_names.KINDS):
            raise ArgumentError(f"{self.name} has the kind {self.kind!r}: use one of {', '.join(state_names.KINDS)}")
        if self.initial not in (None, "zeros", "unknown"):
            raise ArgumentError(f"{self.name} has the initial value {self.initial!r}: use 'zeros' or 'unknown'")
        if not isinstance(self.owner, str | None):
            raise ArgumentError(f"{self.name} has the owner {self.owner!r}: use its key in state=")

    def __str__(self) -> str:
        return type_text(self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        """The tensor's size in bytes."""
        return int(np.prod(self.shape, dtype=object)) * np.dtype(self.dtype).itemsize

    def matches(self, value: Any) -> bool:
        """Compare a value with this spec.

        Args:
            value: Anything.

        Returns:
            Whether it is an array of exactly this shape and dtype.
        """
        return is_array(value) and tuple(value.shape) == self.shape and dtype_name(value) == self.dtype

    def accept(self, value: Any) -> Any:
        """Check a value that is passed for this tensor.

        Args:
            value: An array of any library or, for a scalar, a number.

        Returns:
            The array itself, or a NumPy array for a number and for a 64-bit array that a narrowed step is given.

        Raises:
            ArgumentError: The shape or dtype is wrong, the value does not fit, or it is 0 and must not be.
        """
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


FAILED_CHECK = TensorSpec("trainhlo.failed_check", (), "int32")


@dataclass(frozen=True, repr=False)
class Signature:
    """What a step takes and returns: `@main(*state, *inputs) -> (*state, *outputs)`.

    Attributes:
        state: The tensors that each call passes on to the next. A spec without a kind gets one from its name.
        inputs: The batch's tensors.
        outputs: The other results.
        nesting: How "args", "kwargs" and "outputs" are arranged in Python, as docs/reference/format.md describes.
            If the step changes its arguments, "edits" says how, with the last of the outputs.
        constants: The Python values that the program has frozen, by their paths.
        checks: The message for each place where the Python step may raise. If there are any, `@main` has one more
            result: 0, or the number of the check that has failed, counted from 1.
        replicas: How many copies of the module run together. Shapes are those of all together, so `@main` has a
            share of each tensor that is `split` or has a `sharding`.
        mesh: The size of each axis, if the replicas form a mesh.

    Raises:
        ArgumentError: Two tensors share a name, there are too many, or the nesting contradicts the lists.
    """

    state: tuple[TensorSpec, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nesting: dict[str, Nesting]
    constants: dict[str, Any] = field(default_factory=dict, compare=False)
    checks: tuple[str, ...] = ()
    replicas: int = 1
    mesh: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.checks, str) or not all(isinstance(message, str) for message in self.checks):
            raise ArgumentError("checks must be a sequence of messages")
        object.__setattr__(self, "checks", tuple(self.checks))
        specs = (*self.inputs, *self.results)
        if len(specs) > MAX_TENSORS:
            raise ArgumentError(f"a step may take and return at most {MAX_TENSORS:,} tensors, not {len(specs):,}")
        _check_shares(self, specs)
        names = Counter(name for spec in specs for name in (spec.name, *spec.aliases))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ArgumentError(f"two tensors are named {repeated[0]}")
        nested = {key: tensor_names(self.nesting[key]) for key in ("args", "kwargs", "outputs")}
        nested["outputs"] += tensor_names(self.nesting["edits"]) if "edits" in self.nesting else []
        listed = [spec.name for spec in self.inputs], [spec.name for spec in self.outputs]
        if (nested["args"] + nested["kwargs"], nested["outputs"]) != listed:
            raise ArgumentError("the nesting does not name the inputs and outputs in their order")
        for how, place, _ in edits_of(self, self.outputs):
            is_path = how in (SET, DELETE) and isinstance(place, tuple) and len(place) > 2
            if not (is_path or (how == COPY and place in range(len(self.inputs)))):
                raise ArgumentError(f"{how!r} at {place!r} is no edit of an argument")
        if unknown := {name for spec in self.inputs for name in spec.overwrites} - set(listed[0]):
            raise ArgumentError(f"an input is said to overwrite {min(unknown)}, which is no input")
        if any(spec.kind is None for spec in self.state):
            optimizers = state_names.optimizer_keys(spec.name for spec in self.state)
            object.__setattr__(self, "state", tuple(_with_kind(spec, optimizers) for spec in self.state))

    def __repr__(self) -> str:
        return f"<Signature: {state_text(self.state)}, {call_text(self)} -> {outputs_text(self)}>"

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
        kinds: Mapping[str, str] | None = None,
        owners: Mapping[str, str] | None = None,
    ) -> "Signature":
        """Describe a step that takes and returns values like these. Only their shapes and dtypes are read.

        Args:
            state: The state's arrays by name, in the order of `@main`.
            args: The positional arguments, which may be nested.
            kwargs: The keyword arguments. Their tensors are named after the keywords.
            outputs: What the step returns beside the state.
            aliases: The other names of tied tensors, by state name.
            nonzero: The names of the scalars that must not be set to 0.
            arg_names: The names of the positional arguments. By default `args.0`, `args.1` and so on.
            kinds: `TensorSpec.kind` by state name. One that is left out is worked out from the name.
            owners: `TensorSpec.owner` by state name. It is worked out from the name only where the kind is.

        Returns:
            The signature.

        Raises:
            ArgumentError: A value is of a type that a step cannot take or return, or a name is not in the state.
        """
        aliases, kinds, owners = aliases or {}, kinds or {}, owners or {}
        if unknown := {*aliases, *nonzero} - state.keys():
            raise ArgumentError(f"{min(unknown)} has aliases or is marked nonzero, but is not in the state")
        if unknown := {*kinds, *owners} - state.keys():
            raise ArgumentError(f"{min(unknown)} has a kind or an owner, but is not in the state")
        state_specs = tuple(
            _spec_of(
                name,
                value,
                aliases=aliases.get(name, ()),
                nonzero=name in nonzero,
                kind=kinds.get(name),
                owner=owners.get(name),
            )
            for name, value in state.items()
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
        for key, value in outputs._asdict().items() if isinstance(outputs, Edited) else [("outputs", outputs)]:
            nesting[key] = nesting_of(value, key, name_leaf)
        return cls(state_specs, tuple(specs[:input_count]), tuple(specs[input_count:]), nesting)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        """The arguments of `@main`: the state, then the inputs."""
        return self.state + self.inputs

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The results of `@main`: the state, then the outputs, and then `FAILED_CHECK` if there are checks."""
        return self.state + self.outputs + (FAILED_CHECK,) * bool(self.checks)

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """Check a batch, and list its arrays.

        Args:
            args: The call's positional arguments, without the state.
            kwargs: Its keyword arguments.

        Returns:
            The arrays, in the order of `inputs`.

        Raises:
            ArgumentError: The nesting, a constant, a shape or a dtype is not that of the export, or an array that the
                step writes to shares memory with one that it reads afterwards.
        """
        named = {spec.name: x for spec, x in zip(self.inputs, given_inputs(self, args, kwargs), strict=True)}
        arrays = [spec.accept(named[spec.name]) for spec in self.inputs]
        for spec in self.inputs:
            for other in spec.overwrites:
                if share_memory(named[spec.name], named[other]):
                    raise ArgumentError(
                        f"the arguments {spec.name} and {other} share memory. The step writes to {spec.name} and then "
                        f"reads {other}, and the program would not see the write there: pass a clone(), or do not "
                        "write in place"
                    )
        return arrays

    def unflatten_inputs(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arrange a batch's arrays as the step is called with them.

        Args:
            arrays: One array for each of `inputs`.

        Returns:
            The positional arguments and the keyword arguments.
        """
        remaining = iter(arrays)
        return unflatten(self.nesting["args"], remaining), unflatten(self.nesting["kwargs"], remaining)

    def unflatten_outputs(self, arrays: Sequence[Any]) -> Any:
        """Arrange a call's outputs as the step function returned them.

        Args:
            arrays: One array for each of `outputs`.

        Returns:
            The arrays in their tuples, lists, dicts and records.
        """
        return unflatten(self.nesting["outputs"], iter(arrays))

    def flatten_state(self, state: Mapping[str, Any]) -> list[Any]:
        """Check a state's names, and list its values. `TensorSpec.accept` checks each value.

        Args:
            state: The values by name.

        Returns:
            The values, in the order of the signature's `state`.

        Raises:
            ArgumentError: A name is missing or unknown.
        """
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
        if any(spec.initial == "unknown" and spec.name == missing[0] for spec in self.state):
            raise ArgumentError(
                f"the state lacks {missing[0]}{more}: the step was exported from the meta device, without weights. "
                "Give it a state: initial_state | trainhlo.named_state(...) of a real model, or | load_state(...)"
            )
        raise ArgumentError(f"the state lacks {missing[0]}{more}: start from initial_state")

    def share(self, spec: TensorSpec) -> TensorSpec:
        """Describe a tensor as `@main` has it.

        Args:
            spec: One of the arguments or results.

        Returns:
            The spec of one replica's share, which is the whole unless the tensor is `split` or has a `sharding`.
        """
        shape = share_shape(self.mesh or {DATA: self.replicas}, _sharding(self, spec), spec.shape)
        return spec if shape == spec.shape else dataclasses.replace(spec, shape=shape)

    def _unknown_name(self, name: str) -> str:
        for spec in self.state:
            if name in spec.aliases:
                return f"{name} is tied to {spec.name}, and the state holds it under that name only"
        message = f"the step has no state named {name}"
        if state_names.optimizer_keys([name]):
            message += " (a hyper-parameter that was 0 or off at export is not in the program)"
        close = difflib.get_close_matches(name, [spec.name for spec in self.state], n=1)
        return message + (f"; the nearest name is {close[0]}" if close else "")


def given_inputs(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Any]:
    """List a batch's own arrays, in the order of the inputs. Only its nesting is checked."""
    nesting = signature.nesting
    return [*flatten(nesting["args"], tuple(args), "args"), *flatten(nesting["kwargs"], kwargs or {}, "kwargs")]


def edits_of(signature: Signature, outputs: Sequence[Any]) -> list[tuple[str, Any, Any]]:
    """Return what a call does to its arguments, as in `Edited`, given a value for each of the outputs."""
    if "edits" not in signature.nesting:
        return []
    returned = len(tensor_names(signature.nesting["outputs"]))
    return unflatten(signature.nesting["edits"], iter(outputs[returned:]))


def _sharding(signature: Signature, spec: TensorSpec) -> Sharding:
    return spec.sharding if signature.mesh else BY_BATCH if spec.split else ()


def layout_of(signature: Signature) -> Layout:
    shardings = (tuple(_sharding(signature, x) for x in specs) for specs in (signature.arguments, signature.results))
    return Layout(signature.mesh or {DATA: signature.replicas}, *shardings)


def _check_shares(signature: Signature, specs: Iterable[TensorSpec]) -> None:
    count = signature.replicas
    if type(count) is not int or not 1 <= count <= MAX_REPLICAS:
        raise ArgumentError(f"a step has from 1 to {MAX_REPLICAS:,} replicas, not {count!r}")
    mesh = signature.mesh or {DATA: count}
    if not all(type(size) is int and size > 0 for size in mesh.values()) or size_of(mesh, mesh) != count:
        raise ArgumentError(f"the mesh {mesh} does not have the step's {count} replicas")
    for spec in specs:
        sharding = _sharding(signature, spec)
        named = [axis for axes in sharding for axis in axes]
        fits = len(sharding) <= len(spec.shape) and len(mesh.keys() & named) == len(named)
        if not fits or any(size % size_of(mesh, axes) for size, axes in zip(spec.shape, sharding, strict=False)):
            raise ArgumentError(f"{spec.name} is {spec}, which does not divide among {count} replicas as it says")


def stored(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Return the state that an artifact has the values of."""
    return [spec for spec in specs if not spec.initial]


def state_signature(specs: Iterable[TensorSpec]) -> Signature:
    """Return the signature of a step that takes and returns this state and nothing else."""
    return dataclasses.replace(Signature.from_example({}, (), outputs=None), state=tuple(specs))


def state_text(specs: Sequence[TensorSpec]) -> str:
    return f"{len(specs)} state tensors of {scaled(sum(spec.nbytes for spec in specs), 'B')}"


def call_text(signature: Signature) -> str:
    """Return the call that a program takes, as in `(float32[8,3], loss='l1')`."""
    return arguments_text(signature.nesting, {spec.name: str(spec) for spec in signature.inputs}.__getitem__)


def outputs_text(signature: Signature) -> str:
    return text_of(signature.nesting["outputs"], {spec.name: str(spec) for spec in signature.outputs}.__getitem__)


def _spec_of(name: str, value: Any, **fields: Any) -> TensorSpec:
    if not is_array(value):
        raise ArgumentError(f"{name} is {describe(value)}, not an array")
    return TensorSpec(name, tuple(map(int, value.shape)), dtype_name(value), **fields)


def _with_kind(spec: TensorSpec, optimizers: list[str]) -> TensorSpec:
    if spec.kind is not None:
        return spec
    kind, owner = state_names.kind_and_owner(spec.name, spec.dtype, optimizers)
    return dataclasses.replace(spec, kind=kind, owner=spec.owner or owner)
