"""A composite stays whole on its device's share, and means what its name and attributes say, or we say why not."""

import logging

import jax
import jax.numpy as jnp
import many_devices
import pytest
import torch
import torch.nn.functional as F
from many_devices import operands, split
from torch import nn

import trainhlo
from trainhlo.cli import main
from trainhlo.tools.inspection import summarize

SQUARE = {"data": 2, "model": 2}


def trained(model, loss_of, *batch, optimizer=torch.optim.SGD, **options):
    optimizer = optimizer(model.parameters(), lr=0.05)

    def step_fn(*batch):
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        return loss.detach()

    return trainhlo.export(step_fn, batch, state={"model": model, "optimizer": optimizer}, **options)


def names(summary):
    return sorted(form["name"] for form in summary["composites"] for _ in range(form["count"]))


def test_the_standard_layers_and_the_update_stay_whole():
    layers = nn.Embedding(6, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.RMSNorm(8)
    model = nn.Sequential(*layers, nn.Softmax(-1))
    composites = trainhlo.standard_composites("embedding", "layer_norm", "gelu", "rms_norm", "softmax", "update")
    ids = torch.randint(6, (4, 3))
    exported = trained(model, lambda x: model(x)[..., 0].sum(), ids, optimizer=torch.optim.Adam, composites=composites)
    shard = {"model.2": "colwise", "model.4": "rowwise", "model.0.weight": (None, "model")}
    part, inlined = split(exported, SQUARE, shard=shard, shard_state=True)
    assert not inlined and names(part) == names(summarize(exported))
    assert operands(part, "trainhlo.embedding") == ["int64[2,3]", "float32[6,4]"]
    assert operands(part, "trainhlo.gelu") == ["float32[2,3,8]"]
    assert operands(part, "trainhlo.layer_norm_backward") == ["float32[2,3,8]", *["float32[8]"] * 2, "float32[2,3,8]"]


def mean_only(scores, target, *weight, ignore_index, **_):
    """A kernel that knows nothing of meshes."""
    weights = jnp.where(target == ignore_index, 0, weight[0][target] if weight else 1).astype(scores.dtype)
    picked = jnp.take_along_axis(jax.nn.log_softmax(scores), jnp.maximum(target, 0)[:, None], 1)[:, 0]
    return -(picked * weights).sum() / weights.sum()


def mean_kernels():
    def forward(*operands, weight, **attributes):
        return mean_only(*operands, **attributes)

    def backward(scores, *rest, weight, **attributes):
        return jax.grad(mean_only)(scores, *rest[:-1], **attributes) * rest[-1]

    return {"trainhlo.cross_entropy": forward, "trainhlo.cross_entropy_backward": backward}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (torch.tensor([-100, -100, 1, -100, 0, 2, 4, 4]), {}),  # the first device has nothing to count
        (torch.tensor([-100, -100, 1, -100, 0, 2, 4, 4]), {"weight": torch.arange(1.0, 6)}),
        (torch.tensor([3, 3, 1, 3, 0, 2, 4, 4]), {"ignore_index": 3, "label_smoothing": 0.2}),
        (torch.tensor([3, 3, 1, -100, 0, 2, 4, 4]), {"reduction": "sum"}),
        (torch.tensor([3, 3, 1, -100, 0, 2, 4, 4]), {"reduction": "none"}),
        (torch.rand(8, 5).softmax(1), {}),
    ],
    ids=["ignored", "weighted", "smoothed", "sum", "none", "probabilities"],
)
def test_the_shares_of_a_cross_entropy_count_as_their_rows_do(target, options):
    model, composites = nn.Linear(3, 5), trainhlo.standard_composites("cross_entropy")
    batch = torch.randn(8, 3), target
    exported = trained(model, lambda x, y: F.cross_entropy(model(x), y, **options).sum(), *batch, composites=composites)
    part, inlined = split(exported, {"data": 4})
    assert not inlined and operands(part, "trainhlo.cross_entropy_backward")[0] == "float32[2,5]"
    if options.keys() <= {"weight"} and target.ndim == 1:
        trainhlo.verify(exported, device=many_devices.mesh({"data": 4}), kernels=mean_kernels())


@pytest.mark.parametrize(
    ("name", "key_heads", "groups"), [("flash_attention", 2, 2), ("flash_attention", 1, 2), ("attention", 4, None)]
)
def test_attention_is_split_by_batch_and_heads(name, key_heads, groups):
    model = nn.ModuleDict({"q": nn.Linear(6, 16), "kv": nn.Linear(6, 4 * key_heads)})

    def loss_of(x, mask):
        query, key = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in model.values())
        return F.scaled_dot_product_attention(query, key, key.sin(), mask, enable_gqa=True).square().mean()

    batch = torch.randn(4, 5, 6), torch.rand(4, 1, 5, 5) < 0.9
    exported = trained(model, loss_of, *batch, composites=trainhlo.standard_composites(name))
    part, inlined = split(exported, SQUARE, shard={"model.q": "colwise"})
    key = f"float32[2,{max(key_heads // 2, 1)},5,4]"
    assert not inlined and operands(part, f"trainhlo.{name}") == ["float32[2,2,5,4]", key, key, "bool[2,1,5,5]"]
    assert all(f"groups = {groups} " in form["attributes"] for form in part["composites"] if groups)


