"""Spreads a step's batch over replicas: as one replica's module, or as annotations for a partitioner."""

import dataclasses
from collections.abc import Collection

from trainhlo.artifact.signature import Signature, check_replicas
from trainhlo.errors import ArgumentError
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir
from trainhlo.passes.replicas.partition import partition
from trainhlo.passes.replicas.shardy import annotate


def _split_arguments(signature: Signature, count: int, replicate: Collection[str]) -> list[bool]:
    check_replicas(count)
    if signature.replicas > 1:
        raise ArgumentError(f"the step is spread over {signature.replicas} replicas already: convert the original")
    split = [bool(spec.shape) and spec.name not in replicate for spec in signature.inputs]
    for spec, flag in zip(signature.inputs, split, strict=True):
        if flag and spec.shape[0] % count:
            raise ArgumentError(
                f"{spec.name} is {spec}, and a batch of {spec.shape[0]} does not divide among {count} replicas: "
                f"export with a multiple of {count} or, if it is no batch, name it with --replicate"
            )
    return [False] * len(signature.state) + split


def for_replicas(program: ExportedStep, count: int, replicate: Collection[str]) -> ExportedStep:
    """Return the step whose module is one replica's. It takes the same whole batch, and has the same reference."""
    _, old, state, reference = program.contents
    split, first = _split_arguments(old, count, replicate), len(old.state)
    if count == 1:
        return program
    with ir.opened(program.module) as module:
        stays = partition(module, count, split, [spec in old.outputs for spec in old.results])
        bytecode = ir.serialize(module)
    inputs, outputs = (
        tuple(dataclasses.replace(spec, split=flag) for spec, flag in zip(specs, flags[first:], strict=False))
        for specs, flags in ((old.inputs, split), (old.outputs, stays))
    )
    signature = dataclasses.replace(old, inputs=inputs, outputs=outputs, replicas=count)
    return ExportedStep(bytecode, signature, state, reference, stablehlo_version=program.stablehlo_version)


def with_shardy(program: ExportedStep, count: int, replicate: Collection[str]) -> str:
    """Return the whole module as text, with a mesh, and the sharding of each argument and result of `@main`."""
    split = _split_arguments(program.signature, count, replicate)
    with ir.opened(program.module) as module:
        annotate(module, count, split)
        return str(module)
