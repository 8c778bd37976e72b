"""`verify` is neither blind nor jumpy. tools/verify_mutations.py measures that over many seeds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import verify_mutations
from harness import mlp, seeded, supervised
from torch import nn

import trainhlo

TOO_FINE_FOR_BFLOAT16 = {"one update is 5% too large"}


@pytest.mark.parametrize("seeds", [1, pytest.param(50, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", verify_mutations.STEPS)
def test_planted_faults_are_caught_and_a_correct_runtime_passes(name, seeds):
    planted, missed, false_alarms = verify_mutations.measure(name, seeds)
    assert planted >= 10 * seeds and not false_alarms
    assert missed.keys() <= (TOO_FINE_FOR_BFLOAT16 if "bfloat16" in name else set())


def test_a_reference_of_nan_proves_nothing(tmp_path):
    model = mlp()
    setup = supervised(model, torch.optim.Adam(model.parameters()))
    trainhlo.export(setup.step_fn, (torch.full((8, 3), torch.nan), torch.ones(8, 2))).save(tmp_path / "step")
    with pytest.raises(trainhlo.VerificationError, match=r"can judge nothing.*model\.0\.weight"):
        trainhlo.verify(trainhlo.load(tmp_path / "step"))


def test_what_cannot_be_judged_is_named():
    setup = seeded(lambda: supervised(mlp()))
    report = trainhlo.verify(trainhlo.export(lambda x, y: (setup.step_fn(x, y), x * torch.nan), setup.batch()))
    assert report.unjudged == ("outputs.1",) and str(report).endswith("own noise: outputs.1")


def test_the_order_of_ties_is_not_held_against_a_runtime(tmp_path):
    scores = torch.cat([torch.tensor([[1.0, 1, 1, 0]]), torch.arange(44.0).view(11, 4)])
    trainhlo.export(lambda x: x.topk(2).indices, (scores,)).save(tmp_path / "step")
    exported = trainhlo.load(tmp_path / "step")

    def choosing(pick):
        return lambda _: lambda x: [pick(x)]

    trainhlo.verify(exported, choosing(lambda x: np.argsort(-x, kind="stable")[:, :2]))
    trainhlo.verify(exported, choosing(lambda x: np.argsort(x, kind="stable")[:, :1:-1]))
    with pytest.raises(trainhlo.VerificationError, match="ties explain"):
        trainhlo.verify(exported, choosing(lambda x: np.argsort(x)[:, :2]))


@pytest.mark.parametrize("zero", [lambda x: (x - x.mean()).sum(), lambda x: x.softmax(-1).sum(-1).mean() - 1])
def test_a_result_that_is_zero_passes(zero):
    for seed in range(5):
        x = torch.randn(64, 33, generator=torch.Generator().manual_seed(seed))
        assert not trainhlo.verify(trainhlo.export(zero, (x,))).unjudged


def test_every_tensor_of_the_batch_differs_in_the_probe_and_stays_valid():
    model = nn.ModuleList([nn.EmbeddingBag(9, 1)])
    rate = torch.tensor(0.1)
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [nn.Parameter(torch.ones(1))]}], lr=rate)

    def step(ids, offsets, targets, mask, weight):
        optimizer.zero_grad()
        logits = model[0](ids, offsets)[:, 0] * mask
        (-torch.distributions.Bernoulli(logits=logits).log_prob(targets).mean() * weight).backward()
        optimizer.step()
        return F.softplus(logits)

    batch = torch.arange(9), torch.tensor([0, 1, 2, 4, 5, 8]), torch.tensor([0.0, 1, 1, 0, 0, 1])
    exported = trainhlo.export(step, (*batch, torch.ones(6, dtype=torch.bool), torch.tensor(1.0)))
    first, _, probe = exported.reference.cases
    assert not any(np.array_equal(first.inputs[name], probe.inputs[name]) for name in first.inputs)
    assert rate == 0.1 and optimizer.param_groups[1]["lr"] is rate
    trainhlo.verify(exported)
