"""A scheduler that is loaded in a new process goes on from its rate."""

import pytest
import torch
from torch.optim import lr_scheduler

import trainhlo

RATE = "optimizer.param_groups.0.lr"
SCHEDULES = {
    "step": lambda optimizer: [lr_scheduler.StepLR(optimizer, 3)],
    "cosine": lambda optimizer: [lr_scheduler.CosineAnnealingLR(optimizer, 20)],
    "two": lambda optimizer: [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.LinearLR(optimizer, 0.1, 1, 9)],
}


def start(name):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    schedulers = SCHEDULES[name](optimizer)
    return schedulers, {RATE: optimizer.param_groups[0]["lr"]}


def advance(schedulers, state, steps):
    for scheduler in schedulers * steps:
        state = trainhlo.step_scheduler(scheduler, state)
    return state


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_resumed_schedule_goes_on(name):
    (old, state), (new, _) = start(name), start(name)
    state = advance(old, state, 7)
    for saved, loaded in zip(old, new, strict=True):
        loaded.load_state_dict(saved.state_dict())
    assert advance(new, state, 3) == advance(old, state, 3)


def test_a_rate_that_is_set_on_the_optimizer_still_counts():
    schedulers, state = start("step")
    state = advance(schedulers, state, 1)
    schedulers[0].optimizer.param_groups[0]["lr"] = 0.5
    assert advance(schedulers, state, 1) == {RATE: 0.5}
