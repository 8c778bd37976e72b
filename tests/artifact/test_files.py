"""Saving and loading: nothing is lost or half written, and damage is named."""

import contextlib
import errno
import itertools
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
from trainhlo.artifact import manifest
from trainhlo.artifact.arrays import DTYPES
from trainhlo.artifact.disk import files, folders

FILES = ["module.mlirbc", "reference.safetensors", "signature.json", "state.safetensors"]


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


@pytest.fixture
def saved(exported, tmp_path):
    exported.save(tmp_path / "step")
    return tmp_path / "step"


def contents(home: Path) -> dict[str, bytes]:
    return {str(path.relative_to(home)): path.read_bytes() for path in home.rglob("*") if path.is_file()}


def without_reference(exported):
    return trainhlo.ExportedStep(exported.module, exported.signature, exported.initial_state)


def rewrite_manifest(home: Path, edit) -> None:
    """Edits signature.json as another producer would, with a checksum that fits."""
    data = json.loads((home / "signature.json").read_text())
    edit(data)
    (home / "signature.json").write_text(json.dumps(data | {"sha256": manifest.checksum(data)}))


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
    state = {dtype: np.arange(1, 7).astype(dtype).reshape(2, 3).T for dtype in DTYPES}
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


def program(data: dict) -> dict:
    return data["programs"][0]


def nested(depth: int) -> dict:
    return {"kind": "list", "items": [nested(depth - 1)]} if depth else {"tensor": "outputs"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format_version=3), "signature.json has format 3.*upgrade"),
        (lambda data: program(data).pop("nesting"), "signature.json is malformed: it lacks 'nesting'"),
        (lambda data: program(data)["arguments"][-1].update(shape=[-1]), "json is malformed: y has the shape"),
        (lambda data: program(data)["arguments"][-1].update(shape=[9]), r"mlirbc: argument 6 of @main is float32\[8\]"),
        (lambda data: program(data)["arguments"].reverse(), "signature.json is malformed: the roles"),
        (lambda data: data["files"].update({"../other": {"bytes": 0, "sha256": ""}}), "not the files of an artifact"),
        (lambda data: program(data)["nesting"].update(outputs=nested(40)), "nested at most 32 deep"),
        (lambda data: program(data).update(results=[0] * 200_001), "limit of 200,000 tensors"),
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


@pytest.mark.parametrize("moment", ["member", "check_intact"])
def test_a_load_during_a_save_gives_one_whole_artifact(exported, saved, monkeypatch, moment):
    other = trainhlo.ExportedStep(
        exported.module, exported.signature, exported.initial_state | {"lr": np.array(0.5, "f")}
    )
    original, calls = getattr(folders, moment), itertools.count()

    def save_meanwhile(*args):
        if next(calls) == 1:
            other.save(saved)
        return original(*args)

    monkeypatch.setattr(folders, moment, save_meanwhile)
    loaded = trainhlo.load(saved)
    is_new = moment == "member"  # once its files are open, a load keeps to them
    assert (loaded.initial_state["lr"] == 0.5, loaded.reference is None) == (is_new, is_new)


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_keeps_the_users_files_and_permissions(exported, saved, monkeypatch, fails):
    def modes():
        return {path: path.stat().st_mode for path in (saved, saved / "state.safetensors", saved / "logs")}

    def flush(path, original=files.flush):
        if fails and path == saved.parent:  # the last thing that a save does
            raise OSError(errno.EIO, "Input/output error")
        original(path)

    (saved / "logs").mkdir()
    (saved / "logs" / "run.txt").write_text("mine")
    saved.chmod(0o750), (saved / "state.safetensors").chmod(0o600)
    before, old_modes = contents(saved.parent), modes()
    monkeypatch.setattr(files, "flush", flush)
    with pytest.raises(trainhlo.ArtifactError) if fails else contextlib.nullcontext():
        without_reference(exported).save(saved)
    assert modes() == old_modes and os.listdir(saved.parent) == ["step"]
    assert (contents(saved.parent) == before) == fails and (saved / "logs" / "run.txt").read_text() == "mine"


def test_the_home_folder_on_a_file_system_without_chmod_or_folder_sync(exported, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    sync = os.fsync
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: refuse() if os.path.isdir(file) else sync(file))
    for _ in range(2):
        exported.save("~/step")
        trainhlo.save_state(exported.initial_state, "~/progress")
    assert sorted(os.listdir(tmp_path)) == ["progress", "step"]
    assert trainhlo.load("~/step").initial_state.keys() == trainhlo.load_state("~/progress").keys()


@pytest.mark.sweep
def test_the_limit_on_tensors_can_be_reached(tmp_path):
    names = (f"optimizer.state.model.layers.{i}.self_attn.q_proj.weight.exp_avg_sq" for i in range(200_000))
    state = dict.fromkeys(names, np.zeros((), "f"))
    values, types = ", ".join(f"%a{i}" for i in range(len(state))), ", ".join(["tensor<f32>"] * len(state))
    arguments = ", ".join(f"%a{i}: tensor<f32>" for i in range(len(state)))
    module = f"func.func @main({arguments}) -> ({types}) {{ return {values} : {types} }}"
    signature = trainhlo.Signature.from_example(state, (), outputs=None)
    trainhlo.ExportedStep(module, signature, state).save(tmp_path / "step")
    assert len(trainhlo.load(tmp_path / "step").initial_state) == 200_000
    with pytest.raises(trainhlo.ArgumentError, match="at most 200,000"):
        trainhlo.Signature.from_example(state, (np.zeros(1),), outputs=None)
