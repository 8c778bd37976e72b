"""A `Mesh` splits what it names, for a step, a job and `jit`, in one process or two, and names what does not fit."""

import copy
import os
import socket
import subprocess
import sys

import many_devices
import numpy as np
import pytest
import torch
import two_hosts
from torch import nn

import trainhlo
from trainhlo.run.mesh import plan
from trainhlo.tools import inspection, meshes

SQUARE = {"data": 2, "model": 2}


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def job():
    model, head, x = make_model(), nn.Linear(3, 2), torch.randn(8, 4)
    steps = {
        "train": (two_hosts.training(model), [(x,)]),
        "predict": (lambda x, scale: head(model(x)) * scale, [(x, torch.ones(2))]),
    }
    return trainhlo.export_steps(steps)


def shardings(job, *axes, **options):
    (program,) = job["train"].programs
    layout = plan(trainhlo.Mesh(*axes, **options), job.state_specs, program.signature).layout
    return {spec.name: x for spec, x in zip(program.signature.arguments, layout.arguments, strict=True) if x}


def test_slots_follow_their_weight_and_a_bias_its_layers_outputs(job):
    by_model = {"0.weight": (("tp",),), "0.bias": (("tp",),), "2.weight": ((), ("tp",))}
    expected = {"x": (("data",),)} | {
        name: sharding
        for weight, sharding in by_model.items()
        for name in (f"model.{weight}", *(f"optimizer.state.{weight}.{slot}" for slot in ("exp_avg", "exp_avg_sq")))
    }
    for shard in (
        {"model.0": "colwise", "*.2.weight": "rowwise"},
        {"*.0.*": ("tp", None), "model.*.weight": [None, "tp"]},  # the first that matches counts
    ):
        assert shardings(job, {"data": 2, "tp": 4}, shard=shard) == expected


def test_shard_state_takes_a_dimension_that_divides_and_rather_a_whole_one(job):
    got = shardings(job, SQUARE, shard={"model.0": "colwise"}, shard_state=True)
    assert got["model.0.weight"] == (("model",), ("data",)) and got["model.0.bias"] == (("model", "data"),)
    assert got["model.2.weight"] == ((), ("data",)) and "model.2.bias" not in got


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        (SQUARE, {"shard": {"*.0.wieght": "colwise"}}, r"\*\.0\.wieght matches no tensor.*model\.0\.weight"),
        (SQUARE, {"shard": {"model.2": "colwise"}}, r"axis model has 2 devices.*dimension 0 of model\.2\.weight"),
        (SQUARE, {"shard": {"*.weight": ("tensor", None)}}, "names the axis tensor, and the mesh has data, model"),
        (SQUARE, {"shard": {"*.weight": ("model", "model")}}, "names the axis model twice"),
        (SQUARE, {"shard": {"*.0.*": (None, "model")}}, r"splits dimension 1 of model\.0\.bias"),
        (SQUARE, {"shard": {"*.weight": "columns"}}, '"colwise", "rowwise", or an axis'),
        ({"data": 2}, {"shard": {"*.weight": "colwise"}}, "names the axis model"),
        ({"dp": 2}, {}, "no axis named data"),
        ({"data": 0}, {}, "the axis data has the size 0"),
        ({"data": 2.0}, {}, "the axis data has the size 2.0"),
        ({"data": 2**20}, {}, "at most"),
        ({"data": 3}, {}, "a batch of 8 does not divide among 3 devices along the axis data"),
        ({"data": 4}, {}, "JAX_NUM_CPU_DEVICES=4"),
        ((2, 2), {}, "the size of each axis"),
    ],
)
def test_what_does_not_fit_is_named(job, axes, options, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        job["train"].compile(device=trainhlo.Mesh(axes, **options))


def test_a_jobs_steps_share_their_state_in_shards(job, tmp_path):
    options = {"shard": two_hosts.SHARD | {"head.weight": ("model",)}, "shard_state": True, "replicate": ["scale"]}
    x, scale, results = np.float32(torch.randn(8, 4)), np.float32([1, 2]), []
    for device in None, many_devices.mesh(SQUARE, **options):
        train, predict, state = *(job[name].compile(device=device) for name in job), job.initial_state
        for _ in range(2):
            state, _ = train(state, x)
            state, prediction = predict(state, x, scale)
        results.append(prediction)
    np.testing.assert_allclose(*results, atol=1e-6)
    assert state["optimizer.state.0.weight.exp_avg"].addressable_shards[0].data.shape == (4, 2)

    meshes.for_each_device(job, trainhlo.Mesh(SQUARE, **options), {}).save(tmp_path / "part")
    part = trainhlo.load(tmp_path / "part")
    trainhlo.verify(part, many_devices.raw_replicas)
    assert inspection.summarize_job(part)["state_bytes"] < 0.4 * inspection.summarize_job(job)["state_bytes"]


def test_a_users_runtime_takes_a_mesh(job):
    trainhlo.verify(job["train"], many_devices.raw_replicas, trainhlo.Mesh(SQUARE, shard=two_hosts.SHARD))


def test_a_device_reads_only_its_share_of_the_state(job):
    class Lazy:
        def __init__(self, array):
            self.shape, self.dtype, self._array = array.shape, array.dtype, array

        def __getitem__(self, index):
            read.append(self._array[index].shape)
            return self._array[index]

    read, state = [], job.initial_state
    step = job["train"].compile(device=many_devices.mesh({"data": 4}, shard_state=True))
    step(state | {"model.0.weight": Lazy(state["model.0.weight"])}, np.zeros((8, 4), np.float32))
    assert read == [(2, 4)] * 4


def test_jit_keeps_the_loop_on_a_mesh():
    twin = copy.deepcopy(model := make_model())
    mesh = many_devices.mesh(SQUARE, shard=two_hosts.SHARD, shard_state=True)
    step, eager = trainhlo.jit(two_hosts.training(model), device=mesh), two_hosts.training(twin)
    for rows in 8, 8, 3, 8:
        torch.testing.assert_close(step(x := torch.randn(rows, 4)), eager(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, two_hosts.__file__, f"127.0.0.1:{probe.getsockname()[1]}"]
    processes = [subprocess.Popen([*command, rank], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}) for rank in "01"]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
