"""Shortened chains of reshapes and transposes read the same elements."""

import jax
import numpy as np
from jax import lax
from toy_steps import count_ops, portable, rewritten, run_untuned

from trainhlo.passes.cpu.views import shorten_views


def random_views(rng):
    steps, shape = [], (2, 3, 4, 6)
    for _ in range(rng.integers(2, 7)):
        order = tuple(rng.permutation(len(shape)).tolist())
        if (kind := rng.integers(3)) == 0:
            steps.append(lambda x, order=order: lax.transpose(x, order))
            shape = tuple(shape[i] for i in order)
        elif kind == 1:
            shape = (*(shape[order.index(i)] for i in range(len(shape))), 1)
            steps.append(lambda x, order=order, shape=shape: lax.broadcast_in_dim(x, shape, order))
        else:
            factors = np.split(rng.permutation([2, 2, 2, 2, 3, 3]), np.sort(rng.integers(0, 7, rng.integers(4))))
            shape = tuple(int(each.prod()) for each in factors)
            steps.append(lambda x, shape=shape: lax.reshape(x, shape))
    return steps


def test_shortened_views_read_the_same_elements():
    rng = np.random.default_rng(0)
    chains, x = [random_views(rng) for _ in range(60)], np.arange(144, dtype=np.int32).reshape(2, 3, 4, 6)

    def run(x):
        results = []
        for chain in chains:
            results.append(x)
            for step in chain:
                results[-1] = step(results[-1])
        return results

    np.testing.assert_equal(run_untuned(rewritten(portable(run, x), shorten_views), x), jax.device_get(jax.jit(run)(x)))


def test_transposes_cancel_across_reshapes():
    def there_and_back(x):
        return x.transpose(1, 2, 0).reshape(1, 12, 2).swapaxes(1, 2).reshape(6, 4)

    bytecode = portable(there_and_back, np.ones((2, 3, 4), np.float32))
    assert [count_ops(each, "transpose") for each in (bytecode, rewritten(bytecode, shorten_views))] == [2, 0]
