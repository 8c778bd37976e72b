"""Barriers stand after the values that a compiler should keep in memory, and change no result."""

import jax.numpy as jnp
import numpy as np
import pytest
from toy_steps import integers, portable, rewritten, run_untuned

from trainhlo.hlo import ir
from trainhlo.passes.fusion import compute_once, limit_fused_reads, separate_concatenated_parts


def kept(bytecode):
    with ir.opened(bytecode) as module:
        barriers = [op for op in ir.walk(module) if op.name == "stablehlo.optimization_barrier"]
        return [ir.producer(op.operands[0]).removeprefix("stablehlo.") for op in barriers]


@pytest.mark.parametrize(("side", "expected"), [(64, ["multiply"]), (8, [])])
def test_a_large_value_that_a_product_and_another_op_read_is_kept(side, expected):
    def run(x):
        shared, read_once = x * x, x - 1
        return shared @ x, shared + read_once

    x = integers(np.random.default_rng(0), side, side)
    bytecode = rewritten(portable(run, x), compute_once)
    assert kept(bytecode) == expected
    np.testing.assert_array_equal(run_untuned(bytecode, x), run(x))


@pytest.mark.parametrize(("parts", "barriers"), [(9, 9), (8, 0)])
def test_each_part_of_a_long_concatenation_is_kept(parts, barriers):
    def run(x):
        return jnp.concatenate([(x + i).sum()[None] for i in range(parts)])

    x = np.ones(3, np.float32)
    bytecode = rewritten(portable(run, x), separate_concatenated_parts)
    assert kept(bytecode) == ["reduce"] * barriers
    np.testing.assert_array_equal(run_untuned(bytecode, x), [run(x)])


@pytest.mark.parametrize(("terms", "barriers"), [(14, 0), (15, 1), (40, 2)])
def test_a_sum_of_many_tensors_is_cut_into_pieces(terms, barriers):
    def run(*arrays):
        return sum(2 * x for x in arrays)

    arrays = list(integers(np.random.default_rng(0), terms, 3))
    bytecode = rewritten(portable(run, *arrays), limit_fused_reads)
    assert kept(bytecode) == ["add"] * barriers
    np.testing.assert_array_equal(run_untuned(bytecode, *arrays), [run(*arrays)])
