"""The C++ example builds, and trains on OpenXLA's plugin as the Python runner does."""

import importlib.metadata
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import trainhlo

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the plugin is built for x86 Linux only"
)
SOURCE = Path(__file__).parents[1] / "examples" / "cpp" / "train.cc"


def plugin_folder():
    return Path(importlib.metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt"))


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpp") / "train"
    flags = "-std=c++17", "-Wall", "-Werror", "-isystem", plugin_folder() / "include"
    subprocess.run(["g++", *flags, SOURCE, "-o", program, "-ldl", "-pthread"], check=True)

    def run(*paths, plugin=None):
        return subprocess.run(
            [program, plugin or plugin_folder() / "xla_cpu_pjrt.so", *paths], capture_output=True, text=True
        )

    return run


def exported(with_check):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 8, False), nn.BatchNorm1d(8).requires_grad_(False), nn.Dropout(0.2), nn.Linear(8, 4)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(x, y):
        if with_check and x.max() > 50:
            raise ValueError("too large")
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        return loss, x.sum(0)

    return trainhlo.export(step, (torch.randn(16, 3), torch.randint(4, (16,))), reference=False, validate=with_check)


@pytest.mark.parametrize("with_check", [False, True], ids=["bare", "with checks"])
def test_it_ends_in_the_python_runners_state(train, tmp_path, with_check):
    step, rng = exported(with_check), np.random.default_rng(0)
    batches = {"x": rng.normal(size=(5, 16, 3)).astype(np.float32), "y": rng.integers(4, size=(5, 16))}
    batches["x"][2, 0, 0] = 60
    step.save(tmp_path / "step")
    save_file(batches, tmp_path / "batches")
    done = train(tmp_path / "step", tmp_path / "batches", tmp_path / "out")
    assert done.returncode == 0, done.stderr

    run, state = step.compile(), step.initial_state
    for number in [0, 1, 3, 4] if with_check else range(5):
        state, (loss, _) = run(state, batches["x"][number], batches["y"][number])
    assert ("step 3: skipped" in done.stdout) == with_check
    assert float(done.stdout.split()[-1]) == pytest.approx(float(loss), rel=1e-4)
    saved = trainhlo.load_state(tmp_path / "out")
    assert saved.keys() == state.keys()
    for name, value in state.items():
        np.testing.assert_allclose(saved[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


def test_it_takes_slots_that_the_artifact_leaves_out(train, tmp_path):
    saved = Path(__file__).parent / "artifact" / "fixtures" / "format2" / "compact"
    step = trainhlo.load(saved)
    x = step.reference.cases[0].inputs["x"]
    save_file({"x": x[None]}, tmp_path / "batches")
    done = train(saved, tmp_path / "batches", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    state, _ = step.compile()(step.initial_state, x)
    for name, value in trainhlo.load_state(tmp_path / "out").items():
        np.testing.assert_allclose(value, state[name], rtol=1e-4, atol=1e-6, err_msg=name)


def test_it_names_what_is_wrong_and_writes_nothing(train, tmp_path):
    exported(False).save(tmp_path / "step")
    save_file({"x": np.zeros((2, 16, 3), np.float32), "y": np.zeros((2, 16), np.int32)}, tmp_path / "batches")
    (tmp_path / "text").write_text("x,y\n1,2\n")
    for data, message in (
        ("batches", "must have y as I64[2,16]"),
        ("text", "no safetensors file"),
        ("none", "cannot read"),
    ):
        done = train(tmp_path / "step", tmp_path / data, tmp_path / "out")
        assert done.returncode == 1 and message in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("api.PJRT_Event_Await = nullptr", ""),
        ("api.pjrt_api_version.major_version = 1", "has version 1."),
        ("api.pjrt_api_version.minor_version = 20", "has version 0.20 of PJRT's API"),
        ("api.PJRT_Client_Compile = nullptr", "the plugin lacks PJRT_Client_Compile"),
    ],
)
def test_it_needs_no_await_and_refuses_another_version(train, tmp_path, edit, message):
    (tmp_path / "edited.cc").write_text(
        '#include <dlfcn.h>\n#include "pjrt_c_api.h"\nextern "C" const PJRT_Api* GetPjrtApi() {\n'
        f'void* library = dlopen("{plugin_folder()}/xla_cpu_pjrt.so", RTLD_NOW);\n'
        'auto real = (const PJRT_Api* (*)())dlsym(library, "GetPjrtApi");\n'
        f"static PJRT_Api api = *real(); {edit}; return &api; }}"
    )
    flags = "-shared", "-fPIC", "-isystem", plugin_folder() / "include", "-o", tmp_path / "edited.so"
    subprocess.run(["g++", tmp_path / "edited.cc", *flags], check=True)
    saved = Path(__file__).parent / "artifact" / "fixtures" / "format2" / "compact"
    save_file({"x": trainhlo.load(saved).reference.cases[0].inputs["x"][None]}, tmp_path / "batches")
    done = train(saved, tmp_path / "batches", tmp_path / "out", plugin=tmp_path / "edited.so")
    assert done.returncode == bool(message) and message in done.stderr and (tmp_path / "out").exists() != bool(message)
