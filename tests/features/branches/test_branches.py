"""Branches on data: each side is taken in some of the eight calls, and the program must follow eager through all."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from loops import Loop, Loops, adam, assert_follows_eager, build, count_traces, network, normal, shifted, spoiled_at
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo

loop = Loops()


def skipping(optimizer_of, *bad):
    model = network()
    optimizer = optimizer_of(model)
    return Loop(
        model, None, optimizer, lambda loss: optimizer.step() if loss.isfinite() else None, batch=spoiled_at(*bad)
    )


@loop.in_sweep
def skips_updates():
    return skipping(adam, 1, 4)


@loop
def skips_the_special_first_update():
    loop = skipping(lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.5, dampening=0.5), 3)
    return Loop(loop.model, None, loop.optimizer, lambda loss: loss < 1.2 and loop.optimizer.step())


@loop
def returns_early_with_a_number():
    model = network()
    optimizer = adam(model)

    def step(x, y):
        loss = F.mse_loss(model(x), y)
        if not math.isfinite(float(loss.detach())):
            return 0.0
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return Loop(model, optimizer=optimizer, step=step, batch=spoiled_at(2, 3))


def scaling(fused):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=fused)

    def step(x, y):
        optimizer.zero_grad()
        scaled = scaler.scale(F.mse_loss(model(x), y))
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        return scaled.detach(), scaler.get_scale()

    return Loop(
        model, optimizer=optimizer, step=lambda x, y: step(x, y)[0], batch=spoiled_at(1, 5), others={"scaler": scaler}
    )


@loop.in_sweep
def grad_scaler_with_a_fused_optimizer():
    return scaling(fused=True)


@loop.in_sweep
def grad_scaler_that_has_run():
    loop = scaling(fused=False)
    loop.run([7])
    return loop


def per_weight(treat, model=None):
    model = model or nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)

    def update(_):
        for weight in model.parameters():
            treat(weight)
        optimizer.step()

    return Loop(model, optimizer=optimizer, update=update)


@loop
def if_and_else_for_each_weight():
    def treat(weight):
        norm = weight.grad.norm()
        if norm > 0.3:
            factor = 0.3 / norm
        elif norm < 0.05:
            factor = 2.0
        else:
            factor = 1
        weight.grad.mul_(factor)

    return per_weight(treat)


@loop
def early_return_for_each_weight():
    def factor(gradient):
        if gradient.abs().max().item() > 0.1:
            return 0.5
        return 1.5

    def treat(weight):
        weight.grad = weight.grad * factor(weight.grad)

    return per_weight(treat)


@loop
def gradient_dropped_for_each_weight():
    def treat(weight):
        if weight.grad.sum() > 0:
            weight.grad = None

    return per_weight(treat)


@loop
def flag_over_all_weights():
    model = network()
    optimizer = adam(model)

    def update(_):
        is_bad = False
        for weight in model.parameters():
            if weight.grad.isnan().any() or weight.grad.isinf().any():
                is_bad = True
        if not is_bad and all(weight.grad.norm() < 100 for weight in model.parameters()):
            optimizer.step()

    return Loop(model, optimizer=optimizer, update=update, batch=spoiled_at(2))


@loop
def branches_that_only_matter_together():
    model = network()

    def loss_of(x, y):
        names = ["a" if x[0, 0] > 0 else "b", "a" if y[0, 0] > 0 else "b"]
        return F.mse_loss(model(x), y) * (5 if names == ["b", "b"] else 1)

    return Loop(model, loss_of, torch.optim.SGD(model.parameters(), 0.05))


class Dropping(nn.Module):
    def __init__(self, layers=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(layers))
        self.head = nn.Linear(3, 2)
        for layer in self.layers:
            layer[0].bias = None

    def forward(self, x):
        h = x
        for index, layer in enumerate(self.layers):
            if x[index, 0] > 0:
                continue
            h = (h + layer(h)).relu_()
        return self.head(h)


@loop
def dropped_layers_have_no_gradient():
    model = Dropping()
    optimizer = adam(model)
    return Loop(
        model, optimizer=optimizer, update=lambda _: (nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step())
    )


@loop.in_sweep
def dropped_layers_and_updates_by_hand():
    model = Dropping()

    @torch.no_grad()
    def update(_):
        for weight in model.parameters():
            if weight.grad is not None:
                weight.mul_(0.9).sub_(weight.grad, alpha=0.1)

    return Loop(model, update=update)


@loop.in_sweep
def dropped_layers_and_gradients_that_stay():
    model = Dropping(2)
    optimizer = adam(model)

    def step(x, y):
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    return Loop(model, optimizer=optimizer, step=step)


@loop
def dropped_layers_under_accumulation():
    model, calls = Dropping(2), [0]
    optimizer = adam(model)

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        calls[0] += 1
        if calls[0] % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return Loop(model, optimizer=optimizer, step=step)


@loop
def side_not_taken_is_nan():
    model = network()

    def loss_of(x, y):
        h = model(x)
        total = h.sum()
        h = h * total.sqrt() if total > 0 else h * (-total).log1p()
        return F.mse_loss(h, y)

    return Loop(model, loss_of)


@loop
def losses_added_in_place():
    model = nn.ModuleList(nn.Linear(3, 2) for _ in range(8))

    def loss_of(x, y):
        loss = F.mse_loss(model[0](x), y)
        for index in range(1, 8):
            if x[index, 1] > 0:
                loss += F.l1_loss(model[index](x), y)
        return loss

    return Loop(model, loss_of)


@loop
def loss_that_may_stay_a_number():
    model = network()
    optimizer = adam(model)

    def step(x, y):
        loss = 0.0
        if x[0, 0] > 0:
            loss = F.mse_loss(model(x), y)
        if torch.is_tensor(loss):
            model[2].bias.data.mul_(0.5)
        return loss * torch.ones(())

    return Loop(model, optimizer=optimizer, step=step)


@loop
def write_through_a_chosen_tensor():
    model = network()
    model.register_buffer("a", torch.zeros(2))
    model.register_buffer("b", torch.zeros(2))

    def loss_of(x, y):
        chosen = model.a if x[0, 0] > 0 else model.b
        chosen.add_(y.mean(0))
        return F.mse_loss(model(x) + model.a - model.b, y)

    return Loop(model, loss_of)


@loop
def hook_on_one_side():
    model = network()
    model.register_buffer("passes", torch.zeros(()))

    def loss_of(x, y):
        h = model(x)
        if x[0, 0] > 0:
            h = h * 2
            h.register_hook(lambda _: (model.passes.add_(1), None)[1])
        return F.mse_loss(h, y)

    return Loop(model, loss_of)


@loop
def larger_of_two_losses():
    model = nn.ModuleList([network(), network()])
    return Loop(model, lambda x, y: max(F.mse_loss(model[0](x), y), F.mse_loss(model[1](x), y)))


@loop
def bounded_search():
    model = network()

    def loss_of(x, y):
        scale = 1.0
        for _ in range(6):
            if (x * scale).abs().max() < 1:
                break
            scale /= 1.3
        return F.mse_loss(model(x * scale), y)

    return Loop(model, loss_of)


@loop
def exception_that_the_step_catches():
    model = network()

    def loss_of(x, y):
        for index in range(3):
            try:
                if x[index, 0] > 0:
                    y = y + {}[index] if index == 1 else y + index
                y = y * 0.5
            except KeyError:
                y = y - 1
        return F.mse_loss(model(x), y)

    return Loop(model, loss_of)


@loop
def averaged_model():
    model = network()
    optimizer, average = adam(model), torch.optim.swa_utils.AveragedModel(model)
    return Loop(
        model,
        None,
        optimizer,
        lambda _: (optimizer.step(), average.update_parameters(model)),
        others={"average": average},
    )


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {"count": 0})
        self.inner = inner

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"] if group["count"] % 3 == 0 else ():
                if "slow" not in self.state[weight]:
                    self.state[weight]["slow"] = weight.clone()
                weight.copy_(self.state[weight]["slow"].lerp_(weight, 0.5))


@loop.in_sweep
def slots_that_appear_in_the_third_call():
    model = network()
    return Loop(model, optimizer=Lookahead(adam(model)))


@loop
def unfused_observers():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(3, 2), quantization.FakeQuantize())
    return Loop(model)


@loop
def closure_that_may_be_the_only_backward():
    model, calls = network(), [0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)

    def step(x, y):
        calls[0] += 1
        if calls[0] % 2 == 0 or calls[0] > 4:
            optimizer.step(lambda: F.mse_loss(model(x), y).backward())
            optimizer.zero_grad()
        else:
            F.mse_loss(model(x), y).backward()

    return Loop(model, optimizer=optimizer, step=step)


def checkpointed_sometimes(block, **options):
    model = nn.ModuleList([block, network()])

    def loss_of(x, y):
        if x[0, 0] > 0:
            x = x + checkpoint(block, x.requires_grad_(), **options)
        return F.mse_loss(model[1](x), y)

    return Loop(model, loss_of, torch.optim.SGD(model.parameters(), 0.1))


@loop
def batch_norm_in_a_checkpoint_that_is_skipped():
    return checkpointed_sometimes(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()), use_reentrant=False)


@loop
def assertion_in_a_checkpoint_that_is_skipped():
    class Block(nn.Linear):
        def forward(self, x):
            if not x[0, 0] > 0:
                raise ValueError
            return super().forward(x).tanh()

    return checkpointed_sometimes(Block(3, 3), use_reentrant=False)


@loop
def weights_swapped_with_their_average():
    model, average = network(), network().requires_grad_(False)
    optimizer = adam(model)

    def update(_):
        optimizer.step()
        for weight, kept in zip(model.parameters(), average.parameters(), strict=True):
            weight.data, kept.data = kept.data, weight.data

    return Loop(model, None, optimizer, update, others={"average": average})


@loop
def counts_of_a_fixed_length():
    def shift(x):
        labels = (x[:, 0] > 0).long() + (x[:, 1] > 0)
        counts = labels.bincount(minlength=3) + torch.bincount(labels[x[:, 2] > 0], x[x[:, 2] > 0, 0], 3)
        return counts[1:] / 4

    return shifted(shift)


@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options):
    assert_follows_eager(make, **options)


@pytest.mark.parametrize("make", [slots_that_appear_in_the_third_call, grad_scaler_with_a_fused_optimizer])
def test_eager_goes_on_from_a_restored_state(make):
    assert_follows_eager(make, resumes_after=(0, 3), reference=True)


def test_torch_cond_gives_zeros_to_the_side_not_taken():
    def make():
        model = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
        sides = (lambda x: model[0](x * x.sum().sqrt()), lambda x: model[1](x))
        return Loop(model, lambda x, y: F.mse_loss(torch.cond(x.sum() > 0, *sides, (x,)), y))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)  # beside another thread, as in a notebook, each call of the step is watched
        assert_follows_eager(make, reference=True)


def test_traces_do_not_grow_with_the_branches():
    def traces(layers):
        return count_traces(lambda: Loop(Dropping(layers)).export(reference=False))

    assert traces(2) == traces(5)


@pytest.mark.parametrize("runtime", ["xla", "iree", "reference"])
def test_a_costly_side_is_an_if_and_a_cheap_one_a_select(runtime):
    assert assert_follows_eager(lambda: Loop(Dropping(1)), runtime).op_counts()["stablehlo.if"] >= 2
    assert "stablehlo.if" not in build(skips_updates).export(reference=False).op_counts()


def test_draws_after_a_branch_are_numbered_as_in_eager():
    def make():
        model = network()

        def loss_of(x, y):
            for _ in range(3):
                if torch.rand(()) < 0.5:
                    x = F.dropout(x, 0.3) + torch.randn(3)
            return F.mse_loss(model(x), y + torch.randn(2))

        return Loop(model, loss_of)

    assert trainhlo.verify(build(make).export()).comparisons


def test_an_optimizer_under_a_branch_can_be_a_composite():
    exported = assert_follows_eager(skips_updates, composites={torch.optim.AdamW: "my.adam"})
    assert exported.op_counts()["stablehlo.composite"] == 4


def test_a_loop_of_unknown_length_is_refused():
    def step(x):
        while x.norm() > 1:
            x = x / 2
        return x

    with pytest.raises(trainhlo.ExportError, match=rf":{step.__code__.co_firstlineno + 1}: the length of this loop"):
        trainhlo.export(step, (torch.ones(4),))


def traces_to_refuse(step, message):
    def export():
        with pytest.raises(trainhlo.ExportError, match=message):
            trainhlo.export(step, (torch.ones(5),))

    return count_traces(export)


def test_a_loop_whose_test_is_a_function_is_refused_in_a_few_traces():
    def goes_on(is_done):
        if is_done:
            return 0
        return 1

    def step(x):
        is_done = False
        while goes_on(is_done):
            x = x / 2
            is_done = bool(x.norm() < 1)
        return x

    assert traces_to_refuse(step, "the length of this loop") < 12


def test_a_refusal_that_no_fallback_cures_is_not_traced_along_every_path():
    def step(x):
        for index in range(5):
            if x[index] > 0:
                x = x + 1
        print(x)
        return x

    assert traces_to_refuse(step, "prints") < 10


def test_too_many_paths_are_refused():
    def step(x):
        word = ""
        for each in x:
            word += "a" if each > 0 else "b"
        return x * word.count("ab")

    with pytest.raises(trainhlo.ExportError, match="more than 64 paths"):
        trainhlo.export(step, (torch.ones(8),))


def test_a_flag_that_is_compared_by_identity_stays_a_flag():
    def make():
        model = network()

        def loss_of(x, y):
            is_high = False
            if x[0, 0] > 0:
                is_high = True
            return F.mse_loss(model(x), y + (1 if is_high is True else 0))

        return Loop(model, loss_of)

    assert_follows_eager(make)


def test_other_threads_see_the_built_in_float_meanwhile():
    seen = []

    def scale(value):
        return float(value), float is float

    def step(x):
        thread = threading.Thread(target=lambda: seen.__setitem__(slice(None), [scale("2")]))
        thread.start()
        thread.join()
        assert seen == [(2.0, True)]
        return x * scale(x.sum())[0]

    code = copy.copy(scale.__code__)
    exported = trainhlo.export(step, normal(0)[:1])
    assert scale.__code__ == code and trainhlo.verify(exported).comparisons
