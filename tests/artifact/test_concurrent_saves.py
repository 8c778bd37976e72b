"""Several saves to one path at once, as when every process of a run saves."""

import concurrent.futures
import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import trainhlo
from trainhlo.artifact.disk import files

FIXTURES = Path(__file__).parent / "fixtures" / "format2"
SYSTEM_CALLS = {"stat", "listdir", "scandir", "access", "mkdir", "rename", "replace", "link"}


def interleavings(save, other_save, tmp_path, prepare):
    """Yield a path for each system call of `save`, which was held up before that call for `other_save`."""

    def overtaken(path, moment):
        calls, started = itertools.count(), []

        def overtake(frame, event, function):
            if event == "c_call" and function.__name__ in SYSTEM_CALLS and next(calls) == moment:
                started.append(pool.submit(other_save, path))
                concurrent.futures.wait(started, timeout=0.1)  # it may have to wait for this one

        prepare(path)
        sys.setprofile(overtake)
        try:
            save(path)
        finally:
            sys.setprofile(None)
        return [other.result() for other in started]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for moment in itertools.count():
            if not overtaken(path := tmp_path / str(moment) / "saved", moment):
                break
            assert os.listdir(path.parent) == ["saved"]
            yield path
    assert moment > 5


def assert_is_one_of(names, path, users_files=()):
    assert set(os.listdir(path)) in [{*os.listdir(FIXTURES / name), *users_files} for name in names]
    trainhlo.load(path)


@pytest.mark.parametrize("is_first", [True, False])
def test_two_states(tmp_path, is_first):
    def saving(number):
        return lambda path: trainhlo.save_state({"steps": number}, path)

    for path in interleavings(saving(1), saving(2), tmp_path, (lambda path: None) if is_first else saving(0)):
        assert trainhlo.load_state(path)["steps"] in (1, 2)


@pytest.mark.parametrize("before", ["nothing", "an artifact", "an artifact, without exchange"])
def test_two_artifacts_with_other_files(tmp_path, monkeypatch, before):
    step, job = trainhlo.load(FIXTURES / "checks"), trainhlo.load(FIXTURES / "job")
    users_files = [] if before == "nothing" else ["notes.txt"]

    def prepare(path):
        for name in users_files:
            step.save(path)
            (path / name).write_text("mine")

    if "without exchange" in before:
        monkeypatch.setattr(files, "_exchange_atomically", lambda *_: False)
    for path in interleavings(step.save, job.save, tmp_path, prepare):
        assert_is_one_of(["checks", "job"], path, users_files)


def test_a_save_inside_a_save_does_not_wait_for_itself(tmp_path, monkeypatch):
    """As in the handler of a signal that announces a preemption."""
    step, calls, exchange = trainhlo.load(FIXTURES / "checks"), itertools.count(), files.exchange

    def save_meanwhile(*folders):
        if not next(calls):
            step.save(tmp_path / "saved")
        exchange(*folders)

    step.save(tmp_path / "saved")
    monkeypatch.setattr(files, "exchange", save_meanwhile)
    step.save(tmp_path / "saved")
    assert next(calls) == 2
    assert_is_one_of(["checks"], tmp_path / "saved")


def save_in_step(name, home, barrier, rounds):
    artifact = trainhlo.load(FIXTURES / name)
    try:
        for number in range(2 * rounds):
            barrier.wait()
            artifact.save(home / str(number // 2) / "saved")
            trainhlo.save_state({"steps": np.array(number)}, home / str(number // 2) / "progress")
    except BaseException:
        barrier.abort()
        raise


def test_three_processes(tmp_path):
    context, names, rounds = multiprocessing.get_context("spawn"), ["checks", "checks", "job"], 30
    barrier = context.Barrier(len(names))
    processes = [context.Process(target=save_in_step, args=(name, tmp_path, barrier, rounds)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    for number in range(rounds):
        home = tmp_path / str(number)
        assert sorted(os.listdir(home)) == ["progress", "saved"]
        assert_is_one_of(names, home / "saved")
        assert trainhlo.load_state(home / "progress")["steps"] == 2 * number + 1
