"""Attention in blocks, and its swap for a flash kernel. JAX's own attention stands in for cuDNN's."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, seeded
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint
from toy_steps import rewritten

import trainhlo
from trainhlo.hlo import ir
from trainhlo.passes.attention_calls import BACKWARD, FORWARD
from trainhlo.passes.cpu import attention
from trainhlo.passes.gpu import use_attention_kernel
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
    return rewritten(exported.module, lambda module: use_attention_kernel(module, kernel, executable.XlaExecutable))


@pytest.mark.parametrize("form", SUITED)
def test_the_kernel_trains_as_eager_does(form):
    exported = export(SUITED[form])
    assert composites(exported.module) == [FORWARD, BACKWARD]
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
    assert BACKWARD in composites(exported.module)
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
        (forgets_causality, [FORWARD, BACKWARD], "results differ"),
        (has_a_wrong_gradient, [BACKWARD], "results differ"),
        (gpu.cudnn_attention, [FORWARD, BACKWARD], "cuDNN is not detected"),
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


def long_call(queries, keys, mask=None, **options):
    """Export attention and its three gradients, with four heads of queries and two of keys."""

    def step(query, key, value, gradient, mask):
        qkv = [each.clone().requires_grad_() for each in (query, key, value)]
        output = F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True, **options)
        return output.detach(), *torch.autograd.grad(output, qkv, gradient)

    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 4), (2, 4, queries, 4)
    return step, (*map(torch.randn, shapes), mask)


def sees_back(length, *more):
    mask = torch.ones(length, length, dtype=torch.bool).tril()
    for place in more:
        mask[place] = True
    return mask


def hiding(mask):
    return torch.where(mask, 0, torch.finfo(torch.float32).min)


ROW = torch.tensor([300])
LONG = {
    "causal": lambda: long_call(1100, 1100, is_causal=True),
    "fewer keys": lambda: long_call(700, 400, is_causal=True, scale=0.1),
    "padded": lambda: long_call(300, 900, torch.arange(900) < torch.tensor([900, 0]).view(2, 1, 1, 1)),
    "additive": lambda: long_call(520, 520, torch.randn(4, 520, 520)),
    "causal as a tensor": lambda: long_call(650, 650, sees_back(650)),
    "a late key for an early query": lambda: long_call(650, 650, sees_back(650, (130, 649))),
    "additive, with a hidden row": lambda: long_call(650, 650, hiding(sees_back(650).index_fill(0, ROW, False))),
}


@pytest.mark.parametrize("form", LONG)
def test_long_sequences_run_in_blocks(form, monkeypatch):
    monkeypatch.setattr(attention.os, "cpu_count", lambda: 1)
    step, batch = LONG[form]()
    exported = trainhlo.export(step, batch, reference=False)
    assert composites(exported.module) == [FORWARD, BACKWARD]
    assert composites(rewritten(exported.module, attention.attend_in_blocks)) == []
    program = exported.compile()
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's backward is wrong for a row that an offset hides
        expected = step(*batch)
    for got, wanted in zip(program(exported.initial_state, *batch)[1], expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)
    scores = 4 * 8 * batch[0].shape[2] * batch[1].shape[2]
    assert program.executable.compiled.memory_analysis().temp_size_in_bytes < scores / 2


@pytest.mark.parametrize(
    ("mask", "ends"),
    [(sees_back(16), [1, 2, 3, 4]), (hiding(sees_back(16)), [1, 2, 3, 4]), (sees_back(16, (5, 11)), [1, 1, 3, 4])],
)
def test_blocks_leave_out_the_keys_that_a_mask_hides(mask, ends):
    stages = attention._stages(False, jax.numpy.asarray(mask[None, None].numpy()), keys=16, rows=4, blocks=4)
    assert [(keys, int(end)) for keys, end in stages] == list(zip((4, 8, 12, 16), ends, strict=True))


def test_the_trial_of_a_kernel_runs_small():
    step, batch = long_call(4096 + 6, 4096 + 6, is_causal=True)
    halves, seen = [each if each is None else each.bfloat16() for each in batch], set()

    def compile_module(module):
        return lambda *arrays: seen.add(arrays[0].shape) or arrays

    module = trainhlo.export(step, tuple(halves), reference=False).module
    rewritten(module, lambda module: use_attention_kernel(module, lambda q, k, v, **_: q[..., :4], compile_module))
    assert seen == {(2, 4, 256 + 6, 8)}


@pytest.mark.parametrize(
    ("dtype", "make_mask"),
    [(torch.float32, causal_upper_left), (torch.float32, causal_lower_right), (torch.float64, lambda *_: None)],
)
@pytest.mark.parametrize("region", ["attention", "the user's function"])
def test_long_attention_under_pytorchs_own_masks_and_in_float64(dtype, make_mask, region):
    query, key = (torch.randn(1, 1, length, 4, dtype=dtype) for length in (512, 600))
    mask, attend = make_mask(512, 600), lambda *operands: torch.nn.functional.scaled_dot_product_attention(*operands)
    attend = attend if region == "attention" else trainhlo.composite("my.attend")(attend)

    def gradient(query, key):
        query = query.detach().requires_grad_()
        return torch.autograd.grad(attend(query, key, key, mask).sin().sum(), query)[0]

    exported = trainhlo.export(gradient, (query, key), reference=False)
    got, tolerance = exported.compile()(exported.initial_state, query, key)[1], 100 * torch.finfo(dtype).eps
    assert "stablehlo.composite" in exported.op_counts()
    np.testing.assert_allclose(got, gradient(query, key), atol=tolerance)
