"""Steps that tempt a tracer to train wrongly, each with what must become of it.

A maker gets a small network and returns the loss function, or an `Awkward` where it needs more than that.
"""

import collections
import contextvars
import ctypes
import functools
import math
import queue
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness import mlp
from torch import nn

import trainhlo

RIGHT = "^trains as eager does$"
STEPS = {}
CALLS = 7


class Network(nn.Sequential):
    """Runs its first three layers only, so that a maker can hang more on it."""

    def forward(self, x):
        return self[2](self[1](self[0](x)))


def normal(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(8, 3, generator=generator), torch.randn(8, 2, generator=generator)


@dataclass
class Awkward:
    loss_of: Any
    batch: Any = normal  # stands for the head of the user's loop
    after: Any = lambda loss: loss.detach()
    optimizer: Any = None


def becomes(expected):
    def register(maker):
        STEPS[maker.__name__] = (maker, expected)
        return maker

    return register


def build(maker):
    torch.manual_seed(0)
    model = Network(*mlp())
    made = maker(model)
    made = made if isinstance(made, Awkward) else Awkward(made)
    optimizer = made.optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

    def step_fn(*batch):
        optimizer.zero_grad()
        loss = made.loss_of(*batch)
        loss.backward()
        optimizer.step()
        return made.after(loss)

    return step_fn, made.batch, {"model": model, "optimizer": optimizer}


def run_eagerly(step_fn, batch, objects):
    def look(output):
        return [float(output), *(each.double().numpy().copy() for each in objects["model"].state_dict().values())]

    return [look(step_fn(*batch(index))) for index in range(CALLS)]


def follows(got, want):
    pairs = (pair for call in zip(got, want, strict=False) for pair in zip(*call, strict=True))
    return all(np.allclose(np.asarray(a, float), b, rtol=2e-4, atol=2e-6, equal_nan=True) for a, b in pairs)


def outcome(maker, runtime="xla", **options):
    """The refusal or warning, or whether the export trains as eager does and leaves eager able to."""
    want, got, said = run_eagerly(*build(maker)), [], "trains as eager does"
    step_fn, batch, objects = build(maker)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="awkward_steps")
            exported = trainhlo.export(step_fn, batch(0), state=objects, **options)
            step, state = exported.compile(runtime), exported.initial_state
            for index in range(CALLS):
                state, output = step(state, *batch(index))
                weights = objects["model"].state_dict().items()
                got.append([np.array(output), *(np.array(state.get(f"model.{k}", v)) for k, v in weights)])
    except (trainhlo.ExportError, trainhlo.ArgumentError, UserWarning) as error:
        said = str(error)
    if not follows(got, want):
        return "WRONG: the program"
    return said if follows(run_eagerly(step_fn, batch, objects), want) else "WRONG: eager after the export"


def scaled(model, factor, **fields):
    return Awkward(lambda x, y: F.mse_loss(model(x), y) * factor(), **fields)


def late(count):
    """A factor that changes only after more calls than an export makes."""
    return 1.0 if count < 6 else 0.25


# Arguments


@becomes("argument .* is computed from model.codes")
def slice_of_a_trained_tensor(model):
    model.codes = nn.Parameter(torch.randn(16, 3))
    return Awkward(lambda x, y: F.mse_loss(model(x), y), lambda i: (model.codes[i : i + 8], normal(i)[1]))


@becomes("argument .* is computed from model.0")
def features_computed_outside(model):
    return Awkward(lambda h, y: F.mse_loss(model[2](h), y), lambda i: (model[0](normal(i)[0]), normal(i)[1]))


@becomes("share memory")
def shifted_views_and_a_write(model):
    def batch(index):
        series = normal(index)[0].repeat(2, 1)
        return series[:8], series[1:9, :2]

    return Awkward(lambda x, y: F.mse_loss(model(x.clamp_(-0.5, 0.5)), y), batch)


@becomes("share memory")
def same_tensor_only_in_later_calls(model):
    def batch(index):
        x = normal(index)[0]
        return x, x if index else x.clone()

    return Awkward(lambda x, y: F.mse_loss(model(x.add_(1)), y[:, :2]), batch)


@becomes(RIGHT)
def hankel_example(model):
    def batch(index):
        x, y = normal(index)
        return (x if index else x.flatten().as_strided((8, 3), (1, 1))), y

    return Awkward(lambda x, y: F.mse_loss(model(x), y) + (model(x)[:3, 0] * x[0] * x[:3, 0]).sum(), batch)


