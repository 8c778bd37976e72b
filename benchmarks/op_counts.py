"""The ops in the benchmark's Llama step, beside those of the same step written in JAX, and what metadata adds.

Run: python benchmarks/op_counts.py

JAX's step is lowered as JAX leaves it, with its calls inlined, so that both count each op where it runs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from work import WORK, make_step

import trainhlo
from trainhlo.hlo import ir
from trainhlo.passes.inline import inline_calls

Weights = dict[str, jax.Array]


def llama_loss(weights: Weights, ids: jax.Array, targets: jax.Array, config: Any) -> jax.Array:
    (rows, length), size = ids.shape, config.hidden_size // config.num_attention_heads
    angles = jnp.arange(length)[:, None, None] * 10000 ** (-jnp.arange(0, size, 2) / size)
    cosine, sine = (jnp.concatenate([f(angles)] * 2, -1) for f in (jnp.cos, jnp.sin))

    def linear(x: jax.Array, name: str) -> jax.Array:
        return jnp.einsum("...i,oi->...o", x, weights[name])

    def norm(x: jax.Array, name: str) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps) * weights[name]

    def rotated(x: jax.Array) -> jax.Array:
        return x * cosine + jnp.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1) * sine

    x = weights["embed_tokens"][ids]
    for i in range(config.num_hidden_layers):
        normed = norm(x, f"layers.{i}.input_layernorm")
        q, k, v = (linear(normed, f"layers.{i}.self_attn.{n}_proj").reshape(rows, length, -1, size) for n in "qkv")
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear(attended.reshape(x.shape), f"layers.{i}.self_attn.o_proj")
        normed = norm(x, f"layers.{i}.post_attention_layernorm")
        gate, up = (linear(normed, f"layers.{i}.mlp.{n}_proj") for n in ("gate", "up"))
        x += linear(jax.nn.silu(gate) * up, f"layers.{i}.mlp.down_proj")
    scores = jax.nn.log_softmax(linear(norm(x, "norm"), "lm_head").reshape(rows * length, -1))
    return -jnp.take_along_axis(scores, targets[:, None], 1).mean()


def ops_in_jax(weights: dict[str, np.ndarray], batch: list[np.ndarray], config: Any) -> int:
    def step(weights: Weights, means: Weights, squares: Weights, count: jax.Array, *batch: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(llama_loss)(weights, *batch, config)
        count += 1
        means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)
        first, second = 1 - 0.9**count, 1 - 0.999**count
        moves = jax.tree.map(lambda mean, square: mean / first / (jnp.sqrt(square / second) + 1e-8), means, squares)
        return jax.tree.map(lambda w, move: w - 1e-3 * (move + 0.01 * w), weights, moves), means, squares, count, loss

    with ir.opened(jax.jit(step).lower(weights, weights, weights, 0.0, *batch).as_text()) as module:
        return sum(op.name not in ir.STRUCTURE for op in ir.walk(inline_calls(module)))


if __name__ == "__main__":
    work = WORK["cpu"]["llama"]()
    step_fn = make_step(work.model, work.make_optimizer(work.model.parameters()), autocast=False)
    plain, located = (
        trainhlo.export(step_fn, work.batch, reference=False, export_node_metadata=x) for x in (False, True)
    )
    named = {
        k.removesuffix(".weight").replace("model.", ""): w.detach().numpy() for k, w in work.model.named_parameters()
    }
    config: Any = work.model.get_submodule("model").config
    ours, theirs = sum(plain.op_counts().values()), ops_in_jax(named, [x.numpy() for x in work.batch], config)
    print("| Ops | In JAX | Ratio | Module, kB | With metadata |\n|---|---|---|---|---|")
    sizes = len(plain.module), len(located.module)
    print(f"| {ours:,} | {theirs:,} | {ours / theirs:.2f} | {sizes[0] / 1e3:.0f} | {sizes[1] / sizes[0]:.1f} times |")
