"""`Route` and its helpers, with `trainhlo.export` of a pure function or a written module as the other tracer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import trainhlo
from trainhlo.aten.randomness import threefry

LR = "optimizer.param_groups.0.lr"
# weight -= lr * x, with the loss x . weight, and the arguments in the order of their use
TRACED = """
func.func @main(%x: tensor<2xf32>, %w: tensor<2xf32>, %sign: tensor<f32>, %lr: tensor<f32>)
    -> (tensor<2xf32>, tensor<f32>, tensor<f32>) {
  %loss = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<2xf32>, tensor<2xf32>) -> tensor<f32>
  %signed = stablehlo.multiply %sign, %lr : tensor<f32>
  %rate = stablehlo.broadcast_in_dim %signed, dims = [] : (tensor<f32>) -> tensor<2xf32>
  %change = stablehlo.multiply %rate, %x : tensor<2xf32>
  %new = stablehlo.add %w, %change : tensor<2xf32>
  return %new, %lr, %loss : tensor<2xf32>, tensor<f32>, tensor<f32>
}"""


def linear_route(between=lambda weight: None, weight=None):
    weight = nn.Parameter(torch.tensor([1.0, -2.0])) if weight is None else weight
    optimizer = torch.optim.SGD([weight], lr=0.5)

    def step_fn(x):
        optimizer.zero_grad()
        loss = x @ weight
        loss.backward()
        if between(weight) != "skip":
            optimizer.step()
        return loss

    return trainhlo.Route("test", step_fn, (torch.tensor([3.0, 4.0]),), state={"w": weight, "optimizer": optimizer})


def arranged(route, sign):
    return trainhlo.arrange_arguments(TRACED.encode(), ["x", "w", np.array(sign), LR], route.signature)


def test_finish_gives_a_checked_step_in_pytorchs_precision():
    with linear_route() as route:
        exported = route.finish(arranged(route, -1))
    state, loss = exported.compile()(exported.initial_state, torch.tensor([2.0, 2.0]))
    assert (state["w"].tolist(), float(loss)) == ([0.0, -3.0], -2.0)
    assert "precision = [HIGHEST, HIGHEST]" in exported.mlir_module()


def test_finish_keeps_the_checks_of_an_exported_graph():
    def pure(state, x):
        assert x.min() > 0
        return {"w": state["w"] - state[LR] * x, LR: state[LR]}, x @ state["w"]

    route, x = linear_route(), torch.tensor([3.0, 4.0])
    graph = trainhlo.export(pure, (route.state, x), carry=1, reference=False)
    exported = route.finish(graph)
    with pytest.raises(trainhlo.StepError, match=r"assert x\.min"):
        exported.compile()(exported.initial_state, -x)
    with pytest.raises(trainhlo.ArtifactError, match=r"give Route\.finish the step itself"):
        route.finish(graph.module)
    assert trainhlo.verify(trainhlo.export(pure, (route.state, x), carry=1, reference=route.reference)).comparisons


def test_finish_refuses_a_wrong_module_by_its_worst_tensor():
    sentence = r"^the test route cannot export this step as PyTorch computes it \(w is off by .*: use trainhlo\.export$"
    with pytest.raises(trainhlo.ExportError, match=sentence), linear_route() as route:
        route.finish(arranged(route, 1))


@pytest.mark.parametrize(("sources", "message"), [(["x"], "4 arguments, but there are 1"), (list("xwvv"), "named v")])
def test_sources_that_do_not_fit_are_named(sources, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.arrange_arguments(TRACED.encode(), sources, linear_route().signature)


def test_an_exception_becomes_one_sentence_and_stays_its_cause():
    with pytest.raises(trainhlo.ExportError) as raised, linear_route():
        raise ValueError("No such thing. Try this.\nOr that.")
    assert (
        str(raised.value) == "the test route cannot export this step (ValueError: No such thing): use trainhlo.export"
    )
    assert isinstance(raised.value.__cause__, ValueError)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda weight: nn.utils.clip_grad_norm_(weight, 1e6) and None, "changes gradients"),
        (lambda weight: weight.grad.data.clamp_(-1e6, 1e6) is None, "changes gradients"),
        (lambda weight: setattr(weight, "grad", weight.grad.nan_to_num()), "changes gradients"),
        (lambda weight: "skip", "does not call its optimizer"),
    ],
)
def test_updates_refuses_a_step_that_does_more_than_they_say(between, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        linear_route(between).updates()


def test_reading_a_gradient_is_no_change():
    (update,) = linear_route(lambda weight: weight.grad.norm().item()).updates()
    assert (update.parameter, update.lr, update.slots) == ("w", LR, {})


def test_a_gradient_hook_is_refused():
    weight = nn.Parameter(torch.ones(2))
    weight.register_hook(lambda gradient: gradient.clamp(-1e6, 1e6))
    with pytest.raises(trainhlo.ExportError, match="the gradient hook of w:"):
        linear_route(weight=weight)


def test_the_state_has_zero_slots_the_rate_and_a_key_and_the_objects_are_left_alone():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout(), nn.Linear(2, 2, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.5, 0.75))

    def step_fn(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    route = trainhlo.Route("test", step_fn, (torch.ones(8, 2),), state={"model": model, "optimizer": optimizer})
    slots = {key: f"optimizer.state.0.weight.{key}" for key in ("step", "exp_avg", "exp_avg_sq")}
    assert list(route.state) == ["model.0.weight", LR, *slots.values(), "rng"]
    assert not any(route.state[name].any() for name in slots.values())
    assert route.signature.state[0].aliases == ("model.2.weight",)
    assert route.signature.constants["optimizer.param_groups.0.betas.1"] == 0.75
    assert [(update.slots, update.settings["betas"]) for update in route.updates()] == [(slots, (0.5, 0.75))]
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
    assert not optimizer.state


@pytest.mark.parametrize("key", [(0, 0), (2**32 - 1, 2**31)])
def test_keyed_draws_are_those_of_an_exported_step(key):
    rng = np.array(key, np.uint32)
    state = {"rng": torch.from_numpy(rng)}
    with trainhlo.keyed_draws(state):
        drawn = [torch.rand(3, 5), torch.rand(7)]
    for ordinal, values in enumerate(drawn):
        np.testing.assert_array_equal(values, threefry.uniform(np, threefry.draw_key(np, rng, ordinal), values.shape))
    assert state["rng"].tolist() == threefry.next_rng(rng).tolist()
