"""Finds the recipes: every module of this package whose name starts with `train_`."""

import ast
from pathlib import Path

PACKAGE = "torch_xla.examples"


def find_recipes(folder: Path = Path(__file__).parents[1]) -> dict[str, str]:
    """Each recipe's name and the first line of its docstring. Imports none, so a broken recipe is still listed."""
    return {path.stem: _summary(path) for path in sorted(folder.glob("train_*.py"))}


def _summary(path: Path) -> str:
    try:
        return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
    except SyntaxError as error:
        return f"(cannot be read: {error.msg})"
