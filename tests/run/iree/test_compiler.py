"""Forms that IREE rejects or gets wrong as they stand, and that its runner gets round."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
import toy_steps
from against_eager import Call, mismatches

import trainhlo
from trainhlo.run.iree.compiler import compile_vmfb
from trainhlo.run.iree.executable import IreeExecutable


def test_gradient_clipping_stacks_more_norms_than_a_dispatch_binds():
    def fn(state):
        norms = [jnp.sqrt(jnp.sum(x * x)) for x in state.values()]
        return state, jnp.linalg.norm(jnp.stack(norms))

    state = {f"gradient{i}": np.full(3, i, np.float32) for i in range(40)}
    assert trainhlo.verify(toy_steps.from_jax(fn, state, tolerance=1e-3), "iree").comparisons


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_sum_reads_more_tensors_than_a_dispatch_binds():
    def fn(state):
        return {}, (sum(state.values()), jnp.square(sum(x * x for x in state.values())).sum())

    arrays = {f"weight{i}": np.full(3, i, np.float32) for i in range(40)}
    assert trainhlo.verify(toy_steps.from_jax(lambda _, given: fn(given), {}, arrays), "iree").comparisons


def test_more_scalars_pass_between_two_dispatches_than_one_binds():
    def sums(x):
        terms = [(x * i).exp() for i in range(1, 45)]
        return sum(terms), sum(term * term for term in terms)

    assert mismatches([Call(sums, (torch.tensor(-0.5),))], "iree") == []


def test_a_kernel_matrix_is_factored_in_a_loop_between_other_work():
    def likelihood(z, y):
        kernel = (-(z[:, None] - z).square().sum(-1)).exp() + torch.eye(len(z))
        return torch.linalg.solve_triangular(torch.linalg.cholesky(kernel), y, upper=False), torch.logdet(kernel)

    torch.manual_seed(0)
    assert mismatches([Call(likelihood, (floats(8, 2), floats(8, 1)))], "iree") == []


def test_products_over_an_empty_axis_are_zero():
    calls = [
        Call(torch.addmm, (floats(4), floats(3, 0), floats(0, 4))),
        Call(F.linear, (floats(2, 0, 6), floats(4, 6), floats(4))),
        Call(F.conv1d, (floats(0, 2, 4), floats(3, 2, 2))),
        Call(lambda x: (x.prod(1), F.pad(x, (1, 1), value=2.0)), (floats(3, 0),)),
    ]
    assert mismatches(calls, "iree") == []


def test_float64_functions_link_and_are_exact_to_the_last_digits():
    def functions(xp, x):
        return xp.stack([xp.tanh(x), xp.sin(x), xp.cos(x), xp.tan(x)]), xp.arctan2(x[:, None], x)

    x = np.array([-20.5, -1, -0.0, 0, 1e-30, 0.3, 1, 2.5, 1e3])
    exported = toy_steps.from_jax(lambda state, x: (state, functions(jnp, x)), {}, x)
    for got, want in zip(exported.compile("iree")({}, x)[1], functions(np, x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-14)


def test_a_grouped_convolution_whose_stride_leaves_a_row_over():
    options = {"stride": 2, "dilation": 2, "groups": 2}
    assert mismatches([Call(F.conv2d, (floats(1, 4, 32, 32), floats(2, 2, 1, 1)), options)], "iree") == []


def test_an_index_into_a_slice_that_is_one_wide():
    assert mismatches([Call(lambda x, rows: x[rows, None, 0], (floats(4, 3), torch.tensor([1, 2])))], "iree") == []


def test_booleans_and_bytes_keep_their_values_in_a_product():
    def products(pixels, weight):
        return pixels.float() @ weight, weight.T @ (pixels > 100).float().T

    pixels = torch.tensor([[0, 127, 128], [255, 1, 200]], dtype=torch.uint8)
    assert mismatches([Call(products, (pixels, floats(3, 2)))], "iree") == []


def test_a_long_sum_keeps_its_small_terms():
    x = np.ones((4096, 2), np.float32)
    x[:16] = 2**26
    exported = toy_steps.from_jax(lambda state, x: (state, x.sum(0)), {}, x)
    np.testing.assert_allclose(exported.compile("iree")({}, x)[1], [2**30 + 4080] * 2, rtol=2**-23)


def test_the_gradient_of_max_pooling_goes_to_the_first_of_equal_values():
    def pool(x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 2), (1, 2, 1), [(0, 0), (1, 1), (0, 1)])

    x = np.random.default_rng(0).integers(-3, 0, (2, 6, 3)).astype(np.float32)
    exported = toy_steps.from_jax(lambda state, x: (state, jax.grad(lambda x: (pool(x) ** 2).sum())(x)), {}, x)
    assert "stablehlo.select_and_scatter" in exported.op_counts()
    assert trainhlo.verify(exported, "iree").comparisons


def test_half_precision_convolutions_compile_as_products():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 8, 1)).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step_fn(x):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()

    exported = trainhlo.export(step_fn, (torch.randn(2, 3, 16, 16).bfloat16(),))
    assert trainhlo.verify(exported, "iree").comparisons


def test_a_module_takes_nothing_from_the_pool_that_leaks():
    def step(x):
        x = jax.lax.optimization_barrier(x @ x) + x
        return jax.lax.while_loop(lambda x: x.sum() < 1e4, lambda x: x @ x + 1, x)

    x = np.eye(8, dtype=np.float32)
    bytecode = toy_steps.portable(step, x)
    assert b"device.queue.alloca" not in compile_vmfb(bytecode, "llvm-cpu")
    assert b"device.queue.execute" in compile_vmfb(bytecode, "llvm-cpu")
    np.testing.assert_allclose(IreeExecutable(bytecode)(x)[0], step(x))


def test_an_output_that_is_kept_does_not_keep_the_state():
    exported = toy_steps.regression()
    _, loss = exported.compile("iree")(exported.initial_state, *toy_steps.regression_batch())
    assert isinstance(loss, np.ndarray) and loss.flags.owndata
