"""A sum under a one-hot mask becomes a lookup, and nothing else does."""

import jax
import numpy as np
from jax import lax
from toy_steps import count_ops, integers, portable, rewritten, run_untuned

from trainhlo.passes.cpu.one_hot import look_up_one_hot_sums
from trainhlo.run.xla.cpu import tune_for_cpu


def test_only_one_hot_sums_become_lookups():
    rng, shape = np.random.default_rng(0), (16, 64, 64)
    x, labels = integers(rng, *shape), rng.integers(-3, 67, (16, 1, 64)).astype(np.int32)

    def masked_sum(x, labels, compare=lax.eq, along=1, otherwise=0.0, reducer=lax.add):
        mask = compare(lax.broadcasted_iota(np.int32, shape, along), lax.broadcast_in_dim(labels, shape, (0, 1, 2)))
        return lax.reduce(lax.select(mask, x, lax.full(shape, otherwise)), 0.0, reducer, (1,))

    def run(x, labels):
        changes = [{}, {"compare": lax.le}, {"along": 2}, {"otherwise": 1.0}, {"reducer": lax.max}]
        return [masked_sum(x, labels, **change) for change in changes] + [masked_sum(x, labels.swapaxes(1, 2))]

    bytecode = portable(run, x, labels)
    looked_up = rewritten(bytecode, look_up_one_hot_sums)
    np.testing.assert_equal(run_untuned(looked_up, x, labels), jax.device_get(jax.jit(run)(x, labels)))
    assert count_ops(looked_up, "gather") == count_ops(tune_for_cpu(bytecode), "gather") == 1
