"""Decides which OpInfo entries count, and writes the generated part of docs/reference/coverage.md."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # one entry's line in a results file
Results = dict[str, Result]

MARKER = "<!-- tools/opinfo_sweep.py --page writes the rest. -->"
FAULTS = ("wrong", "crashed", "refused")  # worst first

LEFT_OUT = {
    "Factorizations, and what is computed from one": r"(linalg\.)?(cholesky.*|lu.*|qr|svd.*|eig.*|pinv.*)|ormqr|logdet"
    r"|pca_lowrank|norm\.nuc|linalg\.(det|slogdet|cond|householder_product|lstsq.*|inv(_ex)?|solve(_ex)?|tensorinv"
    r"|tensorsolve|matrix_sqrth|polar)",
    "FFT": r"fft\..*|stft",
    "Sparse": r"sparse\..*|to_sparse",
    "Complex": r"complex|polar|view_as_complex|cfloat|cdouble|chalf",
    "Shape depends on the data": r"masked_select",
}


def left_out(name: str) -> str | None:
    return next((group for group, pattern in LEFT_OUT.items() if re.fullmatch(pattern, name)), None)


def read_results(path: Path) -> Results:
    """Return the latest result of each entry."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def summary(results: list[Result]) -> str:
    counted = Counter(result["status"] for result in results if not left_out(result["name"]))
    others = Counter(result["status"] for result in results if left_out(result["name"]))
    return f"{counted.total()} entries count: {dict(counted)}. {others.total()} are left out: {dict(others)}."


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(_names(names), 120, break_on_hyphens=False)


def _table(header: list[str], rows: list[Any]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _figures(results: Results) -> dict[str, Any]:
    counted = [result for name, result in results.items() if not left_out(name)]
    statuses = Counter(result["status"] for result in counted)
    compared = sum(result["samples"] - result["faults"]["refused"] for result in results.values())
    return {
        "Entries with float32 and autograd": len(results),
        "Left out of the count": len(results) - len(counted),
        "Counted": len(counted),
        "**Pass on every sample that ran**": f"**{statuses['passed']} ({statuses['passed'] / len(counted):.1%})**",
        "Refused on one sample or more": statuses["refused"],
        "No sample has run": statuses["unchecked"],
        "Wrong or crashing, left-out entries included": sum(r["status"] in FAULTS[:2] for r in results.values()),
        "Samples compared": f"{compared:,}",
        "Samples refused": f"{sum(result['faults']['refused'] for result in results.values()):,}",
        "Samples not run": f"{sum(result['remaining'] for result in results.values()):,}",
        "Samples on which eager raises": sum(result["eager_raises"] for result in results.values()),
    }


def _refusals(sweeps: list[Results]) -> list[tuple[str, ...]]:
    def share(result: Result | None) -> str:
        return f"{result['faults']['refused']} of {result['samples']}" if result else "no such entry"

    def cause(result: Result) -> str:
        text = result["examples"][0]
        if ops := re.search(r"cannot be lowered: (.*)\.\n", text):
            return f"No lowering: {_names(op.removesuffix('.default') for op in ops[1].split(', '))}"
        return "A shape depends on the data" if "depends on the data" in text else "PyTorch reads a tensor's values"

    refused = {
        name: result
        for results in sweeps
        for name, result in results.items()
        if result["status"] == "refused" and not left_out(name)
    }
    return [
        (f"`{name}`", *(share(each.get(name)) for each in sweeps), cause(refused[name])) for name in sorted(refused)
    ]


def render(paths: list[Path]) -> str:
    titles = ["torch {}, jax {}".format(*re.findall(r"-([\d.]+)", path.stem)) for path in paths]
    sweeps = [read_results(path) for path in paths]
    figures = [_figures(results) for results in sweeps]
    names = {name for results in sweeps for name in results}
    statuses = {name: {each[name]["status"] for each in sweeps if name in each} for name in names}
    passing = {name for name in names if statuses[name] == {"passed"}}
    refused, unchecked = ({name for name in names if kind in statuses[name]} for kind in ("refused", "unchecked"))
    groups = {group: {name for name in names if left_out(name) == group} for group in LEFT_OUT}
    sections = [
        _table(["", *titles], [(row, *(column[row] for column in figures)) for row in figures[0]]),
        "### Refused\n\nThe figures are samples. An entry's other samples pass, as do all unlisted entries.",
        _table(["Entry", *titles, "Cause"], _refusals(sweeps)),
        "### Left out of the count\n\nThese run in the sweep too.",
        _table(
            ["Group", "Pass", "Refused"],
            [(group, _names(members & passing), _names(members & refused)) for group, members in groups.items()],
        ),
        *(["### Not run in every environment", _paragraph(unchecked)] if unchecked else []),
    ]
    return "\n\n".join(sections)


def write_page(page: Path, paths: list[Path]) -> None:
    prose, _, _ = page.read_text().partition(MARKER)
    page.write_text(f"{prose}{MARKER}\n\n{render(paths)}\n")
