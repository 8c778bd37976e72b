"""A model on the meta device exports without weights, and trains once it is given some."""

import json

import pytest
import torch
from harness import assert_close, seeded, supervised
from torch import nn

import trainhlo
from trainhlo.capture import leftovers
from trainhlo.cli import main


def setup(width=4):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Linear(width, 2))
    model[0].bias = None
    return supervised(model, torch.optim.AdamW(model.parameters(), lr=0.01))


def on_meta(make):
    with torch.device("meta"):
        return make(), (torch.empty(8, 3), torch.empty(8, 2))


def test_a_terabyte_of_state_is_sized(tmp_path, capsys):
    huge, batch = on_meta(lambda: setup(300_000))
    trainhlo.export(huge.step_fn, batch, reference=False).save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    assert json.loads((tmp_path / "signature.json").read_text())["features"] == ["weightless"]
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert 3 < json.loads(capsys.readouterr().out)["peak_bytes"] / (4 * 300_000**2) < 6


@pytest.mark.parametrize("as_job", [False, True])
def test_it_asks_for_a_state_and_then_trains_like_eager(tmp_path, as_job):
    (empty, batch), real = on_meta(setup), seeded(setup)
    options = {"state": empty.objects, "reference": False}
    if as_job:
        trainhlo.export_steps({"train": (empty.step_fn, [batch])}, **options).save(tmp_path)
    else:
        trainhlo.export(empty.step_fn, batch, **options).narrowed().save(tmp_path)
    exported = trainhlo.load(tmp_path)
    step = (exported["train"] if as_job else exported).compile()
    with pytest.raises(trainhlo.ArgumentError, match=r"lacks model.0.weight .* without weights.*named_state"):
        step(exported.initial_state, *real.batch())
    state = exported.initial_state | trainhlo.named_state({"model": real.objects["model"]})
    for index in range(3):
        state, loss = step(state, *real.batch(index))
        assert_close(loss, real.step_fn(*real.batch(index)))


def test_nothing_is_computed_for_a_step_with_a_composite(monkeypatch):
    evaluated = []
    monkeypatch.setattr(leftovers, "evaluate_all", lambda nodes, *_: evaluated.extend(nodes) or [])
    empty, batch = on_meta(setup)
    trainhlo.export(empty.step_fn, batch, composites={nn.Linear: "chip.linear"}, reference=False)
    assert not evaluated


def test_what_needs_values_is_refused():
    empty, batch = on_meta(setup)
    with pytest.raises(trainhlo.ExportError, match=r"model.0.weight is on the meta device.*reference=False"):
        trainhlo.export(empty.step_fn, batch)
    with pytest.raises(trainhlo.ExportError, match="autocast, which PyTorch ignores"):
        trainhlo.export(torch.autocast("cpu")(empty.step_fn), batch, state=empty.objects, reference=False)
    count = torch.tensor(3).to("meta")
    with pytest.raises(trainhlo.ExportError, match="Python needs the value"):
        trainhlo.export(lambda x: torch.stack([x] * int(count)), batch[:1], reference=False)
