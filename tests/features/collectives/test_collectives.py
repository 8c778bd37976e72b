"""A step that two gloo processes export trains on two devices as those processes do."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import toy_steps
import two_devices
import two_processes
from harness import assert_close

import trainhlo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("replicas"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([sys.executable, two_processes.__file__, folder, rank], env=env) for rank in "01"]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    rows = [[two_processes.batch(index, rank) for rank in (0, 1)] for index in range(two_processes.STEPS)]
    batches = {name: torch.stack([torch.cat([own[i] for own in row]) for row in rows]) for i, name in enumerate("xy")}
    trainhlo.save_state(batches, folder / "batches")
    calls = [call for name in two_processes.TRAINED for call in (f"verify {name}.0", f"train {name}.0 batches")]
    output = toy_steps.python(
        two_devices.__file__, *calls, "stops_everywhere accumulating.0", cwd=folder, env={"JAX_NUM_CPU_DEVICES": "2"}
    )
    assert "stopped" in output
    return folder


@pytest.mark.parametrize("name", ["batch_norm", "accumulating", "sharded", "by_rank", "others"])
def test_two_devices_end_where_two_processes_do(folder, name):
    exported, state = trainhlo.load(folder / f"{name}.0"), trainhlo.load_state(folder / f"{name}.0.trained")
    losses = state.pop("losses")
    assert exported.module == trainhlo.load(folder / f"{name}.1").module
    for rank in (0, 1):
        eager, own = trainhlo.load_state(folder / f"{name}.{rank}.eager"), exported.replica_state(state, rank)
        assert_close(losses[:, rank] if losses.ndim > 1 else losses, eager.pop("losses"))
        assert len(own.keys() & eager.keys()) > 2
        for key in own.keys() & eager.keys():
            assert_close(own[key], eager[key], key)


def test_sync_batch_norm_trains_as_batch_norm_on_the_whole_batch(folder, monkeypatch):
    monkeypatch.setattr(two_processes, "DistributedDataParallel", lambda model: model)
    torch.manual_seed(0)
    step, objects = two_processes.wrapped(*two_processes.normalized(torch.nn.BatchNorm1d))
    batches = trainhlo.load_state(folder / "batches")
    losses = [step(torch.tensor(x), torch.tensor(y)) for x, y in zip(batches["x"], batches["y"], strict=True)]
    state = trainhlo.load_state(folder / "synchronized.0.trained")
    assert_close(state["losses"].mean(1), torch.stack(losses))
    for name, expected in objects["model"].state_dict().items():
        assert_close(state[f"model.module.{name}"], expected, name)


def test_only_what_differs_has_a_row_for_each_replica(folder):
    def split(name):
        signature = trainhlo.load(folder / f"{name}.0").signature
        return {spec.name: spec.shape for spec in signature.results if spec.split}

    statistics = {f"model.module.1.running_{name}": (2, 4) for name in ("mean", "var")}
    assert split("batch_norm") == statistics | {"outputs": (2,)}
    assert split("accumulating") == {} and split("dropout") == {"rng": (2, 2), "outputs": (2,)}
    assert len(np.unique(trainhlo.load(folder / "dropout.0").initial_state["rng"], axis=0)) == 2
    assert split("by_rank") == split("synchronized") == {"outputs": (2,)}
    # Two layers and three losses, each with its gradients: the rank has doubled no matmul.
    assert trainhlo.load(folder / "by_rank.0").op_counts()["stablehlo.dot_general"] == 5 + 3 * 3
    ops = trainhlo.load(folder / "sharded.0").op_counts()
    assert all(f"stablehlo.{name}" in ops for name in ("all_gather", "reduce_scatter", "all_reduce"))


def test_what_one_module_cannot_do_is_refused_in_every_process(folder):
    first, second = (json.loads((folder / f"refused.{rank}").read_text()) for rank in (0, 1))
    assert "1 of 2 have not traced it" in first.pop("alone")
    for name, cause in {
        "other_result": "differ in their collectives here, or in which of their results they use",
        "other_shape": "steps return different things",
        "all_to_all": "communicates with other processes by _c10d_functional.all_to_all_single",
        "subgroup": "within a group of some processes",
        "behind_a_branch": "a branch that the replicas may take differently",
        "to_one": "communicates with other processes by c10d.reduce_",
        "step": "has a communication hook",
    }.items():
        assert all(cause in each[name] and "two_processes.py:" in each[name] for each in (first, second)), first[name]


def test_an_export_that_waits_says_so_without_a_terminal(folder):
    said = (folder / "said.0").read_text()
    assert said.count("trainhlo: process 0 is waiting for 1 of 2 processes to trace this step") == 1
    assert f"process 0 is waiting for the other processes in a collective, at {two_processes.__file__}:" in said


def test_a_runtime_without_the_replicas_says_so(folder):
    exported = trainhlo.load(folder / "sharded.0")
    for runtime, message in ("xla", "JAX_NUM_CPU_DEVICES=2"), ("iree", "runs one replica"):
        with pytest.raises(trainhlo.CompileError, match=message):
            exported.compile(runtime)
    with pytest.raises(trainhlo.ArgumentError, match="examined on one replica"):
        trainhlo.bisect(exported, "xla")


def test_a_group_of_one_gives_an_ordinary_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        exported = trainhlo.export(two_processes.accumulating()[0], two_processes.batch(0, 0))
        synchronized = trainhlo.export(two_processes.synchronized()[0], two_processes.batch(0, 0))
    finally:
        dist.destroy_process_group()
    assert exported.signature.replicas == 1 and trainhlo.verify(exported)
    assert synchronized.signature.replicas == 1 and trainhlo.verify(synchronized)


def test_sync_batch_norm_without_a_group_is_batch_norm():
    def module(cls):
        layer = cls(3, momentum=0.2)
        return trainhlo.export(lambda x: layer(x), (torch.ones(4, 3),), reference=False).module

    assert module(torch.nn.SyncBatchNorm) == module(torch.nn.BatchNorm1d)
