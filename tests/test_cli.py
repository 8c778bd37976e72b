"""`trainhlo verify`, `inspect`, `convert` and `compile`, and all of it where torch cannot be imported."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps

import trainhlo
from trainhlo.cli import main
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    path = tmp_path_factory.mktemp("regression") / "step"
    toy_steps.regression().save(path)
    return path


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A convolution, a matrix product, and one composite that two layers share."""

    @functools.partial(jax.lax.composite, name="my.squash")
    def squash(x):
        return jnp.tanh(x)

    def fn(state, images):
        maps = jax.lax.conv(images, state["kernel"], (1, 1), "SAME")
        return state, squash(squash(maps.reshape(2, 80) @ state["matrix"])).astype(jnp.bfloat16)

    def name_layers(module):
        composites = [op for op in ir.walk(module) if op.name == "stablehlo.composite"]
        for op, layer in zip(composites, ['model.é "0"', "model.head"], strict=True):
            metadata = {"nn_module_stack": {"model": "Net", layer: "Squash"}, "phase": "forward"}
            op.location = mlir.Location.name(json.dumps(metadata) + "aten__tanh")

    state = {"kernel": np.ones((5, 3, 3, 3), np.float32), "matrix": np.ones((80, 7), np.float32)}
    plain = toy_steps.from_jax(fn, state, np.ones((2, 3, 4, 4), np.float32))
    path = tmp_path_factory.mktemp("layers") / "step"
    trainhlo.ExportedStep(toy_steps.edited(plain.module, name_layers), plain.signature, state).save(path)
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


def test_the_exit_status_tells_a_mismatch_from_a_failure(run, regression, tmp_path, monkeypatch):
    (tmp_path / "idle_runtime.py").write_text("make = lambda module: lambda *arrays: [*arrays[:5], arrays[4]]")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert run("verify", regression)[0] == 0
    status, text = run("verify", regression, "--runtime", "idle_runtime:make")
    assert status == 1 and "weight is off by" in text
    assert run("verify", "nowhere") == (
        2,
        "trainhlo: nowhere does not exist: name the folder that holds signature.json\n",
    )


def test_inspect_counts_what_the_step_runs(run, layers):
    summary = json.loads(run("inspect", layers, "--json")[1])
    # A 3x3 window on 4x4 meets the image at 10 x 10 pairs of positions.
    assert summary["flops"] == 2 * (2 * 5 * 3 * 100) + 2 * (2 * 80 * 7)
    assert summary["state_bytes"] == 4 * (135 + 560)
    assert summary["ops"]["stablehlo.tanh"] == {"float32": 2}
    assert summary["ops"]["stablehlo.convert"] == {"float32->bfloat16": 1}
    assert [(form["name"], form["count"], form["operands"]) for form in summary["composites"]] == [
        ("my.squash", 2, ["float32[2,7]"])
    ]
    text = run("inspect", layers)[1]
    assert all(part in text for part in ("8.24 kFLOP", "State: 2 tensors, 2.78 kB", "args.0  float32[2,3,4,4]"))
    assert "aten__tanh" in run("inspect", layers, "--mlir")[1]


@pytest.mark.parametrize(
    "data",
    [
        b"convolution\nreshape\ndot_general\nconvert\ncomposite\n",
        b"\xef\xbb\xbfConvolution, RESHAPE;stablehlo.dot_general,\r\nconvert\tcomposite # tanh is next\r\n// tanh",
        '- "stablehlo.convolution"\n- ReshapeOp\n- DotGeneral\n1. `convert`\n2. composite'.encode("utf-16"),
    ],
)
def test_supported_reads_a_list_as_people_type_it(run, layers, tmp_path, data):
    (tmp_path / "ops.txt").write_bytes(data)
    status, text = run("inspect", layers, "--supported", tmp_path / "ops.txt", "--json")
    missing = {"stablehlo.tanh": {"count": 2, "layers": ['model.é "0"', "model.head"]}}
    assert (status, json.loads(text)) == (1, {"missing": missing, "composites": {"my.squash": 2}, "unknown": []})


def test_a_kernel_stands_for_its_decomposition_and_a_typo_is_shown(run, layers, tmp_path):
    path = tmp_path / "ops.txt"
    path.write_text("convolution reshape dot_general convert my.squash transpse")
    status, text = run("inspect", layers, "--supported", path)
    assert status == 0 and "has every op" in text and text.endswith(": transpse\n")
    path.write_text("# add")
    assert "names no StableHLO op" in run("inspect", layers, "--supported", path)[1]
    assert "No such file" in run("inspect", layers, "--supported", tmp_path / "absent")[1]


def test_convert_narrows_and_retargets(run, regression, tmp_path):
    assert run("convert", regression, "-o", tmp_path / "old", "--narrow", "--stablehlo-version", "0.19.0")[0] == 0
    converted = trainhlo.load(tmp_path / "old")
    assert (converted.stablehlo_version, converted.initial_state["steps"].dtype) == ("0.19.0", np.int32)
    trainhlo.verify(converted)


