"""`ExportedJob`: picking and compiling programs, passing state on, and the tools that take a job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_close, seeded
from toy_jobs import Job, assert_runs_like_eager, rows

import trainhlo
from trainhlo.cli import main
from trainhlo.hlo import ir
from trainhlo.run.xla.executable import compile_for_xla


@pytest.fixture(scope="module")
def job():
    evaluations = [rows(6), trainhlo.Example(*rows(6), loss="l1"), rows(6, seed=1)]
    return seeded(Job).export({"train": [rows(8), rows(4)], "evaluate": evaluations})


@pytest.fixture(scope="module")
def saved(job, tmp_path_factory):
    job.save(path := tmp_path_factory.mktemp("job") / "job")
    return path


def on_the_host(module):
    """A user's runtime, which returns new NumPy arrays for all results."""
    executable = compile_for_xla(module)
    return lambda *arrays: [np.array(each) for each in executable(*arrays)]


def wrong_absolute_value(module):
    with ir.opened(module) as parsed:
        text = str(parsed).replace("stablehlo.abs", "stablehlo.negate")
    with ir.opened(text) as parsed:
        return compile_for_xla(ir.serialize(parsed))


@pytest.mark.parametrize("runtime", ["iree", on_the_host])
def test_a_job_trains_on_other_runtimes(runtime):
    assert_runs_like_eager(Job, "accumulate:8 accumulate:4 apply evaluate:6 accumulate:4 apply", runtime)


def test_a_job_is_a_mapping_with_a_program_for_each_distinct_example(job):
    assert {name: len(step.programs) for name, step in job.items()} == {"train": 2, "evaluate": 2}
    assert "train" in job and job.get("test") is None
    with pytest.raises(trainhlo.ArgumentError, match=r"^the job has no step 'test'; it has 'train', 'evaluate'$"):
        job["test"]


def test_programs_are_compiled_on_first_use_or_ahead(job):
    compiled = []

    def counting(module):
        compiled.append(module)
        return compile_for_xla(module)

    step, state = job["train"].compile(counting), job.initial_state
    assert not compiled
    for count in (4, 4):
        state, _ = step(state, *rows(count))
    assert compiled == [job["train"].programs[1].module]
    job["evaluate"].compile(counting, ahead=True)
    assert len(compiled) == 3
    with pytest.raises(trainhlo.ArgumentError, match="unknown runtime"):
        job["train"].compile("xlaa")


def test_constants_pick_the_program(job):
    step, eager = job["evaluate"].compile(), seeded(Job)
    for keywords in ({}, {"loss": "l1"}):
        assert_close(step(job.initial_state, *rows(6), **keywords)[1], eager.evaluate(*rows(6), **keywords))
    with pytest.raises(trainhlo.ArgumentError, match=r"(?s)no program for \(.*loss='l2'\).*loss='l1'"):
        step(job.initial_state, *rows(6), loss="l2")


def test_a_refused_call_names_the_shapes_and_loses_nothing(job):
    step = job["train"].compile()
    state, _ = step(job.initial_state, *rows(8))
    with pytest.raises(trainhlo.ArgumentError, match=r"(?s)float32\[7,3\].*float32\[8,3\].*float32\[4,3\]"):
        step(state, *rows(7))
    with pytest.raises(trainhlo.ArgumentError, match="convert it to float32"):
        step(state, rows(8)[0].double(), rows(8)[1])
    with pytest.raises(trainhlo.ArgumentError, match=r"the nearest name is optimizer\.param_groups\.0\.lr"):
        job["evaluate"].compile()(state | {"optimizer.param_groups.0.lrr": 0.1}, *rows(6))
    step(state, *rows(4))
    with pytest.raises(trainhlo.ArgumentError, match="was donated"):
        job["evaluate"].compile()(state, *rows(6))


@pytest.mark.parametrize("runtime", ["xla", "iree", on_the_host])
def test_what_a_step_does_not_write_is_passed_on(job, runtime):
    train, evaluate = (step.compile(runtime) for step in job.values())
    state, _ = train(job.initial_state, *rows(8))
    after, _ = evaluate(state, *rows(6))
    assert list(after) == list(job.initial_state) and all(after[name] is state[name] for name in state)
    train(state, *rows(8))
    assert not any("optimizer" in spec.name for spec in job["evaluate"].programs[0].signature.state)


def test_a_scheduler_and_a_changed_value_reach_a_job():
    class Weighted(Job):
        weight = 1.0

        def evaluate(self, x, y):
            return super().evaluate(x, y) * self.weight

    ours = Weighted()
    scheduler = torch.optim.lr_scheduler.StepLR(ours.optimizer, 1, 0.0)
    job = ours.export({"train": [rows(8)], "evaluate": [rows(6)]}, reference=False)
    state, _ = job["train"].compile()(trainhlo.step_scheduler(scheduler, job.initial_state), *rows(8))
    assert_close(state["model.0.weight"], ours.model[0].weight, rtol=0, atol=0)
    ours.weight = 2.0
    with pytest.raises(trainhlo.ArgumentError, match=r"weight was 1.0"):
        job["evaluate"].compile()(state, *rows(6))


