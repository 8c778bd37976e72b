"""32-bit types take the place of 64-bit ones, or the step is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps

import trainhlo


def test_narrowing_leaves_no_64_bit_type_and_the_same_results(tmp_path):
    def fn(state, labels):
        total = state["total"] + state["table"][labels].sum() * 0.1
        return state | {"total": total, "largest": jnp.maximum(state["largest"], labels.max())}, labels.argmax()

    state = {"table": np.linspace(0, 1, 4), "total": np.array(1.0), "largest": np.array(-1)}
    toy_steps.from_jax(fn, state, np.array([1, 3, 2]), tolerance=1e-12).narrowed().save(tmp_path / "step")
    narrow = trainhlo.load(tmp_path / "step")
    assert "i64>" not in narrow.mlir_module() and "f64>" not in narrow.mlir_module()
    trainhlo.verify(narrow)
    step = narrow.compile()
    assert step(narrow.initial_state, np.array([0, 1, 0]))[1] == 1
    with pytest.raises(trainhlo.ArgumentError, match="does not fit the step's int32"):
        step(narrow.initial_state, np.array([0, 2**31, 0]))


@pytest.mark.parametrize(
    ("start", "update", "message"),
    [
        (2**31, lambda n: n, "n holds 2147483648"),
        (1, lambda n: n % 2**40, "a constant holds 1099511627776"),
        (1, lambda n: jnp.where(n < 0, 2**40, n) % 7, "a constant holds 1099511627776"),
        (1, lambda n: n & (2**63 - 1), "a constant holds 9223372036854775807"),
        (1.0, lambda n: n / 1e300, "a constant holds 1e"),
        (1.0, lambda n: n + 1e-300, "a constant holds 1e-300, which is 0 in float32"),
        (1, lambda n: jax.lax.population_count(n), "popcnt works on the bits"),
    ],
)
def test_narrowing_refuses_what_does_not_fit(start, update, message):
    exported = toy_steps.from_jax(lambda state: ({"n": update(state["n"])}, None), {"n": np.array(start)})
    with pytest.raises(trainhlo.ArgumentError, match=message):
        exported.narrowed()


@pytest.mark.parametrize(
    "use",
    [
        lambda n, x: jnp.take_along_axis(n, n, 0),
        lambda n, x: jnp.where(n > 0, n, np.iinfo(np.int64).max).min(),
        lambda n, x: jnp.where(n > 0, n, 2**40).min() > 0,
        lambda n, x: jax.nn.softmax(jnp.where(n > 0, x, -1e300)),
        lambda n, x: jax.nn.softmax(x + (n == 0) * np.finfo(np.float64).min),
    ],
)
def test_a_constant_that_only_fills_becomes_the_limit_of_the_narrow_type(use):
    exported = toy_steps.from_jax(lambda state, *given: (state, use(*given)), {}, np.array([2, 0, 1]), np.arange(3.0))
    assert trainhlo.verify(exported.narrowed())
