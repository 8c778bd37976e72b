"""The docs and the docstrings say what the code does."""

import ast
import doctest
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import mlp, supervised

import trainhlo
from trainhlo.lower.ops.registry import LOWERINGS

ROOT = Path(__file__).parents[1]
DOCS, LIBRARY = ROOT / "docs", ROOT / "src" / "trainhlo"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def test_the_readmes_loop_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile(python_blocks(ROOT / "README.md")[0], "README.md", "exec"), {"__name__": "__main__"})
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "README.md").read_text()
    assert "stablehlo.dot_general" in trainhlo.load("job")["step"].programs[0].mlir_module()
    assert (tmp_path / "job" / "module.0.mlirbc").exists()


def test_the_export_page_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    torch.manual_seed(0)
    exec(compile(python_blocks(DOCS / "how-to/export.md")[0], "export.md", "exec"), names)
    assert (names["model"].weight - 1).abs().max() < 0.1


def test_the_jobs_page_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    torch.manual_seed(0)
    exec(compile(python_blocks(DOCS / "how-to/jobs.md")[0], "jobs.md", "exec"), names)
    assert float(names["error"]) < names["y"].abs().mean() / 3


def test_the_architecture_page_shows_real_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"module_relative": False, "globs": {"__name__": "__main__"}, "optionflags": doctest.ELLIPSIS}
    failed, attempted = doctest.testfile(str(DOCS / "explanation/architecture.md"), **options)
    assert failed == 0 and attempted > 15


def test_the_contributing_page_prints_each_stage(capsys):
    setup = supervised(mlp())
    exec(python_blocks(DOCS / "how-to/contributing.md")[0], {"step_fn": setup.step_fn, "batch": setup.batch()})
    stages = ["= aten.tanh_backward", "stablehlo.tanh", "after rewrite_convolutions", "after compute_once", "HloModule"]
    assert re.search(".*".join(stages), capsys.readouterr().out, re.DOTALL)


def test_the_contributing_pages_lowering_works():
    batch = torch.tensor([2.0, 3.5]), torch.tensor([1.0, 0.5])
    with pytest.raises(trainhlo.ExportError, match="special_zeta"):
        trainhlo.export(torch.special.zeta, batch)
    try:
        exec(python_blocks(DOCS / "how-to/contributing.md")[1], {})
        assert len(trainhlo.verify(trainhlo.export(torch.special.zeta, batch)).comparisons) == 3
    finally:
        del LOWERINGS[torch.ops.aten.special_zeta]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(target):
        headings = re.findall(r"(?m)^#+ (.*)", prose(target))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = ("src", "tests", "tools", "torch_xla", "examples", "benchmarks")
    files = [f"/{file.relative_to(ROOT)}" for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", prose(page))) - {"torch_xla/__init__.py", "exporter.py"}
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_troubleshooting_page_quotes_the_librarys_messages():
    library_half = (DOCS / "how-to/troubleshooting.md").read_text().partition("\n## torch_xla")[0]
    quoted = re.findall(r"(?m)^\| (?:A warning: )?`([^`]+)` \|", library_half)
    nodes = (node for file in LIBRARY.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert len(quoted) > 5 and [message for message in quoted if message not in texts] == []


def test_the_site_builds_with_every_public_name_in_its_search(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path], cwd=ROOT, check=True)
    index = json.loads((tmp_path / "search" / "search_index.json").read_text())["docs"]
    texts = {entry["location"].partition("api.html#trainhlo.")[2]: entry["text"] for entry in index}
    assert [name for name in trainhlo.__all__ if not texts.get(name)] == []
    assert "keep_grads" in texts["jit"] and (tmp_path / "source" / "examples" / "quickstart.py.html").exists()


def public_callables():
    for name in trainhlo.__all__:
        value = getattr(trainhlo, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield value
        if inspect.isclass(value):
            members = (getattr(value, member) for member in vars(value) if not member.startswith("_"))
            yield from filter(inspect.isroutine, members)


@pytest.mark.parametrize("function", list(public_callables()), ids=lambda function: function.__qualname__)
def test_help_explains_each_argument_and_the_result(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    assert re.findall(r"(?m)^    \**([a-z_]+): ", text) == [name for name in signature.parameters if name != "self"]
    assert ("\nReturns:\n" in text) == (signature.return_annotation not in (None, "None", "NoReturn"))
    assert set(re.findall(r"(?m)^    (\w+Error): ", text)) <= set(trainhlo.__all__)


def test_every_module_and_class_has_a_docstring():
    files = [file for file in LIBRARY.rglob("*.py") if file.name != "__main__.py"]
    modules = {str(file.relative_to(LIBRARY)): ast.parse(file.read_text()) for file in files}
    classes = {node.name: node for tree in modules.values() for node in tree.body if isinstance(node, ast.ClassDef)}
    assert [name for name, node in (modules | classes).items() if not ast.get_docstring(node)] == []
