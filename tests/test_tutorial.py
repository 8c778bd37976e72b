"""The tutorial, followed in an empty folder: its pages are its scripts, and show what those print."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import tutorial

ROOT = Path(__file__).parents[1]
SCRIPTS = {"1-train": "tutorial/train.py", "2-runtime": "tutorial/runtime.py", "3-exporter": "exporter_from_scratch.py"}


def blocks(chapter, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / "tutorial" / f"{chapter}.md").read_text())


def assert_shows(chapter, printed):
    """Each block of output is there, in order. Fractions may differ with the processor, and `...` is anything."""
    shown = "...".join(blocks(chapter, "text"))
    position, printed = 0, re.sub(r"\d[\d.e+-]* times|\d+\.\d+(e[+-]\d+)?", "#", printed)
    for part in re.sub(r"\d[\d.e+-]* times|\d+\.\d+(e[+-]\d+)?", "#", shown).split("..."):
        assert part.strip() in printed[position:], printed[position:]
        position = printed.index(part.strip(), position) + len(part.strip())


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\d\.\d+)", text)]


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("tutorial"), {}
    for chapter, name in zip(SCRIPTS, ("train.py", "runtime.py", "exporter.py"), strict=True):
        (folder / name).write_text("\n".join(blocks(chapter, "python")))
        done = subprocess.run([sys.executable, name], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        results[chapter] = done.stdout
    return results


@pytest.mark.parametrize("chapter", SCRIPTS)
def test_a_chapter_is_its_script_and_shows_its_output(chapter, printed):
    _docstring, *script = ast.parse((ROOT / "examples" / SCRIPTS[chapter]).read_text()).body
    assert list(map(ast.unparse, ast.parse("".join(blocks(chapter, "python"))).body)) == list(map(ast.unparse, script))
    assert_shows(chapter, printed[chapter])
    assert losses(printed[chapter]) == pytest.approx(losses("".join(blocks(chapter, "text"))), abs=0.011)


def test_the_notebook_is_the_first_chapter_and_runs(tmp_path):
    notebook = nbformat.read(tutorial.NOTEBOOK, 4)
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in tutorial.cells()]
    tutorial.execute(notebook, tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert_shows("1-train", "".join(output.text for output in outputs if output.get("name") == "stdout"))
    assert any("image/png" in output.get("data", ()) for output in outputs)
