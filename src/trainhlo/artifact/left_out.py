"""Ties a saved state to the tensors that it leaves out, so that it cannot be resumed on top of other ones.

The user joins the two with an ordinary dict, so the arrays of a loaded state are known again by their identity.
"""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainhlo.artifact.arrays import digest, is_array, is_writable, spans_processes, to_numpy
from trainhlo.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class LeftOut:
    """What one file lacks."""

    path: Path
    digests: Mapping[str, str]  # by state name


# Both by the id of an array, for as long as it lives.
_origins: dict[int, LeftOut] = {}
_digests: dict[int, str] = {}


def _note(notes: dict[int, Any], array: Any, note: Any) -> None:
    with contextlib.suppress(TypeError):  # a runtime's own arrays may allow no weak references
        weakref.finalize(array, notes.pop, id(array), None)
        notes[id(array)] = note


def remember(arrays: Iterable[Any], left_out: LeftOut) -> None:
    """Take note that these arrays were loaded from a file that lacks something."""
    for array in arrays:
        _note(_origins, array, left_out)


def digest_of(array: Any) -> str:
    """Return an array's digest. One on a device cannot change, so it is read only once in a run."""
    if id(array) in _digests:
        return _digests[id(array)]
    actual = digest(to_numpy(array))
    if is_array(array) and not is_writable(array):
        _note(_digests, array, actual)
    return actual


def check(values: Iterable[Any], state: Mapping[str, Any]) -> dict[str, str]:
    """Raise `ArgumentError` if one of `values` was saved beside another tensor than `state` has under that name.

    Returns the digests of what their files lack, and `state` lacks too.
    """
    absent: dict[str, str] = {}
    for origin in {_origins[id(value)] for value in values if id(value) in _origins} if _origins else ():
        absent |= {name: saved for name, saved in origin.digests.items() if name not in state}
        held = (name for name in origin.digests if name in state and not spans_processes(state[name]))
        if wrong := [name for name in held if digest_of(state[name]) != origin.digests[name]]:
            others = f" and {len(wrong) - 1} more" if wrong[1:] else ""
            raise ArgumentError(
                f"{origin.path} was saved without {wrong[0]}{others}, which had other values than here: "
                "resume with the artifact that the run began with"
            )
    return absent
