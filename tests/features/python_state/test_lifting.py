"""Python's numbers and tensors that a step changes become named state."""

import collections
import functools
import math
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Loop, Loops, adam, assert_follows_eager, build, network
from torch import nn
from torch.optim import lr_scheduler as schedulers

import trainhlo

loop = Loops()
CALLS = 0


def scaled_by(factor, **others):
    model = network()
    return Loop(model, lambda x, y: F.mse_loss(model(x), y + factor(y)), others=others)


@loop
def counters_in_many_places():
    global CALLS
    CALLS, cell, items = 0, 0, collections.defaultdict(int)

    @dataclass(slots=True)
    class Slots:
        calls: int = 0

    class Inherits:
        calls = 0

    slots, inherits, pair = Slots(), Inherits(), [(0, 1.0)]

    def factor(_):
        global CALLS
        nonlocal cell
        CALLS, cell = CALLS + 1, cell + 2
        items["a"] += 1
        slots.calls += 1
        inherits.calls += 1
        pair[0] = (pair[0][0] + 1, pair[0][1] * 0.9)
        return (CALLS + cell + items["a"] + slots.calls + inherits.calls + pair[0][0]) * pair[0][1] / 30

    return scaled_by(factor)


@loop
def int_that_becomes_a_float_and_a_toggle():
    meter = types.SimpleNamespace(total=0, best=math.inf, is_odd=False)

    def factor(y):
        meter.total += y.mean().item()
        meter.is_odd = not meter.is_odd
        if y.max().item() < meter.best:
            meter.best = y.max().item()
        return meter.total + meter.best * meter.is_odd

    return scaled_by(factor, meter=meter)


@loop
def counters_in_a_hook_and_on_a_thread():
    local = threading.local()
    local.calls = 0

    def count(module, _):
        module.calls += 1
        local.calls += 2

    loop = scaled_by(lambda _: (local.calls + layer.calls) / 10)
    layer = loop.model[0]
    layer.calls = 0
    layer.register_forward_pre_hook(count)
    return loop


@loop
def gradients_that_are_never_cleared():
    model = network()
    optimizer = adam(model)
    return Loop(model, optimizer=optimizer, step=lambda x, y: (F.mse_loss(model(x), y).backward(), optimizer.step()))


@loop
def count_in_a_tensor_that_starts_as_a_constant():
    calls = None

    def factor(_):
        nonlocal calls
        calls = torch.zeros(()) if calls is None else calls + 1
        return 1.0 if calls < 4 else 0.1

    return scaled_by(factor)


@loop
def special_first_call():
    is_first = True

    def factor(_):
        nonlocal is_first
        offset, is_first = 2.0 if is_first else 0.5, False
        return offset

    return scaled_by(factor)


@loop
def functions_of_a_count():
    clock = types.SimpleNamespace(n=0)
    table, marks = [0.1, 0.5, 0.9], {2, 5}

    def factor(_):
        n = clock.n = clock.n + 1
        smooth = np.cos(np.pi * n / 7) + np.clip(n / 4, 0.3, 1) + np.interp(n, [2, 6], [0, 1]) + np.float32(2) ** -n
        whole = int(n * 0.7) + round(n / 3) + math.floor(n / 2.5) + math.ceil(math.log(n, 3)) + divmod(n, 3)[1]
        return smooth + whole / 10 + table[n % 3] + (1 if n in marks else 0) + float(min(n, 4))

    return scaled_by(factor, clock=clock)


@loop.in_sweep
def average_that_starts_as_none():
    holder = types.SimpleNamespace(average=None)

    def factor(y):
        holder.average = y.mean(0) if holder.average is None else 0.5 * holder.average + y.mean(0)
        return holder.average

    return scaled_by(factor, holder=holder)


@loop
def tensor_written_in_place_outside_the_state():
    total = torch.zeros(())
    return scaled_by(lambda y: total.add_(y.mean()))


@loop.in_sweep
def recurrent_state_that_starts_as_none():
    model = nn.LSTM(3, 2)
    model.carried = None

    def loss_of(x, y):
        start = model.carried and tuple(each.detach() for each in model.carried)
        h, model.carried = model(x, start)
        return F.mse_loss(h, y)

    return Loop(model, loss_of)


