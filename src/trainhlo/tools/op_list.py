"""Reads the ops that a runtime has from a plain list, a table with a yes/no column, or JSON. Each may name dtypes.

Whatever else a file holds may turn its meaning round, as a heading "Not supported" does, so it is refused.
"""

import csv
import difflib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from trainhlo.artifact.disk import files
from trainhlo.errors import ArgumentError
from trainhlo.hlo.ir import DTYPES

MAX_BYTES = 2**20
_YES = {"yes", "y", "true", "1", "1.0", "ok", "supported", "done", "implemented", "✓", "✔", "✅", "☑"}
_NO = {"no", "n", "false", "0", "0.0", "unsupported", "not supported", "unimplemented", "not implemented"}
_NO |= {"missing", "todo", "✗", "✘", "❌", "☐"}
_NEGATION = re.compile(r"(?i)(?<![a-z])(not|no|un(supp|impl|avail)\w*|missing|todo|planned|broken|lack\w*)(?![a-z])")
_HEADING = re.compile(r"(?i)((supported|implemented|stablehlo|ops?|operations?|names?)\W*)+")
_NAME, _BULLET = re.compile(r"[^\W\d][\w.:/-]*(?<=\w)"), re.compile(r"^\s*([-*•]|\d+[.),])(\s+|(?<=,))")
_DTYPES = {word.lower(): name for element, name in DTYPES.items() for word in (element, name)}
_DTYPES |= {"pred": "bool", "c64": "complex64", "c128": "complex128"}
_DTYPES |= {"float": "float32", "half": "float16", "double": "float64"}
_DTYPES |= {"float8_e4m3": "float8_e4m3fn", "float8_e8m0": "float8_e8m0fnu"}  # as data sheets call them
_FAMILIES: dict[str | None, tuple[str, ...]] = {"float8": ("float8_e4m3fn", "float8_e5m2")}
_SHORT = {"fp": "float", "s": "int", "si": "int", "u": "uint"}
_PUNCTUATION = re.compile(r"[()\[\]{}=/]|(?<!:):(?!:)")  # that may stand around dtypes
_QUOTES = "\"'`"
_FIX = "List only the ops that you have, or give each a yes or a no in a table. A comment begins with #."

Rows = dict[str, list[str]]  # by their places in the file, such as "line 3"
Entry = tuple[str, str | None]  # an op, and one dtype that it has or None for all


def key_of(name: str) -> str:
    """Normalize an op's name, so that `stablehlo.dot_general`, `DOT-GENERAL` and `DotGeneralOp` are equal."""
    name = re.sub(r"^(stablehlo|mhlo|vhlo)(\.|::)", "", name.lower())
    return re.sub(r"[-_]", "", name).removesuffix("op")


def _dtype(word: str) -> str | None:
    """Return NumPy's name for a word such as `bf16`, `FP32` or `int8`, or None if it is no dtype."""
    word = word.strip(_QUOTES).lower()
    word = re.sub(r"^(fp?8|float8)?_?(?=e\dm\d)|^fp?8$", "float8_", word).removesuffix("_")
    if word in _DTYPES:
        return _DTYPES[word]
    if re.fullmatch(r"(fp?|float)[468](_?e\dm\d\w*)?|(u?i|[su]|u?int)[24]|tf32", word):
        return word  # a type that a chip may have, and that no step has
    return _DTYPES.get(re.sub(r"^(fp|si?|u)(?=\d)", lambda prefix: _SHORT[prefix[0]], word))


def _words(text: str) -> list[str]:
    parts = re.findall(r"[^,;|\s]+", _PUNCTUATION.sub(" ", text))
    return parts if any(map(_dtype, parts)) else re.findall(r"[^,;|\s]+", text)


def _dtypes_in(text: str) -> list[str | None]:
    """Return the dtypes in a text that has nothing else."""
    dtypes = list(map(_dtype, _words(text)))
    return dtypes if all(dtypes) else []


def read_op_list(path: Path, known: Collection[str]) -> list[Entry]:
    """Return what a file gives as supported. `known` has the keys of all ops."""
    with files.reporting("read", path), files.located(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a list of ops")
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        entries = _from_json(text) if text.lstrip().startswith(("[", "{")) else _from_lines(text, known)
        return [(name, member) for name, dtype in entries for member in _FAMILIES.get(dtype, (dtype,))]
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}. {_FIX}") from None


def _refuse(place: str, text: Any, problem: str) -> NoReturn:
    raise ArgumentError(f"{place}: {text!r:.80} {problem}")


def _verdict(cell: str) -> bool | None:
    word = cell.lower().removesuffix("\N{VARIATION SELECTOR-16}")
    return True if word in _YES else False if word in _NO else None


def _from_lines(text: str, known: Collection[str]) -> Iterator[Entry]:
    lines = {}
    for number, line in enumerate(text.splitlines(), 1):
        content, *comment = re.split(r"#+|//", line, maxsplit=1)
        remark = re.sub(r"(?i)\b(ops|yet)\b|[-=:()]", "", "".join(comment)).strip()
        if remark[1:] and _verdict(remark) is False:
            _refuse(f"line {number}", line.strip(), "says in a comment that ops are missing")
        lines[f"line {number}"] = content.strip(" ")
    for delimiter in ",;\t|:":
        rows = {place: _cells(line, delimiter) for place, line in lines.items()}
        if _verdict_columns([row for row in rows.values() if any(key_of(cell) in known for cell in row)]):
            return _from_table(rows, known)
    return _from_list(lines, known)


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().strip(_QUOTES) for cell in row]


