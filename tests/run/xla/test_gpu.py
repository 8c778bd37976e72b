"""What is particular to a GPU, as far as a CPU can show it."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from toy_steps import portable

import trainhlo
from trainhlo.aten.randomness import ordinals
from trainhlo.hlo import ir
from trainhlo.run.xla import gpu
from trainhlo.run.xla.executable import XlaExecutable


def test_xla_knows_the_options():
    assert jax.jit(jnp.negative).lower(1.0).compile(gpu.COMPILER_OPTIONS)(2.0) == -2


def test_only_half_precision_products_lose_their_precision():
    def products(x):
        return [jnp.dot(each, each, precision="highest") for each in (x, x.astype(jnp.bfloat16))]

    with ir.opened(gpu.tune_for_gpu(portable(products, np.ones((2, 2), np.float32)))) as module:
        assert ["HIGHEST" in str(op) for op in ir.walk(module) if op.name in ir.PRODUCTS] == [True, False]


def test_a_failed_call_is_not_tried_again():
    executable, calls = XlaExecutable(portable(jnp.negative, np.float32(1))), []

    def fail(*arrays):
        calls.append(arrays)
        raise ValueError("RESOURCE_EXHAUSTED")

    executable.compiled = fail
    with pytest.raises(ValueError, match="RESOURCE_EXHAUSTED"):
        executable(jnp.float32(1))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("given", "has_torch", "wanted"),
    [({}, True, "false"), ({}, False, None), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, True, None)],
)
def test_jax_leaves_memory_for_pytorch_unless_the_user_has_chosen(given, has_torch, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    if not has_torch:
        monkeypatch.delitem(sys.modules, "torch")
    gpu.leave_memory_for_pytorch()
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == wanted


def test_the_reference_is_recorded_without_cudnns_tf32():
    cudnn = torch.backends.cudnn

    def step(x):
        return x * 0 + cudnn.allow_tf32 + ("tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision))

    exported = trainhlo.export(step, (torch.ones(()),), check=False)
    assert exported.reference.cases[0].expected["outputs"] == 0 and step(1) == 2


@pytest.fixture
def generator(monkeypatch):
    """Stands in for that of a GPU."""
    made = torch.Generator().manual_seed(5)
    monkeypatch.setattr(ordinals, "gpu_generators", lambda: [made])
    return made


def test_a_rewound_gpu_repeats_its_draws_and_ends_as_it_was(generator):
    with ordinals.SampleCounter(is_private=True) as numbers:
        first, state = numbers.next("cuda:0"), generator.get_state()
        found = [first, numbers.next("cuda:0"), numbers.next("cpu")]
        generator.set_state(state)
        assert [*found, numbers.next("cuda:0"), numbers.next("cuda:0")] == [0, 1, 2, 1, 3]
    numbers.check_moved_on()
    assert generator.initial_seed() == 5


def test_seeding_or_resetting_a_gpu_is_refused(generator):
    with pytest.raises(trainhlo.ExportError, match="seeds"), ordinals.SampleCounter(is_private=True) as numbers:
        generator.manual_seed(0)
        numbers.next("cuda:0")
    with ordinals.SampleCounter(is_private=True) as numbers:
        state = generator.get_state()
        numbers.next("cuda:0")
        generator.set_state(state)
    with pytest.raises(trainhlo.ExportError, match="resets"):
        numbers.check_moved_on()
