"""Defines `export` and `export_steps`, which run the stages in order: capture, lower, and compare with eager."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from trainhlo import progress
from trainhlo.artifact.reference import Case, Reference, for_signature
from trainhlo.artifact.signature import Signature
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.aten.program import Program
from trainhlo.aten.source import Code
from trainhlo.capture import meta_device
from trainhlo.capture.driver import capture
from trainhlo.capture.feature import Feature
from trainhlo.capture.session import MakeFeatures, Session
from trainhlo.errors import ArgumentError, ArtifactError, ExportError
from trainhlo.exported import ExportedStep
from trainhlo.features.all import all_features
from trainhlo.features.collectives import batch_norm, dtensors
from trainhlo.features.collectives.replicas import OneReplica, Replicas, communicates
from trainhlo.job import ExportedJob
from trainhlo.lower.module import check_ops, lower
from trainhlo.objects.collector import without_full_collections
from trainhlo.objects.constants import constants_of
from trainhlo.objects.observers import sized_observers
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import read_only
from trainhlo.objects.variants import Example, Variant, variants_of
from trainhlo.objects.weak import weakly
from trainhlo.reference import processes
from trainhlo.reference.call import Call
from trainhlo.reference.record import check_runs_in_eager, take_calls, take_first_calls
from trainhlo.reference.runner import EagerRunner
from trainhlo.reference.self_check import check_call
from trainhlo.watching import Watch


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
    validate: bool = True,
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
        carry: For a pure function, the number of leading arguments that it returns updated. They are the state,
            named by their dict keys or parameter names. The other results are the outputs; a single one has no tuple.
        composites: The modules, functions and optimizers to keep whole, each mapped to a `Composite` or a name. By
            default only long or half-precision attention is.
        lowerings: JAX functions for ops that trainhlo cannot lower, by op. A key that matches no op gives a warning.
            Each gets the op's arguments, with JAX arrays for tensors and defaults filled in. For an op that writes to
            arguments, it returns their new values after the op's own results.
        export_node_metadata: Whether each op's location gets its layer and source line.
        seed: The seed of the program's random numbers.
        stablehlo_version: The oldest StableHLO that must read the module, such as "1.3.0". By default, the oldest from
            1.0.0 on that has all its ops.
        reference: Whether to run the step in eager PyTorch, so that `verify` has results to compare with. A `Reference`
            is used as it is.
        check: Whether to compare the traced step with eager PyTorch over three calls, and refuse it if they differ.
            `reference=False` skips this too.
        validate: Whether the program raises `StepError` wherever PyTorch raises on values, as for a label that is out
            of range. Without that, such a batch spoils the state. The step's own checks stay.

    Returns:
        The exported step, which can be saved, verified and compiled.

    Raises:
        ExportError: The program could not do what the step does, or an argument is wrong. The message names your line,
            the cause and the fix.
    """
    options = Options(
        carry, composites, lowerings or {}, export_node_metadata, seed, stablehlo_version, reference, check, validate
    )
    return _export(lambda: [Variant.of(step_fn, args, kwargs)], state, options, as_job=False)


