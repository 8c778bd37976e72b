"""Calls the user's step in eager PyTorch, and reads the results under the names of the signature."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.nesting import flatten
from trainhlo.artifact.signature import FAILED_CHECK, Signature
from trainhlo.artifact.state_names import EXISTS, RNG, STEPPED
from trainhlo.aten import draws, threefry
from trainhlo.aten.convert import to_torch
from trainhlo.eager import naming
from trainhlo.eager.backends import plain_kernels
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import plain
from trainhlo.errors import ExportError

Tensors = dict[str, torch.Tensor]


def _program_draw(rng: np.ndarray, ordinals: draws.Ordinals, shape: tuple[int, ...], device: Any) -> torch.Tensor:
    """Return the uniform numbers that the program takes from `rng` for its next draw."""
    key = threefry.draw_key(np, rng, ordinals.next())
    return torch.from_numpy(threefry.uniform(np, key, shape)).to(device)


class Runner:
    """Runs one step again and again. A step that draws nothing runs under no mode and with no setting changed."""

    def __init__(self, step: Step, initial_state: Mapping[str, Any], signature: Signature | None) -> None:
        self.step, self.signature = step, signature
        # Copies: these may be the model's own tensors, which the calls change.
        self.initial = {name: plain(to_torch(value)).to("cpu", copy=True) for name, value in initial_state.items()}
        self._may_vanish = {*step.entries(), *(name for name in self.initial if f"{name}.{EXISTS}" in self.initial)}
        self.calls_taken = 0
        self.is_half = False  # whether a call was seen to compute in half precision

    def run(self, batch: Any, mode: Any = None) -> Tensors:
        """Call the step, under `mode` if one is given. The results may share the memory of the step's objects."""
        with contextlib.ExitStack() as stack:
            ordinals = stack.enter_context(draws.Ordinals(self.step.usage.spares_generator()))
            if RNG in self.initial:
                # Fused kernels draw their masks where we cannot feed them. Attention on a CPU does not.
                stack.enter_context(plain_kernels(of_attention=torch.cuda.is_initialized()))
            if self.step.may_draw:
                stack.enter_context(draws.Fed(functools.partial(_program_draw, self._rng(self.calls_taken), ordinals)))
            stack.enter_context(mode or contextlib.nullcontext())
            outputs = self.step.call(*batch)
        if self.signature is None:
            self.signature = Signature.from_example(self.initial, *batch, outputs=outputs)
        found = self.state(self.calls_taken + 1)
        values = flatten(self.signature.nesting["outputs"], outputs, "outputs")
        for spec, value in zip(self.signature.outputs, values, strict=True):
            found[spec.name] = plain(to_torch(value)).to("cpu", getattr(torch, spec.dtype))
        if self.signature.checks:
            found[FAILED_CHECK.name] = torch.tensor(0, dtype=torch.int32)
        return found

    def state(self, calls: int) -> Tensors:
        """Return the state that the program would have after this many calls, as the step's objects hold it."""
        entries, found = self.step.entries(), {}
        flags = {f"{key}.{STEPPED}" for key in naming.optimizers(self.step.objects)}
        for name, initial in self.initial.items():
            if name in entries:
                value = naming.as_tensor(entries[name], wide=True)
            elif name == RNG:
                value = to_torch(self._rng(calls))
            elif name.removesuffix(f".{EXISTS}") in self._may_vanish:
                subject = name.removesuffix(f".{EXISTS}")
                value = torch.zeros_like(initial) if subject == name else torch.tensor(subject in entries)
            else:  # a flag, a slot that does not exist yet, or a tensor that the step only reads
                value = torch.tensor(calls > 0) if name in flags else initial
            if value.shape != initial.shape:
                raise ExportError(
                    f"{name} has shape {tuple(initial.shape)} in the state, and {tuple(value.shape)} in PyTorch"
                )
            found[name] = plain(value).to("cpu", initial.dtype)
        return found

    def _rng(self, calls: int) -> np.ndarray:
        rng = to_numpy(self.initial[RNG]) if RNG in self.initial else threefry.first_rng(0)
        for _ in range(calls):
            rng = threefry.next_rng(rng)
        return rng
