"""Shows what a long export, verification or bisection is doing, to a person at a terminal or in a notebook."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from trainhlo import interrupts
from trainhlo.errors import printable

T = TypeVar("T")

DELAY = 2.0  # seconds before anything is shown
_TICK = 0.25
_STAGE, _COUNTED = "{desc} [{elapsed}]", "{desc} {n}/{total} |{bar}| [{elapsed}]"


class _Line(tqdm):  # type: ignore[type-arg]
    """The line of one task. tqdm's own thread and process lock would outlive it, so it has neither."""

    monitor_interval = 0
    _lock = threading.RLock()
    task = ""


_line: contextvars.ContextVar[_Line | None] = contextvars.ContextVar("line", default=None)


def _has_audience() -> bool:
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or getattr(sys.stderr, "isatty", lambda: False)()


@contextlib.contextmanager
def shown(task: str) -> Iterator[None]:
    """Show a line for the block once it takes long, and clear it afterwards. An inner block uses the outer line."""
    if _line.get() is not None or not _has_audience():
        yield
        return
    done = threading.Event()
    with _Line(desc=task, bar_format=_STAGE, delay=DELAY, leave=False, miniters=0, dynamic_ncols=True) as line:

        def keep_time() -> None:  # a compiler may work for minutes without a word
            while not done.wait(_TICK):
                line.update(0)

        line.task, token, clock = task, _line.set(line), threading.Thread(target=keep_time, daemon=True)
        try:
            clock.start()
            yield
        finally:
            done.set()
            _line.reset(token)
            clock.join()


def note(stage: str, done: int = 0, total: int | None = None) -> None:
    """Say what the present task is doing now. It may be interrupted here."""
    interrupts.check()
    if (line := _line.get()) is not None:
        with line.get_lock():
            line.desc = f"{line.task}: {printable(stage)}"
            line.n = line.last_print_n = done
            line.total, line.bar_format = total, _COUNTED if total else _STAGE


def say(message: str) -> None:
    """Write a line that stays, also where no person watches, as in the log of a job."""
    if sys.stderr is not None:
        _Line.write(f"trainhlo: {message}\n", file=sys.stderr, end="")  # at once, or those of processes would mix
        sys.stderr.flush()


def counted(stage: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and show how many are done."""
    for done, item in enumerate(items):
        note(stage, done, len(items))
        yield item
