"""Importing torch_xla replaces parts of PyTorch, and steps export all the same."""

import torch_xla  # noqa: F401
from loops import Loop, adam, assert_follows_eager, count_traces
from torch import nn


class Experts(nn.ModuleList):
    def forward(self, x):
        h = self[0](x)
        for index, expert in enumerate(self[1:]):
            if x[index, 0] > 0:
                h = h + expert(x)
        return h


def test_its_clipping_adds_no_branch_for_each_gradient():
    def traces(clip):
        def make():
            optimizer = adam(model := Experts(nn.Linear(3, 2) for _ in range(3)))
            return Loop(model, optimizer=optimizer, update=lambda _: (clip(model.parameters(), 1), optimizer.step()))

        return count_traces(lambda: assert_follows_eager(make))

    assert nn.utils.clip_grad_norm_ is not nn.utils.clip_grad.clip_grad_norm_
    assert traces(nn.utils.clip_grad_norm_) == traces(nn.utils.clip_grad.clip_grad_norm_)
