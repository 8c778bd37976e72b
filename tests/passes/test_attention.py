"""The swap of attention for a flash kernel, run on the CPU. JAX's own attention stands in for cuDNN's."""

import functools

import jax
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, seeded
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from toy_steps import rewritten

import trainhlo
from trainhlo.hlo import ir
from trainhlo.passes import attention
from trainhlo.run.xla import executable, gpu

PADDED = torch.arange(6) < torch.tensor([6, 3]).view(2, 1, 1, 1)
SUITED = {
    "causal": {"is_causal": True},
    "padded": {"attn_mask": PADDED, "scale": 0.2},
    "a_query_sees_nothing": {"attn_mask": torch.ones(6, 6, dtype=torch.bool).tril(-1)},
    "grouped_query": {"is_causal": True, "enable_gqa": True},
}
UNSUITED = {"dropout": {"dropout_p": 0.5}, "additive_mask": {"attn_mask": torch.eye(6)}}


def attending(options, autocast=True, wrap=lambda attend, *qkv: attend(*qkv)):
    heads = [4, 2, 2] if options.get("enable_gqa") else [4, 4, 4]
    model = nn.Linear(8, 8 * sum(heads))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            query, key, value = model(x).unflatten(-1, (-1, 8)).transpose(1, 2).split(heads, 1)
            # A rotary embedding leaves the query in float32.
            output = wrap(functools.partial(F.scaled_dot_product_attention, **options), query.float(), key, value)
        loss = F.mse_loss(output.float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Setup(step, {"model": model, "optimizer": optimizer}, ((2, 6, 8), (2, 4, 6, 8)))


def export(options, *how, **export_options):
    return seeded(lambda: attending(options, *how)).export(**export_options)


def composites(bytecode):
    with ir.opened(bytecode) as module:
        return [op.attributes["name"].value for op in ir.walk(module) if op.name == "stablehlo.composite"]


def swapped(exported, kernel=jax.nn.dot_product_attention):
    return rewritten(
        exported.module, lambda module: attention.use_attention_kernel(module, kernel, executable.XlaExecutable)
    )


@pytest.mark.parametrize("form", SUITED)
def test_the_kernel_trains_as_eager_does(form):
    exported = export(SUITED[form])
    assert composites(exported.module) == [attention.FORWARD, attention.BACKWARD]
    module = swapped(exported)
    assert composites(module) == []
    trainhlo.verify(exported, runtime=lambda _: executable.XlaExecutable(module))


@pytest.mark.parametrize("form", UNSUITED)
def test_other_forms_are_neither_marked_nor_swapped(form):
    assert composites(export(UNSUITED[form], reference=False).module) == []
    marked = export(UNSUITED[form], reference=False, composites=trainhlo.standard_composites("attention"))
    assert swapped(marked, lambda *_, **__: pytest.fail("the kernel ran")) == rewritten(marked.module)


def test_attention_is_marked_only_in_half_precision_and_when_composites_are_left_open():
    assert composites(export({}, False, reference=False).module) == []
    assert composites(export({}, reference=False, composites={}).module) == []


def test_checkpointed_attention_is_swapped():
    exported = export({}, True, functools.partial(checkpoint, use_reentrant=False))
    assert attention.BACKWARD in composites(exported.module)
    trainhlo.verify(exported, runtime=lambda _: executable.XlaExecutable(swapped(exported)))


def test_a_second_derivative_through_attention_still_exports():
    def with_slope(attend, query, key, value):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(attend(query, key, value).square().sum(), query, create_graph=True)[0]

    exported = export({}, True, with_slope)
    assert composites(exported.module) == []
    trainhlo.verify(exported)


def forgets_causality(*qkv, is_causal, **options):
    return jax.nn.dot_product_attention(*qkv, **options)


def has_a_wrong_gradient(query, *rest, **options):
    return jax.nn.dot_product_attention(jax.lax.stop_gradient(query), *rest, **options)


@pytest.mark.parametrize(
    ("kernel", "kept", "reason"),
    [
        (forgets_causality, [attention.FORWARD, attention.BACKWARD], "results differ"),
        (has_a_wrong_gradient, [attention.BACKWARD], "results differ"),
        (gpu.cudnn_attention, [attention.FORWARD, attention.BACKWARD], "cuDNN is not detected"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, kept, reason):
    with pytest.warns(UserWarning, match=rf"\(2, 4, 6, 8\) runs without cuDNN's kernel.*{reason}"):
        assert composites(swapped(export(SUITED["causal"], reference=False), kernel)) == kept


def test_the_runner_swaps_on_a_device_with_cudnn(monkeypatch):
    monkeypatch.setattr(gpu, "has_cudnn", lambda _: True)
    monkeypatch.setattr(gpu, "cudnn_attention", forgets_causality)
    with pytest.warns(UserWarning, match="results differ"):
        trainhlo.verify(export(SUITED["causal"] | {"scale": 0.3}))
