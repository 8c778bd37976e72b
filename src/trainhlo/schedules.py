"""Drives an exported step's hyper-parameters from a stock `torch.optim.lr_scheduler`."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainhlo import watching
from trainhlo.artifact.state_names import HYPER_PARAMETER, optimizer_keys
from trainhlo.errors import ArgumentError
from trainhlo.handover import usable
from trainhlo.objects.naming import entries

_LEFT_AT: weakref.WeakKeyDictionary[Any, Any] = (
    weakref.WeakKeyDictionary()
)  # each scheduler's count after our last step


def step_scheduler(scheduler: Any, state: Mapping[str, Any], *metrics: Any, key: str | None = None) -> dict[str, Any]:
    """Advance a learning-rate scheduler, and copy the hyper-parameters that it sets into a state.

    Args:
        scheduler: A scheduler of the exported optimizer, created before the export. After `load_state_dict` it goes
            on from the learning rate in `state`, so its optimizer need not be restored.
        state: The present state. It is not changed.
        *metrics: The arguments of `scheduler.step`, such as the loss for `ReduceLROnPlateau`.
        key: The optimizer's key in the state. Needed only if there are several.

    Returns:
        A new dict, for the next call of the step.

    Raises:
        ArgumentError: The optimizer is ambiguous, or the scheduler sets a value that is not in the state.
    """
    state = usable(state)
    keys = optimizer_keys(state)
    if key not in keys and (key is not None or len(keys) != 1):
        raise ArgumentError(f"the state has the optimizers {keys}: say which one the scheduler drives, with key=")
    key = key or keys[0]

    def settings() -> dict[str, float]:
        by_name = entries({key: scheduler.optimizer})
        return {name: float(entry.get()) for name, entry in by_name.items() if entry.kind == HYPER_PARAMETER}

    _resume(scheduler, state, key)
    before = settings()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")  # the program steps
        scheduler.step(*map(float, metrics))
    _LEFT_AT[scheduler] = getattr(scheduler, "last_epoch", None)
    updated = dict(state)
    for name, value in settings().items():
        if name.endswith(".lr") or value != before.get(name, value):
            if name not in state:
                raise ArgumentError(
                    f"the scheduler sets {name}, which is not in the state: "
                    "create the scheduler before the export, and do not start that value at 0"
                )
            updated[name] = value
    watching.saw(before)
    return updated


def _resume(scheduler: Any, state: Mapping[str, Any], key: str) -> None:
    """Give the optimizer the state's rates, if the scheduler was loaded from a checkpoint and the optimizer was not.

    Most schedulers compute the next rate from the optimizer's, which in a new process is the first one again.
    """
    count = getattr(scheduler, "last_epoch", None)
    if scheduler in _LEFT_AT and count == _LEFT_AT[scheduler]:
        return
    groups, last = scheduler.optimizer.param_groups, []
    with contextlib.suppress(AttributeError):  # not every scheduler keeps its rates
        last = [float(rate) for rate in scheduler.get_last_lr()]
    for index, group in enumerate(groups if count != 0 else ()):
        name, last_rate = f"{key}.param_groups.{index}.lr", last[index] if index < len(last) else None
        if (
            name in state
            and float(group["lr"]) != last_rate
            and np.float32(float(group["lr"])) != np.float32(float(state[name]))
        ):
            rate = float(state[name])
            rate = (
                last_rate if last_rate is not None and np.float32(last_rate) == np.float32(rate) else rate
            )  # the exact one, if it is that
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
