"""Every code block in the README stays true. Installs are checked against the packages' own metadata."""

import importlib.util
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "README.md").read_text())
COMMANDS = [line for language, text in BLOCKS if language == "sh" for line in text.splitlines()]


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def source_of(module):
    spec = importlib.util.find_spec(module)
    return Path(
        importlib.util.find_spec(f"{module}.__main__").origin if spec.submodule_search_locations else spec.origin
    ).read_text()


def test_the_python_block_trains(tmp_path, monkeypatch):
    assert {language for language, _ in BLOCKS} == {"sh", "python"}
    (code,) = (text for language, text in BLOCKS if language == "python")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(code, "README.md", "exec"), names)
    assert (names["model"].weight - 1).abs().max() < 0.1


@pytest.mark.parametrize("command", COMMANDS)
def test_command(command):
    match shlex.split(command, comments=True):
        case ["pip", "install", "-r", file]:
            assert (ROOT / file).read_text().split() == ["."]
        case ["pip", "install", *pins, "--index-url", _]:
            assert set(pins) <= set(project(".")["dependencies"])
        case ["pip", "install", target]:
            folder, _, extras = target.rstrip("]").partition("[")
            assert set(filter(None, extras.split(","))) <= project(folder)["optional-dependencies"].keys()
        case ["python", "-m", module, *flags]:
            assert source_of(module) and all(f'"{flag}"' in source_of(module) for flag in flags)
        case ["trainhlo", "verify", folder]:
            assert f'output="{folder}"' in source_of("torch_xla.examples.train_resnet_export")
        case ["pytest", *_]:
            assert re.search(rf"(?m)^\s*{re.escape(command)}$", (ROOT / ".ci" / "run").read_text())
        case ["export", *_]:
            script = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH; {command}; printenv LD_LIBRARY_PATH"
            shown = subprocess.check_output(["bash", "-c", script], text=True)
            assert shown.strip().split(":")[0] == sysconfig.get_config_var("LIBDIR")
        case _:
            pytest.fail("this test does not know how to check the command")
