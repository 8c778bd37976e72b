"""`bisect` finds the op that a runtime gets wrong, with its layer and line, and writes it out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchvision
import toy_steps

import trainhlo
from trainhlo.cli import main
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.run.xla.executable import XlaExecutable

compile_once = functools.cache(XlaExecutable)  # the searches share most of their ops


def replacing(name, wrong, applies=lambda op: True):
    """XLA, except that it computes `wrong(op)` for the ops of this name."""

    def edit(module):
        for op in ir.walk(module):
            if op.name == f"stablehlo.{name}" and applies(op):
                with mlir.InsertionPoint(op):
                    ir.replace(op, [wrong(op)])

    return lambda bytecode: compile_once(toy_steps.edited(bytecode, edit))


def first_operand(op):
    return op.operands[0]


def rejecting(*names):
    """XLA, except that it rejects a module with all of these ops."""

    def factory(bytecode):
        with ir.opened(bytecode) as module:
            if {f"stablehlo.{name}" for name in names} <= {op.name for op in ir.walk(module)}:
                raise NotImplementedError(" with ".join(names))
        return XlaExecutable(bytecode)

    return factory


NO_COSINE = replacing("cosine", first_operand)


@pytest.fixture(scope="module")
def chain():
    @functools.partial(jax.lax.composite, name="my.wave")
    def wave(x):
        return jnp.cos(x) * 2

    def fn(state):
        w = wave(jnp.tanh(state["w"]))
        # The loop's body reads a value from outside it.
        w = jax.lax.fori_loop(0, 2, lambda _, total: total + w, w)
        return {"w": jnp.sqrt(jnp.exp(w)) - 1}, None

    return toy_steps.from_jax(fn, {"w": np.float32([0.1, 0.5, 2])}, tolerance=1e-3)


@pytest.mark.parametrize(
    ("runtime", "ops", "problem"),
    [
        (NO_COSINE, ["cosine"], "is off by"),
        (replacing("composite", first_operand), ['composite "my.wave"'], "is off by"),
        (replacing("sqrt", lambda op: stablehlo.sqrt(stablehlo.negate(*op.operands))), ["sqrt"], "has NaN"),
        (rejecting("exponential"), ["exponential"], "NotImplementedError"),
        (rejecting("while"), ["while"], "NotImplementedError"),
        (rejecting("exponential", "sqrt"), ["exponential", "sqrt"], "exponential with sqrt"),
        (
            replacing("sqrt", first_operand, lambda op: ir.producer(op.operands[0]) == "stablehlo.exponential"),
            ["exponential", "sqrt"],
            "w is off by",
        ),
    ],
)
def test_the_fault_is_found_and_its_reproducer_shows_it(chain, runtime, ops, problem):
    fault = trainhlo.bisect(chain, runtime)
    assert fault.ops == tuple(f"stablehlo.{name}" for name in ops) and problem in fault.problem
    trainhlo.verify(fault.reproducer)
    with pytest.raises((trainhlo.VerificationError, trainhlo.CompileError)):
        trainhlo.verify(fault.reproducer, runtime)


def test_no_op_is_blamed_for_what_is_not_its_fault(chain):
    def no_aliasing(bytecode):
        with ir.opened(bytecode) as module:
            assert not ir.donated_arguments(ir.main_function(module))
        return XlaExecutable(bytecode)

    assert trainhlo.bisect(chain, "xla") is None
    with pytest.raises(trainhlo.VerificationError, match=r"without `tf\.aliasing_output`"):
        trainhlo.bisect(chain, no_aliasing, against="reference")
    with pytest.raises(trainhlo.VerificationError, match="the module itself"):
        trainhlo.bisect(
            trainhlo.ExportedStep(chain.module, chain.signature, {"w": np.ones(3, "f")}, chain.reference), "xla"
        )


def test_the_command_writes_the_op_with_its_real_inputs(chain, tmp_path, capsys):
    chain.save(tmp_path / "step")
    assert (
        main(["bisect", str(tmp_path / "step"), "--runtime", "rough_runtimes:wrong_cosine", "-o", str(tmp_path / "op")])
        == 1
    )
    assert "First fault: stablehlo.cosine (float32[3]) -> (float32[3])" in capsys.readouterr().out
    reproducer = trainhlo.load(tmp_path / "op")
    assert reproducer.op_counts() == {"stablehlo.cosine": 1}
    assert (tmp_path / "op" / "module.mlir").read_text() == reproducer.mlir_module()
    np.testing.assert_allclose(reproducer.reference.cases[0].inputs["args.0"], np.tanh([0.1, 0.5, 2]), rtol=1e-6)


@pytest.fixture(scope="module")
def resnet18():
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step_fn(images, labels):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return trainhlo.export(step_fn, (torch.randn(8, 3, 32, 32), torch.randint(10, (8,))), export_node_metadata=True)


def result_is(*shape):
    return lambda op: tuple(op.result.type.shape) == shape


def upside_down(op):
    return stablehlo.reverse(op.clone().result, [2])


PLANTED = {
    "forward": (
        replacing("convolution", upside_down, lambda op: op.operands[1].type.shape == [128, 64, 1, 1]),
        ("stablehlo.convolution", "model.layer2.0.downsample.0", "self.downsample(x)"),
    ),
    "backward": (
        replacing("reverse", first_operand, result_is(128, 128, 3, 3)),
        ("stablehlo.reverse", "model.layer2.1.conv2", "self.conv2(out)"),
    ),
    "optimizer": (
        replacing("add", lambda op: stablehlo.subtract(*op.operands), result_is(64, 3, 7, 7)),
        ("stablehlo.add", "", "optimizer.step()"),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_fault_planted_in_resnet18(resnet18, phase):
    runtime, (op, layer, code) = PLANTED[phase]
    fault = trainhlo.bisect(resnet18, runtime, against=replacing("nothing", None))
    assert (fault.ops, fault.origin.phase, fault.origin.layer) == ((op,), phase, layer)
    assert code in fault.origin.code and fault.origin.source in str(fault)


def test_a_branch_is_not_blamed_for_a_sum_in_it_that_cancels():
    def fn(state):
        w = state["w"]
        return {"w": jnp.tanh(w)}, jax.lax.cond(w[0] > 0, lambda: (w - w.mean()).sum(), lambda: w[0])

    def backwards(op):
        total = op.clone()
        with mlir.InsertionPoint(total):
            total.operands[0] = stablehlo.reverse(op.operands[0], [0])
        return total.result

    def runtime(bytecode):
        rejecting("tanh")(bytecode)
        return replacing("reduce", backwards)(bytecode)

    exported = toy_steps.from_jax(fn, {"w": np.random.default_rng(0).uniform(1, 9, 99).astype("f")}, tolerance=1e-3)
    assert [fault.ops for fault in trainhlo.find_faults(exported, runtime)] == [("stablehlo.tanh",)]
