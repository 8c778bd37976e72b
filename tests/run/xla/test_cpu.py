"""The CPU runner's passes and compiler options have the effects that they exist for."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from toy_steps import portable

import trainhlo
from trainhlo.hlo import ir
from trainhlo.run.xla import cpu
from trainhlo.run.xla.executable import XlaExecutable


def test_a_donated_weight_is_updated_without_a_copy():
    def step(weight, momentum, x, grad):
        momentum = 0.9 * momentum + grad.T @ x
        return weight - 0.1 * momentum, momentum, grad @ weight

    arrays = [np.ones(shape, np.float32) for shape in ((128, 256), (128, 256), (64, 256), (64, 128))]
    with ir.opened(jax.jit(step, donate_argnums=(0, 1)).lower(*arrays).as_text()) as module:
        executable = XlaExecutable(ir.serialize(module))
    assert not re.search(r"f32\[128,256\]\S* copy\(", executable.compiled.as_text())


def test_a_table_of_sines_is_computed_once_for_all_rows():
    def rotate(x, angles):
        return x * jnp.sin(angles) + x[::-1] * jnp.cos(angles)

    arrays = np.ones((32, 16, 8), np.float32), np.ones((16, 8), np.float32)
    bytecode = portable(rotate, *arrays)
    with ir.opened(cpu.tune_for_cpu(bytecode)) as module:
        kept = [ir.producer(op.operands[0]) for op in ir.walk(module) if op.name.endswith("barrier")]
    assert kept == ["stablehlo.sine", "stablehlo.cosine"]
    executable = XlaExecutable(bytecode)
    np.testing.assert_allclose(executable(*arrays)[0], rotate(*arrays), rtol=1e-6)
    kernels = re.findall(r"(?ms)^%\S+ \(.*?^\}", executable.compiled.as_text().partition("\nENTRY")[0])
    with_sines = [kernel for kernel in kernels if "sine(" in kernel]
    assert with_sines and not any("f32[32,16,8]" in kernel for kernel in with_sines)


def test_slices_in_a_loop_and_padded_half_floats_get_kernels_of_their_own():
    def step(rows):
        total, _ = jax.lax.scan(lambda total, row: (total + jnp.tanh(row), None), rows[0], rows)
        return jnp.pad(total, 1), jnp.pad(total.astype("bfloat16"), 1)

    with ir.opened(cpu.tune_for_cpu(portable(step, np.ones((4, 64), np.float32)))) as module:
        kept = [op.operands[0] for op in ir.walk(module) if op.name.endswith("barrier")]
        found = [(ir.producer(value), ir.shape_and_dtype(value.type)[1]) for value in kept]
    assert found == [("stablehlo.dynamic_slice", "float32"), ("stablehlo.pad", "bfloat16")]


def test_the_code_for_dropped_layers_grows_in_step_with_them():
    def kernel_lines(layers):
        model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(layers))

        def step(x):
            for layer in model:
                if torch.rand([]) > 0.2:
                    x = x + layer.bias.detach().tanh() * x
            return x

        return (
            trainhlo.export(step, (torch.ones(4),), reference=False).compile().executable.compiled.as_text().count("\n")
        )

    assert kernel_lines(12) < 3.5 * kernel_lines(4)


def test_xla_knows_our_options():
    assert jax.jit(jnp.negative).lower(np.float32(1)).compile(cpu.COMPILER_OPTIONS)(np.float32(3)) == -3


@pytest.mark.parametrize("activation", [torch.nn.GELU(), torch.nn.GELU("tanh"), torch.nn.SiLU()], ids=str)
def test_an_activation_keeps_only_its_input_for_the_backward(activation):
    layers = torch.nn.Sequential(*(each for _ in range(12) for each in (torch.nn.Linear(16, 16), activation)))
    optimizer, x = torch.optim.SGD(layers.parameters(), lr=0.1), torch.ones(1024, 16)

    def step(x):
        optimizer.zero_grad()
        layers(x).sum().backward()
        optimizer.step()

    compiled = trainhlo.export(step, (x,), reference=False).compile().executable.compiled
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * 12 * x.nbytes  # as PyTorch: its input and its output


def test_an_xla_without_our_options_still_compiles(monkeypatch):
    monkeypatch.setitem(cpu.COMPILER_OPTIONS, "xla_option_of_the_past", True)
    assert XlaExecutable(portable(jnp.negative, np.float32(1)))(np.array(3, np.float32)) == [-3]


def test_the_runner_leaves_malloc_alone():
    sources = "".join(file.read_text() for file in Path(cpu.__file__).parents[1].rglob("*.py"))
    assert "def compile_for_cpu" in sources and not re.search("mallopt|malloc_trim", sources)
