"""Splits a saved step over a mesh: as one device's module, or as annotations for a partitioner."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.errors import ArgumentError
from trainhlo.exported import Exported, ExportedStep, Target
from trainhlo.hlo import ir
from trainhlo.hlo.sharding import Layout, Sharding
from trainhlo.passes.mesh.partition import Plan, annotate, partition
from trainhlo.run.mesh import Mesh, plan


def mesh_from_flags(axes: str, patterns: Sequence[str], shard_state: bool, replicate: Sequence[str]) -> Mesh:
    """Read `--mesh data=8,model=4` and each `--shard '*.weight=model,'`."""
    sizes: dict[str, int] = {}
    for entry in filter(str.strip, axes.split(",")):
        axis, _, size = map(str.strip, entry.partition("="))
        if not size.isdecimal() or axis in sizes:
            problem = f"names {axis} twice" if axis in sizes else f"has {entry.strip()!r}"
            raise ArgumentError(f"--mesh {problem}: give each axis with its size, as in data=8,model=4")
        sizes[axis] = int(size)
    shard: dict[str, Any] = {}
    for entry in patterns:
        pattern, _, dimensions = map(str.strip, entry.rpartition("="))
        if not pattern:
            raise ArgumentError(f"--shard has {entry!r}: give a pattern and its axes, as in '*.q_proj.weight=model,'")
        listed = (map(str.strip, dimension.split("+")) for dimension in dimensions.split(","))
        split = [[axis for axis in axes if axis in sizes or axis.lower() not in ("", "none")] for axes in listed]
        shard.setdefault(pattern, dimensions.lower() if dimensions.lower() in ("colwise", "rowwise") else split)
    return Mesh(sizes, shard=shard, shard_state=shard_state, replicate=replicate)


def _plan(target: Target, inlined: dict[str, str]) -> Plan:
    signature = target.program.signature
    outputs = range(len(signature.state), len(signature.state) + len(signature.outputs))
    return dataclasses.replace(plan(target.device, target.state, signature), open_results=outputs, inlined=inlined)


def for_each_device(exported: Exported, mesh: Mesh, inlined: dict[str, str]) -> Any:
    """Return the step or job whose modules are one device's. It takes the same whole tensors, and keeps its reference.

    `inlined` gains the reason for each composite that cannot stay whole.
    """
    plans = {id(target.program): _plan(target, inlined) for target in exported.targets(mesh)}

    def split(program: ExportedStep) -> ExportedStep:
        if (own := plans[id(program)]).layout.replicas == 1:
            return program
        with ir.opened(program.module) as module:
            bytecode = ir.serialize(partition(module, own))
        _, whole, state, reference = program.contents
        signature = _with_layout(whole, own.layout)
        return ExportedStep(bytecode, signature, state, reference, stablehlo_version=program.stablehlo_version)

    return exported.rewritten(split)


def _with_layout(whole: Signature, layout: Layout) -> Signature:
    # A batch that is split over one axis asks less of a reader than a mesh does.
    is_plain = layout.splits_only_rows and not any(layout.arguments[: len(whole.state)])

    def marked(specs: Sequence[TensorSpec], shardings: Sequence[Sharding]) -> tuple[TensorSpec, ...]:
        return tuple(
            dataclasses.replace(spec, split=bool(sharding))
            if is_plain
            else dataclasses.replace(spec, sharding=sharding)
            for spec, sharding in zip(specs, shardings, strict=False)
        )

    first = len(whole.state)
    return dataclasses.replace(
        whole,
        state=marked(whole.state, layout.arguments),
        inputs=marked(whole.inputs, layout.arguments[first:]),
        outputs=marked(whole.outputs, layout.results[first:]),
        replicas=layout.replicas,
        mesh={} if is_plain else dict(layout.mesh),
    )


def with_shardy(target: Target, inlined: dict[str, str]) -> str:
    """Return the whole module as text, with the mesh, and the sharding of each argument and result of `@main`."""
    with ir.opened(target.program.module) as module:
        return str(annotate(module, _plan(target, inlined)))
