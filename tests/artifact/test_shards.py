"""No host needs memory for the whole state: each process saves its own shards, and loads what it asks for."""

import copy
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy
import sharded_saves
import torch
import toy_steps
from safetensors import safe_open
from sharded_saves import CHANGES, values

import trainhlo
from trainhlo.artifact.disk import files, shards, tensor_file

INDEX = "state-index.safetensors"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, sharded_saves.__file__, folder, f"127.0.0.1:{probe.getsockname()[1]}"]
    started = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        assert started[1].wait(300) == -signal.SIGKILL
        (folder / "survivor").write_text(started[0].communicate(timeout=300)[0])
    finally:
        for process in started:
            process.kill()
            process.communicate()
    return folder


@pytest.fixture
def path(run, tmp_path):
    return shutil.copytree(run / "progress", tmp_path / "progress")


def shard_files(path):
    return sorted(path.glob("shard-*"))


def assert_is_step(state, step):
    assert state.keys() == values(step).keys()
    for name, value in values(step).items():
        np.testing.assert_array_equal(np.asarray(state[name]), value, strict=True)


def test_a_state_resumes_on_another_mesh_and_in_one_file(run, path):
    assert_is_step(trainhlo.load_state(run / "moved"), 1)
    loaded = trainhlo.load_state(path)
    in_files = [name for name, value in loaded.items() if type(value) is not np.ndarray]
    assert in_files == ["both", "columns", "rows", "two axes"]
    trainhlo.save_state(loaded, path)
    assert_is_step(safetensors.numpy.load_file(path), 1)
    assert_is_step(loaded, 1)
    assert os.listdir(path.parent) == ["progress"]


def test_another_program_can_read_the_files_and_finds_each_block_once(path):
    with safe_open(path / INDEX, "numpy") as file:
        index = json.loads(file.metadata()["trainhlo.state.shards"])
    state = safetensors.numpy.load_file(path / INDEX)
    held = [safetensors.numpy.load_file(path / entry["name"]) for entry in index["files"]]
    for entry in index["files"]:
        data = (path / entry["name"]).read_bytes()
        assert hashlib.sha256(data[8 : 8 + int.from_bytes(data[:8], "little")]).hexdigest() == entry["header"]
    for name, layout in index["tensors"].items():
        state[name], block = np.zeros(layout["shape"], layout["dtype"]), np.array(layout["block"])
        for number, cell in enumerate(np.ndindex(*layout["shape"] // block)):
            place = tuple(map(slice, block * cell, block * cell + block))
            state[name][place] = held[layout["files"][number]].pop(f"{name}/{number}")
    assert held == [{}, {}]
    assert_is_step(state, 1)
    assert index["tensors"]["rows"]["files"] == [0] * 8 + [1] * 8


@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[1:5, 60:70, 44:46], np.s_[-1], np.s_[::-2, 5, 80:3:-7], np.s_[3:3], np.s_[..., 2], [4, 0], ()],
    ids=str,
)
def test_a_saved_tensor_is_indexed_as_an_array(path, index):
    np.testing.assert_array_equal(trainhlo.load_state(path)["both"][index], values(1)["both"][index], strict=True)


def test_a_saved_tensor_computes_restores_and_refuses_writes(path):
    saved, expected = trainhlo.load_state(path)["rows"], values(1)["rows"]
    assert (saved.shape, saved.dtype, saved.nbytes) == (expected.shape, expected.dtype, expected.nbytes)
    assert (2 * saved == expected + saved).all() and saved.sum() == np.sum(copy.deepcopy(saved)) == expected.sum()
    for write in (lambda: saved.fill(0), lambda: np.negative(saved, out=saved), lambda: np.add.at(saved, 0, 1)):
        with pytest.raises((TypeError, ValueError), match=r"read-only|cannot be written"):
            write()
    layer = torch.nn.Linear(192, 256, bias=False)
    trainhlo.restore({"layer.weight": saved}, {"layer": layer})
    np.testing.assert_array_equal(layer.weight.detach(), expected)


