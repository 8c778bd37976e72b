"""The two packages stay in step."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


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
