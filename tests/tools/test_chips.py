"""A chip that rounds its products, lacks ops or has several faults."""

import dataclasses
import functools
import json

import bring_up
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from jax import lax
from toy_chip import chip

import trainhlo
from trainhlo.cli import main
from trainhlo.run.xla.executable import XlaExecutable


@functools.cache
def rung(name):
    return bring_up.export(name)


def names(faults):
    return sorted(" ".join(fault.ops).replace("stablehlo.", "") for fault in faults)


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
@pytest.mark.parametrize("name", ["convolution", "layer_norm"])
def test_a_correct_chip_passes_and_is_told_how(name, precision):
    assert f"allowing for {precision}" in str(trainhlo.verify(rung(name), chip(precision), precision=precision))
    trainhlo.verify(rung(name), precision=precision)


def test_the_report_names_the_finest_precision_that_would_pass():
    exported = rung("layer_norm")
    for rounds, given in ("tf32", None), ("bf16", "tf32"):
        with pytest.raises(trainhlo.VerificationError, match=f"would pass with precision='{rounds}'"):
            trainhlo.verify(exported, chip(rounds), precision=given)
    assert "--precision tf32" in str(trainhlo.bisect(exported, chip("tf32")))
    with pytest.raises(trainhlo.VerificationError) as caught:
        trainhlo.verify(exported, chip("bf16", wrong={"rsqrt": 1.05}))
    assert "would pass" not in str(caught.value)
    with pytest.raises(trainhlo.ArgumentError, match="use 'bf16' or 'tf32'"):
        trainhlo.verify(exported, precision="fp8")


@pytest.mark.parametrize(("name", "op"), [("layer_norm", "rsqrt"), ("convolution", "convolution")])
def test_a_fault_of_five_percent_shows_through_the_rounding(name, op):
    faulty = chip("bf16", wrong={op: 1.05})
    with pytest.raises(trainhlo.VerificationError):
        trainhlo.verify(rung(name), faulty, precision="bf16")
    fault = trainhlo.bisect(rung(name), faulty, precision="bf16")
    assert names([fault]) == [op] and fault.origin.layer.startswith("model.")
    trainhlo.verify(fault.reproducer, chip("bf16"))


def test_a_fault_of_the_module_gets_no_allowance():
    exported = toy_steps.regression()
    first = exported.reference.cases[0]
    wrong = dataclasses.replace(first, expected=first.expected | {"weight": first.expected["weight"] * 1.2})
    step = trainhlo.ExportedStep(
        exported.module, exported.signature, exported.initial_state, trainhlo.Reference((wrong,))
    )
    with pytest.raises(trainhlo.VerificationError, match="weight is off"):
        trainhlo.verify(step, precision="bf16")


def test_what_rounding_decides_is_excused_or_not_judged():
    x = np.float32([[1, 1 + 2**-12], [1, 3], [3, 1], [5, 1], [1, 5], [1, 7]])

    def fn(state, x):
        scores = x @ state["w"]
        return state, (scores.argmax(1), scores[0, 1] - scores[0, 0], scores.sum())

    exported = toy_steps.from_jax(fn, {"w": np.eye(2, dtype=np.float32)}, x)
    assert trainhlo.verify(exported, chip("bf16"), precision="bf16").unjudged == ("outputs.1",)


@pytest.mark.sweep
def test_one_run_lists_each_kind_once_with_its_reproducer(tmp_path, capsys):
    rung("layer_norm").save(tmp_path / "step")
    command = [
        "bisect",
        str(tmp_path / "step"),
        "--runtime=rough_runtimes:several",
        "--all",
        f"--output={tmp_path}/ops",
    ]
    assert main([*command, "--json"]) == 1
    found = {fault["ops"][0]: fault for fault in json.loads(capsys.readouterr().out)}
    verdicts = {name.removeprefix("stablehlo."): fault["verdict"] for name, fault in found.items()}
    assert verdicts == {"rsqrt": "wrong", "tanh": "rejected", "power": "rejected"}
    tanh = found["stablehlo.tanh"]
    assert tanh["layer"] == "model.2" and "bring_up.py:" in tanh["source"] and "stablehlo.tanh" in tanh["module"]
    assert trainhlo.load(tanh["reproducer"]).op_counts() == {"stablehlo.tanh": 1}
    assert main(command) == 1 and "Fault 3 of 3: stablehlo.power" in capsys.readouterr().out
    assert main([*command[:2], "--runtime=xla", "--all", "--json"]) == 0 and json.loads(capsys.readouterr().out) == []


