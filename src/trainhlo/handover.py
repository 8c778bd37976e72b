"""Keeps a run's state when a call has used up the old one, and an exception keeps the new one from the caller.

`state, loss = step(state, x)` may reuse the memory of `state`. If Ctrl-C or a `StepError` comes before the assignment,
the variable would hold dead arrays. So their successors are put into that dict. After a call that has returned as
usual, a dead array stays an error.
"""

import sys
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from trainhlo.errors import ArgumentError


class Handover:
    """What the latest call of a compiled step has made of which arrays."""

    def __init__(self) -> None:
        self.is_complete = True  # whether the call has come as far as to return
        self._names: Sequence[str] = ()
        self._old_ids: Sequence[int] = ()  # and not the arrays, which a runtime that copies would then keep twice
        self._new: Sequence[Any] = ()
        self._earlier_interrupt: BaseException | None = None
        _handovers.add(self)

    def begin(self, names: Sequence[str], old: Sequence[Any], new: Sequence[Any]) -> None:
        self._names, self._old_ids, self._new = names, list(map(id, old)), new
        self.is_complete, self._earlier_interrupt = False, _interrupt()

    def forget(self) -> None:
        self._names = self._old_ids = self._new = ()

    def was_cut_short(self) -> bool:
        """Return whether the caller may lack the new state. Ctrl-C can also come between return and assignment."""
        return not self.is_complete or _interrupt() not in (None, self._earlier_interrupt)

    def successors(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the new values for those of a state that the call was given."""
        rows = zip(self._names, self._old_ids, self._new, strict=True)
        return {name: new for name, old_id, new in rows if id(state.get(name)) == old_id}


_handovers: weakref.WeakSet[Handover] = weakref.WeakSet()


def _interrupt() -> BaseException | None:
    """Return the Ctrl-C that is being handled, or that has just ended a notebook's cell."""
    error = sys.exception() or getattr(sys, "last_value", None)
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def is_used_up(value: Any) -> bool:
    return hasattr(value, "is_deleted") and value.is_deleted()


def usable(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a state whose arrays are all alive, or raise `ArgumentError`."""
    if not (dead := [name for name, value in state.items() if is_used_up(value)]):
        return state
    for handover in list(_handovers):
        if handover.was_cut_short() and (successors := handover.successors(state)).keys() >= set(dead):
            return updated(state, successors)
    raise ArgumentError(
        f"{dead[0]} was donated to an earlier step, which reused its memory: use the state that the step returned"
    )


def updated(state: Mapping[str, Any], values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put values into the caller's own dict, or into a copy of a mapping that cannot change."""
    target = state if isinstance(state, MutableMapping) else dict(state)
    target.update(values)
    return target
