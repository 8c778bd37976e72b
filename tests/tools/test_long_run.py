"""Faults that show only late: the probe's step counts, `steps=`, its batches, and its plot."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import toy_steps
from harness import mlp, supervised
from safetensors.numpy import save_file
from torch import nn
from toy_chip import chip

import trainhlo
from trainhlo.cli import main
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute
from trainhlo.run.xla.executable import XlaExecutable
from trainhlo.tools.long_run import LongRun
from trainhlo.tools.loss_plot import LossPlot


def clamping(name, position, limit):
    """XLA, except that one operand of the ops of this name is at most `limit`."""

    def edit(module):
        for op in ir.walk(module):
            if op.name == f"stablehlo.{name}":
                with mlir.InsertionPoint(op):
                    most = stablehlo.constant(to_attribute(np.full(op.result.type.shape, limit, np.float32)))
                    op.operands[position] = stablehlo.minimum(op.operands[position], most)

    return lambda module: XlaExecutable(toy_steps.edited(module, edit))


SHORT_SINE = clamping("sine", 0, 20)


@pytest.fixture(scope="module")
def swinging():
    """Its angle passes 20 in step 21."""

    def step(state, x):
        angle = state["angle"] + 1
        return {"angle": angle, "w": state["w"] + x * jnp.sin(angle)}, {
            "size": x.sum(),
            "loss": jnp.abs(state["w"]).sum(),
        }

    return toy_steps.from_jax(step, {"angle": np.zeros((), "f"), "w": np.ones(2, "f")}, np.ones(2, "f"))


def without_reference(step):
    return trainhlo.ExportedStep(step.module, step.signature, step.initial_state)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RAdam, torch.optim.Adamax])
def test_the_probe_stands_late(kind):
    model = mlp()
    exported = supervised(model, optimizer := kind(model.parameters(), lr=0.01)).export()
    assert exported.reference.cases[2].expected["optimizer.state.0.weight.step"] > 2000 and not optimizer.state
    trainhlo.verify(exported)
    assert trainhlo.bisect(exported, clamping("power", 1, 16)).ops == ("stablehlo.power",)


@pytest.mark.parametrize("every", [2, 3, 5])
def test_one_update_stands_late_under_accumulation(every):
    model, calls = mlp(), torch.zeros((), dtype=torch.int64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def step(x):
        model(x).square().mean().backward()
        if calls.add_(1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()

    exported = trainhlo.export(step, (torch.randn(8, 3),))
    assert not optimizer.state and calls == 0
    trainhlo.verify(exported)
    with pytest.raises(trainhlo.VerificationError, match="differs from eager"):
        trainhlo.verify(exported, clamping("power", 1, 16))


def test_the_first_step_and_tensor_are_named_and_bisect_starts_there(swinging):
    assert "follows XLA for 20 steps" in str(trainhlo.verify(swinging, SHORT_SINE, steps=20))
    with pytest.raises(trainhlo.VerificationError, match=r"in step 21 of the run, .* differs from XLA: w is off"):
        trainhlo.verify(swinging, SHORT_SINE, steps=30)
    assert trainhlo.bisect(swinging, SHORT_SINE) is None
    fault = trainhlo.bisect(swinging, SHORT_SINE, steps=30)
    assert (fault.ops, fault.at_step) == (("stablehlo.sine",), 21)
    assert fault.reproducer.reference.cases[0].inputs["args.0"] == 21


def test_it_needs_no_reference(swinging):
    bare, batches = without_reference(swinging), [(np.ones(2, "f"),)]
    assert str(trainhlo.verify(bare, steps=3, batches=batches)) == "xla follows XLA for 3 steps"
    assert trainhlo.bisect(bare, chip(lacks=["sine"]), steps=3, batches=batches).ops == ("stablehlo.sine",)
    with pytest.raises(trainhlo.ArgumentError, match="no reference, and so no batch"):
        trainhlo.verify(bare, steps=3)


def test_one_wrong_call_fails_and_is_said_not_to_repeat(swinging):
    calls = itertools.count()

    def glitch(module):
        executable = XlaExecutable(module)
        return lambda *arrays: [
            np.asarray(x) + is_wrong for is_wrong in [next(calls) == 6] for x in executable(*arrays)
        ]

    with pytest.raises(trainhlo.VerificationError, match=r"in step 5 .* does not repeat"):
        trainhlo.verify(swinging, glitch, steps=9)


def test_a_correct_runtime_passes_where_updates_are_only_rounding():
    """Adam blows up the gradient of a bias before BatchNorm, and ReLUs flip."""
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    exported = supervised(model, torch.optim.Adam(model.parameters(), lr=0.01)).export()
    trainhlo.verify(exported, "iree", steps=60)
    trainhlo.verify(exported, chip("bf16"), precision="bf16", steps=30)
    with pytest.raises(trainhlo.VerificationError, match="in step 1 of the run"):
        batches = [tuple(case.inputs.values()) for case in exported.reference.cases]
        trainhlo.verify(without_reference(exported), chip(wrong={"power": 1.0001}), steps=5, batches=batches)


def test_the_steps_of_a_job_share_the_run():
    model = mlp()
    setup = supervised(model)
    job = trainhlo.export_steps(
        {"train": (setup.step_fn, [setup.batch()]), "evaluate": (lambda x: model(x).detach(), [setup.batch()[:1]])}
    )
    run = LongRun(job, job.targets(), 2, None)
    train, evaluate, *_ = run.calls(run.on_xla(), "xla", "")
    np.testing.assert_array_equal(evaluate.arguments[0], train.results[0])
    assert "follows XLA for 3 steps" in str(trainhlo.verify(job, chip(), steps=3))


def test_a_run_that_diverges_proves_nothing():
    state = {"model.w": np.full(2, 3, "f")}
    step = toy_steps.from_jax(lambda state: ({"model.w": jnp.sqrt(state["model.w"]) - 1}, None), state)
    with pytest.raises(trainhlo.VerificationError, match=r"on XLA itself, model\.w becomes NaN in step 3"):
        trainhlo.verify(step, steps=9)


def test_the_command_reads_batches_and_plots_also_a_failure(swinging, tmp_path, capsys):
    swinging.save(tmp_path / "step")
    # A fault in the sine shows only where the batch is not 0.
    save_file({"args.0": np.float32([[0, 0]] * 24 + [[1, 1]])}, tmp_path / "batches")
    command = ["verify", f"{tmp_path}/step", "--runtime=test_long_run:SHORT_SINE", f"--batches={tmp_path}/batches"]
    assert main([*command, "--steps=30", f"--plot={tmp_path}/loss.SVG"]) == 1
    assert (
        "in step 25 of the run" in capsys.readouterr().err and "rounding alone" in (tmp_path / "loss.SVG").read_text()
    )


def test_the_plots_band_holds_a_correct_run_and_no_wrong_one(swinging):
    run = LongRun(swinging, swinging.targets(), 30, None)
    curves = LossPlot(run, "loss.png").curves(run.on(SHORT_SINE), SHORT_SINE, None)
    weights = 1 + np.cumsum(np.sin(np.arange(30)))
    np.testing.assert_allclose(curves.xla, 2 * abs(weights), atol=1e-4)
    is_inside = (curves.low <= curves.runtime) & (curves.runtime <= curves.high)
    assert is_inside[:21].all() and not is_inside[21:].any() and 0 < (curves.high - curves.low).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "a whole number from 1 on"),
        ({"steps": 2.5}, "a whole number from 1 on"),
        ({"batches": []}, "give steps="),
        ({"plot": "loss.png"}, "give steps="),
        ({"steps": 2, "plot": "loss.txt"}, "ends in .png"),
        ({"steps": 2, "batches": []}, "there is no batch"),
        ({"steps": 2, "batches": [np.ones(3, "f")]}, r"float32\[3\], but the step takes"),
        ({"steps": 2, "batches": "text"}, "must be a safetensors file"),
        ({"steps": 2, "batches": "renamed"}, "lacks the input args.0; it has x"),
        ({"steps": 2, "batches": "single"}, "one more axis in front"),
        ({"steps": 2, "batches": "doubles"}, "convert it to float32"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(swinging, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("x,y\n1,2\n3,4\n")
    for name, key, array in (
        ("renamed", "x", np.ones((4, 2), "f")),
        ("single", "args.0", np.ones(2, "f")),
        ("doubles", "args.0", np.ones((4, 2))),
    ):
        save_file({key: array}, name)
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.verify(swinging, lambda module: 1 / 0, **options)


def test_the_probe_stays_early_where_a_late_step_would_train_nothing():
    class Fading(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                count = self.state[weight].setdefault("step", torch.zeros(())).add_(1)
                weight.sub_(weight.grad * (1 - count / 100).clamp(min=0) * self.param_groups[0]["lr"])

    model = mlp()
    probe = supervised(model, Fading(model.parameters(), lr=1e-9)).export().reference.cases[2]
    assert probe.expected["optimizer.state.0.weight.step"] < 10 and probe.state["optimizer.param_groups.0.lr"] > 1e-4
