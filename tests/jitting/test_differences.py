"""One test for each row of the table in docs/how-to/jit.md, which lists how a jitted step differs from an eager one."""

import copy
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import network
from torch import nn
from wrapped import batch, parts

import trainhlo

PAGE = (Path(__file__).parents[2] / "docs/how-to/jit.md").read_text()
jit = trainhlo.jit(reference=False)


def test_the_page_has_a_row_for_each_test_and_its_example_runs(tmp_path, monkeypatch):
    rows = re.findall(r"(?m)^\| ([A-Z][\w ]+) \|", PAGE.partition("## How it differs")[2].partition("\n## ")[0])
    assert [f"test_{row.lower().replace(' ', '_')}" for row in rows[1:]] == [
        *filter(re.compile("test_").match, globals())
    ][1:]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?ms)^```python\n(.*?)^```", PAGE)[1], names := {})
    assert names["error"] < 0.1 and len(trainhlo.load("job")["step"].programs) == 2


def test_rounding():
    (model, _, step_fn), x, y = parts(), *batch(0)
    expected = parts(copy.deepcopy(model))[2](x, y)
    torch.testing.assert_close(jit(step_fn)(x, y), expected, rtol=1e-6, atol=0)


def test_random_numbers():
    draw = lambda: torch.rand(100)  # noqa: E731
    step, runs = jit(draw), []
    for seed, function in ((1, step), (2, step), (1, step), (1, draw)):
        torch.manual_seed(seed)
        runs.append([function().tolist() for _ in range(2)])
    assert runs[0] == runs[2] and runs[0][0] != runs[0][1] and runs[1] != runs[0] != runs[3]


def test_applied_gradients():
    model, optimizer, step_fn = parts()
    twin, _, eager = parts(copy.deepcopy(model))
    jit(step_fn)(*batch(0))
    for read in (torch.Tensor.norm, copy.deepcopy, lambda _: optimizer.step()):
        with pytest.raises(trainhlo.Error, match="keep_grads=True"):
            read(model[0].weight.grad)
    with pytest.raises(trainhlo.ExportError, match=r"weight.grad, which an earlier step has applied"):
        jit(lambda: model[0].weight.grad.norm())()
    optimizer.zero_grad(set_to_none=False)
    assert not model[0].weight.grad.any()
    trainhlo.jit(step_fn, keep_grads=True, reference=False)(*batch(1))
    eager(*batch(0)), eager(*batch(1))
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_results():
    model = nn.Linear(3, 2)
    logits, bias = jit(lambda x: (model(x), model.bias))(batch(0)[0])
    assert bias is not model.bias and bias.equal(model.bias)
    with pytest.raises(trainhlo.Error, match="call it in the step"):
        (logits.sum() + model.weight.sum()).backward()


def test_arguments():
    step, x = jit(lambda x: x.requires_grad_().square().sum().backward()), torch.ones(3)
    step(x)
    assert x.grad is None
    step(x.requires_grad_())
    assert x.grad.tolist() == [2, 2, 2]
    with pytest.raises(trainhlo.ExportError, match="differentiates through an argument"):
        step(x * 2)
    with pytest.raises(trainhlo.ArgumentError, match=r"torch.as_tensor"):
        step({"x": np.ones(3)})


def test_numbers():
    meter = types.SimpleNamespace(total=0)

    @jit
    def step(x):
        meter.total = meter.total + x.item() if x > 0 else 0
        return np.sqrt(x.abs().item())

    assert type(step(torch.tensor(4.0))) is float
    step(torch.tensor(-1.0))
    assert repr(meter.total) == "0.0"


def test_failed_calls():
    model, _, step_fn = parts(nn.Sequential(nn.BatchNorm1d(3), network()))
    step, (x, y) = jit(step_fn), batch(0)
    step(x, y)
    with pytest.raises(IndexError, match=r"wrapped.py") as caught:
        step(x, y + 2)
    assert isinstance(caught.value, trainhlo.StepError) and model[0].num_batches_tracked == 1


def test_printing(capsys, tmp_path):
    (file := tmp_path / "factor").write_text("2")
    step = jit(lambda x: print("stepping") or x * int(file.read_text()))
    step(torch.ones(()))
    capsys.readouterr(), file.write_text("3")
    assert step(torch.ones(())) == 2 and not capsys.readouterr().out


def test_refusals():
    (model, _, step_fn), losses = parts(), []
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(trainhlo.ExportError, match="losses"):
        jit(lambda x, y: losses.append(step_fn(x, y)))(*batch(0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not losses


def test_tensors_on_the_runtime():
    model, _, step_fn = parts()
    jit(step_fn)(*batch(0))
    weight = model[0].weight
    assert isinstance(weight, nn.Parameter) and type(weight) is not nn.Parameter
    with pytest.raises(RuntimeError, match=r"tensor.detach\(\)"), pytest.warns(UserWarning, match="copy construct"):
        torch.tensor(weight)
    assert F.linear(torch.ones(3), weight).isfinite().all() and type(weight) is nn.Parameter
