"""A user's JAX function takes a composite's place, and `verify` judges it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps

import trainhlo
from trainhlo.tools.verification import compare


@pytest.fixture(scope="module")
def with_composites():
    @functools.partial(jax.lax.composite, name="my.scale")
    def scale(x, *, factor, mode, twice, axes):
        return x * factor, x.sum()

    @functools.partial(jax.lax.composite, name="my.block")
    def block(x):
        return scale(x, factor=3.0, mode='say "a"', twice=True, axes=(0, 1))[0] + 1

    def fn(state):
        w, total = scale(block(state["w"]), factor=0.5, mode="b", twice=False, axes=(2,))
        return {"w": w}, total

    return toy_steps.from_jax(fn, {"w": np.float32([1, 2, 3])})


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_a_kernel_gets_the_attributes_and_is_judged(with_composites, runtime):
    seen = []

    def kernel(x, factor, **attributes):
        seen.append(attributes)
        return x * factor, jnp.sum(x)

    trainhlo.verify(with_composites, runtime, kernels={"my.scale": kernel})
    assert sorted(seen, key=lambda attributes: attributes["twice"]) == [
        {"mode": "b", "twice": False, "axes": [2]},
        {"mode": 'say "a"', "twice": True, "axes": [0, 1]},
    ]
    with pytest.raises(trainhlo.VerificationError, match="w is off by"):
        trainhlo.verify(with_composites, runtime, kernels={"my.block": lambda x: x * 3})


def test_a_kernel_may_call_a_library(with_composites):
    def by_lapack(x):
        return jnp.linalg.solve(jnp.eye(3) / 3, x) + 1

    assert trainhlo.verify(with_composites, kernels={"my.block": by_lapack}).comparisons


def test_a_kernel_may_hold_a_table(with_composites):
    table = np.arange(1000, dtype=np.float32) * 3 + 1
    assert (
        compare(with_composites, "xla", kernels={"my.block": lambda x: jnp.take(table, x.astype(int))})
        .comparisons[0]
        .error
        == 0
    )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x[:2], r"returns \(float32\[2\]\) for \(float32\[3\]\), but the composite returns \(float32\[3\]\)"),
        (lambda x: x.astype(jnp.float16), r"returns \(float16\[3\]\)"),
        (lambda x: (x, x), r"returns \(float32\[3\], float32\[3\]\)"),
        (lambda x, y: x, r"my.block fails on \(float32\[3\]\): TypeError"),
        (lambda x: jax.pure_callback(np.abs, x, x), "cannot call back into Python"),
    ],
)
def test_a_kernel_of_the_wrong_shape_is_refused(with_composites, kernel, message):
    with pytest.raises(trainhlo.CompileError, match=message):
        with_composites.compile(kernels={"my.block": kernel})
