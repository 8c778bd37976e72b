"""Reads the ops that a runtime has from a plain list, a table with a yes/no column, or JSON.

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

MAX_BYTES = 2**20
_YES = {"yes", "y", "true", "1", "1.0", "ok", "supported", "done", "implemented", "✓", "✔", "✅", "☑"}
_NO = {"no", "n", "false", "0", "0.0", "unsupported", "not supported", "unimplemented", "not implemented"}
_NO |= {"missing", "todo", "✗", "✘", "❌", "☐"}
_NEGATION = re.compile(r"(?i)(?<![a-z])(not|no|un(supp|impl|avail)\w*|missing|todo|planned|broken|lack\w*)(?![a-z])")
_HEADING = re.compile(r"(?i)((supported|implemented|stablehlo|ops?|operations?|names?)\W*)+")
_NAME, _BULLET = re.compile(r"[^\W\d][\w.:/-]*(?<=\w)"), re.compile(r"^\s*([-*•]|\d+[.),])(\s+|(?<=,))")
_QUOTES = "\"'`"
_FIX = "List only the ops that you have, or give each a yes or a no in a table. A comment begins with #."

Rows = dict[str, list[str]]  # by their places in the file, such as "line 3"


def key_of(name: str) -> str:
    """Normalize an op's name, so that `stablehlo.dot_general`, `DOT-GENERAL` and `DotGeneralOp` are equal."""
    name = re.sub(r"^(stablehlo|mhlo|vhlo)(\.|::)", "", name.lower())
    return re.sub(r"[-_]", "", name).removesuffix("op")


def read_op_list(path: Path, known: Collection[str]) -> list[str]:
    """Return the names that a file gives as supported. `known` has the keys of all ops."""
    with files.reporting("read", path), files.located(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a list of ops")
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        return list(_from_json(text) if text.lstrip().startswith(("[", "{")) else _from_lines(text, known))
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}. {_FIX}") from None


def _refuse(place: str, text: Any, problem: str) -> NoReturn:
    raise ArgumentError(f"{place}: {text!r:.80} {problem}")


def _verdict(cell: str) -> bool | None:
    word = cell.lower().removesuffix("\N{VARIATION SELECTOR-16}")
    return True if word in _YES else False if word in _NO else None


def _from_lines(text: str, known: Collection[str]) -> Iterator[str]:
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


def _from_list(lines: dict[str, str], known: Collection[str]) -> Iterator[str]:
    for place, line in lines.items():
        if _HEADING.fullmatch(line.strip(_QUOTES)) or not line.strip(",;|-=\t "):
            continue
        for word in re.findall(r"[^,;|\s]+", _BULLET.sub("", line)):
            name = word.strip(_QUOTES)
            if key_of(name) not in known and not _could_be_op(name, known):
                _refuse(place, line.strip(), f"has {word!r:.40}, which is no op")
            yield name


def _could_be_op(name: str, known: Collection[str]) -> bool:
    """Return whether an unknown word is another step's composite, a newer op or a slip, rather than prose."""
    is_name = _NAME.fullmatch(name) and not _NEGATION.search(name) and _verdict(name) is None
    return bool(is_name and (re.search("[._]|::", name) or difflib.get_close_matches(key_of(name), known, cutoff=0.85)))


def _from_table(rows: Rows, known: Collection[str]) -> Iterator[str]:
    rows = {place: row for place, row in rows.items() if "".join(row).strip("-=: ")}
    with_ops = [row for row in rows.values() if any(key_of(cell) in known for cell in row)]
    places = [index for row in with_ops for index, cell in enumerate(row) if key_of(cell) in known]
    op_column, columns = max(sorted(set(places)), key=places.count), _verdict_columns(with_ops)
    verdicts: dict[str, bool] = {}
    for place, row in rows.items():
        name, *marks = ((row[index : index + 1] or [""])[0] for index in (op_column, *columns))
        found, shown = set(map(_verdict, marks)), " ".join(filter(None, row))
        if not verdicts and not any(key_of(cell) in known for cell in row) and not _could_be_op(name, known):
            if name and any(map(_NEGATION.search, marks)):
                _refuse(place, shown, "is a header under which yes may mean missing")
            continue  # a title or the header
        if len(found) != 1 or None in found:
            _refuse(place, shown, "has no yes or no" if found == {None} else "does not give one yes or no")
        if verdicts.setdefault(name, True in found) not in found:
            raise ArgumentError(f"{place}: {name} is marked both yes and no")
    return (name for name, has in verdicts.items() if has)


def _from_json(text: str) -> Iterator[str]:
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
            yield from item
        elif has_names and _verdict(key.replace("_", " ")) is False:
            continue
        elif (verdict := _verdict(str(item))) is None:
            _refuse(place(key), {key: item}, "is neither a list of supported ops, nor an op with true or false")
        elif verdict:
            yield key
