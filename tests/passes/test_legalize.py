"""Ops that a runtime rejects are written in other ops, with the same results."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from toy_steps import count_ops, integers, portable, rewritten, run_untuned

from trainhlo.hlo import ir
from trainhlo.passes.legalize import expand_max_pool_gradients, put_batch_first, return_readable_types


def test_the_gradient_of_max_pooling_needs_no_select_and_scatter():
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), [(1, 1), (0, 1)])

    gradient, x = jax.grad(lambda x: (pool(x) ** 2).sum()), integers(np.random.default_rng(0), 6, 3)
    bytecode = portable(gradient, x)
    expanded = rewritten(bytecode, expand_max_pool_gradients)
    assert [count_ops(each, "select_and_scatter") for each in (bytecode, expanded)] == [1, 0]
    np.testing.assert_array_equal(run_untuned(expanded, x), [gradient(x)])


def test_a_convolution_gives_its_batch_first():
    def run(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NCW", "OIW", "CWN"))

    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 3, 5), integers(rng, 4, 3, 3)
    bytecode = rewritten(portable(run, x, w), put_batch_first)
    with ir.opened(bytecode) as module:
        assert [op.result.type.shape for op in ir.walk(module) if op.name == "stablehlo.convolution"] == [[2, 4, 5]]
    np.testing.assert_array_equal(run_untuned(bytecode, x, w), [run(x, w)])


def test_bfloat16_and_complex_results_come_as_float32():
    x = np.complex64([1 + 2j])
    bytecode = rewritten(portable(lambda x: (x, x.real.astype(jnp.bfloat16)), x), return_readable_types)
    assert [(each.dtype, each.item()) for each in run_untuned(bytecode, x)] == [("f4", 1), ("f4", 2), ("f4", 1)]
