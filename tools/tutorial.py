"""Writes the tutorial's first chapter as a notebook, and runs it for its outputs.

Run: python tools/tutorial.py
"""

import re
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "examples" / "tutorial" / "train.ipynb"
INTRODUCTION = """# Train your own loop, and save it

This is [chapter 1 of the tutorial](../../docs/tutorial/1-train.md). It needs `pip install "./src[torch]" matplotlib`,
in a clone of the repository.

"""


def cells() -> list[nbformat.NotebookNode]:
    """Split the page at its code. Its outputs and its picture are left out, since a notebook has its own."""
    page = (ROOT / "docs" / "tutorial" / "1-train.md").read_text("utf-8")
    page = re.sub(r"(?ms)^```text\n.*?^```\n|^!\[.*?\n", "", page[page.index("## The model") :])
    page = INTRODUCTION + re.sub(r"\]\((?!\w+://)", "](../../docs/tutorial/", page)
    kinds = nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell
    parts = enumerate(re.split(r"(?m)^```(?:python)?\n", page))
    return [kinds[number % 2](text.strip(), id=f"cell-{number}") for number, text in parts if text.strip()]


def execute(notebook: nbformat.NotebookNode, folder: Path | str) -> None:
    NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": str(folder)}}).execute()


if __name__ == "__main__":
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells(), metadata={"kernelspec": kernel})
    with tempfile.TemporaryDirectory() as folder:
        execute(notebook, folder)
    for cell in notebook.cells:  # progress lines are of one run only
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, NOTEBOOK)
