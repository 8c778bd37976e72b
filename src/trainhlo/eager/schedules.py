"""Drives an exported step's hyper-parameters from a stock `torch.optim.lr_scheduler`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from trainhlo.artifact.state_names import HYPER_PARAMETER, optimizer_keys
from trainhlo.eager.naming import entries
from trainhlo.errors import ArgumentError


def step_scheduler(scheduler: Any, state: Mapping[str, Any], *metrics: Any, key: str | None = None) -> dict[str, Any]:
    """Advance a learning-rate scheduler, and copy the hyper-parameters that it sets into a state.

    Args:
        scheduler: A scheduler of the exported optimizer, created before the export.
        state: The present state. It is not changed.
        *metrics: The arguments of `scheduler.step`, such as the loss for `ReduceLROnPlateau`.
        key: The optimizer's key in the state. Needed only if there are several.

    Returns:
        A new dict, for the next call of the step.

    Raises:
        ArgumentError: The optimizer is ambiguous, or the scheduler sets a value that is not in the state.
    """
    keys = optimizer_keys(state)
    if key not in keys and (key is not None or len(keys) != 1):
        raise ArgumentError(f"the state has the optimizers {keys}: say which one the scheduler drives, with key=")
    key = key or keys[0]

    def settings() -> dict[str, float]:
        found = entries({key: scheduler.optimizer})
        return {name: float(entry.get()) for name, entry in found.items() if entry.kind == HYPER_PARAMETER}

    before = settings()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")  # the program steps
        scheduler.step(*map(float, metrics))
    updated = dict(state)
    for name, value in settings().items():
        if name.endswith(".lr") or value != before.get(name, value):
            if name not in state:
                raise ArgumentError(
                    f"the scheduler sets {name}, which is not in the state: "
                    "create the scheduler before the export, and do not start that value at 0"
                )
            updated[name] = value
    return updated
