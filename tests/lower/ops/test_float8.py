"""Casts to float8, and its scaled matmuls."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from float8_steps import E4M3, E5M2, in_matmuls
from harness import assert_close, assert_trains_like_eager

import trainhlo
from trainhlo.artifact.arrays import to_numpy
from trainhlo.aten.fake_kernels import FakeKernels
from trainhlo.hlo import ir
from trainhlo.run.xla.gpu import tune_for_gpu

KINDS = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
HAS_ROW_SCALES = hasattr(F, "scaled_mm")  # on a CPU; torch 2.9 has neither
BYTES = torch.arange(256, dtype=torch.uint8)


def assert_identical(got, want):
    got, want = np.asarray(got).astype(np.float64), want.double().numpy()
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def edges():
    """Every float8, the ties between them, and the neighbours of both in float32 and float64."""
    exact = [BYTES.view(kind).double().nan_to_num(0, 0, 0).unique() for kind in KINDS]
    beyond = torch.tensor([248, 464, 480, 496, 61440, 65536, 3e38, 0, np.inf, np.nan], dtype=torch.float64)
    points = torch.cat([*exact, *((values[1:] + values[:-1]) / 2 for values in exact), beyond, -beyond])
    points = points[~(points.abs() < 2.0**-125) | (points == 0)]  # devices flush float32's subnormals
    return torch.cat([points * (1 + shift) for shift in (0, 2**-23, -(2**-23), 2**-40, -(2**-40))])


@pytest.mark.parametrize("runtime", ["xla", "iree", pytest.param("reference", marks=pytest.mark.sweep)])
def test_casts_round_and_overflow_as_in_eager(runtime):
    def casts(double, single, patterns, stored):
        halves = (single.half(), single.bfloat16(), patterns.view(torch.float16))
        sources = (double, single, *halves, patterns, stored.view(E5M2), stored > 7)
        rounded = [torch.cat([source.to(kind) for source in sources]) for kind in KINDS]
        return [x.float() for x in (*rounded[:-1], *(stored.view(kind) for kind in KINDS[:-1]))], rounded[-1]

    patterns = torch.arange(-(2**15), 2**15, 61 if runtime == "reference" else 1, dtype=torch.int16)
    batch = edges(), edges().float(), patterns, BYTES
    floats, exponents = trainhlo.export(casts, batch, reference=False).compile(runtime)({}, *batch)[1]
    want_floats, want_exponents = casts(*batch)
    for got, want in zip((*floats, exponents), (*want_floats, want_exponents), strict=True):
        assert_identical(got, want)


@pytest.mark.parametrize("runtime", ["xla", pytest.param("iree", marks=pytest.mark.sweep), "reference"])
def test_what_eager_does_to_float8_itself(runtime):
    def step_fn(x, scales, rows):
        kept = torch.where(x.float() > 1, x, torch.tensor([0.3, -7, 0, 448]).to(E4M3).repeat(64))
        moved = torch.cat([x.view(16, 16).t().index_select(0, rows), torch.full((1, 16), 0.3, dtype=E4M3)])
        return kept, moved, x * x, x[:128].abs(), x == kept, x.isnan(), scales.float()[1:-1]

    batch = BYTES.view(E4M3), BYTES.view(torch.float8_e8m0fnu), torch.tensor([3, 15, 0])
    exported = trainhlo.export(step_fn, batch)
    for got, want in zip(exported.compile(runtime)({}, *batch)[1], step_fn(*batch), strict=True):
        assert to_numpy(got).dtype == to_numpy(want).dtype
        assert_identical(got, want)


def test_the_arithmetic_before_a_cast_is_not_regrouped():
    def step_fn(x):
        return (x / 41).to(E4M3)

    x = edges().float().clamp(-400, 400) * 41
    assert_identical(trainhlo.export(step_fn, (x,), reference=False).compile()({}, x)[1], step_fn(x))


def operands():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand(shape, generator=generator) * 4 - 1 for shape in ((16, 32), (48, 32), (48,), (3,)))


@pytest.mark.parametrize("runtime", ["xla", pytest.param("iree", marks=pytest.mark.sweep), "reference"])
@pytest.mark.filterwarnings("error:the export could not check itself")
def test_a_scaled_matmul_with_each_option(runtime):
    def matmuls(a, b, bias, scales):
        def matmul(left=E4M3, right=E4M3, scale_a=scales[0], scale_b=scales[1:2], **options):
            options = {"out_dtype": torch.float32} | options
            return torch._scaled_mm(a.to(left), b.to(right).t(), scale_a, scale_b, **options)

        results = [matmul(), matmul(E5M2, E4M3), matmul(E4M3, E5M2, use_fast_accum=True), matmul(bias=bias)]
        results += [matmul(KINDS[2], KINDS[2]), matmul(out_dtype=None), matmul(scale_a=scales[0] * 9, out_dtype=E4M3)]
        for dtype in (torch.float32, torch.bfloat16, torch.float16, E4M3, E5M2):
            results.append(matmul(bias=bias.bfloat16(), scale_result=scales[2], out_dtype=dtype))
        if HAS_ROW_SCALES:
            rows, columns, by = a[:, :1].clone(), bias[None].clone(), F.ScalingType
            results.append(matmul(scale_a=rows, scale_b=columns))
            for recipe, left, right in ((by.TensorWise, scales[0], scales[1]), (by.RowWise, rows, columns)):
                results.append(F.scaled_mm(a.to(E4M3), b.to(E5M2).t(), left, recipe, right, recipe, bias=bias))
        return results

    exported = trainhlo.export(matmuls, operands())
    assert not trainhlo.verify(exported, runtime).unjudged
    for got, want in zip(exported.compile(runtime)({}, *operands())[1], matmuls(*operands()), strict=True):
        got, expected = np.asarray(got).astype(np.float32), want.float().numpy()
        if want.dtype == torch.float32:
            assert_close(got, want, rtol=1e-5, atol=1e-4)
        else:  # the order of a sum may flip a rounding
            assert np.isclose(got, expected, rtol=0, atol=0, equal_nan=True).mean() > 0.99


@pytest.mark.parametrize(
    ("right", "is_fast", "element"),
    [(E4M3, False, "f8E4M3FN"), (E4M3, True, "f8E4M3FN"), (E5M2, False, "bf16")],
)
def test_both_operands_have_one_type_as_stablehlo_demands(right, is_fast, element):
    def matmul(a, b, bias, scales):
        a, b = a.to(E4M3), b.to(right).t()
        return torch._scaled_mm(a, b, scales[0], scales[1], out_dtype=torch.float32, use_fast_accum=is_fast)

    saved = trainhlo.export(matmul, operands(), reference=False).module
    for module in (saved, tune_for_gpu(saved)):
        with ir.opened(module) as parsed:
            (line,) = re.findall("dot_general.*", str(parsed))
        assert re.findall(r"tensor<\d+x\d+x(\w+)>", line) == [element, element, "f32"]
        assert ("HIGHEST" in line) != is_fast


def test_block_scales_are_refused():
    def matmul(a, b):
        scale = torch.ones(512, dtype=torch.float8_e8m0fnu)
        return torch._scaled_mm(a.to(E4M3), b.to(E4M3).t(), scale, scale, out_dtype=torch.bfloat16)

    with pytest.raises(trainhlo.ExportError, match=r"a scale for each block.*test_float8.py"):
        trainhlo.export(matmul, (torch.randn(128, 128), torch.randn(128, 128)), reference=False)


def test_float4_is_refused():
    with pytest.raises(trainhlo.ExportError, match=r"(?s)uses float4.*test_float8.py"):
        trainhlo.export(lambda x: x.view(torch.float4_e2m1fn_x2).view(torch.int8), (BYTES,))


def test_a_scale_for_the_result_is_refused_on_a_gpu():
    kernels = FakeKernels()
    with kernels.mode:
        a, scale = torch.empty(16, 16, dtype=E4M3, device="cuda"), torch.empty((), device="cuda")
        b = torch.empty_strided((16, 16), (1, 16), dtype=E4M3, device="cuda")
    with pytest.raises(trainhlo.ExportError, match="scale_result on a GPU"):
        kernels.run(torch.ops.aten._scaled_mm.default, (a, b, scale, scale, None, scale), {})


@pytest.mark.parametrize("is_delayed", [False, True])
def test_float8_layers_train(is_delayed):
    exported = assert_trains_like_eager(lambda: in_matmuls(is_delayed), export={"reference": True})
    assert len(re.findall("dot_general.*f8E4M3FN", exported.mlir_module())) == 2
    step, state, batch = exported.compile(), exported.initial_state, in_matmuls().batch()
    losses = []
    for _ in range(100):
        state, loss = step(state, *batch)
        losses.append(float(loss))
    assert losses[-1] < 0.8 * losses[0]
