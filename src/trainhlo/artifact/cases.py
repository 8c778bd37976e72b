"""Lays references out as a safetensors file, in full or packed. `docs/reference/format.md` specifies both."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import digest
from trainhlo.artifact.reference import Case, Reference
from trainhlo.errors import ArtifactError

Arrays = Mapping[str, np.ndarray]
Stored = tuple[dict[str, np.ndarray], dict[str, str]]  # a file's tensors and metadata

_PARTS = ("inputs", "state", "expected", "tolerance")
_NOTES = "trainhlo.cases"  # in the metadata, which a reader that does not know it ignores
_WORTH_PACKING = 2**20


def is_worth_packing(reference: Reference, initial: Arrays) -> bool:
    """Return whether the full layout would repeat much of the initial state, as it does of frozen weights."""
    repeats = (
        array.nbytes
        for case in reference.cases
        for name, array in case.expected.items()
        if name in initial and name not in case.state and _are_equal(array, initial[name])
    )
    return sum(repeats) > _WORTH_PACKING


def in_full(reference: Reference) -> Stored:
    tensors = {
        f"{index}/{part}/{name}": np.asarray(value)
        for index, case in enumerate(reference.cases)
        for part in _PARTS
        for name, value in getattr(case, part).items()
    }
    notes = [{"leeway": case.leeway, "unjudged": case.unjudged} for case in reference.cases]
    return tensors, {_NOTES: json.dumps(notes)}


def from_full(tensors: Arrays, metadata: dict[str, str]) -> Reference:
    cases: dict[int, Case] = {}
    for key, array in tensors.items():
        index, _, rest = key.partition("/")
        part, _, name = rest.partition("/")
        if not index.isdecimal() or part not in _PARTS or (part == "tolerance" and array.shape):
            raise ArtifactError(f"it has the unexpected tensor {key}")
        getattr(cases.setdefault(int(index), Case({}, {}, {}, {})), part)[name] = array
    with _reading_notes():
        for number, notes in zip(sorted(cases), json.loads(metadata.get(_NOTES, "[]")), strict=False):
            cases[number] = _with_notes(cases[number], notes)
    return Reference(tuple(cases[number] for number in sorted(cases)))


def packed(references: Sequence[Reference | None], initial: Arrays) -> Stored:
    """Store each distinct tensor of several programs' references once, and none that a case leaves as it was."""
    tensors: dict[str, np.ndarray] = {}
    by_memory: dict[Any, str] = {}
    by_content: dict[str, str] = {}

    def key(array: np.ndarray) -> str:
        if (memory := _memory(array)) not in by_memory:
            by_memory[memory] = by_content.setdefault(digest(array), str(len(tensors)))
            tensors.setdefault(by_memory[memory], array)
        return by_memory[memory]

    def entry(case: Case) -> dict[str, Any]:
        before = {**initial, **case.state}
        changed = {
            x: array for x, array in case.expected.items() if x not in before or not _are_equal(array, before[x])
        }
        parts = {"inputs": case.inputs, "state": case.state, "expected": changed}
        notes = {"tolerance": case.tolerance, "leeway": case.leeway, "unjudged": case.unjudged}
        return {part: {name: key(array) for name, array in arrays.items()} for part, arrays in parts.items()} | notes

    index = [list(map(entry, reference.cases if reference else ())) for reference in references]
    return tensors, {_NOTES: json.dumps(index, separators=(",", ":"))}


def from_packed(tensors: Arrays, metadata: dict[str, str], initials: Sequence[Arrays]) -> list[Reference | None]:
    """Return each program's reference, given the initial values of its state."""

    def case(entry: dict[str, Any], initial: Arrays) -> Case:
        inputs, state, changed = ({name: tensors[key] for name, key in entry[part].items()} for part in _PARTS[:3])
        tolerance = {name: float(value) for name, value in entry["tolerance"].items()}
        return _with_notes(Case(inputs, state, {**initial, **state, **changed}, tolerance), entry)

    with _reading_notes():
        programs = zip(json.loads(metadata[_NOTES]), initials, strict=True)
        return [
            Reference(tuple(case(x, initial) for x in entries)) if entries else None for entries, initial in programs
        ]


def _with_notes(case: Case, notes: dict[str, Any]) -> Case:
    return dataclasses.replace(case, leeway=dict(notes["leeway"]), unjudged=tuple(map(str, notes["unjudged"])))


@contextlib.contextmanager
def _reading_notes() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ArtifactError(f"its metadata {_NOTES} is malformed: {error!r}") from None


def _memory(array: np.ndarray) -> Any:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare bit by bit, so that a NaN equals itself."""
    bits = f"u{first.itemsize}"
    return _memory(first) == _memory(second) or np.array_equal(first.view(bits), second.view(bits))
