"""Collects the batches of a long run: from a file, from the caller's own iterable, or from the reference."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import describe, frozen, type_text
from trainhlo.artifact.disk import files
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError
from trainhlo.exported import ExportedStep

Batches = files.PathLike | Iterable[Any] | None
Batch = list[np.ndarray]  # in the order of the signature's inputs

_LAYOUT = "a safetensors file with each input under its name, and one more axis in front that counts the batches"


def batches_for(program: ExportedStep, batches: Batches, steps: int) -> list[Batch]:
    """Return at most `steps` batches, each checked against the signature."""
    signature = program.signature
    if batches is None:
        if program.reference:
            return [[case.inputs[spec.name] for spec in signature.inputs] for case in program.reference.cases]
        if signature.inputs:
            raise ArgumentError(f"the step has no reference, and so no batch: give batches= (--batches) {_LAYOUT}")
        return [[]]
    if isinstance(batches, str | os.PathLike):
        found = list(itertools.islice(_from_file(signature, batches), steps))
    elif isinstance(batches, Iterable) and not isinstance(batches, Mapping):
        found = [_flattened(signature, batch) for batch in itertools.islice(batches, steps)]
    else:
        raise ArgumentError(f"batches is {describe(batches)}: give a list of batches, a DataLoader, or {_LAYOUT}")
    if not found:
        raise ArgumentError("there is no batch in batches= (--batches)")
    return found


def _flattened(signature: Signature, batch: Any) -> Batch:
    if isinstance(batch, Mapping) and not signature.unflatten_inputs(signature.inputs)[0]:
        arrays = signature.flatten_inputs((), batch)
    else:
        arrays = signature.flatten_inputs(batch if isinstance(batch, tuple | list) else (batch,))
    return list(map(frozen, arrays))  # a loader may refill its arrays


def _from_file(signature: Signature, path: files.PathLike) -> Iterable[Batch]:
    if (file := files.located(path)).is_file() and not files.begins_like(file, b"{", offset=8):
        raise ArgumentError(f"{path} must be {_LAYOUT}: write it with safetensors.numpy.save_file")
    tensors, _ = files.read_tensors(file)
    stacks = [tensors.get(spec.name) for spec in signature.inputs]
    count = next((len(stack) for stack in stacks if stack is not None and stack.ndim), 1)
    for spec, stack in zip(signature.inputs, stacks, strict=True):
        if stack is None:
            raise ArgumentError(f"{path} lacks the input {spec.name}; it has {', '.join(tensors) or 'no tensor'}")
        if stack.shape != (count, *spec.shape):
            wanted = type_text(spec.dtype, (count, *spec.shape)) if stack.ndim > len(spec.shape) else f"rows of {spec}"
            raise ArgumentError(f"{spec.name} is {describe(stack)} in {path}, and not {wanted}: give {_LAYOUT}")
    return ([spec.accept(tensors[spec.name][row, ...]) for spec in signature.inputs] for row in range(count))