def export_steps(
    steps: Mapping[str, tuple[Callable[..., Any], Sequence[tuple[Any, ...] | Example]]],
    *,
    state: Mapping[str, Any] | None = None,
    carry: int = 0,
    composites: Mapping[Any, Any] | None = None,
    lowerings: Mapping[Any, Callable[..., Any]] | None = None,
    export_node_metadata: bool = False,
    seed: int = 0,
    stablehlo_version: str | None = None,
    reference: bool = True,
    check: bool = True,
    validate: bool = True,
) -> ExportedJob:
    """Turn several steps over one state, such as training and evaluation, into a job with a program for each example.

    The steps may be called in any order. The model, the optimizer and the rest are left as they were.

    Args:
        steps: By name, each step's function and a list of its examples, one for each shape or constant argument. An
            example is a tuple of positional arguments or an `Example`.
        state: As for `export`, and for all steps. So are the other arguments.
        carry: The number of leading arguments that every step returns updated.
        composites: What to keep whole. A key must match in some step.
        lowerings: JAX functions for ops that trainhlo cannot lower.
        export_node_metadata: Whether each op's location gets its layer and source line.
        seed: The seed of the random numbers.
        stablehlo_version: The oldest StableHLO that must read the modules.
        reference: Whether to run the steps in eager PyTorch, so that `verify` has results to compare with.
        check: Whether to compare the traced steps with eager PyTorch, and refuse them if they differ.
        validate: Whether the programs raise `StepError` wherever PyTorch raises on values.

    Returns:
        The job, which maps each name to its step, and can be saved and verified.

    Raises:
        ExportError: The programs could not do what the steps do, or an argument is wrong.
    """
    if isinstance(reference, Reference):
        raise ExportError("a Reference is for one program, and a job records its own: pass reference=True")
    options = Options(
        carry, composites, lowerings or {}, export_node_metadata, seed, stablehlo_version, reference, check, validate
    )
    return _export(lambda: variants_of(steps), state, options, as_job=True)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `export` and `export_steps` share."""

    carry: int
    composites: Mapping[Any, Any] | None
    lowerings: Mapping[Any, Callable[..., Any]]
    export_node_metadata: bool
    seed: int
    stablehlo_version: str | None
    reference: bool | Reference
    check: bool
    validate: bool
    features: MakeFeatures = lambda _: ()  # beside the usual ones
    probes: bool = True  # or else one round of eager calls is all
    records: bool = True  # whether those calls are kept as a reference
    # May change those two, given the modules and the frozen values.
    revise: Callable[[Options, list[bytes], dict[str, Any]], Options] = lambda options, *_: options
    watches: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ExportError(f"seed={self.seed!r}: give an integer from 0 to 2**32 - 1")
        for op, lowering in self.lowerings.items():
            if not (hasattr(op, "overloadpacket") or hasattr(op, "overloads")) or not callable(lowering):
                raise ExportError(f"lowerings= has {op!r}: map ops such as torch.ops.aten.erf.default to JAX functions")


def _export(
    variants: Callable[[], list[Variant]], objects: Mapping[str, Any] | None, options: Options, as_job: bool
) -> Any:
    with _as_export_errors():
        step = Step(variants(), objects, options.carry)  # before the thread that shows progress, or it would count
    return export_variants(step, options, as_job)


def export_variants(step: Step, options: Options, as_job: bool) -> Any:
    """Return a job or, for a step with one variant, just its program."""

    def attempt() -> ExportedStep | ExportedJob:
        dtensors.check_not_sharded(step)
        with sized_observers(step.objects), batch_norm.also_on_cpu():
            return _export_step(step, options, as_job)

    with _as_export_errors(), progress.shown("export"), without_full_collections():
        dtensors.check_not_flattened(step)
        return step.run(attempt)


@contextlib.contextmanager
def _as_export_errors() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArtifactError) as error:
        raise ExportError(str(error)) from error


def _export_step(step: Step, options: Options, as_job: bool) -> ExportedStep | ExportedJob:
    if options.reference:
        meta_device.check_has_values(step)
    began = time.monotonic()
    captured = _capture(step, options)
    with processes.reporting_waits():
        return _export_captured(step, captured, options, as_job, time.monotonic() - began)


def _export_captured(
    step: Step, captured: list[Program], options: Options, as_job: bool, seconds_traced: float
) -> ExportedStep | ExportedJob:
    version = options.stablehlo_version
    constants = constants_of(step.walk(), captured[0].varying)
    replicas = OneReplica()
    if any(map(communicates, captured)):
        if step.follows_loop:
            raise ExportError(
                "a step under jit cannot communicate with other processes. Run it in one process with "
                'device=trainhlo.Mesh({"data": n}), or use trainhlo.export in each.'
            )
        if as_job:
            raise ExportError(
                "a job's steps cannot communicate with other processes. Export the job of one process, for the whole "
                "batch, and spread it with trainhlo convert --mesh data=N."
            )
        if isinstance(options.reference, Reference):
            raise ExportError("a Reference is for one process, and this step records its own: pass reference=True")
        replicas = Replicas(captured[0], options.seed, seconds_traced, step.variants[0].definition())
        captured = [replicas.captured]
    # Eager PyTorch judges each program on the whole state. In a job, each is then saved without what it leaves idle.
    whole = dict(zip(step.variants, captured, strict=True))
    programs = {variant: program.trimmed() if as_job else program for variant, program in whole.items()}
    on_whole_state = {variant: _signature(variant, program, constants) for variant, program in whole.items()}
    signatures = {variant: _within(on_whole_state[variant], program.state) for variant, program in programs.items()}
    lowered = [replicas.program(program, signatures[variant]) for variant, program in programs.items()]
    modules = lower(lowered, options.lowerings, options.export_node_metadata)

    initial = meta_device.stored_state(captured[0], on_whole_state[step.variants[0]])
    runner = EagerRunner(step, initial, on_whole_state, replicas.processes)
    options = options.revise(options, modules, constants)
    references = _judge(runner, whole, signatures, options) if options.reference else {}
    # To trace a step that communicates would wait for the other processes.
    trace = (lambda _: []) if isinstance(replicas, Replicas) else _tracer(options, as_job)
    watch = Watch(step, captured, modules, trace) if options.watches else None
    state, steps = {name: read_only(tensor) for name, tensor in initial.items()}, []
    for variant, module in zip(step.variants, progress.counted("writing StableHLO", modules), strict=True):
        own_state = {name: state[name] for name in programs[variant].state if name in state}
        parts = replicas.joined(signatures[variant], own_state, references.get(variant))
        steps.append((variant.name, exported := ExportedStep(module, *parts, stablehlo_version=version)))
        exported.watch = watch
    return ExportedJob(on_whole_state[step.variants[0]].state, state, steps, watch) if as_job else steps[0][1]


def _tracer(options: Options, as_job: bool) -> Callable[[Step], list[bytes]]:
    """Return a function that gives a step's modules again. It keeps none of the user's layers alive."""
    composites = [(weakly(key), value) for key, value in (options.composites or {}).items()]
    options = dataclasses.replace(options, composites=options.composites and {}, reference=False)

    def modules_of(step: Step) -> list[bytes]:
        again = dataclasses.replace(
            options, composites={key(): value for key, value in composites} or options.composites
        )
        with sized_observers(step.objects):
            programs = [program.trimmed() if as_job else program for program in _capture(step, again)]
        return lower(programs, options.lowerings, options.export_node_metadata)

    return lambda step: step.run(functools.partial(modules_of, step))


def _capture(step: Step, options: Options) -> list[Program]:
    has_composites = not str(options.stablehlo_version).startswith("0.")  # the oldest versions lack the op

    def features(session: Session) -> list[Feature]:
        return [*all_features(session, options.composites, has_composites), *options.features(session)]

    try:
        return capture(step, features, options.seed, options.validate, functools.partial(check_ops, options.lowerings))
    except ExportError as error:
        # Eager tells a fault of the step from one of tracing. But it may wait for processes that never come.
        if options.reference and Code.UNKNOWN_CAUSE in error.codes and not processes.are_several():
            check_runs_in_eager(step)
            advice = "The step runs in eager PyTorch, so move that line out of it, or report this as a bug."
            raise ExportError(f"{error}\n{advice}") from error.__cause__
        raise


def _signature(variant: Variant, program: Program, constants: dict[str, Any]) -> Signature:
    signature = Signature.from_example(
        program.state,
        *variant.example,
        outputs=program.outputs,
        aliases=program.aliases,
        nonzero=program.nonzero,
        arg_names=variant.arg_names,
        kinds=program.kinds,
        owners=program.owners,
    )
    names = [spec.name for spec in signature.inputs]
    inputs = (
        dataclasses.replace(spec, overwrites=tuple(names[other] for other in sorted(program.overwrites.get(index, ()))))
        for index, spec in enumerate(signature.inputs)
    )
    signature = dataclasses.replace(signature, inputs=tuple(inputs), constants=constants, checks=tuple(program.checks))
    signature = meta_device.without_weights(signature, program)
    signature.flatten_inputs(*variant.example)  # the example must be a batch that the program takes
    return signature


def _within(signature: Signature, names: Collection[str]) -> Signature:
    return dataclasses.replace(signature, state=tuple(spec for spec in signature.state if spec.name in names))


def _judge(
    runner: EagerRunner, programs: dict[Variant, Program], signatures: dict[Variant, Signature], options: Options
) -> dict[Variant, Reference]:
    """Run the step in eager PyTorch, to check each program against it and to record references unless one is given."""
    supplied, cases = options.reference, {variant: list[Case]() for variant in programs}

    def use(call: Call, is_worth_recording: bool) -> None:
        progress.note(f"comparing {call.variant.name} with eager PyTorch, call {call.position.calls + 1}")
        if options.check:
            check_call(programs[call.variant], call)
        if is_worth_recording and options.records and not isinstance(supplied, Reference):
            cases[call.variant].append(call.case(signatures[call.variant]))

    if options.check or not isinstance(supplied, Reference):
        written = {name for program in programs.values() if program.conditions for name in program.written()}
        weights = {spec.name for signature in signatures.values() for spec in signature.state if spec.kind == PARAMETER}
        progress.note("running eager PyTorch")
        take_calls(runner, use, awaited=written & weights) if options.probes else take_first_calls(runner, use)
    if isinstance(supplied, Reference):
        return {variant: for_signature(supplied, signature) for variant, signature in signatures.items()}
    return {variant: Reference(tuple(recorded)) for variant, recorded in cases.items() if options.records}