def test_a_slice_reads_only_its_blocks(path, monkeypatch):
    saved, read, block = trainhlo.load_state(path)["rows"], [], shards.ShardFile.block
    monkeypatch.setattr(shards.ShardFile, "block", lambda *args: read.append(block(*args)) or read[-1])
    for index in (np.s_[:64], np.s_[:, 48:96]):
        read.clear()
        assert saved[index].nbytes == sum(piece.nbytes for piece in read) == saved.nbytes // 4


def test_damage_is_named_when_the_state_is_opened(run, path):
    (first, second), index = shard_files(path), path / INDEX
    data = second.read_bytes()
    for file, damaged, cause in (
        (second, data[:-1], "is truncated"),
        (second, data + b"\0", "was altered"),
        (second, data.replace(b'"F32"', b'"I32"'), "was altered"),
        (second, first.read_bytes(), ""),
        (second, shard_files(run / "shards-shards-True" / "home" / "progress")[1].read_bytes(), ".* another save"),
        (index, index.read_bytes().replace(b"[0,0,0,0,", b"[0,1,0,0,"), "was altered"),
        (index, index.read_bytes().replace(b"state.shards", b"state.shardz"), "was altered"),
    ):
        whole = file.read_bytes()
        file.write_bytes(damaged)
        with pytest.raises(trainhlo.ArtifactError, match=f"{file.name} {cause}"):
            trainhlo.load_state(path)
        file.write_bytes(whole)
    for file, message in ((second, f"{second.name} is missing"), (index, f"has no {INDEX}")):
        file.unlink()
        with pytest.raises(trainhlo.ArtifactError, match=message):
            trainhlo.load_state(path)
    trainhlo.save_state(values(2), path)
    assert_is_step(trainhlo.load_state(path), 2)


def test_an_altered_value_is_named_when_it_is_read(path):
    file, expected = shard_files(path)[1], values(1)["rows"]
    data = bytearray(file.read_bytes())
    data[data.index(expected[-1, -16:].tobytes())] ^= 1
    file.write_bytes(data)
    saved = trainhlo.load_state(path)["rows"]
    np.testing.assert_array_equal(saved[:128], expected[:128])
    with pytest.raises(trainhlo.ArtifactError, match=f"{file.name} was altered: its part of rows"):
        saved[128:]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("name", "extra is absent in process 0, but int64[] in process 1"),
        ("shape", "host is float64[3] in process 0, but float64[4] in process 1"),
        ("split", "rows is float32[256,192] in blocks of"),
        ("value", "host is 'text', but a state holds numeric arrays"),
        ("folder", "one path that all processes share"),
        ("foreign", "is not a saved state, so it is left alone"),
        ("full", "No space left"),
        ("same frozen", "done"),
        ("other frozen", "was saved without rows, which had other values"),
    ],
)
def test_if_one_process_fails_all_say_why(run, case, words):
    assert all(words in json.loads((run / f"seen{process}.json").read_text())[case] for process in range(2))
    assert_is_step(trainhlo.load_state(run / "progress"), 1)
    assert len(os.listdir(run / "progress")) == 3 and not list(run.glob(".*"))


def test_sharded_frozen_weights_are_known_again_on_one_host(run, tmp_path):
    loaded, start = trainhlo.load_state(run / "without"), values(1)
    assert start.keys() - loaded.keys() == {"rows", "both", "replicated"}
    trainhlo.save_state(loaded, tmp_path / "copy")
    trainhlo.save_state(start | loaded, tmp_path / "whole")
    for name in ("rows", "both", "replicated"):
        (altered := start[name].copy()).flat[-1] += 1
        for other in (altered, start[name][:-2]):
            with pytest.raises(trainhlo.ArgumentError, match=f"was saved without {name}, "):
                trainhlo.save_state(start | {name: other} | trainhlo.load_state(tmp_path / "copy"), tmp_path / "whole")


def test_a_process_that_is_killed_while_it_writes_leaves_the_last_state(run):
    assert "done" not in (run / "survivor").read_text().splitlines()  # it raises, unless JAX ends it first
    assert_is_step(trainhlo.load_state(run / "killed" / "progress"), 1)


