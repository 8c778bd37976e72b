"""The README's commands run as they are typed. `.ci/run` does its installs, its smoke test and its test command."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from recipe_runs import ROOT, run_command, run_python
from torch_xla.examples.support.smoke import find_recipes

import trainhlo

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"(?ms)^```sh\n(.*?)^```", README)


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run_command(folder, ["bash", "-c", command], PATH=path)


def test_the_first_commands_train_a_resnet_and_verify_it(tmp_path):
    _install, train, verify = BLOCKS[0].splitlines()
    run = shell(train, tmp_path)
    run.assert_learned()
    assert "saved to resnet_step; xla matches eager PyTorch" in run.stdout
    assert run.last_line.startswith("held-out accuracy") and run.result >= 90
    shown = shell(re.search(r"as text: +(.*)", run.stdout)[1], tmp_path)
    assert "resnet_step/module.mlirbc" in run.stdout and "stablehlo.convolution" in shown.stdout
    assert "100%|" in run.stderr
    assert trainhlo.load(tmp_path / "resnet_step").initial_state["model.layer4.1.bn2.running_var"].shape == (512,)

    verified = shell(verify, tmp_path)
    assert verified.returncode == 0, verified.stderr
    assert verified.stdout.startswith("xla matches eager PyTorch")


def test_the_cure_for_a_missing_libpython_sets_the_loaders_path(tmp_path):
    (command,) = re.findall(r"(?ms)^```sh\n(export LD_.*?)^```", (ROOT / "docs" / "install.md").read_text())
    shown = shell(f"{command}printenv LD_LIBRARY_PATH", tmp_path).stdout
    assert shown.strip().split(":")[0] == sysconfig.get_config_var("LIBDIR")


def test_the_table_has_every_recipe():
    assert set(re.findall(r"(?m)^\|.*`python -m torch_xla\.examples\.(\w+)", README)) == set(find_recipes())


def test_the_shortest_export_holds_the_backward_and_the_update(tmp_path):
    run = run_python(tmp_path, "-c", re.findall(r"(?ms)^```python\n(.*?)^```", README)[0])
    assert run.stdout.count("stablehlo.dot_general") == 2, run.stderr
    assert re.search(r"@main\(.*\) -> \(tensor<1x3xf32>, tensor<1xf32>, tensor<f32>\)", run.stdout)


def test_git_ignores_what_the_commands_write(tmp_path):
    written = ["step/state.safetensors", "step.mlir", "resnet_checkpoint.pt", "resnet_trace/plugins", "faulty-op/x"]
    written += [f"resnet_step{route}/module.mlirbc" for route in ("", "_jax", "_fx", "_composite")]
    shutil.copy(ROOT / ".gitignore", tmp_path)
    assert shell(f"git init -q && git check-ignore {' '.join(written)}", tmp_path).stdout.split() == written
