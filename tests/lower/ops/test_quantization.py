"""Quantization-aware training with the fused observers of PyTorch's default qconfigs."""

import math

import numpy as np
import pytest
import torch
from harness import assert_trains_like_eager, supervised
from torch import nn
from torch.ao import quantization

import trainhlo

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantization is deprecated|reduce_range)")
ROWS = 600


def prepared(backend):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig(backend)
    return quantization.prepare_qat(model)


def test_a_model_trains_from_observers_that_have_seen_nothing():
    assert_trains_like_eager(lambda: supervised(prepared("qnnpack")))


def test_a_model_trains_with_per_channel_observers():
    def make():
        model = prepared("x86")
        model(torch.randn(8, 3))
        return supervised(model)

    assert_trains_like_eager(make)


def test_per_channel_observers_need_not_have_seen_a_batch():
    assert_trains_like_eager(lambda: supervised(prepared("x86")), export={"reference": True})


@pytest.mark.parametrize(
    ("runtime", "low", "high", "is_symmetric"),
    [("xla", 0, 255, False), ("xla", -128, 127, True), pytest.param("iree", 0, 127, False, marks=pytest.mark.sweep)],
)
def test_ranges_of_any_size_and_sign_get_eagers_levels_whatever_is_switched_on(runtime, low, high, is_symmetric):
    def step_fn(x, switches):
        state = torch.full((ROWS,), math.inf), torch.full((ROWS,), -math.inf), torch.ones(ROWS), torch.ones(ROWS).int()
        x = x.detach().requires_grad_()
        y = torch.fused_moving_avg_obs_fake_quant(x, *switches.split(1), *state, 0.01, low, high, 0, True, is_symmetric)
        return y.detach(), *torch.autograd.grad(y.sum(), x), *state

    torch.manual_seed(0)
    x = torch.randn(ROWS, 4) * 10 ** (torch.rand(ROWS, 1) * 9 - 7)
    x[0], x[100:300, 2:] = 0, -x[100:300, :2]  # in a symmetric range, the zero point lies between two levels
    step = trainhlo.export(step_fn, (x, torch.ones(2).long()), reference=False).compile(runtime)
    for switches in torch.tensor([[1, 1], [1, 0], [0, 0]]):
        for got, want in zip(step({}, x, switches)[1], step_fn(x, switches), strict=True):
            np.testing.assert_array_equal(got, want)
