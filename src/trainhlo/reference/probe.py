"""Changes the hyper-parameters between the calls of a reference, so that a runtime cannot ignore them unseen.

A rate of 0, as at the start of a warm-up, or a tiny one leaves the weights as they are, and usual weight decay is lost
in rounding. The *probe* is a call for which both are raised. It also stands late in a run, where Adam's bias
correction takes large powers.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trainhlo.artifact.state_names import HYPER_PARAMETER, PARAMETER, SLOT
from trainhlo.objects import naming
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import norm, plain, widened
from trainhlo.reference.processes import OneProcess

MAX_ATTEMPTS = 4
_MAX_MOVE = 1 / 8  # of a group's weights, in one call
_NOISE = 2**-6
_FIRST_RATE = 1e-3  # for a group that has not moved at all
_SKIPPED_STEPS = 2520  # a multiple of 1 to 10, so that what an optimizer does every few steps stays in phase

Tensors = Mapping[str, torch.Tensor]
StepCount = dict[str, Any]  # a dict of an optimizer that has a `step`


class _Group(NamedTuple):
    """One of an optimizer's groups, with how far a call has moved its weights, relative to their size."""

    settings: dict[str, Any]
    prefix: str
    rate: float  # in that call
    least: float  # of the weights that moved, or 0
    overall: float
    clear: float  # a move of this size stands clear of rounding


def _groups(step: Step, before: Tensors, after: Tensors) -> Iterator[_Group]:
    entries = naming.entries(step.objects).items()
    names = {id(entry.get()): name for name, entry in entries if entry.kind == PARAMETER and name in before}
    for key, optimizer in naming.optimizers(step.objects).items():
        for index, settings in enumerate(optimizer.param_groups):
            prefix = f"{key}.param_groups.{index}"
            trained = [
                names[id(weight)] for weight in settings["params"] if id(weight) in names and weight.requires_grad
            ]
            if trained and f"{prefix}.lr" in before:
                sizes = [norm(before[name]) for name in trained]
                moves = [norm(widened(after[name]) - widened(before[name])) for name in trained]
                shares = [move / size for move, size in zip(moves, sizes, strict=True) if move and size]
                overall = math.hypot(*moves) / math.hypot(*sizes) if any(sizes) else float(any(moves))
                clear = 2**-3 if any(before[name].element_size() < 4 for name in trained) else 2**-10
                yield _Group(
                    settings, prefix, float(before[f"{prefix}.lr"]), min(shares, default=overall), overall, clear
                )


def set_value(settings: dict[str, Any], key: str, value: float) -> None:
    if isinstance(settings[key], torch.Tensor):
        settings[key].data.fill_(value)  # in place, since groups may share it
    else:
        settings[key] = value


def halve_rates(step: Step, state: Collection[str]) -> None:
    """Halve the learning rates that are in the state."""
    for name, entry in naming.entries(step.objects).items():
        if entry.kind == HYPER_PARAMETER and entry.key == "lr" and name in state:
            set_value(entry.place.holder, "lr", float(entry.get()) / 2)


def step_counts(step: Step, before: Tensors, after: Tensors) -> list[StepCount]:
    """List the dicts in which an optimizer's `step` is state, and has counted a call from `before` to `after`."""
    return [
        entry.place.holder
        for name, entry in naming.entries(step.objects).items()
        if entry.kind in (SLOT, HYPER_PARAMETER) and entry.place.key == "step" and name in before
        # A narrower type would not count far.
        if before[name].numel() == 1 and before[name].itemsize >= 4 and after[name] > before[name]
    ]


def is_late(holders: Collection[StepCount]) -> bool:
    return any(holder["step"] >= _SKIPPED_STEPS for holder in holders)


def skip_steps(holders: Collection[StepCount]) -> None:
    """Move each step count on by some thousands."""
    for holder, count in [(holder, holder["step"] + _SKIPPED_STEPS) for holder in holders]:  # they may share a tensor
        set_value(holder, "step", count.item() if isinstance(count, torch.Tensor) else count)


def break_ties(step: Step, initial: Tensors) -> None:
    """Add a little noise to the trained weights that began as one value, as a router or an adapter does at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, entry in naming.entries(step.objects).items():
        weight, start = entry.get(), initial.get(name)
        is_trained = entry.kind == PARAMETER and weight.requires_grad and weight.numel() > 1
        if is_trained and start is not None and start.eq(start.flatten()[0]).all():
            noise = torch.rand(weight.shape, generator=generator, device="cpu")
            plain(weight).data.add_(noise.to(weight.device), alpha=_NOISE)


def raise_rates(step: Step, before: Tensors, after: Tensors) -> bool:
    """Raise each rate until its smallest update should stand clear, judging by a call from `before` to `after`.

    Returns whether the rates can be trusted, or have changed so much that another call must show their effect.
    """
    is_settled = True
    for group in _groups(step, before, after):
        if group.least:
            factor = max(1, min(group.clear / group.least, _MAX_MOVE / group.overall))
            rate, is_settled = group.rate * factor, is_settled and factor < 256
        else:
            rate = max(group.rate * 256, _FIRST_RATE) if group.rate < 1 else group.rate
            is_settled &= rate == group.rate
        set_value(group.settings, "lr", rate)
    return is_settled


def raise_weight_decay(step: Step, before: Tensors, after: Tensors) -> None:
    """Raise each weight decay that is in the state, until it moves the weights twice as far as their gradients do."""
    for group in _groups(step, before, after):
        rate = float(group.settings["lr"])
        if f"{group.prefix}.weight_decay" in before and group.rate and rate:
            move = min(max(2 * group.overall * rate / group.rate, group.clear), 2 * _MAX_MOVE)
            set_value(group.settings, "weight_decay", max(move / rate, float(group.settings["weight_decay"])))


def share_settings(step: Step, processes: OneProcess) -> None:
    """Give every process the first one's learning rates and decays, since each has raised them by its own data."""
    for group in (group for optimizer in naming.optimizers(step.objects).values() for group in optimizer.param_groups):
        for key in (key for key in ("lr", "weight_decay") if group.get(key) is not None):
            if (first := processes.of_first(float(group[key]))) != float(group[key]):
                set_value(group, key, first)
