"""Lays references out as a safetensors file, in full or packed. `docs/reference/format.md` specifies both."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact import offsets
from trainhlo.artifact.arrays import describe, digest
from trainhlo.artifact.offsets import Offsets
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature
from trainhlo.artifact.sketch import SUMS, Sketch, sums_of
from trainhlo.errors import ArtifactError

Arrays = Mapping[str, np.ndarray]
Stored = tuple[dict[str, np.ndarray], dict[str, str]]  # a file's tensors and metadata

_PARTS = ("inputs", "state", "expected", "tolerance")
_NOTES = "trainhlo.cases"  # in the metadata, which a reader that does not know it ignores
WORTH_PACKING = 2**20  # bytes
_LARGE = 2**12  # elements
_SHRINKABLE = ("float32", "bfloat16", "float16")


def is_large(array: Any) -> bool:
    """Return whether a tensor is one that a large reference stores as a sketch or as offsets."""
    return array.dtype.name in _SHRINKABLE and math.prod(array.shape) >= _LARGE


def is_worth_packing(references: Iterable[Reference | None]) -> bool:
    """Return whether the state and the results of some case are large, or have been packed before."""
    parts = (part for x in references if x for case in x.cases for part in (case.state, case.expected))
    return any(
        sum(array.nbytes if isinstance(array, np.ndarray) else math.inf for array in part.values()) > WORTH_PACKING
        for part in parts
    )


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


def packed(references: Sequence[Reference | None], initial: Arrays, shrinks: bool) -> tuple[Stored, bool]:
    """Store each distinct tensor of several programs' references once, and none that a case leaves as it was.

    With `shrinks`, large tensors become sketches and offsets. Also return whether any has.
    """
    tensors: dict[str, np.ndarray] = {}
    by_content: dict[str, str] = {}

    def key(array: np.ndarray) -> str:
        tensors.setdefault(found := by_content.setdefault(digest(array), str(len(tensors))), array)
        return found

    def entry(case: Case) -> dict[str, Any]:
        before = {**initial, **case.state}
        parts: dict[str, dict[str, np.ndarray]] = {"inputs": case.inputs, "state": {}, "expected": {}}
        for name, array in case.state.items():
            if shrinks and isinstance(array, np.ndarray) and is_large(array):
                array = offsets.encoded(array, initial[name]) or array
            is_shrunk = isinstance(array, Offsets)
            parts.setdefault("offsets" if is_shrunk else "state", {})[name] = array.codes if is_shrunk else array
        for name, array in case.expected.items():
            if name in before and are_equal(array, before[name]):
                continue
            if isinstance(array, Sketch):
                parts.setdefault("sketches", {})[name] = array.sums
            elif shrinks and is_large(array) and np.isfinite(sums := sums_of(array)).all():
                parts.setdefault("sketches", {})[name] = sums
            else:
                parts["expected"][name] = array
        notes = {"tolerance": case.tolerance, "leeway": case.leeway, "unjudged": case.unjudged}
        return {part: {name: key(array) for name, array in arrays.items()} for part, arrays in parts.items()} | notes

    index = [list(map(entry, reference.cases if reference else ())) for reference in references]
    has_shrunk = any("sketches" in case or "offsets" in case for program in index for case in program)
    return (tensors, {_NOTES: json.dumps(index, separators=(",", ":"))}), has_shrunk


def from_packed(
    tensors: Arrays, metadata: dict[str, str], signatures: Sequence[Signature], initials: Sequence[Arrays]
) -> list[Reference | None]:
    """Return each program's reference, given its signature and the initial values of its state."""

    def case(entry: dict[str, Any], signature: Signature, initial: Arrays) -> Case:
        stored: Any = {"offsets": {}, "sketches": {}} | entry
        parts = ({name: tensors[key] for name, key in stored[x].items()} for x in (*_PARTS[:3], "offsets", "sketches"))
        inputs, state, changed, codes, sums = map(dict[str, Any], parts)
        specs = {spec.name: spec for spec in signature.results}
        if any(x.dtype != np.uint8 or initial[name].dtype.name not in _SHRINKABLE for name, x in codes.items()):
            raise ValueError("offsets must be uint8, and of a float tensor")
        if any(describe(x) != f"float64[{SUMS}]" or specs[name].dtype not in _SHRINKABLE for name, x in sums.items()):
            raise ValueError(f"a sketch must be float64[{SUMS}], and of a float tensor")
        state |= {name: Offsets(initial[name], x) for name, x in codes.items()}
        changed |= {name: Sketch(specs[name].shape, np.dtype(specs[name].dtype), x) for name, x in sums.items()}
        tolerance = {name: float(value) for name, value in entry["tolerance"].items()}
        return _with_notes(Case(inputs, state, {**initial, **state, **changed}, tolerance), entry)

    with _reading_notes():
        programs = zip(json.loads(metadata[_NOTES]), signatures, initials, strict=True)
        cases = ([case(entry, signature, initial) for entry in entries] for entries, signature, initial in programs)
        return [Reference(tuple(of_program)) if of_program else None for of_program in cases]


def _with_notes(case: Case, notes: dict[str, Any]) -> Case:
    return dataclasses.replace(case, leeway=dict(notes["leeway"]), unjudged=tuple(map(str, notes["unjudged"])))


@contextlib.contextmanager
def _reading_notes() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ArtifactError(f"its metadata {_NOTES} is malformed: {error!r}") from None


def are_equal(first: Any, second: Any) -> bool:
    """Compare bit by bit, so that a NaN equals itself. Only a result that has changed has a sketch."""
    if first is second or isinstance(first, Sketch) or isinstance(second, Sketch):
        return first is second
    first, second, bits = np.asarray(first), np.asarray(second), f"u{first.dtype.itemsize}"
    is_one_memory = first.__array_interface__ == second.__array_interface__  # as a frozen weight is in every case
    return is_one_memory or np.array_equal(first.view(bits), second.view(bits))
