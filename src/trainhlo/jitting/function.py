"""Defines `jit`. Each call picks a program that fits the objects as they are, or exports one, and runs it."""

from __future__ import annotations

import collections
import functools
import gc
import logging
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo import interrupts
from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.aten import torch_private
from trainhlo.aten.source import user_level
from trainhlo.errors import ArgumentError, ExportError
from trainhlo.exported import Kernels
from trainhlo.exporting import Options, export_variants
from trainhlo.jitting import calls, reasons
from trainhlo.jitting.building import Builder, Lessons, LoopStep
from trainhlo.jitting.calls import Batch, Call, PartialVariant
from trainhlo.jitting.program import LoopProgram
from trainhlo.jitting.routes import Route
from trainhlo.jitting.situation import Situation
from trainhlo.jitting.survey import Survey
from trainhlo.job import ExportedJob
from trainhlo.objects import away
from trainhlo.objects.entries import number_dtype
from trainhlo.objects.step import is_in_step
from trainhlo.objects.tensors import like, plain
from trainhlo.objects.variants import argument_names
from trainhlo.run.protocol import Runtime

_log = logging.getLogger("trainhlo")
_CAUSES: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)


def jit(
    step_fn: Callable[..., Any] | None = None,
    *,
    runtime: Runtime = "xla",
    device: Any = None,
    kernels: Kernels = None,
    precision: str | None = None,
    verify: bool = True,
    keep_grads: bool = False,
    state: Mapping[str, Any] | None = None,
    composites: Mapping[Any, Any] | None = None,
    lowerings: Mapping[Any, Callable[..., Any]] | None = None,
    export_node_metadata: bool = False,
    stablehlo_version: str | None = None,
    reference: bool = True,
    check: bool = True,
    validate: bool = True,
) -> Any:
    """Make a training step run as a StableHLO program, inside a loop that stays as it is.

    The model, the optimizer and the step's other objects have the results of each call, and the next call takes
    whatever the loop has done to them. Another shape, mode or structure gets another program.

    Args:
        step_fn: The function that takes one step. Without it, the result is a decorator.
        runtime: Where it runs, as for `ExportedStep.compile`.
        device: A device of that runtime, or a `Mesh`. With several processes, each passes the whole batch.
        kernels: JAX functions to run in place of composites, by the composites' names.
        precision: As for `verify`.
        verify: Whether each new program is checked on the runtime against eager PyTorch, before it trains.
        keep_grads: Whether the loop can read the gradients that the step has applied. They take the model's size.
        state: As for `export`. So are the other arguments.
        composites: What to keep whole.
        lowerings: JAX functions for ops that trainhlo cannot lower.
        export_node_metadata: Whether each op's location gets its layer and source line.
        stablehlo_version: The oldest StableHLO that must read the modules.
        reference: Whether eager PyTorch runs the step for each new program. Without that, nothing is checked.
        check: Whether to compare the traced step with eager PyTorch, and refuse it if they differ.
        validate: Whether a call raises wherever PyTorch raises on values.

    Returns:
        A function that takes and returns what `step_fn` does. Its `export()` gives the calls so far as an
            `ExportedJob`, from the present state.

    Raises:
        ArgumentError: An argument is wrong. A call raises what `export`, `verify` and a compiled step do.
    """
    options = Options(
        0,
        composites,
        lowerings or {},
        export_node_metadata,
        0,
        stablehlo_version,
        bool(reference),
        check,
        validate,
        watches=False,
    )

    def decorate(step_fn: Callable[..., Any]) -> Any:
        if not callable(step_fn):
            raise ArgumentError(f"step_fn is {describe(step_fn)}: pass the function that takes one step")
        builder = Builder(state, options, runtime, device, kernels, precision, verify and bool(reference), keep_grads)
        jitted = _Jitted(step_fn, builder)

        # A plain function, so that it can be a method, and an export finds the objects behind it.
        @functools.wraps(step_fn, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            return step_fn(*args, **kwargs) if is_in_step() else jitted(args, kwargs)

        step.export = jitted.export  # type: ignore[attr-defined]
        return step

    return decorate if step_fn is None else decorate(step_fn)


@dataclass
class _Form:
    """The calls that have one key, and so differ only in the values of their tensors and in their other arguments."""

    names: dict[tree.Path, str]  # of those other arguments
    example: Batch  # with None for them
    constants: list[dict[tree.Path, Any]] = field(default_factory=list)  # those that each program was exported with
    programs: list[LoopProgram] = field(default_factory=list)
    situations: list[Situation] = field(default_factory=list)  # the latest first


class _Jitted:
    """The programs of one step function."""

    def __init__(self, function: Callable[..., Any], builder: Builder) -> None:
        self._function, self._builder = function, builder
        self._name = getattr(function, "__name__", type(function).__name__)
        self._forms: dict[Any, _Form] = {}
        self._passed: dict[str, Any] = {}  # the present call's arguments beside its batch
        self._latest: LoopProgram | None = None
        self._lessons: dict[LoopProgram, Lessons] = {}
        self._varying: list[Route] = []  # what the loop changes, so that it is an input
        self._suspects: set[Route] = set()
        self._fixed: set[Route] = set()  # what it changes too, but Python needs the value of
        # Functions with one definition count together, since a loop may define and wrap its step again and again.
        self._causes = _CAUSES[getattr(function, "__code__", None) or id(self)]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with away.LOCK:
            with torch_private.without_function_modes():
                call = calls.parse(args, kwargs)
                form = self._forms.get(call.key) or self._new_form(call, (args, kwargs))
                if call.others or self._passed:
                    self._passed.clear()
                    self._passed.update(zip(form.names.values(), call.others.values(), strict=True))
                situation = self._find(form)
            if situation is None:
                situation = self._export(form, call, (args, kwargs))
                self._forms[call.key] = form
            return interrupts.safely_interruptible(functools.partial(self._run, form, situation, call, (args, kwargs)))

    def _run(self, form: _Form, situation: Situation, call: Call, batch: Batch) -> Any:
        program = self._latest = situation.program
        with torch_private.without_function_modes():
            outputs = situation.run(batch, call.tensors)
            # The export has shown that the program fits whatever its own calls leave.
            if situation.may_have_changed() and not any(
                x.program is program and x.guard.holds() for x in form.situations
            ):
                self._settle(form, program, program.survey())
        return outputs

    def _new_form(self, call: Call, batch: Batch) -> _Form:
        positional = argument_names(self._function, len(batch[0]))
        names = {
            path: ".".join(map(str, (path[1] if path[0] else positional[path[1]], *path[2:]))) for path in call.others
        }
        example = calls.replaced(batch, dict.fromkeys(call.others))
        return _Form(names, tree.map_leaves(lambda tensor: like(tensor, plain(tensor).clone()), example))

    def _find(self, form: _Form) -> Situation | None:
        for index, situation in enumerate(form.situations):
            if situation.guard.holds():
                form.situations.insert(0, form.situations.pop(index))
                return situation
        for program in reversed(form.programs):
            if (survey := program.survey()).facts in program.trusted:
                return self._settle(form, program, survey)
        return None

    def _settle(self, form: _Form, program: LoopProgram, survey: Survey) -> Situation:
        """Bind a program to the objects of a survey, whose facts it is known to fit."""
        if survey.facts not in program.trusted:
            program.trusted.append(survey.facts)
        for other in self._forms.values():
            other.situations = [situation for situation in other.situations if not situation.guard.is_outdated()]
        others = (x for x in form.situations if x.program is not program or x.facts != survey.facts)
        form.situations = [Situation(program, survey), *others]
        return form.situations[0]

    def _export(self, form: _Form, call: Call, batch: Batch) -> Situation:
        with torch_private.without_function_modes():
            reason = reasons.find(form.programs, self._latest, call, self._suspects)
        _log.info("a new program for %s, since %s", self._name, reason.text)
        new = [route for route in reason.numbers if route not in self._varying and route not in self._fixed]
        lessons = self._lessons.get(reason.same_objects) if reason.same_objects else None
        variant = self._variant(form, calls.replaced(batch, dict.fromkeys(call.others)), {})
        ways = _ways(self._varying, new, lessons)
        for varying, known in ways:
            try:
                program, learnt = self._builder.build(variant, self._passed, varying, known)
                break
            except ExportError as error:
                if (varying, known) == ways[-1]:
                    raise
                _log.info("trying again with less assumed, since %s", str(error).partition("\n")[0])
        self._fixed |= {*self._varying, *new} - set(varying)
        self._varying = varying
        gc.collect()  # what is left of the export holds views of the weights, which could then not leave
        with torch_private.without_function_modes():
            survey = program.survey()
            reasons.check_gradients(survey)
            situation = self._settle(form, program, survey)
        self._lessons[program] = learnt
        form.programs.append(program)
        form.constants.append({path: value for path, value in call.others.items() if tree.is_constant(value)})
        self._causes[reason.cause] += 1
        if self._causes[reason.cause] == reasons.MANY:
            message = f"{self._name} has been exported {reasons.MANY} times, since {reason.cause}. {reason.cure}"
            warnings.warn(message, stacklevel=user_level())
        return situation

    def _variant(self, form: _Form, example: Batch, supplied: dict[tree.Path, Any]) -> PartialVariant:
        """Return the variant for an example. An argument that is not `supplied` otherwise is the present call's."""
        passed = {path: functools.partial(_passed_as, self._passed, name) for path, name in form.names.items()}
        supplies = {path: supply for path, supply in (passed | supplied).items() if supply}
        names = argument_names(self._function, len(example[0]))
        return PartialVariant(self._name, self._function, *example, names, supplied=supplies)

    def export(self) -> ExportedJob:
        """Export the calls that have run so far as a job with one step, which goes on from the present state.

        A number that has differed from call to call is a scalar argument. For an object, such as a model, pass None.
        """
        varying = {route.label for route in self._varying if route.parent and route.parent.root is self._passed}
        variants: dict[str, PartialVariant] = {}
        for form in self._forms.values():
            for constants in form.constants:
                numbers = {path: value for path, value in constants.items() if form.names[path] in varying}
                scalars = {path: torch.tensor(value, dtype=number_dtype(value)) for path, value in numbers.items()}
                example = calls.replaced(form.example, constants | scalars)
                supplied = dict.fromkeys(constants) | dict.fromkeys(numbers, operator.methodcaller("item"))
                variants.setdefault(repr(tree.map_leaves(describe, example)), self._variant(form, example, supplied))
        if not variants:
            raise ExportError(f"{self._name} has not been called yet: call it once, or use trainhlo.export")
        others = [route for route in self._varying if not (route.parent and route.parent.root is self._passed)]
        with away.LOCK:
            step = LoopStep(list(variants.values()), self._builder.declared, self._passed, others)
            return export_variants(step, self._builder.options, as_job=True)


def _passed_as(passed: dict[str, Any], name: str, _: None) -> Any:
    return passed[name]


def _ways(varying: list[Route], new: list[Route], lessons: Lessons | None) -> list[tuple[list[Route], Lessons | None]]:
    """List the ways to try an export, each with less assumed: Python may need the value of a number, as for a size."""
    without_one = [[route for route in new if route is not left_out] for left_out in new if 1 < len(new) <= 4]
    ways = [(varying + new, lessons), *((varying + rest, None) for rest in without_one), (varying, None), ([], None)]
    return [way for index, way in enumerate(ways) if way not in ways[:index]]
