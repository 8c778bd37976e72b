"""Artifacts of format 1. Every later release must open them: never write them again.

Release 0.1.0 wrote one by each route, from its export recipe with
`--model tiny --data fake --image-size 8 --batch-size 2`.
"""

from pathlib import Path

import numpy as np
import pytest

import trainhlo


@pytest.mark.parametrize("route", ["lazy", "torchax", "fx"])
def test_format_1_opens_verifies_and_trains(route):
    exported = trainhlo.load(Path(__file__).parent / "fixtures" / "format1" / route)
    assert len(trainhlo.verify(exported).comparisons) == 2 * len(exported.signature.results)

    described = {spec.name: (spec.kind, spec.owner) for spec in exported.signature.state}
    assert described["model.0.weight"] == ("parameter", "model")
    assert described["model.1.running_var"] == described["model.1.num_batches_tracked"] == ("buffer", "model")
    assert described["optimizer.state.0.weight.momentum_buffer"] == ("slot", "optimizer")
    assert described["optimizer.param_groups.0.lr"] == ("hyper-parameter", "optimizer")

    batch = exported.reference.cases[0].inputs
    step, state, losses = exported.compile(), exported.initial_state, []
    for _ in range(10):
        state, loss = step(state, batch["images"], batch["labels"])
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    assert np.asarray(state["model.1.num_batches_tracked"]) == 10


def test_format_1_with_a_packed_reference_opens_and_verifies():
    """Its step trains the second of two linear layers. It was written with the limit for packing at 0."""
    exported = trainhlo.load(Path(__file__).parent / "fixtures" / "format1" / "packed")
    assert len(trainhlo.verify(exported).comparisons) == 3 * len(exported.signature.results)
    assert exported.frozen == {"model.0.weight", "model.0.bias"}
