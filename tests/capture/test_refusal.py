"""Steps that a tracer is tempted to freeze. The refusal must name the line marked `# here`."""

import copy
import datetime
import inspect
import io
import itertools
import json
import logging
import queue
import random
import secrets
import time
import uuid
from datetime import date

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import around, assert_same_state, descend, mlp, seeded, supervised
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from tqdm import tqdm

import trainhlo

REFUSED = []


def refused(message):
    def register(make_step):
        REFUSED.append(pytest.param(make_step, message, id=make_step.__name__))
        return make_step

    return register


@refused("task changes")
def string_that_alternates(model, optimizer):
    task = "a"

    def step(x, y):
        nonlocal task
        task = "b" if task == "a" else "a"  # here
        return descend(model, optimizer, x, y)

    return step


@refused(r"compute different things here, so it depends on phase \('first', then 'later'\)")
def special_first_call(model, optimizer):
    phase = "first"

    def step(x, y):
        nonlocal phase
        x, phase = x * (2.0 if phase == "first" else 1.0), "later"  # here
        return descend(model, optimizer, x, y)

    return step


@refused("an index into a list or an array")
def count_as_a_position_in_an_array(model, optimizer):
    rates, count = np.linspace(1, 0, 100), 0

    def step(x, y):
        nonlocal count
        count += 1
        return descend(model, optimizer, x, y, rates[count])  # here

    return step


@refused("history changes")
def growing_list(model, optimizer):
    history = []

    def step(x, y):
        history.append(descend(model, optimizer, x, y))  # here
        return history[-1]

    return step


@refused("count changes")
def numpy_counter(model, optimizer):
    count = np.zeros(1)

    def step(x, y):
        count[0] += 1  # here
        return descend(model, optimizer, x, y, 1.0 if count[0] < 50 else 0.1)

    return step


@refused("advances an iterator")
def iterator(model, optimizer):
    scales = itertools.cycle([1.0, 1.0, 1.0, 0.1])
    return lambda x, y: descend(model, optimizer, x, y, next(scales))  # here


@refused("advances an iterator")
def iterator_in_a_loop(model, optimizer):
    scales = itertools.cycle([1.0] * 50 + [0.1])

    def step(x, y):
        for scale in scales:  # here
            return descend(model, optimizer, x, y, scale)

    return step


@refused("takes from a queue")
def queue_of_values(model, optimizer):
    scales = queue.Queue()
    scales.queue.extend([1.0] * 50)
    return lambda x, y: descend(model, optimizer, x, y, scales.get())  # here


@refused("scales changes")
def open_file(model, optimizer):
    scales = io.StringIO("1\n" * 50)
    return lambda x, y: descend(model, optimizer, x, y, float(scales.readline()))  # here


@refused("torch.where")
def split_at_a_buffer_that_changes(model, optimizer):
    model.register_buffer("edges", torch.tensor([2]))

    def step(x, y):
        head = x.tensor_split(model.edges)[0]  # here
        model.edges += 1
        return head.sum()

    return step


@refused("draws from random")
def coin_flip(model, optimizer):
    def step(x, y):
        scale = 0.1 if random.random() < 1e-6 else 1.0  # here
        return descend(model, optimizer, x, y, scale)

    return step


@refused("draws from generator")
def numpy_generator(model, optimizer):
    generator = np.random.default_rng(0)

    def step(x, y):
        scale = 0.1 if generator.random() < 1e-6 else 1.0  # here
        return descend(model, optimizer, x, y, scale)

    return step


@refused("outside PyTorch")
def fresh_entropy(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, float(np.random.default_rng().random() < 2))  # here


@refused("clock")
def clock(model, optimizer):
    start = time.monotonic()
    return lambda x, y: descend(model, optimizer, x, y, 1.0 if time.monotonic() < start + 600 else 0.1)  # here


def reading(source):
    def make_step(model, optimizer):
        return lambda x, y: descend(model, optimizer, x, y, 1.0 if source() is not None else 0.1)

    return make_step


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: datetime.datetime.now(), "clock"),
        (lambda: date.today(), "clock"),
        (lambda: time.localtime(), "clock"),
        (lambda: time.strftime("%H"), "clock"),
        (lambda: secrets.randbelow(10), "outside PyTorch"),
        (lambda: uuid.uuid4(), "outside PyTorch"),
        (lambda: random.SystemRandom().choice([1, 2]), "outside PyTorch"),
        (lambda: random.Random().random(), "outside PyTorch"),
        (lambda: np.random.RandomState().rand(), "outside PyTorch"),
        (lambda: np.random.Generator(np.random.PCG64()).random(), "outside PyTorch"),
    ],
)
def test_other_ways_to_the_clock_and_to_entropy(source, message):
    with pytest.raises(trainhlo.ExportError, match=rf"(?s):{source.__code__.co_firstlineno}: .*{message}"):
        around(reading(source)).export()