def _verdict_columns(rows: list[list[str]]) -> list[int]:
    """List the columns that have a yes or a no, but for one that counts the rows."""
    columns = {index for row in rows for index, cell in enumerate(row) if _verdict(cell) is not None}
    firsts = [row[0] for row in rows]
    counts = any(firsts == [str(start + i) for i in range(len(rows))] for start in (0, 1)) and "2" in firsts
    return sorted(columns - {0} if counts else columns)


def _from_list(lines: dict[str, str], known: Collection[str]) -> Iterator[Entry]:
    for place, line in lines.items():
        if _HEADING.fullmatch(line.strip(_QUOTES)) or not line.strip(",;|-=\t "):
            continue
        ops: list[tuple[str, list[str | None]]] = []
        for word in _words(_BULLET.sub("", line)):
            name = word.strip(_QUOTES)
            if dtype := _dtype(name):
                if not ops:
                    _refuse(place, line.strip(), "has a type before any op: write 'add f32 bf16'")
                ops[-1][1].append(dtype)
            elif key_of(name) in known or _could_be_op(name, known):
                ops.append((name, []))
            else:
                _refuse(place, line.strip(), f"has {word!r:.40}, which is no op and no element type")
        if ops[1:] and ops[-1][1] and not any(dtypes for _, dtypes in ops[:-1]):
            _refuse(place, line.strip(), "does not say if its types are for the last op or for all: give each a line")
        yield from ((name, dtype) for name, dtypes in ops for dtype in dtypes or [None])


def _could_be_op(name: str, known: Collection[str]) -> bool:
    """Return whether an unknown word is another step's composite, a newer op or a slip, rather than prose."""
    is_name = _NAME.fullmatch(name) and not _NEGATION.search(name) and _verdict(name) is None
    return bool(is_name and (re.search("[._]|::", name) or difflib.get_close_matches(key_of(name), known, cutoff=0.85)))


def _from_table(rows: Rows, known: Collection[str]) -> Iterator[Entry]:
    rows = {place: row for place, row in rows.items() if "".join(row).strip("-=: ")}
    with_ops = [row for row in rows.values() if any(key_of(cell) in known for cell in row)]
    places = [index for row in with_ops for index, cell in enumerate(row) if key_of(cell) in known]
    op_column, columns = max(sorted(set(places)), key=places.count), _verdict_columns(with_ops)
    verdicts: dict[Entry, bool] = {}
    dtype_columns: dict[int, str] = {}
    for place, row in rows.items():
        cells, shown = dict(enumerate(row)), " ".join(filter(None, row))
        name, marks = cells.get(op_column, ""), [cells.get(i, "") for i in columns if i not in dtype_columns]
        if not verdicts and not any(key_of(cell) in known for cell in row) and not _could_be_op(name, known):
            if name and any(map(_NEGATION.search, marks)):
                _refuse(place, shown, "is a header under which yes may mean missing")
            dtype_columns |= {i: dtype for i in columns for dtype in map(_dtype, _words(cells.get(i, ""))) if dtype}
            continue  # a title or the header
        found = set(map(_verdict, marks)) or {True}
        by_dtype = {dtype: _verdict(cells.get(i, "").strip("-") or "no") for i, dtype in dtype_columns.items()}
        if len(found) != 1 or None in found or None in by_dtype.values():
            _refuse(place, shown, "has no yes or no" if found == {None} else "does not give one yes or no")
        named = [dtype for cell in row for dtype in _dtypes_in(cell)] or [None]
        for dtype, mark in by_dtype.items() or ((dtype, True) for dtype in named):
            has = bool(mark) and True in found
            if verdicts.setdefault((name, dtype), has) != has:
                raise ArgumentError(f"{place}: {name} is marked both yes and no")
    if unclear := [name for (name, _), has in verdicts.items() if not has and verdicts.get((name, None))]:
        raise ArgumentError(f"{unclear[0]} is marked yes for all types, and no for one")
    return (entry for entry, has in verdicts.items() if has)


def _from_json(text: str) -> Iterator[Entry]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        _refuse(f"line {error.lineno}", text.split("\n")[error.lineno - 1].strip(), f"is not JSON ({error.msg})")
    except RecursionError:
        _refuse("line 1", text, "is nested too deeply")

    def place(key: Any) -> str:
        return f"line {text.count(chr(10), 0, max(text.find(json.dumps(key)), 0)) + 1}"

    for key, item in value.items() if isinstance(value, dict) else [("ops", value)]:
        has_names = isinstance(item, list) and all(isinstance(part, str) for part in item)
        if has_names and _HEADING.fullmatch(key):
            for entry in item:
                name, *rest = _words(entry) or [""]
                dtypes = _dtypes_in(" ".join(rest))
                yield from ((name, dtype) for dtype in dtypes) if dtypes else [(entry, None)]
        elif has_names and _verdict(key.replace("_", " ")) is False:
            continue
        elif has_names and all(map(_dtype, item)):
            yield from ((key, _dtype(word)) for word in item)
        elif (verdict := _verdict(str(item))) is None:
            _refuse(
                place(key), {key: item}, "is neither a list of supported ops, nor an op with its types, true or false"
            )
        elif verdict:
            yield key, None