@pytest.mark.parametrize(("before", "after", "can_exchange"), CHANGES)
def test_a_kill_at_any_moment_leaves_a_whole_state_and_the_next_save_clears_up(run, before, after, can_exchange):
    homes, steps = list((run / f"{before}-{after}-{can_exchange}").iterdir()), set()
    for home in homes:
        if before != "nothing" or (home / "progress").exists():
            steps.add(step := int((state := trainhlo.load_state(home / "progress"))["steps done"]))
            assert_is_step(state, step)
        copied = shutil.copytree(home, run / "next" / home.parent.name / home.name, symlinks=True)
        trainhlo.save_state({"steps done": 3}, copied / "progress")
        assert trainhlo.load_state(copied / "progress") == {"steps done": 3}
        assert len([entry for entry in copied.rglob("*") if entry.is_file() and not entry.is_symlink()]) == 1
        assert not list(copied.glob(".*"))
    assert len(homes) > 6 and steps == ({2} if before == "nothing" else {1, 2})


@pytest.mark.parametrize("reason", ["the user's file", "no exchange"])
def test_a_folder_that_cannot_become_a_file_holds_the_whole_state(path, monkeypatch, reason):
    if reason == "no exchange":
        monkeypatch.setattr(files, "exchange_at_once", lambda *_: False)
    else:
        (path / "shard-notes.safetensors").write_text("mine")
    others = set(os.listdir(path)) - {file.name for file in path.glob("shard-0*")}
    trainhlo.save_state(values(2), path)
    assert set(os.listdir(path)) == others
    assert_is_step(trainhlo.load_state(path), 2)


def test_a_load_that_a_save_overtakes_gives_the_new_state(path, monkeypatch):
    def overtaken(*args):
        monkeypatch.undo()
        trainhlo.save_state(values(2), path)
        return shards.tensors_in(*args)

    monkeypatch.setattr(shards, "tensors_in", overtaken)
    assert_is_step(trainhlo.load_state(path), 2)


def test_one_file_is_mapped_and_each_load_is_its_own(tmp_path):
    state = {"odd": np.ones(3, "int8")} | {f"weight{i}": np.full(2**18, i, "float32") for i in range(32)}
    trainhlo.save_state(state, path := tmp_path / "progress")
    tracemalloc.start()
    loaded = trainhlo.load_state(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 and all(array.flags.aligned for array in loaded.values())
    loaded["weight1"] += 1
    np.testing.assert_equal(trainhlo.load_state(path), state)
    trainhlo.save_state({"steps": 1}, path)
    np.testing.assert_equal(loaded, state | {"weight1": state["weight2"]})


def test_a_file_that_is_too_large_to_copy_on_write_is_mapped_to_read(tmp_path, monkeypatch):
    def limited(*args, access, mmap=tensor_file.mmap.mmap):
        if access == tensor_file.mmap.ACCESS_COPY:
            raise OSError(12, "Cannot allocate memory")
        return mmap(*args, access=access)

    trainhlo.save_state({"weight": np.arange(2**20)}, tmp_path / "progress")
    monkeypatch.setattr(tensor_file.mmap, "mmap", limited)
    weight = trainhlo.load_state(tmp_path / "progress")["weight"]
    assert not weight.flags.writeable and (weight == np.arange(2**20)).all()


ONE_PROCESS = """
import jax, numpy as np, tracemalloc, trainhlo
sharding = jax.NamedSharding(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), jax.P(None, "b"))
state = {str(i): jax.device_put(np.arange(2**18, dtype="float32").reshape(512, 512) + i, sharding) for i in range(32)}
save = trainhlo.save_state
tracemalloc.start()
save(state, "progress", without=list(state)[16:])
print(tracemalloc.get_traced_memory()[1])
"""


def test_one_process_has_one_tensor_at_a_time_on_the_host(tmp_path):
    assert int(toy_steps.python("-c", ONE_PROCESS, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "4"})) < 2**22
    np.testing.assert_array_equal(trainhlo.load_state(tmp_path / "progress")["7"].ravel(), np.arange(2**18) + 7)


def test_a_value_that_is_no_tensor_is_named(tmp_path):
    for value in (jax.random.key(0), 2**70, np.array(["a"])):
        with pytest.raises(trainhlo.ArgumentError, match=r"odd is .* but a state holds numeric"):
            trainhlo.save_state({"odd": value}, tmp_path / "progress")