def test_fixed_dates_and_seeded_generators_export():
    start = date(2020, 1, 1)

    def fixed():
        assert isinstance(start, date) and date(2020, 1, 3) - start == datetime.timedelta(2)
        assert np.random.Generator(np.random.PCG64(1)).random() == np.random.default_rng(1).random()
        return seeded_ones()

    def seeded_ones():  # apart, since pytest's own rewrite of `assert` leaves a function without its source
        return time.gmtime(0), random.Random(0).random(), np.random.RandomState(0).rand()

    trainhlo.verify(around(reading(fixed)).export())


@refused("seeds PyTorch's generator")
def reseeding(model, optimizer):
    def step(x, y):
        torch.manual_seed(1)
        return descend(model, optimizer, x + torch.randn_like(x), y)  # here

    return step


@refused("Generator of its own")
def own_generator(model, optimizer):
    generator = torch.Generator()
    return lambda x, y: descend(model, optimizer, x + torch.randn(3, generator=generator), y)  # here


@refused("poisson")
def unknown_distribution(model, optimizer):
    return lambda x, y: descend(model, optimizer, torch.poisson(x.abs()), y)  # here


@refused("torch.where")
def branch_on_a_weight(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, model[0].bias.tolist()[0])  # here


@refused("print it in your loop")
def printing(model, optimizer):
    return lambda x, y: print(f"{descend(model, optimizer, x, y).item():.3f}")  # here


@refused("log, save or print it in your loop")
def logging_a_loss(model, optimizer):
    logger = logging.Logger("training")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return lambda x, y: logger.warning("loss %.3f", descend(model, optimizer, x, y).item())  # here


@refused("in your loop")
def progress_bar(model, optimizer):
    bar = tqdm(file=io.StringIO())
    return lambda x, y: bar.set_postfix(loss=descend(model, optimizer, x, y).item())  # here


@refused("log, save or print it in your loop")
def saving_to_memory(model, optimizer):
    return lambda x, y: torch.save(descend(model, optimizer, x, y), io.BytesIO())  # here


@refused("log, save or print it in your loop")
def saving_as_json(model, optimizer):
    return lambda x, y: json.dumps({"loss": descend(model, optimizer, x, y).item()})  # here


@refused("calls flex_attention")
def flexible_attention(model, optimizer):
    return lambda x, y: flex_attention(*[model(x)[None, None].detach()] * 3)  # here


@refused("calls while_loop")
def loop_operator(model, optimizer):
    return lambda x, y: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x.abs() + 1,), (x,))  # here


@refused("shape of a result")
def unique(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, x.unique().mean())  # here


@refused("changes the tensor norm.num_batches_tracked")
def undeclared_module(model, optimizer):
    norm = nn.BatchNorm1d(3)
    return lambda x, y: descend(model, optimizer, norm(x), y)  # here


@refused(r"optimizer \(Adam\) that is not part")
def undeclared_optimizer(model, _):
    other = torch.optim.Adam(model.parameters())

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        other.step()  # here
        other.zero_grad()

    return step


@refused("share memory")
def view_made_before_the_step(model, optimizer):
    row = model[0].weight.detach()[1]

    def step(x, y):
        F.mse_loss(model(x * row), y).backward()
        optimizer.step()  # here
        optimizer.zero_grad()

    return step


@refused("left sharing memory")
def buffers_left_aliased(model, optimizer):
    model.register_buffer("now", torch.zeros(3))
    model.register_buffer("before", torch.zeros(3))

    def step(x, y):
        model.now.add_(x[0])  # here
        loss = descend(model, optimizer, x + model.before, y)
        model.before = model.now
        return loss

    return step


@refused("changes a tensor of shape")
def write_to_numpy_through_a_tensor(model, optimizer):
    count = np.zeros(1, np.float32)
    return lambda x, y: descend(model, optimizer, x, y, torch.from_numpy(count).add_(1)[0])  # here


