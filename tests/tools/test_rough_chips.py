"""A runtime that crashes, hangs, stops working or fails only once gets a true verdict, in few compilations."""

import itertools
import json
import os
import subprocess
import time

import jax.numpy as jnp
import numpy as np
import pytest
import rough_runtimes
import toy_steps
from toy_chip import chip

import trainhlo
from trainhlo.cli import main
from trainhlo.run.xla.executable import XlaExecutable


def step_of(function):
    return toy_steps.from_jax(lambda state: ({"w": function(state["w"])}, None), {"w": np.float32([0.1, 0.5, 2])})


@pytest.fixture(scope="module")
def squash():
    return step_of(lambda w: jnp.exp(jnp.tanh(w)))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(faults):
    return {" ".join(fault.ops).replace("stablehlo.", ""): fault.verdict for fault in faults}


def test_a_crash_is_saved_with_its_stderr_and_the_search_goes_on(tmp_path, capsys):
    step_of(lambda w: jnp.sin(jnp.tanh(w))).save("step")
    assert main(["bisect", "step", "--runtime=rough_runtimes:crashes", "--all", "--json"]) == 1
    tanh, sine = json.loads(capsys.readouterr().out)
    assert (tanh["ops"], tanh["verdict"], sine["verdict"]) == (["stablehlo.tanh"], "crashed", "rejected")
    assert "Aborted" in tanh["problem"] and "check failed" in (tmp_path / tanh["reproducer"] / "stderr.txt").read_text()
    assert main(["verify", tanh["reproducer"], "--runtime=rough_runtimes:crashes"]) == 1
    assert r"stderr: tanh.cc:7: \x1b[31mcheck failed" in capsys.readouterr().err


def test_a_hang_ends_with_the_compilers_that_it_has_started(tmp_path):
    with pytest.raises(trainhlo.CompileError, match="still compiling the module after 3 s") as caught:
        trainhlo.verify(step_of(jnp.tanh), "rough_runtimes:hangs", timeout=3)
    assert caught.value.verdict == "hung"
    command = ["ps", "-o", "stat=", "-p", (tmp_path / "compilers").read_text().strip()]
    for _ in range(100):
        if not (state := subprocess.run(command, capture_output=True, text=True).stdout.strip(" \nZs+")):
            break
        time.sleep(0.1)
    assert not state


def test_an_exit_with_status_zero_is_no_success(squash):
    with pytest.raises(trainhlo.CompileError, match=r"crashes while compiling the module \(exit status 0\)"):
        trainhlo.verify(squash, "rough_runtimes:exits")


def test_a_compiler_that_dies_of_a_signal_has_crashed(squash):
    fault = trainhlo.bisect(squash, rough_runtimes.segfaults)
    assert verdicts([fault]) == {"tanh": "crashed"} and "stderr:  out of registers" in str(fault)


def test_a_lost_device_blames_no_other_op(squash, monkeypatch):
    faults = trainhlo.find_faults(squash, "rough_runtimes:wedges")
    assert verdicts(faults) == {"tanh": "rejected"}
    faults[0].save("tanh")
    with pytest.raises(trainhlo.CompileError, match="device lost"):
        trainhlo.verify(trainhlo.load("tanh"), "rough_runtimes:wedges")
    monkeypatch.setattr(rough_runtimes, "lost", [])
    with pytest.raises(trainhlo.CompileError, match=r"(?s)does not work.*in need of a reset.*device lost"):
        trainhlo.find_faults(squash, rough_runtimes.wedges)


def test_a_device_that_is_lost_for_good_keeps_the_faults_before(monkeypatch):
    monkeypatch.setattr(rough_runtimes, "lost", [])
    with pytest.raises(trainhlo.CompileError, match=r"(?s)stopped working.*Found before that: stablehlo.sine"):
        trainhlo.find_faults(step_of(lambda w: jnp.exp(jnp.tanh(jnp.sin(w)))), rough_runtimes.wedges)


