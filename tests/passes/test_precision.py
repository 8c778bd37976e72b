"""Products and sums get another precision only where the pass means them to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, seeded
from torch import nn
from toy_steps import portable, rewritten, run_untuned

import trainhlo
from trainhlo.hlo import ir
from trainhlo.passes.precision import round_products_at_once, sum_in_float64
from trainhlo.run.xla.executable import XlaExecutable
from trainhlo.run.xla.gpu import tune_for_gpu


def result_types(bytecode, name):
    with ir.opened(bytecode) as module:
        return [ir.shape_and_dtype(op.result.type)[1] for op in ir.walk(module) if op.name == f"stablehlo.{name}"]


def test_half_precision_convolutions_get_half_precision_results():
    def make():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1, 2, 1, bias=False), nn.Flatten(), nn.Linear(64, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                F.mse_loss(model(x), y).backward()
            optimizer.step()

        return Setup(step, {"model": model, "optimizer": optimizer}, ((4, 3, 8, 8), (4, 2)))

    exported = seeded(make).export()
    with ir.opened(exported.module) as saved:  # the specification's constraints on element types
        for op in ir.walk(saved):
            alike = {"stablehlo.convolution": (*op.operands, *op.results), "stablehlo.dot_general": op.operands}
            assert len({value.type.element_type for value in alike.get(op.name, ())}) <= 1
    module = tune_for_gpu(exported.module)
    assert result_types(exported.module, "convolution") == result_types(module, "convolution") == ["bfloat16"] * 5
    assert result_types(module, "dot_general") == ["float32", "bfloat16", "bfloat16"]  # the first has a bias to add
    trainhlo.verify(exported, runtime=lambda _: XlaExecutable(module))


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
@pytest.mark.parametrize(("groups", "dtype"), [(1, torch.bfloat16), (2, torch.bfloat16), (1, torch.float16)])
def test_the_built_in_runtimes_sum_a_half_precision_convolution_in_float32(runtime, groups, dtype):
    ones = torch.ones(2, 2 // groups, 1200, dtype=dtype), torch.ones(1, 2, 1200, dtype=dtype)
    exported = trainhlo.export(lambda weight, x: F.conv1d(x, weight, groups=groups), ones, reference=False)
    _, sums = exported.compile(runtime)({}, *ones)
    assert np.asarray(sums, np.float32).ravel().tolist() == [2400 / groups] * 2  # rounded sums stop at 256 or 2048


def test_a_float32_result_that_is_used_stays():
    def product(a):
        wide = jnp.dot(a, a, preferred_element_type=np.float32)
        return wide.astype(a.dtype), wide.sum()

    with ir.opened(jax.jit(product).lower(jnp.ones((4, 4), jnp.bfloat16)).as_text()) as module:
        bytecode = ir.serialize(module)
    assert result_types(rewritten(bytecode, round_products_at_once), "dot_general") == ["float32"]


@pytest.mark.parametrize(("length", "dtype"), [(64, "float64"), (63, "float32")])
def test_only_long_sums_are_taken_in_float64(length, dtype):
    x = np.arange(length, dtype=np.float32)
    bytecode = rewritten(portable(lambda x: (x.sum(), x.max()), x), sum_in_float64)
    assert result_types(bytecode, "reduce") == [dtype, "float32"]
    assert run_untuned(bytecode, x) == [x.sum(), x.max()]
