"""A model that PyTorch has sharded is refused, with the `Mesh` that does the same. No process is started."""

import re
import types

import many_devices
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainhlo

X = torch.ones(8, 4)
PLAN = {"*.up.weight": ("tp", None), "*.up.bias": ("tp",), "*.down.weight": (None, "tp")}


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("copies", "dp", "tp"))
    dist.destroy_process_group()


def blocks():
    model = nn.Sequential(*(nn.Sequential() for _ in range(3)))
    for block in model:
        block.up, block.down = nn.Linear(4, 8), nn.Linear(8, 4)
    return model


def split(model, mesh, count=3):
    for block in model[:count]:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def training(model):
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


def shown_mesh(step, x=X, **options):
    """Return the arguments of the mesh in the refusal, which all three entries must give."""
    messages = set()
    for attempt in (
        lambda: trainhlo.export(step, (x,), **options),
        lambda: trainhlo.export_steps({"train": (step, [(x,)])}, **options),
        lambda: trainhlo.jit(step, **options)(x),
    ):
        with pytest.raises(trainhlo.ExportError, match=r"test_dtensors.py:\d+: .*\nExport the plain model") as error:
            attempt()
        messages.add(re.search(r"(?s)mesh = (.*)\nPass it", str(error.value))[1])
    (text,) = messages
    return eval(text, {"trainhlo": types.SimpleNamespace(Mesh=lambda axes, **rest: (axes, rest))})


def test_tensor_parallel_layers_share_a_pattern_and_stay_as_they_were(mesh):
    step = training(model := split(blocks(), mesh))
    step(X)
    before = [(weight, weight.to_local().clone()) for weight in model.parameters()]
    assert shown_mesh(step) == ({"data": 4, "tp": 2}, {"shard": PLAN})
    for weight, (old, values) in zip(model.parameters(), before, strict=True):
        assert weight is old and torch.allclose(weight.to_local(), values, 0, 0, equal_nan=True)


def test_the_plain_model_trains_on_the_mesh_that_is_shown(mesh):
    axes, options = shown_mesh(training(fully_shard(split(blocks(), mesh), mesh=mesh["dp"])))
    exported = trainhlo.export(training(blocks()), (torch.randn(8, 4),))
    part, _ = many_devices.split(exported, axes, **options)
    (weight,) = [spec for spec in part["state"] if spec["name"] == "model.2.down.weight"]
    assert weight["sharding"] == (("data",), ("tp",))


def test_no_pattern_matches_a_layer_that_is_whole(mesh):
    plan = {pattern.replace("*", "*.0"): axes for pattern, axes in PLAN.items()}
    assert shown_mesh(training(split(blocks(), mesh, count=1)))[1] == {"shard": plan}


@pytest.mark.parametrize("data", ["dp", ("copies", "dp")])
def test_fully_shard_is_shard_state(mesh, data):
    step = training(fully_shard(split(blocks(), mesh), mesh=mesh[data]))
    assert shown_mesh(step) == ({"data": 4, "tp": 2}, {"shard": PLAN, "shard_state": True})


def test_the_older_fsdp_is_too(mesh):
    step = training(FullyShardedDataParallel(blocks(), device_id=torch.device("cpu")))
    assert shown_mesh(step) == ({"data": 8}, {"shard_state": True})


def test_the_axis_that_splits_the_batch_is_data(mesh):
    model = nn.Linear(4, 3)
    model.weight = nn.Parameter(distribute_tensor(model.weight, mesh, [Replicate(), Shard(1), Shard(1)]))
    model.bias = nn.Parameter(distribute_tensor(model.bias, mesh["tp"], [Shard(0)]))  # unevenly, which a Mesh cannot
    x = DTensor.from_local(X, mesh["dp"], [Shard(0)])
    assert shown_mesh(training(model), x) == ({"data": 4, "tp": 2}, {"shard": {"model.weight": (None, ("data", "tp"))}})


def test_what_is_outside_the_state_is_refused_only_if_the_step_uses_it(mesh):
    models = [blocks(), fully_shard(blocks(), mesh=mesh["dp"]), split(blocks(), mesh)]
    state = {"model": models[0]}
    assert trainhlo.export(lambda x: models[0](x), (X,), state=state, reference=False).signature.replicas == 1
    assert shown_mesh(lambda x: models[1](x), state=state) == ({"data": 8}, {"shard_state": True})
    assert shown_mesh(lambda x: models[2](x), state=state) == ({"data": 8}, {})
