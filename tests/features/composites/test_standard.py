"""The composites that are marked by name: flash attention, dropout, random bits, embedding and clipping."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, assert_trains_like_eager, mlp, supervised
from torch import nn
from torch.nn.utils import clip_grad_norm_

import trainhlo
from trainhlo.aten.randomness import threefry
from trainhlo.tools.inspection import summarize

attend = F.scaled_dot_product_attention


def forms(exported, name):
    return [form for form in summarize(exported)["composites"] if form["name"] == f"trainhlo.{name}"]


def checked(setup, *names):
    exported = setup.export(composites=trainhlo.standard_composites(*names))
    trainhlo.verify(exported)
    return exported


class Attention(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.heads, self.bias = call, nn.Linear(3, 8 * 4), nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        query, key, value = self.heads(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        return self.call(query, key, value, self.bias, x[:, None, None, :, 0] > -0.5).float()


def repeated(heads):
    return heads[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, 6, 4)


def in_half(q, k, v, *_):
    with torch.autocast("cpu"):
        return attend(q, k.bfloat16(), v, is_causal=True, enable_gqa=True)


def reaching(ahead):
    return torch.arange(6) <= torch.arange(6)[:, None] + ahead[:, None, None, None]


CALLS = {
    "causal": (lambda q, k, v, *_: attend(q, k, v, is_causal=True, scale=0.25, enable_gqa=True), 3, "scale = 2.5"),
    "a causal tensor": (
        lambda q, k, v, *_: attend(q[:, :2].repeat(1, 2, 1, 1), repeated(k), repeated(v), torch.ones(6, 6).tril() > 0),
        3,
        "groups = 2 : i64, is_causal = true",
    ),
    "a causal tensor for each sample": (
        lambda q, k, v, *_: attend(q, k, v, reaching(torch.zeros(2)), enable_gqa=True),
        3,
        "is_causal = true",
    ),
    "causal for one sample only": (
        lambda q, k, v, *_: attend(q, k, v, reaching(torch.arange(2)), enable_gqa=True),
        4,
        "is_causal = false",
    ),
    "interleaved": (
        lambda q, k, v, *_: attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, dim=1)),
        3,
        "groups = 2",
    ),
    "detached heads": (lambda q, k, v, *_: attend(q, repeated(k).detach(), repeated(v)), 3, "groups = 1"),
    "one head for all": (lambda q, k, v, *_: attend(q, k[:1, :1], v[:1, :1]), 3, "groups = 4"),
    "padding and an empty row": (
        lambda q, k, v, _, mask: attend(q, k, v, mask & mask.mT, enable_gqa=True),
        4,
        "mask = true",
    ),
    "a trained bias": (lambda q, k, v, bias, _: attend(q, k, v, bias, enable_gqa=True), 4, "mask = true"),
    "dropout": (lambda q, k, v, *_: attend(q, k, v, None, 0.25, enable_gqa=True), 4, "dropout_p = 2.5"),
    "autocast": (in_half, 3, "is_causal = true"),
}


@pytest.mark.parametrize("name", CALLS)
def test_flash_attention(name):
    call, count, attribute = CALLS[name]
    exported = checked(supervised(Attention(call), shapes=((2, 6, 3), (2, 4, 6, 4))), "flash_attention")
    (forward,), (backward,) = forms(exported, "flash_attention"), forms(exported, "flash_attention_backward")
    assert len(forward["operands"]) == count and attribute in forward["attributes"]
    output, logsumexp = forward["results"]
    assert (
        logsumexp == "float32[2,4,6]" and len({each.split("[")[0] for each in (*forward["operands"][:3], output)}) == 1
    )
    assert backward["operands"] == (*forward["operands"][:3], output, logsumexp, output, *forward["operands"][3:])
    assert backward["results"] == forward["operands"][: 4 if name == "a trained bias" else 3]


def test_the_flash_backward_reads_the_forwards_logsumexp():
    def kernel(q, k, v, shift, **_):
        scores = jnp.where(np.tri(6, dtype=bool), q @ jnp.repeat(k, 2, 1).mT * 0.25, -np.inf)
        logsumexp = jnp.log(jnp.exp(scores).sum(-1))
        return jnp.exp(scores - logsumexp[..., None]) @ jnp.repeat(v, 2, 1), logsumexp + shift

    exported = checked(supervised(Attention(CALLS["causal"][0]), shapes=((2, 6, 3), (2, 4, 6, 4))), "flash_attention")
    trainhlo.verify(exported, kernels={"trainhlo.flash_attention": lambda *given, **_: kernel(*given, 0)})
    with pytest.raises(trainhlo.VerificationError):
        trainhlo.verify(exported, kernels={"trainhlo.flash_attention": lambda *given, **_: kernel(*given, 0.1)})


@pytest.mark.parametrize("names", [("random_bits",), ("dropout", "random_bits"), ("dropout",)])
def test_dropout_and_random_bits(names):
    setup = supervised(
        nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.Linear(4, 4), nn.Dropout(0.25, True), nn.Linear(4, 2))
    )
    exported = checked(setup, *names)
    if "dropout" in names:
        assert {form["operands"] for form in forms(exported, "dropout")} == {("float32[8,4]", "uint32[2]")}
        assert forms(exported, "dropout_backward")
    if "random_bits" in names:
        kernels = {
            "trainhlo.random_bits": lambda key, shape: threefry.uniform(jnp, key, tuple(shape)),
            "trainhlo.random_key": lambda rng, number: threefry.draw_key(jnp, rng, number),
        }
        trainhlo.verify(exported, kernels=kernels)
        assert exported.op_counts()["stablehlo.xor"] < 0.6 * setup.export(reference=False).op_counts()["stablehlo.xor"]


def test_embedding():
    table = nn.Embedding(5, 2, padding_idx=-1)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)

    def step(x, y):
        optimizer.zero_grad()
        F.mse_loss(table((x[:, 0].abs() * 3).long() % 5), y).backward()
        optimizer.step()

    (backward,) = forms(
        checked(Setup(step, {"table": table, "optimizer": optimizer}), "embedding"), "embedding_backward"
    )
    assert (
        backward["operands"] == ("int64[8]", "float32[5,2]", "float32[8,2]")
        and "padding_idx = 4" in backward["attributes"]
    )


@pytest.mark.parametrize("imported", [False, True])
def test_clipping_takes_the_gradients_and_gives_them_back(imported):
    def make():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            norm = (clip_grad_norm_ if imported else nn.utils.clip_grad_norm_)(model.parameters(), 0.125)
            optimizer.step()
            return norm

        return Setup(step, {"model": model, "optimizer": optimizer})

    exported = assert_trains_like_eager(make, export={"composites": trainhlo.standard_composites("clip_grad_norm")})
    (form,) = forms(exported, "clip_grad_norm")
    assert form["results"] == ("float32[]", *form["operands"]) and len(form["operands"]) == 4
    assert "max_norm = 1.25" in form["attributes"]


def test_they_are_marked_only_by_name_and_must_then_occur():
    assert len(trainhlo.standard_composites()) == 7
    for name in ("flash_attention", "dropout", "random_bits", "embedding", "clip_grad_norm"):
        with pytest.raises(trainhlo.ExportError, match=f"trainhlo.{name} matches nothing"):
            supervised(mlp()).export(composites=trainhlo.standard_composites(name))
    with pytest.raises(trainhlo.ExportError, match="name one of them"):
        trainhlo.standard_composites("attention", "flash_attention")
