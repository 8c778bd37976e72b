"""Describes what a program does to the user's objects. `homes.py`, `assignments.py` and `gradients.py` fill it in."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.jitting.routes import Route
from trainhlo.jitting.skeletons import Skeleton


class Write(enum.IntEnum):
    """How a call changes a tensor of the state, and so what someone sees who has held on to the old one."""

    IN_PLACE = 0
    NEW_DATA = 1  # `tensor.data = ...`
    NEW_TENSOR = 2


class Activations(set[str]):
    """The tensors that a module holds as plain attributes and each call replaces. Their shapes may follow the batch."""


@dataclass
class Assignment:
    """What each call leaves in a place: `present` if the state in that exists afterwards, and otherwise `absent`."""

    present: Skeleton | None = None
    absent: Skeleton | None = None


@dataclass
class Effects:
    """What the last attempt has found."""

    reported: dict[str, Route]  # the places whose values the program returns; all attempts add to them
    homes: dict[str, list[Route]] = field(default_factory=dict)  # by state name; a tied weight has several
    writes: dict[str, Write] = field(default_factory=dict)
    assignments: dict[Route, Assignment] = field(default_factory=dict)
    assigned_objects: set[Route] = field(default_factory=set)  # those that are constants of an assignment
    pinned: list[Route] = field(default_factory=list)
    dropped: dict[Route, bool] = field(default_factory=dict)  # gradients, with whether they must have been dropped
    read: set[str] = field(default_factory=set)  # the state that some result is computed from
    unread: set[str] = field(default_factory=set)  # the numbers that are sure to make no difference
    written: set[str] = field(default_factory=set)
    lazy: set[str] = field(default_factory=set)  # the state that does not exist yet
    gradients: set[str] = field(default_factory=set)  # those that are state
    number_types: dict[str, set[type]] = field(default_factory=dict)  # for each number of the state
    layouts: dict[str, tuple[torch.Tensor, torch.device]] = field(default_factory=dict)  # with a tensor on `meta`
    outputs: Any = None  # as in `Program`
    # The device of each output that is a tensor, and whether it requires a gradient, by its position.
    tensors: dict[int, tuple[torch.device, bool]] = field(default_factory=dict)
    errors: dict[str, tuple[type[BaseException], ...]] = field(default_factory=dict)
    has_branches: bool = False
