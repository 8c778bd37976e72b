"""One device's module computes its part of the whole step, and the devices share the work where they can."""

import json
import re

import bring_up
import jax
import jax.numpy as jnp
import many_devices
import numpy as np
import pytest
import torch
import toy_steps
import transformers
from jax import lax
from many_devices import TENSOR_PARALLEL, sent, split

import trainhlo
from trainhlo.cli import main
from trainhlo.hlo import ir
from trainhlo.passes.fitting.search import fit
from trainhlo.tools import meshes
from trainhlo.tools.inspection import summarize

RNG = np.random.default_rng(0)
SQUARE = {"data": 2, "model": 2}


def across_the_batch(state, x, mask):
    """Much of this cannot be done in shares."""
    merged = x.swapaxes(0, 1).reshape(-1, 2)
    rolled = lax.fori_loop(0, 2, lambda _, total: total + jnp.roll(x, 1, 0), x)
    pieces = (
        *(x[1:5], x[::-1], x.cumsum(0), x.cumsum(1), jnp.sort(x, 0), jnp.sort(x, 1), x.argmax(0), x.argmax(1)),
        *(x.max(), x.prod(0), (x > 2).any(), x.reshape(3, -1), rolled),
        *(merged * jnp.arange(24.0)[:, None], merged.T @ merged, merged @ merged.T, x * mask[:, None]),
        *(x[:, np.array([2, 0])], x[(x[:, 0, 0] % 8).astype(int)], jnp.pad(x, [(1, 1), (0, 1), (0, 0)])),
        *(jnp.zeros(5).at[(x % 5).astype(int)].add(x), state["w"].at[(x % 5).astype(int)].add(x)),
        *(lax.cond(x.sum() > 0, lambda: x * 2, lambda: x - 1), *lax.optimization_barrier((x, state["w"]))),
        lax.composite(lambda x: x - x.mean(0), "my.centre")(x),
    )
    return {"w": state["w"] + x.sum(), "last": x}, [piece + 0 for piece in pieces]


@pytest.mark.parametrize("shard_state", [False, True])
def test_ops_across_the_batch_agree_with_the_reference(shard_state):
    x = toy_steps.integers(RNG, 8, 3, 2)
    state, mask = {"w": np.ones(5, np.float32), "last": 0 * x}, np.float32([1, 0, 2])
    exported = toy_steps.from_jax(across_the_batch, state, x, mask, arg_names=("x", "mask"))
    options = {"replicate": ["mask"], "shard_state": shard_state}
    assert list(split(exported, {"data": 4}, **options)[1]) == ["my.centre"]
    trainhlo.verify(exported, device=many_devices.mesh({"data": 4}, **options))


def test_a_chip_without_the_rarer_collectives_gets_gathers():
    def exchanged(state, x):
        return {"w": state["w"].T + jnp.roll(x, 1, 0).sum(1)}, x[::-1] + 0

    state, x = {"w": toy_steps.integers(RNG, 8, 8)}, toy_steps.integers(RNG, 8, 3)
    whole = toy_steps.from_jax(exchanged, state, x)
    part = meshes.for_each_device(whole, trainhlo.Mesh(SQUARE, shard={"w": (("model", "data"),)}), {})
    rare = {"stablehlo.all_to_all", "stablehlo.collective_permute"}
    assert rare < part.op_counts().keys()
    with ir.opened(part.module) as module:
        assert not fit(module, lambda name, dtypes=(): name not in rare)
        fitted = part.with_module(ir.serialize(module))
    assert not rare & fitted.op_counts().keys() and trainhlo.verify(fitted, many_devices.raw_replicas)


@pytest.mark.parametrize("name", ["convolution", "transformer"])
def test_replicas_share_all_the_work_also_with_time_first(name):
    exported = bring_up.export(name)
    part, _ = split(exported, {"data": 2})
    assert part["flops"] * 2 == summarize(exported)["flops"]
    assert {row["name"] for row in part["collectives"]} == {"stablehlo.all_reduce"}


@pytest.fixture(scope="module")
def llama():
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def step_fn(ids):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return trainhlo.export(step_fn, (torch.randint(48, (4, 8)),), export_node_metadata=True)


def test_tensor_parallelism_sums_four_times_a_layer_and_gathers_nothing(llama):
    part, _ = split(llama, SQUARE, shard=TENSOR_PARALLEL)
    activation, head = 2 * 8 * 32 * 4, 3 * 2 * 32 * 32 * 48
    (over_model,) = [row for row in part["collectives"] if row["axes"] == ["model"]]
    assert over_model["sent_bytes"] // activation == 4 and not sent(part, "all_gather")
    assert part["flops"] == pytest.approx((summarize(llama)["flops"] - head) / 4 + head / 2, rel=0.01)