@refused("NumPy array view shares memory")
def numpy_view_of_a_weight(model, optimizer):
    view = model[0].bias.detach().numpy()
    return lambda x, y: descend(model, optimizer, x, y, float(view[0]))  # here


@refused("start goes on referring to the old tensor")
def reference_to_a_rebound_buffer(model, optimizer):
    model.register_buffer("level", start := torch.ones(()))

    def step(x, y):  # here
        model.level = model.level + 1
        return descend(model, optimizer, x, y, model.level - start)

    return step


@refused("bias and model.previous share memory|model.previous and model.0.bias share")
def attribute_that_starts_as_an_alias(model, optimizer):
    model.previous = model[0].bias.detach()

    def step(x, y):
        loss = F.mse_loss(model(x), y) + model.previous.sum()
        model[0].bias.data.mul_(0.5)  # here
        model.previous = x.mean().expand(4).clone()
        return loss

    return step


@refused("address of a tensor")
def raw_pointer(model, optimizer):
    return lambda x, y: model[0].weight.data_ptr()  # here


@refused("RuntimeError")
def plain_bug(model, optimizer):
    return lambda x, y: x @ y  # here


@pytest.mark.parametrize(("make_step", "message"), REFUSED)
def test_refusal_names_the_line_and_leaves_everything_as_it_was(make_step, message):
    lines, start = inspect.getsourcelines(make_step)
    number = start + next(index for index, line in enumerate(lines) if "# here" in line)
    setup, untouched = seeded(lambda: around(make_step)), seeded(lambda: around(make_step))
    generators = torch.get_rng_state(), random.getstate()
    groups = copy.deepcopy(setup.objects["optimizer"].state_dict())
    with pytest.raises(trainhlo.ExportError, match=message) as caught:
        setup.export()
    assert str(caught.value).startswith(f"{__file__}:{number}: ")
    assert_same_state(setup.objects, untouched.objects, rtol=0, atol=0)
    assert setup.objects["optimizer"].state_dict() == groups
    assert all(p.grad is None for p in setup.objects["model"].parameters())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


def test_state_that_changes_shape():
    def make_step(model, optimizer):
        model.register_buffer("seen", torch.zeros(0, 3))

        def step(x, y):
            model.seen = torch.cat([model.seen, x])

        return step

    with pytest.raises(trainhlo.ExportError, match=r"model\.seen, or gives it another shape"):
        around(make_step).export()


def test_lbfgs():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters())
    with pytest.raises(trainhlo.ExportError, match="LBFGS"):
        trainhlo.export(lambda x: optimizer.step(lambda: model(x).sum()), (torch.ones(3),))


def opaque_op(name):
    @torch.library.custom_op(f"refusals::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda _, grad: grad * 2)

    class Layer(nn.Module):
        def forward(self, x):
            return op(x)

    return Layer()


def test_unsupported_ops_are_listed_together_and_lowerings_supply_them():
    setup = supervised(nn.Sequential(nn.Linear(3, 2), opaque_op("first"), opaque_op("second")))
    with pytest.raises(trainhlo.ExportError) as caught:
        setup.export()
    for part in ("refusals.first", "in model.1", "refusals.second", "in model.2", "lowerings=", __file__):
        assert part in str(caught.value)
    assert str(caught.value).startswith(f"{__file__}:")
    ops = torch.ops.refusals
    trainhlo.verify(setup.export(lowerings={ops.first.default: lambda x: x * 2, ops.second: lambda x: x + x}))
    with pytest.raises(trainhlo.ExportError, match=r"shape \(2,\) where PyTorch gives \(8, 2\)"):
        setup.export(lowerings={ops.first: lambda x: x[0], ops.second: lambda x: x})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"args": torch.ones(2)}, "pass a tuple"),
        ({"args": (np.ones(2),)}, "pass torch tensors"),
        ({"state": [nn.ReLU()]}, "takes a dict"),
        ({"state": {"rng": torch.ones(1)}}, "reserved"),
        ({"state": {"count": 3}}, "is a int"),
        ({"state": {"model": nn.LazyLinear(2)}}, "Call the model once"),
        ({"carry": 2}, "carry=2"),
        ({"seed": -1}, "seed=-1"),
        ({"lowerings": {"erf": abs}}, "lowerings="),
        ({"composites": {nn.ReLU: "relu"}}, "namespace"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        trainhlo.export(torch.sin, **{"args": (torch.ones(2),)} | arguments)
