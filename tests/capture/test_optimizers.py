import inspect
import math
from math import sqrt

import numpy as np
import pytest
import torch
from harness import assert_close, assert_same_state, assert_trains_like_eager, mlp, seeded, supervised
from torch import nn, optim

import trainhlo

OPTIONS = {
    "Adadelta": [{}, {"weight_decay": 0.1, "maximize": True, "foreach": True}],
    "Adafactor": [{}, {"weight_decay": 0.1, "maximize": True, "foreach": True, "lr": 0.6}],
    "Adagrad": [{}, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "fused": True}],
    "Adam": [
        {},
        {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "fused": True},
        {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.8), torch.tensor(0.9)), "decoupled_weight_decay": True},
        {"betas": (0.0, 0.99999)},
    ],
    "AdamW": [{"foreach": True}],
    "Adamax": [{}, {"weight_decay": 0.1, "maximize": True}],
    "ASGD": [{}, {"t0": 2, "weight_decay": 0.1, "lambd": 0.1, "maximize": True}],
    "Muon": [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}],
    "NAdam": [{}, {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.1}],
    "RAdam": [{}, {"betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}],
    "RMSprop": [{}, {"momentum": 0.9, "centered": True, "weight_decay": 0.1}],
    "Rprop": [{}, {"etas": (0.4, 1.5), "step_sizes": (0.005, 0.02), "maximize": True}],
    "SGD": [
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "fused": True},
        {"momentum": 0.9, "dampening": 0.5, "maximize": True, "foreach": True},
        {"lr": torch.tensor(0.1)},
    ],
}


def with_optimizer(cls, eager_steps=0, **options):
    def make():
        model = nn.Linear(3, 2, bias=cls is not optim.Muon)
        copies = {key: value.clone() if torch.is_tensor(value) else value for key, value in options.items()}
        setup = supervised(model, cls(model.parameters(), **{"lr": 0.01} | copies))
        for index in range(eager_steps):
            setup.step_fn(*setup.batch(100 + index))
        return setup

    return make


def test_every_dense_optimizer_is_listed():
    classes = {name for name, cls in vars(optim).items() if inspect.isclass(cls) and issubclass(cls, optim.Optimizer)}
    assert classes - {"Optimizer", "LBFGS", "SparseAdam"} == OPTIONS.keys()


@pytest.mark.parametrize("eager_steps", [0, 2])
@pytest.mark.parametrize(
    ("name", "options"), [(name, each) for name, all_ in OPTIONS.items() for each in all_], ids=str
)
def test_stock_optimizer(name, options, eager_steps):
    # Muon iterates in bfloat16. Seven steps pass RAdam's switch at the sixth.
    tolerances = {"rtol": 0.05, "atol": 1e-3} if name == "Muon" else {"atol": 2e-5}
    assert_trains_like_eager(with_optimizer(getattr(optim, name), eager_steps, **options), steps=7, **tolerances)


