"""Saving and loading: nothing is lost or half written, and damage is named."""

import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import toy_steps

import trainhlo
from trainhlo.artifact import files, manifest
from trainhlo.artifact.arrays import DTYPES

FILES = ["module.mlirbc", "reference.safetensors", "signature.json", "state.safetensors"]


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


@pytest.fixture
def saved(exported, tmp_path):
    exported.save(tmp_path / "step")
    return tmp_path / "step"


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_reference(exported):
    return trainhlo.ExportedStep(exported.module, exported.signature, exported.initial_state)


def rewrite_manifest(folder: Path, edit) -> None:
    """Edits signature.json as another producer would, with a checksum that fits."""
    data = json.loads((folder / "signature.json").read_text())
    edit(data)
    (folder / "signature.json").write_text(json.dumps(data | {"sha256": manifest.checksum(data)}))


def test_a_loaded_step_equals_the_saved_one(exported, saved):
    loaded = trainhlo.load(saved)
    assert sorted(os.listdir(saved)) == FILES
    assert (loaded.module, loaded.signature) == (exported.module, exported.signature)
    np.testing.assert_equal(loaded.initial_state, exported.initial_state)
    np.testing.assert_equal(*([vars(case) for case in step.reference.cases] for step in (loaded, exported)))
    assert len({(saved / name).stat().st_mode for name in FILES}) == 1


def test_the_artifact_holds_no_path_of_the_user(saved):
    assert not any(b"toy_steps" in data for data in contents(saved).values())


def test_every_dtype_and_layout_survives(tmp_path):
    state = {dtype: np.arange(6).astype(dtype).reshape(2, 3).T for dtype in DTYPES}
    state |= {"empty": np.zeros((0, 2), np.float32), 'naïve "name"/0': np.array(2**60 + 1)}
    toy_steps.from_jax(lambda state: (state, None), state).save(tmp_path / "step")
    trainhlo.save_state(state, tmp_path / "progress")
    for loaded in (trainhlo.load(tmp_path / "step").initial_state, trainhlo.load_state(tmp_path / "progress")):
        for name, array in state.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
    assert state["bfloat16"].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("atomic_exchange", [True, False])
def test_saving_again_replaces_the_artifact_and_keeps_the_users_files(exported, saved, monkeypatch, atomic_exchange):
    if not atomic_exchange:
        monkeypatch.setattr(files, "_exchange_atomically", lambda *_: False)
    (saved / "notes.txt").write_text("mine")
    without_reference(exported).save(saved)
    assert trainhlo.load(saved).reference is None
    assert (saved / "notes.txt").read_text() == "mine"
    assert os.listdir(saved.parent) == ["step"]


