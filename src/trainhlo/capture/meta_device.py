"""Leaves the weights out of a step whose model is on the meta device."""

import dataclasses

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.signature import Signature, TensorSpec, stored
from trainhlo.aten.program import Program
from trainhlo.errors import ExportError
from trainhlo.objects.step import Step
from trainhlo.reference.runner import copy_of_state


def check_has_values(step: Step) -> None:
    """Refuse a step that eager PyTorch cannot run for a reference."""
    values = [(name, entry.get()) for name, entry in step.entries().items() if not entry.is_attribute]
    values += [("the example batch", leaf) for variant in step.variants for leaf in tree.leaves(variant.example)]
    if name := next((name for name, value in values if isinstance(value, torch.Tensor) and value.is_meta), None):
        raise ExportError(
            f"{name} is on the meta device, so eager PyTorch has nothing to compare with. Pass reference=False to "
            "export without weights, or keep the model and the batch on the CPU or a GPU."
        )


def without_weights(signature: Signature, program: Program) -> Signature:
    """If the state has meta tensors, mark them as not stored, and the zeros of new slots too, which are as large."""

    def marked(spec: TensorSpec, value: torch.Tensor) -> TensorSpec:
        is_zeros = not value.is_meta and value.numel() > 1 and not any(value.stride()) and not value[(0,) * value.ndim]
        return dataclasses.replace(spec, initial="unknown" if value.is_meta else "zeros" if is_zeros else None)

    if not any(value.is_meta for value in program.state.values()):
        return signature
    return dataclasses.replace(signature, state=tuple(map(marked, signature.state, program.state.values())))


def stored_state(program: Program, signature: Signature) -> dict[str, torch.Tensor]:
    """Copy the initial state that goes into the artifact."""
    return copy_of_state({spec.name: program.state[spec.name] for spec in stored(signature.state)})
