"""The CPU runner's rewrites change no result, and have the effects that they exist for."""

import os
import platform
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from jax import lax
from toy_steps import portable

from trainhlo.hlo import ir
from trainhlo.passes.channels_last import move_channels_last
from trainhlo.passes.views import shorten_views
from trainhlo.run.xla import cpu, malloc
from trainhlo.run.xla.executable import XlaExecutable


def integers(rng, *shape):
    """Small integers make every order of summation exact."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def transposes(bytecode):
    with ir.opened(bytecode) as module:
        ir.erase_unused(ir.functions(module)["main"])
        ir.run_passes(module, "cse")
        return sum(op.name == "stablehlo.transpose" for op in ir.walk(module))


def rewritten(bytecode, *passes):
    with ir.opened(bytecode) as module:
        for each in passes:
            each(ir.functions(module)["main"])
        assert module.operation.verify()
        return ir.serialize(module)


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


def test_ops_after_a_convolution_give_the_same_results():
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 5, 6, 4), integers(rng, 4, 5, 3, 3)

    def run(x, w):
        y = lax.conv(x, w, (1, 1), "SAME")
        return [each(y) for each in AFTER_A_CONVOLUTION.values()]

    results = zip(AFTER_A_CONVOLUTION, XlaExecutable(portable(run, x, w))(x, w), jax.jit(run)(x, w), strict=True)
    assert [name for name, got, wanted in results if not np.array_equal(got, wanted)] == []


def test_maps_stay_channels_last_between_convolutions():
    def run(x, w):
        for _ in range(3):
            y = lax.conv(x, w, (1, 1), "SAME")
            x = x + max_pool(lax.max(y - y.sum((0, 2, 3), keepdims=True), 0.0), (1, 1, 1, 1))[:, :, 1:, :-1]
        return x

    bytecode = portable(run, np.ones((2, 8, 6, 6), np.float32), np.ones((8, 8, 3, 3), np.float32))
    assert transposes(rewritten(bytecode, move_channels_last)) == 2  # on the way in, and on the way out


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

    np.testing.assert_equal(jax.device_get(XlaExecutable(portable(run, x))(x)), jax.device_get(jax.jit(run)(x)))


def test_transposes_cancel_across_reshapes():
    def there_and_back(x):
        return x.transpose(1, 2, 0).reshape(1, 12, 2).swapaxes(1, 2).reshape(6, 4)

    bytecode = portable(there_and_back, np.ones((2, 3, 4), np.float32))
    assert (transposes(bytecode), transposes(rewritten(bytecode, shorten_views))) == (2, 0)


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
    np.testing.assert_equal(jax.device_get(XlaExecutable(bytecode)(x, labels)), jax.device_get(jax.jit(run)(x, labels)))
    with ir.opened(cpu.tune_for_cpu(bytecode)) as module:
        assert sum(op.name == "stablehlo.gather" for op in ir.walk(module)) == 1


def test_a_donated_weight_is_updated_without_a_copy():
    def step(weight, momentum, x, grad):
        momentum = 0.9 * momentum + grad.T @ x
        return weight - 0.1 * momentum, momentum, grad @ weight

    arrays = [np.ones(shape, np.float32) for shape in ((128, 256), (128, 256), (64, 256), (64, 128))]
    with ir.opened(jax.jit(step, donate_argnums=(0, 1)).lower(*arrays).as_text()) as module:
        executable = XlaExecutable(ir.serialize(module))
    assert not re.search(r"f32\[128,256\]\S* copy\(", executable.compiled.as_text())


def test_a_table_of_sines_is_computed_once_for_all_rows():
    def rotate(x, angles):
        return x * jnp.sin(angles) + x[::-1] * jnp.cos(angles)

    arrays = np.ones((32, 16, 8), np.float32), np.ones((16, 8), np.float32)
    bytecode = portable(rotate, *arrays)
    with ir.opened(cpu.tune_for_cpu(bytecode)) as module:
        kept = [ir.producer(op.operands[0]) for op in ir.walk(module) if op.name.endswith("barrier")]
    assert kept == ["stablehlo.sine", "stablehlo.cosine"]
    executable = XlaExecutable(bytecode)
    np.testing.assert_allclose(executable(*arrays)[0], rotate(*arrays), rtol=1e-6)
    kernels = re.findall(r"(?ms)^%\S+ \(.*?^\}", executable.compiled.as_text().partition("\nENTRY")[0])
    with_sines = [kernel for kernel in kernels if "sine(" in kernel]
    assert with_sines and not any("f32[32,16,8]" in kernel for kernel in with_sines)


def test_an_xla_without_our_options_still_compiles(monkeypatch):
    monkeypatch.setitem(cpu.COMPILER_OPTIONS, "xla_option_of_the_past", True)
    assert XlaExecutable(portable(jnp.negative, np.float32(1)))(np.array(3, np.float32)) == [-3]


COUNT_FAULTS = """
import resource, statistics, jax, numpy as np
from toy_steps import portable
from trainhlo.run.xla.executable import XlaExecutable

def step(x, w):
    layers = [x]
    for _ in range(24):  # 4 MiB each
        layers.append(layers[-1] @ w)
    return sum(layer.T @ layers[-1] for layer in layers)

arrays = jax.device_put((np.ones((1 << 16, 16), np.float32), np.eye(16, dtype=np.float32)))
executable, faults = XlaExecutable(portable(step, *arrays)), []
for _ in range(15):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    jax.block_until_ready(executable(*arrays))
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(statistics.median(faults) * resource.getpagesize() / executable.compiled.memory_analysis().temp_size_in_bytes)
"""


def count_faults(**settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | settings
    command = [sys.executable, "-W", "error::UserWarning", "-c", COUNT_FAULTS]
    return float(subprocess.check_output(command, env=environment, cwd=os.path.dirname(toy_steps.__file__)))


def test_a_step_with_much_scratch_memory_is_cached(tmp_path):
    count_faults(JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert list(tmp_path.glob("jit_train_step-*"))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
def test_scratch_memory_is_not_mapped_anew_at_each_step():
    assert count_faults() < 0.1  # as a share of its pages


@pytest.mark.parametrize("name", ["TRAINHLO_TUNE_MALLOC", "MALLOC_TOP_PAD_"])
def test_malloc_is_left_alone_when_the_user_says_so(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    monkeypatch.setattr(malloc.ctypes, "CDLL", lambda _: pytest.fail("malloc was tuned"))
    malloc.keep_scratch(100 << 20)
