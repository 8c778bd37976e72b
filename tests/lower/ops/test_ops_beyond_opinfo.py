"""Ops that training reaches, and that OpInfo does not cover on a CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import Call, mismatches

import trainhlo
from trainhlo.lower.ops.registry import LOWERINGS

aten, prims = torch.ops.aten, torch.ops.prims


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def test_ops_of_real_models():
    torch.manual_seed(0)
    ends, levels = torch.tensor([4, 4, 12], dtype=torch.int32), (-4, 3)
    scales, zeros = torch.tensor([0.1, 0.3]), torch.tensor([0, 1], dtype=torch.int32)
    windows = [torch.hann_window, torch.hamming_window, torch.bartlett_window, torch.blackman_window]
    calls = [
        Call(torch._grouped_mm, (floats(12, 4), floats(3, 4, 8), ends)),
        Call(torch._grouped_mm, (floats(3, 8, 4), floats(4, 12), ends)),
        Call(torch._weight_norm, (floats(3, 2, 4), floats(3, 1, 1), 0)),
        Call(torch._weight_norm, (floats(3, 2, 4), floats(1, 1, 4), 2)),
        Call(torch.fake_quantize_per_tensor_affine, (floats(9), 0.2, 1, *levels)),
        Call(torch.fake_quantize_per_tensor_affine, (floats(9), scales[1:].clone(), zeros[1:].clone(), *levels)),
        Call(torch.fake_quantize_per_channel_affine, (floats(5, 2), scales, zeros, 1, *levels)),
        Call(lambda theta: F.affine_grid(theta, (2, 1, 3, 4), align_corners=False), (floats(2, 2, 3),)),
        Call(lambda x: F.fold(x, (3, 4), 2), (floats(2, 8, 6),)),
        Call(lambda a, b: (a & b, a | b, a ^ b, a.__ixor__(b)), (torch.tensor([5, -12]), torch.tensor([3, 6]))),
        Call(lambda x: (torch.where(x > 0, 2.0, x), torch.where(x > 0, x, 2), torch.where(x > 0, 3, 2)), (floats(6),)),
        Call(lambda x: x.histc(4), (torch.randn(9),)),
        Call(lambda x: [x * make(6, periodic) for make in windows for periodic in (True, False)], (floats(6),)),
        Call(
            lambda x: (x * torch.kaiser_window(6), x * torch.fft.fftfreq(6), x * torch.fft.rfftfreq(10, 0.5)),
            (floats(6),),
        ),
        Call(F.ctc_loss, (floats(5, 2, 4), torch.tensor([1, 1, 2, 3, 1]), [2, 5], [2, 3]), {"zero_infinity": True}),
    ]
    assert mismatches(calls) == []


def rare_calls():
    """By the op whose lowering each must reach. Mostly a decomposed `make_fx` graph calls these."""
    x, y, image, statistics = torch.randn(2, 3), torch.randn(2, 3), torch.randn(2, 3, 5, 4), torch.rand(4, 3) + 1
    whole, shifts, ids = torch.tensor([5, -12, 7]), torch.tensor([1, 2, 0]), torch.tensor([1, 0, 1])
    arguments = {
        **dict.fromkeys([aten.__lshift__, aten.__rshift__], (whole, shifts)),
        **dict.fromkeys([prims.add, prims.sub, prims.mul], (x, y)),
        **dict.fromkeys([aten._is_all_true, aten._is_any_true], (x > 0,)),
        **dict.fromkeys([aten._reshape_copy, aten.resize], (x, [3, 2])),
        aten._int_mm: (whole.char().repeat(2, 1), whole.char().repeat(4, 1).T.contiguous()),
        aten._reshape_alias_copy: (x, [6], [1]),
        aten.resize_as: (x, torch.ones(4)),
        aten.select_copy: (x, 1, 2),
        aten.slice_copy: (x, 1, 1),
        aten.split_copy: (x, 2, 1),
        aten.view.dtype: (x, torch.int16),
        aten.view_copy.dtype: (x, torch.int32),
        aten.view_as_complex_copy: (torch.randn(3, 2),),
        aten.view_as_real_copy: (torch.complex(x, y),),
        aten.embedding_renorm: (3 * x, ids, 1.0, 2.0),
        aten._convolution: (image, torch.randn(2, 3, 2, 2), None, *[[1, 1]] * 3, False, [0, 0], 1, *[False] * 4),
        aten._native_batch_norm_legit.no_stats: (image, *statistics[:2].clone(), True, 0.1, 1e-5),
        prims.broadcast_in_dim: (x, [2, 4, 3], [0, 2]),
        prims.collapse_view: (image, 1, 2),
        prims.convert_element_type: (x, torch.float64),
        prims.reshape: (x, [3, 2]),
        prims.rev: (x, [1]),
        prims.split_dim: (image, 3, 2),
        prims.squeeze: (x[:1], [0]),
        prims.sum: (x, [1]),
        prims.transpose: (x, [1, 0]),
        prims.where: (x > 0, x, y),
    }
    calls = {op: Call(op, args, label=str(op)) for op, args in arguments.items()}
    # Only their first results are specified.
    for op, args in {
        aten._embedding_bag_forward_only: (x, ids, torch.tensor([0, 1])),
        aten._native_batch_norm_legit_no_training: (image, *map(torch.clone, statistics), 0.1, 1e-5),
        aten._batch_norm_with_update_functional: (image, *map(torch.clone, statistics), 0.1, 1e-5),
    }.items():
        calls[op] = Call(lambda *args, op=op: op(*args)[0], args, label=str(op))
    for mode in ("bicubic", "lanczos"):  # older versions of PyTorch lack the second
        if hasattr(aten, name := f"_upsample_{mode}2d_aa"):
            resize = Call(F.interpolate, (floats(1, 2, 7, 6), (3, 8)), {"mode": mode, "antialias": True})
            calls[getattr(aten, f"{name}_backward").default] = resize
    return calls


def test_lowerings_that_the_sweep_does_not_reach(monkeypatch):
    torch.manual_seed(0)
    calls = rare_calls()
    spies = {op: mock.Mock(wraps=LOWERINGS[op]) for op in calls}
    for op, spy in spies.items():
        monkeypatch.setitem(LOWERINGS, op, spy)
    assert mismatches(list(calls.values())) == []
    assert [str(op) for op, spy in spies.items() if not spy.called] == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.interpolate(x, scale_factor=2.1), "recompute_scale_factor=True"),
        (lambda x: F.interpolate(x, scale_factor=1.1, mode="bilinear", antialias=True), "recompute_scale_factor=True"),
        (lambda x: F.interpolate(x.byte(), 3, mode="bilinear"), "convert to float"),
        (lambda x: F.embedding_bag(torch.eye(2).long(), x[0, 0], scale_grad_by_freq=True), "kernels disagree"),
    ],
)
def test_options_without_one_right_answer_are_refused(function, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        mismatches([Call(function, (floats(1, 1, 4, 4),))])


def fused_lstm(x, hidden, cell, w_input, w_hidden, *biases):
    return aten._thnn_fused_lstm_cell(x @ w_input.T, hidden @ w_hidden.T, cell, *biases)[:2]


def plain_lstm(x, hidden, cell, *weights):
    return torch.lstm_cell(x, (hidden, cell), *weights)


def fused_gru(x, hidden, w_input, w_hidden, *biases):
    return aten._thnn_fused_gru_cell(x @ w_input.T, hidden @ w_hidden.T, hidden, *biases)[0]


@pytest.mark.parametrize("biases", [0, 2])
@pytest.mark.parametrize(("fused", "plain", "gates"), [(fused_lstm, plain_lstm, 4), (fused_gru, torch.gru_cell, 3)])
def test_the_fused_cells_of_a_gpu_match_the_plain_cells(fused, plain, gates, biases):
    """Tracing runs no kernel, so it takes these ops on a CPU too."""
    torch.manual_seed(0)
    states, weights = [floats(2, 3) for _ in range(gates - 1)], [floats(3 * gates, 3) for _ in range(2)]
    args = (*states, *weights, *(floats(3 * gates) for _ in range(biases)))
    inputs = Call(plain, args).inputs()
    _, results = trainhlo.export(Call(fused, args).run, inputs, reference=False).compile()({}, *inputs)
    for got, want in zip(results, Call(plain, args).run(*inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_ctc_loss_on_a_gpu_is_told_not_to_use_cudnn():
    def step_fn(x):
        return x * 0 if torch._use_cudnn_ctc_loss(x, x.long(), x.long(), x.long(), 0) else x + 1

    _, result = trainhlo.export(step_fn, (torch.ones(2),), reference=False).compile()({}, torch.ones(2))
    assert result.tolist() == [2, 2]