class Degrees(torch.Tensor):
    """Angles whose sine is taken in degrees, also after other ops."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.sin, torch.Tensor.sin):
            return args[0].as_subclass(torch.Tensor).deg2rad().sin()
        return super().__torch_function__(func, types, args, kwargs)


@becomes(RIGHT)
def subclass_that_spreads(model):
    def batch(index):
        x, y = normal(index)
        return (x * 50).as_subclass(Degrees), y

    return Awkward(lambda x, y: F.mse_loss(model((x + 10).sin()), y), batch)


@becomes(RIGHT)
def torchvision_mask(model):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    def batch(index):
        x, y = normal(index)
        return tv_tensors.Mask(x[None]), y

    resize = v2.Resize((8, 6))  # nearest for a mask, and bilinear for a plain tensor
    return Awkward(lambda x, y: F.mse_loss(model(resize(x)[0, :, 1::2]), y), batch)


@becomes(RIGHT)
def expanded_running_rows(model):
    model.register_buffer("rows", torch.zeros(2).expand(2, 2))

    def loss_of(x, y):
        loss = F.mse_loss(model(x) + model.rows[0] - model.rows[1], y)
        model.rows = y[:2].clone()
        return loss

    return loss_of


# Eager's path


def frozen_encoder(model, lengths, **options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model.extra = nn.ModuleList([nn.TransformerEncoder(layer, 2, **options)]).eval().requires_grad_(False)

    def loss_of(x, padding):
        encoded = model.extra[0](x, src_key_padding_mask=padding)
        return model[2](encoded.mean(1)).square().mean()

    def batch(index):
        return normal(index)[0][..., None] * torch.arange(1, 5), lengths(index)

    return Awkward(loss_of, batch)


@becomes(RIGHT)
def encoder_with_a_final_norm(model):
    norm = nn.LayerNorm(4)
    nn.init.normal_(norm.bias)
    return frozen_encoder(model, lambda i: torch.arange(3) >= 3 - torch.arange(8)[:, None] % (i % 3 + 1), norm=norm)


@becomes(RIGHT)
def encoder_padded_on_either_side(model):
    return frozen_encoder(model, lambda i: (torch.arange(3) == (i % 3 if i else 7)).expand(8, 3).clone())


@becomes("differs from eager")
def exact_type_of_an_activation(model):
    def loss_of(x, y):
        output = model(x)
        return F.mse_loss(output * 2 if output.__class__ is torch.Tensor else output, y)

    return loss_of


@becomes("axes it has since changed")
def view_from_before_a_transpose_in_place(model):
    def loss_of(x, y):
        square = model(x)[:2].sin()
        row = square[0]
        return (square.t_() * y[:2]).sum() + row.square().sum()

    return loss_of


@becomes(RIGHT)
def easier_head_with_momentum(model):
    model.extra = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])

    def batch(index):
        return normal(index)[0], normal(index)[1] + (5 if index < 4 else -5)

    first, second = model.extra
    return Awkward(lambda x, y: min(F.mse_loss(first(x) + 4, y), F.mse_loss(second(x) - 4, y)), batch)


@becomes(RIGHT)
def larger_of_two_losses_on_one_head(model):
    return lambda x, y: max(F.mse_loss(model(x), y), F.l1_loss(model(x), y) * 1.2)


@becomes("differs from eager")
def custom_op_named_like_another(model):
    return lambda x, y: F.mse_loss(model(torch.ops.awkward.shift_(x.clone())), y)


_LIBRARY = torch.library.Library("awkward", "DEF")
_LIBRARY.define("shift(Tensor self) -> Tensor")
_LIBRARY.define("shift_(Tensor(a!) self) -> Tensor(a!)")
_LIBRARY.impl("shift", lambda x: x - 1, "CompositeExplicitAutograd")
_LIBRARY.impl("shift_", lambda x: x.add_(1), "CompositeExplicitAutograd")
OPTIONS = {"custom_op_named_like_another": {"lowerings": {torch.ops.awkward.shift: lambda x: x - 1}}}


# Hidden state


_KEPT = []  # owns what the steps refer to weakly


class Loop:
    count = 0

    def tick(self):
        self.count += 1
        return late(self.count)


@becomes("count changes")
def counter_behind_a_weak_method(model):
    method = weakref.WeakMethod((loop := Loop()).tick)
    _KEPT.append(loop)
    return scaled(model, lambda: method()())


@becomes("count changes")
def counter_in_a_weak_dict(model):
    _KEPT.append(Loop())
    loops = weakref.WeakValueDictionary(main=_KEPT[-1])
    return scaled(model, lambda: loops["main"].tick())


@becomes("count changes")
def counter_in_a_bounded_cache(model):
    loop_of = functools.lru_cache(maxsize=4)(lambda name: Loop())
    return scaled(model, lambda: loop_of("main").tick())


@becomes("count.value changes")
def counter_in_a_context_variable(model):
    count = contextvars.ContextVar("count", default=0)
    return scaled(model, lambda: count.set(count.get() + 1) and late(count.get()))


@becomes("count changes")
def counter_in_ctypes(model):
    count = ctypes.c_int(0)

    def factor():
        count.value += 1
        return late(count.value)

    return scaled(model, factor)


@becomes("changes")
def counter_behind_a_read_only_mapping(model):
    loops = types.MappingProxyType({"main": Loop()})
    return scaled(model, lambda: loops["main"].tick())


@becomes("order of .*weights")
def plain_dict_in_turn(model):
    weights = {name: late(index + 1) for index, name in enumerate("abcdef")}

    def factor():
        name = list(weights)[0]  # noqa: RUF015
        weights[name] = weights.pop(name)
        return weights[name]

    return scaled(model, factor)


@becomes("changes")
def counter_in_the_keys(model):
    seen = collections.Counter({(0,): 1})

    def factor():
        (count,), _ = seen.popitem()
        seen[count + 1,] = 1
        return late(count + 1)

    return scaled(model, factor)


@becomes("another thread")
def teacher_in_a_pool(model):
    def target():
        return model[2].bias.detach() * 3

    def loss_of(x, y):
        with ThreadPoolExecutor(1) as pool:
            return F.mse_loss(model(x), y + pool.submit(target).result())

    return loss_of


@becomes("another thread")
def undeclared_tensor_on_a_timer(model):
    level = torch.ones(())

    def factor():
        timer = threading.Timer(0, level.mul_, [0.9])
        timer.start()
        timer.join()
        return level.clone()

    return scaled(model, factor)


def counted(model, target_of):
    model.register_buffer("count", torch.tensor(0))
    return Awkward(
        lambda x, y: F.mse_loss(model(x), target_of(y, model.count)),
        after=lambda loss: (model.count.add_(1), loss.detach())[1],
    )


@becomes(RIGHT)
def buffer_in_a_list_for_new_tensor(model):
    return counted(model, lambda y, count: y + y.new_tensor([[count, 1]]) / 4)


@becomes("needs the value")
def buffer_in_a_list_for_the_old_constructor(model):
    return counted(model, lambda y, count: y + torch.Tensor([count, 1]) / 4)


@becomes(RIGHT)
def buffer_in_a_list_of_indices(model):
    return counted(model, lambda y, count: y + y.t()[:, [0, count]].mean(1))


@becomes("settings.weight was 1.0 .* is 0.5")
def loss_weight_that_the_loop_anneals(model):
    settings = types.SimpleNamespace(weight=1.0)

    def batch(index):
        settings.weight = 1.0 if index < 3 else 0.5
        return normal(index)

    return scaled(model, lambda: settings.weight, batch=batch)


@becomes("phase.name was 'warm' .* is 'main'")
def phase_that_the_loop_switches(model):
    phase = {"name": "warm"}

    def batch(index):
        phase["name"] = "warm" if index < 3 else "main"
        return normal(index)

    return scaled(model, lambda: 0.1 if phase["name"] == "warm" else 1.0, batch=batch)


@becomes("factors changes")
def factor_from_a_simple_queue(model):
    factors = queue.SimpleQueue()
    for count in range(50):
        factors.put(late(count + 1))
    return scaled(model, lambda: factors.get())


# Numbers


@becomes(RIGHT)
def small_difference_of_items(model):
    return Awkward(lambda x, y: F.mse_loss(model(x), y), after=lambda loss: (loss.item() + 1e6) - 1e6)


@becomes(RIGHT)
def cosine_of_an_item(model):
    return Awkward(
        lambda x, y: F.mse_loss(model(x), y), after=lambda loss: math.cos(loss.item() * 1e-30 * 1e-30 * 1e60)
    )


def multiples(index):
    return normal(index)[0], (torch.arange(16).view(8, 2) + index) * 41.0


@becomes(RIGHT)
def floor_of_a_quotient(model):
    return Awkward(lambda x, y: F.mse_loss(model(x), (y / 41).floor() / 8), multiples)


@becomes(RIGHT)
def mean_compared_with_a_whole_number(model):
    return Awkward(lambda x, y: F.mse_loss(model(x), y * (torch.ones_like(x[0, 0]).expand(41).mean() >= 1)))


@becomes(RIGHT)
def entropy_with_a_subnormal_floor(model):
    def loss_of(x, y):
        share = x[:, :2].relu()
        return F.mse_loss(model(x), share.clamp(min=1e-40).log() / 100)

    return loss_of


@becomes(RIGHT)
def odd_power_of_a_residual(model):
    return lambda x, y: ((model(x) - y).tanh() ** 7).mean()
