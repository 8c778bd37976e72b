"""float8 in the state, the batch and the outputs, through the files and the tools."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from float8_steps import E4M3, E5M2, in_matmuls, in_state
from harness import assert_close, assert_same_state, assert_trains_like_eager, seeded

import trainhlo
from trainhlo import cli
from trainhlo.artifact.arrays import to_numpy
from trainhlo.hlo import ir
from trainhlo.run.xla.executable import XlaExecutable
from trainhlo.tools.op_list import read_op_list
from trainhlo.tools.rounding import Emulator


@pytest.fixture(scope="module")
def with_state():
    return seeded(in_state).export()


@pytest.fixture(scope="module")
def with_matmuls():
    return seeded(lambda: in_matmuls(is_delayed=True)).export()


def assert_same_bytes(got, want):
    assert got.keys() == want.keys()
    for name in want:
        first, second = to_numpy(got[name]), to_numpy(want[name])
        assert (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes()), name


def test_weights_buffers_and_slots_train_and_are_restored():
    exported = assert_trains_like_eager(in_state)
    kinds = {(spec.kind, spec.dtype) for spec in exported.signature.state if spec.dtype.startswith("float8")}
    assert kinds == {
        *(("parameter", "float8_e4m3fn"), ("slot", "float8_e5m2")),
        *(("buffer", "float8_e5m2"), ("buffer", "float8_e8m0fnu")),
    }


IN_A_CHILD = pytest.param("trainhlo.run.xla.executable:XlaExecutable", marks=pytest.mark.sweep)


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference", IN_A_CHILD])
def test_a_saved_step_verifies(with_state, runtime, tmp_path):
    with_state.save(tmp_path / "step")
    loaded = trainhlo.load(tmp_path / "step")
    assert_same_bytes(loaded.initial_state, with_state.initial_state)
    assert not trainhlo.verify(loaded, runtime).unjudged


def test_only_float8_in_the_signature_needs_a_newer_reader(with_state, with_matmuls, tmp_path):
    for exported, features in ((with_state, ["float8"]), (with_matmuls, [])):
        exported.save(tmp_path / "step")
        assert json.loads((tmp_path / "step/signature.json").read_text())["features"] == features


def test_a_large_weight_is_mapped_from_its_file(tmp_path):
    exported = seeded(lambda: in_state(width=2048, rows=2)).export()
    exported.save(tmp_path / "step")
    loaded = trainhlo.load(tmp_path / "step")
    assert not loaded.initial_state["model.weight"].flags.owndata
    assert_same_bytes(loaded.initial_state, exported.initial_state)
    trainhlo.verify(loaded)


def test_a_state_keeps_every_bit_pattern_in_a_file_that_pytorch_reads(tmp_path):
    state = {str(dtype): torch.arange(256, dtype=torch.uint8).view(dtype) for dtype in (E4M3, E5M2)}
    state |= {"scalar": torch.tensor(3.0).to(E4M3), "empty": torch.zeros(0, 2, dtype=E5M2)}
    trainhlo.save_state(state, tmp_path / "state")
    assert_same_bytes(trainhlo.load_state(tmp_path / "state"), state)
    assert_same_bytes(safetensors.torch.load_file(tmp_path / "state"), state)


def test_a_batch_in_float8_is_varied_for_the_reference_and_may_be_written():
    def step_fn(x, total):
        total.copy_(total.float() + x.float().exp())
        return x.t()

    torch.manual_seed(0)
    x, total = torch.randn(8, 4).to(E4M3), torch.randn(8, 4).to(E5M2)
    exported = trainhlo.export(step_fn, (x, total))
    assert len({case.inputs["x"].tobytes() for case in exported.reference.cases}) == 3
    assert not trainhlo.verify(exported).unjudged
    got = total.clone()
    _, output = exported.compile()({}, x, got)
    assert_same_bytes({"output": output, "total": got}, {"output": step_fn(x, total), "total": total})


def test_a_kind_that_no_file_can_hold_is_refused():
    with pytest.raises(trainhlo.ExportError, match=r"float8_e4m3fnuz, but a step takes and returns.*float8_e4m3fn,"):
        trainhlo.export(lambda x: x.to(torch.float8_e4m3fnuz), (torch.ones(2),))


def test_jit_follows_eager():
    ours, eager = seeded(in_state), seeded(in_state)
    step = trainhlo.jit(ours.step_fn)
    for index in range(4):
        assert_close(step(*ours.batch(index)), eager.step_fn(*eager.batch(index)))
    assert_same_state(ours.objects, eager.objects)


def test_verify_catches_gradients_that_are_not_rounded_to_float8(with_matmuls):
    def in_float16(module):
        with ir.opened(with_matmuls.mlir_module().replace("f8E5M2", "f16")) as parsed:
            return XlaExecutable(ir.serialize(parsed))

    trainhlo.verify(with_matmuls)
    with pytest.raises(trainhlo.VerificationError, match="weight is off"):
        trainhlo.verify(with_matmuls, in_float16)


@pytest.mark.sweep
def test_bisect_finds_a_cast_with_one_wrong_bit(with_state):
    def spoiled(array):
        array = np.array(array)
        if array.dtype.name == "float8_e5m2":
            array.reshape(-1).view(np.uint8)[0] ^= 1
        return array

    def runtime(module):
        run = XlaExecutable(module)
        return lambda *arrays: list(map(spoiled, run(*arrays)))

    assert "stablehlo.convert" in str(trainhlo.bisect(with_state, runtime))


def test_a_long_run_allows_for_the_order_of_a_float8_sum():
    def step_fn(a, b):
        return torch._scaled_mm(a, b.t(), torch.ones(()), torch.ones(()), out_dtype=torch.float32)

    torch.manual_seed(0)
    batch = (torch.randn(16, 64) ** 5).to(E5M2), torch.randn(16, 64).to(E4M3)
    emulator = Emulator(trainhlo.export(step_fn, batch, reference=False).module, everywhere=True)
    assert 0 < emulator.allowances(list(map(to_numpy, batch)), None)[0].norm < 1e-4 * step_fn(*batch).norm()


def test_a_relu_of_a_float8_sum_that_cancels_is_no_fault():
    """Eager scales the terms, and so gets a tiny number where the program, which scales the sum, gets 0."""

    def step_fn(a, b):
        sums = torch._scaled_mm(a, b.t(), torch.tensor(0.3), torch.tensor(0.7), out_dtype=torch.float32)
        return torch.where(sums > 0, 1.0, 0.0)

    torch.manual_seed(0)
    trainhlo.verify(trainhlo.export(step_fn, tuple(torch.randint(-3, 4, (2, 32, 16)).to(E4M3).unbind())))


def test_the_types_of_a_module(with_state):
    weight = next(spec for spec in trainhlo.module_types(with_state.module)[0] if spec.name == "model.weight")
    assert (weight.dtype, weight.nbytes) == ("float8_e4m3fn", 16 * 16)


def test_a_chip_that_only_converts_float8_gets_wider_matmuls(with_matmuls, tmp_path, capsys):
    with_matmuls.save(step := tmp_path / "step")
    lines = (op if op.endswith("convert") else f"{op} f32 bf16 i1" for op in with_matmuls.op_counts())
    (ops := tmp_path / "ops").write_text("\n".join(lines))
    assert cli.main(["inspect", str(step), "--supported", str(ops)]) == 1
    assert "dot_general float8_e4m3fn" in capsys.readouterr().out
    assert cli.main(["convert", str(step), "--supported", str(ops), "-o", str(tmp_path / "fitted")]) == 0
    trainhlo.verify(trainhlo.load(tmp_path / "fitted"))


def test_a_last_bit_that_flips_a_rounding_is_no_fault():
    """Nothing that the reference could nudge leads to this cast, whose values all lie next to a tie."""
    ties = torch.tensor([1.0625, 1.1875, 1.3125, 1.4375]).repeat(8) * 2.0 ** torch.arange(32).div(4).floor()
    holder = torch.nn.Module()
    holder.register_buffer("logarithms", ties.log())
    holder.register_buffer("rounded", torch.zeros(32, dtype=E4M3))

    def step_fn(x):
        holder.rounded.copy_(holder.logarithms.exp())
        return x @ holder.rounded.float()

    exported = trainhlo.export(step_fn, (torch.randn(4, 32),), state={"holder": holder})

    def one_bit_higher(module):
        run = XlaExecutable(module)
        return lambda logarithms, *others: run(np.nextafter(logarithms, np.float32(np.inf)), *others)

    assert any(comparison.error > 1 for comparison in trainhlo.verify(exported, one_bit_higher).comparisons)


def test_a_list_of_ops_names_float8_in_the_usual_ways(tmp_path):
    (tmp_path / "ops").write_text("add f8E4M3FN\nabs fp8_e4m3 E5M2\nnegate fp8\nsine float8_e5m2fnuz")
    assert read_op_list(tmp_path / "ops", {"add", "abs", "negate", "sine"}) == [
        ("add", "float8_e4m3fn"),
        *((op, f"float8_{kind}") for op in ("abs", "negate") for kind in ("e4m3fn", "e5m2")),
        ("sine", "float8_e5m2fnuz"),
    ]
