"""Keeps the eager calls of a step that communicates in step with the other processes.

Each call waits for all processes, so each of them must take the same calls. No choice may depend on one's own data.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from trainhlo import progress
from trainhlo.aten import torch_private
from trainhlo.aten.source import written_by
from trainhlo.errors import Error, ExportError

T = TypeVar("T")
PATIENCE = 120.0  # seconds, beyond twice this process's own time for tracing
SILENCE = 5.0  # seconds for which a wait is not mentioned
_ARRIVALS = "trainhlo/arrivals"


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def meet(seconds_traced: float) -> None:
    """Wait for every process to come here. A collective would wait for half an hour, and then spoil the group."""
    store, count = torch_private.default_store(), dist.get_world_size()
    everyone, began = -(-store.add(_ARRIVALS, 1) // count) * count, time.monotonic()
    patience, has_told = PATIENCE + 2 * seconds_traced, False
    while (missing := everyone - store.add(_ARRIVALS, 0)) > 0:
        progress.note("waiting for the other processes", count - missing, count)
        if (waited := time.monotonic() - began) >= SILENCE and not has_told:
            has_told = True
            progress.say(
                f"process {dist.get_rank()} is waiting for {missing} of {count} processes to trace this step, which "
                f"communicates. Call export in every process. It gives up after {patience:.0f} s."
            )
        if waited > patience:
            store.add(_ARRIVALS, -1)
            raise ExportError(
                f"the step communicates with other processes, and {missing} of {count} have not traced it. Call export "
                "in every process, each with its own batch, and save in one. If you do, see the others' errors."
            )
        time.sleep(0.05)


@contextlib.contextmanager
def reporting_waits() -> Iterator[None]:
    """Say so if the block hangs in a collective, as an eager call does when another process has failed or is late."""
    if not are_several():
        yield
        return
    thread, rank, done = threading.get_ident(), dist.get_rank(), threading.Event()

    def watch() -> None:
        before, told, cpu_seconds = None, None, 0.0
        while not done.wait(SILENCE / 2):
            frames = list(traceback.walk_stack(sys._current_frames()[thread]))
            place = [(id(frame), frame.f_lasti) for frame, _ in frames]
            module = frames[0][0].f_globals.get("__name__", "")
            # DDP waits inside `backward`, where only an idle processor tells a wait from work.
            is_idle = time.process_time() - cpu_seconds < SILENCE / 100
            is_waiting = module.startswith("torch.distributed") or (is_idle and module.startswith("torch."))
            if is_waiting and told != place == before:
                lines = (f"{frame.f_code.co_filename}:{number}" for frame, number in frames)
                line = next((line for line in lines if written_by(line) != "framework"), "export")
                progress.say(
                    f"process {rank} is waiting for the other processes in a collective, at {line}. Call export in "
                    "every process. If you do, see the others' errors."
                )
                told = place
            before, cpu_seconds = place, time.process_time()
            del frames  # they hold the step's tensors

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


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
