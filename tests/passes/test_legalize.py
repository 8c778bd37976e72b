"""Ops that a runtime rejects are written in other ops, with the same results."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from toy_steps import count_ops, integers, portable, rewritten, run_untuned

from trainhlo.hlo import ir
from trainhlo.passes.legalize import (
    expand_max_pool_gradients,
    fold_empty_operands,
    put_batch_first,
    return_readable_types,
    trim_convolution_inputs,
)


def test_the_gradient_of_max_pooling_needs_no_select_and_scatter():
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), [(1, 1), (0, 1)])

    gradient, x = jax.grad(lambda x: (pool(x) ** 2).sum()), integers(np.random.default_rng(0), 6, 3)
    bytecode = portable(gradient, x)
    expanded = rewritten(bytecode, expand_max_pool_gradients)
    assert [count_ops(each, "select_and_scatter") for each in (bytecode, expanded)] == [1, 0]
    np.testing.assert_array_equal(run_untuned(expanded, x), [gradient(x)])


def test_nothing_is_computed_from_an_empty_tensor():
    def run(x):
        return x @ x.T, x.prod(1), lax.pad(x, 3.0, [(0, 0, 0), (1, 1, 0)]).T[0]

    x = np.zeros((2, 0), np.float32)
    bytecode = rewritten(portable(lambda x: jnp.vstack(run(x)), x), fold_empty_operands)
    assert [count_ops(bytecode, name) for name in ("dot_general", "reduce", "pad")] == [0, 0, 0]
    np.testing.assert_array_equal(run_untuned(bytecode, x)[0], [[0, 0], [0, 0], [1, 1], [3, 3]])


def test_a_convolution_is_given_only_the_rows_that_it_reads():
    def run(x, w):
        return lax.conv_general_dilated(x, w, (4,), [(1, 0)], lhs_dilation=(2,))

    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 3, 6), integers(rng, 4, 3, 2)
    bytecode = rewritten(portable(run, x, w), trim_convolution_inputs)
    with ir.opened(bytecode) as module:
        assert [op.operands[0].type.shape for op in ir.walk(module) if op.name.endswith("convolution")] == [[2, 3, 10]]
    np.testing.assert_array_equal(run_untuned(bytecode, x, w), [run(x, w)])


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
