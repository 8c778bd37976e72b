"""An artifact of format 2, with a check. Every later release must open it: never write it again.

Its step trains `Linear(3, 1)` with SGD, counts its calls, and raises if the loss is not finite.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainhlo
from trainhlo.artifact.manifest import checksum

SAVED = Path(__file__).parent / "fixtures" / "format2" / "checks"


def test_format_2_opens_verifies_trains_and_stops():
    exported = trainhlo.load(SAVED)
    assert trainhlo.verify(exported).comparisons
    step, state, (x, y) = exported.compile(), exported.initial_state, exported.reference.cases[0].inputs.values()
    state, first = step(state, x, y)
    with pytest.raises(trainhlo.StepError, match=r"^train\.py:\d+: the step stops here") as caught:
        step(state, x, y * np.inf)
    state, second = step(caught.value.state, x, y)
    assert second < first and state["calls"] == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data["features"].append("teleport"), "needs 'teleport'.*upgrade"),
        (lambda data: data["programs"].append({}), "must have one program"),
        (lambda data: data["programs"].clear(), "malformed"),
        (lambda data: data["programs"][0].update(module="../other"), "must have one program"),
        (lambda data: data["programs"][0].update(checks=[]), "the roles"),
        (lambda data: data["programs"][0].update(checks="text"), "sequence of messages"),
        (lambda data: data["programs"][0]["results"].pop(), "last result"),
        (lambda data: data["state"].pop(), "the state differs"),
    ],
)
def test_what_this_release_cannot_run_is_refused(edit, message, tmp_path):
    file = shutil.copytree(SAVED, tmp_path / "step") / "signature.json"
    edit(data := json.loads(file.read_text()))
    file.write_text(json.dumps(data | {"sha256": checksum(data)}))
    with pytest.raises(trainhlo.ArtifactError, match=message):
        trainhlo.load(file.parent)
