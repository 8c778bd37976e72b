"""The README's commands run as they are typed. `.ci/run` does its installs, its smoke test and its test command."""

import os
import re
import sys
import sysconfig
from pathlib import Path

from recipe_runs import ROOT, run_command

import trainhlo

BLOCKS = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "README.md").read_text())


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run_command(folder, ["bash", "-c", command], PATH=path)


def test_the_first_commands_train_a_resnet_and_verify_it(tmp_path):
    _install, train, verify = BLOCKS[0].splitlines()
    run = shell(train, tmp_path)
    run.assert_learned()
    assert "saved to resnet_step; xla matches eager PyTorch" in run.stdout
    assert run.last_line.startswith("held-out accuracy") and run.result >= 90
    assert "100%|" in run.stderr
    assert trainhlo.load(tmp_path / "resnet_step").initial_state["model.layer4.1.bn2.running_var"].shape == (512,)

    verified = shell(verify, tmp_path)
    assert verified.returncode == 0, verified.stderr
    assert verified.stdout.startswith("xla matches eager PyTorch")


def test_the_cure_for_a_missing_libpython_sets_the_loaders_path(tmp_path):
    (command,) = (block for block in BLOCKS if block.startswith("export "))
    shown = shell(f"{command}printenv LD_LIBRARY_PATH", tmp_path).stdout
    assert shown.strip().split(":")[0] == sysconfig.get_config_var("LIBDIR")
