"""Defines `export`, which runs the stages in order: capture the step, lower it, and compare it with eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.aten.program import Program
from trainhlo.capture.composites.attention import FlashAttention
from trainhlo.capture.driver import capture
from trainhlo.capture.self_check import check_call
from trainhlo.eager.reference.call import Call
from trainhlo.eager.reference.record import take_calls
from trainhlo.eager.step_function import Step
from trainhlo.errors import ArgumentError, ArtifactError, ExportError
from trainhlo.exported import ExportedStep
from trainhlo.lower.module import lower


def export(
    step_fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    state: Mapping[str, Any] | None = None,
    carry: int = 0,
    composites: Mapping[Any, Any] | None = None,
    lowerings: Mapping[Any, Callable[..., Any]] | None = None,
    export_node_metadata: bool = False,
    seed: int = 0,
    stablehlo_version: str | None = None,
    reference: bool | Reference = True,
    check: bool = True,
) -> ExportedStep:
    """Turn a training step into one StableHLO program that trains as eager PyTorch does.

    The model, the optimizer, their gradients and the random generators are left as they were.

    Args:
        step_fn: The function that takes one step: forward, backward and optimizer.
        args: Its positional arguments for an example batch. Tensors fix the shapes; other values become constants.
        kwargs: Its keyword arguments, likewise.
        state: The modules, optimizers and tensors that the step may change, by the keys that begin their state names.
            By default they are found through the variables and attributes that `step_fn` uses.
        carry: For a pure function, the number of leading arguments that it returns updated. They are the state.
        composites: The modules, functions and optimizers to keep whole, each mapped to a `Composite` or a name. By
            default only half-precision attention is.
        lowerings: JAX functions for ops that trainhlo cannot lower, by op. A key that matches no op gives a warning.
        export_node_metadata: Whether each op's location gets its layer and source line.
        seed: The seed of the program's random draws.
        stablehlo_version: The oldest StableHLO that must read the module, such as "1.3.0". By default, the oldest from
            1.0.0 on that has all its ops.
        reference: Whether to run the step in eager PyTorch, so that `verify` has results to compare with. A `Reference`
            is used as it is.
        check: Whether to compare the traced step with eager PyTorch over three calls, and refuse it if they differ.
            `reference=False` skips this too.

    Returns:
        The exported step, which can be saved, verified and compiled.

    Raises:
        ExportError: The program could not do what the step does, or an argument is wrong. The message names your line,
            the cause and the way out.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ExportError(f"seed={seed!r}: give an integer from 0 to 2**32 - 1")
    for op, lowering in (lowerings or {}).items():
        if not (hasattr(op, "overloadpacket") or hasattr(op, "overloads")) or not callable(lowering):
            raise ExportError(f"lowerings= has {op!r}: map ops such as torch.ops.aten.erf.default to JAX functions")
    try:
        step = Step.of(step_fn, args, kwargs, state, carry)
        has_composites = not str(stablehlo_version).startswith("0.")  # the oldest versions lack the op
        is_open = composites is None and has_composites
        program = _capture_with_flash_attention(step, seed) if is_open else capture(step, composites, seed)
        signature = Signature.from_example(
            program.state,
            step.args,
            step.kwargs,
            outputs=program.outputs,
            aliases=program.aliases,
            nonzero=program.nonzero,
            arg_names=step.arg_names,
            kinds=program.kinds,
            owners=program.owners,
        )
        module = lower(program, lowerings or {}, export_node_metadata)
        recorded = _judge(step, program, signature, reference, check) if reference else None
        arrays = {name: _compact(tensor) for name, tensor in program.state.items()}
        return ExportedStep(module, signature, arrays, recorded, stablehlo_version=stablehlo_version)
    except (ArgumentError, ArtifactError) as error:
        raise ExportError(str(error)) from error


def _judge(step: Step, program: Program, signature: Signature, given: bool | Reference, check: bool) -> Reference:
    """Run the step in eager PyTorch, to check the program against it and to record a reference unless one is given."""
    cases: list[Case] = []

    def use(call: Call) -> None:
        if check:
            check_call(program, call)
        if not isinstance(given, Reference):
            cases.append(call.case())

    if check or not isinstance(given, Reference):
        take_calls(step, program.state, signature, use)
    return _with_input_names(given, signature) if isinstance(given, Reference) else Reference(tuple(cases))


def _capture_with_flash_attention(step: Step, seed: int) -> Program:
    flash = FlashAttention()
    try:
        return capture(step, flash, seed)
    except Exception:
        if not flash.was_marked:
            raise
    # Nobody asked for the composite, so it must not cost an export: it has no second derivative, for one.
    return capture(step, None, seed)


def _compact(tensor: torch.Tensor) -> Any:
    """Return a tensor that repeats one value, as a new slot does, in a form that takes no memory."""
    if tensor.numel() > 1 and not any(tensor.stride()):
        return np.broadcast_to(to_numpy(tensor[(0,) * tensor.ndim].clone()), tuple(tensor.shape))
    return tensor


def _with_input_names(reference: Reference, signature: Signature) -> Reference:
    """Rename the inputs of a reference that was recorded from a function with other argument names."""
    names = [spec.name for spec in signature.inputs]
    if any(len(case.inputs) != len(names) for case in reference.cases):
        raise ExportError(f"the reference was not recorded with the step's {len(names)} input tensors")
    cases = (dataclasses.replace(c, inputs=dict(zip(names, c.inputs.values(), strict=True))) for c in reference.cases)
    return Reference(tuple(cases))
