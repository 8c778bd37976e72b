"""A branch of which one side only raises becomes `StepError`, and the state stays as it was."""

import json
import math
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close
from loops import Loop, build, network, spoiled_at

import trainhlo


def raises(loss):
    if not torch.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss}")  # stops


def asserts(loss):
    assert loss.item() < 1e9  # stops


def exits(loss):
    if not math.isfinite(loss.item()):
        print(f"the loss is {loss.item():.2f}")
        sys.exit(1)  # stops


def guarded_by(guard):
    model = network()

    def loss_of(x, y):
        loss = F.mse_loss(model(F.dropout(x, 1e-9)), y)
        guard(loss)
        return loss

    return Loop(model, loss_of, batch=spoiled_at(1))


@pytest.mark.parametrize(("guard", "runtime"), [(raises, "xla"), (asserts, "iree"), (exits, "xla")])
def test_a_failed_check_names_its_line_and_loses_nothing(guard, runtime, tmp_path):
    loop = build(lambda: guarded_by(guard))
    loop.export().save(tmp_path / "step")
    exported = trainhlo.load(tmp_path / "step")
    trainhlo.verify(exported, runtime)
    step = exported.compile(runtime)
    state, _ = step(exported.initial_state, *loop.batch(0))
    before = {name: np.array(value) for name, value in state.items()}
    with pytest.raises(
        trainhlo.StepError, match=rf"(?s)^test_checks.py:\d+: the step stops here.* in {guard.__name__}"
    ) as caught:
        step(state, *loop.batch(1))
    for name, value in before.items():
        np.testing.assert_array_equal(caught.value.state[name], value)
    assert_close(step(caught.value.state, *loop.batch(2))[1], loop.run([0, 2])[1][0])


def test_the_first_check_that_fails_is_reported_and_one_under_a_branch_only_there():
    def step(x):
        if x[0] > 0 and x[1] > 0:
            raise ValueError("first")
        if x[2] > 0:
            raise ValueError("second")
        return x * 2

    step = trainhlo.export(step, (-torch.ones(3),), reference=False).narrowed().compile()
    assert_close(step({}, torch.tensor([-1.0, 1, -1]))[1], [-2, 2, -2])
    for x, message in (([1.0, 1, 1], "first"), ([1.0, -1, 1], "second")):
        with pytest.raises(trainhlo.StepError, match=message) as caught:
            step({}, torch.tensor(x))
    assert pickle.loads(pickle.dumps(caught.value)).state == {}


def test_only_a_step_with_checks_names_that_feature(tmp_path):
    features = []
    for guard in (lambda _: None, raises):
        guarded_by(guard).export(reference=False).save(tmp_path / "step")
        features.append(json.loads((tmp_path / "step" / "signature.json").read_text())["features"])
    assert features == [[], ["checks"]]


def test_an_example_that_fails_its_check_is_refused():
    loop = guarded_by(raises)
    with pytest.raises(trainhlo.ExportError, match="fails in eager PyTorch on the example"):
        trainhlo.export(loop.step, loop.batch(1), state=loop.objects)
