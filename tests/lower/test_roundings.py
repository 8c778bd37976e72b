"""Where the last bit matters, a program rounds as eager PyTorch does."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainhlo

A, W = torch.rand(2, 256, generator=torch.Generator().manual_seed(0)) + 0.5
T = torch.arange(1000.0 - 255, 1001)

# Each takes factors `a`, twice the same weights `w` and `v`, and whole numbers `t` up to 1000.
EXACT = {
    "a root at its end": lambda a, w, v, t: (1 - t / 1000).sqrt()[-1],
    "a power at its end": lambda a, w, v, t: (1 - t / 1000).pow(0.9)[-1],
    "a logarithm at its end": lambda a, w, v, t: (-(t * 0.001)).log1p()[-1].isnan(),
    "an arc cosine": lambda a, w, v, t: (t / 1000).acos()[-1],
    "a quotient that is rounded": lambda a, w, v, t: (t / 41).long(),
    "a quotient that is compared": lambda a, w, v, t: (
        t / 1000 >= t.flip(0).flip(0) / torch.full_like(a, 1000.0).add(a * 0)
    ),
    "a sign": lambda a, w, v, t: (a * w - a * v).sign(),
    "a sum that cancels": lambda a, w, v, t: (a * w + a * -v).sign(),
    "a norm": lambda a, w, v, t: (a * w - a * v).norm(),
    "a loss": lambda a, w, v, t: F.mse_loss(a * w, a * v),
    "a step function": lambda a, w, v, t: (a * w - a * v).relu(),
    "huge scores": lambda a, w, v, t: (a * 1e30 * w).softmax(0),
    "a stored product": lambda a, w, v, t: a * w - A * W,
    "constants in a row": lambda a, w, v, t: ((a + 2**23) - 2**23).floor(),
    "factors in a row": lambda a, w, v, t: (t * 0.1 * 10).ceil(),
    "quotients in a row": lambda a, w, v, t: (t / w / a) == (t / v).div(a.flip(0).flip(0)),
    "a unit vector": lambda a, w, v, t: (1 - a / (a * a).sqrt()).sign(),
    "a rounding to bfloat16": lambda a, w, v, t: (w - w.bfloat16().float()).sign(),
    "scalars": lambda a, w, v, t: torch.stack([a[i] * w[i] + t[i] / 1000 for i in range(16)]),
    "Python's numbers": lambda a, w, v, t: math.sqrt(1 - t[-1].item() / 1000) + (1 - t[-1].item() * 0.001),
}


@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_results_are_eagers_to_the_last_bit(runtime):
    def step(*batch):
        return {name: function(*batch) for name, function in EXACT.items()}

    batch = A, W, W.clone(), T
    exported = trainhlo.export(step, batch, reference=False)
    got = exported.compile(runtime)(exported.initial_state, *batch)[1]
    assert [name for name, want in step(*batch).items() if not np.array_equal(got[name], want)] == []


def test_a_value_that_is_not_delicate_gets_no_select():
    def step(x, w):
        return F.layer_norm(x * w + x / 3, (256,), w, w).relu()

    assert "stablehlo.select" not in trainhlo.export(lambda x, w: x * w + x / 3, (A, W), reference=False).op_counts()
    assert trainhlo.export(step, (A[None], W), reference=False).op_counts().get("stablehlo.select", 0) <= 2


def test_adam_gets_no_select_for_its_second_moment():
    def step(v, g):
        return (v * 0.999).addcmul(g, g, value=0.001).sqrt()

    assert "stablehlo.select" not in trainhlo.export(step, (A, W), reference=False).op_counts()


def test_a_polynomial_schedule_ends_at_zero():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 5, 0.9)

    def step_fn(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()
        scheduler.step()

    exported = trainhlo.export(step_fn, (A[:2],), reference=False)
    step, state = exported.compile(), exported.initial_state
    for _ in range(7):
        state, _ = step(state, A[:2])
        step_fn(A[:2])
    assert float(state["optimizer.param_groups.0.lr"]) == 0
    np.testing.assert_allclose(state["weight"], weight.detach(), rtol=1e-6)
