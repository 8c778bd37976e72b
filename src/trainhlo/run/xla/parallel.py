"""Spreads a step over devices and hosts. This only places tensors: XLA's partitioner writes the collectives."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state_names import KEY
from trainhlo.errors import ArgumentError
from trainhlo.run.xla import gpu

_AXIS = "data"


class Placement(NamedTuple):
    """A sharding for each argument and result of `@main`."""

    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


@dataclass(frozen=True)
class DataParallel:
    """A value for `device=` that splits each input's first dimension over several devices.

    Export the step for the whole batch: it computes what it does on one device. With several processes, each one passes
    its own rows of the batch.

    Attributes:
        devices: The JAX devices. By default every device of every process.
        shard_state: Whether to split the parameters and the optimizer's state too.
        replicate: The names of inputs that are no batch, such as a mask. Scalars need not be named.
    """

    devices: Sequence[Any] | None = None
    _: dataclasses.KW_ONLY
    shard_state: bool = False
    replicate: Collection[str] = ()

    def _mesh(self) -> Mesh:
        gpu.leave_memory_for_pytorch()
        devices = jax.devices() if self.devices is None else self.devices
        if not isinstance(devices, Sequence) or not devices or not all(isinstance(d, jax.Device) for d in devices):
            raise ArgumentError(f"DataParallel takes a list of JAX devices, such as jax.devices()[:2], not {devices!r}")
        if len(set(devices)) < len(devices):
            raise ArgumentError(f"DataParallel got a device twice: {devices}")
        return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (_AXIS,))

    def _is_batch(self, spec: TensorSpec) -> bool:
        return bool(spec.shape) and spec.name not in self.replicate

    def placement(self, signature: Signature) -> Placement:
        """Decide how each tensor is split.

        Args:
            signature: The step's signature.

        Returns:
            A JAX sharding for each argument and result.

        Raises:
            ArgumentError: The devices or `replicate` are wrong, or the batch does not divide among the devices.
        """
        mesh, names = self._mesh(), [spec.name for spec in signature.inputs]
        if unknown := set(self.replicate) - set(names):
            raise ArgumentError(f"replicate names {min(unknown)!r}, but takes a list of the inputs {', '.join(names)}")

        def split(dimension: int | None) -> NamedSharding:
            return NamedSharding(
                mesh, PartitionSpec() if dimension is None else PartitionSpec(*[None] * dimension, _AXIS)
            )

        def state_dimension(spec: TensorSpec) -> int | None:
            even = (i for i, size in enumerate(spec.shape) if size and size % mesh.size == 0)
            # Every device draws from the same key, so that the step draws what it does on one.
            return next(even, None) if self.shard_state and spec.kind != KEY else None

        for spec in filter(self._is_batch, signature.inputs):
            if spec.shape[0] % mesh.size:
                raise ArgumentError(
                    f"{spec.name} is {spec}, and a batch of {spec.shape[0]} does not divide among {mesh.size} devices: "
                    f"export with a multiple of {mesh.size} or, if it is no batch, pass replicate=[{spec.name!r}]"
                )
        state = [split(state_dimension(spec)) for spec in signature.state]
        inputs = [split(0 if self._is_batch(spec) else None) for spec in signature.inputs]
        return Placement((*state, *inputs), (*state, *[split(None)] * (len(signature.results) - len(state))))

    def for_any_batch(self, signature: Signature) -> "DataParallel":
        """Fit this to a program of `jit`, whose batch may be a short last one.

        Args:
            signature: The program's signature.

        Returns:
            The same devices, which each compute all of an input that does not divide among them.

        Raises:
            ArgumentError: The devices are those of several processes.
        """
        mesh = self._mesh()
        if len(mesh.local_devices) < mesh.size:
            raise ArgumentError("jit runs in one process: use its own devices, or export the step and compile that")
        whole = (spec for spec in signature.inputs if not self._is_batch(spec) or spec.shape[0] % mesh.size)
        return dataclasses.replace(self, replicate=[spec.name for spec in whole])

    def local_signature(self, signature: Signature) -> Signature:
        """Describe what one process passes to the step.

        Args:
            signature: The step's signature.

        Returns:
            That signature, with this process's share of each batch dimension.
        """
        mesh = self._mesh()

        def local(spec: TensorSpec) -> TensorSpec:
            if not self._is_batch(spec):
                return spec
            return dataclasses.replace(
                spec, shape=(spec.shape[0] // mesh.size * len(mesh.local_devices), *spec.shape[1:])
            )

        return dataclasses.replace(signature, inputs=tuple(map(local, signature.inputs)))
