"""Runs a step in eager PyTorch and through its export, side by side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import trainhlo
from trainhlo.artifact.tree import leaves


@dataclass
class Setup:
    step_fn: Any
    objects: dict
    shapes: tuple = ((8, 3), (8, 2))

    def batch(self, index=0):
        generator = torch.Generator().manual_seed(index)
        return tuple(torch.randn(shape, generator=generator) for shape in self.shapes)

    def export(self, **options):
        return trainhlo.export(self.step_fn, self.batch(), **{"state": self.objects} | options)


def descend(model, optimizer, x, y, scale=1.0):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y) * scale
    loss.backward()
    optimizer.step()
    return loss.detach()


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def supervised(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    return Setup(lambda x, y: descend(model, optimizer, x, y), {"model": model, "optimizer": optimizer}, **options)


def around(make_step):
    """A setup for `make_step(model, optimizer) -> step_fn`."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return Setup(make_step(model, optimizer), {"model": model, "optimizer": optimizer})


def seeded(make):
    torch.manual_seed(0)
    return make()


def assert_close(got, want, name="", rtol=2e-4, atol=2e-6):
    def wide(value):
        return value.detach().double().numpy() if isinstance(value, torch.Tensor) else np.asarray(value, np.float64)

    np.testing.assert_allclose(wide(got), wide(want), rtol=rtol, atol=atol, err_msg=name)


def assert_same_state(got, want, **tolerances):
    got, want = trainhlo.named_state(got), trainhlo.named_state(want)
    assert got.keys() == want.keys()
    for name, value in want.items():
        assert_close(got[name], value, name, **tolerances)


def assert_trains_like_eager(make, steps=4, export=None, **tolerances):
    """Every output and, after `restore`, all state must agree. Export must leave its objects as they were."""
    ours, eager = seeded(make), seeded(make)
    exported = ours.export(**{"reference": False} | (export or {}))
    assert_same_state(ours.objects, eager.objects, rtol=0, atol=0)
    step, state = exported.compile(), exported.initial_state
    for index in range(steps):
        state, got = step(state, *ours.batch(index))
        want = eager.step_fn(*eager.batch(index))
        for ours_leaf, eager_leaf in zip(leaves(got), [want] if isinstance(want, float) else leaves(want), strict=True):
            assert_close(ours_leaf, eager_leaf, f"output of step {index + 1}", **tolerances)
    trainhlo.restore(state, ours.objects)
    assert_same_state(ours.objects, eager.objects, **tolerances)
    if exported.reference:
        trainhlo.verify(exported)
    return exported
