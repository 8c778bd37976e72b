"""The layout's rules: imports go one way, and the two packages stay in step."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "src" / "trainhlo"
NEVER = ("torch_xla", "torchax", "torchvision")
WITHOUT_TORCH = (*NEVER, "torch", *(f"trainhlo.{part}" for part in ("aten", "eager", "capture", "lower", "exporting")))
FORBIDDEN = {
    **dict.fromkeys(("aten", "eager", "capture"), (*NEVER, "jax", "jaxlib", "trainhlo.lower", "trainhlo.run")),
    "lower": (*NEVER, "trainhlo.run", "trainhlo.exporting"),
    "exporting": NEVER,
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    files = list(LIBRARY.rglob("*.py"))
    assert len(files) > 20
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in files
        for name in imports(file)
        for banned in FORBIDDEN.get(file.relative_to(LIBRARY).parts[0].removesuffix(".py"), WITHOUT_TORCH)
        if f"{name}.".startswith(f"{banned}.")
    ]
    assert not wrong


def test_the_two_packages_stay_in_step():
    full, core = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, ROOT / "src"))
    assert full["dependencies"][: len(core["dependencies"])] == core["dependencies"]
    for key in ("requires-python", "license", "scripts"):
        assert full[key] == core[key]
    for extra, packages in full["optional-dependencies"].items():
        others = core["optional-dependencies"][extra]
        assert [each for each in packages if "trainhlo" not in each] == [
            each for each in others if "trainhlo" not in each
        ]
    assert (ROOT / "LICENSE").read_text() == (ROOT / "src" / "LICENSE").read_text()


def test_nothing_makes_a_phantom_torch_xla():
    assert not (ROOT / "torch_xla" / "__init__.py").exists()
    assert not (ROOT / "conftest.py").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    targets = [target for target in re.findall(r"\]\(([^)#\s]+)[^)]*\)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    import trainhlo

    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in trainhlo.__all__ if not re.search(rf"`(trainhlo\.|@)?{name}\b", page)] == []
    assert all(callable(getattr(trainhlo, name)) for name in trainhlo.__all__)
