"""A loop around a jitted step sees what it sees in eager PyTorch, and needs no more programs than it must."""

import collections
import copy
import dataclasses
import functools
import io
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import network
from torch import nn
from torch.optim import lr_scheduler
from wrapped import assert_sees_the_same, batch, parts

LOOPS = {}


def loop(programs, **options):
    return lambda function: LOOPS.setdefault(function.__name__, (function, programs, options))


@loop(programs=2, reference=True)
def schedule_validation_checkpoint_and_a_short_batch(wrap):
    model, optimizer, step_fn = parts(nn.Sequential(nn.BatchNorm1d(3), network()), torch.optim.AdamW)
    step, scheduler, file = wrap(step_fn), lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10), io.BytesIO()
    for epoch in range(3):
        model.train()
        for rows in (8, 8, 5):
            yield step(*batch(epoch + rows, rows))
            scheduler.step()
        with torch.inference_mode():
            yield model.eval()(batch(9)[0])
        if not epoch:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    for target, saved in zip((model.train(), optimizer), torch.load(file), strict=True):
        target.load_state_dict(saved)
    yield step(*batch(0)), model.state_dict(), optimizer.state_dict()


@loop(programs=1)
def weights_are_held_read_and_written_in_every_way(wrap):
    model, array = network(), np.ones(2, np.float32)
    model[2].bias = nn.Parameter(torch.from_numpy(array))
    model, _, step_fn = parts(model, momentum=0.9)
    step, earlier, row = wrap(step_fn), model[0].state_dict(), model[2].weight.data[0]
    for i in range(5):
        yield step(*batch(i)), earlier, row, array.tolist()
        array[0] = i
        row.mul_(0.9)
        if i == 2:
            earlier.clear()
    for i in range(3):
        yield step(*batch(i)), copy.deepcopy(model).state_dict(), model[0].weight.detach().numpy().tolist()
        model[0].bias.data = model[0].bias.data * 0.5
        yield step_fn(*batch(i))


@loop(programs=6)
def modes_layers_functions_and_groups_change(wrap):
    model, activation = network(), torch.tanh
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
    model[0].requires_grad_(False)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(activation(x)), y)).backward()
        optimizer.step()
        return loss

    def unfreeze():
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.3})

    changes = [
        lambda: None,
        unfreeze,
        lambda: model.__setitem__(1, nn.Softplus()),
        lambda: model[0].register_forward_hook(lambda _, __, out: out * 2),
        lambda: optimizer.param_groups[0].update(weight_decay=0.5),
    ]
    for i, change in enumerate(changes):
        change()
        yield step(*batch(i)), step(*batch(i))
    activation = torch.sin
    yield step(*batch(0)), model.state_dict()


@loop(programs=3)
def numbers_become_inputs(wrap):
    _, _, inner = parts()
    settings = types.SimpleNamespace(scale=1.0, unread="")

    @wrap
    def step(index, batch, *, shift):
        return inner(batch["x"] * settings.scale * batch["weight"] + min(1, index / 4) + shift, batch["y"]).item()

    for i in range(8):
        x, y = batch(i)
        yield step(i, {"x": x, "y": y, "weight": 1 + i / 2, "name": "a"}, shift=np.float64(0.5))
        settings.scale, settings.unread = (1.0 if i < 3 else i / 4), str(i)


@loop(programs=3)
def a_size_has_a_program_for_each_value(wrap):
    _, _, inner = parts()
    step = wrap(lambda x, y, rows: inner(x.repeat(rows, 1), y.repeat(rows)))
    for i in range(9):
        yield step(*batch(i), 1 + i % 3)


@loop(programs=1)
def models_are_arguments_and_are_replaced(wrap):
    @wrap
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        return loss

    for _ in range(2):
        model, optimizer, _ = parts(optimizer=torch.optim.Adam)
        yield [step(model, optimizer, *batch(i)) for i in range(3)], model.state_dict()


@loop(programs=2)
def a_method_leaves_results_on_its_object(wrap):
    @dataclasses.dataclass
    class Learner:
        model: nn.Module
        count: int = 0
        phase: str = "new"
        stats: dict | None = None

        @wrap
        def step(self, x, y):
            self.model.train()
            self.model.logits = self.logits = self.model(x)
            loss = F.cross_entropy(self.logits, y)
            self.count, self.phase = self.count + 1, "trained"
            self.stats = {"loss": loss.item(), "parts": types.SimpleNamespace(top=self.logits.max().detach())}

    learner, history = Learner(network().requires_grad_(False)), []
    for i, rows in enumerate((8, 8, 5, 8, 5)):
        learner.step(*batch(i, rows))
        history.append(learner.stats)
        yield learner.logits, learner.model.logits, learner.count, learner.phase
    yield [(stats["loss"], stats["parts"].top) for stats in history]