@loop
def recurrent_state_that_is_reset():
    model, zeros = nn.LSTMCell(3, 2), torch.zeros(8, 2)
    carried = zeros, zeros

    def loss_of(x, y):
        nonlocal carried
        if x[0, 0] > 0.5:
            carried = torch.zeros(8, 2), torch.zeros(8, 2)
        carried = model(x, [each.detach() for each in carried])
        return F.mse_loss(carried[0], y)

    return Loop(model, loss_of)


def accumulating(make_optimizer, set_to_none=True):
    model, progress = network(), types.SimpleNamespace(seen=0)
    optimizer = make_optimizer(model)
    scheduler = schedulers.StepLR(optimizer, 1, 0.5)

    def step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        progress.seen += 1
        if progress.seen % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none)
        return loss.item()

    return Loop(model, optimizer=optimizer, step=step, others={"progress": progress, "scheduler": scheduler})


@loop.in_sweep
def accumulation_with_a_scheduler():
    return accumulating(adam)


@loop.in_sweep
def accumulation_that_has_begun():
    loop = accumulating(lambda model: torch.optim.SGD(model.parameters(), 0.1), set_to_none=False)
    loop.run([5])
    return loop


def scheduled(make_scheduler):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    scheduler = make_scheduler(optimizer)
    needs_loss = isinstance(scheduler, schedulers.ReduceLROnPlateau)

    def update(loss):
        optimizer.step()
        scheduler.step(loss.item()) if needs_loss else scheduler.step()

    return Loop(model, None, optimizer, update, others={"scheduler": scheduler})


def from_transformers(name, optimizer):
    from transformers import get_scheduler

    options = {"cosine_with_min_lr": {"min_lr": 0.01}, "warmup_stable_decay": {"num_decay_steps": 3}}.get(name)
    return get_scheduler(name, optimizer, 2, 7, options)


SCHEDULERS = {
    "cosine": lambda x: schedulers.CosineAnnealingLR(x, 3),
    "multi_step": lambda x: schedulers.MultiStepLR(x, [2, 5, 5], 0.5),
    "one_cycle": lambda x: schedulers.OneCycleLR(x, 0.2, total_steps=10),
    "plateau": lambda x: schedulers.ReduceLROnPlateau(x, factor=0.5, patience=1),
    "sequential": lambda x: schedulers.SequentialLR(
        x, [schedulers.LinearLR(x, total_iters=3), schedulers.ExponentialLR(x, 0.7)], [3]
    ),
    "transformers_cosine": functools.partial(from_transformers, "cosine"),
}
MORE_SCHEDULERS = {
    "chained": lambda x: schedulers.ChainedScheduler([schedulers.ConstantLR(x), schedulers.ExponentialLR(x, 0.9)]),
    "cyclic": lambda x: schedulers.CyclicLR(x, 0.01, 0.2, 2, mode="triangular2"),
    "lambda": lambda x: schedulers.LambdaLR(x, lambda n: min((n + 1) ** -0.5, (n + 1) * 3**-1.5)),
    "multiplicative": lambda x: schedulers.MultiplicativeLR(x, lambda _: 0.8),
    "polynomial": lambda x: schedulers.PolynomialLR(x, 5, 2.0),
    "restarts": lambda x: schedulers.CosineAnnealingWarmRestarts(x, 2, 2),
    "swa": lambda x: torch.optim.swa_utils.SWALR(x, 0.01, 4),
    **{
        f"transformers_{name}": functools.partial(from_transformers, name)
        for name in [
            "linear",
            "cosine_with_restarts",
            "polynomial",
            "constant_with_warmup",
            "inverse_sqrt",
            "cosine_with_min_lr",
            "warmup_stable_decay",
        ]
    },
}


@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options):
    assert_follows_eager(make, **options)


@pytest.mark.parametrize(
    "name", [*SCHEDULERS, *(pytest.param(name, marks=pytest.mark.sweep) for name in MORE_SCHEDULERS)]
)
def test_a_scheduler_in_the_step(name):
    make = functools.partial(scheduled, (SCHEDULERS | MORE_SCHEDULERS)[name])
    assert_follows_eager(make, resumes_after=(3,), reference=name != "multi_step")


@pytest.mark.parametrize(
    "make", [accumulation_with_a_scheduler, average_that_starts_as_none, recurrent_state_that_starts_as_none]
)
def test_eager_goes_on_from_a_restored_state(make):
    assert_follows_eager(make, resumes_after=(0, 2, 3), reference=True)