@pytest.mark.parametrize(
    ("runtime", "faulty"),
    [
        (chip(lacks=["cosine"]), ["cosine"]),
        (chip(lacks=["maximum"]), ["maximum"]),
        (chip(wrong={"sine": 2}, lacks=["while"]), ["sine", "while"]),
        (chip(wrong={"cosine": 2, "sine": 2}), ["cosine", "sine"]),
        (XlaExecutable, []),
    ],
)
def test_an_op_is_not_blamed_for_one_inside_it(runtime, faulty):
    def fn(state):
        w = lax.fori_loop(0, 2, lambda _, w: jnp.sin(w), lax.composite(jnp.cos, "my.cosine")(state["w"]))
        return {"w": w}, w.max()

    assert names(trainhlo.find_faults(toy_steps.from_jax(fn, {"w": np.float32([0.1, 2])}), runtime)) == faulty


def test_convert_rewrites_what_the_chip_lacks_or_says_what_it_cannot(tmp_path, capsys):
    exported, lacks = rung("convolution"), {"convolution", "reduce_window", "select_and_scatter", "reverse", "rsqrt"}
    has = {name.removeprefix("stablehlo.") for name in exported.op_counts()} | {"slice", "concatenate"}
    exported.save(tmp_path / "step")
    command = ["convert", f"{tmp_path}/step", "-o", f"{tmp_path}/fitted", "--supported", f"{tmp_path}/ops"]
    (tmp_path / "ops").write_text("\n".join(has - lacks - {"divide"}))
    assert main(command) == 2 and not (tmp_path / "fitted").exists()
    assert "stablehlo.divide" in (message := capsys.readouterr().err) and "would need divide" in message
    (tmp_path / "ops").write_text("\n".join(has - lacks))
    assert main(command) == 0 and main(["inspect", *command[3:]]) == 0
    trainhlo.verify(trainhlo.load(tmp_path / "fitted"), chip("bf16", lacks), precision="bf16")


def test_inspect_and_convert_honour_element_types(tmp_path, capsys):
    def fn(state, x):
        half = jnp.tanh(state["w"] @ x) * jnp.bfloat16(0.3)
        return {"w": jnp.where(half > 0, half, x)}, (half.max(), (x > 0).T.any(0), x.astype(jnp.int64) * 2)

    x = np.random.default_rng(0).normal(size=(4, 4)).astype(jnp.bfloat16)
    exported = toy_steps.from_jax(fn, {"w": x.T.copy()}, x, tolerance=0.02)
    exported.save(tmp_path / "step")
    limited = {
        "tanh": "f32",
        "constant": "f32 i1 i64",
        "reduce": "f32 i32",
        "transpose": "f32 i32",
        "multiply": "f32 i64",
    }
    everything = {name.removeprefix("stablehlo."): "" for name in exported.op_counts()}

    def command(*words, **types):
        (tmp_path / "ops").write_text("\n".join(map(" ".join, (everything | limited | types).items())))
        return main([*words, f"--supported={tmp_path}/ops"]), capsys.readouterr()

    status, printed = command("inspect", f"{tmp_path}/step", "--json")
    missing = {
        name.removeprefix("stablehlo."): entry["dtypes"] for name, entry in json.loads(printed.out)["missing"].items()
    }
    assert status == 1 and missing == {name: ["bfloat16"] for name in ("tanh", "constant", "multiply")} | {
        "reduce": ["bfloat16", "bool"],
        "transpose": ["bool"],
    }
    convert = "convert", f"{tmp_path}/step", "-o", f"{tmp_path}/fitted"
    status, printed = command(*convert, multiply="f32 i32")
    assert status == 2 and "stablehlo.multiply int64" in printed.err and "--narrow" in printed.err
    assert command(*convert)[0] == 0 and command("inspect", f"{tmp_path}/fitted")[0] == 0
    trainhlo.verify(trainhlo.load(tmp_path / "fitted"))
