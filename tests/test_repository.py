"""The two packages, as they are built."""

import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_each_file_has_one_owner(tmp_path):
    wheels = (next(WheelBuilder(str(folder)).build(directory=str(tmp_path))) for folder in (ROOT, ROOT / "src"))
    recipes, library = ({x for x in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in x} for wheel in wheels)
    assert {"trainhlo/cli.py", "trainhlo/py.typed"} < library and all(x.startswith("trainhlo/") for x in library)
    assert "torch_xla/examples/support/data.py" in recipes and all(x.startswith("torch_xla/examples/") for x in recipes)
    assert (ROOT / "LICENSE").read_text() == (ROOT / "src" / "LICENSE").read_text()


def test_nothing_makes_a_phantom_torch_xla():
    assert not (ROOT / "torch_xla" / "__init__.py").exists()
    assert not (ROOT / "conftest.py").exists()
