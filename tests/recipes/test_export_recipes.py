"""The export recipes as commands: each saves an artifact that verifies, and trains from it."""

import dataclasses
import re

import pytest
from recipe_runs import QUICK_COMPILE, ROOT, run_python, run_recipe
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.train_resnet_export import export_step
from torch_xla.examples.trainer import resnet_trainer

import trainhlo


def assert_verifies(folder, artifact):
    verified = run_python(folder, "-m", "trainhlo", "verify", artifact, **QUICK_COMPILE)
    assert verified.returncode == 0, verified.stderr
    assert "matches eager PyTorch" in verified.stdout


@pytest.mark.parametrize("route", ["jax", "fx"])
def test_route_trains_as_eager_does_with_the_signature_of_the_lazy_route(tmp_path, args, route):
    run = run_recipe(tmp_path, f"train_resnet_export_{route}", "--output", "my step", observe=False)
    run.assert_learned()
    assert_verifies(tmp_path, "my step")
    assert not (tmp_path / "my step" / "module.mlir").exists()

    data = load_data(args)
    trainer, batches, losses = resnet_trainer(args, data.classes), Batches(data.train, args), []
    lazy = export_step(trainer, next(iter(batches)))
    for step, batch in enumerate(batches):
        trainer.optimizer.param_groups[0]["lr"] = args.lr * (1 - step / args.steps)
        losses.append(trainer.step_fn(*batch).item())
    assert run.losses == pytest.approx(losses, abs=2e-4)
    assert run.result == pytest.approx(100 * accuracy(trainer.model, data.held_out), abs=0.5)

    exported = trainhlo.load(tmp_path / "my step")
    assert dataclasses.replace(exported.signature, checks=()) == lazy.signature
    assert bool(exported.signature.checks) == (route == "fx")
    names = {"optimizer.param_groups.0.lr", "model.1.running_var", "optimizer.state.0.weight.momentum_buffer"}
    assert names < exported.initial_state.keys()
    assert "f64" not in exported.mlir_module()


def test_composite_recipe_marks_forward_and_backward_and_leaves_no_erf(tmp_path):
    run = run_recipe(tmp_path, "train_resnet_export_composite", "--mlir", observe=False)
    run.assert_learned()
    assert_verifies(tmp_path, "resnet_step_composite")
    text = (tmp_path / "resnet_step_composite" / "module.mlir").read_text()
    (main,) = (function for function in text.split("func.func")[1:] if "@main(" in function)
    assert re.findall(r'stablehlo\.composite "(\S+)"', main) == ["composite.gelu"] * 3 + ["composite.gelu_backward"] * 3
    assert main.count('approximate = "none"') == 6
    # Once legalized, erf is a polynomial of a clamped argument.
    assert "stablehlo.clamp" in text and "stablehlo.clamp" not in main


def test_quickstart(tmp_path):
    run = run_python(tmp_path, ROOT / "examples" / "quickstart.py", **QUICK_COMPILE)
    run.assert_learned()
    assert "matches eager PyTorch" in run.stdout
    assert run.result >= 90