@loop(programs=2)
def the_loop_keeps_what_the_step_replaces(wrap):
    _, _, inner = parts()
    kept = types.SimpleNamespace(hidden=None, totals={"loss": torch.zeros(()), "count": 0})

    @wrap
    def step(x, y):
        loss = inner(x if kept.hidden is None else x + kept.hidden[0], y).detach()
        kept.hidden = (x.tanh(), x.sum())
        kept.totals = {"loss": kept.totals["loss"] + loss, "count": kept.totals["count"] + 1}

    history = []
    for i in range(6):
        step(*batch(i))
        history.append((kept.hidden, kept.totals))
        if i == 3:
            kept.hidden = None
    yield history


@loop(programs=2)
def clearing_is_left_to_the_loop(wrap):
    model, optimizer, _ = parts(momentum=0.9)

    @wrap
    def step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for i, rows in enumerate((8, 8, 8, 5, 8)):
        optimizer.zero_grad(set_to_none=i != 2) if i != 1 else None
        step(*batch(i, rows))
        yield [weight.grad for weight in model.parameters()]


@loop(programs=2)
def accumulating_and_applying_are_two_steps(wrap):
    model, optimizer, _ = parts(optimizer=torch.optim.AdamW)
    accumulate = wrap(lambda x, y, weight: (F.cross_entropy(model(x), y) * weight).backward())

    @wrap
    def apply():
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    for i in range(4):
        accumulate(*batch(i), torch.tensor(float(i)))  # the first gradients are zeros
        F.cross_entropy(model(batch(i)[0]), batch(i)[1]).mul(i % 2).backward()
        yield apply(), model[0].weight.grad
    yield model.state_dict()


@loop(programs=1)
def a_scaler_a_counter_and_a_scheduler_are_in_the_step(wrap):
    model, optimizer, _ = parts(optimizer=torch.optim.Adam)
    scaler, scheduler = torch.amp.GradScaler("cpu", growth_interval=2), lr_scheduler.StepLR(optimizer, 1, 0.5)
    calls = 0

    @wrap
    def step(x, y):
        nonlocal calls
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        calls += 1
        if calls % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()

    for i in range(7):
        step(batch(i)[0] * (torch.inf if i == 2 else 1), batch(i)[1])
        yield calls, scaler.get_scale(), scheduler.get_last_lr(), len(optimizer.state), model[2].bias.grad is None
    yield model.state_dict(), optimizer.state_dict()


@loop(programs=1)
def an_eager_step_adds_to_dropped_gradients(wrap):
    critic, _, train_critic = parts()
    maker, optimizer, _ = parts(nn.Linear(3, 3))
    train_critic = wrap(train_critic)
    for i in range(3):
        yield train_critic(*batch(i))
        optimizer.zero_grad()
        critic(maker(batch(i)[0])).sum().backward()
        optimizer.step()
    yield maker.state_dict()


@loop(programs=3)
def two_steps_take_turns(wrap):
    (maker, of_maker, _), (critic, _, train_critic) = parts(nn.Linear(3, 3)), parts()

    @wrap
    def train_maker(x):
        of_maker.zero_grad()
        critic(maker(x)).square().mean().backward()
        of_maker.step()

    train_critic, evaluate = wrap(train_critic), wrap(torch.no_grad()(lambda x: critic(maker(x))))
    for i in range(3):
        yield train_critic(*batch(i)), train_maker(batch(i)[0]), evaluate(batch(9)[0])


@loop(programs=1)
def an_update_by_hand_assigns_to_data(wrap):
    weights = [torch.ones(3, 2, requires_grad=True), torch.zeros(2, requires_grad=True)]

    @wrap
    def step(weights, x, y):
        F.cross_entropy(x @ weights[0] + weights[1], y).backward()
        for weight in weights:
            weight.data = weight.data - 0.1 * weight.grad
            weight.grad = None

    history = []
    for i in range(3):
        step(weights, *batch(i))
        history.append(weights[0].data)
    yield history


@loop(programs=4)
def frozen_arrays_and_tensors_change(wrap):
    table, switch, rollout = np.ones(3, np.float32), torch.tensor(True), None
    step = wrap(lambda: (rollout if switch else -rollout) * torch.tensor(table))
    for i in range(7):
        rollout = batch(i)[0]
        table[0] = 1 + (i > 1)
        switch.fill_(i < 4 or i % 2)
        yield step()
    table[0] = 5
    yield step()


