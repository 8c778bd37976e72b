"""Refuses a step whose state PyTorch has already sharded, and writes the `Mesh` that shards the plain model alike."""

from __future__ import annotations

import fnmatch
import glob
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainhlo.artifact.state_names import SLOT
from trainhlo.aten.source import call_stack, refuse
from trainhlo.features.collectives.groups import is_initialized
from trainhlo.hlo.sharding import DATA
from trainhlo.objects.step import Step

Split = tuple[Any, ...]  # for each dimension: an axis of the mesh, several, or None


def _is_a(value: Any, module: str, name: str) -> bool:
    """Test for a class without importing it, which takes seconds."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def _is_dtensor(value: Any) -> bool:
    return _is_a(value, "tensor", "DTensor")


def check_not_flattened(step: Step) -> None:
    """Refuse the older FSDP before the step's tensors are looked at, since some of its views raise on that."""
    if is_initialized() and "torch.distributed.fsdp" in sys.modules:
        for place in step.walk_from(step.roots()).objects:
            if _is_a(place.value, "fsdp", "FullyShardedDataParallel"):
                is_sharded = place.value.sharding_strategy.name != "NO_SHARD"
                _refuse(step, f"{place.path} is wrapped in FSDP", _mesh_text({}, {}, is_sharded))


def check_not_sharded(step: Step) -> None:
    """Refuse a state or a batch that is sharded. What the step can merely reach is left to `check_use`."""
    if is_initialized():
        state = {name: entry.get() for name, entry in step.entries().items() if not step.is_optional(name)}
        for name, value in [*_layers(step).items(), *state.items(), *_batch(step).items()]:
            check_use(step, value, name)


def check_use(step: Step, value: Any, name: str = "") -> None:
    """Refuse a sharded tensor or layer. A layer's own hooks would send and free the real weights."""
    if _is_dtensor(value):
        _refuse(step, f"{name} is a DTensor" if name else "the step uses a DTensor", _mesh_of(step, value))
    if _is_a(value, "fsdp", "FSDPModule"):
        _refuse(step, f"{name or 'a layer of the step'} is sharded with fully_shard", _mesh_of(step, value))


def _layers(step: Step) -> dict[str, torch.nn.Module]:
    roots = {key: root for key, root in step.objects.items() if isinstance(root, torch.nn.Module)}
    return {name: layer for key, root in roots.items() for name, layer in root.named_modules(prefix=key)}


def _batch(step: Step) -> dict[str, torch.Tensor]:
    return {name: x for variant in step.variants for name, x in variant.named_arguments().items()}


def _refuse(step: Step, cause: str, mesh: str) -> NoReturn:
    refuse(
        f"{cause}, and trainhlo shards a step after its export",
        "Export the plain model, without parallelize_module, distribute_tensor or FSDP: in one process, with the whole "
        f"batch, and on the meta device if it is too large. This mesh then does the same:\n    mesh = {mesh}\n"
        "Pass it to exported.compile(device=mesh) or trainhlo.jit(step_fn, device=mesh).",
        call_stack()[0] or step.variants[0].definition(),
    )


def _mesh_of(step: Step, culprit: Any) -> str:
    layers = [layer for layer in (*_layers(step).values(), culprit) if _is_a(layer, "fsdp", "FSDPModule")]
    under_fsdp = {id(weight) for layer in layers for weight in layer.parameters()}
    # Slots follow their weights, and no pattern may match one.
    tensors = {name: None if entry.kind == SLOT else entry.get() for name, entry in step.entries().items()}
    axes = _Axes(_batch(step).values())
    splits = {name: axes.split(tensor, id(tensor) in under_fsdp) for name, tensor in tensors.items()}
    first_names = {id(tensors[name]): name for name in reversed(splits) if any(splits[name])}  # of tied weights
    patterns = {_pattern(name, splits): splits[name] for name in reversed(first_names.values())}
    return _mesh_text(axes.sizes, patterns, bool(layers))


def _mesh_text(sizes: dict[str, int], patterns: Mapping[str, Split], shards_state: bool) -> str:
    text = repr({DATA: max(dist.get_world_size() // math.prod(sizes.values()), 1)} | sizes)
    if patterns:
        text += ", shard={\n" + "".join(f"        {x!r}: {split},\n" for x, split in patterns.items()) + "    }"
    return f"trainhlo.Mesh({text}, shard_state=True)" if shards_state else f"trainhlo.Mesh({text})"


class _Axes:
    """Names the dimensions of the step's device meshes. Those that split no state are part of the axis `data`."""

    def __init__(self, batch: Iterable[Any]) -> None:
        self.sizes: dict[str, int] = {}
        self._names: dict[Any, str] = {}
        for tensor in filter(_is_dtensor, batch):
            self._names |= {key: DATA for key, _, _, dimension in _placements(tensor) if dimension == 0}

    def split(self, tensor: Any, is_under_fsdp: bool) -> Split:
        """Return the axes of each dimension, without FSDP's. A `Mesh` needs an axis to divide its dimension."""
        if not _is_dtensor(tensor):
            return ()
        placements, axes = list(_placements(tensor)), [list[str]() for _ in tensor.shape]
        while is_under_fsdp and placements:  # FSDP's come first: one that replicates, perhaps, and one that shards
            is_under_fsdp = placements.pop(0)[-1] is None
        for key, name, size, dimension in placements:
            if dimension is not None:
                axis = self._axis(key, name, size)
                axes[dimension] += [axis] * (tensor.shape[dimension] % size == 0)
        return tuple(tuple(names) if names[1:] else next(iter(names), None) for names in axes)

    def _axis(self, key: Any, name: str, size: int) -> str:
        if key not in self._names:
            while name in self.sizes:
                name += "_"
            self._names[key] = name
            self.sizes |= {} if name == DATA else {name: size}
        return self._names[key]


def _placements(tensor: Any) -> Iterator[tuple[Any, str, int, int | None]]:
    """Yield for each dimension of a DTensor's mesh: its identity, name and size, and which dimension it splits."""
    mesh = tensor.device_mesh
    for index, placement in enumerate(tensor.placements):
        name, size = mesh.mesh_dim_names[index] if mesh.mesh_dim_names else "model", mesh.size(index)
        is_member = mesh.get_coordinate() is not None
        key = tuple(dist.get_process_group_ranks(mesh.get_group(index))) if size > 1 and is_member else name
        yield key, name, size, getattr(placement, "dim", None)


def _pattern(name: str, splits: Mapping[str, Split]) -> str:
    """Return a short pattern for a name, which matches only tensors that are split in the same way."""
    exact = glob.escape(name)
    candidates = []
    for text in re.sub(r"(?<=\.)\d+(?=\.|$)", "*", exact), exact:
        parts = text.split(".")
        ends = (parts[-count:] for count in range(2, len(parts)))
        candidates += [*(".".join(["*", *end]) for end in ends if end[0] != "*"), text]
    return next(x for x in candidates if all(splits[other] == splits[name] for other in fnmatch.filter(splits, x)))
