"""Chapter 3 of the tutorial: what an exporter of training steps does, in one file and without trainhlo.

Run: python examples/exporter_from_scratch.py

1. Write the step as a pure function: weights in, new weights out.
2. Trace it with make_fx. Autograd runs during the trace, so the backward becomes ordinary ops of the graph.
3. Walk the graph, calling a JAX function for each op. Tracing that walk gives StableHLO.

The library adds what this leaves out: steps that change models and optimizers in place, all the other ops,
and the refusal of steps that a trace would get wrong.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
names = [name for name, _ in model.named_parameters()]


def loss_fn(weights: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    error = torch.func.functional_call(model, dict(zip(names, weights, strict=True)), (x,)) - y
    return (error * error).sum() * (1 / len(y))


def train_step(x: torch.Tensor, y: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    gradients = torch.func.grad(loss_fn)(list(weights), x, y)
    # The loss is written out again for clarity. The compiler merges it with the forward inside `grad`.
    return loss_fn(list(weights), x, y), *(w - 0.1 * g for w, g in zip(weights, gradients, strict=True))


x = torch.randn(64, 2)
y = (x[:, :1] * x[:, 1:]).tanh()
weights = [parameter.detach() for parameter in model.parameters()]
graph = make_fx(train_step)(x, y, *weights).graph
print(*(node.target.overloadpacket.__name__ for node in graph.nodes if node.op == "call_function"))

# Each function takes its op's arguments, with JAX arrays for tensors.
LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b: a + b,
    aten.sub: lambda a, b: a - b,
    aten.mul: lambda a, b: a * b,
    aten.mm: lambda a, b: a @ b,
    aten.addmm: lambda bias, a, b: bias + a @ b,
    aten.t: lambda a: a.T,
    aten.tanh: jnp.tanh,
    aten.tanh_backward: lambda grad, output: grad * (1 - output * output),
    aten.sum: lambda a, dims=None, keepdim=False: a.sum(dims, keepdims=keepdim),
    aten.view: jnp.reshape,
    aten.expand: jnp.broadcast_to,
    aten.ones_like: lambda a, **_: jnp.ones_like(a),
    aten.detach: lambda a: a,
}


def interpret(graph: torch.fx.Graph, *arrays: jax.Array) -> Any:
    inputs = iter(arrays)
    values: dict[torch.fx.Node, Any] = {}
    for node in graph.nodes:
        args: Any
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda operand: values[operand])
        if node.op == "placeholder":
            values[node] = next(inputs)
        elif node.op == "output":
            return tuple(args[0])
        else:
            values[node] = LOWERINGS[node.target.overloadpacket](*args, **kwargs)
    raise ValueError("the graph has no output")


arrays = [tensor.numpy() for tensor in (x, y, *weights)]
exported = jax.export.export(jax.jit(lambda *arrays: interpret(graph, *arrays)))(*arrays)
print(f"{len(graph.nodes)} graph nodes became {exported.mlir_module().count('stablehlo.')} StableHLO ops")

# From here on only the StableHLO runs. Its first step must be PyTorch's.
step = jax.jit(exported.call)
for got, want in zip(step(*arrays), train_step(x, y, *weights), strict=True):
    np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-6)

batch, state = arrays[:2], arrays[2:]
for index in range(301):
    loss, *state = step(*batch, *state)
    if index % 100 == 0:
        print(f"step {index}: loss {float(loss):.4f}")
