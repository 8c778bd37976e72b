"""`simplify` removes ops and changes no bit of a result."""

import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from jax import lax

from trainhlo.hlo import ir
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.simplify import simplify

EDGES = np.float32([[0.0, -0.0, np.nan], [np.inf, -1.5, 3]])


def ops_after(fn, *arrays):
    before = toy_steps.portable(fn, *arrays)
    after = toy_steps.rewritten(before, inline_calls, simplify)
    for got, want in zip(*(toy_steps.run_untuned(each, *arrays) for each in (after, before)), strict=True):
        assert got.shape == want.shape and got.tobytes() == want.tobytes()
    with ir.opened(after) as module:
        return [op.name.removeprefix("stablehlo.") for op in ir.walk(module) if op.name not in ir.STRUCTURE]


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lambda x: (x * 1 - 0) / 1 + -0.0, []),
        (lambda x: x + 0, ["constant", "broadcast_in_dim", "add"]),
        (lambda x: x * (jnp.full((3, 2), 3.0).T - 2), []),
        (lambda x: jnp.where(jnp.ones((2, 3), int) > 0, x, -x), []),
        (lambda x: x.reshape(6).reshape(1, 6).reshape(3, 2), ["reshape"]),
        (lambda x: x.T.T, []),
        (lambda x: jnp.sin(x) + jnp.sin(x), ["sine", "add"]),
        (lambda x: (x > 0) & True | False, ["constant", "broadcast_in_dim", "compare"]),
        (lambda x: jnp.broadcast_to(x[:, None], (4, 2, 5, 3)), ["broadcast_in_dim"]),
        (lambda x: jnp.isfinite(x) @ jnp.isfinite(x).T, ["is_finite", "dot_general"]),
    ],
)
def test_what_is_left(fn, left):
    assert ops_after(fn, EDGES) == left


def test_a_complex_constant_is_left_alone():
    with ir.opened(
        toy_steps.rewritten(toy_steps.portable(lambda x: x * (1 + 2j), EDGES), inline_calls, simplify)
    ) as module:
        assert "stablehlo.multiply" in [op.name for op in ir.walk(module)]


def test_a_region_keeps_its_own_constants():
    def fn(x):
        return lax.reduce(x * 2, 0.0, lambda a, b: jnp.maximum(a, b * 2 / 2), (0,))

    with ir.opened(toy_steps.rewritten(toy_steps.portable(fn, EDGES), inline_calls, simplify)) as module:
        (reduce,) = (op for op in ir.walk(module) if op.name == "stablehlo.reduce")
        assert "stablehlo.constant" in [op.name for op in ir.operations(reduce)]


def test_random_chains_of_views():
    rng = np.random.default_rng(0)

    def chain(x):
        for kind in rng.integers(4, size=5):
            if kind == 0:
                x = x.transpose(rng.permutation(x.ndim))
            elif kind == 1:
                x = lax.reshape(x, tuple(rng.permutation([*x.shape, 1]).tolist()))
            elif kind == 2:
                x = lax.reshape(x, tuple(size for size in x.shape if size > 1))
            else:
                at = int(rng.integers(x.ndim + 1))
                shape = [size if size > 1 else int(rng.integers(1, 3)) for size in (*x.shape[:at], 1, *x.shape[at:])]
                x = lax.broadcast_in_dim(x, shape, [axis + (axis >= at) for axis in range(x.ndim)])
        return x

    assert (
        len(ops_after(lambda x: [chain(x) for _ in range(150)], np.arange(6, dtype=np.int32).reshape(2, 1, 3)))
        < 150 * 3
    )
