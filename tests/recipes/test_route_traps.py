"""Each trap of docs/explanation/routes.md is real, and its recipe corrects it or stops."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch_xla
from torch import nn
from torch_xla.examples import train_resnet_export as lazy
from torch_xla.examples import train_resnet_export_fx as fx
from torch_xla.examples import train_resnet_export_jax as jax_route
from torch_xla.examples.support import lazy_cures, torchax_cures
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.output import plain_errors
from torch_xla.examples.trainer import Trainer

import trainhlo
from trainhlo.tools.verification import compare


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def small(*layers, optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *layers, nn.Linear(6, 3))
    options = options or ({"momentum": 0.9} if optimizer is torch.optim.SGD else {})
    trainer = Trainer(model, optimizer(model.parameters(), lr=0.1, **options), nn.CrossEntropyLoss())
    return trainer, (torch.randn(5, 4), torch.tensor([0, 1, 2, 0, 1]))


@pytest.mark.parametrize("route", [lazy, jax_route, fx])
def test_export_verifies_and_leaves_the_trainer_alone(route):
    trainer, batch = small(nn.BatchNorm1d(6), nn.BatchNorm1d(6))
    before = copy.deepcopy(trainer.model.state_dict())
    assert "model.2.running_var" in {
        found.name for found in trainhlo.verify(route.export_step(trainer, batch)).comparisons
    }
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert not trainer.optimizer.state


@pytest.mark.parametrize(("route", "wrong"), [(lazy, "running_var"), (jax_route, "running_mean")])
def test_the_routes_own_batch_norm_is_refused(monkeypatch, route, wrong):
    for cures in (lazy_cures, torchax_cures):
        monkeypatch.setattr(cures, "PlainBatchNorm", contextlib.nullcontext)
    reports = []  # the sentence names only the worst tensor
    monkeypatch.setattr(
        "trainhlo.tools.routes.route.compare", lambda *given: reports.append(compare(*given)) or reports[0]
    )
    with pytest.raises(trainhlo.ExportError, match=r"as PyTorch computes it \(model\.2\.running_var is off"):
        route.export_step(*small(nn.BatchNorm1d(6)))
    assert f"model.2.{wrong} is off" in str(reports[0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
def test_plain_batch_norm_is_pytorchs(options, training):
    stock = nn.BatchNorm2d(3, **options)
    stock(torch.randn(4, 3, 2, 2))
    plain, x = copy.deepcopy(stock.train(training)), torch.randn(4, 3, 2, 2)
    with PlainBatchNorm():
        result = plain(x)
    assert "BatchNorm" not in type(result.grad_fn).__name__
    torch.testing.assert_close((result, plain.state_dict()), (stock(x), stock.state_dict()))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_lazy_route_keeps_adams_step_count_in_the_state(optimizer):
    exported = lazy.export_step(*small(optimizer=optimizer))
    assert exported.initial_state["optimizer.state.0.weight.step"] == 0
    assert "optimizer.state.0.weight.step" in {found.name for found in trainhlo.verify(exported).comparisons}


class OwnTrainer:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def step_fn(self, data, target):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(data), target)
        loss.backward()
        self.optimizer.step()
        return loss


def test_lazy_route_takes_a_class_that_has_no_loss_fn():
    trainer, batch = small()
    exported = lazy.export_step(OwnTrainer(trainer.model, trainer.optimizer), batch)
    assert exported.signature == lazy.export_step(trainer, batch).signature


def test_a_route_refuses_a_batch_on_which_nothing_can_be_judged():
    trainer, (data, target) = small()
    with pytest.raises(trainhlo.ExportError, match="can judge nothing"):
        lazy.export_step(trainer, (data * torch.nan, target))


def test_fx_route_raises_on_a_bad_label_and_keeps_the_state():
    trainer, (data, target) = small()
    exported = fx.export_step(trainer, (data, target))
    with pytest.raises(trainhlo.StepError, match="a label is out of range") as raised:
        exported.compile()(exported.initial_state, data, target + 1)
    for name, before in exported.initial_state.items():
        np.testing.assert_array_equal(raised.value.state[name], before)


def after_a_sync(x):
    if x.device.type == "xla":
        torch_xla.sync(wait=True)
    return x


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Call(lambda x: x / x.abs().max().item()), r"leaves the device \(aten::_local_scalar_dense\)"),
        (Call(lambda x: x - x.detach().median()), r"leaves the device \(aten::median\)"),
        (Call(lambda x: x - x.detach().mean().cpu().to(x.device)), "leaves the device"),
        (Call(after_a_sync), "leaves the device"),
        (Call(lambda x: x + torch.arange(6.0).to(x.device)), "a tensor that is not state"),
        (Call(lambda x: x + torch.rand_like(x) if x.device.type == "xla" else x), "that only the device draws"),
    ],
)
def test_lazy_route_stops_where_it_would_freeze_a_value(layer, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        lazy.export_step(*small(layer))


@pytest.mark.parametrize("route", [lazy, jax_route, fx])
def test_a_wrong_program_is_never_saved(monkeypatch, tmp_path, args, route):
    trainer, batch = small(momentum=0.9, dampening=0.5)
    monkeypatch.setattr(route, "resnet_trainer", lambda *_: trainer)
    monkeypatch.setattr(route, "Batches", lambda *_: [batch])
    args.output = tmp_path / "step"
    with pytest.raises(SystemExit, match=r"error: the \S+ route cannot export .* is off by"), plain_errors():
        route.train(args)
    assert not args.output.exists()
