"""Runs an export again and again, until it has nothing more to learn about the step.

Some things show only halfway through tracing: that a counter is state, or that a line branches on data. The attempt
then keeps what it has learnt, and ends with `TraceAgain`. A plain step needs one attempt. To see the others, call
`logging.getLogger("trainhlo").setLevel(logging.INFO)`.
"""

from __future__ import annotations

import contextvars
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from trainhlo import interrupts
from trainhlo.aten.source import Code, written_by

T = TypeVar("T")

_log = logging.getLogger("trainhlo")
# Tracing switches PyTorch's settings for the whole process, so exports take turns.
_ONE_AT_A_TIME = threading.RLock()


class TraceAgain(BaseException):
    """Ends an attempt. Its text is the reason."""


class Attempts:
    """The attempts of one export. What they learn only ever grows, so they come to an end."""

    def __init__(self) -> None:
        self.reason: str | None = None  # set once the present attempt must end, since the step may catch the exception
        self._memories: dict[Any, Any] = {}
        self._fallbacks: dict[str, bool] = {}  # whether each has been taken
        self._refusal: Exception | None = None

    def run(self, attempt: Callable[[], T]) -> T:
        """Return the result of the first attempt that does not ask for another."""
        with _ONE_AT_A_TIME:
            for number in itertools.count(2):
                self.reason = None
                try:
                    # In a copy, since a context variable that the step has set cannot be unset.
                    return contextvars.copy_context().run(interrupts.safely_interruptible, attempt, _is_users)
                except TraceAgain as reason:
                    _log.info("attempt %d, since %s", number, str(reason))
        raise AssertionError("the count has no end")

    def learn_from(self, other: Attempts) -> None:
        self._memories, self._fallbacks = dict(other._memories), dict(other._fallbacks)

    def memory(self, kind: Callable[[], T]) -> T:
        """Return the one `kind()` that all attempts share."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        return self._memories[kind]

    def learn(self, known: set[Any], *items: Any, reason: str) -> None:
        """Add items to a set in such a memory and, if any is new, end the attempt."""
        if not known.issuperset(items):
            known.update(items)
            self.trace_again(reason)

    def trace_again(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise TraceAgain(self.reason)

    def offer_fallback(self, name: str) -> None:
        """Say that a step which is refused should be tried once more, in the slower or plainer way of this name."""
        self._fallbacks.setdefault(name, False)

    def has_fallen_back(self, name: str) -> bool:
        return self._fallbacks.get(name, False)

    def was_refused_for(self, message: str) -> bool:
        """Return whether the attempt before a fallback had this finding too."""
        return self._refusal is not None and message in str(self._refusal)

    def fall_back(self, error: Exception) -> NoReturn:
        """Take the next fallback after a refusal. If there is none, raise the refusal that says most."""
        if Code.TOO_MANY_PATHS not in getattr(error, "codes", ()) or self._refusal is None:
            self._refusal = error
        if name := next((name for name, is_taken in self._fallbacks.items() if not is_taken), None):
            self._fallbacks[name] = True
            self.trace_again(f"the step was refused, and may export {name}")
        raise self._refusal from self._refusal.__cause__

    def stop_if_due(self) -> None:
        if self.reason is not None:
            raise TraceAgain(self.reason)


def _is_users(file: str) -> bool:
    return written_by(file) == "user"
