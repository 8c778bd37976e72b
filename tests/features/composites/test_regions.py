import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, around, assert_close, assert_trains_like_eager, descend, mlp, seeded, supervised
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo
from trainhlo.hlo import ir


def calls(exported, function="main"):
    """Each composite in a function, as (name, operand shapes, result shapes, decomposition, attributes)."""

    def shapes(values):
        return [ir.shape_and_dtype(value.type)[0] for value in values]

    with ir.opened(exported.module) as module:
        return [
            (
                op.attributes["name"].value,
                shapes(op.operands),
                shapes(op.results),
                ir.callee(op),
                str(ir.composite_attributes(op)),
            )
            for op in ir.walk(ir.functions(module)[function])
            if op.name == "stablehlo.composite"
        ]


def names(exported, function="main"):
    return sorted(call[0] for call in calls(exported, function))


def ops_in_main(exported):
    with ir.opened(exported.module) as module:
        return {op.name.removeprefix("stablehlo.") for op in ir.walk(ir.main_function(module))}


def with_composites(make, composites, **tolerances):
    return assert_trains_like_eager(make, export={"composites": composites}, **tolerances)


def test_operand_and_result_order():
    exported = with_composites(lambda: supervised(mlp()), {nn.Linear: "my.linear"})
    assert [(*call[:3], call[4]) for call in calls(exported)] == [
        ("my.linear", [(8, 3), (4, 3), (4,)], [(8, 4)], "{}"),
        ("my.linear", [(8, 4), (2, 4), (2,)], [(8, 2)], "{}"),
        ("my.linear_backward", [(8, 4), (2, 4), (2,), (8, 2)], [(8, 4), (2, 4), (2,)], "{grad_operands = [0, 1, 2]}"),
        ("my.linear_backward", [(8, 3), (4, 3), (4,), (8, 4)], [(4, 3), (4,)], "{grad_operands = [1, 2]}"),
    ]
    assert "dot_general" not in ops_in_main(exported)
    assert "tanh" in ops_in_main(exported)


def test_attributes_of_every_kind_stay_text():
    fixed = {"on": True, "n": -3, "eps": 0.1, "text": 'a "b"\\\n}é', "list": [1, [2.5, "c"]]}
    spec = trainhlo.Composite("my.linear", fixed | {"width": lambda m: m.out_features, "rows": lambda m, x: len(x)})
    setup = supervised(nn.Linear(3, 2))
    seen = {}

    def kernel(x, weight, bias, **attributes):
        seen.update(attributes)
        return x @ weight.T + bias

    trainhlo.verify(setup.export(composites={setup.objects["model"]: spec}), kernels={"my.linear": kernel})
    assert json.dumps(seen, sort_keys=True) == json.dumps(fixed | {"width": 2, "rows": 8}, sort_keys=True)


def test_verify_judges_a_kernel():
    exported = supervised(seeded(mlp)).export(composites={nn.Tanh: "my.tanh"})
    trainhlo.verify(exported, kernels={"my.tanh_backward": lambda x, grad, **_: grad / jnp.cosh(x) ** 2})
    with pytest.raises(trainhlo.VerificationError, match=r"model\.0\."):
        trainhlo.verify(exported, kernels={"my.tanh_backward": lambda x, grad, **_: grad / jnp.cosh(x)})


class Residual(nn.Module):
    def __init__(self, inner, run=lambda inner, x: inner(x)):
        super().__init__()
        self.first, self.inner, self.last, self.run = nn.Linear(3, 4), inner, nn.Linear(4, 2), run

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = x + self.run(self.inner, x).sin()
        return self.last(x)


class Block(nn.Sequential):
    pass


RUNS = {
    "plain": lambda inner, x: inner(x),
    "checkpoint": lambda inner, x: checkpoint(inner, x, use_reentrant=False),
    "reentrant checkpoint": lambda inner, x: checkpoint(inner, x, use_reentrant=True),
}


@pytest.mark.parametrize("run", RUNS)
def test_nested_regions_used_twice_share_decompositions(run):
    exported = with_composites(
        lambda: supervised(Residual(Block(nn.Linear(4, 4), nn.GELU()), RUNS[run])),
        {Block: "my.block", F.gelu: "my.gelu"},
    )
    assert names(exported) == ["my.block"] * 2 + ["my.block_backward"] * 2
    bodies = {call[0]: call[3] for call in calls(exported)}
    assert len({call[3] for call in calls(exported)}) == 2
    assert names(exported, bodies["my.block"]) == ["my.gelu"]
    assert names(exported, bodies["my.block_backward"]) == ["my.gelu_backward"]
    assert {"sine", "cosine"} <= ops_in_main(exported)


