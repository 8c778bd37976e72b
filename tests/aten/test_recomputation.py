"""Activation checkpointing stays apart from the forward, by the scratch memory that XLA plans, and changes no value."""

import pytest
import torch
from harness import Setup, assert_trains_like_eager, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo

BLOCKS = {
    "plain": lambda: nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)),
    "dropout": lambda: nn.Sequential(nn.Linear(8, 256), nn.Dropout(0.1), nn.Tanh(), nn.Linear(256, 8), nn.Tanh()),
    "statistics first": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)),
}


def stack(block, reentrant, count, rows, skips=False):
    blocks = nn.ModuleList(BLOCKS[block]() for _ in range(count))
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)

    def step_fn(x):
        optimizer.zero_grad()
        x = x.clone().requires_grad_()
        for each in blocks:
            if not skips or x[0, 0] > 0:
                x = x + (each(x) if reentrant is None else checkpoint(each, x, use_reentrant=reentrant))
        (loss := x.square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return Setup(step_fn, {"model": blocks, "optimizer": optimizer}, ((rows, 8),))


@pytest.mark.parametrize("block", BLOCKS)
def test_checkpointing_saves_scratch_memory(block):
    def scratch(reentrant):
        step = stack(block, reentrant, count=12, rows=512).export(reference=False).compile()
        return step.executable.compiled.memory_analysis().temp_size_in_bytes

    assert max(scratch(False), scratch(True)) < 0.4 * scratch(None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("block", "skips"), [("statistics first", False), ("plain", True)])
def test_checkpointing_trains_like_eager(block, skips, reentrant):
    exported = assert_trains_like_eager(lambda: stack(block, reentrant, 3, 16, skips), export={"reference": True})
    assert exported.op_counts()["stablehlo.optimization_barrier"]


def test_checkpointing_verifies_on_iree():
    assert trainhlo.verify(seeded(lambda: stack("dropout", False, 3, 16)).export(), "iree")


def test_a_second_derivative_is_no_recomputation():
    model = BLOCKS["plain"]()

    def penalty(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    assert "stablehlo.optimization_barrier" not in trainhlo.export(penalty, (torch.randn(4, 8),)).op_counts()