class OldStyleAdam(optim.Optimizer):
    """A Python step count, `math`, `.data` and the deprecated argument order."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99), "warmup": 3, "calls": 0})

    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                state, grad = self.state[p], p.grad.data
                if not state:
                    state.update(step=0, mean=torch.zeros_like(p), square=torch.full_like(p, 0.5), start=p.data.clone())
                state["step"] += 1
                first, second = group["betas"]
                state["mean"].mul_(first).add_(1 - first, grad)
                state["square"].mul_(second).addcmul_(grad, grad, value=1 - second)
                size = group["lr"]
                size *= math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
                size *= min(1.0, group["calls"] / group["warmup"]) / sqrt(state["step"])
                p.data.addcdiv_(state["mean"], state["square"].sqrt(), value=-size)
                p.data = p.data + 0.1 * (state["start"] - p.data)


class ForeachSign(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            signs = torch._foreach_sign([p.grad for p in group["params"]])
            torch._foreach_mul_(group["params"], 1 - group["lr"])
            torch._foreach_add_(group["params"], signs, alpha=-group["lr"])


class ClippedAdamW(optim.AdamW):
    def step(self):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.1)
        super().step()


@pytest.mark.filterwarnings("ignore:This overload of add_")
@pytest.mark.parametrize("eager_steps", [0, 2])
@pytest.mark.parametrize("cls", [OldStyleAdam, ForeachSign, ClippedAdamW])
def test_users_own_optimizer(cls, eager_steps):
    assert_trains_like_eager(with_optimizer(cls, eager_steps), steps=5, export={"reference": True})


def test_state_names():
    model = nn.Linear(3, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    assert set(supervised(model, optim.AdamW(groups)).export(reference=False).initial_state) == {
        "model.weight",
        "model.bias",
        "optimizer.param_groups.0.weight_decay",
        *(f"optimizer.param_groups.{i}.{name}" for i in (0, 1) for name in ("lr", "betas.0", "betas.1", "eps")),
        *(f"optimizer.state.{p}.{slot}" for p in ("weight", "bias") for slot in ("step", "exp_avg", "exp_avg_sq")),
    }


def test_only_a_first_step_that_differs_costs_a_flag():
    def names(**options):
        return seeded(with_optimizer(optim.SGD, momentum=0.9, **options)).export(reference=False).initial_state

    assert "optimizer.stepped" not in names()
    assert "optimizer.stepped" in names(dampening=0.5)


def test_restoring_the_initial_state_leaves_the_first_step_to_come():
    make = with_optimizer(optim.SGD, momentum=0.9, dampening=0.5)
    ours, eager = seeded(make), seeded(make)
    initial = ours.export(reference=False).initial_state
    ours.step_fn(*ours.batch(5))
    trainhlo.restore(initial, ours.objects)
    for setup in (ours, eager):
        setup.step_fn(*setup.batch())
    assert_same_state(ours.objects, eager.objects, rtol=0, atol=0)


SCHEDULES = {
    "one cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=8),
    "warm-up from zero": lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "plateau": lambda o: optim.lr_scheduler.ReduceLROnPlateau(o, "max", patience=0),
}


@pytest.mark.filterwarnings("error:Detected call")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("cls", [optim.AdamW, optim.SGD])
def test_stock_scheduler_drives_the_state(cls, schedule):
    make = with_optimizer(cls, **({"momentum": 0.9} if cls is optim.SGD else {}))
    ours, eager = seeded(make), seeded(make)
    our_scheduler, eager_scheduler = (SCHEDULES[schedule](each.objects["optimizer"]) for each in (ours, eager))
    exported = ours.export()
    step, state = exported.compile(), exported.initial_state
    for index in range(6):
        state, loss = step(state, *ours.batch(index))
        want = eager.step_fn(*eager.batch(index))
        state = trainhlo.step_scheduler(our_scheduler, state, *[loss][: schedule == "plateau"])
        eager_scheduler.step(*[want][: schedule == "plateau"])
    trainhlo.restore(state, ours.objects)
    assert_same_state(ours.objects, eager.objects)


def test_scheduler_that_sets_what_the_program_lacks_is_refused():
    setup = seeded(with_optimizer(optim.SGD))
    state = setup.export(reference=False).initial_state
    scheduler = optim.lr_scheduler.OneCycleLR(setup.objects["optimizer"], 0.1, total_steps=8)
    with pytest.raises(trainhlo.ArgumentError, match=r"param_groups\.0\.momentum.*before the export"):
        trainhlo.step_scheduler(scheduler, state)


def test_weight_decay_may_be_scheduled_to_zero_but_momentum_may_not():
    make = with_optimizer(optim.SGD, momentum=0.9, weight_decay=0.5)
    ours, eager = seeded(make), seeded(make)
    exported = ours.export(reference=False)
    step = exported.compile()
    state, _ = step(exported.initial_state | {"optimizer.param_groups.0.weight_decay": 0.0}, *ours.batch())
    eager.objects["optimizer"].param_groups[0]["weight_decay"] = 0.0
    eager.step_fn(*eager.batch())
    assert_close(state["model.weight"], eager.objects["model"].weight)
    with pytest.raises(trainhlo.ArgumentError, match="momentum is 0"):
        step(state | {"optimizer.param_groups.0.momentum": 0.0}, *ours.batch())


def test_hyper_parameter_that_python_branches_on_cannot_be_set():
    class Branching(optim.SGD):
        def step(self):
            if self.param_groups[0]["lr"] > 0.001:
                super().step()

    exported = assert_trains_like_eager(with_optimizer(Branching))
    assert "optimizer.param_groups.0.lr" not in exported.initial_state


def test_resuming_is_bit_identical_and_pytorch_can_take_over(tmp_path):
    def make():
        model = mlp()
        return supervised(model, optim.AdamW(model.parameters(), lr=0.01))

    setup = seeded(make)
    exported = setup.export(reference=False)
    step, state = exported.compile(), exported.initial_state
    for index in range(4):
        if index == 3:
            trainhlo.save_state(state, tmp_path / "state")
        state, _ = step(state, *setup.batch(index))
    resumed, _ = exported.compile()(trainhlo.load_state(tmp_path / "state"), *setup.batch(3))
    assert all(np.array_equal(resumed[name], value) for name, value in state.items())

    trainhlo.restore(trainhlo.load_state(tmp_path / "state"), setup.objects)
    assert setup.objects["optimizer"].param_groups[0]["betas"] == (0.9, 0.999)
    setup.step_fn(*setup.batch(3))
    for name, value in trainhlo.named_state(setup.objects).items():
        assert_close(state[name], value, name)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (lambda: {"net": nn.Linear(3, 2)}, "nothing under 'net'"),
        (lambda: {"model": nn.Linear(3, 5)}, r"model\.weight has shape"),
        (lambda: {"model": nn.Linear(3, 2, bias=False)}, r"has model\.bias"),
    ],
)
def test_restore_into_the_wrong_objects_changes_nothing(objects, message):
    state = seeded(with_optimizer(optim.Adam)).export(reference=False).initial_state
    target, untouched = seeded(lambda: [torch.rand(1), objects()])[1], seeded(lambda: [torch.rand(1), objects()])[1]
    with pytest.raises(trainhlo.ArgumentError, match=message):
        trainhlo.restore(state, target)
    assert_same_state(target, untouched, rtol=0, atol=0)
