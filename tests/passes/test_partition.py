"""`convert --replicas` gives replicas that compute what the whole step does, and share the work where they can."""

import bring_up
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
import two_devices
from jax import lax

import trainhlo
from trainhlo.cli import main
from trainhlo.tools.inspection import summarize

RNG = np.random.default_rng(0)


def across_the_batch(state, x, mask):
    """Much of this cannot be done in shares."""
    merged = x.swapaxes(0, 1).reshape(-1, 2)
    rolled = lax.fori_loop(0, 2, lambda _, total: total + jnp.roll(x, 1, 0), x)
    pieces = (
        *(x[1:5], x[::-1], x.cumsum(0), x.cumsum(1), jnp.sort(x, 0), jnp.sort(x, 1), x.argmax(0), x.argmax(1)),
        *(x.max(), x.prod(0), lax.reduce(x, np.float32(3), lax.add, (0,)), (x > 2).any(), x.reshape(3, -1), rolled),
        *(merged * jnp.arange(24.0)[:, None], merged.T @ merged, merged @ merged.T, x * mask[:, None]),
        *(x[:, np.array([2, 0])], x[(x[:, 0, 0] % 8).astype(int)], jnp.pad(x, [(1, 1), (0, 1), (0, 0)])),
        *(jnp.zeros(5).at[(x % 5).astype(int)].add(x), state["w"].at[(x % 5).astype(int)].add(x)),
        *(lax.cond(x.sum() > 0, lambda: x * 2, lambda: x - 1), *lax.optimization_barrier((x, state["w"]))),
        lax.composite(lambda x: x - x.mean(0), "my.centre")(x),
    )
    return {"w": state["w"] + x.sum(), "last": x}, [piece + 0 for piece in pieces]


def convert(folder, name, output, *flags):
    return main(["convert", str(folder / name), f"--output={folder / output}", *flags])


def test_replicas_agree_with_the_reference(tmp_path):
    x = toy_steps.integers(RNG, 8, 3, 2)
    state, mask = {"w": np.ones(5, np.float32), "last": 0 * x}, np.float32([1, 0, 2])
    toy_steps.from_jax(across_the_batch, state, x, mask, arg_names=("x", "mask")).save(tmp_path / "across")
    assert convert(tmp_path, "across", "across.4", "--replicas=4", "--replicate=mask") == 0
    for name in ("convolution", "transformer"):
        bring_up.export(name).save(tmp_path / name)
        assert convert(tmp_path, name, f"{name}.2", "--replicas=2") == 0
        whole, share = (summarize(trainhlo.load(tmp_path / each)) for each in (name, f"{name}.2"))
        assert share["flops"] * 2 == whole["flops"] and "stablehlo.all_gather" not in share["ops"]
    assert convert(tmp_path, "convolution", "annotated", "--replicas=2", "--shardy") == 0
    calls = "verify across.4 convolution.2 transformer.2", "shardy annotated"
    toy_steps.python(two_devices.__file__, *calls, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "4"})
    assert "matches" in toy_steps.python("-m", "trainhlo", "verify", "convolution.2", "--precision=bf16", cwd=tmp_path)


def test_a_users_runtime_whose_replicas_disagree_is_caught(tmp_path):
    toy_steps.regression().save(tmp_path / "step")
    assert convert(tmp_path, "step", "two", "--replicas=2") == 0
    exported = trainhlo.load(tmp_path / "two")

    def runtime(module, replicas):
        return lambda *_: [RNG.normal(size=(replicas, *x.shape)).astype(x.dtype) for x in exported.signature.results]

    with pytest.raises(trainhlo.CompileError, match="the replicas disagree on result 0"):
        trainhlo.verify(exported, runtime)
    with pytest.raises(trainhlo.ArgumentError, match="leave out DataParallel"):
        exported.compile(device=trainhlo.DataParallel(jax.devices()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas=3"], "a batch of 8 does not divide among 3 replicas"),
        (["--replicas=0"], "from 1 to 65,536 replicas"),
        (["--replicas=2", "--replicate=z"], "the inputs are x, y"),
        (["--shardy"], "need --replicas"),
    ],
)
def test_what_cannot_be_spread_is_refused(tmp_path, capsys, flags, message):
    toy_steps.regression().save(tmp_path / "step")
    assert convert(tmp_path, "step", "out", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
