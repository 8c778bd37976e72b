"""Each full route exports the trainers that readers have, and names in one sentence what it cannot do."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch_xla.examples import train_resnet_export as lazy
from torch_xla.examples import train_resnet_export_fx as fx
from torch_xla.examples import train_resnet_export_jax as jax_route
from torch_xla.examples.trainer import Trainer, stateful

import trainhlo

ROUTES = {"lazy": lazy, "jax": jax_route, "fx": fx}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
restating_routes = pytest.mark.parametrize("route", [jax_route, fx], ids=["jax", "fx"])

# The decay is large, so that an optimizer that ignored it would be far out of tolerance.
OPTIMIZERS = {
    "sgd with decay": partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.01, betas=(0.8, 0.99), weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.01, eps=1e-6, weight_decay=0.5),
}


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d((2, 3), ceil_mode=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3)), (2, 6, 6)


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=dropout, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3)), (3, 8)


def dense(*layers):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *layers, nn.Linear(4, 3)), (4,)


def job(make_model, make_optimizer=OPTIMIZERS["nesterov"], kind=Trainer):
    torch.manual_seed(0)
    model, shape = make_model()
    batch = torch.randn(6, *shape), torch.tensor([0, 1, 2, 0, 1, 2])
    return kind(model, make_optimizer(model.parameters()), nn.CrossEntropyLoss()), batch


def assert_trains_as_eager(exported, trainer, batch):
    program, state = exported.compile(), exported.initial_state
    for _ in range(3):
        state, loss = program(state, *batch)
        assert float(loss) == pytest.approx(trainer.step_fn(*batch).item(), rel=1e-4)
    trained = copy.deepcopy(trainer)
    trainhlo.restore(state, stateful(trained))
    # By what they compute: Adam makes a step of the rounding noise in a bias that has no effect, as before BatchNorm.
    torch.testing.assert_close(trained.model(batch[0]), trainer.model(batch[0]), atol=1e-4, rtol=1e-3)


def refusal(route, trainer, batch):
    with pytest.raises(trainhlo.ExportError) as raised:
        route.export_step(trainer, batch)
    assert re.fullmatch(r"the \S+ route cannot export ((?!\. ).)+: use trainhlo\.export", str(raised.value))
    return str(raised.value)


@every_route
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("make_model", [convolutional, transformer])
def test_three_routes_by_four_optimizers_by_two_models(route, make_optimizer, make_model):
    trainer, batch = job(make_model, make_optimizer)
    exported = route.export_step(trainer, batch)
    assert_trains_as_eager(exported, trainer, batch)
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", exported.mlir_module())
    assert products and all(line.count("HIGHEST") == 2 for line in products)


@every_route
def test_dropout_draws_from_the_key_in_the_state(route):
    trainer, batch = job(partial(transformer, dropout=0.3))
    exported = route.export_step(trainer, batch)
    program, start = exported.compile(), exported.initial_state
    state, loss = program(exported.initial_state, *batch)
    assert state["rng"].tolist() == [0, 1]
    assert float(program(exported.initial_state, *batch)[1]) == float(loss)
    assert float(program(start | {"rng": state["rng"]}, *batch)[1]) != float(loss)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.second(self.frozen(self.first(x).tanh()))


@every_route
def test_groups_tied_frozen_and_unused_weights_and_a_weighted_loss_in_mid_training(route):
    def in_groups(parameters):
        parameters = list(parameters)
        biases = {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0, "lr": 0.03, "maximize": True}
        return OPTIMIZERS["adamw"]([{"params": [p for p in parameters if p.ndim > 1]}, biases])

    trainer, batch = job(lambda: dense(Tied()), in_groups)
    trainer.loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0]))
    trainer.step_fn(*batch)
    assert_trains_as_eager(route.export_step(trainer, batch), trainer, batch)


@every_route
def test_dampening_is_refused_on_a_first_step_and_exports_after_it(route):
    trainer, batch = job(dense, partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5))
    assert "slots do not start at zero" in refusal(route, trainer, batch)
    trainer.step_fn(*batch)
    assert_trains_as_eager(route.export_step(trainer, batch), trainer, batch)


@restating_routes
@pytest.mark.parametrize(("name", "make"), [("RMSprop", optim.RMSprop), ("AMSGrad", partial(optim.Adam, amsgrad=True))])
def test_an_optimizer_that_a_route_has_not_written_is_named(route, name, make):
    assert f"the optimizer {name}:" in refusal(route, *job(dense, make))


def test_the_lazy_route_names_an_optimizer_that_reads_its_rate_back():
    assert "an optimizer, RMSprop, that leaves the device" in refusal(lazy, *job(dense, optim.RMSprop))


class Clipping(Trainer):
    def step_fn(self, data, target):
        self.optimizer.zero_grad()
        loss = self.loss_fn(self.model(data), target)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1000.0)  # never reached, so no result shows it
        self.optimizer.step()
        return loss


@restating_routes
def test_a_route_that_restates_the_step_refuses_clipping(route):
    assert "as clipping does" in refusal(route, *job(dense, kind=Clipping))


class Picky(nn.Module):
    def forward(self, x):
        return x if x.detach().numpy().max() < 2 else F.relu(x)


@every_route
def test_any_other_failure_is_one_sentence_that_names_the_layer(route):
    assert "cannot export Picky (" in refusal(route, *job(lambda: dense(Picky())))
