"""Type promotion, narrow floats, wide integers and special values."""

import math
import operator
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import Call, mismatches

import trainhlo

SPECIAL = [-math.inf, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.5, 3.0, 6.0, math.inf, math.nan]


def test_mixed_operands_promote_as_in_pytorch():
    operands = [
        torch.tensor([True, False, True]),
        torch.tensor([200, 0, 3], dtype=torch.uint8),
        torch.tensor([2**40 + 1, -7, 3]),
        torch.tensor([0.1, -2.5, 3], dtype=torch.bfloat16),
        torch.tensor(0.1, dtype=torch.float64),
        torch.tensor(3),
    ]
    calls = [
        Call(function, (a, b), label=function.__name__)
        for function in (operator.mul, operator.eq)
        for i, a in enumerate(operands)
        for b in (*operands[:i], True, 3, 0.1)
    ]
    assert mismatches(calls) == []


def test_int64_keeps_all_its_bits():
    a, b = torch.tensor([2**62 + 1, -(2**53) - 1, 7, -7]), torch.tensor([3, 2**33 + 1, -2, 2])
    binary = [operator.add, operator.mod, operator.floordiv, torch.fmod, torch.maximum, operator.xor]
    unary = [
        *(torch.sum, torch.abs, torch.sort, torch.median, torch.argmax, torch.round),
        lambda x: x.cumsum(0),
        lambda x: x.clamp(min=2**53 + 1),
        lambda x: x.div(3, rounding_mode="trunc"),
        lambda x: x >> 3,
        lambda x: x == 2**62,
        lambda x: 3 ** (x % 40),
        lambda x: torch.arange(2**60 + 1, 2**60 + 9, 2) - x,
    ]
    assert mismatches([Call(f, (a, b)) for f in binary] + [Call(f, (a,)) for f in unary]) == []


@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_narrow_floats_accumulate_in_float32(runtime):
    def sums(x):
        image = x.view(1, 1, 32, 32)
        results = x.sum(), x.cumsum(0)[-1], x @ x, F.conv2d(image, image), F.avg_pool2d(image, 32, divisor_override=1)
        return torch.cat([result.view(1) for result in (*results, x.norm() ** 2, 1 / x.softmax(0)[0])])

    ones = torch.ones(1024, dtype=torch.bfloat16)  # in bfloat16, 256 + 1 is 256
    _, results = trainhlo.export(sums, (ones,), reference=False).compile(runtime=runtime)({}, ones)
    assert np.asarray(results).astype(int).tolist() == [1024] * 7


def on_special_values(functions, repeats=1):
    x = torch.tensor(SPECIAL * repeats, requires_grad=True)
    return [Call(function, (x,), label=f"{i} {function.__name__}") for i, function in enumerate(functions)]


def test_kinks_infinities_and_nan():
    functions = [
        *(F.relu, F.relu6, F.leaky_relu, F.elu, F.hardtanh, F.softplus, F.logsigmoid, F.hardshrink, F.softshrink),
        *(F.hardswish, F.hardsigmoid, torch.sigmoid, torch.abs, torch.sign, torch.signbit, torch.sqrt, torch.round),
        *(torch.nan_to_num, lambda x: x.clamp(0, 1)),
    ]
    # Whole vectors only: older releases give NaN another slope in the scalar loop that finishes a row.
    assert mismatches(on_special_values(functions, repeats=64)) == []


def test_nan_is_the_largest_value():
    functions = [
        *(torch.sort, torch.argmax, torch.median, torch.nanmedian),
        lambda x: x.topk(3),
        lambda x: x.cummax(0),
        lambda x: x.max(0),
        lambda x: F.max_pool1d(x[None], 3, 2, 1, return_indices=True),
    ]
    assert mismatches(on_special_values(functions)) == []


def test_a_float32_model_needs_no_float64():
    def step(x, labels):
        x = x.detach().requires_grad_()
        y = F.interpolate(F.gelu(F.group_norm(x, 1)), scale_factor=1.5, mode="bicubic") + torch.arange(0, 0.6, 0.1)
        y = F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(y, 2, 1), 3, 1, 1, count_include_pad=False), 2)
        return torch.autograd.grad(F.cross_entropy(y.flatten(1) ** 1.5 / 3, labels), x)

    module = trainhlo.export(step, (torch.randn(2, 2, 4, 4), torch.tensor([0, 1])), reference=False).mlir_module()
    assert "f32" in module
    assert not re.search(r"f64>|select_and_scatter|batch_norm", module)


def test_whole_results_survive_rounding_down():
    calls = [
        Call(lambda x: x.log2().floor(), (2 ** torch.arange(-30.0, 30),)),
        Call(lambda x: x.log10().floor(), (10 ** torch.arange(0.0, 10),)),
        Call(lambda x: (x.div(41, rounding_mode="trunc"), x // 41, x.histc(9, 0, 369)), (41 * torch.arange(10.0),)),
    ]
    assert mismatches(calls) == []