@pytest.mark.parametrize("stage", ["write_tensors", "flush", "exchange"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_save_leaves_the_old_artifact_whole(exported, saved, monkeypatch, stage, failure):
    def fail(*_):
        raise failure

    before = contents(saved.parent)
    monkeypatch.setattr(files, stage, fail)
    with pytest.raises(trainhlo.ArtifactError if isinstance(failure, OSError) else KeyboardInterrupt):
        without_reference(exported).save(saved)
    assert contents(saved.parent) == before


@pytest.mark.parametrize("name", ["thesis.tex", "signature.json", "state.safetensors"])
def test_save_leaves_other_folders_and_files_alone(exported, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(trainhlo.ArtifactError, match="choose another path"):
            exported.save(target)
    assert contents(tmp_path) == {name: b"{}"}


def test_save_does_not_take_away_the_working_directory(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(trainhlo.ArtifactError, match="working directory"):
        exported.save(".")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("cause", ["missing", "truncated", "altered", "link"])
def test_load_names_the_damaged_file_and_the_cause(saved, name, cause):
    path = saved / name
    data = path.read_bytes()
    if cause == "truncated":
        path.write_bytes(data[: len(data) // 2])
    elif cause == "altered":
        path.write_bytes(data.replace(b'"lr"', b'"lx"') if name.endswith("json") else data[:-1] + bytes([data[-1] ^ 1]))
    else:
        moved = shutil.move(path, saved.parent / name)
        if cause == "link":
            path.symlink_to(moved)
    with pytest.raises(trainhlo.ArtifactError, match=f"{name} [a-z ]*{cause}"):
        trainhlo.load(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_signature_that_an_editor_saved_again_opens(exported, saved, encoding):
    path = saved / "signature.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True), encoding, newline="\r\n")
    assert trainhlo.load(saved).signature == exported.signature


def nested(depth: int) -> dict:
    return {"kind": "list", "items": [nested(depth - 1)]} if depth else {"tensor": "outputs"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format_version=2), "signature.json has format 2.*upgrade"),
        (lambda data: data.pop("nesting"), "signature.json is malformed: it lacks 'nesting'"),
        (lambda data: data["arguments"][-1].update(shape=[-1]), "signature.json is malformed: y has the shape"),
        (lambda data: data["arguments"][-1].update(shape=[9]), r"module.mlirbc: argument 6 of @main is float32\[8\]"),
        (lambda data: data["arguments"].reverse(), "signature.json is malformed: the roles"),
        (lambda data: data["files"].update({"../other": {"bytes": 0, "sha256": ""}}), "not the files of an artifact"),
        (lambda data: data["nesting"].update(outputs=nested(40)), "nested at most 32 deep"),
        (lambda data: data.update(results=[0] * 200_001), "limit of 200,000 tensors"),
    ],
)
def test_load_refuses_a_signature_that_does_not_hold(saved, edit, message):
    rewrite_manifest(saved, edit)
    with pytest.raises(trainhlo.ArtifactError, match=message):
        trainhlo.load(saved)


def test_load_refuses_a_huge_or_bottomless_signature(saved):
    (saved / "signature.json").write_text("[" * 200_000)
    with pytest.raises(trainhlo.ArtifactError, match="nested too deeply"):
        trainhlo.load(saved)
    os.truncate(saved / "signature.json", manifest.MAX_BYTES + 1)
    with pytest.raises(trainhlo.ArtifactError, match="over the limit"):
        trainhlo.load(saved)


def test_load_says_what_to_name(saved):
    for path, message in ((saved / "signature.json", "is a file"), (saved / "nowhere", "does not exist")):
        with pytest.raises(trainhlo.ArtifactError, match=message):
            trainhlo.load(path)


def test_a_resumed_run_continues_exactly(exported, tmp_path):
    step, batch = exported.compile(), toy_steps.regression_batch()
    state, _ = step(exported.initial_state, *batch)
    state["lr"] = 0.03
    for _ in range(2):
        trainhlo.save_state(state, tmp_path / "progress.safetensors")
    resumed, _ = step(trainhlo.load_state(tmp_path / "progress.safetensors"), *batch)
    for name, array in step(state, *batch)[0].items():
        np.testing.assert_array_equal(resumed[name], array)


def test_save_state_leaves_other_files_alone(exported, saved):
    before = contents(saved.parent)
    for path in (saved, saved / "state.safetensors", saved / "signature.json"):
        with pytest.raises(trainhlo.ArtifactError, match="is not a saved state"):
            trainhlo.save_state(exported.initial_state, path)
    assert contents(saved.parent) == before


def test_load_state_notices_damage(exported, tmp_path):
    path = tmp_path / "progress"
    trainhlo.save_state(exported.initial_state, path)
    data = path.read_bytes()
    assert safetensors.numpy.load(data).keys() == exported.initial_state.keys()
    for damaged, message in ((data[:-1], "cannot read .*progress"), (data[:-1] + b"\x01", "progress was altered")):
        path.write_bytes(damaged)
        with pytest.raises(trainhlo.ArtifactError, match=message):
            trainhlo.load_state(path)


def test_check_destination_says_what_save_would_and_writes_nothing(saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    trainhlo.check_destination(saved)
    trainhlo.check_destination(tmp_path / "new" / "step")
    for path, message in ((tmp_path, "is not a trainhlo artifact"), (tmp_path / "notes.txt", "is a file")):
        with pytest.raises(trainhlo.ArtifactError, match=message):
            trainhlo.check_destination(path)
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()