class Block(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8, False), nn.Linear(8, 4, bias)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


def block_step(block, split):
    model = nn.Sequential(nn.Linear(4, 4), block)
    composites = {
        type(block): trainhlo.Composite("my.block", split=split),
        F.gelu: trainhlo.Composite("my.gelu", required=False, split="... -> ..."),
    }
    return trained(model, lambda x: model(x).square().mean(), torch.randn(4, 4), composites=composites)


def test_a_users_rule_splits_the_forward_the_backward_and_what_is_nested(tmp_path):
    block_step(Block(), "... _, hidden _, _ hidden -> ... _").save(tmp_path / "step")
    part, inlined = split(trainhlo.load(tmp_path / "step"), SQUARE, shard={"*.up": "colwise", "*.down": "rowwise"})
    assert not inlined and operands(part, "my.block") == ["float32[2,4]", "float32[4,4]", "float32[4,4]"]
    assert operands(part, "my.gelu_backward") == ["float32[2,4]"] * 2
    assert {form["attributes"] for form in part["composites"] if form["name"] == "my.block"} == {"{}"}


@pytest.mark.parametrize(
    ("block", "rule", "shard", "reason"),
    [
        (Block(), None, {}, "does not say how it may be split"),
        (nn.BatchNorm1d(4), "batch _ -> batch _", {}, "needs values that other devices have"),
        (Block(bias=True), "... _, f _, _ f -> ... _", {"*.up": "colwise"}, "needs values that other devices have"),
    ],
    ids=["no rule", "statistics of the batch", "a bias in each term"],
)
def test_what_cannot_work_on_a_share_is_inlined_with_the_reason(block, rule, shard, reason):
    part, inlined = split(block_step(block, rule), SQUARE, shard=shard)
    assert inlined.keys() == {"my.block", "my.block_backward"} and reason in inlined["my.block"]
    assert ("my.gelu" in names(part)) == isinstance(block, Block)


def test_the_command_and_compile_say_what_they_inline_and_a_kernel_still_runs(tmp_path, capsys, caplog):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
    composites = trainhlo.standard_composites("dropout") | {nn.Tanh: "my.tanh"}
    exported = trained(model, lambda x: model(x).sum(), torch.randn(4, 4), composites=composites)
    exported.save(tmp_path / "step")
    assert main(["convert", str(tmp_path / "step"), "-o", str(tmp_path / "part"), "--replicas=2"]) == 0
    assert "inlined the composite trainhlo.dropout, since its random numbers" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING), pytest.raises(trainhlo.VerificationError):
        trainhlo.verify(exported, device=many_devices.mesh({"data": 2}), kernels={"my.tanh": jnp.sin})
    assert "my.tanh is inlined" in caplog.text
    trainhlo.verify(exported, device=many_devices.mesh({"data": 2}), kernels={"my.tanh": jnp.tanh})


def test_an_update_that_needs_the_whole_weight_is_inlined_only_where_that_is_split():
    model, composites = nn.Linear(4, 8, False), trainhlo.standard_composites("update")
    batch, optimizer = torch.randn(4, 4), torch.optim.Adafactor
    exported = trained(model, lambda x: model(x).square().mean(), batch, optimizer=optimizer, composites=composites)
    assert not split(exported, {"data": 2})[1]
    assert list(split(exported, SQUARE, shard={"*.weight": ("model",)})[1]) == ["trainhlo.update"]


@pytest.mark.parametrize(("shard", "weight"), [(("model",), "[2,4,8]"), ((None, "model"), "[4,2,8]")])
def test_a_grouped_matmul_is_split_by_rows_and_by_expert(shard, weight):
    model = nn.ParameterDict({"experts": torch.randn(4, 4, 8), "scale": torch.ones(4)})

    def loss_of(x, experts):
        ends = (experts[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        return torch._grouped_mm(x * model["scale"], model["experts"], ends).square().mean()

    exported = trained(model, loss_of, torch.randn(32, 4), torch.tensor([0] * 3 + [2] * 18 + [3] * 11))
    part, inlined = split(exported, SQUARE, shard={"*.experts": shard})
    assert not inlined and names(part) == names(summarize(exported))
    assert any(x["operands"][0].startswith("float32[16,") and weight in x["operands"][1] for x in part["composites"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [("b,f", "needs one ->"), ("b... -> b", "is no name"), ("b _ _ -> b _", "operand 0 3 dimensions")],
)
def test_a_wrong_rule_is_refused_at_export(rule, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        block_step(Block(), rule)
