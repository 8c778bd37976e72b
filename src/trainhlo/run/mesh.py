"""Defines `Mesh`, which says how a step's batch and state are split among devices."""

import copy
import dataclasses
import difflib
import fnmatch
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from trainhlo.artifact.signature import MAX_REPLICAS, Signature, TensorSpec
from trainhlo.artifact.state_names import BUFFER, GRADIENT, KEY, SLOT
from trainhlo.errors import ArgumentError
from trainhlo.hlo.sharding import BY_BATCH, DATA, WHOLE, Layout, Sharding, mesh_text, padded, sharding_of, size_of
from trainhlo.passes.mesh.partition import Plan
from trainhlo.run.xla import devices as xla_devices

_LINEAR = {"colwise": 0, "rowwise": 1}  # the dimension of `nn.Linear.weight` that each splits
_ALL = -1


@dataclass(frozen=True)
class Mesh:
    """A value for `device=` that splits a step over a grid of devices.

    Export the step for the whole batch: it computes what it does on one device. The first dimension of each input is
    split over the axis "data".

    Attributes:
        axes: The size of each axis, such as `{"data": 8, "model": 4}`. One may be -1, for all remaining devices.
        shard: By a pattern of state names, such as "*.q_proj.weight", the axis or axes that split each dimension, or
            None. "colwise" and "rowwise" split a linear layer's outputs or inputs over "model". The first pattern that
            matches counts, and a weight's slots and gradient follow it.
        shard_state: Whether to split each tensor of the state over "data" too, as FSDP does.
        replicate: The names of inputs that are no batch, such as a mask. Scalars need not be named.
        devices: The JAX devices, in row-major order. By default the first of those of all processes.

    Raises:
        ArgumentError: An axis is wrong, or a pattern names one that the mesh lacks.
    """

    axes: Mapping[str, int]
    _: KW_ONLY
    shard: Mapping[str, Any] = field(default_factory=dict)
    shard_state: bool = False
    replicate: Collection[str] = ()
    devices: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axes, Mapping) or not self.axes:
            raise ArgumentError(f'a mesh takes the size of each axis, as in {{"data": 2}}, not {self.axes!r}')
        for axis, size in self.axes.items():
            if not isinstance(axis, str) or not re.fullmatch(r"[A-Za-z_]\w*", axis, re.ASCII) or axis in _LINEAR:
                raise ArgumentError(f"{axis!r} cannot name an axis: use letters, digits and _")
            if isinstance(size, bool) or not hasattr(size, "__index__") or (size < 1 and size != _ALL):
                raise ArgumentError(f"the axis {axis} has the size {size!r}: give a whole number from 1 on")
        object.__setattr__(self, "axes", {axis: operator.index(size) for axis, size in self.axes.items()})
        if list(self.axes.values()).count(_ALL) > 1 or abs(math.prod(self.axes.values())) > MAX_REPLICAS:
            raise ArgumentError(
                f"a mesh has at most {MAX_REPLICAS:,} devices and one size of -1: {mesh_text(self.axes)}"
            )
        if not isinstance(self.shard or {}, Mapping) or not all(isinstance(key, str) for key in self.shard or ()):
            raise ArgumentError('shard takes a dict, as in {"*.q_proj.weight": ("model", None)}')
        object.__setattr__(self, "shard", dict(self.shard or {}))
        if isinstance(self.replicate, str):
            raise ArgumentError(f"replicate takes a list of names, as in [{self.replicate!r}]")
        for pattern in self.shard:
            self._written_for(pattern)
        if DATA not in self.axes and (self.shard_state or not self.shard):
            what = "the batch and, with shard_state, the state" if self.shard_state else "the batch"
            raise ArgumentError(f"the mesh {mesh_text(self.axes)} has no axis named {DATA}, which splits {what}")

    def _written_for(self, pattern: str) -> Sharding:
        """Return the sharding that a pattern stands for."""
        given = self.shard[pattern]
        if isinstance(given, str) and given in _LINEAR:
            others = [axis for axis in self.axes if axis != DATA]
            given = (*[None] * _LINEAR[given], others[0] if len(others) == 1 else "model")
        entries = given if isinstance(given, tuple | list) else [...]
        dimensions = [() if x is None else x if isinstance(x, tuple | list) else (x,) for x in entries]
        named = [axis for axes in dimensions for axis in axes]
        if not all(isinstance(axis, str) for axis in named):
            raise ArgumentError(
                f'the pattern {pattern} has {given!r}: give "colwise", "rowwise", or an axis or None for each '
                'dimension, as in ("model", None)'
            )
        for axis in named:
            if axis not in self.axes:
                raise ArgumentError(
                    f"the pattern {pattern} names the axis {axis}, and the mesh has {', '.join(self.axes)}"
                )
            if named.count(axis) > 1:
                raise ArgumentError(f"the pattern {pattern} names the axis {axis} twice")
        return sharding_of(dimensions)

    def sizes(self) -> dict[str, int]:
        """Work out the size of an axis that takes all devices.

        Returns:
            The size of each axis.

        Raises:
            ArgumentError: The devices do not divide among the other axes.
        """
        if _ALL not in self.axes.values():
            return dict(self.axes)
        count, others = len(xla_devices.listed(self.devices)), -math.prod(self.axes.values())
        if count % others:
            raise ArgumentError(f"{count} devices do not divide among the axes of the mesh {mesh_text(self.axes)}")
        return {axis: count // others if size == _ALL else size for axis, size in self.axes.items()}

    def rows(self, batch_size: int) -> slice:
        """Say which rows of each batch this process passes to a compiled step.

        Args:
            batch_size: That of the whole batch, which the step was exported with.

        Returns:
            The rows that its devices work on. Processes that share rows must pass the same values.

        Raises:
            ArgumentError: The devices are wrong, or the batch does not divide among them.
        """
        sizes = self.sizes()
        if batch_size % sizes.get(DATA, 1):
            raise ArgumentError(f"a batch of {batch_size} does not divide among the {sizes[DATA]} devices along {DATA}")
        return xla_devices.own_rows(sizes, xla_devices.chosen(self.devices, sizes), batch_size)

    def replicating(self, names: Collection[str]) -> "Mesh":
        """Change which inputs are no batch.

        Args:
            names: The new value of `replicate`.

        Returns:
            A mesh that is otherwise the same.
        """
        mesh = copy.copy(self)
        object.__setattr__(mesh, "replicate", tuple(names))
        return mesh


class DataParallel(Mesh):
    """The `Mesh` with one axis, "data", over all devices.

    Args:
        devices: The JAX devices. By default every device of every process.
        shard_state: Whether to split the parameters and the optimizer's state too.
        replicate: The names of inputs that are no batch, such as a mask. Scalars need not be named.
    """

    def __init__(
        self, devices: Sequence[Any] | None = None, *, shard_state: bool = False, replicate: Collection[str] = ()
    ) -> None:
        super().__init__({DATA: _ALL}, shard_state=shard_state, replicate=replicate, devices=devices)


def plan(mesh: Mesh, whole_state: Sequence[TensorSpec], signature: Signature) -> Plan:
    """Decide how each tensor of a program is split. In a job, all programs agree on the `whole_state`."""
    if signature.replicas > 1:
        raise ArgumentError(f"the step is spread over {signature.replicas} replicas already: use the original")
    sizes, names = mesh.sizes(), [spec.name for spec in signature.inputs]
    if unknown := set(mesh.replicate) - set(names):
        raise ArgumentError(f"replicate names {min(unknown)!r}, and the inputs are {', '.join(names)}")
    count, inputs = sizes.get(DATA, 1), []
    for spec in signature.inputs:
        is_batch = bool(spec.shape and spec.shape[0]) and spec.name not in mesh.replicate and count > 1
        if is_batch and spec.shape[0] % count:
            raise ArgumentError(
                f"{spec.name} is {spec}, and a batch of {spec.shape[0]} does not divide among {count} devices along "
                f"the axis {DATA}: export with a multiple of {count} or, if it is no batch, name it in replicate "
                f"(--replicate {spec.name})"
            )
        inputs.append(BY_BATCH if is_batch else WHOLE)
    by_pattern = _by_pattern(mesh, sizes, whole_state)
    in_use = [by_pattern.get(spec.name, WHOLE) for spec in signature.state]
    state = [
        _also_over_data(sizes, spec, sharding) if mesh.shard_state else sharding
        for spec, sharding in zip(signature.state, in_use, strict=True)
    ]
    layout = Layout(sizes, (*state, *inputs), (*state, *[WHOLE] * (len(signature.results) - len(state))))
    # A buffer with a row for each sample, as an RNN's hidden state, is better used in the shares that it rests in.
    batches = {spec.shape[:1] for spec, sharding in zip(signature.inputs, inputs, strict=True) if sharding}
    carried = {i for i, spec in enumerate(signature.state) if spec.kind == BUFFER and spec.shape[:1] in batches}
    return Plan(layout, {i: x for i, x in enumerate(in_use) if x != state[i] and i not in carried})


def for_any_batch(mesh: Mesh, signature: Signature) -> Mesh:
    """Fit a mesh to a program of `jit`: each device computes all of a short last batch that does not divide."""
    count = mesh.sizes().get(DATA, 1)
    whole = (x for x in signature.inputs if x.name in mesh.replicate or (x.shape and x.shape[0] % count))
    return mesh.replicating([spec.name for spec in whole])


def in_this_process(mesh: Mesh, signature: Signature, layout: Layout) -> Signature:
    """Return a signature with this process's rows of each batch."""

    def own(spec: TensorSpec, sharding: Sharding) -> TensorSpec:
        rows = mesh.rows(spec.shape[0]) if sharding else None
        return dataclasses.replace(spec, shape=(rows.stop - rows.start, *spec.shape[1:])) if rows else spec

    inputs = map(own, signature.inputs, layout.arguments[len(signature.state) :])
    return dataclasses.replace(signature, inputs=tuple(inputs))


def _by_pattern(mesh: Mesh, sizes: Mapping[str, int], state: Sequence[TensorSpec]) -> dict[str, Sharding]:
    weights = {name: spec for spec in state if spec.kind != SLOT for name in (spec.name, *spec.aliases)}
    owners = dict.fromkeys(spec.owner for spec in weights.values())
    leaders = {spec.name: _weights_behind(spec, weights, owners) for spec in state} if mesh.shard else {}
    shardings: dict[str, Sharding] = {}
    for pattern in mesh.shard:
        matches = list(_matches(mesh, pattern, [spec for spec in state if spec.shape and not leaders[spec.name]]))
        if not (matches := matches or list(_matches(mesh, pattern, state))):
            nearest = difflib.get_close_matches(pattern, weights, n=1, cutoff=0)
            hint = f"; the nearest name is {nearest[0]}" if nearest else ""
            raise ArgumentError(f"the pattern {pattern} matches no tensor of the state{hint}")
        for spec, sharding in matches:
            if spec.name not in shardings:
                shardings[spec.name] = _checked(pattern, spec, sharding, sizes)
    for spec in state:
        for weight in leaders.get(spec.name, ()):
            if weight.name in shardings and len(weight.shape) == len(spec.shape):
                # A factored slot, as Adafactor has, follows in the dimension that it keeps.
                same = map(operator.eq, weight.shape, spec.shape)
                dimensions = (
                    axes if is_same else () for axes, is_same in zip(shardings[weight.name], same, strict=False)
                )
                shardings.setdefault(spec.name, sharding_of(dimensions))
    return shardings


def _matches(mesh: Mesh, pattern: str, specs: Sequence[TensorSpec]) -> Iterator[tuple[TensorSpec, Sharding]]:
    """A linear layer may be named by its weight or by itself, and its bias follows its outputs."""
    sharding, is_linear = mesh._written_for(pattern), isinstance(mesh.shard[pattern], str)
    layer = pattern.removesuffix(".weight")
    patterns = [pattern, f"{layer}.weight", f"{layer}.bias"] if is_linear else [pattern]
    for spec in specs:
        names = (spec.name, *spec.aliases)
        if any(name == each or fnmatch.fnmatchcase(name, each) for name in names for each in patterns):
            yield spec, sharding_of(sharding[:1]) if is_linear and len(spec.shape) == 1 else sharding


def _weights_behind(
    spec: TensorSpec, weights: Mapping[str, TensorSpec], owners: Collection[str | None]
) -> list[TensorSpec]:
    """List the weights that a slot or a gradient may belong to. A slot's name may lack the key of its module."""
    if spec.kind != SLOT:
        weight = weights.get(spec.name.removesuffix(f".{GRADIENT}"))
        return [weight] if weight and weight is not spec else []
    path = spec.name.removeprefix(f"{spec.owner}.state.")
    while path := path.rpartition(".")[0]:
        names = (path, f"{spec.owner}.{path}", *(f"{owner}.{path}" for owner in owners))
        if found := [weights[name] for name in names if name in weights]:
            return found
    return []


def _checked(pattern: str, spec: TensorSpec, sharding: Sharding, sizes: Mapping[str, int]) -> Sharding:
    if len(sharding) > len(spec.shape):
        raise ArgumentError(
            f"the pattern {pattern} splits dimension {len(sharding) - 1} of {spec.name}, which is {spec}"
        )
    for dimension, (size, axes) in enumerate(zip(spec.shape, sharding, strict=False)):
        if size % (count := size_of(sizes, axes)):
            raise ArgumentError(
                f"the axis {' with '.join(axes)} has {count} devices, which does not divide dimension {dimension} of "
                f"{spec.name}, a {spec} that the pattern {pattern} matches"
            )
    return sharding_of([axis for axis in axes if sizes[axis] > 1] for axes in sharding)


def _also_over_data(sizes: Mapping[str, int], spec: TensorSpec, sharding: Sharding) -> Sharding:
    """Split the first dimension that divides, and rather a whole one. Every device needs the whole random key."""
    dimensions = list(padded(sharding, len(spec.shape)))
    fitting = [i for i, axes in enumerate(dimensions) if spec.shape[i] % size_of(sizes, (*axes, DATA)) == 0]
    if fitting and sizes[DATA] > 1 and spec.nbytes and spec.kind != KEY and all(DATA not in x for x in dimensions):
        dimensions[min(fitting, key=lambda i: bool(dimensions[i]))] += (DATA,)
    return sharding_of(dimensions)
