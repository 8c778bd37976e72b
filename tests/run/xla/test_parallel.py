"""One artifact on several devices and processes computes what it does on one, BatchNorm and dropout included."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import toy_steps
from torch import nn

import trainhlo

EXAMPLE = Path(__file__).parents[3] / "examples" / "data_parallel.py"

ON_FOUR_DEVICES = """
import json, sys, jax, trainhlo

exported = trainhlo.load(sys.argv[1])
batch = exported.reference.cases[0].inputs.values()
for count, shard_state in (2, False), (4, False), (2, True), (4, True):
    step = exported.compile(device=trainhlo.DataParallel(jax.devices()[:count], shard_state=shard_state))
    state = exported.initial_state
    for _ in range(3):
        state, _ = step(state, *batch)
    trainhlo.save_state(state, f"{count}-{shard_state}")
    held = sum(array.addressable_shards[0].data.nbytes for array in state.values())
    share = held / sum(array.nbytes for array in state.values())
    print(json.dumps([count, shard_state, share, "all-reduce" in step.executable.compiled.as_text()]))
trainhlo.verify(exported, device=trainhlo.DataParallel(shard_state=True))
state = exported.initial_state
for device in jax.devices()[1:]:  # each step finds its state on another device
    state, _ = exported.compile(device=device)(state, *batch)
    assert all(array.devices() == {device} for array in state.values())
trainhlo.save_state(state, "moved")
try:
    exported.compile(device=trainhlo.DataParallel(jax.devices()[:3]))
except trainhlo.ArgumentError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Dropout(0.3)
    model = nn.Sequential(*layers, nn.Linear(128, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)

    def step_fn(images, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    path = tmp_path_factory.mktemp("parallel") / "step"
    trainhlo.export(step_fn, (torch.randn(8, 3, 6, 6), torch.randint(4, (8,)))).save(path)
    return path


@pytest.fixture(scope="module")
def assert_as_on_one_device(artifact):
    exported = trainhlo.load(artifact)
    step = exported.compile()

    def check(saved: Path, steps: int) -> None:
        state, got = exported.initial_state, trainhlo.load_state(saved)
        for _ in range(steps):
            state, _ = step(state, *exported.reference.cases[0].inputs.values())
        assert "rng" in state
        for name, array in state.items():
            tolerance = 1e-4 if array.dtype.kind == "f" else 0
            np.testing.assert_allclose(got[name], array, rtol=tolerance, atol=tolerance / 10, err_msg=name)

    return check


def test_two_and_four_devices(artifact, assert_as_on_one_device, tmp_path):
    printed = toy_steps.python("-c", ON_FOUR_DEVICES, artifact, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "4"})
    *runs, refusal = printed.splitlines()
    assert len(runs) == 4
    for count, shard_state, share, reduces in map(json.loads, runs):
        assert_as_on_one_device(tmp_path / f"{count}-{shard_state}", 3)
        assert share == pytest.approx(1 / count if shard_state else 1, abs=0.01) and reduces
    assert_as_on_one_device(tmp_path / "moved", 3)
    assert "a batch of 8 does not divide among 3 devices" in refusal


@pytest.fixture
def start_two(artifact, tmp_path):
    started = []

    def start(*flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [sys.executable, EXAMPLE, artifact, "--progress", "progress", "--coordinator", address, *flags]
        for i in range(2):
            own = "--processes", "2", "--process-id", str(i)
            started.append(subprocess.Popen([*command, *own], cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_two_processes_each_feed_their_part(start_two, assert_as_on_one_device, tmp_path):
    assert [process.wait(300) for process in start_two("--steps", "3")] == [0, 0]
    assert_as_on_one_device(tmp_path / "progress", 3)


@pytest.mark.sweep
def test_a_killed_run_ends_and_resumes_on_other_devices(artifact, start_two, assert_as_on_one_device, tmp_path):
    first, second = start_two("--shard-state", "--steps", "1000000", "--save-every", "2")
    assert any(line.startswith("step 2 on 2 devices") for line in first.stdout)
    second.kill()
    assert first.wait(300) != 0
    steps = int(trainhlo.load_state(tmp_path / "progress")["steps done"]) + 2
    resume = EXAMPLE, artifact, "--shard-state", "--progress", "progress", "--steps", steps, "--save-every", 1
    assert toy_steps.python(*resume, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "4"}).count("on 4 devices") == 2
    assert_as_on_one_device(tmp_path / "progress", steps)


@pytest.mark.parametrize(
    ("runtime", "options", "message"),
    [
        ("iree", {}, "use runtime='xla'"),
        ("xla", {"devices": 2}, "takes a list of JAX devices"),
        ("xla", {"devices": jax.devices()[:1] * 2}, "a device twice"),
        ("xla", {"replicate": ["mask"]}, "replicate names 'mask'"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(artifact, runtime, options, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.load(artifact).compile(runtime, trainhlo.DataParallel(**options))
