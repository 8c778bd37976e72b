"""IREE gets these right only with the runner's passes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Call, mismatches
from torch import nn

import trainhlo


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def pool(*options):
    return Call(F.avg_pool1d, (floats(1, 3, 9), *options))


def pairwise(x):
    squares = x.square().sum(1)
    return squares[:, None] + squares[None] - 2 * x @ x.T


EDGES = torch.tensor(list(itertools.product([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, math.inf, math.nan], repeat=2)))
FLOAT64 = (torch.sin, torch.cos, torch.tanh, torch.expm1, lambda x: x.abs().log1p(), lambda x: x.detach() % 0.7)
CALLS = {
    "constant labels": [Call(lambda x: F.cross_entropy(x, torch.zeros(8, dtype=torch.long)), (floats(8, 3),))],
    "powers": [Call(lambda x: x**5, (floats(8),)), Call(torch.pow, tuple(EDGES.T.contiguous()))],
    "crossed sums": [Call(pairwise, (floats(40, 40),))],
    "poolings of one shape": [pool(3, 1, 1, True, False), pool(6, 3, 2, True, True)],
    "pads": [Call(F.ctc_loss, (floats(6, 2, 4), torch.tensor([[1, 2], [3, 1]]), [6, 6], [2, 2]))],
    "argmax of one": [Call(torch.min, (floats(), 0))],
    "tangent at a pole": [Call(torch.tan, (torch.tensor([1.5709, 4.7123]),))],
    "float64": [Call(function, (floats(20, dtype=torch.float64) * 30,)) for function in FLOAT64],
}


@pytest.mark.parametrize("name", CALLS)
def test_iree_matches_eager(name):
    assert mismatches(CALLS[name], "iree") == []


def test_the_default_attention_composite_compiles():
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(x).float().square().mean()
        return torch.autograd.grad(loss, layer.self_attn.in_proj_weight)

    exported = trainhlo.export(step, (floats(2, 16, 32).detach(),))
    assert "trainhlo.attention" in exported.mlir_module()
    trainhlo.verify(exported, "iree")
