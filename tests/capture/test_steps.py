"""Ways of writing a step. Each must train as it does in eager."""

import copy
import functools
import gc
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Setup, around, assert_close, assert_trains_like_eager, descend, mlp, seeded, supervised
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import trainhlo

STEPS = []


def step_case(make_step):
    STEPS.append(make_step)
    return make_step


@step_case
def returns_item(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y).item()


@step_case
def metrics_in_one_tensor(model, optimizer):
    return lambda x, y: torch.tensor([descend(model, optimizer, x, y), x.mean().item(), 1.0])


@step_case
def compiled_model(model, optimizer):
    compiled = torch.compile(model, backend="eager")
    return lambda x, y: descend(compiled, optimizer, x, y)


@step_case
def builtin_max_of_a_tensor(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, max(y.mean().abs(), 0.2) * np.float32(2) ** x.mean().item())


@step_case
def saved_tensor_that_only_garbage_holds(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        cycle = []
        cycle += [model(x), cycle]
        loss = F.mse_loss(cycle[0], y)
        del cycle
        gc.collect()
        loss.backward()
        optimizer.step()

    return step


@step_case
def flat_parameter_vector(model, optimizer):
    def step(x, y):
        slope = nn.utils.parameters_to_vector(torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters())))
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat - 0.1 * slope, model.parameters())

    return step


@step_case
def inner_loop_on_a_copy(model, optimizer):
    def step(x, y):
        adapted = copy.deepcopy(model)
        descend(adapted, torch.optim.Adam(adapted.parameters(), lr=0.1), x, y)
        return descend(model, optimizer, x, adapted(x).detach())

    return step


@step_case
def item_in_arithmetic(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, 1 / max(1.0, y.abs().max().item()))


@step_case
def hooks_and_attributes_on_parameters(model, optimizer):
    model[0].weight.register_hook(lambda grad: grad * 3)
    model[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)
    model[2].register_full_backward_hook(lambda _, grads, __: (grads[0] * 0.5,))
    model[2].weight.scale = 2.0
    return lambda x, y: descend(model, optimizer, x, y, model[2].weight.scale)


@step_case
def custom_function_of_a_parameter(model, optimizer):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.sign()

        @staticmethod
        def backward(ctx, grad):
            return grad

    return lambda x, y: descend(lambda x: model(x * StraightThrough.apply(model[0].weight)[0]), optimizer, x, y)


