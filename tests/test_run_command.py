"""`./run`, with stand-ins for the installers. `.ci/run` has it install for real."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "my clone"
    for folder in ("src", "torch_xla"):
        (root / folder).mkdir(parents=True)
    (root / "pyproject.toml").touch()
    shutil.copy(ROOT / "run", root)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    (root / ".venv" / "tools" / "bin").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    scripts = {
        root / ".venv" / "tools" / "bin" / "uv": 'echo "$5" >> installs; exit ${STATUS:-0}',
        tmp_path / "bin" / "apt-get": "",
        tmp_path / "bin" / "sudo": "",
    }
    for path, text in scripts.items():
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
    return root


def run(clone, *command, **environment):
    environment = os.environ | environment | {"TRAINHLO_VENV": "", "PATH": f"{clone.parent}/bin:{os.environ['PATH']}"}
    return subprocess.run([clone / "run", *command], cwd=clone.parent, env=environment, capture_output=True, text=True)


def test_it_installs_once_and_again_after_a_change_or_a_failure(clone):
    show = "python", "-c", "import os, sys; print(sys.prefix, os.getcwd(), sys.argv[1:]); sys.exit(3)", "a $b"
    failed = run(clone, *show, STATUS="1")
    assert (failed.returncode, failed.stdout) == (1, "")
    for _ in range(2):
        done = run(clone, *show)
        assert (done.returncode, done.stdout) == (3, f"{clone / '.venv'} {clone.parent} ['a $b']\n")
    assert (clone / "installs").read_text().split() == [".[examples]"] * 2
    (clone / "src" / "new.py").touch()
    os.utime(clone / "src" / "new.py", (time.time() + 1,) * 2)
    run(clone, "true")
    assert len((clone / "installs").read_text().split()) == 3


def test_what_the_tests_need_serves_every_command(clone):
    for command in ("mypy", "true", "mkdocs"):
        run(clone, command, "--version")
    assert (clone / "installs").read_text().split() == [".[test]"]


def test_it_asks_for_a_command(clone):
    done = run(clone)
    assert done.returncode == 2 and "name a command" in done.stderr and not (clone / "installs").exists()
