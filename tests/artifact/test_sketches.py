"""A large artifact is near the size of its weights, and judges a runtime as the whole tensors do."""

import hashlib
import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

import trainhlo
from trainhlo.artifact import offsets
from trainhlo.artifact.sketch import sums_of
from trainhlo.run.xla.executable import compile_for_xla
from trainhlo.tools.verification import compare


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 900), torch.nn.Tanh(), torch.nn.Linear(900, 64))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        return loss

    before = [weight.clone() for weight in model.parameters()]
    exported = trainhlo.export(step, (torch.randn(8, 600), torch.randn(8, 64)))
    assert all(map(torch.equal, before, model.parameters()))
    return exported


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    whole.save(path := tmp_path_factory.mktemp("large") / "step")
    return path


def test_it_is_under_three_times_its_weights_and_loses_no_state(whole, folder):
    assert sum(file.stat().st_size for file in folder.iterdir()) < 2.7 * 4 * (600 + 64) * 900
    loaded = trainhlo.load(folder)
    np.testing.assert_equal(loaded.initial_state, whole.initial_state)
    for ours, theirs in zip(loaded.reference.cases, whole.reference.cases, strict=True):
        np.testing.assert_equal(*(x.arguments(whole.signature, whole.initial_state) for x in (ours, theirs)))
    assert not trainhlo.verify(loaded).unjudged


def test_it_can_be_saved_again_and_converted(folder, tmp_path):
    trainhlo.load(folder).save(tmp_path / "again")
    assert (tmp_path / "again/cases.safetensors").stat().st_size == (folder / "cases.safetensors").stat().st_size
    trainhlo.verify(trainhlo.load(tmp_path / "again").narrowed(), precision="tf32")


def one_element(amount):
    return lambda new, old: new + amount * (np.arange(new.size) == 530_000).reshape(new.shape).astype(new.dtype)


@pytest.mark.parametrize(
    "fault",
    [lambda new, old: old, lambda new, old: new + 0.05 * (new - old), one_element(0.1), one_element(np.nan)],
    ids=["no update", "5% too large", "one element", "NaN"],
)
def test_a_sketch_measures_a_fault_as_the_whole_tensor_does(whole, folder, fault):
    def runtime(module):
        run = compile_for_xla(module)

        def faulty(*arrays):
            old = np.array(arrays[0])
            new, *rest = run(*arrays)
            return [fault(np.asarray(new), old), *rest]

        return faulty

    exact, sketched = (compare(x, runtime).mismatches for x in (whole, trainhlo.load(folder)))
    assert exact and {x.case: x.error for x in sketched} == pytest.approx({x.case: x.error for x in exact}, rel=0.15)


def test_a_reader_that_follows_the_docs_gets_the_same_tensors(whole, folder):
    assert json.loads((folder / "signature.json").read_text())["features"] == ["sketches", "zeros"]
    initial, tensors = load_file(folder / "state.safetensors"), load_file(folder / "cases.safetensors")
    with safe_open(folder / "cases.safetensors", "numpy") as file:
        entry, case = json.loads(file.metadata()["trainhlo.cases"])[0][1], whole.reference.cases[1]
    for name in ("model.0.weight", "optimizer.state.0.weight.exp_avg_sq"):
        codes = tensors[entry["offsets"][name]].astype(int)
        offset = np.where(codes % 128, 2.0 ** (codes % 128 - 101), 0) * np.where(codes >= 128, -1, 1)
        np.testing.assert_equal(initial.get(name, 0) + offset.astype(np.float32), case.state[name])
    values, sums = case.expected["model.0.weight"].ravel(), np.zeros(509)
    for number, block in enumerate(np.split(values, [521_216])):
        stream, i = np.array(list(hashlib.shake_128(b"%d" % number).digest(70_000))), np.arange(block.size)
        np.add.at(sums, i % 509, np.where(stream[i // 8] >> (7 - i % 8) & 1, -block, block))
    np.testing.assert_allclose(tensors[entry["sketches"]["model.0.weight"]], sums, atol=1e-12)


def test_a_step_that_needs_its_weights_as_it_left_them_keeps_them_whole(tmp_path):
    weight = torch.nn.Parameter(torch.nn.functional.normalize(torch.randn(600, 600)))
    optimizer = torch.optim.SGD([weight], lr=50)

    def step(x):
        assert (weight.norm(dim=1) - 1).abs().max() < 1e-3
        optimizer.zero_grad()
        (x @ weight).square().mean().backward()
        optimizer.step()
        weight.data.copy_(torch.nn.functional.normalize(weight.data))

    trainhlo.export(step, (torch.randn(8, 600),), state={"weight": weight, "optimizer": optimizer}).save(tmp_path / "x")
    loaded = trainhlo.load(tmp_path / "x")
    assert isinstance(loaded.reference.cases[1].state["weight"], np.ndarray)
    trainhlo.verify(loaded)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_rounded_state_has_exact_codes(dtype):
    random = np.random.default_rng(0)
    initial = (random.normal(size=10**6) * random.integers(2, size=10**6)).astype(dtype)
    array = (initial + random.normal(size=10**6) * 2.0 ** random.integers(-40, 4, 10**6)).astype(dtype)
    coarse = offsets.rounded(array, initial)
    assert (np.minimum(array, initial) <= coarse).all() and (coarse <= np.maximum(array, initial)).all()
    np.testing.assert_equal(np.asarray(offsets.encoded(coarse, initial)), coarse)
    assert offsets.encoded(array, initial) is None and offsets.rounded(array * dtype("nan"), initial) is None


def test_a_constant_error_keeps_its_norm():
    assert np.linalg.norm(sums_of(np.ones(4 * 10**6, np.float32))) == pytest.approx(2000, rel=0.1)