def test_sharded_state_is_gathered_for_each_pass_and_its_gradients_are_scattered(llama):
    part, _ = split(llama, {"data": 4}, shard_state=True)
    weights = sum(spec.nbytes for spec in llama.signature.state if spec.kind == "parameter")
    assert sent(part, "reduce_scatter") == weights * 3 // 4 and sent(part, "all_reduce") < weights / 100
    assert 1.8 < sent(part, "all_gather") / (weights * 3 / 4) < 2  # the embedding's backward needs no weights
    assert part["flops"] * 4 == pytest.approx(summarize(llama)["flops"], rel=0.01)
    assert part["state_bytes"] < 0.26 * summarize(llama)["state_bytes"]


def convert(folder, output, *flags):
    return main(["convert", str(folder / "step"), f"--output={folder / output}", *flags])


def test_the_command_writes_a_step_that_loads_with_its_mesh_and_its_layers(llama, tmp_path, capsys):
    llama.save(tmp_path / "step")
    flags = [
        "--mesh",
        " data=2, model = 2,",
        "--shard-state",
        "--shard=*.up_proj=ColWise",
        "--shard=*.down_proj.*=None,model",
    ]
    assert convert(tmp_path, "part", *flags) == 0
    part = trainhlo.load(tmp_path / "part")
    specs = {spec.name: spec for spec in part.signature.state}
    assert part.signature.mesh == SQUARE and part.frozen == llama.frozen
    assert specs["optimizer.state.model.layers.0.mlp.up_proj.weight.exp_avg"].sharding == (("model",), ("data",))
    assert part.signature.share(specs["model.model.layers.0.mlp.down_proj.weight"]).shape == (16, 32)
    assert "mesh" in json.loads((tmp_path / "part" / "signature.json").read_text())["features"]
    trainhlo.verify(part, device=many_devices.client().devices()[4])
    capsys.readouterr()
    for command in [str(tmp_path / "part")], [str(tmp_path / "step"), *flags]:
        assert main(["inspect", *command]) == main(["inspect", *command, "--by-layer"]) == 0
    first, second = capsys.readouterr().out.split("StableHLO")[1:]
    assert first == second and "reduce_scatter  over data" in first and "mlp.up_proj  " in first


def test_the_annotated_module_trains_under_a_partitioner(tmp_path):
    model = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.Linear(3, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step_fn(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    batch = torch.randn(4, 3), torch.tensor([1, -100, 0, 4])
    exported = trainhlo.export(step_fn, batch, composites=trainhlo.standard_composites())
    exported.save(tmp_path / "step")
    assert convert(tmp_path, "annotated", "--replicas=2", "--shardy") == 0
    backend, options = many_devices.client(), jax.extend.backend.get_compile_options(1, 2)
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    text = (tmp_path / "annotated" / "module.shardy.mlir").read_text()
    assert re.search(r'composite "trainhlo.layer_norm" .*\(tensor<2x3xf32>', text)
    program = backend.compile_and_load(text, backend.devices()[:2], options)
    assert "all-reduce" in program.hlo_modules()[0].to_string()
    mesh = jax.sharding.Mesh(backend.devices()[:2], ("data",))

    def run(*arrays):
        axes = (["data"] * (i >= len(exported.signature.state)) for i in range(len(arrays)))
        shardings = [jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*each)) for each in axes]
        with jax.enable_x64(True):
            results = program.execute_sharded(jax.device_put(list(arrays), shardings))
            return [each[0] for each in results.disassemble_into_single_device_arrays()]

    trainhlo.verify(exported, lambda _: run)


def test_a_users_runtime_whose_replicas_disagree_is_caught(tmp_path):
    toy_steps.regression().save(tmp_path / "step")
    assert convert(tmp_path, "two", "--replicas=2") == 0
    exported = trainhlo.load(tmp_path / "two")
    assert not exported.signature.mesh and all(spec.split for spec in exported.signature.inputs)

    def runtime(module, replicas):
        shares = map(exported.signature.share, exported.signature.results)
        return lambda *_: [RNG.normal(size=(replicas, *x.shape)).astype(x.dtype) for x in shares]

    with pytest.raises(trainhlo.CompileError, match="the replicas disagree on result 0"):
        trainhlo.verify(exported, runtime)
    with pytest.raises(trainhlo.ArgumentError, match="2 replicas already"):
        exported.compile(device=trainhlo.DataParallel(jax.devices()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replicas=3"], "a batch of 8 does not divide among 3 devices"),
        (["--replicas=0"], "--replicas is 0"),
        (["--replicas=2", "--replicate=z"], "the inputs are x, y"),
        (["--shardy"], "need --mesh or --replicas"),
        (["--shard-state"], "need --mesh or --replicas"),
        (["--mesh=2x2"], "--mesh has '2x2'"),
        (["--mesh=data=2,data=2"], "names data twice"),
        (['--mesh=da"ta=2'], "cannot name an axis"),
        (["--mesh=data=2", "--shard=weight"], "give a pattern and its axes"),
        (["--mesh=data=2", "--shard=*=tensor,"], "names the axis tensor"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, capsys, flags, message):
    toy_steps.regression().save(tmp_path / "step")
    assert convert(tmp_path, "out", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