def test_verify_and_bisect_name_the_program(job):
    assert {found.program.partition("(")[0] for found in trainhlo.verify(job["train"]).comparisons} == {"train"}
    with pytest.raises(trainhlo.VerificationError, match=r"evaluate\(.*loss='l1'\), case 0: 1 of"):
        trainhlo.verify(job["evaluate"], wrong_absolute_value)
    fault = trainhlo.bisect(job["evaluate"], wrong_absolute_value)
    assert fault.ops == ("stablehlo.abs",) and "loss='l1'" in str(fault)
    assert trainhlo.bisect(job, on_the_host) is None


def test_reprs_are_one_short_line(job):
    step, program = job["train"], job["train"].programs[0]
    shown = [repr(each) for each in (job, step, step.compile(), program, program.signature, trainhlo.verify(job))]
    assert all(len(each) < 160 and "\n" not in each for each in shown)
    assert shown[0].startswith("<ExportedJob: 'train' (2 programs), 'evaluate' (2 programs); 28 state tensors")
    assert shown[4].endswith("(float32[8,3], float32[8,2]) -> float32[]>") and "xla matches" in shown[5]


def test_the_commands_take_a_job_or_one_step(saved, tmp_path, capsys):
    def output(*arguments, status=0):
        assert main([str(each) for each in arguments]) == status
        return "".join(capsys.readouterr())

    assert "train(" in output("verify", saved) and "train(" not in output("verify", saved, "--step", "evaluate")
    assert "it has 'train', 'evaluate'" in output("verify", saved, "--step", "test", status=2)
    assert "A job of 4 programs" in output("inspect", saved) and "Ops:" in output("inspect", saved, "--step", "train")
    programs = json.loads(output("inspect", saved, "--json", "--step", "evaluate"))["programs"]
    assert [(each["step"], each["number"]) for each in programs] == [("evaluate", 2), ("evaluate", 3)]
    assert output("inspect", saved, "--mlir").count("func.func public @main") == 4
    (tmp_path / "ops.txt").write_text("add")
    assert "stablehlo.abs" in output("inspect", saved, "--supported", tmp_path / "ops.txt", status=1)
    assert "no fault" in output("bisect", saved, "--runtime", "xla", "--step", "train", "-o", tmp_path / "fault")
    output("compile", saved, "--step", "evaluate", "-o", tmp_path / "vmfb" / "job.vmfb")
    assert sorted(os.listdir(tmp_path / "vmfb")) == ["job.2.vmfb", "job.3.vmfb"]

    output("convert", saved, "--step", "train", "--narrow", "--stablehlo-version", "1.5.0", "-o", tmp_path / "train")
    converted = trainhlo.load(tmp_path / "train")
    assert list(converted) == ["train"] and converted.stablehlo_version == "1.5.0"
    assert converted.initial_state["model.1.num_batches_tracked"].dtype == np.int32 and trainhlo.verify(converted)
    converted["train"].programs[0].save(tmp_path / "lone")
    assert "leave out --step" in output("verify", tmp_path / "lone", "--step", "train", status=2)


ON_TWO_DEVICES = """
import sys
sys.modules["torch"] = None
import numpy as np, trainhlo

job = trainhlo.load(sys.argv[1])
results = []
for device in None, trainhlo.DataParallel(), trainhlo.DataParallel(shard_state=True):
    steps, state = {name: step.compile(device=device) for name, step in job.items()}, job.initial_state
    for name, number in ("train", 0), ("evaluate", 0), ("train", 1), ("evaluate", 0):
        state, loss = steps[name](state, *job[name].programs[number].reference.cases[0].inputs.values())
    results.append(float(loss))
    assert len(state["model.0.weight"].devices()) == (2 if device else 1)
trainhlo.verify(job, device=device)
np.testing.assert_allclose(results, results[0], rtol=1e-5)
"""


def test_a_job_runs_on_two_devices_without_torch(saved):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES, saved], env=environment, check=True, cwd=Path(saved).parent)


def test_an_input_of_another_step_may_be_replicated():
    steps = {"masked": (lambda x, mask: x * mask, [(torch.ones(2, 3), torch.ones(3))]), "plain": (abs, [rows(2)[:1]])}
    job = trainhlo.export_steps(steps)
    assert trainhlo.verify(job, device=trainhlo.DataParallel(replicate=["mask"]))
    with pytest.raises(trainhlo.ArgumentError, match="replicate names 'masks'"):
        job["plain"].compile(device=trainhlo.DataParallel(replicate=["masks"]))
