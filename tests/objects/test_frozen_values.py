"""The Python values that a program has frozen are listed, and a change to one is an error."""

import contextlib
import copy
import gc
import json
import math
import operator
import os
import types
import weakref
from unittest import mock

import harness
import numpy as np
import pytest
import torch
from harness import descend, mlp, supervised
from torch import nn

import trainhlo
from trainhlo import exporting
from trainhlo.cli import main

WEIGHT = 0.5


class Trainer:
    smoothing = 0.25

    def __init__(self):
        self.model = nn.Sequential(*mlp(), nn.LeakyReLU(0.2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.step, self.epoch, self.teacher = 0, 0, None
        self.settings = {"limit": math.inf, "mode": "plain", "best": 0.0}

    def step_fn(self, x, y):
        x = x if self.teacher is None else self.teacher(x)
        x = x.clamp(max=self.settings["limit"]) if self.settings["mode"] == "plain" else x
        loss = descend(self.model, self.optimizer, x, y, WEIGHT * self.smoothing)
        self.optimizer.step()
        return loss

    def fit(self):
        return self.epoch


BATCH = torch.ones(8, 3), torch.ones(8, 2)


@pytest.fixture
def trainer():
    return Trainer()


def test_what_the_step_reads_is_listed_saved_and_shown(trainer, tmp_path, capsys):
    trainhlo.export(trainer.step_fn, BATCH).save(tmp_path / "step")
    constants = trainhlo.load(tmp_path / "step").constants
    own = {"WEIGHT": 0.5, "Trainer.smoothing": 0.25, "settings.limit": math.inf, "settings.mode": "<text>"}
    layers = {"model.3.negative_slope": 0.2, "optimizer.param_groups.0.momentum": 0}
    assert own | layers == {path: constants[path] for path in own | layers}
    assert not {"step", "epoch", "settings.best", "optimizer.param_groups.0.lr", "model.training"} & constants.keys()
    main(["inspect", str(tmp_path / "step")])
    assert "settings.mode" in capsys.readouterr().out
    main(["inspect", str(tmp_path / "step"), "--json"])
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["constants"]["settings.limit"] == "inf"


@contextlib.contextmanager
def changed(holder, name, value):
    patch = mock.patch.dict(holder, {name: value}) if type(holder) is dict else mock.patch.object(holder, name, value)
    with patch:
        yield


def test_each_change_that_the_program_cannot_follow_is_an_error(trainer):
    trainer.model.append(nn.Dropout(0.5))
    exported = trainhlo.export(trainer.step_fn, BATCH, reference=False)
    step, model = exported.narrowed().compile(), trainer.model
    changes = {
        "WEIGHT was 0.5 at export and is 1.0": (globals(), "WEIGHT", 1.0),
        "Trainer.smoothing": (trainer, "smoothing", 0.5),
        "teacher": (trainer, "teacher", nn.Tanh()),
        "settings.mode": (trainer, "settings", trainer.settings | {"mode": "other"}),
        "model.3.negative_slope": (model[3], "negative_slope", 0.1),
        "model.4.training": (model[4], "training", False),
        "model.1 has changed": (model._modules, "1", nn.Softplus()),
        "model.0.weight.requires_grad": (model[0]._parameters, "weight", nn.Parameter(model[0].weight, False)),
        "descend has changed": (globals(), "descend", lambda *given: harness.descend(*given[:-1], 2.0)),
        r"lr was 0.1 and is 0.5 now .*step_scheduler": (trainer.optimizer.param_groups[0], "lr", 0.5),
        "momentum was 0 at export": (trainer.optimizer.param_groups[0], "momentum", 0.9),
    }
    for message, change in changes.items():
        with changed(*change), pytest.raises(trainhlo.ArgumentError, match=message):
            step(exported.initial_state, *BATCH)
    with changed(globals(), "WEIGHT", 1.0):
        copy.deepcopy(exported).compile()(exported.initial_state, *BATCH)
    assert np.isfinite(step(exported.initial_state, *BATCH)[1])


def test_a_new_loss_module_or_layer_is_an_error_only_if_it_computes_something_else(monkeypatch):
    setup, squash = supervised(mlp()), nn.Softplus()

    def step_fn(x, y):
        return setup.step_fn(squash(x), y)

    exported = trainhlo.export(step_fn, BATCH, reference=False)
    step, first, lower = exported.compile(), squash, mock.Mock(wraps=exporting.lower)
    monkeypatch.setattr(exporting, "lower", lower)
    squash = nn.Softplus().eval()
    for _ in range(3):
        step(exported.initial_state, *BATCH)
    assert lower.call_count == 1
    squash.beta = 2.0
    with pytest.raises(trainhlo.ArgumentError, match=r"squash.beta was 1.0 at export and is 2.0"):
        step(exported.initial_state, *BATCH)
    squash = first
    step(exported.initial_state, *BATCH)
    setup.objects["model"].append(nn.Tanh())
    with pytest.raises(trainhlo.ArgumentError, match="model has changed since the export"):
        step(exported.initial_state, *BATCH)


def test_an_attribute_that_is_read_by_attrgetter_is_watched():
    settings, get = types.SimpleNamespace(scale=2.0), operator.attrgetter("scale")
    step = trainhlo.export(lambda x: x * get(settings), BATCH[:1], reference=False).compile()
    settings.scale = 3.0
    with pytest.raises(trainhlo.ArgumentError, match=r"settings.scale was 2.0 at export and is 3.0"):
        step({}, BATCH[0])


def test_what_is_named_and_not_read_is_no_error_and_is_traced_for_once(monkeypatch):
    setup, log = supervised(mlp()), types.SimpleNamespace(count=0, is_on=False, late=5)

    def step_fn(x, y):
        return setup.step_fn(x + log.count if log.is_on or log.late > 7 else x, y)

    exported = trainhlo.export(step_fn, BATCH, reference=False)
    step, lower = exported.compile(), mock.Mock(wraps=exporting.lower)
    monkeypatch.setattr(exporting, "lower", lower)
    for log.count in range(1, 5):
        step(exported.initial_state, *BATCH)
    assert lower.call_count == 1 and log.count == 4
    setup.objects["model"].eval()  # which has no layer that cares
    log.late = 7
    step(exported.initial_state, *BATCH)
    log.late = 8
    with pytest.raises(trainhlo.ArgumentError, match=r"log.late was 7 .* is 8"):
        step(exported.initial_state, *BATCH)


def test_a_tensor_or_a_rate_must_be_as_in_the_state_or_as_it_was_last_seen():
    setup, scale = supervised(mlp()), torch.ones(3)
    objects, scheduler = setup.objects, torch.optim.lr_scheduler.StepLR(setup.objects["optimizer"], 1, 0.5)
    exported = trainhlo.export(lambda x, y: setup.step_fn(x * scale, y), BATCH, state=objects, reference=False)
    step, rate = exported.compile(), {"optimizer.param_groups.0.lr": 0.25}
    gc.collect()  # takes the lambda, which chance would do now and then
    setup.step_fn(*BATCH)  # an eager copy may train beside it
    step(trainhlo.step_scheduler(scheduler, exported.initial_state) | rate, *BATCH)
    trainhlo.restore(exported.initial_state | rate, objects)
    step(exported.initial_state, *BATCH)
    scale.data[1] = 2
    with pytest.raises(trainhlo.ArgumentError, match=r"scale has changed .* state\['scale'\]"):
        step(exported.initial_state, *BATCH)
    step(exported.initial_state | {"scale": scale}, *BATCH)


def test_a_variable_is_watched_after_its_function_is_gone():
    setup, weight, unread = supervised(mlp()), 1.0, 1
    exported = trainhlo.export(lambda x, y: setup.step_fn(x * (weight or unread), y), BATCH, reference=False)
    gc.collect()
    unread = 2
    exported.compile()(exported.initial_state, *BATCH)
    weight = 2.0
    with pytest.raises(trainhlo.ArgumentError, match=r"weight was 1.0 at export and is 2.0"):
        exported.compile()(exported.initial_state, *BATCH)


@pytest.mark.parametrize("change", ["write", "new_tensor", "array", "item", "attribute", "layer", "function"])
def test_every_kind_of_variable_is_watched_after_its_function_is_gone(change):
    setup, scale, shift, layer, clip = supervised(mlp()), torch.ones(3), np.ones(3, "f4"), nn.Softplus(), torch.tanh
    job, settings = {"setup": setup, "weight": 1.0}, types.SimpleNamespace(setup=setup, weight=1.0)

    def step_fn(x, y):
        x = clip(layer(x * scale + torch.tensor(shift)))
        return job["setup"].step_fn(x * job["weight"] * settings.weight, y)

    exported = trainhlo.export(step_fn, BATCH, reference=False)
    function, step_fn = weakref.ref(step_fn), None
    gc.collect()
    assert function() is None
    exported.compile()(exported.initial_state, *BATCH)
    earlier = scale, layer, clip  # what is replaced may well live on
    match change:
        case "write":
            scale.data[1] = 2
        case "new_tensor":
            scale = earlier[0] * 2
        case "array":
            shift[1] = 2
        case "item":
            job["weight"] = 2.0
        case "attribute":
            settings.weight = 2.0
        case "layer":
            layer = nn.Softplus(beta=2)
        case "function":
            clip = torch.sigmoid
    with pytest.raises(trainhlo.ArgumentError, match=r"has changed|was 1.0 at export"):
        exported.compile()(exported.initial_state, *BATCH)


def test_what_a_function_has_returned_is_watched_after_its_variables_are_gone():
    def build():
        setup, scale = supervised(mlp()), torch.ones(3)
        job = {"setup": setup, "weight": 1.0}
        exported = trainhlo.export(lambda x, y: setup.step_fn(x * scale * job["weight"], y), BATCH, reference=False)
        return exported, scale, job

    exported, scale, job = build()
    gc.collect()
    with changed(job, "weight", 2.0), pytest.raises(trainhlo.ArgumentError, match=r"job.weight was 1.0"):
        exported.compile()(exported.initial_state, *BATCH)
    scale += 1
    with pytest.raises(trainhlo.ArgumentError, match="scale has changed"):
        exported.compile()(exported.initial_state, *BATCH)


def closure_over_a_dict(trainer):
    job = {"trainer": trainer}
    return lambda x, y: job["trainer"].step_fn(x, y)


def closure_in_a_cycle(trainer):
    trainer.closure = lambda x, y: trainer.step_fn(x, y)
    return trainer.closure


@pytest.mark.parametrize("step_of", [lambda trainer: trainer.step_fn, closure_over_a_dict, closure_in_a_cycle])
def test_the_export_keeps_none_of_the_users_objects_alive(step_of):
    trainer = Trainer()
    exported = trainhlo.export(step_of(trainer), BATCH)
    gone = list(map(weakref.ref, (trainer, trainer.model, trainer.optimizer, trainer.model[0].weight)))
    del trainer
    gc.collect()
    assert [each() for each in gone] == [None] * 4
    assert np.isfinite(exported.compile()(exported.initial_state, *BATCH)[1])


def test_no_text_and_no_path_of_the_users_is_saved(tmp_path):
    settings = {"token": "SECRET", "both": ("SECRET", 1), str(tmp_path): 2}

    def step(x, mode):
        if x.sum() < 0:
            message = f"{mode} with {settings}"
            raise_later = ValueError(message)
            print("stopping")
            raise raise_later
        assert x.isfinite().all(), f"{settings}"
        return x[x.argmax()] * len(list(settings.values()))

    trainhlo.export(step, (torch.ones(3), "plain"), export_node_metadata=True).save(tmp_path / "step")
    saved = b"".join(path.read_bytes() for path in (tmp_path / "step").iterdir())
    assert [text for text in ("SECRET", str(tmp_path), os.path.dirname(__file__)) if text.encode() in saved] == []
    loaded = trainhlo.load(tmp_path / "step")
    assert loaded.constants == {"settings.token": "<text>", "settings.both": ("<text>", 1)}
    assert b'"plain"' in saved and "test_frozen_values.py" in loaded.mlir_module() and len(loaded.signature.checks) == 3
