"""Finding a runtime, and what each built-in one takes and refuses."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps

import trainhlo


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"runtime": "tvm"}, trainhlo.ArgumentError, "unknown runtime 'tvm': use xla, iree, reference"),
        ({"runtime": "no_such_package:make"}, trainhlo.CompileError, "cannot load the runtime no_such_package:make"),
        ({"runtime": "math:pi"}, trainhlo.CompileError, "is not a function"),
        ({"runtime": lambda module: 1 / 0}, trainhlo.CompileError, "cannot compile the module: ZeroDivisionError"),
        ({"runtime": lambda module: lambda *arrays: arrays}, trainhlo.CompileError, "returned 7 results"),
        ({"runtime": lambda module: lambda *arrays: arrays[:6]}, trainhlo.CompileError, r"float32\[8,3\] for outputs"),
        ({"runtime": lambda module: sys.exit(0)}, trainhlo.CompileError, "cannot compile the module: SystemExit: 0"),
        ({"runtime": lambda module: lambda *_: sys.exit()}, trainhlo.CompileError, "fails to run the module: SystemEx"),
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


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_every_dtype_passes_through_each_runtime(runtime):
    dtypes = ("bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64", "complex64")
    state = {dtype: np.array([0, 1, 3]).astype(dtype) for dtype in dtypes}
    state |= {"fine": np.array(1 + 2.0**-40), "turn": np.complex64([1j]), "empty": np.zeros((0, 2), np.float32)}
    exported = toy_steps.from_jax(lambda state: ({name: x + x for name, x in state.items()}, None), state, tolerance=0)
    assert [found.error for found in trainhlo.verify(exported, runtime).comparisons] == [0] * 2 * len(state)


def test_the_interpreter_refuses_an_op_that_would_end_the_process():
    exported = toy_steps.from_jax(lambda state: (state, jnp.fft.rfft(state["w"])), {"w": np.ones(4, np.float32)})
    with pytest.raises(trainhlo.CompileError, match=r"does not implement stablehlo\.fft"):
        exported.compile("reference")
