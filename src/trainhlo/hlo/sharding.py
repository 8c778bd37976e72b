"""Says how tensors are split over a mesh of devices, and keeps that in the attributes of one device's module.

A *mesh* is a grid of devices with a name and a size for each axis. Its devices are numbered in row-major order.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir

Axes = tuple[str, ...]  # of a mesh, the major one first
Sharding = tuple[Axes, ...]  # the axes that split each dimension of a tensor, up to the last that is split
Sizes = Mapping[str, int]  # a mesh

DATA = "data"  # the axis that splits the batch
WHOLE: Sharding = ()
BY_BATCH: Sharding = ((DATA,),)
_COUNT, _LAYOUT = "mhlo.num_replicas", "trainhlo.layout"
_SPLIT = "trainhlo.split_arguments", "trainhlo.split_results"


def sharding_of(dimensions: Iterable[Iterable[str]]) -> Sharding:
    """Return a sharding in its one form, which does not list the whole dimensions at the end."""
    listed = list(map(tuple, dimensions))
    while listed and not listed[-1]:
        listed.pop()
    return tuple(listed)


def padded(sharding: Sharding, rank: int) -> Sharding:
    return sharding + ((),) * (rank - len(sharding))


def size_of(mesh: Sizes, axes: Iterable[str]) -> int:
    return math.prod(mesh[axis] for axis in axes)


def share_shape(mesh: Sizes, sharding: Sharding, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size // size_of(mesh, axes) for size, axes in zip(shape, padded(sharding, len(shape)), strict=True))


def whole_shape(mesh: Sizes, sharding: Sharding, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size * size_of(mesh, axes) for size, axes in zip(shape, padded(sharding, len(shape)), strict=True))


def share_index(mesh: Sizes, sharding: Sharding, shape: Sequence[int], device: int) -> tuple[slice, ...]:
    """Return the slices that cut a device's share out of the whole tensor."""
    position = dict(zip(mesh, map(int, np.unravel_index(device, tuple(mesh.values()))), strict=True))
    index = []
    for size, axes in zip(share_shape(mesh, sharding, shape), sharding, strict=False):
        number = 0
        for axis in axes:
            number = number * mesh[axis] + position[axis]
        index.append(slice(number * size, (number + 1) * size))
    return tuple(index)


def axes_within(mesh: Sizes, group: Sequence[int]) -> Axes:
    """Return the axes along which the devices of a group differ."""
    positions = np.unravel_index(group, tuple(mesh.values()))
    return tuple(axis for axis, along in zip(mesh, positions, strict=True) if np.ptp(along))


def mesh_text(mesh: Sizes) -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.items())


def replica_count(op: ir.Op) -> int:
    """Return how many copies run together of the module that an op is in."""
    while op.parent is not None:
        op = op.parent
    return op.attributes[_COUNT].value if _COUNT in op.attributes else 1


class Layout(NamedTuple):
    """A mesh, with the sharding of each argument and result of `@main`."""

    mesh: Sizes
    arguments: tuple[Sharding, ...]
    results: tuple[Sharding, ...]

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def splits_only_rows(self) -> bool:
        """Whether the mesh has one axis, which splits first dimensions only."""
        return list(self.mesh) == [DATA] and {*self.arguments, *self.results} <= {WHOLE, BY_BATCH}

    @classmethod
    def of(cls, module: ir.Module) -> "Layout":
        attributes = module.operation.attributes
        if _LAYOUT in attributes:
            mesh, *tensors = json.loads(attributes[_LAYOUT].value)
            return cls(mesh, *(tuple(map(sharding_of, shardings)) for shardings in tensors))
        split = [set(ir.ints(attributes[key])) if key in attributes else set() for key in _SPLIT]
        shardings = (
            tuple(BY_BATCH if i in positions else WHOLE for i in range(len(types)))
            for positions, types in zip(split, ir.main_types(module), strict=True)
        )
        return cls({DATA: replica_count(module.operation)}, *shardings)

    def mark(self, module: ir.Module) -> None:
        """Write this into a module's attributes."""
        if self.replicas == 1:
            return
        attributes, i32 = module.operation.attributes, mlir.IntegerType.get_signless(32)
        attributes[_COUNT] = mlir.IntegerAttr.get(i32, self.replicas)
        if not self.splits_only_rows:
            attributes[_LAYOUT] = mlir.StringAttr.get(json.dumps(self, separators=(",", ":")))
            return
        for key, shardings in zip(_SPLIT, (self.arguments, self.results), strict=True):
            positions = (i for i, sharding in enumerate(shardings) if sharding)
            attributes[key] = mlir.ArrayAttr.get([mlir.IntegerAttr.get(i32, i) for i in positions])
