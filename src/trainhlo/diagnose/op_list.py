"""Reads a user's list or table of the ops that a runtime has."""

import csv
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path

from trainhlo.artifact.disk import files
from trainhlo.errors import ArgumentError

MAX_BYTES = 2**20
_NAME = re.compile(r"[^\W\d]\w*(?:(?:[-./]|::)\w+)*")
_LIST_NUMBER, _ROW_NUMBER = r"^\W*\d+[.)]\s", r"^\W*(\d+)\W*?[,;|\t]"
_YES = {"yes", "y", "true", "1", "1.0", "ok", "supported", "done", "implemented", "✓", "✔", "✅", "☑"}
_NO = {
    "no",
    "n",
    "false",
    "0",
    "0.0",
    "unsupported",
    "not supported",
    "not implemented",
    "missing",
    "todo",
    "✗",
    "✘",
    "❌",
    "☐",
}
_FIX = "Give each op one yes or no, or list only the ops that you have."


def read_op_list(path: Path, is_op: Callable[[str], bool]) -> list[str]:
    """Return the names in a file, without those that it marks as missing. `#` and `//` start a comment."""
    with files.reporting("read", path), files.located(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a list of ops")
    text = data.decode(json.detect_encoding(data), "replace")
    text = re.sub(r"/\*.*?\*/", lambda comment: " " + "\n" * comment[0].count("\n"), text, flags=re.DOTALL)
    lines = {number: re.split(r"#|//", line)[0] for number, line in enumerate(text.splitlines(), 1)}
    # A first column of numbers counts the rows, unless it has only zeros and ones.
    leading = {found[1] for line in lines.values() if (found := re.match(_ROW_NUMBER, line))}
    numbering = _LIST_NUMBER if leading <= {"0", "1"} else f"{_LIST_NUMBER}|{_ROW_NUMBER}"
    lines = {number: re.sub(numbering, "", line) for number, line in lines.items()}
    rows = {number: row for number, line in lines.items() if any(map(is_op, row := _words(line)))}
    if not any(_verdict(word) is not None for row in rows.values() for word in row):
        _check_no_other_column(path, lines, rows, is_op)
        return [name for line in lines.values() for name in _NAME.findall(line)]
    verdicts: dict[str, bool] = {}
    for number, row in rows.items():
        for name, verdict in _marked(row, is_op, f"{path}, line {number}"):
            if verdicts.setdefault(name, verdict) != verdict:
                raise ArgumentError(f"{path}, line {number}: {name} is marked both yes and no. {_FIX}")
    return [name for name, verdict in verdicts.items() if verdict]


def _words(line: str) -> list[str]:
    """Split a line into names, numbers and marks. A task list's box counts as a verdict after its op."""
    line = re.sub(r"^\W*\[([ xX])\](.*)", lambda box: f"{box[2]} {'no' if box[1] == ' ' else 'yes'}", line)
    return re.findall(rf"(?i)not (?:supported|implemented)|{_NAME.pattern}|\d+(?:\.\d+)?|[✓✔✅☑✗✘❌☐]", line)


def _verdict(word: str) -> bool | None:
    return True if word.lower() in _YES else False if word.lower() in _NO else None


def _marked(row: list[str], is_op: Callable[[str], bool], where: str) -> list[tuple[str, bool]]:
    """Pair the ops of a table's row with their verdicts. Raises `ArgumentError` if that takes a guess."""
    ops, verdicts = list(filter(is_op, row)), [each for each in map(_verdict, row) if each is not None]
    if len(ops) == 1 and len(set(verdicts)) == 1:
        return [(ops[0], verdicts[0])]
    if row[::2] == ops and len(verdicts) == len(ops):  # several pairs on a line, as in JSON
        return list(zip(ops, verdicts, strict=True))
    problem = "has no yes or no, and other lines do" if not verdicts else "does not give one yes or no for one op"
    raise ArgumentError(f"{where}: {' '.join(row)[:80]!r} {problem}. {_FIX}")


def _check_no_other_column(
    path: Path, lines: dict[int, str], rows: dict[int, list[str]], is_op: Callable[[str], bool]
) -> None:
    """Refuse a table that marks its ops in a way of its own, such as `ja` and `nein`, or `x` and nothing."""
    if len(rows) < 2 or any(sum(map(is_op, row)) > 1 for row in rows.values()):
        return
    for separator in ",;\t|":
        cells = [
            [cell.strip().lower() for cell in row] for row in csv.reader((lines[n] for n in rows), delimiter=separator)
        ]
        for column in itertools.zip_longest(*cells, fillvalue=""):
            marks = set(column)
            is_short = all(len(mark) <= 12 and not any(map(is_op, _words(mark))) for mark in marks)
            if is_short and 1 < len(marks) <= 3 and all(len(row) > 1 for row in cells):
                shown = " and ".join(map(repr, sorted(marks)))
                raise ArgumentError(f"{path} has a column of {shown}, whose meaning is unknown. {_FIX}")
