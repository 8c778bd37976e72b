"""Frozen weights are stored once, are mapped when they are loaded, and stay out of a run's progress."""

import json
import mmap
import tempfile

import numpy as np
import pytest
import torch
from harness import assert_close, seeded
from toy_jobs import MostlyFrozen, rows

import trainhlo
from trainhlo.artifact.disk import mapped

LARGE = "model.0.2.weight"
EXAMPLES = {"train": [rows(8), rows(5)], "evaluate": [rows(6)]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    seeded(MostlyFrozen).export(EXAMPLES).save(path := tmp_path_factory.mktemp("frozen") / "job")
    return path


@pytest.fixture
def progress(saved, tmp_path):
    job = trainhlo.load(saved)
    state, _ = job["train"].compile()(job.initial_state | {"optimizer.param_groups.0.lr": 0.5}, *rows(8))
    trainhlo.save_state(state, tmp_path / "progress", without=job.frozen)
    return state, tmp_path / "progress"


def test_an_artifact_is_little_more_than_its_weights(saved, tmp_path):
    ours = seeded(MostlyFrozen)
    trainhlo.export(ours.train, rows(8), state=ours.objects).save(tmp_path / "step")
    assert json.loads((tmp_path / "step" / "signature.json").read_text())["features"] == []
    for folder in (saved, tmp_path / "step"):
        size = sum(file.stat().st_size for file in folder.iterdir())
        assert size < 1.15 * sum(each.nbytes for each in ours.model.parameters())
        assert trainhlo.verify(trainhlo.load(folder))


def test_progress_holds_what_trains_and_resumes_exactly(saved, progress):
    job, (state, path) = trainhlo.load(saved), progress
    loaded = trainhlo.load_state(path)
    assert LARGE in job.frozen and loaded.keys() == state.keys() - job.frozen
    assert loaded["optimizer.param_groups.0.lr"] == 0.5
    step = job["train"].compile()
    resumed, _ = step({**job.initial_state, **loaded}, *rows(5))
    for name, array in step(state, *rows(5))[0].items():
        np.testing.assert_array_equal(resumed[name], array)
    with pytest.raises(trainhlo.ArgumentError, match="start from initial_state"):
        step(loaded, *rows(5))


def test_resuming_on_other_weights_is_refused_by_name(progress, tmp_path):
    other = seeded(MostlyFrozen)
    other.model[0][2].weight[3, 4] += 1e-3
    job, loaded = other.export(EXAMPLES, reference=False), trainhlo.load_state(progress[1])
    trainhlo.save_state(loaded, tmp_path / "copy")
    for resume in (
        lambda: job["train"].compile()(job.initial_state | loaded, *rows(8)),
        lambda: job["evaluate"].compile()(job.initial_state | trainhlo.load_state(tmp_path / "copy"), *rows(6)),
        lambda: trainhlo.save_state(job.initial_state | loaded, tmp_path / "next", without=job.frozen),
        lambda: trainhlo.restore(loaded, other.objects),
    ):
        with pytest.raises(trainhlo.ArgumentError, match=f"was saved without {LARGE}, which had other values"):
            resume()
    trainhlo.restore(loaded, (right := seeded(MostlyFrozen)).objects)
    assert_close(right.model[1].weight, loaded["model.1.weight"])


@pytest.mark.parametrize(("without", "message"), [(LARGE, "a collection of state names"), (["model"], "names model,")])
def test_without_takes_names_of_the_state(saved, without, message, tmp_path):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.save_state(trainhlo.load(saved).initial_state, tmp_path / "progress", without=without)
    assert not any(tmp_path.iterdir())


def test_loaded_weights_are_mapped_and_each_initial_state_is_its_own(saved, tmp_path):
    trainhlo.load(saved).save(tmp_path / "job")
    job, weight = trainhlo.load(tmp_path / "job"), seeded(MostlyFrozen).model[0][2].weight
    first = job.initial_state
    assert isinstance(first[LARGE].base, mmap.mmap)
    first[LARGE][:] = 0
    MostlyFrozen().export(EXAMPLES, reference=False).save(tmp_path / "job")
    assert_close(job.initial_state[LARGE], weight, rtol=0, atol=0)


@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_the_device_has_its_own_copy_also_of_aligned_memory(saved, runtime):
    job = trainhlo.load(saved)
    aligned = torch.tensor(job.initial_state[LARGE])
    state, _ = job["evaluate"].compile(runtime)(job.initial_state | {LARGE: aligned}, *rows(6))
    aligned.zero_()
    np.testing.assert_array_equal(state[LARGE], job.initial_state[LARGE])


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    with pytest.raises(trainhlo.ArtifactError, match=r"TMPDIR.*No space left"):
        mapped.spilled([np.zeros(8, np.uint8)])
