"""What a killed save or a damaged file leaves, and what the next save makes of it."""

import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import toy_steps

import trainhlo
from trainhlo.artifact.disk import files

FIXTURES = Path(__file__).parent / "fixtures"
STATE = {"weight": np.arange(6, dtype="float32").reshape(2, 3)}
MINE = {"notes.txt": b"mine", "logs/run.txt": b"mine too"}


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


def after_each_kill(home, save, tmp_path):
    """Yield copies of `home` as a kill would leave it before each call that a save makes of the system."""
    copies = []

    def copy(frame, event, function):
        if event == "c_call" and function.__name__ in ("rename", "replace", "link", "unlink", "rmdir", "fsync"):
            copies.append(tmp_path / str(len(copies)))
            shutil.copytree(home, copies[-1], copy_function=os.link)

    sys.setprofile(copy)
    try:
        save()
    finally:
        sys.setprofile(None)
    assert len(copies) > 3
    return copies


def users_files(folder):
    return {name: (folder / name).read_bytes() for name in MINE if (folder / name).exists()}


@pytest.mark.parametrize("system", ["usual", "without exchange", "without links"])
def test_a_save_clears_what_a_killed_one_left_and_keeps_the_users_files(exported, tmp_path, monkeypatch, system):
    def refuse(*_, **__):
        raise PermissionError

    step = tmp_path / "home" / "step"
    exported.save(step)
    (step / "logs").mkdir()
    for name, data in MINE.items():
        (step / name).write_bytes(data)
    logs = (step / "logs").stat()
    if system == "without exchange":
        monkeypatch.setattr(files, "_exchange_atomically", lambda *_: False)
    if system == "without links":
        monkeypatch.setattr("trainhlo.artifact.disk.folders._link", refuse)
    for home in after_each_kill(step.parent, lambda: exported.save(step), tmp_path):
        if system == "usual":
            assert users_files(home / "step") == MINE and trainhlo.load(home / "step").module == exported.module
        exported.save(home / "step")
        assert os.listdir(home) == ["step"] and users_files(home / "step") == MINE
        assert len(list((home / "step").rglob("*"))) == 4 + 3
    assert os.path.samestat((step / "logs").stat(), logs)


def test_save_state_clears_what_a_killed_one_left(tmp_path):
    path = tmp_path / "home" / "progress"
    trainhlo.save_state(STATE, path)
    for name in (".progress.0123abcd.tmp", ".progress.part3"):
        (path.parent / name).write_bytes(b"half")
    for home in after_each_kill(path.parent, lambda: trainhlo.save_state(STATE, path), tmp_path):
        trainhlo.save_state(STATE, home / "progress")
        assert os.listdir(home) == ["progress"]


def test_a_stranded_file_does_not_replace_a_newer_one(exported, tmp_path):
    exported.save(tmp_path / "step")
    (hidden := tmp_path / ".step.0123abcd.tmp").mkdir()
    (hidden / "notes.txt").write_text("old")
    (tmp_path / "step" / "notes.txt").write_text("new")
    exported.save(tmp_path / "step")
    assert [path.read_text() for path in sorted((tmp_path / "step").glob("notes*"))] == ["new", "old"]


@pytest.mark.parametrize("names", [("step", "step.v2"), ("x" * 50 + "1", "x" * 50 + "2"), ("step", "step")])
def test_a_save_leaves_a_running_one_alone(exported, tmp_path, monkeypatch, names):
    calls, write = itertools.count(), files.write_tensors

    def save_meanwhile(*args):
        if not next(calls):
            (other := threading.Thread(target=exported.save, args=[tmp_path / names[1]])).start()
            other.join()
        write(*args)

    monkeypatch.setattr(files, "write_tensors", save_meanwhile)
    exported.save(tmp_path / names[0])
    assert set(os.listdir(tmp_path)) == set(names)
    assert all(trainhlo.load(tmp_path / name).module == exported.module for name in names)


@pytest.mark.parametrize("size", [0, 4, 8, 20, 100, -1])
def test_a_save_replaces_its_own_truncated_file(exported, tmp_path, size):
    trainhlo.save_state(STATE, tmp_path / "progress")
    exported.save(tmp_path / "step")
    for path in (tmp_path / "progress", tmp_path / "step" / "signature.json"):
        path.write_bytes(path.read_bytes()[: size if size > -1 else -5])
    trainhlo.save_state(STATE, tmp_path / "progress")
    exported.save(tmp_path / "step")
    np.testing.assert_equal(trainhlo.load_state(tmp_path / "progress"), STATE)
    assert trainhlo.load(tmp_path / "step").module == exported.module


@pytest.mark.parametrize("data", [b"h", b"h12\n", b"a thesis", safetensors.numpy.save(STATE)[:-1]])
def test_save_state_leaves_another_short_file_alone(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(trainhlo.ArtifactError, match="is not a saved state"):
        trainhlo.save_state(STATE, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data


@pytest.mark.parametrize(("old", "new"), [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]"), (b"frozen", b"frozem")])
def test_the_checksum_covers_dtypes_shapes_and_what_is_left_out(tmp_path, old, new):
    trainhlo.save_state(STATE | {"frozen": np.ones(2)}, path := tmp_path / "progress", without=["frozen"])
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(trainhlo.ArtifactError, match="does not match its checksum"):
        trainhlo.load_state(path)


def test_a_state_file_with_the_older_checksum_is_checked_and_can_be_replaced(tmp_path):
    data = (FIXTURES / "format2" / "job_progress.safetensors").read_bytes()
    (path := tmp_path / "progress").write_bytes(data)
    np.testing.assert_equal(trainhlo.load_state(path), safetensors.numpy.load(data))
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(trainhlo.ArtifactError, match="does not match its checksum"):
        trainhlo.load_state(path)
    trainhlo.save_state(STATE, path)
    np.testing.assert_equal(trainhlo.load_state(path), STATE)
