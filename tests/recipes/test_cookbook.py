"""Each single-process recipe really does what it shows."""

import gzip
import itertools
import json
import re
import signal

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from recipe_runs import QUICK_COMPILE, STEPS, run_python, run_recipe
from torch_xla.examples import train_resnet_checkpoint
from torch_xla.examples.support.data import Batches, load_data
from torch_xla.examples.trainer import resnet_trainer

ITEM = "aten::_local_scalar_dense"


def per_step(run, counter):
    """How much a counter grows in each step, after the two steps that compile."""
    return [after - before for before, after in itertools.pairwise(run.observed()[counter][2:])]


def assert_trains_like(run, baseline, ignore=()):
    run.assert_learned()
    assert run.losses == pytest.approx(baseline.losses, abs=2e-4)
    expected = {name: tensor for name, tensor in baseline.observed()["state"].items() if not name.endswith(ignore)}
    torch.testing.assert_close({name: run.observed()["state"][name] for name in expected}, expected, atol=2e-5, rtol=0)


def test_baseline_trains_as_eager_pytorch_does(baseline, args):
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    losses = [trainer.step_fn(*batch).item() for batch in Batches(data.train, args)]
    assert baseline.losses == pytest.approx(losses, abs=2e-4)
    assert baseline.result > 50


def test_baseline_runs_one_program_a_step_through_the_device_loader(baseline):
    assert per_step(baseline, "executions") == [1] * (STEPS - 3)
    assert per_step(baseline, "compilations") == [0] * (STEPS - 3)
    assert baseline.observed()["fallbacks"] == {ITEM: STEPS}  # only the logged losses


def test_step_runs_one_program_without_the_device_loader(args):
    data, device, counts = load_data(args), torch_xla.device(), []
    trainer = resnet_trainer(args, data.classes, device)
    for images, labels in Batches(data.train, args):
        met.clear_all()
        loss = trainer.step_fn(images.to(device), labels.to(device))
        torch_xla.sync(wait=True)
        loss.item()
        xm.wait_device_ops()  # executions are counted when they end
        counts.append((met.metric_data("ExecuteTime")[0], met.metric_data("CompileTime")))
    assert counts[2:] == [(1, None)] * (STEPS - 2)


def test_spmd_splits_the_batch(tmp_path, baseline):
    run = run_recipe(tmp_path, "train_resnet_spmd", "--cpu-devices", 4)
    assert_trains_like(run, baseline)
    assert run.observed()["batch_shards"] == [(8, 3, 8, 8)] * 4
    seen = run.observed()
    assert len(seen["shards"]) == 11
    for name, replicas in seen["shards"].items():
        torch.testing.assert_close(replicas, [seen["state"][name]] * 4, atol=0, rtol=0)


def test_fsdp_gives_each_device_its_share(tmp_path, baseline):
    run = run_recipe(tmp_path, "train_resnet_fsdp")
    assert_trains_like(run, baseline)
    seen = run.observed()
    assert len(seen["shards"]) == 11
    for name, shards in seen["shards"].items():
        whole = seen["state"][name]
        (axis,) = (axis for axis, size in enumerate(whole.shape) if shards[0].shape[axis] != size)
        torch.testing.assert_close(shards, list(whole.chunk(2, axis)), atol=0, rtol=0)


def test_amp_convolves_in_bfloat16_and_keeps_float32_weights(tmp_path, baseline):
    run = run_recipe(tmp_path, "train_resnet_amp")
    run.assert_learned()
    convolution = r"= (\w+)\[\S+ convolution\("
    assert set(re.findall(convolution, run.observed()["graph"])) == {"bf16"}
    assert set(re.findall(convolution, baseline.observed()["graph"])) == {"f32"}
    assert {tensor.dtype for tensor in run.observed()["state"].values()} == {torch.float32, torch.int64}
    assert run.losses == pytest.approx(baseline.losses, abs=0.05)


@pytest.mark.parametrize("compiler", ["torch_xla", "dynamo"])
def test_compile_equals_the_baseline_and_stops_compiling(tmp_path, baseline, compiler):
    run = run_recipe(tmp_path, "train_resnet_compile", "--compiler", compiler)
    assert_trains_like(run, baseline)
    assert per_step(run, "compilations") == [0] * (STEPS - 3)
    (programs,) = set(per_step(run, "executions"))
    assert programs == 1 if compiler == "torch_xla" else programs >= 3


def test_profile_writes_a_trace_with_the_spans(tmp_path, baseline):
    run = run_recipe(tmp_path, "train_resnet_profile", "--trace", "my trace")
    assert_trains_like(run, baseline)
    (trace,) = tmp_path.glob("my trace/**/*.trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    for span in ("forward", "backward", "optimizer", "execute"):
        assert names.count(span) == 5
        assert re.search(rf"^{span} +[\d.]+ +\d+%$", run.stdout, re.MULTILINE)
    assert f"compilations in the whole run: {run.observed()['compilations'][-1]}," in run.stdout
    assert f"CPU fallbacks: none\nvalues read with .item(): {STEPS}\n" in run.stdout
    assert f"Perfetto: open {trace.relative_to(tmp_path)}" in run.stdout
    assert "xprof --logdir 'my trace'" in run.stdout


def test_checkpoint_killed_while_saving_resumes_to_the_uninterrupted_result(tmp_path, baseline):
    killed = run_recipe(tmp_path, "train_resnet_checkpoint", "--save-every", 4, FAULT="save")
    assert killed.returncode == -signal.SIGKILL
    resumed = run_recipe(tmp_path, "train_resnet_checkpoint", "--save-every", 4)
    assert "resuming after 4 steps" in resumed.stdout
    assert resumed.losses == baseline.losses[4:]
    torch.testing.assert_close(resumed.observed()["state"], baseline.observed()["state"], atol=0, rtol=0)
    assert resumed.last_line == baseline.last_line
    assert [path.name for path in tmp_path.glob("resnet_checkpoint*")] == ["resnet_checkpoint.pt"]


def test_checkpoint_refuses_other_settings_and_other_files(tmp_path, args):
    args.checkpoint = tmp_path / "run.pt"
    trainer = resnet_trainer(args, 10)
    train_resnet_checkpoint.save(trainer, 3, args)
    assert train_resnet_checkpoint.resume(trainer, args) == 3
    args.batch_size = 16
    with pytest.raises(SystemExit, match=r"run\.pt was trained with --batch-size 32"):
        train_resnet_checkpoint.resume(trainer, args)
    args.checkpoint.write_text("my notes")
    with pytest.raises(SystemExit, match=r"run\.pt is not a checkpoint"):
        train_resnet_checkpoint.resume(trainer, args)


def test_decoder_learns_and_its_schedule_compiles_nothing(tmp_path):
    flags = ["--model", "tiny", "--steps", 30, "--batch-size", 8, "--lr", 0.02]
    run = run_python(tmp_path, "-m", "torch_xla.examples.train_decoder", *flags, observe=True, **QUICK_COMPILE)
    run.assert_learned()
    assert run.last_line.startswith("held-out loss") and run.result < 3.5  # guessing a byte costs 5.5
    rates = run.observed()["rates"]
    assert len(set(rates)) == 30 and rates[0] < max(rates) > 10 * rates[-1]
    assert set(per_step(run, "compilations")) == {0}
    assert set(per_step(run, "executions")) == {1}
    assert run.observed()["fallbacks"] == {ITEM: len(run.losses) + 2}  # held-out loss; AdamW checks its rate
