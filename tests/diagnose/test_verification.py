"""`verify` can fail, and names the tensor. Runtimes and kernels are judged by it."""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

import trainhlo
from trainhlo.diagnose.verification import compare, distance
from trainhlo.hlo import ir
from trainhlo.run.xla.executable import XlaExecutable


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


def returned(module):
    return list(ir.body(ir.functions(module)["main"]).operations)[-1].operands


def argument(module, index):
    return ir.body(ir.functions(module)["main"]).arguments[index]


def wrong_op(module):
    update = returned(module)[1].owner.operation
    with mlir.InsertionPoint(update):
        ir.replace(update, [stablehlo.add(*update.operands)])


def swapped_argument(module):
    update = returned(module)[0].owner.operation
    update.operands[0], update.operands[1] = update.operands[1], update.operands[0]


def frozen_buffer(module):
    returned(module)[2] = argument(module, 2)


def frozen_counter(module):
    returned(module)[3] = argument(module, 3)


def test_a_correct_runtime_passes(exported):
    report = trainhlo.verify(exported)
    assert str(report).startswith("xla matches eager PyTorch\n  case 0: 6 tensors agree")
    assert len(report.comparisons) == 12


@pytest.mark.parametrize(
    ("fault", "name"),
    [(wrong_op, "scale"), (swapped_argument, "weight"), (frozen_buffer, "running_mean"), (frozen_counter, "steps")],
)
def test_a_planted_fault_is_named(exported, fault, name):
    parts = exported.signature, exported.initial_state, exported.reference
    faulty = trainhlo.ExportedStep(toy_steps.edited(exported.module, fault), *parts)
    with pytest.raises(trainhlo.VerificationError, match=f"case 0: 1 of 6 tensors differ\n    {name} is off by"):
        trainhlo.verify(faulty)


def test_a_runtime_that_swaps_two_arguments_fails(exported):
    def swapping(module):
        run = XlaExecutable(module)
        return lambda first, second, *rest: run(second, first, *rest)

    assert {found.name for found in compare(exported, swapping).mismatches} == {"weight", "scale"}


def test_a_fault_that_only_a_later_step_shows_is_found(exported):
    def forgetful(module):
        run = XlaExecutable(module)
        return lambda weight, scale, mean, *rest: run(weight, scale, np.zeros_like(mean), *rest)

    assert [(found.case, found.name) for found in compare(exported, forgetful).mismatches] == [(1, "running_mean")]


def test_there_is_no_verdict_without_a_reference(exported):
    with pytest.raises(trainhlo.VerificationError, match="no reference"):
        trainhlo.verify(trainhlo.ExportedStep(exported.module, exported.signature, exported.initial_state))


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([np.nan, 4, -np.inf], [np.nan, 1, -np.inf], 3),
        ([np.nan, 1], [1.0, 1], math.inf),
        ([1.0], [np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([2**60], [2**60 + 1], 1),
        (True, False, 1),
        (3 + 4j, 0j, 5),
    ],
)
def test_distance(got, expected, error):
    assert distance(np.array(got), np.array(expected)) == error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"runtime": "tvm"}, trainhlo.ArgumentError, "unknown runtime 'tvm': use xla, iree, reference"),
        ({"runtime": "no_such_package:make"}, trainhlo.CompileError, "cannot load the runtime no_such_package:make"),
        ({"runtime": "math:pi"}, trainhlo.CompileError, "is not a function"),
        ({"runtime": lambda module: 1 / 0}, trainhlo.CompileError, "cannot compile the module: ZeroDivisionError"),
        ({"runtime": lambda module: lambda *arrays: arrays}, trainhlo.CompileError, "returned 7 results"),
        ({"runtime": lambda module: lambda *arrays: arrays[:6]}, trainhlo.CompileError, r"float32\[8,3\] for outputs"),
        ({"device": "cpu:9"}, trainhlo.CompileError, "no device 'cpu:9'; it has cpu:0"),
        ({"runtime": "iree", "device": "abacus"}, trainhlo.ArgumentError, "IREE has no device 'abacus'"),
        ({"kernels": {"my.gelu": abs}}, trainhlo.ArgumentError, "no composite named 'my.gelu'; it has none"),
    ],
)
def test_a_runtime_that_cannot_run_the_step_is_explained(exported, options, error, message):
    with pytest.raises(error, match=message):
        trainhlo.verify(exported, **options)


