"""Forms that IREE rejects or gets wrong as they stand, and that its runner gets round."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import toy_steps

import trainhlo


def test_gradient_clipping_stacks_more_norms_than_a_dispatch_binds():
    def fn(state):
        norms = [jnp.sqrt(jnp.sum(x * x)) for x in state.values()]
        return state, jnp.linalg.norm(jnp.stack(norms))

    state = {f"gradient{i}": np.full(3, i, np.float32) for i in range(40)}
    assert trainhlo.verify(toy_steps.from_jax(fn, state, tolerance=1e-3), "iree").comparisons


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
