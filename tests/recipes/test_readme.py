"""The README's commands run as they are typed. `.ci/run` does the installs."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from recipe_runs import ROOT, run_command

import trainhlo

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"(?ms)^```sh\n(.*?)^```", README)


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run_command(folder, ["bash", "-c", command], PATH=path)


def test_the_first_command_trains_a_resnet_from_its_export(tmp_path):
    run = shell(BLOCKS[0].splitlines()[0].removeprefix("./run "), tmp_path)
    run.assert_learned()
    assert "saved to resnet_step; xla matches eager PyTorch" in run.stdout
    assert run.last_line.startswith("held-out accuracy") and run.result >= 90
    shown = shell(re.search(r"as text: +(.*)", run.stdout)[1], tmp_path)
    assert "resnet_step/module.mlirbc" in run.stdout and "stablehlo.convolution" in shown.stdout
    assert "100%|" in run.stderr
    assert trainhlo.load(tmp_path / "resnet_step").initial_state["model.layer4.1.bn2.running_var"].shape == (512,)


def test_the_cure_for_a_missing_libpython_sets_the_loaders_path(tmp_path):
    (command,) = re.findall(r"(?ms)^```sh\n(export LD_.*?)^```", (ROOT / "docs/how-to/install.md").read_text())
    shown = shell(f"{command}printenv LD_LIBRARY_PATH", tmp_path).stdout
    assert shown.strip().split(":")[0] == sysconfig.get_config_var("LIBDIR")


def test_ci_calls_the_second_command():
    assert f"\n{BLOCKS[0].splitlines()[1].partition('#')[0].strip()}\n" in (ROOT / ".ci" / "run").read_text()


def test_git_ignores_what_the_commands_write(tmp_path):
    written = [
        "step/state.safetensors",
        "job/x",
        "step.mlir",
        "resnet_checkpoint.pt",
        "resnet_trace/plugins",
        "faulty-op/x",
    ]
    written += [f"resnet_step{route}/module.mlirbc" for route in ("", "_jax", "_fx", "_composite")]
    shutil.copy(ROOT / ".gitignore", tmp_path)
    assert shell(f"git init -q && git check-ignore {' '.join(written)}", tmp_path).stdout.split() == written
