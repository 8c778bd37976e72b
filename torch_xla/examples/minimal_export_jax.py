"""Print the StableHLO of a whole training step, through torchax, jax.grad and optax.

Run: python -m torch_xla.examples.minimal_export_jax > step.mlir

Good for reading, and for models as plain as this one. The optimizer is optax's, not yours, and @main takes the weights
sorted by name. BatchNorm's statistics would never move, dropout would repeat one mask, and max pooling has no gradient.
Nothing is compared with PyTorch. train_resnet_export_jax cures all that.
"""

import sys
from typing import Any
from unittest.mock import Mock

import jax
import optax
import torch
from torch import nn


def main() -> None:
    sys.modules.setdefault("torchax.checkpoint", Mock())  # unused here, and it imports flax, which torch_xla lacks
    import torchax

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    weights, forward = torchax.extract_jax(model)
    optimizer = optax.sgd(0.1)

    def compute_loss(weights: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(forward(weights, (x,)), y).mean()

    def step(weights: Any, slots: Any, x: jax.Array, y: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(compute_loss)(weights, x, y)
        updates, slots = optimizer.update(gradients, slots, weights)
        return optax.apply_updates(weights, updates), slots, loss

    x, y = torch.randn(4, 8).numpy(), torch.tensor([0, 1, 2, 0]).numpy()
    with jax.default_matmul_precision("highest"):  # or a TPU would multiply in bfloat16
        print(jax.jit(step).lower(weights, optimizer.init(weights), x, y).as_text())


if __name__ == "__main__":
    main()
