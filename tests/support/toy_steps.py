"""Small steps written in JAX, for the tests of the half of the library that needs no torch."""

import collections
import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import trainhlo
from trainhlo.artifact import tree
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import call_module
from trainhlo.passes import apply_passes
from trainhlo.passes.simplify import remove_redundant_ops

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: object
    label: str = "train"


def from_jax(fn, state: dict, *args, tolerance: float = 1e-5, **signature_options) -> trainhlo.ExportedStep:
    """Exports `fn(state, *args) -> (state, outputs)`, with two of JAX's own steps as the reference."""

    def flat(*arrays):
        inputs = iter(arrays[len(state) :])
        new_state, outputs = fn(dict(zip(state, arrays, strict=False)), *tree.map_leaves(lambda _: next(inputs), args))
        examples.append(outputs)
        return [*(new_state[name] for name in state), *tree.leaves(outputs)]

    examples, cases, start, inputs = [], [], state, tree.leaves(args)
    with jax.enable_x64(True):
        lowered = jax.jit(flat, keep_unused=True).lower(*state.values(), *inputs)
        signature = trainhlo.Signature.from_example(state, args, outputs=examples[0], **signature_options)
        run = lowered.compile()
        for _ in range(2):
            results = map(np.asarray, run(*start.values(), *inputs))
            expected = dict(zip((spec.name for spec in signature.results), results, strict=True))
            named = dict(zip((spec.name for spec in signature.inputs), inputs, strict=True))
            cases.append(trainhlo.Case(named, start if cases else {}, expected, dict.fromkeys(expected, tolerance)))
            start = {name: expected[name] for name in state}
    return trainhlo.ExportedStep(lowered.as_text(debug_info=True), signature, state, trainhlo.Reference(tuple(cases)))


def regression_batch(seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(seed).normal(size=(8, 3)).astype(np.float32)
    return x, x @ np.float32([1, -2, 3])


def regression() -> trainhlo.ExportedStep:
    """Two weight vectors of one shape, a buffer, a 64-bit counter and a learning rate."""

    def step(state, x, y):
        def loss_of(weight, scale):
            return jnp.mean(((x * scale) @ weight - y) ** 2)

        loss, (weight, scale) = jax.value_and_grad(loss_of, (0, 1))(state["weight"], state["scale"])
        return {
            "weight": state["weight"] - state["lr"] * weight,
            "scale": state["scale"] - state["lr"] * scale / 10,
            "running_mean": 0.9 * state["running_mean"] + 0.1 * x.mean(0),
            "steps": state["steps"] + 1,
            "lr": state["lr"],
        }, loss

    state = {
        "weight": np.float32([0.1, 0.2, 0.3]),
        "scale": np.ones(3, np.float32),
        "running_mean": np.zeros(3, np.float32),
        "steps": np.array(0),
        "lr": np.array(0.1, np.float32),
    }
    return from_jax(
        step, state, *regression_batch(), arg_names=("x", "y"), aliases={"weight": ["tied"]}, nonzero=["lr"]
    )


def portable(fn, *arrays) -> bytes:
    with ir.opened(jax.jit(fn).lower(*arrays).as_text()) as module:
        return ir.serialize(module)


def edited(bytecode: bytes, edit) -> bytes:
    """The module after `edit(module)`."""
    with ir.opened(bytecode) as module:
        edit(module)
        return ir.serialize(module)


def python(*arguments, cwd, env: dict | None = None) -> str:
    """Runs Python in a process of its own, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def integers(rng, *shape):
    """Small integers make every order of summation exact."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def rewritten(bytecode: bytes, *passes) -> bytes:
    """The module after these passes alone. Each must leave it valid."""

    def check(module):
        assert module.operation.verify()
        return module

    return apply_passes(bytecode, [step for rewrite in passes for step in (rewrite, check)])


def count_ops(bytecode: bytes, name: str) -> int:
    """How many distinct ops of this name the module needs."""
    with ir.opened(rewritten(bytecode, remove_redundant_ops)) as module:
        return sum(op.name == f"stablehlo.{name}" for op in ir.walk(module))


def run_untuned(bytecode: bytes, *arrays) -> list[np.ndarray]:
    """Runs a module on XLA as it is, without the runner's passes."""
    with ir.opened(bytecode) as module:
        results = ir.main_types(module)[1]
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(lambda *given: call_module(lambda: ir.parse(bytecode), given, results))(*arrays))
