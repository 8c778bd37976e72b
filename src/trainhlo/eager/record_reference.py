"""Records what eager PyTorch computes for a step, and how far rounding alone moves each result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.nesting import flatten
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.artifact.state_names import HYPER_PARAMETER, RNG, STEPPED
from trainhlo.aten import draws, threefry, torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.source import RefusalScope, refuse
from trainhlo.eager import naming
from trainhlo.eager.backends import plain_kernels
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import identity
from trainhlo.errors import Error, ExportError


@dataclass(frozen=True)
class _Allowance:
    """The figures that set the tolerances, for one precision."""

    nudge: float  # how far each weight is moved, relative to its size, to see eager's own noise
    of_update: float


# The nudge is several times a runtime's rounding error, and is tried in both directions. A ReLU that a runtime could
# flip is thus flipped here too, and what that does to a gradient counts as noise.
_FULL_PRECISION = _Allowance(2**-19, 1e-3)
_HALF_PRECISION = _Allowance(2**-8, 3e-2)
_NUDGE_PAIRS = 2
_NOISE_FACTOR = 4
_OF_VALUE = 2**-22


class _Eager(torch_private.PlainDispatchMode):
    """A dispatch mode that runs real ops, but gives random ops the draws that the program makes from `rng`."""

    def __init__(self, rng: np.ndarray) -> None:
        super().__init__()
        self.rng, self.ordinals, self.saw_half_precision = rng, draws.Ordinals(), False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draws.is_random(op, args, kwargs or {}):
            if kernel := torch_private.composite_kernel(op):  # these come here whole in inference mode
                with self:
                    return kernel(*args, **(kwargs or {}))
            return draws.draw(op, args, kwargs or {}, self._uniform)
        result = op(*args, **(kwargs or {}))
        if not self.saw_half_precision:
            tensors = tree.leaves(result, of=torch.Tensor)
            self.saw_half_precision = any(each.is_floating_point() and each.element_size() < 4 for each in tensors)
        return result

    def _uniform(self, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        key = threefry.draw_key(np, self.rng, self.ordinals.next())
        return torch.from_numpy(threefry.uniform(np, key, shape)).to(device)


def record_reference(
    step_fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    state: Mapping[str, Any],
    initial_state: Mapping[str, Any],
    signature: Signature | None = None,
) -> Reference:
    """Record eager PyTorch's results for a step that was exported by another route, so that `verify` can judge it.

    Args:
        step_fn: The unmodified PyTorch step.
        args: Its positional arguments for a real batch.
        kwargs: Its keyword arguments.
        state: The modules and optimizers by key, as they were at that export. They are left so.
        initial_state: The exported step's initial state, by state name.
        signature: The exported step's signature. By default, tensors are named as by `Signature.from_example`.

    Returns:
        The first and the second step, with a tolerance for each tensor.

    Raises:
        ExportError: The step fails in eager PyTorch, or `initial_state` does not fit the objects.
    """
    return record(Step.of(step_fn, args, kwargs, state), initial_state, signature)


def record(step: Step, initial_state: Mapping[str, Any], signature: Signature | None) -> Reference:
    """Record a first and a second step from `initial_state`, and leave the step's objects as they were."""
    # Copies: these may be the model's own tensors, which the steps below change.
    initial = {name: to_torch(value).to("cpu", copy=True) for name, value in initial_state.items()}
    recording = _Recording(step, initial, signature)
    with Snapshot(step, with_values=True) as start, RefusalScope(step.definition()):
        try:
            with torch_private.without_torch_compile():
                first = recording.case(start, (step.args, step.kwargs))
                recording.halve_learning_rates()
                # Other data, so that a program with the example batch baked in does not pass.
                batch = tree.map_leaves(_slightly_different, (step.args, step.kwargs))
                return Reference((first, recording.case(Snapshot(step, with_values=True), batch)))
        except Error:
            raise
        except Exception as error:
            cause = f"the step fails in eager PyTorch on the example batch, with {type(error).__name__}: {error}"
            refuse(cause, "Export with a real batch.", error=error)


def _slightly_different(leaf: torch.Tensor) -> torch.Tensor:
    if not leaf.is_floating_point() or not leaf.ndim:
        return leaf
    return (leaf.detach() * 0.875).requires_grad_(leaf.requires_grad)


