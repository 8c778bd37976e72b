"""Chooses the three eager calls that judge an export, and records them as a `Reference`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.aten import draws, torch_private
from trainhlo.aten.source import RefusalScope, lines_of, refuse
from trainhlo.eager.backends import compiled_cond
from trainhlo.eager.reference import batches, probe
from trainhlo.eager.reference.call import Call
from trainhlo.eager.reference.runner import Runner, Tensors
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.step_function import Step
from trainhlo.eager.usage import Usage
from trainhlo.errors import Error

_MAX_FURTHER_CALLS = 16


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
    usage = Usage()
    return usage.run(lambda: reference_of(Step.of(step_fn, args, kwargs, state, usage=usage), initial_state, signature))


def reference_of(step: Step, initial_state: Mapping[str, Any], signature: Signature | None) -> Reference:
    cases: list[Case] = []
    take_calls(step, initial_state, signature, lambda call: cases.append(call.case()))
    return Reference(tuple(cases))


def take_calls(
    step: Step,
    initial_state: Mapping[str, Any],
    signature: Signature | None,
    use: Callable[[Call], None],
    awaited: Collection[str] = (),
) -> None:
    """Take the first call, a later one and the probe, and `use` each. The step's objects end as they were.

    `awaited` names weights that only some calls change. If none of the three does, further calls look for one.
    """
    runner, example, unmoved = Runner(step, initial_state, signature), (step.args, step.kwargs), set(awaited)

    def take(call: Call) -> None:
        unmoved.difference_update([name for name in unmoved if call.update(name)])
        use(call)

    with in_eager(step, runner.initial):
        take(call := Call(runner, example, runner.initial))
        call.finish()
        # Other rates and other data, so that a program with either baked in does not pass.
        probe.halve_rates(step, runner.initial)
        take(call := _next_call(call, seed=1))
        take(call := _probe_call(call))
        for seed in range(3, 3 + _MAX_FURTHER_CALLS):
            if not unmoved:
                break
            call.finish()
            try:
                call = _next_call(call, seed)
            except (Exception, SystemExit):  # as a schedule does that has come to its end
                break
            if any(map(call.update, unmoved)):
                take(call)
                break


def check_runs_in_eager(step: Step) -> None:
    """Refuse the step if it raises on the example in eager PyTorch. Its objects end as they were."""
    with in_eager(step, {}), draws.Ordinals(step.usage.spares_generator()):
        step.call(*batches.copied((step.args, step.kwargs)))


@contextlib.contextmanager
def in_eager(step: Step, copies: Tensors) -> Iterator[None]:
    """Undo what the block does to the step's objects, and make its failure a refusal."""
    with Snapshot(step, with_values=True, copies=copies) as snapshot, RefusalScope(step.definition()) as scope:
        scope.frame = sys._getframe(2)  # the function whose `with` block this is
        try:
            with torch_private.without_torch_compile(), contextlib.ExitStack() as stack:
                if step.calls_cond:
                    stack.enter_context(compiled_cond(snapshot.heap.links.namespaces.values()))
                yield
        except Error:
            raise
        except (Exception, SystemExit) as error:
            cause = f"the step fails in eager PyTorch on the example batch, with {type(error).__name__}: {error}"
            refuse(cause.rstrip(". \n"), "Make it run there first, on a real batch.", lines_of(error), error)


def _next_call(previous: Call, seed: int) -> Call:
    """Take a call from where the objects are, on the most unlike batch that eager accepts and that spoils nothing."""
    runner = previous.runner
    example = runner.step.args, runner.step.kwargs
    for batch in batches.made_up(example, seed):
        with contextlib.suppress(Exception, SystemExit):  # we made the batch up, so the fault is ours
            if (call := Call(runner, batch, previous.expected)).not_finite <= previous.not_finite:
                return call
            call.start.put_back()
    return Call(runner, example, previous.expected)


def _probe_call(previous: Call) -> Call:
    """Take a call in which each update and each weight decay stands clear of rounding, if eager bears that."""
    runner, call = previous.runner, previous
    with contextlib.suppress(Exception, SystemExit):
        for attempt in range(1, probe.MAX_ATTEMPTS + 1):
            call.finish()
            is_last = probe.raise_rates(runner.step, call.before, call.expected) or attempt == probe.MAX_ATTEMPTS
            if is_last:
                probe.raise_weight_decay(runner.step, call.before, call.expected)
                probe.break_ties(runner.step, runner.initial)
            call = _next_call(call, seed=2)
            if is_last:
                break
        if call.not_finite <= previous.not_finite:
            return call
    previous.finish()
    return _next_call(previous, seed=2)
