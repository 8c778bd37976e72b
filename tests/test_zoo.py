"""The zoo's table and its ranking. All twenty models need the extra `zoo`, and are a sweep."""

import argparse
import re

import pytest
import zoo
from toy_chip import chip
from zoo_models import MODELS

import trainhlo


def score(folder, runtime, models):
    options = {"device": None, "precision": None, "timeout": None}
    return zoo.score(argparse.Namespace(folder=folder, runtime=runtime, models=models, **options))


@pytest.mark.sweep
def test_the_table_names_what_stops_each_model(tmp_path, capsys):
    assert score(tmp_path, chip(lacks=["rsqrt"]), ["dlrm", "graph_network"]) == 1
    table = capsys.readouterr().out
    assert (
        re.match(r"dlrm +passed\ngraph_network +rsqrt \(rejected\)\n\n1 of 2 pass", table) and "Do rsqrt next" in table
    )
    assert trainhlo.load(tmp_path / "faults" / "graph_network-1").op_counts() == {"stablehlo.rsqrt": 1}


def test_the_op_that_unlocks_most_comes_first():
    stops = {"a": ["sort"], "b": ["gather", "while"], "c": ["gather", "while"], "d": ["gather", "sort"], "e": []}
    assert zoo.ranking(stops) == [("sort", 1, 2), ("gather", 0, 3), ("while", 0, 2)]


@pytest.mark.parametrize("name", [pytest.param("wav2vec2", marks=pytest.mark.sweep), "retinanet"])
def test_stock_models_with_awkward_python_export(name):
    exported = zoo.export(name)
    trainhlo.verify(exported)
    if name == "wav2vec2":  # whose step counts would overflow the buffers of one kernel
        trainhlo.verify(exported, "iree")
    else:
        batch = {key: array.copy() for key, array in exported.reference.cases[0].inputs.items()}
        batch["boxes"][1, 0, 2] = 0
        with pytest.raises(trainhlo.StepError):
            exported.compile()(exported.initial_state, **batch)


@pytest.mark.sweep
@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_every_model_passes(tmp_path, runtime):
    assert score(tmp_path, runtime, list(MODELS)) == 0
