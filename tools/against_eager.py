"""Checks calls of PyTorch ops, forward and gradient, against eager PyTorch. Many calls share one exported program."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import trainhlo

# An element may be off by this share of its own size plus a tenth as much of the tensor's largest.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.complex64: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

Tensors = list[torch.Tensor]
Inputs = tuple[Tensors, Tensors]  # a call's tensors, and the cotangents of its results


@dataclass
class Call:
    """One call of an op. Every tensor in it becomes an input of the program, so that none is folded as a constant."""

    function: Callable[..., Any]
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)
    label: str = ""

    def __post_init__(self) -> None:
        self._leaves, self._structure = tree_flatten((self.args, self.kwargs), lambda x: isinstance(x, torch.Size))
        self._tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    def __str__(self) -> str:
        def show(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, torch.Tensor)
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if is_tensor else leaf

        return f"{self.label}{tree_unflatten([show(leaf) for leaf in self._leaves], self._structure)}"

    def inputs(self) -> Inputs:
        """Return copies of the call's tensors, and a random cotangent for each differentiable result."""
        tensors = [_storage(t) if _is_window(t) else t.detach().clone() for t in self._tensors]
        results, _ = self._forward(tensors)
        generator = torch.Generator().manual_seed(0)
        return tensors, [torch.randn(r.shape, dtype=r.dtype, generator=generator) for r in results if r.requires_grad]

    def run(self, tensors: Tensors, cotangents: Tensors) -> Tensors:
        """Return the call's results, and then its gradients."""
        results, sources = self._forward(tensors)
        differentiable = [result for result in results if result.requires_grad]
        gradients = torch.autograd.grad(differentiable, sources, cotangents, allow_unused=True) if cotangents else ()
        return [tensor.detach() for tensor in (*results, *gradients) if tensor is not None]

    def runs_in_eager(self) -> bool:
        try:
            self.run(*self.inputs())
        except Exception:
            return False
        return True

    def _forward(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        sources, operands = [], []
        for tensor, like in zip(tensors, self._tensors, strict=True):
            tensor = tensor.detach().clone()
            if like.requires_grad:
                sources.append(tensor.requires_grad_())
            operands.append(
                tensor.as_strided(like.shape, like.stride(), like.storage_offset()) if _is_window(like) else tensor
            )
        remaining = iter(operands)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        results = [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
        # Batch norm's statistics, among others, are results too.
        return results + [operand for operand in operands if operand._version], sources


def _is_window(tensor: torch.Tensor) -> bool:
    """Whether an op such as `as_strided` could read beyond the tensor."""
    return tensor.layout == torch.strided and tensor.storage_offset() > 0


def _storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0).clone()


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.resolve_conj().resolve_neg()
        value = (value.double() if value.is_floating_point() else value).numpy()
    value = np.asarray(value)
    return value if value.dtype.kind in "biuc" else value.astype(np.float64)


def difference(got: Any, want: Any, tolerance: float, slack: float = 0.0) -> str | None:
    """Say what is wrong with one result, or return None."""
    got, want = as_array(got), as_array(want)
    if got.shape != want.shape:
        return f"shape {got.shape}, not {want.shape}"
    if want.dtype.kind in "biu":
        close = got == want
    else:
        largest = max(_largest(want), 1)
        close = np.isclose(got, want, rtol=tolerance, atol=tolerance / 10 * largest + slack, equal_nan=True)
    return None if close.all() else f"{(~close).sum()} of {close.size} differ: {got[~close][0]}, not {want[~close][0]}"


def _largest(array: np.ndarray) -> float:
    return abs(array[np.isfinite(array)]).max(initial=0)


def _rounding_errors(call: Call, inputs: Inputs, results: Tensors) -> list[float]:
    """How far each of eager's results is from the same call in float64. For a random op that is unknown, and so 0."""
    wide = [[tensor.double() if tensor.is_floating_point() else tensor for tensor in part] for part in inputs]
    generator, exact = torch.get_rng_state(), call.run(*wide)
    if not generator.equal(torch.get_rng_state()):
        return [0.0] * len(results)
    with np.errstate(invalid="ignore"):
        return [_largest(as_array(a) * 1.0 - as_array(b)) for a, b in zip(results, exact, strict=True)]


def _first_fault(call: Call, inputs: Inputs, got: list[Any], expected: list[Any], eager: Tensors) -> str | None:
    for i, (result, like) in enumerate(zip(got, eager, strict=True)):
        if f"torch.{np.asarray(result).dtype}" != str(like.dtype):
            return f"result {i} is {result.dtype}, not {like.dtype}"
    tolerance = max((TOLERANCE.get(tensor.dtype, 0) for tensor in (*inputs[0], *eager)), default=0)
    for i, (result, want) in enumerate(zip(got, expected, strict=True)):
        fault = difference(result, want, tolerance)
        if fault:
            # An ill-conditioned sample is allowed a few times the error that eager itself has on it.
            with contextlib.suppress(RuntimeError):
                fault = difference(result, want, tolerance, 4 * _rounding_errors(call, inputs, eager)[i])
        if fault:
            return f"result {i}: {fault}"
    return None


def mismatches(calls: Sequence[Call], runtime: str = "xla") -> list[str]:
    """Return a line for each call whose results differ from eager's. Raises `ExportError` if any is refused."""
    inputs = [call.inputs() for call in calls]

    def step(inputs: list[Inputs]) -> list[Any]:
        return [call.run(*each) for call, each in zip(calls, inputs, strict=True)]

    exported = trainhlo.export(step, (inputs,), reference=False)
    if exported.stablehlo_version != "1.0.0":
        return [f"{call}: a call of its program needs StableHLO {exported.stablehlo_version}" for call in calls]
    _, outputs = exported.compile(runtime=runtime)(exported.initial_state, inputs)
    eager = expected = step(inputs)
    if "rng" in exported.initial_state:  # eager has to be given the program's draws
        recorded = trainhlo.export(step, (inputs,))
        assert recorded.reference is not None
        values = iter(recorded.reference.cases[0].expected[spec.name] for spec in recorded.signature.outputs)
        expected = [[next(values) for _ in results] for results in eager]
    faults = map(_first_fault, calls, inputs, outputs, expected, eager)
    return [f"{call}: {fault}" for call, fault in zip(calls, faults, strict=True) if fault]