@loop(programs=1)
def outputs_keep_their_classes_and_arguments_are_written(wrap):
    Result = collections.namedtuple("Result", "best count note")
    step = wrap(lambda batch: Result(batch["x"].mul_(2).max(0), (batch.pop("y") > 0).sum().item(), "done"))
    for i in range(2):
        given = dict(zip("xy", batch(i), strict=True))
        result = step(given)
        yield type(result) is Result, result.best.indices, result.count, type(result.count), result.note, given


class Diverged(ArithmeticError):
    def __init__(self, loss, hint):
        super().__init__(f"{loss}: {hint}")


@loop(programs=2, reference=True)
def errors_have_eagers_classes(wrap):
    model, _, inner = parts()

    @wrap
    def step(x, y):
        if x.abs().max() > 100:
            raise Diverged(1, "too large")
        return inner(x, y)

    for i, (scale, shift, rows) in enumerate([(1, 0, 8), (1000, 0, 8), (1, 2, 8), (1, 0, 8), (1, 0, 5)]):
        try:
            yield step(batch(i, rows)[0] * scale, batch(i, rows)[1] + shift)
        except Diverged:
            yield "diverged"
        except IndexError:
            yield "bad label"
    yield model.state_dict()


@loop(programs=1, tolerance=3e-2)
def half_precision_channels_last_and_a_fused_optimizer(wrap):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten()).to(memory_format=torch.channels_last)
    model, optimizer, step_fn = parts(model, torch.optim.AdamW, fused=True, lr=0.01)
    step = wrap(step_fn)
    for i in range(3):
        with torch.autocast("cpu"):
            yield (step if i < 2 else step_fn)(batch(i, 32)[0][:, :2].reshape(8, 2, 2, 2), batch(i)[1])
    yield model.state_dict(), optimizer.state[model[0].weight]["exp_avg"].stride()


@loop(programs=1)
def tied_weights_weight_norm_and_a_nested_jit(wrap):
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.utils.weight_norm(nn.Linear(3, 2)))
    model[1].weight = model[0].weight
    inner = wrap(parts(model)[2])
    step = wrap(lambda x, y: inner(x, y) * 2)
    for i in range(3):
        yield step(*batch(i)), model[2].weight
    yield model.state_dict()


@loop(programs=1)
def a_cache_a_swap_and_a_record_are_state(wrap):
    kept = types.SimpleNamespace(table=None, old=torch.ones(3), new=torch.zeros(3), best=9.0, best_at=None)

    @wrap
    def step(x, index):
        if kept.table is None:
            kept.table = (torch.arange(3.0),)
        kept.old, kept.new = kept.new, kept.old + x * kept.table[0]
        if x.sum().item() < kept.best:
            kept.best, kept.best_at = x.sum().item(), index.item()

    for i in range(5):
        held = kept.new
        step(batch(i)[0][0], torch.tensor(i))
        yield vars(kept), held
        kept.table[0].mul_(2)


@loop(programs=3, reference=True)
def the_loop_sets_pytorchs_modes(wrap):
    model = network()
    step = wrap(lambda x: model(x))
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            logits = step(batch(0)[0])
        yield logits, logits.requires_grad


@loop(programs=6)
def attributes_are_read_without_a_dot(wrap):
    class Settings:
        __match_args__ = ("scale",)

    settings, get = Settings(), operator.attrgetter("scale")

    def matched(x):
        match settings:
            case Settings(factor):
                return x * factor

    for step in map(wrap, (matched, lambda x: x * get(settings), lambda x: x * len("{0.scale}".format(settings)))):  # noqa: UP030, UP032
        for settings.scale in (2.0, 3.25):
            yield step(torch.ones(()))


@loop(programs=3)
def a_partials_keyword_and_a_weights_size_change(wrap):
    model, _, inner = parts(nn.Linear(3, 2))
    scale = functools.partial(torch.mul, other=1)
    step = wrap(lambda x, y: inner(scale(x), y).item())
    yield step(*batch(0)), step(*batch(1))
    scale.keywords["other"] = 2
    yield step(*batch(2))
    for weight in model.parameters():
        weight.data = torch.cat([weight.data, weight.data[:1]])
    yield step(*batch(3)), model.state_dict()


@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_sees_what_it_does_in_eager(name):
    function, programs, options = LOOPS[name]
    assert_sees_the_same(function, programs, **options)
