"""Each state tensor's kind and owner: recorded by an export, kept in the files, and otherwise read from its name."""

import json

import numpy as np
import pytest
import torch
from harness import Setup, descend
from torch import nn

import trainhlo
from trainhlo.artifact import manifest


def described(signature):
    return {spec.name: (spec.kind, spec.owner) for spec in signature.state}


@pytest.fixture(scope="module")
def exported():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    # Their names alone would mislead.
    model.register_buffer("table", torch.ones(2))
    model.running_mean = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)
    scale = torch.tensor(2.0)
    objects = {"my.net": model, "my.net.sgd": optimizer}
    return Setup(lambda x, y: descend(model, optimizer, x, y, scale), objects).export(reference=False)


def test_an_export_records_every_kind_and_saves_it(exported, tmp_path):
    expected = {
        "my.net.running_mean": ("parameter", "my.net"),
        "my.net.table": ("buffer", "my.net"),
        "my.net.sgd.param_groups.0.lr": ("hyper-parameter", "my.net.sgd"),
        "my.net.sgd.state.0.bias.momentum_buffer": ("slot", "my.net.sgd"),
        "my.net.sgd.stepped": ("flag", "my.net.sgd"),
        "scale": ("buffer", None),
        "rng": ("key", None),
    }
    exported.save(tmp_path / "step")
    for each in (exported, trainhlo.load(tmp_path / "step"), exported.narrowed()):
        assert expected.items() <= described(each.signature).items()
        assert {spec.kind for spec in each.signature.inputs + each.signature.outputs} == {None}


def test_a_kind_of_a_later_release_is_read_from_the_name(exported, tmp_path):
    exported.save(tmp_path / "step")
    path = tmp_path / "step" / "signature.json"
    data = json.loads(path.read_text().replace('"kind": "slot"', '"kind": "unheard-of"'))
    path.write_text(json.dumps(data | {"sha256": manifest.checksum(data)}))
    assert described(trainhlo.load(tmp_path / "step").signature) == described(exported.signature)


def test_another_route_gets_kinds_from_the_names_unless_it_gives_them():
    expected = {
        "net.state.weight": ("parameter", "net"),
        "net.stepped": ("parameter", "net"),
        "net.bn.running_var": ("buffer", "net"),
        "net.table": ("buffer", None),
        "opt.param_groups.0.lr": ("hyper-parameter", "opt"),
        "opt.param_groups.0.params.1": ("parameter", "opt"),
        "opt.state.weight.exp_avg": ("slot", "opt"),
        "opt.stepped": ("flag", "opt"),
        "rng": ("key", None),
    }
    state = dict.fromkeys(expected, np.zeros(2, np.float32))
    assert (
        described(trainhlo.Signature.from_example(state, (), outputs=None, kinds={"net.table": "buffer"})) == expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"w": "weight"}}, "use one of parameter, buffer"),
        ({"owners": {"v": "net"}}, "v has a kind or an owner"),
    ],
)
def test_a_wrong_kind_or_name_is_refused(options, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.Signature.from_example({"w": np.zeros(2)}, (), outputs=None, **options)
