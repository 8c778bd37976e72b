"""Calling a step: what it takes, what it refuses before anything runs, and what it returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from toy_steps import Batch, Pair

import trainhlo

X, Y = toy_steps.regression_batch()


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


@pytest.fixture(scope="module")
def step(exported):
    return exported.compile()


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_a_step_trains_on_each_runtime(exported, runtime):
    step, state = exported.compile(runtime), exported.initial_state
    state["steps"] = 2**40
    for seed in range(60):
        state, loss = step(state, *toy_steps.regression_batch(seed))
    assert float(loss) < 1e-3 and f"{loss:.1f}" == "0.0"
    assert int(state["steps"]) == 2**40 + 60
    assert isinstance(state["weight"], np.ndarray) == (runtime == "reference"), "the state stays on the device"
    assert not jax.config.jax_enable_x64
    # The state of one runtime continues on another.
    assert float(exported.compile("xla")(state, X, Y)[1]) < 1e-3


def test_a_hyper_parameter_changes_between_steps(exported, step):
    start = exported.initial_state["weight"]
    rates = (0.1, np.float64(0.05), jnp.float32(0.025), 1)
    updates = [np.asarray(step(exported.initial_state | {"lr": lr}, X, Y)[0]["weight"]) - start for lr in rates]
    np.testing.assert_allclose(updates, np.outer([1, 0.5, 0.25, 10], updates[0]), rtol=1e-4)


def test_the_callers_arrays_are_not_changed_or_kept(exported, step):
    state, x = exported.initial_state, X.copy()
    _, expected = step(exported.initial_state, X, Y)
    _, loss = step(state, x, Y)
    x[:] = 0
    assert loss == expected
    np.testing.assert_equal(state, exported.initial_state)
    state["weight"][:] = 9
    assert exported.initial_state["weight"][0] == np.float32(0.1)


def test_torch_jax_and_strided_arrays_give_the_same_result(exported, step):
    import torch

    forms = (X, jnp.asarray(X), torch.tensor(X, requires_grad=True), np.asfortranarray(X), X.astype(">f4"))
    assert len({float(step(exported.initial_state, x, Y)[1]) for x in forms}) == 1


def test_one_array_may_stand_under_two_names(exported, step):
    ones = jnp.ones(3)
    state, _ = step(exported.initial_state | {"scale": ones, "running_mean": ones}, X, Y)
    np.testing.assert_allclose(state["running_mean"], 0.9 + 0.1 * X.mean(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "batch", "message"),
    [
        ({}, (X[:5], Y[:5]), r"x is float32\[5,3\], but the step takes float32\[8,3\].*short last batch"),
        ({}, (X, Y.astype(np.float64)), r"y is float64\[8\], but the step takes float32\[8\]"),
        ({}, (X, Y.tolist()), "y is a list"),
        ({}, (X,), "args has 1 items, but the step takes 2"),
        ({"weight": np.ones(4, np.float32)}, (X, Y), r"weight is float32\[4\]"),
        ({"weight": 1.0}, (X, Y), "weight is 1.0"),
        ({"weight": None}, (X, Y), "the state lacks weight"),
        ({"wieght": X[0]}, (X, Y), "no state named wieght; the nearest name is weight"),
        ({"tied": X[0]}, (X, Y), "tied is tied to weight"),
        ({"lr": 0}, (X, Y), "lr is 0"),
        ({"lr": 1e-60}, (X, Y), "lr is 0"),
        ({"lr": 1e60}, (X, Y), "does not fit the step's float32"),
        ({"lr": "0.1"}, (X, Y), "lr is '0.1'"),
        ({"steps": 1.5}, (X, Y), "steps holds 1.5"),
        ({"steps": 2**70}, (X, Y), "does not fit the step's int64"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_donated(exported, step, changes, batch, message):
    state, _ = step(exported.initial_state, X, Y)
    with pytest.raises(trainhlo.ArgumentError, match=message):
        step(state | changes, *batch)
    assert int(step(state, X, Y)[0]["steps"]) == 2


def test_a_forgotten_or_donated_state_is_explained(exported, step, tmp_path):
    with pytest.raises(trainhlo.ArgumentError, match=r"call step\(state"):
        step(X, Y)
    old, _ = step(exported.initial_state, X, Y)
    step(old, X, Y)
    for use in (lambda: step(old, X, Y), lambda: trainhlo.save_state(old, tmp_path / "progress")):
        with pytest.raises(trainhlo.ArgumentError, match="weight was donated"):
            use()


def test_nesting_survives_a_save(tmp_path):
    def fn(state, batch, pair, limit):
        return state, {"z": Pair(batch["b"].values * 2, None), 3: [Batch(batch["a"] - pair.second), limit]}

    one, two = np.float32(1), np.float32(2)
    toy_steps.from_jax(fn, {}, {"b": Batch(one), "a": two}, Pair(None, one), float("inf")).save(tmp_path / "step")
    step = trainhlo.load(tmp_path / "step").compile()
    _, outputs = step({}, {"a": 7.0, "b": Batch(two)}, [None, one], float("inf"))
    assert list(outputs) == ["z", 3]
    assert (outputs["z"].first, outputs["z"].second) == (4, None)
    assert (outputs[3][0].values, outputs[3][0].label, outputs[3][1]) == (6, "train", float("inf"))
    for batch, limit, message in [
        ({"a": two, "b": Batch(two, "eval")}, float("inf"), "args.0.b.label is 'eval'.*constant 'train'"),
        ({"a": two, "b": Batch(two)}, 1.0, "args.2 is 1.0.*constant inf"),
        ({"a": two}, float("inf"), r"args.0 has the keys \['a'\], but the step takes \['b', 'a'\]"),
        (two, float("inf"), "the step takes a dict of 2 items"),
    ]:
        with pytest.raises(trainhlo.ArgumentError, match=message):
            step({}, batch, Pair(None, one), limit)


def test_keywords_are_matched_by_name():
    signature = trainhlo.Signature.from_example({"x": X}, (), {"x": X, "state": Y}, outputs=Y)
    assert [spec.name for spec in signature.inputs] == ["x_", "state"]
    assert [array.shape for array in signature.flatten_inputs((), {"state": Y, "x": X})] == [X.shape, Y.shape]
    with pytest.raises(trainhlo.ArgumentError, match="kwargs has the keys"):
        signature.flatten_inputs((), {"x": X})


def test_verifying_and_then_training_compiles_once(exported, tmp_path):
    exported.save(tmp_path / "step")
    assert exported.compile().executable is trainhlo.load(tmp_path / "step").compile(device="cpu").executable


def test_state_that_a_step_only_reads_is_not_donated():
    def step(state, x):
        return {"weight": state["weight"], "calls": state["calls"] + 1}, x @ state["weight"]

    x = np.ones(3, np.float32)
    exported = toy_steps.from_jax(step, {"weight": x, "calls": np.zeros((), np.float32)}, x)
    assert exported.mlir_module().count("tf.aliasing_output") == 1
    run = exported.compile()
    first, _ = run(exported.initial_state, x)
    second, output = run(first, x)
    assert second["weight"] is first["weight"] and first["calls"].is_deleted()
    assert (float(output), np.asarray(first["weight"]).tolist()) == (3, [1, 1, 1])
