"""Chooses the three rounds of eager calls that judge an export, and records them as a `Reference`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import COPY, Signature, edits_of
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.aten import torch_private
from trainhlo.aten.randomness.ordinals import SampleCounter
from trainhlo.aten.source import Code, RefusalScope, lines_of, refuse
from trainhlo.errors import Error
from trainhlo.objects.backends import compiled_cond, exact_cudnn
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant
from trainhlo.reference import batches, probe
from trainhlo.reference.call import Call
from trainhlo.reference.rounds import Round, Rounds
from trainhlo.reference.runner import EagerRunner, Tensors, copy_of_state

_MAX_FURTHER_ROUNDS = 16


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
        The first step, the second and a probe, with a tolerance for each tensor.

    Raises:
        ExportError: The step fails in eager PyTorch, or `initial_state` does not fit the objects.
    """
    step = Step([Variant.of(step_fn, args, kwargs)], state)
    return step.run(lambda: reference_of(step, initial_state, signature))


def reference_of(step: Step, initial_state: Mapping[str, Any], signature: Signature | None) -> Reference:
    cases: list[Case] = []
    if signature:
        step.variants[0].written |= {place for how, place, _ in edits_of(signature, signature.outputs) if how == COPY}
    runner = EagerRunner(
        step, copy_of_state(initial_state), dict.fromkeys(step.variants, signature) if signature else {}
    )
    take_calls(runner, lambda call, _: cases.append(call.case(call.signature)))
    return Reference(tuple(cases))


def take_calls(runner: EagerRunner, use: Callable[[Call, bool], None], awaited: Collection[str] = ()) -> None:
    """Take the first round, a later one and the probe, and `use` each call. The step's objects end as they were.

    `use` is also told whether the call is worth recording. A case holds all that its call changes, so a step's further
    shapes have only the probe's.

    `awaited` names weights that only some calls change. If none of the three does, further rounds look for one. They
    also look for a late update, if the probe was none.
    """
    step, rounds, unmoved, unrecorded = runner.step, Rounds(runner), set(awaited), set(runner.step.variants)
    wants_late_update = bool(awaited) and runner.processes.may_fail_alone
    counts: list[probe.StepCount] = []  # from the latest round that has moved any

    def accept(taken: Round, records_all: bool = False) -> Round:
        for call in taken.calls:
            unmoved.difference_update([name for name in unmoved if call.update(name)])
            is_recorded = records_all or call in taken.chain
            runner.processes.on_all(functools.partial(use, call, is_recorded))
            unrecorded.difference_update([call.variant] * is_recorded)
        rounds.go_on_from(taken)
        if wants_late_update:
            counts[:] = probe.step_counts(step, *taken.before_and_after) or counts
        return taken

    with in_eager(step, runner.initial):
        accept(rounds.take(seed=None))
        # Other learning rates and other data, so that a program with either baked in does not pass.
        probe.halve_rates(step, runner.initial)
        accept(_probe(rounds, accept(rounds.take(seed=1, repeats=True))), records_all=True)
        for seed in range(3, 3 + _MAX_FURTHER_ROUNDS):
            if not runner.processes.may_fail_alone or not (unmoved or unrecorded):
                break
            try:
                taken = rounds.take(seed)
            except (Exception, SystemExit):  # as a schedule does that has come to its end
                break
            if any(call.variant in unrecorded or any(map(call.update, unmoved)) for call in taken.calls):
                accept(taken, records_all=bool(unrecorded))
                unmoved.clear()
        for variant in unrecorded.intersection(rounds.failures):
            raise rounds.failures[variant]
        if late := _late_update(rounds, counts):
            accept(late)


def take_first_calls(runner: EagerRunner, use: Callable[[Call, bool], None]) -> None:
    """Do what `take_calls` does, with the first round alone."""
    with in_eager(runner.step, runner.initial):
        for call in Rounds(runner).take(seed=None).calls:
            use(call, True)


