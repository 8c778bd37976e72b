"""A PJRT plugin is a runtime by its path."""

import importlib.metadata
import platform
import sys

import numpy as np
import pytest
import toy_steps

import trainhlo
from trainhlo.cli import main

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the plugin is built for x86 Linux only"
)


def test_it_verifies_and_trains(tmp_path):
    plugin = importlib.metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
    (exported := toy_steps.regression()).save(tmp_path / "step")
    assert main(["verify", f"{tmp_path}/step", f"--runtime={plugin}", "--device=1"]) == 0
    states = []
    for runtime in (str(plugin), "xla"):
        step, state = exported.compile(runtime), exported.initial_state
        for seed in range(3):
            state, _ = step(state, *toy_steps.regression_batch(seed))
        states.append(state)
    np.testing.assert_allclose(states[0]["weight"], states[1]["weight"], rtol=1e-5)
    assert (
        states[0]["steps"].dtype == np.int64
        and states[0]["weight"].device.client is not states[1]["weight"].device.client
    )
    with pytest.raises(trainhlo.ArgumentError, match="no device 'gpu'"):
        exported.compile(str(plugin), "gpu")


def test_a_file_that_is_no_plugin_is_named(tmp_path):
    (tmp_path / "text.so").write_text("hello")
    for name, message in (
        ("text.so", "cannot load .*text.so as a PJRT plugin"),
        ("none.so.1", "there is no PJRT plugin"),
    ):
        with pytest.raises(trainhlo.CompileError, match=message):
            toy_steps.regression().compile(str(tmp_path / name))
