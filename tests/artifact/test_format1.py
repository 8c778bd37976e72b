"""Artifacts that release 0.1.0 wrote, one by each route. Every later release must open them: never write them again.

Each came from its export recipe, with `--model tiny --data fake --image-size 8 --batch-size 2`.
"""

from pathlib import Path

import numpy as np
import pytest

import trainhlo


@pytest.mark.parametrize("route", ["lazy", "torchax", "fx"])
def test_format_1_opens_verifies_and_trains(route):
    exported = trainhlo.load(Path(__file__).parent / "fixtures" / "format1" / route)
    assert not trainhlo.verify(exported).mismatches

    batch = exported.reference.cases[0].inputs
    step, state, losses = exported.compile(), exported.initial_state, []
    for _ in range(10):
        state, loss = step(state, batch["images"], batch["labels"])
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    assert np.asarray(state["model.1.num_batches_tracked"]) == 10