@step_case
def gradient_penalty(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        loss = (slope.norm(dim=1) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@step_case
def reentrant_checkpoint(model, optimizer):
    return lambda x, y: descend(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=True), optimizer, x, y)


@step_case
def gradients_zeroed_in_place(model, optimizer):
    def step(x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


@step_case
def gradients_zeroed_in_place_after_an_eager_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    step(torch.ones(8, 3), torch.ones(8, 2))
    return step


@step_case
def closure(model, optimizer):
    def step(x, y):
        def evaluate():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(evaluate)

    return step


@step_case
def sharpness_aware(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        saved = [p.data for p in model.parameters()]
        for p in model.parameters():
            p.data = p.data + 0.5 * p.grad
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        for p, old in zip(model.parameters(), saved, strict=True):
            p.data = old
        optimizer.step()

    return step


@step_case
def learning_rate_decayed_in_the_step(model, optimizer):
    def step(x, y):
        optimizer.param_groups[0]["lr"] *= 0.5
        return descend(model, optimizer, x, y)

    return step


@step_case
def teacher_outside_the_state(model, optimizer):
    teacher = mlp()
    return lambda x, y: descend(model, optimizer, x, teacher(x) + y)


@step_case
def hidden_state_in_a_plain_attribute(model, optimizer):
    model.hidden = torch.zeros(8, 3)

    def step(x, y):
        model.hidden = (x + model.hidden).tanh().detach()
        return descend(model, optimizer, model.hidden, y)

    return step


@step_case
def cache_filled_by_the_first_call(model, optimizer):
    model.register_buffer("base", torch.rand(3))
    model.table = None

    def step(x, y):
        if model.table is None:
            model.table = model.base.cos() + torch.arange(3)
        model.last = descend(model, optimizer, x * model.table, y)
        return model.last

    return step


@step_case
def branch_and_mask_from_constant_buffers(model, optimizer):
    model.register_buffer("enabled", torch.tensor(True))
    model.register_buffer("rows", torch.arange(8) % 3 == 0)
    return lambda x, y: descend(
        lambda x: model(x)[model.rows], optimizer, x, y[model.rows], 2.0 if model.enabled else 1.0
    )


@step_case
def writes_through_views(model, optimizer):
    model.register_buffer("memory", torch.randn(4, 6))

    def forward(x):
        h = model[0](x.view(2, 4, 3)).add_(1)
        h.permute(2, 0, 1)[1].mul_(2)
        h[:, ::2, 1:3] += 1
        with torch.no_grad():
            left, right = model.memory.chunk(2, 1)
            left.add_(right)
            model.memory.t()[1].copy_(h[0, 0])
            model.memory.unfold(1, 2, 3).mul_(0.5)
            model.memory[0].expand(3, 6)[0].add_(1)
            model.memory.unfold(1, 3, 1)[:, 1].neg_()
            torch.add(left, 1, out=right)
            model.memory[model.memory > 2] = 0
        return model[2](h.view(8, 4) + model.memory.as_strided((4,), (5,), 1).clone())

    return lambda x, y: descend(forward, optimizer, x, y)


@step_case
def frozen_for_part_of_the_step(model, optimizer):
    def step(x, y):
        model[2].requires_grad_(False)
        first = descend(model, optimizer, x, y)
        model[2].requires_grad_(True)
        model.eval()
        with torch.inference_mode():
            second = F.mse_loss(model(x), y)
        model.train()
        return first, second

    return step


@step_case
def distributions(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = -torch.distributions.Normal(model(x), 2.0).log_prob(y).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize("make_step", STEPS)
def test_step(make_step):
    assert_trains_like_eager(lambda: around(make_step), export={"reference": True})


class Recurrent(nn.Module):
    def __init__(self, cls, **options):
        super().__init__()
        self.rnn, self.unused = cls(3, 2, **options), nn.Linear(1, 1)

    def forward(self, x):
        return self.rnn(x.view(4, 2, 3))[0].reshape(8, -1)[:, :2]


MODELS = {
    "gru": lambda: Recurrent(nn.GRU, bidirectional=True),
    "lstm": lambda: Recurrent(nn.LSTM, num_layers=2),
    "rnn": lambda: Recurrent(nn.RNN, nonlinearity="relu"),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
    "cumulative batch norm": lambda: nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.Linear(3, 2)),
    "frozen batch norm": lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2).eval()),
    "instance norm": lambda: nn.Sequential(nn.Linear(3, 2), nn.InstanceNorm1d(8, track_running_stats=True)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    assert_trains_like_eager(lambda: supervised(MODELS[name]()), export={"reference": True}, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_other_precisions(dtype):
    model = seeded(mlp).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    batch = (torch.randn(8, 3, dtype=dtype), torch.randn(8, 2, dtype=dtype))
    exported = trainhlo.export(lambda x, y: descend(model, optimizer, x, y), batch)
    assert f"torch.{exported.initial_state['model.0.weight'].dtype}" == str(dtype)
    trainhlo.verify(exported)


def test_tied_tensor_is_one_entry_and_read_only_tensors_are_state():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    loss_fn = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    exported = trainhlo.export(
        lambda x, y: loss_fn(model(x), y), (torch.ones(2, 3), torch.arange(2)), state={"m": model}
    )
    assert {spec.name: spec.aliases for spec in exported.signature.state} == {
        "m.scratch": (),
        "m.0.weight": ("m.1.weight",),
        "m.0.bias": (),
        "m.1.bias": (),
        "loss_fn.weight": (),
    }


class Trainer:
    def __init__(self):
        self.net = mlp()
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.1)
        self.average, self.data_set = torch.zeros(()), torch.zeros(100)

    def step(self, x, y):
        return self.average.lerp_(descend(self.net, self.opt, x, y), 0.5)


@pytest.mark.parametrize("wrap", [lambda trainer: trainer.step, lambda trainer: lambda x, y: trainer.step(x, y)])
def test_state_is_found_without_being_named(wrap):
    exported = Setup(wrap(Trainer()), None).export()
    keys = {name.removeprefix("trainer.").partition(".")[0] for name in exported.initial_state}
    assert keys == {"net", "opt", "average"}
    trainhlo.verify(exported)


def test_state_is_found_in_a_partial():
    setup = supervised(mlp())
    exported = Setup(functools.partial(descend, *setup.objects.values()), None).export(reference=False)
    assert {"model.0.weight", "optimizer.param_groups.0.lr"} <= exported.initial_state.keys()


def test_two_things_of_one_name_are_an_error():
    first, second = Trainer(), Trainer()
    with pytest.raises(trainhlo.ExportError, match=r"two things named 'net' \(first.net and second.net\)"):
        Setup(lambda x, y: first.step(x, y) + second.step(x, y), None).export()


def test_export_leaves_gradients_slots_and_generators_alone():
    model = nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(2))
    setup = supervised(model, torch.optim.Adam(model.parameters(), foreach=True))
    setup.step_fn(*setup.batch())
    gradients = [(p.grad, p.grad.clone()) for p in model.parameters()]
    saved = copy.deepcopy({key: each.state_dict() for key, each in setup.objects.items()})
    generators = torch.get_rng_state(), random.getstate()
    setup.export()
    for p, (tensor, value) in zip(model.parameters(), gradients, strict=True):
        assert p.grad is tensor and torch.equal(tensor, value)
    optimizer = setup.objects["optimizer"].state_dict()
    assert optimizer["param_groups"] == saved["optimizer"]["param_groups"]
    torch.testing.assert_close(
        (model.state_dict(), optimizer["state"]), (saved["model"], saved["optimizer"]["state"]), rtol=0, atol=0
    )
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def test_keyword_and_nested_arguments():
    Pair = namedtuple("Pair", "left right")

    def step(pair, *, weights, power):
        return {"sum": [pair.left * weights["a"] + pair.right**power], "kind": "test"}

    batch = (Pair(torch.tensor(2.0), torch.tensor(3.0)),), {"weights": {"a": torch.tensor(5.0)}, "power": 2}
    exported = trainhlo.export(step, *batch)
    assert exported.compile()({}, *batch[0], **batch[1])[1] == {"sum": [19.0], "kind": "test"}


def regression_step(w, b, x, y):
    (dw, db), loss = torch.func.grad_and_value(lambda w, b: F.mse_loss(x @ w + b, y), (0, 1))(w, b)
    return w - 0.1 * dw, b - 0.1 * db, loss


@pytest.mark.parametrize("as_graph", [False, True])
def test_pure_step_with_carry(as_graph):
    args = (torch.randn(3), torch.zeros(()), torch.randn(8, 3), torch.randn(8))
    exported = trainhlo.export(make_fx(regression_step)(*args) if as_graph else regression_step, args, carry=2)
    trainhlo.verify(exported)
    state, loss = exported.compile()(exported.initial_state, *args[2:])
    assert list(state) == ["w", "b"]
    for got, want in zip((*state.values(), loss), regression_step(*args), strict=True):
        assert_close(got, want)


def test_functional_call_with_per_sample_gradients():
    model = seeded(mlp)

    def step(weights, x, y):
        def loss(weights, x, y):
            return F.mse_loss(torch.func.functional_call(model, weights, (x,)), y)

        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        return {name: weight - each[name].clamp(-0.1, 0.1).mean(0) for name, weight in weights.items()}

    weights = {name: p.detach() for name, p in model.named_parameters()}
    exported = trainhlo.export(step, (weights, torch.randn(8, 3), torch.randn(8, 2)), carry=1)
    assert list(exported.initial_state) == list(weights)
    trainhlo.verify(exported)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_views_and_writes(seed):
    def step(x):
        rng = random.Random(seed)
        base = x.clone()
        views = [base]
        for _ in range(12):
            view = rng.choice(views)
            dim = rng.randrange(view.ndim)
            made = rng.choice([
                lambda view, dim: view.transpose(0, dim),
                lambda view, dim: view.narrow(dim, view.shape[dim] // 3, max(view.shape[dim] // 2, 1)),
                lambda view, dim: view.select(dim, -1).unsqueeze(0),
                lambda view, dim: view.chunk(2, dim)[-1],
                lambda view, dim: view[::2],
                lambda view, dim: view.diagonal().unsqueeze(0),
                lambda view, dim: view.as_strided(view.shape, view.stride(), view.storage_offset()).movedim(dim, 0),
                lambda view, dim: base.as_strided((2, 3), (7, 2), dim),
            ])(view, dim)  # fmt: skip
            views.append(made)
            rng.choice(views).mul_(2).add_(rng.choice(views).sum() % 3)
        return [view.clone() for view in views]

    x = torch.arange(120.0).reshape(4, 5, 6).permute(2, 0, 1)
    got = trainhlo.export(step, (x,), reference=False).compile()({}, x)[1]
    for ours, eager in zip(got, step(x), strict=True):
        np.testing.assert_array_equal(ours, eager.numpy())


def test_large_literal_stays_a_constant():
    table = list(range(3000))
    exported = trainhlo.export(lambda x: (x + torch.tensor(table), torch.arange(3000)), (torch.ones(3000),))
    assert not exported.initial_state
    trainhlo.verify(exported)


def test_the_limit_on_nesting_can_be_reached():
    def nested(depth):
        return [nested(depth - 1)] if depth else torch.ones(1)

    trainhlo.verify(trainhlo.export(lambda x: [x], (nested(31),)))
    for step, depth in ((lambda x: None, 32), (lambda x: [[x]], 31)):
        with pytest.raises(trainhlo.ExportError, match="nested at most 32 deep"):
            trainhlo.export(step, (nested(depth),))


def test_a_composites_result_that_only_garbage_holds():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = saved_tensor_that_only_garbage_holds(model, optimizer)
    trainhlo.verify(trainhlo.export(step, (torch.randn(4, 3), torch.randn(4, 2)), composites={nn.Linear: "my.linear"}))