def test_a_missing_iree_says_how_to_install_it(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.runtime", None)
    with pytest.raises(trainhlo.CompileError, match="pip install iree-base-compiler"):
        exported.compile("iree")


def test_a_device_is_named_or_given(exported):
    for device in ("cpu", "cpu:0", jax.devices()[0]):
        assert trainhlo.verify(exported, device=device).comparisons


@pytest.fixture(scope="module")
def with_composites():
    @functools.partial(jax.lax.composite, name="my.scale")
    def scale(x, *, factor, mode, twice, axes):
        return x * factor, x.sum()

    @functools.partial(jax.lax.composite, name="my.block")
    def block(x):
        return scale(x, factor=3.0, mode='say "a"', twice=True, axes=(0, 1))[0] + 1

    def fn(state):
        w, total = scale(block(state["w"]), factor=0.5, mode="b", twice=False, axes=(2,))
        return {"w": w}, total

    return toy_steps.from_jax(fn, {"w": np.float32([1, 2, 3])})


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_a_kernel_gets_the_attributes_and_is_judged(with_composites, runtime):
    seen = []

    def kernel(x, factor, **attributes):
        seen.append(attributes)
        return x * factor, jnp.sum(x)

    trainhlo.verify(with_composites, runtime, kernels={"my.scale": kernel})
    assert sorted(seen, key=lambda attributes: attributes["twice"]) == [
        {"mode": "b", "twice": False, "axes": [2]},
        {"mode": 'say "a"', "twice": True, "axes": [0, 1]},
    ]
    with pytest.raises(trainhlo.VerificationError, match="w is off by"):
        trainhlo.verify(with_composites, runtime, kernels={"my.block": lambda x: x * 3})


def test_a_kernel_may_call_a_library(with_composites):
    def by_lapack(x):
        return jnp.linalg.solve(jnp.eye(3) / 3, x) + 1

    assert trainhlo.verify(with_composites, kernels={"my.block": by_lapack}).comparisons


def test_a_kernel_may_hold_a_table(with_composites):
    table = np.arange(1000, dtype=np.float32) * 3 + 1
    assert (
        compare(with_composites, "xla", kernels={"my.block": lambda x: jnp.take(table, x.astype(int))})
        .comparisons[0]
        .error
        == 0
    )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x[:2], r"returns \(float32\[2\]\) for \(float32\[3\]\), but the composite returns \(float32\[3\]\)"),
        (lambda x: x.astype(jnp.float16), r"returns \(float16\[3\]\)"),
        (lambda x: (x, x), r"returns \(float32\[3\], float32\[3\]\)"),
        (lambda x, y: x, r"my.block fails on \(float32\[3\]\): TypeError"),
        (lambda x: jax.pure_callback(np.abs, x, x), "cannot call back into Python"),
    ],
)
def test_a_kernel_of_the_wrong_shape_is_refused(with_composites, kernel, message):
    with pytest.raises(trainhlo.CompileError, match=message):
        with_composites.compile(kernels={"my.block": kernel})


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_every_dtype_passes_through_each_runtime(runtime):
    dtypes = ("bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64", "complex64")
    state = {dtype: np.array([0, 1, 3]).astype(dtype) for dtype in dtypes}
    state |= {"fine": np.array(1 + 2.0**-40), "turn": np.complex64([1j]), "empty": np.zeros((0, 2), np.float32)}
    exported = toy_steps.from_jax(lambda state: ({name: x + x for name, x in state.items()}, None), state, tolerance=0)
    assert not trainhlo.verify(exported, runtime).mismatches


def test_the_interpreter_refuses_an_op_that_would_end_the_process():
    exported = toy_steps.from_jax(lambda state: (state, jnp.fft.rfft(state["w"])), {"w": np.ones(4, np.float32)})
    with pytest.raises(trainhlo.CompileError, match=r"does not implement stablehlo\.fft"):
        exported.compile("reference")
