"""Defines `export`, which runs the stages in order: capture the step, lower it, and compare it with eager."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.aten.program import Program
from trainhlo.capture.composites.attention import FlashAttention
from trainhlo.capture.driver import capture
from trainhlo.capture.refusal import UNKNOWN
from trainhlo.capture.self_check import check_call
from trainhlo.eager.constants import FrozenValues
from trainhlo.eager.observers import sized_observers
from trainhlo.eager.reference.call import Call
from trainhlo.eager.reference.record import check_runs_in_eager, take_calls
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import plain
from trainhlo.eager.usage import Usage
from trainhlo.errors import ArgumentError, ArtifactError, ExportError
from trainhlo.exported import ExportedStep, watching
from trainhlo.lower.module import check_ops, lower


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
            By default they are found through the variables and attributes that `step_fn` uses. Another object, such as
            a scheduler, gives its key to the Python values on it that the step changes.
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
    usage, own_lowerings = Usage(), lowerings or {}

    def attempt() -> ExportedStep:
        step = Step.of(step_fn, args, kwargs, state, carry, usage)
        with sized_observers(step.objects):
            return export_step(step)

    def export_step(step: Step) -> ExportedStep:
        has_composites = not str(stablehlo_version).startswith("0.")  # the oldest versions lack the op
        marked = FlashAttention() if composites is None and has_composites else composites
        program = _capture(step, marked, seed, own_lowerings, may_run=bool(reference))
        frozen = FrozenValues(step.walk(), program.varying)
        signature = _signature(step, program, frozen.by_path)
        signature.flatten_inputs(step.args, step.kwargs)  # the example must be a batch that the program takes
        module = lower(program, own_lowerings, export_node_metadata)
        recorded = _judge(step, program, signature, reference, check) if reference else None
        arrays = {name: _compact(plain(tensor)) for name, tensor in program.state.items()}
        return watching(ExportedStep(module, signature, arrays, recorded, stablehlo_version=stablehlo_version), frozen)

    try:
        return usage.run(attempt)
    except (ArgumentError, ArtifactError) as error:
        raise ExportError(str(error)) from error


def _capture(step: Step, composites: Any, seed: int, lowerings: Mapping[Any, Any], may_run: bool) -> Program:
    try:
        return capture(step, composites, seed, functools.partial(check_ops, lowerings))
    except Exception as error:
        if not (isinstance(composites, FlashAttention) and composites.was_marked):
            if may_run and UNKNOWN in str(error):  # eager tells a fault of the step from one of tracing
                check_runs_in_eager(step)
                advice = "The step runs in eager PyTorch, so move that line out of it, or report this as a bug."
                raise ExportError(str(error).replace(UNKNOWN, f"{UNKNOWN} {advice}")) from error.__cause__
            raise
    # Nobody asked for the composite, so it must not cost an export: it has no second derivative, for one.
    return _capture(step, None, seed, lowerings, may_run)


def _signature(step: Step, program: Program, constants: dict[str, Any]) -> Signature:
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
    names = [spec.name for spec in signature.inputs]
    inputs = (
        dataclasses.replace(spec, overwrites=tuple(names[other] for other in sorted(program.overwrites.get(index, ()))))
        for index, spec in enumerate(signature.inputs)
    )
    return dataclasses.replace(signature, inputs=tuple(inputs), constants=constants, checks=tuple(program.checks))


def _judge(step: Step, program: Program, signature: Signature, given: bool | Reference, check: bool) -> Reference:
    """Run the step in eager PyTorch, to check the program against it and to record a reference unless one is given."""
    cases: list[Case] = []

    def use(call: Call) -> None:
        if check:
            check_call(program, call)
        if not isinstance(given, Reference):
            cases.append(call.case())

    if check or not isinstance(given, Reference):
        nodes = zip(signature.state, program.function.parameters, program.function.results, strict=False)
        changed = [spec.name for spec, before, after in nodes if spec.kind == PARAMETER and after is not before]
        take_calls(step, program.state, signature, use, awaited=changed if program.conditions else ())
    return _with_input_names(given, signature) if isinstance(given, Reference) else Reference(tuple(cases))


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
