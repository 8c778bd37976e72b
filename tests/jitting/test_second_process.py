"""What one process keeps makes the next start sooner, and cannot make it train otherwise."""

import os
import subprocess
import sys

import jax
import pytest
import torch
from wrapped import batch, parts

import trainhlo
from trainhlo.reference.call import Call
from trainhlo.run.xla.executable import compile_for_xla

SCRIPT = """
import jax, torch, trainhlo
from trainhlo.reference.call import Call

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, calls, begin = [], [], Call.__init__
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
Call.__init__ = lambda *args: calls.append(1) or begin(*args)

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

@trainhlo.jit
def step(x):
    optimizer.zero_grad()
    if x.dtype not in {torch.int8, "a", "b"} and "c" not in {"d", "e", "f"} and x.sum() > 0:
        (FACTOR * model(x).sum()).backward()
    optimizer.step()

step(torch.ones(1))
print(model.weight.item(), len(calls) > 1, any(name.endswith("cache_hits") for name in events))
print(jax.config.values["jax_compilation_cache_dir"])
"""


def test_a_second_process_probes_and_compiles_only_what_has_changed(tmp_path):
    def run(factor):
        (tmp_path / "train.py").write_text(f"FACTOR = {factor}\n{SCRIPT}")
        environment = os.environ | {"TRAINHLO_CACHE": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, tmp_path / "train.py"], env=environment, text=True).split()

    assert run(4) == ["-1.0", "True", "False", "None"]
    assert run(4) == ["-1.0", "False", "True", "None"]
    assert run(6) == ["-2.0", "True", "False", "None"]


@pytest.fixture
def eager_calls(monkeypatch, tmp_path):
    calls, begin = [], Call.__init__
    monkeypatch.setenv("TRAINHLO_CACHE", str(tmp_path))
    monkeypatch.setattr(Call, "__init__", lambda *args: calls.append(1) or begin(*args))

    def count(step_fn, *args, **options):
        calls.clear()
        trainhlo.jit(step_fn, **options)(*args)
        return len(calls)

    return count


def test_other_code_with_the_same_module_is_probed(eager_calls):
    total = torch.zeros(())

    def honest(x):
        total.add_(x.sum())

    def late(x):
        total.add_(x.sum() * (2 if type(x) is torch.Tensor and x.sum() != 2 else 1))

    assert eager_calls(honest, torch.ones(2)) >= 3 and eager_calls(honest, torch.ones(2)) == 1
    with pytest.raises(trainhlo.ExportError, match="differs from eager PyTorch in call 2"):
        eager_calls(late, torch.ones(2))


def test_another_frozen_value_with_the_same_module_is_probed(eager_calls):
    total, factor = torch.zeros(()), 1

    def step_fn(x):
        total.add_(x.sum() * (factor if type(x) is torch.Tensor and x.sum() != 2 else 1))

    assert eager_calls(step_fn, torch.ones(2)) >= 3 and eager_calls(step_fn, torch.ones(2)) == 1
    factor = 2
    with pytest.raises(trainhlo.ExportError, match="differs from eager PyTorch in call 2"):
        eager_calls(step_fn, torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*wrapped anew")
@pytest.mark.parametrize("options", [{"verify": False}, {"check": False}, {"runtime": compile_for_xla}])
def test_a_weaker_check_or_a_runtime_of_ones_own_leaves_no_mark(eager_calls, options):
    for each in (options, options, {}):
        assert eager_calls(parts()[2], *batch(0), **each) >= 3


def test_the_users_own_cache_for_jax_stays(eager_calls, tmp_path):
    jax.config.update("jax_compilation_cache_dir", theirs := str(tmp_path / "theirs"))
    try:
        eager_calls(parts()[2], *batch(0))
        assert jax.config.values["jax_compilation_cache_dir"] == theirs and not list(tmp_path.glob("*/xla"))
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
