"""A large step takes only those runs that its noise needs."""

import pytest
import torch
from torch import nn

import trainhlo
from trainhlo.reference import runner


def export_and_count(activation, returned=lambda loss, scores, y: loss):
    """Return the exported step, and the number of its eager calls."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), activation, nn.Linear(32, 4))
    optimizer, calls, run = torch.optim.SGD(model.parameters(), lr=1.0), [], runner.EagerRunner.run

    def step(x, y):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(scores := model(x), y)).backward()
        optimizer.step()
        return returned(loss.detach(), scores.detach(), y)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.EagerRunner, "run", lambda *args: calls.append(1) or run(*args))
        exported = trainhlo.export(step, (torch.randn(16, 8), torch.randint(4, (16,))))
    trainhlo.verify(exported)
    return exported, len(calls)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(runner, "_LARGE_STATE", 0)


def test_a_small_step_has_four_runs_for_each_call():
    assert 15 <= export_and_count(nn.GELU())[1] <= 16


@pytest.mark.parametrize("activation", [nn.GELU(), nn.Dropout()], ids=str)
def test_a_smooth_step_has_one(all_are_large, activation):
    assert 6 <= export_and_count(activation)[1] <= 7


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Hardtanh(), nn.PReLU(), nn.Softshrink(0.1)], ids=str)
def test_a_gradient_that_jumps_keeps_all_four(all_are_large, activation):
    assert export_and_count(activation)[1] >= 15


def test_a_result_that_noise_dominates_gets_the_opposite_run(all_are_large):
    def nearly_nothing(loss, scores, y):
        return (scores * 3 + 1) / 3 - scores - 1 / 3

    exported, calls = export_and_count(nn.GELU(), nearly_nothing)
    assert calls >= 9 and all(1e-7 < case.tolerance["outputs"] < 1e-4 for case in exported.reference.cases)
