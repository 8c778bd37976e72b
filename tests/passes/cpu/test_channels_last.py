"""Moving the channels last changes no result, and leaves no transposes between convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toy_steps import count_ops, integers, portable, rewritten, run_untuned

from trainhlo.passes.cpu.channels_last import move_channels_last
from trainhlo.passes.inline import inline_calls
from trainhlo.run.xla.executable import XlaExecutable


def max_pool(x, window):
    return lax.reduce_window(x, -np.inf, lax.max, window, window, [(0, 0), (0, 0), (1, 0), (0, 1)])


def pooling_gradient(x, window):
    return jax.grad(lambda x: max_pool(x, window).sum())(x)


def first_largest(y):
    def larger(a, b):
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    return sum(lax.reduce((y, lax.broadcasted_iota(y.dtype, y.shape, 2)), (-np.inf, 0.0), larger, (2,)))


# Functions of a map of shape (2, 4, 6, 4), so that an axis mistaken for another of its size still gives a valid module.
AFTER_A_CONVOLUTION = {
    "elementwise": lambda y: lax.select(y > 0, y * y, lax.clamp(-2.0, y, 1.0)),
    "with_another_tensor": lambda y: y + jnp.arange(y.size, dtype=y.dtype).reshape(y.shape),
    "with_its_own_transpose": lambda y: y + y.transpose(0, 3, 2, 1),
    "pad": lambda y: lax.pad(y, 7.0, [(0, 1, 0), (2, 0, 1), (-1, 3, 0), (0, 0, 2)]),
    "slice": lambda y: lax.slice(y, (1, 1, 0, 0), (2, 4, 5, 3), (1, 2, 3, 1)),
    "concatenate_channels": lambda y: lax.concatenate([y, -y[:, :3]], 1),
    "concatenate_rows": lambda y: lax.concatenate([y, -y], 2),
    "stack": lambda y: jnp.stack([y, -y]).max(0),
    "sum_channels": lambda y: y.sum(1),
    "sum_batch": lambda y: y.sum(0),
    "sum_rows": lambda y: y.sum(2),
    "statistics": lambda y: y - y.max((0, 2, 3), keepdims=True),
    "gate": lambda y: y * y.sum((2, 3), keepdims=True),
    "two_results": first_largest,
    "broadcast_out_of_order": lambda y: lax.broadcast_in_dim(y.sum(2), (2, 4, 3, 4), (0, 3, 1)),
    "merge_space": lambda y: -y.reshape(2, 4, 24),
    "split_space": lambda y: -y.reshape(1, 2, 4, 3, 2, 4),
    "split_channels": lambda y: -y.reshape(2, 2, 2, 24),
    "same_size_elsewhere": lambda y: -y.reshape(4, 2, 4, 6),
    "flatten": lambda y: -y.reshape(2, -1),
    "pool": lambda y: max_pool(y, (1, 1, 2, 3)),
    "pool_gradient": lambda y: pooling_gradient(y, (1, 1, 2, 3)),
    "pool_channels_gradient": lambda y: pooling_gradient(y, (1, 2, 2, 1)),
    "loop": lambda y: lax.fori_loop(0, 2, lambda _, total: total + y, y),
}


def alone(bytecode, *arrays):
    return run_untuned(rewritten(bytecode, inline_calls, move_channels_last), *arrays)


def in_the_cpu_runner(bytecode, *arrays):
    return XlaExecutable(bytecode)(*arrays)


@pytest.mark.parametrize("run_moved", [alone, in_the_cpu_runner])
def test_ops_after_a_convolution_give_the_same_results(run_moved):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 5, 6, 4), integers(rng, 4, 5, 3, 3)

    def run(x, w):
        y = lax.conv(x, w, (1, 1), "SAME")
        return [each(y) for each in AFTER_A_CONVOLUTION.values()]

    results = zip(AFTER_A_CONVOLUTION, run_moved(portable(run, x, w), x, w), jax.jit(run)(x, w), strict=True)
    assert [name for name, got, wanted in results if not np.array_equal(got, wanted)] == []


def test_maps_stay_channels_last_between_convolutions():
    def run(x, w):
        for _ in range(3):
            y = lax.conv(x, w, (1, 1), "SAME")
            x = x + max_pool(lax.max(y - y.sum((0, 2, 3), keepdims=True), 0.0), (1, 1, 1, 1))[:, :, 1:, :-1]
        return x

    bytecode = portable(run, np.ones((2, 8, 6, 6), np.float32), np.ones((8, 8, 3, 3), np.float32))
    assert count_ops(rewritten(bytecode, move_channels_last), "transpose") == 2  # on the way in, and on the way out