def iree_steps(vmfb: Path, state: dict, batch: dict, steps: int) -> dict:
    """Trains with IREE's own program, which reads and writes .npy files."""
    paths = {name: vmfb.with_name(f"{name}.npy") for name in state | batch}
    for name, array in (state | batch).items():
        np.save(paths[name], array)
    import iree._runtime_libs

    tool = Path(iree._runtime_libs.__path__[0], "iree-run-module")  # the launcher in bin/ starts Python each time
    command = [tool, f"--module={vmfb}", "--function=main", "--device=local-sync"]
    command += [f"--input=@{path}" for path in paths.values()] + [f"--output=@{paths[name]}" for name in state]
    for _ in range(steps):
        subprocess.run([*command, "--output=-"], check=True, capture_output=True)
    return {name: np.load(paths[name]) for name in state}


def test_compile_writes_a_file_that_iree_runs(run, regression, tmp_path):
    assert run("compile", regression, "-o", tmp_path / "step.vmfb")[0] == 0
    exported = trainhlo.load(regression)
    case = exported.reference.cases[1]
    for name, array in iree_steps(tmp_path / "step.vmfb", exported.initial_state, case.inputs, 2).items():
        np.testing.assert_allclose(array, case.expected[name], atol=1e-6)
    status, text = run("compile", regression, "-o", tmp_path / "other.vmfb", "--iree-backend", "abacus")
    assert status == 2 and "llvm-cpu" in text and not (tmp_path / "other.vmfb").exists()


def test_native_training_recovers_the_true_weights(tmp_path):
    toy_steps.python(EXAMPLES / "native_training.py", cwd=tmp_path)
    w, b = np.float32([2, -3, 0.5]), np.float32(1.5)
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    state = iree_steps(tmp_path / "native_training.vmfb", {"w": 0 * w, "b": 0 * b}, {"X": x, "y": x @ w + b}, 120)
    np.testing.assert_allclose([*state["w"], state["b"]], [*w, b], atol=1e-2)


def test_loading_verifying_and_training_need_no_torch(regression, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch is not installed', name='torch')")
    python = functools.partial(toy_steps.python, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert "xla matches eager PyTorch" in python("-m", "trainhlo", "verify", regression)

    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    np.savez(tmp_path / "train.npz", x=x, y=x @ np.float32([3, 1, -1]))
    example = EXAMPLES / "train_without_torch.py", regression, "--progress", "progress"
    runs = python(*example, "--steps", 1), python(*example, "--data", "train.npz", "--steps", 80)
    first, *_, last = map(float, re.findall(r"step \d+: (.*)", "".join(runs)))
    assert last < first / 100
    assert trainhlo.load_state(tmp_path / "progress")["steps"] == 81


def test_a_second_process_takes_the_compilation_from_the_cache(layers, tmp_path):
    script = (
        "import sys, jax, trainhlo;"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event));"
        "trainhlo.load(sys.argv[1]).compile()"
    )
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (toy_steps.python("-c", script, layers, cwd=tmp_path, env=env) for _ in range(2))
    assert "cache_hits" not in first and os.listdir(tmp_path / "cache")
    assert "cache_hits" in second and "cache_misses" not in second


@pytest.mark.parametrize("source", ["raise SystemExit(0)", "def make(module):\n    raise SystemExit(0)"])
def test_a_runtime_that_exits_does_not_pass(run, regression, tmp_path, monkeypatch, source):
    (tmp_path / "quitter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "quitter", raising=False)
    status, text = run("verify", regression, "--runtime", "quitter:make")
    assert status == 2 and "SystemExit" in text


def test_names_cannot_steer_the_terminal(run, tmp_path):
    name = "w\x1b[2J\r\nState: forged\x9b"
    exported = toy_steps.from_jax(lambda state: ({name: state[name] * 3}, None), {name: np.ones(2, "f")}, tolerance=1)
    exported.save(tmp_path / "step")
    (tmp_path / "ops.txt").write_text("add\n\x1b[2J")
    texts = [run("inspect", tmp_path / "step", *flags)[1] for flags in ([], ["--supported", tmp_path / "ops.txt"])]
    with pytest.raises(trainhlo.VerificationError) as raised:
        trainhlo.verify(exported, lambda module: lambda w: [w])
    for text in (*texts, str(raised.value)):
        assert "\\x1b[2J" in text and all(line.isprintable() for line in text.split("\n"))
        assert "\nState: forged" not in text


def test_inspect_says_whose_data_an_artifact_holds(run, regression, layers):
    assert "holds the weights and the example batch\n" in run("inspect", regression)[1]
    assert "holds the weights\n" in run("inspect", layers)[1]
