"""Ties a saved state to the tensors that it leaves out, so that it cannot be resumed on top of other ones.

The user joins the two with an ordinary dict, so the arrays of a loaded state are known again by their identity.
No process can work out the digest of a tensor that is sharded over several, so that has one for each of its blocks.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainhlo.artifact import blocks
from trainhlo.artifact.arrays import describe, digest, is_array, is_writable, spans_processes
from trainhlo.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class LeftOut:
    """What one file lacks."""

    path: Path
    digests: Mapping[str, Any]  # by state name, as `joined` returns them


# Both by the id of an array, for as long as it lives.
_origins: dict[int, LeftOut] = {}
_digests: dict[int, dict[Any, Any]] = {}


def _note(notes: dict[int, Any], array: Any, note: Any) -> None:
    with contextlib.suppress(TypeError):  # a runtime's own arrays may allow no weak references
        weakref.finalize(array, notes.pop, id(array), None)
        notes[id(array)] = note


def remember(arrays: Iterable[Any], left_out: LeftOut) -> None:
    """Take note that these arrays were loaded from a file that lacks something."""
    for array in arrays:
        _note(_origins, array, left_out)


def _once(array: Any, key: Any, compute: Callable[[], Any]) -> Any:
    """An array on a device cannot change, so it is read only once in a run."""
    if id(array) not in _digests and is_array(array) and not is_writable(array):
        _note(_digests, array, {})
    if key not in (known := _digests.get(id(array), {})):
        known[key] = compute()
    return known[key]


def digest_of(array: Any) -> str:
    return _once(array, None, lambda: digest(blocks.host_copy(array)))


def _block_digests(array: Any, block: Sequence[int]) -> dict[int, str]:
    """Return the digests of the blocks that are whole in this process, by their numbers."""

    def compute() -> dict[int, str]:
        return {number: digest(fetch()) for number, fetch in blocks.LocalBlocks().of(array, block).items()}

    return _once(array, tuple(block), compute)


def share_of(array: Any, process: int) -> list[tuple[int, str]]:
    """Return the digests that this process contributes, with the numbers of their blocks."""
    if not spans_processes(array):
        return []
    writers = blocks.writers(array, first=0)
    return [pair for pair in _block_digests(array, blocks.block_shape(array)).items() if writers[pair[0]] == process]


def joined(array: Any, shares: Iterable[Iterable[tuple[int, str]]]) -> Any:
    """Return what a file keeps of an array that it leaves out. `shares` are those of all processes."""
    if not spans_processes(array):
        return digest_of(array)
    digests = [saved for _, saved in sorted(pair for share in shares for pair in share)]
    return {"type": describe(array), "block": blocks.block_shape(array), "digests": digests}


def _differs(array: Any, saved: Any) -> bool:
    """Return whether this process can tell that an array is not the one that was left out."""
    if not isinstance(saved, dict):
        return not spans_processes(array) and digest_of(array) != saved
    if describe(array) != saved["type"]:
        return True
    return any(actual != saved["digests"][number] for number, actual in _block_digests(array, saved["block"]).items())


def check(values: Iterable[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Raise `ArgumentError` if one of `values` was saved beside another tensor than `state` has under that name.

    Returns the digests of what their files lack, and `state` lacks too.
    """
    absent: dict[str, Any] = {}
    for origin in {_origins[id(value)] for value in values if id(value) in _origins} if _origins else ():
        absent |= {name: saved for name, saved in origin.digests.items() if name not in state}
        if wrong := [name for name, saved in origin.digests.items() if name in state and _differs(state[name], saved)]:
            others = f" and {len(wrong) - 1} more" if wrong[1:] else ""
            raise ArgumentError(
                f"{origin.path} was saved without {wrong[0]}{others}, which had other values than here: "
                "resume with the artifact that the run began with"
            )
    return absent