def check_runs_in_eager(step: Step) -> None:
    """Refuse the step if it raises on an example in eager PyTorch. Its objects end as they were."""
    with in_eager(step, {}), SampleCounter(step.usage.spares_generator()):
        failed = []
        for variant in step.variants:
            try:
                step.call(variant, *batches.copied(variant.example))
            except (Exception, SystemExit):
                if not step.is_job:
                    raise
                failed.append(variant)  # it may need what a later step leaves
        for variant in failed:
            step.call(variant, *batches.copied(variant.example))


@contextlib.contextmanager
def in_eager(step: Step, copies: Tensors) -> Iterator[None]:
    """Undo what the block does to the step's objects, and make its failure a refusal."""
    with (
        step.snapshot(with_values=True, copies=copies) as snapshot,
        RefusalScope(step.variants[0].definition()) as scope,
    ):
        scope.frame = sys._getframe(2)  # the function whose `with` block this is
        try:
            with torch_private.without_torch_compile(), exact_cudnn(), contextlib.ExitStack() as stack:
                if step.calls_cond:
                    stack.enter_context(compiled_cond(snapshot.walk))
                yield
        except Error:
            raise
        except (Exception, SystemExit) as error:
            cause = f"the step fails in eager PyTorch on the example batch, with {type(error).__name__}: {error}"
            way_out = "Make it run there first, on a real batch."
            refuse(cause.rstrip(". \n"), way_out, lines_of(error), error, Code.FAILS_IN_EAGER)


def _probe(rounds: Rounds, previous: Round) -> Round:
    """Take a late round in which each update and each weight decay stands clear of rounding, if eager bears it."""
    runner = rounds.runner
    if not runner.processes.may_fail_alone:
        return _take_raised(rounds, previous, is_late=True)
    # A schedule inside the optimizer may have ended by then, with an error or at a learning rate of 0.
    for is_late in (True, False) if probe.step_counts(runner.step, *previous.before_and_after) else (False,):
        with contextlib.suppress(Exception, SystemExit):
            taken = _take_raised(rounds, previous, is_late)
            if all(map(rounds.spoils_nothing, taken.calls)) and (not is_late or any(map(_trains, taken.chain))):
                return taken
        rounds.go_on_from(previous)
    return rounds.take(seed=2)


def _take_raised(rounds: Rounds, taken: Round, is_late: bool) -> Round:
    """Raise the learning rates by what each round shows, starting with `taken`, and return the last round."""
    runner = rounds.runner
    for attempt in range(1, probe.MAX_ATTEMPTS + 1):
        is_settled = probe.raise_rates(runner.step, *taken.before_and_after)
        if is_settled or attempt == probe.MAX_ATTEMPTS or not runner.processes.may_fail_alone:
            break
        taken = rounds.take(seed=2, with_branches=False)
    probe.raise_weight_decay(runner.step, *taken.before_and_after)
    if is_late:
        probe.skip_steps(probe.step_counts(runner.step, *taken.before_and_after))
    probe.break_ties(runner.step, runner.initial)
    probe.share_settings(runner.step, runner.processes)
    return rounds.take(seed=2)


def _late_update(rounds: Rounds, counts: list[probe.StepCount]) -> Round | None:
    """If the step counts are still low, move them on, and return the next round that trains."""
    if not counts or probe.is_late(counts):
        return None
    probe.skip_steps(counts)
    with contextlib.suppress(Exception, SystemExit):
        for seed in range(_MAX_FURTHER_ROUNDS):
            taken = rounds.take(3 + _MAX_FURTHER_ROUNDS + seed, with_branches=False)
            if not all(map(rounds.spoils_nothing, taken.calls)):
                break
            if any(map(_trains, taken.chain)):
                return taken
    return None


def _trains(call: Call) -> bool:
    weights = (spec.name for spec in call.signature.state if spec.kind == PARAMETER)
    return any(call.expected[name] is not call.before[name] for name in weights)
