"""The runner chooses a form for each large matmul, keeps that choice, and gives the same bits with any."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax
from toy_steps import portable

from trainhlo import cache
from trainhlo.hlo import ir
from trainhlo.passes import apply_passes
from trainhlo.passes.cpu import matmuls
from trainhlo.passes.inline import inline_calls
from trainhlo.run.xla import cpu, tuning
from trainhlo.run.xla.executable import XlaExecutable

GRADIENT = matmuls.Matmul(((48, 32), (48, 40)), (0, 0), "float32", "float32")


@pytest.fixture(autouse=True)
def small_matmuls_and_a_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(matmuls, "LARGE", 1000)
    monkeypatch.setenv("TRAINHLO_CACHE", str(tmp_path / "cache"))


def step_with(axes, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = [(size, 48) if axis else (48, size) for size, axis in zip((32, 40), axes, strict=True)]
    arrays = [rng.integers(-9, 9, shape).astype(dtype) for shape in shapes]

    def step(a, b):
        return lax.dot_general(a, b, ((axes[:1], axes[1:]), ((), ())), preferred_element_type=np.float32)

    return portable(step, *arrays), arrays, np.asarray(step(*arrays))


def pretend(monkeypatch, fastest, best_rate=np.inf):
    """Let one form seem twice as fast as the others. Return the list of the timings that are taken."""
    timings = []
    monkeypatch.setattr(tuning, "_best_rate", lambda *_: best_rate)
    monkeypatch.setattr(tuning, "_seconds", lambda xs: timings.append(len(xs)) or {x: 2 - (x == fastest) for x in xs})
    return timings


def barriers(bytecode):
    with ir.opened(cpu.tune_for_cpu(bytecode)) as module:
        return sum(op.name.endswith("barrier") for op in ir.walk(module))


@pytest.mark.parametrize(
    ("axes", "dtype"), [*zip(itertools.product((0, 1), repeat=2), ["float32"] * 3 + ["bfloat16"], strict=True)]
)
def test_every_form_computes_the_matmul(axes, dtype, monkeypatch):
    monkeypatch.setenv("TRAINHLO_CACHE", "")
    bytecode, arrays, expected = step_with(axes, dtype)
    for name, form in GRADIENT.forms().items():
        passes = [lambda module, form=form: matmuls.rewrite_matmuls(module, lambda _: form), inline_calls]
        rewritten = apply_passes(bytecode, passes)
        assert barriers(rewritten) == form.is_swapped + (form.copied is not None)
        np.testing.assert_array_equal(XlaExecutable(rewritten)(*arrays)[0], expected, name)


def test_the_choice_is_made_once_and_then_kept(monkeypatch):
    monkeypatch.setattr(tuning.np, "array_equal", lambda *_: True)  # which depends on the processor
    bytecode, timings = step_with((0, 0))[0], pretend(monkeypatch, "swapped")
    assert barriers(bytecode) == 1 and timings == [1, 5]
    timings = pretend(monkeypatch, "plain")
    assert barriers(bytecode) == 1 and not timings
    cache.write("swap", GRADIENT)  # as after a crash
    assert barriers(bytecode) == 0 and timings


def test_a_form_that_rounds_otherwise_does_not_win(monkeypatch):
    apply = matmuls.Form.apply
    monkeypatch.setattr(matmuls.Form, "apply", lambda form, *args: apply(form, *args) * (1 + form.is_swapped * 2**-23))
    pretend(monkeypatch, "swapped")
    assert tuning.fastest_form(GRADIENT, cpu.compile_for_cpu) == matmuls.Form()


def test_a_matmul_near_the_best_rate_is_timed_in_one_form(monkeypatch):
    timings = pretend(monkeypatch, "swapped", best_rate=GRADIENT.flops / 2)
    assert tuning.fastest_form(GRADIENT, cpu.compile_for_cpu) == matmuls.Form() and timings == [1]


@pytest.mark.parametrize("is_off", [True, False], ids=["off", "under a file"])
def test_without_a_cache_nothing_is_timed(monkeypatch, tmp_path, is_off):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRAINHLO_CACHE", "" if is_off else str(tmp_path / "file"))
    timings = pretend(monkeypatch, "swapped")
    assert barriers(step_with((0, 0))[0]) == 0 and not timings


def test_a_huge_matmul_is_not_timed(monkeypatch):
    timings, huge = pretend(monkeypatch, "swapped"), jax.ShapeDtypeStruct((2**15, 2**15), np.float32)
    assert barriers(portable(lambda a: a @ a, huge)) == 0 and not timings


def test_real_timings_end_in_a_choice(monkeypatch):
    monkeypatch.setattr(tuning, "_GOOD_SHARE", np.inf)
    with jax.default_device(jax.devices("cpu")[0]):
        form = tuning.fastest_form(GRADIENT, cpu.compile_for_cpu)
    assert GRADIENT.forms()[cache.read(GRADIENT)] == form