def test_variables_are_named_by_path_and_survive_a_file(tmp_path):
    loop = build(accumulation_with_a_scheduler)
    exported = trainhlo.export(loop.step, loop.batch(0), reference=False)
    kinds = {spec.name: (spec.kind, spec.dtype) for spec in exported.signature.state}
    assert kinds["scheduler.last_epoch"] == kinds["progress.seen"] == ("variable", "int64")
    assert kinds["model.0.weight.grad"] == ("buffer", "float32") and "flag" not in dict(kinds.values())
    assert "progress.seen" not in exported.constants
    step, state = exported.compile(), exported.initial_state
    for index in range(4):
        state, _ = step(state, *loop.batch(index))
    trainhlo.save_state(state, tmp_path / "state")
    trainhlo.restore(trainhlo.load_state(tmp_path / "state"), loop.objects)
    scheduler, seen = loop.objects["scheduler"], loop.objects["progress"].seen
    assert (type(seen), seen, scheduler.last_epoch, scheduler.get_last_lr()) == (int, 4, 1, [0.01])
    with pytest.raises(trainhlo.ArgumentError, match="nothing under 'schedule'"):
        trainhlo.restore(state, {"schedule": scheduler})


def test_a_gradient_into_the_previous_call_is_refused():
    model, carried = nn.GRUCell(3, 2), torch.zeros(8, 2)

    def step(x):
        nonlocal carried
        carried = model(x, carried)
        carried.sum().backward(retain_graph=True)
        return carried.detach()

    with pytest.raises(trainhlo.ExportError, match=r"Use carried\.detach\(\)"):
        trainhlo.export(step, (torch.ones(8, 3),), reference=False)


def test_the_reference_has_a_call_that_updates():
    model, calls = network(), [0]
    optimizer = adam(model)

    def update(_):
        calls[0] += 1
        if calls[0] % 11 == 0:
            optimizer.step()

    *_, first, late = Loop(model, None, optimizer, update).export().reference.cases
    assert first.expected["optimizer.state.0.bias.step"] == 1 and first.expected["calls.0"] == 11
    assert late.expected["optimizer.state.0.bias.step"] > 2000 and late.expected["calls.0"] == 22


def test_a_variable_of_two_closures_is_one_tensor_of_the_state():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    exported = trainhlo.export(lambda x: (count(), x * calls)[1], (torch.ones(2),))
    assert exported.compile()({"calls": 4}, torch.ones(2))[1].tolist() == [5, 5]


@pytest.mark.parametrize("holder", [torch.nn.Module, types.SimpleNamespace])
@pytest.mark.parametrize(
    ("start", "update"),
    [
        (torch.zeros(()), lambda old, x: old + x.sum()),
        (torch.tensor(0), lambda old, x: old + x.sum()),
        (torch.zeros(()), lambda old, x: old + x),
        (torch.zeros(3), lambda old, x: x * 2),
        (torch.zeros(1), lambda old, x: x * 2),
    ],
    ids=["a sum", "another dtype", "another shape", "never read", "never read, another shape"],
)
def test_a_rebound_tensor_is_restored_although_no_result_reads_it(holder, start, update):
    (metric := holder()).total, want = start, start

    def step_fn(x):
        metric.total = update(metric.total, x)
        return x.sum()

    exported = trainhlo.export(step_fn, (torch.ones(3),), state={"metric": metric})
    step, state = exported.compile(), exported.initial_state
    assert metric.total is start
    for x in torch.arange(9.0).view(3, 3) / 2:
        (state, _), want = step(state, x), update(want, x)
    metric.total = start.clone()
    trainhlo.restore(state, {"metric": metric})
    torch.testing.assert_close(metric.total, want)


def test_a_rebound_tensor_that_grows_is_refused_and_a_jobs_may_change_its_shape():
    (metric := torch.nn.Module()).seen = torch.zeros(0)
    with pytest.raises(trainhlo.ExportError, match=r"metric\.seen"):
        trainhlo.export(lambda x: setattr(metric, "seen", torch.cat([metric.seen, x])), (torch.ones(3),))
    metric.seen = torch.zeros(3)
    examples = [(torch.ones(3),), (torch.ones(2),)]
    job = trainhlo.export_steps({"step": (lambda x: setattr(metric, "seen", x * 2) or x + 1, examples)})
    trainhlo.verify(job)
