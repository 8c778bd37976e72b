"""Training steps with float8 in their matmuls, their weights and their optimizer's slots."""

import torch
from harness import supervised
from torch import nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantized(x, dtype, amax=None):
    """Return a tensor in float8, and the scale that brings it back."""
    largest = torch.finfo(dtype).max
    scale = largest / (x.abs().max() if amax is None else amax).float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def matmul(a, b, scale_a, scale_b, dtype):
    return torch._scaled_mm(a.contiguous(), b.t().contiguous().t(), scale_a, scale_b, out_dtype=dtype)


class Float8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, amax):
        (x8, scale_x), (weight8, scale_weight) = quantized(x, E4M3, amax), quantized(weight, E4M3)
        context.save_for_backward(x8, weight8, scale_x, scale_weight)
        return matmul(x8, weight8.t(), scale_x, scale_weight, x.dtype)

    @staticmethod
    def backward(context, grad):
        x8, weight8, scale_x, scale_weight = context.saved_tensors
        grad8, scale = quantized(grad, E5M2)
        of_x = matmul(grad8, weight8, scale, scale_weight, grad.dtype)
        return of_x, matmul(grad8.t(), x8, scale, scale_x, grad.dtype), None


class Float8Linear(nn.Linear):
    """With `is_delayed`, the input's scale comes from the calls before."""

    def __init__(self, inputs, outputs, is_delayed):
        super().__init__(inputs, outputs, bias=False)
        self.register_buffer("history", torch.full((4,), 3.0) if is_delayed else None)

    def forward(self, x):
        if self.history is None:
            return Float8Matmul.apply(x, self.weight, None)
        amax = self.history.max()
        self.history.copy_(torch.cat([x.detach().abs().max()[None], self.history[:-1]]))
        return Float8Matmul.apply(x, self.weight, amax)


class Adapted(nn.Module):
    """A frozen float8 weight with a power of two for each row, and a small trained one beside it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs).to(E4M3), requires_grad=False)
        self.register_buffer("scale", (torch.rand(outputs, 1) / inputs**0.5).to(torch.float8_e8m0fnu))
        self.register_buffer("last_input", torch.zeros(inputs, dtype=E5M2))
        self.adapter = nn.Sequential(nn.Linear(inputs, 4), nn.Linear(4, outputs))

    def forward(self, x):
        self.last_input.copy_(x[0])
        return x @ (self.weight.float() * self.scale.float()).t() + self.adapter(x)


class Float8Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                slots = self.state[weight]
                if not slots:
                    slots["momentum"] = torch.zeros_like(weight, dtype=E5M2)
                momentum = 0.9 * slots["momentum"].float() + weight.grad
                slots["momentum"].copy_(momentum)
                weight.sub_(momentum * group["lr"])


def in_matmuls(is_delayed=False, width=32, rows=16, depth=2):
    layers = [layer for _ in range(depth) for layer in (Float8Linear(width, width, is_delayed), nn.ReLU())]
    return supervised(nn.Sequential(*layers[:-1]), shapes=((rows, width),) * 2)


def in_state(width=16, rows=8):
    model = Adapted(width, width)
    return supervised(model, Float8Momentum(model.parameters(), lr=0.1), shapes=((rows, width),) * 2)
