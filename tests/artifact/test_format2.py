"""Artifacts of format 2. Every later release must open them: never write them again.

`checks` trains `Linear(3, 1)` with SGD, counts its calls, and raises if the loss is not finite. `job` trains the second
of two linear layers: it accumulates on 8 rows or 5, applies (which raises without gradients), and evaluates with two
losses. `job_progress.safetensors` is its state after one update, without the frozen layer. `replicas` is `checks`
for two replicas, and `weightless` is a `Linear(3, 1)` with momentum from the meta device. `compact` trains a
`Linear(64, 64)` with Adam, and has the features `zeros` and `sketches`.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy_steps
import two_devices
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import trainhlo
from trainhlo.artifact.manifest import checksum
from trainhlo.run.reference import Interpreter

SAVED = Path(__file__).parent / "fixtures" / "format2" / "checks"
JOB = SAVED.with_name("job")


def test_format_2_opens_verifies_trains_and_stops():
    exported = trainhlo.load(SAVED)
    assert trainhlo.verify(exported).comparisons
    step, state, (x, y) = exported.compile(), exported.initial_state, exported.reference.cases[0].inputs.values()
    state, first = step(state, x, y)
    with pytest.raises(trainhlo.StepError, match=r"^train\.py:\d+: the step stops here") as caught:
        step(state, x, y * np.inf)
    state, second = step(caught.value.state, x, y)
    assert second < first and state["calls"] == 2


def test_zeros_sketches_and_offsets_open_and_verify():
    exported = trainhlo.load(SAVED.with_name("compact"))
    assert {"zeros", "sketches"} <= set(
        json.loads((SAVED.with_name("compact") / "signature.json").read_text())["features"]
    )
    assert not exported.initial_state["optimizer.state.weight.exp_avg"].any() and not trainhlo.verify(exported).unjudged
    assert np.asarray(exported.reference.cases[1].state["optimizer.state.weight.exp_avg"]).all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data["features"].append("teleport"), "needs 'teleport'.*upgrade"),
        (lambda data: data["programs"].append({}), "must have one program"),
        (lambda data: data["programs"].clear(), "malformed"),
        (lambda data: data["programs"][0].update(module="../other"), "must have one program"),
        (lambda data: data["programs"][0].update(checks=[]), "the roles"),
        (lambda data: data["programs"][0].update(checks="text"), "sequence of messages"),
        (lambda data: data["programs"][0]["results"].pop(), "last result"),
        (lambda data: data["state"].pop(), "the state differs"),
    ],
)
def test_what_this_release_cannot_run_is_refused(edit, message, tmp_path):
    file = shutil.copytree(SAVED, tmp_path / "step") / "signature.json"
    edit(data := json.loads(file.read_text()))
    file.write_text(json.dumps(data | {"sha256": checksum(data)}))
    with pytest.raises(trainhlo.ArtifactError, match=message):
        trainhlo.load(file.parent)


def test_a_saved_job_opens_verifies_trains_and_resumes():
    job = trainhlo.load(JOB)
    assert trainhlo.verify(job).comparisons and job.frozen == {"model.0.weight", "model.0.bias"}
    accumulate, apply, evaluate = (step.compile() for step in job.values())
    x, y = job["accumulate"].programs[0].reference.cases[0].inputs.values()
    with pytest.raises(trainhlo.StepError, match="nothing to apply") as caught:
        apply(job.initial_state)
    trained, _ = apply(accumulate(caught.value.state, x, y)[0])
    resumed = job.initial_state | trainhlo.load_state(JOB.with_name("job_progress.safetensors"))
    assert [float(evaluate(state, x, y)[1]) for state in (trained, resumed)] == pytest.approx([1.1634407] * 2)


def test_a_reader_that_follows_the_format_page_reproduces_each_case():
    manifest, initial = json.loads((JOB / "signature.json").read_text()), load_file(JOB / "state.safetensors")
    tensors, compared = load_file(JOB / "cases.safetensors"), 0
    with safe_open(JOB / "cases.safetensors", "numpy") as file:
        index = json.loads(file.metadata()["trainhlo.cases"])
    for program, cases in zip(manifest["programs"], index, strict=True):
        main = Interpreter((JOB / program["module"]).read_bytes())
        for case in cases:
            given = initial | {name: tensors[key] for name, key in (case["state"] | case["inputs"]).items()}
            expected = given | {name: tensors[key] for name, key in case["expected"].items()}
            results = main(*(given[each["name"]] for each in program["arguments"]))
            for name, result in zip((each["name"] for each in program["results"]), results, strict=True):
                assert np.linalg.norm(result.astype(float) - expected[name]) <= case["tolerance"][name]
                compared += 1
    assert compared > 50


def test_saved_replicas_verify_and_are_no_file_for_iree(tmp_path):
    path = shutil.copytree(SAVED.with_name("replicas"), tmp_path / "replicas")
    toy_steps.python(two_devices.__file__, "verify replicas", cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "2"})
    with pytest.raises(trainhlo.CompileError, match="runs one replica, and the step has 2"):
        trainhlo.load(path).save_vmfb(tmp_path / "step.vmfb")


def test_a_saved_step_without_weights_trains_once_it_has_some():
    exported, ones = trainhlo.load(SAVED.with_name("weightless")), np.ones((8, 3), np.float32)
    weights = {"model.weight": ones[:1], "model.bias": ones[0, :1]}
    state, loss = exported.compile()(exported.initial_state | weights, ones, ones[:, :1])
    assert loss == 9 and np.asarray(state["model.bias"]) == pytest.approx(1 - 0.1 * 6)


def damage_cases(data, folder, text):
    path = folder / "cases.safetensors"
    save_file(load_file(path), path, {"trainhlo.cases": text})
    data["cases"] = {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data, _: data["programs"][1].update(module="../module.1.mlirbc"), "not in the files module.0"),
        (lambda data, _: data["programs"][1].update(step=None), "not a string"),
        (lambda data, _: data["programs"].clear(), "0 programs"),
        (lambda data, _: data["programs"].pop(), "not the files of an artifact"),
        (lambda data, _: data["state"][0].update(shape=[5, 3]), "the state differs"),
        (lambda _, folder: (folder / "module.3.mlirbc").unlink(), r"module\.3\.mlirbc is missing"),
        (lambda _, folder: (folder / "cases.safetensors").write_bytes(b""), "cases.safetensors is truncated"),
        (lambda data, folder: damage_cases(data, folder, "[[]]"), "cases.safetensors: its metadata .* is malformed"),
    ],
)
def test_a_damaged_job_is_refused(edit, message, tmp_path):
    folder = shutil.copytree(JOB, tmp_path / "job")
    edit(data := json.loads((folder / "signature.json").read_text()), folder)
    (folder / "signature.json").write_text(json.dumps(data | {"sha256": checksum(data)}))
    with pytest.raises(trainhlo.ArtifactError, match=message):
        trainhlo.load(folder)


def test_jobs_and_steps_replace_each_other_and_keep_the_users_files(tmp_path):
    job, step, folder = trainhlo.load(JOB), trainhlo.load(SAVED), tmp_path / "saved"
    job.save(folder)
    (folder / "module.7.mlirbc").write_text("mine")
    step.save(folder)
    assert {file.name for file in folder.iterdir()} == {file.name for file in SAVED.iterdir()} | {"module.7.mlirbc"}
    (folder / "cases.safetensors").write_text("mine")
    with pytest.raises(trainhlo.ArtifactError, match=r"cases\.safetensors is not the artifact's"):
        job.save(folder)
    assert (folder / "cases.safetensors").read_text() == "mine" and trainhlo.load(folder).module == step.module
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]
