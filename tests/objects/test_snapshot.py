"""A snapshot puts back whatever a step has changed, as often as it is asked to."""

import random

import numpy as np
import pytest
import torch
from harness import assert_same_state, descend, mlp, seeded, supervised

from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant

CALLS = 0


def test_python_state_and_generators_come_back_after_an_error():
    seen, array, model, total = [], np.zeros(2), mlp(), 0

    def step_fn():
        global CALLS
        nonlocal total
        CALLS, total = CALLS + 1, total + random.random() + torch.rand(()).item()
        seen.append(total)
        array[0] = model.note = 1
        model.eval().requires_grad_(False)
        raise ZeroDivisionError

    generators = random.getstate(), torch.get_rng_state().tolist()
    step = Step([Variant.of(step_fn, (), None)], {"model": model})
    with pytest.raises(ZeroDivisionError), step.run(step.snapshot):
        step.call(step.variants[0], (), {})
    assert (CALLS, total, seen, array.tolist(), hasattr(model, "note")) == (0, 0, [], [0, 0], False)
    assert model.training and model[0].weight.requires_grad
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators


@pytest.mark.parametrize("steps_before", [0, 1])
def test_values_slots_and_gradients_come_back_each_time(steps_before):
    def make():
        model = mlp()
        setup = supervised(model, torch.optim.Adam(model.parameters()))
        for _ in range(steps_before):
            setup.step_fn(*setup.batch())
        return setup

    setup, untouched = seeded(make), seeded(make)
    step = Step([Variant.of(setup.step_fn, setup.batch(), None)], setup.objects)
    snapshot = step.run(lambda: step.snapshot(with_values=True))
    for index in (1, 2):
        descend(*setup.objects.values(), *setup.batch(index))
        snapshot.put_back()
        assert_same_state(setup.objects, untouched.objects, rtol=0, atol=0)
        ours, theirs = ([p.grad for p in each.objects["model"].parameters()] for each in (setup, untouched))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