@pytest.mark.parametrize("run", RUNS)
def test_dropout_takes_a_key_and_draws_the_same_masks(run):
    setup = supervised(seeded(lambda: Residual(Block(nn.Linear(4, 4), nn.Dropout()), RUNS[run])))
    plain, marked = setup.export(reference=False), setup.export(composites={Block: "my.block"})
    assert calls(marked)[0][1] == [(8, 4), (4, 4), (4,), (2,)]
    assert len({call[3] for call in calls(marked)}) == 2
    trainhlo.verify(marked)
    got, want = (each.compile()(each.initial_state, *setup.batch())[0] for each in (marked, plain))
    for name, value in want.items():
        assert_close(got[name], value, name)


def test_buffers_and_in_place_regions():
    def make():
        return supervised(nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 2)))

    exported = with_composites(make, {nn.BatchNorm1d: "my.norm", nn.ReLU: "my.relu"})
    assert calls(exported)[0][:3] == ("my.norm", [(8, 4), (4,), (4,), (4,), (4,), ()], [(8, 4), (4,), (4,), ()])
    assert not {"rsqrt", "maximum"} & ops_in_main(exported)


@trainhlo.composite("my.split", lambda x, gain: {"gain": gain})
def split(x, gain):
    return {"sum": x.exp() * gain, "unused": x.cos(), "order": x.argmax(1)}


def test_own_function_with_several_outputs():
    exported = with_composites(
        lambda: around(lambda m, o: lambda x, y: descend(lambda x: split(m(x), 0.5)["sum"], o, x, y)), None
    )
    assert [call[:3] for call in calls(exported)] == [
        ("my.split", [(8, 2)], [(8, 2), (8, 2), (8,)]),
        ("my.split_backward", [(8, 2)] * 3, [(8, 2)]),
    ]
    assert torch.equal(split(torch.zeros(1, 1), 2)["sum"], torch.tensor([[2.0]]))


@pytest.mark.parametrize(
    ("make_optimizer", "operands"),
    [
        (torch.optim.AdamW, "step exp_avg exp_avg_sq lr betas.0 betas.1 eps weight_decay"),
        (lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.5), "momentum_buffer lr momentum dampening stepped"),
    ],
)
def test_optimizer_update(make_optimizer, operands):
    def make():
        model = mlp()
        return supervised(model, make_optimizer(model.parameters()))

    exported = with_composites(make, trainhlo.standard_composites("update"))
    assert names(exported) == ["trainhlo.update"] * 4
    assert f"operands = {json.dumps(['parameter', 'gradient', *operands.split()])}" in calls(exported)[0][4]
    assert not {"sqrt", "power", "select"} & ops_in_main(exported)


def test_vit_with_the_standard_set():
    from torchvision.models import VisionTransformer

    model = seeded(lambda: VisionTransformer(8, 4, 2, 2, 8, 16, num_classes=3))
    nn.init.normal_(model.heads.head.weight)
    model.heads.append(nn.Sequential(nn.RMSNorm(3), nn.Softmax(-1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y.argmax(1))
        loss.backward()
        optimizer.step()
        return loss

    setup = Setup(step, {"model": model, "optimizer": optimizer}, ((2, 3, 8, 8), (2, 3)))
    plain, marked = setup.export(reference=False), setup.export(composites=trainhlo.standard_composites())
    kinds = ("gelu", "layer_norm", "attention", "rms_norm", "softmax", "cross_entropy")
    assert set(names(marked)) == {
        "trainhlo.update",
        *(f"trainhlo.{k}{end}" for k in kinds for end in ("", "_backward")),
    }
    # erf is a clamp and a quotient of polynomials; the other regions all need exp or rsqrt.
    telltale = {"clamp", "divide", "exponential", "rsqrt"}
    assert telltale <= ops_in_main(plain) and not telltale & ops_in_main(marked)
    trainhlo.verify(marked)
    got, want = (each.compile()(each.initial_state, *setup.batch())[0] for each in (marked, plain))
    for name, value in want.items():
        np.testing.assert_allclose(got[name], value, atol=1e-5, err_msg=name)


def test_key_that_matches_nothing():
    with pytest.raises(trainhlo.ExportError, match=r"my\.gelu matches nothing.*GELU"):
        supervised(mlp()).export(composites={nn.Tanh: "my.tanh", nn.GELU: "my.gelu"})


def test_what_crosses_the_edge_is_refused():
    setup = supervised(nn.Sequential(nn.Linear(3, 3), Block(mlp())))
    model, optimizer = setup.objects.values()
    inside = {}
    model[1][0][1].register_forward_hook(lambda _, __, output: inside.update(value=output))

    def leaks(x, y):
        return descend(model, optimizer, x, y) + inside["value"].sum()

    def second_order(x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.sum().backward()

    for step, message in (
        (leaks, "crosses the edge of the composite my.block"),
        (second_order, "first derivative only"),
    ):
        with pytest.raises(trainhlo.ExportError, match=re.escape(message)):
            Setup(step, setup.objects).export(composites={Block: "my.block"})