def test_the_command_saves_the_faults_before_a_device_is_lost_for_good(capsys):
    step_of(lambda w: jnp.exp(jnp.tanh(jnp.sin(w)))).save("step")
    assert main(["bisect", "step", "--runtime=rough_runtimes:burns_out", "--all", "--json"]) == 2
    printed = capsys.readouterr()
    (sine,) = json.loads(printed.out)
    assert trainhlo.load(sine["reproducer"]).op_counts() == {"stablehlo.sine": 1}
    assert "stopped working after a module with" in printed.err and "stablehlo.tanh" in printed.err


@pytest.mark.parametrize("command", [["bisect", "step"], ["verify", "step", "step"]])
def test_a_missing_compiler_blames_no_op(squash, capsys, command):
    squash.save("step")
    assert main([*command, "--runtime=rough_runtimes:not_installed"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "does not work" in printed.err and "no-such-compiler" in printed.err


@pytest.mark.parametrize("wrong_calls", [{0}, {0, 3}, set(range(0, 1000, 3))], ids=["once", "twice", "every third"])
def test_a_fault_that_comes_and_goes_blames_no_op(squash, wrong_calls):
    calls = itertools.count()

    def flaky(module):
        executable = XlaExecutable(module)
        return lambda *arrays: [np.asarray(x) + (next(calls) in wrong_calls) for x in executable(*arrays)]

    with pytest.raises(trainhlo.VerificationError, match="the fault does not repeat"):
        trainhlo.find_faults(squash, flaky)


@pytest.mark.parametrize(("faulty", "most"), [(chip(lacks=["tanh"]), 15), (chip(wrong={"tanh": 1.1}), 6)])
def test_one_op_among_hundreds_takes_few_compilations(faulty, most):
    def long(w):
        for i in range(40):
            w = jnp.tanh(w) if i == 33 else jnp.cos(w + i) * 2
        return w

    modules = []
    fault = trainhlo.bisect(step_of(long), lambda module: modules.append(module) or faulty(module))
    assert fault.ops == ("stablehlo.tanh",) and len(modules) <= most


def test_a_limit_on_a_modules_arguments_is_not_taken_for_an_ops_fault():
    def narrow(module):
        assert len(trainhlo.module_types(module)[0]) <= 2
        return chip(lacks=["tanh"])(module)

    step = step_of(lambda w: jnp.exp(jnp.tanh(jnp.cos(w) * w + w)) - w)
    assert verdicts(trainhlo.find_faults(step, narrow)) == {"tanh": "rejected"}


def test_a_suite_has_a_verdict_for_each_artifact(squash, capsys):
    good = step_of(jnp.exp)
    wrong = trainhlo.ExportedStep(good.module, good.signature, {"w": np.ones(3, "f")}, good.reference)
    steps = {"crashed": squash, "passed": good, "rejected": step_of(jnp.sin), "wrong": wrong}
    for name, step in steps.items():
        step.save(name)
    assert main(["verify", *steps, "--runtime=rough_runtimes:crashes", "--json"]) == 1
    assert [(entry["path"], entry["verdict"]) for entry in json.loads(capsys.readouterr().out)] == [
        (x, x) for x in steps
    ]
    assert main(["verify", "passed", "passed"]) == 0 and capsys.readouterr().out.count("passed: passed") == 2


def test_what_a_child_prints_goes_to_stderr(squash, capsys):
    trainhlo.verify(squash, "rough_runtimes:chatty", "npu:1")
    printed = capsys.readouterr()
    assert not printed.out and "compiling for npu:1 in " in printed.err and f" {os.getpid()}\n" not in printed.err


@pytest.mark.parametrize(
    ("runtime", "timeout", "message"), [(XlaExecutable, 5, "by name"), ("xla", 0, "above 0"), ("xla", "5", "above 0")]
)
def test_a_timeout_that_cannot_hold_is_refused(squash, runtime, timeout, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.verify(squash, runtime, timeout=timeout)