class _Recording:
    """Takes eager steps one after the other, and makes a `Case` of each."""

    def __init__(self, step: Step, initial: dict[str, torch.Tensor], signature: Signature | None) -> None:
        self.step, self.initial, self.signature = step, initial, signature
        self.steps_taken = 0

    def case(self, start: Snapshot, batch: Any) -> Case:
        """Take one step from `start`, and again with nudged weights to measure its noise. End after the first."""
        before = self._read_state()
        expected, is_half = self._run(batch)
        allowance, noise = _HALF_PRECISION if is_half else _FULL_PRECISION, dict.fromkeys(expected, 0.0)
        after = Snapshot(self.step, with_values=True)
        for trial in range(2 * _NUDGE_PAIRS):
            start.put_back()
            self._nudge(trial // 2, allowance.nudge * (-1) ** trial)
            moved = self._read_state()
            for name, value in self._run(batch)[0].items():
                if value.is_floating_point() or value.is_complex():
                    shift = _wide(moved[name]) - _wide(before[name]) if name in before else 0
                    noise[name] = max(noise[name], _norm(_wide(value) - _wide(expected[name]) - shift))
        after.put_back()
        self.steps_taken += 1

        def tolerance(name: str, value: torch.Tensor) -> float:
            if not (value.is_floating_point() or value.is_complex()):
                return 0.0
            update = _wide(value) - _wide(before[name]) if name in before else value
            return allowance.of_update * _norm(update) + _NOISE_FACTOR * noise[name] + _OF_VALUE * _norm(value) + 1e-12

        assert self.signature is not None
        inputs = zip(self.signature.inputs, tree.leaves(batch), strict=True)
        return Case(
            {spec.name: to_numpy(leaf).copy() for spec, leaf in inputs},  # the caller may refill its batch
            {name: to_numpy(value) for name, value in before.items() if not value.equal(self.initial[name])},
            {name: to_numpy(value) for name, value in expected.items()},
            {name: tolerance(name, value) for name, value in expected.items()},
        )

    def halve_learning_rates(self) -> None:
        """Change the rates, so that a program which ignores those in its state fails."""
        for name, entry in naming.entries(self.step.objects).items():
            if entry.kind == HYPER_PARAMETER and entry.key == "lr" and name in self.initial:
                entry.set(entry.get() / 2)

    def _rng(self, steps: int) -> np.ndarray:
        rng = to_numpy(self.initial[RNG]) if RNG in self.initial else threefry.first_rng(0)
        for _ in range(steps):
            rng = threefry.next_rng(rng)
        return rng

    def _read_state(self, steps: int | None = None) -> dict[str, torch.Tensor]:
        steps = self.steps_taken if steps is None else steps
        entries, found = naming.entries(self.step.objects), {}
        flags = {f"{key}.{STEPPED}" for key in naming.optimizers(self.step.objects)}
        for name, initial in self.initial.items():
            if name in entries:
                value = naming.as_tensor(entries[name], wide=True)
            elif name == RNG:
                value = to_torch(self._rng(steps))
            else:  # a flag, a slot that does not exist yet, or a tensor that the step only reads
                value = torch.tensor(steps > 0) if name in flags else initial
            if value.shape != initial.shape:
                raise ExportError(
                    f"{name} has shape {tuple(initial.shape)} in the state, and {tuple(value.shape)} in PyTorch"
                )
            found[name] = value.to("cpu", initial.dtype, copy=True)
        return found

    def _run(self, batch: Any) -> tuple[dict[str, torch.Tensor], bool]:
        args, kwargs = tree.map_leaves(lambda leaf: leaf.detach().clone().requires_grad_(leaf.requires_grad), batch)
        # Fused kernels draw their dropout masks where we cannot feed them.
        kernels = plain_kernels() if RNG in self.initial else contextlib.nullcontext()
        with kernels, _Eager(self._rng(self.steps_taken)) as mode:
            outputs = self.step.call(args, kwargs)
        if self.signature is None:
            self.signature = Signature.from_example(self.initial, *batch, outputs=outputs)
        found = self._read_state(self.steps_taken + 1)
        values = flatten(self.signature.nesting["outputs"], outputs, "outputs")
        for spec, value in zip(self.signature.outputs, values, strict=True):
            tensor = value.detach() if isinstance(value, torch.Tensor) else to_torch(value)
            found[spec.name] = tensor.to("cpu", getattr(torch, spec.dtype), copy=True)
        return found, mode.saw_half_precision

    def _nudge(self, seed: int, size: float) -> None:
        generator, seen = torch.Generator().manual_seed(seed), set()
        for name, entry in naming.entries(self.step.objects).items():
            value = entry.get()
            is_weight = isinstance(value, torch.nn.Parameter) or name in self.step.carried_names
            if is_weight and name in self.initial and value.is_floating_point() and identity(value) not in seen:
                seen.add(identity(value))
                factor = torch.rand(value.shape, generator=generator).sub_(0.5).mul_(4 * size).to(value.device)
                value.data.addcmul_(value.data.to(torch.promote_types(value.dtype, factor.dtype)), factor)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: torch.Tensor) -> float:
    """Return the L2 norm of the finite elements. `verify` compares the others by position."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return float(torch.linalg.vector_norm(wide.nan_to_num(0.0, 0.0, 0.0)))
