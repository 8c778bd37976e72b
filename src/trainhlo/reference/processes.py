"""Keeps the eager calls of a step that communicates in step with the other processes.

Each call waits for all processes, so each of them must take the same calls. No choice may depend on one's own data.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trainhlo.aten import torch_private
from trainhlo.errors import Error, ExportError

T = TypeVar("T")
PATIENCE = 120.0  # seconds, beyond twice this process's own time for tracing
_ARRIVALS = "trainhlo/arrivals"


def are_several() -> bool:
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


class OneProcess:
    """Takes decisions for a step that does not communicate."""

    may_fail_alone = True  # whether a call may be tried on a batch that it may reject

    def anywhere(self, holds: bool) -> bool:
        return holds

    def of_first(self, value: T) -> T:
        return value

    def on_all(self, work: Callable[[], None]) -> None:
        """Do some work that may be refused in one process only, and raise in all of them then."""
        work()


class AllProcesses(OneProcess):
    """Takes the same decisions in every process."""

    may_fail_alone = False

    def anywhere(self, holds: bool) -> bool:
        return any(from_all(holds))

    def of_first(self, value: T) -> T:
        return from_all(value)[0]

    def on_all(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Error as error:
            from_all(str(error))
            raise
        for rank, message in enumerate(from_all(None)):
            if message:
                raise ExportError(f"in process {rank}: {message}")
