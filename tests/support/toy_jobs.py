"""A small job in ordinary PyTorch, and a way to run it in eager and through its export, side by side."""

import torch
import torch.nn.functional as F
from harness import assert_close, assert_same_state, seeded
from torch import nn

import trainhlo
from trainhlo.artifact.tree import leaves


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 3, generator=generator), torch.randn(count, 2, generator=generator)


class Job:
    def __init__(self):
        self.model = self.make_model()
        self.optimizer = self.make_optimizer([each for each in self.model.parameters() if each.requires_grad])

    def make_model(self):
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.01)

    @property
    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, x, y):
        self.optimizer.zero_grad()
        loss = self.accumulate(x, y)
        self.optimizer.step()
        return loss

    def accumulate(self, x, y):
        self.model.train()
        loss = F.mse_loss(self.model(x), y)
        loss.backward()
        return loss.detach()

    def apply(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, x, y, loss="mse"):
        self.model.eval()
        return {"mse": F.mse_loss, "l1": F.l1_loss}[loss](self.model(x), y)

    def export(self, examples, **options):
        steps = {name: (getattr(self, name), given) for name, given in examples.items()}
        return trainhlo.export_steps(steps, **{"state": self.objects} | options)


class MostlyFrozen(Job):
    def make_model(self):
        base = nn.Sequential(nn.Linear(3, 1200), nn.Tanh(), nn.Linear(1200, 1200)).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(1200, 2))


def calls_of(text):
    """Read "train:8 apply" as a call of `train` on eight rows, and one of `apply`."""
    parts = (word.partition(":") for word in text.split())
    return [(name, rows(int(count), seed) if count else ()) for seed, (name, _, count) in enumerate(parts)]


def export_for(job, text, **options):
    examples = {}
    for name, batch in calls_of(text):
        examples.setdefault(name, []).append(batch)
    return job.export(examples, **options)


def assert_runs_like_eager(make, text, runtime="xla", **options):
    """Each output and the state must agree, and a call must stop at a check just where eager raises."""
    ours, eager = seeded(make), seeded(make)
    exported = export_for(ours, text, **options)
    assert_same_state(ours.objects, eager.objects, rtol=0, atol=0)
    steps, state = {name: step.compile(runtime) for name, step in exported.items()}, exported.initial_state
    for number, (name, batch) in enumerate(calls_of(text)):
        try:
            state, got = steps[name](state, *batch)
        except trainhlo.StepError as error:
            state, got = error.state, error
        try:
            want = getattr(eager, name)(*batch)
        except (ArithmeticError, AttributeError, TypeError, RuntimeError):
            assert isinstance(got, trainhlo.StepError), f"call {number} raises in eager only"
            continue
        for one, other in zip(leaves(got), [want] if isinstance(want, float) else leaves(want), strict=True):
            assert_close(one, other, f"call {number}, {name}")
    trainhlo.restore(state, ours.objects)
    assert_same_state(ours.objects, eager.objects)
    for one, other in zip(ours.model.parameters(), eager.model.parameters(), strict=True):
        assert not any(name.endswith(".grad") for name in state) or (one.grad is None) == (other.grad is None)
    if options.get("reference", True):
        trainhlo.verify(exported, runtime)
    return exported
