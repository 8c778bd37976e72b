"""The Python values that a program has frozen are listed, and a change to one is warned of."""

import copy
import gc
import json
import math
import os
import warnings
import weakref

import pytest
import torch
from harness import descend, mlp, supervised
from torch import nn

import trainhlo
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


def warned(step, state):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step(state, *BATCH)
    assert all(each.category is trainhlo.FrozenValueWarning and each.filename == __file__ for each in said)
    return [str(each.message).split()[0] for each in said]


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


def test_each_change_is_warned_of_once(trainer, monkeypatch):
    exported = trainhlo.export(trainer.step_fn, BATCH, reference=False)
    step = exported.narrowed().compile()
    trainer.step, trainer.epoch, trainer.settings["best"] = 1, 1, 0.5
    trainer.optimizer.param_groups[0]["lr"] = 0.5
    trainer.model.eval()
    assert warned(step, exported.initial_state) == []
    monkeypatch.setitem(globals(), "WEIGHT", 1.0)
    trainer.smoothing, trainer.teacher, trainer.model[3].negative_slope = 0.5, nn.Identity(), 0.1
    trainer.settings = trainer.settings | {"mode": "other"}
    expected = {"WEIGHT", "Trainer.smoothing", "teacher", "model.3.negative_slope", "settings.mode"}
    assert set(warned(step, exported.initial_state)) == expected
    assert warned(step, exported.initial_state) == []
    assert warned(copy.deepcopy(exported).compile(), exported.initial_state) == []


def test_a_variable_is_watched_after_its_function_is_gone():
    setup, weight = supervised(mlp()), 1.0
    exported = trainhlo.export(lambda x, y: setup.step_fn(x * weight, y), BATCH, reference=False)
    gc.collect()
    weight = 2.0
    assert warned(exported.compile(), exported.initial_state) == ["weight"]


def test_the_export_keeps_none_of_the_users_objects_alive():
    trainer = Trainer()
    exported = trainhlo.export(trainer.step_fn, BATCH)
    gone = list(map(weakref.ref, (trainer, trainer.model, trainer.optimizer, trainer.model[0].weight)))
    del trainer
    gc.collect()
    assert [each() for each in gone] == [None] * 4
    assert warned(exported.compile(), exported.initial_state) == []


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
