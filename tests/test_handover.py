"""Ctrl-C, wherever it comes in a call, leaves a whole state. An old state that is used by mistake stays an error."""

import itertools
import signal
import sys

import numpy as np
import pytest
import toy_steps

import trainhlo

BATCH = toy_steps.regression_batch()


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def steps_in(state, folder):
    trainhlo.save_state(state, folder / "progress")
    return int(trainhlo.load_state(folder / "progress")["steps"])


@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_ctrl_c_at_any_moment_of_a_call(exported, runtime, tmp_path):
    step, outcomes = exported.compile(runtime), set()
    first, _ = step(exported.initial_state, *BATCH)
    start, weights = {name: np.array(value) for name, value in first.items()}, {1: np.array(first["weight"])}
    weights[2] = np.array(step(first, *BATCH)[0]["weight"])
    for moment in itertools.count():
        state, events = step(exported.initial_state, *BATCH)[0], itertools.count()

        def press(frame, event, _, moment=moment, events=events):
            if event in ("call", "c_return") and next(events) == moment:
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(press)
            step(state, *BATCH)
            sys.setprofile(None)  # or the lines below would count as moments of the call
        except KeyboardInterrupt:
            pass
        else:
            assert next(events) <= moment, "Ctrl-C was swallowed"
            break
        finally:
            sys.setprofile(None)
        outcomes.add(steps := int(state["steps"]))
        np.testing.assert_array_equal(state["weight"], weights[steps])
    assert outcomes == {1, 2} and steps_in(start, tmp_path) == 1


def interrupting(exported):
    """A runtime during whose second call Ctrl-C is pressed."""
    run, calls = exported.compile().executable, itertools.count()

    def interrupted(*arrays):
        results = run(*arrays)
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return results

    return exported.compile(lambda module: interrupted)


def test_a_state_that_was_passed_in_a_copy_goes_on(exported, tmp_path):
    step = interrupting(exported)
    state, _ = step(exported.initial_state, *BATCH)
    with pytest.raises(KeyboardInterrupt):
        step(state | {"lr": 0.01}, *BATCH)
    assert steps_in(dict(state), tmp_path) == 2
    assert int(step(state, *BATCH)[0]["steps"]) == 3


def test_a_handler_of_the_users_own_runs_once_and_can_save(exported, tmp_path):
    step, saved = interrupting(exported), []
    old, _ = step(exported.initial_state, *BATCH)
    before = signal.signal(signal.SIGINT, lambda *_: saved.append(steps_in(dict(old), tmp_path)))
    state, _ = step(old, *BATCH)
    signal.signal(signal.SIGINT, before)
    assert saved == [2] and int(state["steps"]) == 2
    with pytest.raises(trainhlo.ArgumentError, match="was donated"):
        step(old, *BATCH)


def test_ctrl_c_between_the_call_and_the_assignment(exported, tmp_path):
    step = exported.compile()
    older, _ = step(exported.initial_state, *BATCH)
    state, _ = step(older, *BATCH)
    try:
        step(state, *BATCH)
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert steps_in(state, tmp_path) == 3
        with pytest.raises(trainhlo.ArgumentError, match="was donated"):
            steps_in(older, tmp_path)
        step(state, *BATCH)  # this call was not interrupted
        with pytest.raises(trainhlo.ArgumentError, match="was donated"):
            steps_in(state, tmp_path)
