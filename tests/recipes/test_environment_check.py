"""`python -m torch_xla.examples`: the list, and the ways in which `--smoke` fails."""

import sys

import pytest
from recipe_runs import ROOT, run_python
from torch_xla.examples import __main__ as command
from torch_xla.examples.support import smoke
from torch_xla.examples.support.smoke import find_recipes

LEARNS = "print('step 0: loss 2.0\\nstep 10: loss 1.0\\nheld-out accuracy 50.0%')"
MODULE = "func.func @main(%w: tensor<2xf32>) -> (tensor<2xf32>, tensor<f32>) { stablehlo.dot }"


def test_lists_every_recipe_with_its_summary(tmp_path):
    listing = run_python(tmp_path, "-m", "torch_xla.examples")
    assert listing.returncode == 0, listing.stderr
    summaries = dict(line.split(maxsplit=1) for line in listing.stdout.splitlines() if "_" in line[:8])
    files = {path.stem for path in (ROOT / "torch_xla" / "examples").glob("*.py")}
    assert summaries.keys() == files - {"__init__", "__main__", "trainer"}
    assert summaries["train_resnet"].startswith("Train a ResNet on one XLA device")


def test_smoke_finds_new_recipes_and_gives_the_cause_of_each_failure(tmp_path, monkeypatch, capsys):
    recipes = {
        "train_good": (LEARNS, "pass", "held-out accuracy 50.0%"),
        "train_broken": ("import no_such_module", "FAIL", "ModuleNotFoundError: No module named 'no_such_module'"),
        "train_crashes": ("import os; os.kill(os.getpid(), 9)", "FAIL", "killed by signal 9"),
        "train_diverges": (LEARNS.replace("1.0", "nan"), "FAIL", "the loss went from 2.0 to nan"),
        "train_hangs": ("import time; time.sleep(600)", "FAIL", "still running after 5 s"),
        "minimal_good": (f"print('{MODULE}')", "pass", "a module with 2 results"),
        "minimal_forward": (f"print('{MODULE.replace('tensor<2xf32>, ', '')}')", "FAIL", "the loss alone"),
        "minimal_silent": ("", "FAIL", "printed no StableHLO module"),
        "train_silent": ("", "FAIL", "printed fewer than two losses"),
        "train_unparsable": ("def", "FAIL", "SyntaxError"),
    }
    package = tmp_path / "planted"
    package.mkdir()
    for name, (source, _, _) in recipes.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(smoke, "PACKAGE", "planted")
    monkeypatch.setattr(smoke, "_DESCRIBE_DEVICE", "print('CPU:0')")
    monkeypatch.setattr(command, "find_recipes", lambda: find_recipes(package))

    monkeypatch.setattr(sys, "argv", ["examples", "--smoke", "--timeout", "5"])
    assert command.main() == 1
    output = capsys.readouterr().out
    assert "torch_xla 2.9" in output and "device: CPU:0" in output and "2 of 10 recipes passed" in output
    rows = {line.split()[0]: line for line in output.splitlines() if line.startswith(("train_", "minimal_"))}
    for name, (_, verdict, detail) in recipes.items():
        assert rows[name].split()[1] == verdict and detail in rows[name]

    monkeypatch.setattr(sys, "argv", ["examples", "--smoke", "train_good"])
    assert command.main() == 0


@pytest.mark.parametrize(
    "output", ["step 0: loss 2\nstep 1: loss 1\n", "step 0: loss 2\nstep 1: loss 1\nheld-out loss nan"]
)
def test_smoke_needs_a_held_out_result(output):
    with pytest.raises(smoke.Failure, match="not with a held-out result"):
        smoke.judge(output)
