"""Judges a step that keeps Python state or branches: eager PyTorch and the program each run freely for eight calls."""

import warnings
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close
from torch import nn

import trainhlo
from trainhlo.artifact.tree import leaves
from trainhlo.capture.session import Session

CALLS = 8


def normal(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(8, 3, generator=generator), torch.randn(8, 2, generator=generator)


def spoiled_at(*bad):
    """Batches of which these have an infinite target."""
    return lambda index: (normal(index)[0], normal(index)[1] * (torch.inf if index in bad else 1))


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)


@dataclass
class Loop:
    """The usual step. `update(loss)` stands for `optimizer.step()`, and `step` for all of it."""

    model: nn.Module = field(default_factory=network)
    loss_of: Any = None
    optimizer: Any = None
    update: Any = None
    step: Any = None
    batch: Any = normal
    others: dict = field(default_factory=dict)

    def __post_init__(self):
        self.optimizer = optimizer = self.optimizer or adam(self.model)
        model, loss_of, update = self.model, self.loss_of, self.update

        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(*batch) if loss_of else F.mse_loss(model(batch[0]), batch[1])
            loss.backward()
            update(loss) if update else optimizer.step()
            return loss.detach()

        self.step = self.step or step
        self.objects = {"model": model, "optimizer": optimizer, **self.others}

    def export(self, **options):
        return trainhlo.export(self.step, self.batch(0), state=self.objects, **options)

    def weights(self):
        modules = {key: each for key, each in self.objects.items() if isinstance(each, nn.Module)}
        found = {f"{key}.{name}": value for key, each in modules.items() for name, value in each.state_dict().items()}
        return {name: value.clone() for name, value in found.items() if not value.is_sparse}

    def run(self, indices):
        return [(self.step(*self.batch(index)), self.weights()) for index in indices]


def shifted(shift):
    """The usual step, with `shift(x)` added to the targets."""
    model = network()
    return Loop(model, lambda x, y: F.mse_loss(model(x), y + shift(x)), torch.optim.SGD(model.parameters(), 0.1))


def counted(shift):
    """The same with `shift(n)`, where `n` counts the calls."""
    calls = 0

    def count(_):
        nonlocal calls
        calls += 1
        return shift(calls)

    return shifted(count)


def build(make):
    torch.manual_seed(0)
    return make()


def assert_same_call(got, want, index):
    outputs = [want[0]] if isinstance(want[0], (int, float)) else leaves(want[0])
    for ours, theirs in zip(leaves(got[0]) or [got[0]] * len(outputs), outputs, strict=True):
        assert_close(ours, theirs, f"an output of call {index}", rtol=1e-3, atol=2e-5)
    for name, value in want[1].items():
        assert_close(got[1][name], value, f"{name} after call {index}", rtol=1e-3, atol=2e-5)


def assert_follows_eager(make, runtime="xla", resumes_after=(), **options):
    """Also checks that the export leaves the loop as it was, and that eager can go on from a restored state."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        want = build(make).run(range(CALLS))
    ours = build(make)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the export could not check")
        exported = ours.export(**{"reference": False} | options)
    step, state = exported.compile(runtime), exported.initial_state
    untouched = ours.weights()  # what the state lacks must be a constant
    for index in range(CALLS):
        state, outputs = step(state, *ours.batch(index))
        tied = {alias: state[spec.name] for spec in exported.signature.state for alias in spec.aliases}
        assert_same_call((outputs, untouched | tied | dict(state)), want[index], index)
        if index in resumes_after:
            trainhlo.restore({name: np.array(value) for name, value in state.items()}, (resumed := build(make)).objects)
            for later, got in enumerate(resumed.run(range(index + 1, CALLS)), index + 1):
                assert_same_call(got, want[later], later)
    assert_same_call(ours.run(range(2))[1], want[1], 1)
    if exported.reference:
        trainhlo.verify(exported, runtime)
    return exported


def count_traces(export):
    with mock.patch.object(Session, "trace", autospec=True, side_effect=Session.trace) as trace:
        export()
    return trace.call_count


class Loops(list):
    """A decorator that collects the functions which make loops."""

    def __call__(self, make):
        self.append(make)
        return make

    def in_sweep(self, make):
        make.only_in_sweep = True
        return self(make)

    def cases(self):
        """Most run once in every test run. All run in the sweep, with the self-check and on both runtimes."""
        quick = [pytest.param(make, {}, id=make.__name__) for make in self if not hasattr(make, "only_in_sweep")]
        return quick + [
            pytest.param(
                make, {"runtime": runtime, "reference": True}, id=f"{make.__name__}-{runtime}", marks=pytest.mark.sweep
            )
            for make in self
            for runtime in ("xla", "iree")
        ]


def assert_is_refused(make, cause, **options):
    """Also checks that the loop then runs in eager PyTorch as if nothing had happened."""
    want = build(make).run(range(CALLS))
    ours = build(make)
    with pytest.raises(trainhlo.ExportError, match=cause):
        ours.export(**{"reference": False} | options)
    for index, got in enumerate(ours.run(range(CALLS))):
        assert_same_call(got, want[index], index)
