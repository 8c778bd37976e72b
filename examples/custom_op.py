"""Export a model that uses an op of your own, by giving its forward and its backward as JAX functions.

Run: python examples/custom_op.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import trainhlo


# NumPy stands for any kernel that a tracer cannot look into.
@torch.library.custom_op("example::snake", mutates_args=())
def snake(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return x + torch.from_numpy(np.sin(frequency * x.numpy(force=True)) ** 2) / frequency


@torch.library.custom_op("example::snake_slope", mutates_args=())
def snake_slope(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return 1 + torch.from_numpy(np.sin(2 * frequency * x.numpy(force=True)))


def remember(ctx: Any, inputs: tuple[torch.Tensor, float], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.frequency = inputs[1]


def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    return grad * snake_slope(ctx.saved_tensors[0], ctx.frequency), None


snake.register_autograd(backward, setup_context=remember)
# Tracing runs on tensors without data, so it must be told the shape of each result.
for op in (snake, snake_slope):
    op.register_fake(lambda x, frequency: torch.empty_like(x))


def lower_snake(x: jax.Array, frequency: float) -> jax.Array:
    return x + jnp.sin(frequency * x) ** 2 / frequency


def lower_snake_slope(x: jax.Array, frequency: float) -> jax.Array:
    return 1 + jnp.sin(2 * frequency * x)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 32), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def step_fn(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model[1](snake(model[0](x), 2.0)), y)
    loss.backward()
    optimizer.step()
    return loss


x = torch.linspace(-3, 3, 64)[:, None]
batch = (x, (2 * x).sin())
try:
    trainhlo.export(step_fn, batch)
except trainhlo.ExportError as error:
    print(f"Without lowerings: {error}\n")

lowerings = {torch.ops.example.snake: lower_snake, torch.ops.example.snake_slope: lower_snake_slope}
exported = trainhlo.export(step_fn, batch, lowerings=lowerings)
# The reference comes from the real kernels, so this checks the two lowerings.
print(trainhlo.verify(exported))
step, state = exported.compile(), exported.initial_state
for index in range(101):
    state, loss = step(state, *batch)
    if index % 50 == 0:
        print(f"step {index}: loss {float(loss):.4f}")
