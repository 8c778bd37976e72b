"""The grouped matmul is one composite, gives PyTorch's values, and costs what its routed rows do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import toy_steps
from harness import Setup, assert_close, assert_trains_like_eager, descend, seeded, supervised
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo
from trainhlo.hlo import ir
from trainhlo.hlo.grouped_matmul import NAME, grouped_matmul
from trainhlo.passes.fitting.search import fit
from trainhlo.run.protocol import compile_module
from trainhlo.tools.inspection import summarize

ROWS = 44
# The starts and ends of four groups.
GROUPS = {
    "uneven": ([0, 1, 30, 33], [1, 30, 33, 44]),
    "empty ones": ([0, 0, 17, 17], [0, 17, 17, 44]),
    "gaps": ([3, 12, 20, 41], [12, 12, 37, 43]),
    "one has all": ([0, 44, 44, 44], [44, 44, 44, 44]),
    "the most tiles": ([0, 9, 18, 27], [9, 18, 27, 44]),
    "none": ([5, 5, 9, 44], [5, 5, 9, 44]),
}


def both_forms(x, weights, gradient, starts, ends):
    multiply = functools.partial(grouped_matmul, starts=starts, ends=ends, dtype=x.dtype)
    return multiply(x, weights), multiply(x.T, gradient)


def operands_and_results(starts, ends, dtype):
    """What no group covers is NaN, as is an idle expert, and so is one element of the second group."""
    rng = np.random.default_rng(0)
    x, weights, gradient = (torch.full(shape, torch.nan) for shape in ((ROWS, 3), (4, 3, 5), (ROWS, 5)))
    rows, matrices = torch.zeros(ROWS, 5), torch.zeros(4, 3, 5)
    for group, part in enumerate(map(slice, starts, ends)):
        if part.start < part.stop:
            for values in (x[part], weights[group], gradient[part]):
                # Their sums are exact in float32, and not in bfloat16.
                values.copy_(torch.from_numpy(rng.integers(-99, 99, values.shape)))
            if group == 1:
                x[part.start, 0] = torch.nan
            rows[part], matrices[group] = x[part] @ weights[group], x[part].T @ gradient[part]
    *operands, rows, matrices = (tensor.numpy().astype(dtype) for tensor in (x, weights, gradient, rows, matrices))
    return [*operands, np.int32(starts), np.int32(ends)], [rows, matrices]


def without_loops(module, lacks=()):
    with ir.opened(module) as parsed:
        assert not fit(parsed, lambda name, dtypes=(): name.removeprefix("stablehlo.") not in ("while", *lacks))
        assert "stablehlo.while" not in {op.name for op in ir.walk(parsed)}
        return ir.serialize(parsed)


@pytest.mark.parametrize(
    ("runtime", "dtype", "rewrite"),
    [
        ("xla", np.float32, bytes),
        ("xla", jnp.bfloat16, bytes),
        pytest.param("iree", jnp.bfloat16, bytes, marks=pytest.mark.sweep),
        ("reference", np.float32, bytes),
        ("xla", np.float32, without_loops),
        pytest.param(
            "xla",
            np.float32,
            functools.partial(without_loops, lacks=("dynamic_slice", "dynamic_update_slice", "gather")),
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_each_group_gets_its_own_matmul_and_nothing_else(runtime, dtype, rewrite):
    cases = {name: operands_and_results(*groups, dtype) for name, groups in GROUPS.items()}
    run = compile_module(rewrite(toy_steps.portable(both_forms, *cases["none"][0])), runtime, "cpu")
    for name, (operands, expected) in cases.items():
        for got, want in zip(run(*operands), expected, strict=True):
            assert got.dtype == dtype
            assert_close(got, want, name, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_fewer_rows_than_groups(rows):
    x, ends = np.ones((rows, 2), np.float32), np.minimum(np.int32([1, 1, 2, 3]), rows)
    starts, weights = np.int32([0, *ends[:-1]]), np.arange(4, dtype=np.float32).repeat(4).reshape(4, 2, 2)
    result, matrices = jax.jit(both_forms)(x, weights, x, starts, ends)
    assert result[:, 0].tolist() == [0, 4, 6][:rows] and matrices[:, 0, 0].tolist() == (ends - starts).tolist()


class Experts(nn.Module):
    """Sends each row to the expert of its largest feature, so that those past the fourth stay idle."""

    def __init__(self, count=6):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(count, 4, 8)), nn.Parameter(torch.randn(count, 4, 8))

    def forward(self, x):
        chosen, order = x.argmax(1).sort(stable=True)
        ends = (chosen[:, None] <= torch.arange(len(self.up))).sum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(x[order], self.up, ends).tanh()
        return torch._grouped_mm(self.down, hidden.T, ends).T[order.argsort()]


def experts(count=6, rows=24):
    return supervised(Experts(count), shapes=((rows, 4), (rows, 4)))


def composites(exported):
    return [form for form in summarize(exported)["composites"] for _ in range(form["count"]) if form["name"] == NAME]


@pytest.fixture(scope="module")
def exported():
    return assert_trains_like_eager(experts, export={"reference": True})


def test_each_call_is_one_composite(exported):
    assert sorted((*form["operands"], *form["results"]) for form in composites(exported)) == [
        (f"float32{lhs}", f"float32{rhs}", "int32[6]", "int32[6]", f"float32{result}")
        for lhs, rhs, result in (
            ("[24,4]", "[6,4,8]", "[24,8]"),
            ("[24,4]", "[6,4,8]", "[24,8]"),
            ("[24,8]", "[6,8,4]", "[24,4]"),
            ("[4,24]", "[24,8]", "[6,4,8]"),
            ("[4,24]", "[24,8]", "[6,4,8]"),
        )
    ]


def test_a_kernel_takes_its_place(exported):
    def dense(lhs, rhs, starts, ends):
        rows = jnp.arange(len(lhs if rhs.ndim == 3 else rhs))
        mask = ((starts[:, None] <= rows) & (rows < ends[:, None])).astype(lhs.dtype)
        return jnp.einsum("gm,mk,gkn->mn" if rhs.ndim == 3 else "gk,mk,kn->gmn", mask, lhs, rhs)

    trainhlo.verify(exported, kernels={NAME: dense})
    with pytest.raises(trainhlo.VerificationError):
        trainhlo.verify(exported, kernels={NAME: lambda lhs, rhs, starts, ends: dense(lhs, rhs, starts + 1, ends)})


def test_on_iree_where_two_loops_start_from_equal_zeros(exported):
    trainhlo.verify(exported.narrowed(), "iree")


@pytest.mark.sweep
def test_other_runtimes_and_rewrites(exported):
    trainhlo.verify(exported, "reference")
    trainhlo.verify(exported, precision="bf16")
    trainhlo.verify(exported.with_module(without_loops(exported.module)))


@pytest.mark.sweep
def test_bisect_finds_no_fault(exported):
    assert trainhlo.bisect(exported, "iree") is None


def test_inspect_counts_the_most_tiles():
    routed = 5 * 2 * 1024 * 4 * 8
    for count in (4, 32):
        assert routed < summarize(experts(count, rows=1024).export(reference=False))["flops"] <= 1.5 * routed


def test_inside_a_composite_a_checkpoint_and_a_branch():
    class Marked(Experts):
        pass

    def make():
        model = nn.ModuleList([Marked(), Experts()])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def forward(x):
            return model[0](x) + (checkpoint(model[1], x, use_reentrant=False) if x.sum() > 0 else 0)

        objects = {"model": model, "optimizer": optimizer}
        return Setup(lambda x, y: descend(forward, optimizer, x, y), objects, ((24, 4), (24, 4)))

    exported = assert_trains_like_eager(make, export={"composites": {Marked: "my.experts"}})
    assert {"stablehlo.if", "stablehlo.composite"} <= exported.op_counts().keys()
    assert len(composites(exported)) >= 10


def test_a_lowering_of_the_user_comes_first():
    def mine(a, b, ends, bias, out_dtype):
        return jax.lax.ragged_dot(a, b, jnp.diff(ends, prepend=0))

    batch = torch.randn(8, 4), torch.randn(2, 4, 4), torch.tensor([0, 8], dtype=torch.int32)
    exported = trainhlo.export(lambda *x: torch._grouped_mm(*x), batch, lowerings={torch.ops.aten._grouped_mm: mine})
    assert not composites(exported)


def with_offsets(offsets, **options):
    weights = seeded(lambda: torch.randn(3, 4, 4))
    batch = torch.randn(12, 4), torch.tensor(offsets, dtype=torch.int32)
    return trainhlo.export(lambda x, ends: torch._grouped_mm(x, weights, ends), batch, **options), batch[0], weights


def test_offsets_past_the_end_are_cut_and_those_that_fall_stop_the_step():
    exported, x, weights = with_offsets([4, 7, 12], reference=False)
    step, ends = exported.compile(), torch.tensor([5, 20, 2**31 - 1], dtype=torch.int32)
    assert_close(step(exported.initial_state, x, ends)[1], torch._grouped_mm(x, weights, ends))
    for ends in ([7, 4, 12], [-1, 4, 12]):
        with pytest.raises(trainhlo.StepError, match="the offsets of the groups are negative, or fall"):
            step(exported.initial_state, x, np.int32(ends))


def test_each_matrix_needs_an_offset():
    with pytest.raises(trainhlo.ExportError, match="2 offsets for 3 matrices"):
        with_offsets([4, 12], reference=False)


def test_no_reference_is_recorded_on_offsets_that_fall():
    trainhlo.verify(with_offsets([4, 7, 12])[0])  # the batches that are made up from it have them in another order
    with pytest.raises(trainhlo.ExportError, match="the offsets of the groups are negative, or fall"):
        with_offsets([7, 4, 12])


def test_a_version_without_composites(exported):
    old = exported.with_module(exported.module, "0.14.0")
    assert old.stablehlo_version == "0.14.0" and not composites(old)
    trainhlo.verify(old)


def test_rows_past_the_last_offset_are_zeros_in_the_reference_too():
    exported, x, _ = with_offsets([2, 2, 5])
    trainhlo.verify(exported)
    assert not exported.compile()(exported.initial_state, x, np.int32([2, 2, 5]))[1][5:].any()
