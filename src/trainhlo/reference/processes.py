"""Takes the eager calls of a step that communicates, in step with the other processes.

Each call waits for all processes, so each of them must take the same calls. Nothing here may depend on one's own data.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trainhlo.aten import torch_private
from trainhlo.errors import Error, ExportError
from trainhlo.objects import naming
from trainhlo.reference import batches, probe
from trainhlo.reference.call import Call
from trainhlo.reference.record import in_eager
from trainhlo.reference.runner import Moment, Runner

T = TypeVar("T")
PATIENCE = 120.0  # seconds, beyond twice this process's own time for tracing
_ARRIVALS = "trainhlo/arrivals"


def has_company() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def meet(seconds_traced: float) -> None:
    """Wait for every process to come here. A collective would wait for half an hour, and then spoil the group."""
    store, count = torch_private.default_store(), dist.get_world_size()
    everyone, deadline = -(-store.add(_ARRIVALS, 1) // count) * count, time.monotonic() + PATIENCE + 2 * seconds_traced
    while (missing := everyone - store.add(_ARRIVALS, 0)) > 0:
        if time.monotonic() > deadline:
            store.add(_ARRIVALS, -1)
            raise ExportError(
                f"the step communicates with other processes, and {missing} of {count} have not traced it. Call export "
                "in every process, each with its own batch, and save in one. If you do, see the others' errors."
            )
        time.sleep(0.05)


def from_all(value: T) -> list[T]:
    """Return every process's value, by rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all(work: Callable[[], T]) -> T:
    """Do some work that may be refused in one process only, and raise in all of them then."""
    try:
        result = work()
    except Error as error:
        from_all(str(error))
        raise
    for rank, message in enumerate(from_all(None)):
        if message:
            raise ExportError(f"in process {rank}: {message}")
    return result


def take_calls(runner: Runner, use: Callable[[Call], None]) -> None:
    """Take the first call, a later one and the probe, and `use` each. The step's objects end as they were."""
    step, (form,) = runner.step, runner.step.forms
    runner.anywhere = lambda own: any(from_all(own))
    runner.may_fail_alone = False

    def accept(call: Call) -> Call:
        on_all(lambda: use(call))
        call.finish()
        return call

    def after(call: Call, seed: int) -> Call:
        return Call(runner, form, batches.permuted(form.example, seed), call.moment.after(form), call.expected)

    with in_eager(step, runner.initial):
        call = accept(Call(runner, form, form.example, Moment(), runner.initial))
        probe.halve_rates(step, runner.initial)
        call = accept(after(call, 1))
        probe.raise_rates(step, call.before, call.expected)
        probe.raise_weight_decay(step, call.before, call.expected)
        probe.break_ties(step, runner.initial)
        for group in (group for each in naming.optimizers(step.objects).values() for group in each.param_groups):
            for key in (key for key in ("lr", "weight_decay") if group.get(key) is not None):
                probe.set_value(group, key, from_all(float(group[key]))[0])
        accept(after(call, 2))
