"""Keep GELU, LayerNorm and attention whole in a ViT's training step, and swap in kernels of your own.

Run: python examples/composites.py
"""

import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import torch
from jax.scipy.special import ndtr
from torch import nn
from torchvision.models import VisionTransformer

import trainhlo

torch.manual_seed(0)
model = VisionTransformer(16, 4, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32, num_classes=10)
nn.init.normal_(model.heads.head.weight, std=0.1)  # it starts at zero, which would hide every other gradient
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step_fn(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


composites = {
    nn.GELU: trainhlo.Composite("my.gelu", {"approximate": lambda module: module.approximate}),
    **trainhlo.standard_composites("layer_norm", "attention"),
}
exported = trainhlo.export(step_fn, (torch.randn(4, 3, 16, 16), torch.randint(10, (4,))), composites=composites)
for name, count in Counter(re.findall(r'stablehlo\.composite "([^"]+)"', exported.mlir_module())).items():
    print(f"{count} x {name}")


def gelu(x: jax.Array, *, approximate: str) -> jax.Array:
    return x * ndtr(x)


# A backward takes the forward's operands, then the gradients of its results.
def gelu_backward(x: jax.Array, grad: jax.Array, *, approximate: str, grad_operands: list[int]) -> jax.Array:
    return grad * (ndtr(x) + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def gelu_backward_with_a_bug(x: jax.Array, grad: jax.Array, **_: object) -> jax.Array:
    return grad * ndtr(x)


print(trainhlo.verify(exported, kernels={"my.gelu": gelu, "my.gelu_backward": gelu_backward}))
try:
    trainhlo.verify(exported, kernels={"my.gelu_backward": gelu_backward_with_a_bug})
except trainhlo.VerificationError as error:
    print(f"\nThe kernel with a bug is caught: {error}")
