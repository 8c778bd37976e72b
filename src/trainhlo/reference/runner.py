"""Calls the user's step in eager PyTorch, and reads the results under the names of the signature."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.nesting import flatten
from trainhlo.artifact.signature import FAILED_CHECK, Edited, Signature
from trainhlo.artifact.state_names import EXISTS, RNG, STEPPED
from trainhlo.aten import grouped_mm
from trainhlo.aten.convert import to_torch
from trainhlo.aten.randomness import draws, threefry
from trainhlo.aten.randomness.ordinals import SampleCounter
from trainhlo.errors import ExportError
from trainhlo.objects import naming
from trainhlo.objects.arguments import Arguments
from trainhlo.objects.backends import plain_kernels
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import copies, plain
from trainhlo.objects.variants import Variant
from trainhlo.reference.processes import OneProcess

Tensors = dict[str, torch.Tensor]
_LARGE_STATE = 2**24  # bytes
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
LOST_EDIT = "the step changes an argument, and this program would not pass that on: copy the argument in the step first"


def _program_draw(rng: np.ndarray, ordinals: SampleCounter, shape: tuple[int, ...], device: Any) -> torch.Tensor:
    """Return the uniform numbers that the program takes from `rng` for its next draw."""
    key = threefry.draw_key(np, rng, ordinals.next(device))
    return torch.from_numpy(threefry.uniform(np, key, shape)).to(device)


class RunPosition(NamedTuple):
    """How many calls have been taken, and how many of them have advanced the random key."""

    calls: int = 0
    keys: int = 0

    def after(self, variant: Variant) -> RunPosition:
        return RunPosition(self.calls + 1, self.keys + variant.moves_key)


def copy_of_state(state: Mapping[str, Any]) -> Tensors:
    """Copy an initial state to the CPU. It may hold the model's own tensors, which the calls change."""
    return dict(zip(state, copies([plain(to_torch(value)).cpu() for value in state.values()]), strict=True))


class EagerRunner:
    """Runs one step again and again. A step that draws nothing runs under no mode and with no setting changed.

    `initial` comes from `copy_of_state`. A variant without a signature gets one from its first call.
    """

    def __init__(
        self, step: Step, initial: Tensors, signatures: Mapping[Variant, Signature], processes: OneProcess | None = None
    ) -> None:
        self.step, self.initial, self.signatures = step, initial, dict(signatures)
        self._may_vanish = {*step.entries(), *(name for name in self.initial if f"{name}.{EXISTS}" in self.initial)}
        self.is_large = sum(tensor.nbytes for tensor in initial.values()) > _LARGE_STATE
        self.is_half = False  # whether a call was seen to compute in half precision
        self.smooth: set[tuple[Variant, str]] = set()  # the results that were seen not to move in jumps
        self.gradients: Tensors = {}  # the latest copy of each weight's
        self.processes = processes or OneProcess()

    def trim_heap(self) -> None:
        """Give back the holes that PyTorch's aligned blocks leave, each just too small for the next of its size."""
        if self.is_large and _IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)

    def run(self, variant: Variant, batch: Any, position: RunPosition, mode: Any = None) -> Tensors:
        """Call the step, under `mode` if one is given. The results may share the memory of the step's objects."""
        before = Arguments(batch)
        with contextlib.ExitStack() as stack:
            ordinals = stack.enter_context(SampleCounter(self.step.usage.spares_generator()))
            if RNG in self.initial:
                # Fused kernels draw their masks where we cannot feed them. Attention on a CPU does not.
                stack.enter_context(plain_kernels(of_attention=torch.cuda.is_initialized()))
            if self.step.may_draw:
                stack.enter_context(
                    draws.SuppliedSamples(functools.partial(_program_draw, self._rng(position.keys), ordinals))
                )
            if self.step.calls_grouped_mm:
                stack.enter_context(grouped_mm.Strict())
            stack.enter_context(mode or contextlib.nullcontext())
            outputs = before.beside(self.step.call(variant, *batch), variant.written)
        if variant not in self.signatures:
            self.signatures[variant] = Signature.from_example(self.initial, *batch, outputs=outputs)
        results, signature = self.state(position.after(variant)), self.signatures[variant]
        parts = outputs._asdict() if isinstance(outputs, Edited) else {"outputs": outputs}
        if ("edits" in parts) != ("edits" in signature.nesting):
            raise ExportError(LOST_EDIT)
        values = [value for key, part in parts.items() for value in flatten(signature.nesting[key], part, key)]
        for spec, value in zip(signature.outputs, values, strict=True):
            results[spec.name] = plain(to_torch(value)).to("cpu", getattr(torch, spec.dtype))
        if signature.checks:
            results[FAILED_CHECK.name] = torch.tensor(0, dtype=torch.int32)
        return results

    def state(self, position: RunPosition) -> Tensors:
        """Return the state that the program would have at this position, as the step's objects hold it."""
        entries, values = self.step.entries(), {}
        flags = {f"{key}.{STEPPED}" for key in naming.optimizers(self.step.objects)}
        for name, initial in self.initial.items():
            if name in entries:
                value = naming.as_tensor(entries[name], wide=True)
            elif name == RNG:
                value = to_torch(self._rng(position.keys))
            elif name.removesuffix(f".{EXISTS}") in self._may_vanish:
                subject = name.removesuffix(f".{EXISTS}")
                zeros = initial.new_zeros(()).expand(initial.shape)
                value = zeros if subject == name else torch.tensor(subject in entries)
            else:  # a flag, a slot that does not exist yet, or a tensor that the step only reads
                value = torch.tensor(position.calls > 0) if name in flags else initial
            if value.shape != initial.shape:
                raise ExportError(
                    f"{name} has shape {tuple(initial.shape)} in the state, and {tuple(value.shape)} in PyTorch"
                )
            values[name] = plain(value).to("cpu", initial.dtype)
        return values

    def _rng(self, keys: int) -> np.ndarray:
        rng = to_numpy(self.initial[RNG]) if RNG in self.initial else threefry.first_rng(0)
        for _ in range(keys):
            rng = threefry.next_rng(rng)
        return rng
