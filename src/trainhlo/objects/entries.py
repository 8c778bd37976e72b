"""Describes state that lives outside modules and optimizers: what a step keeps in Python from one call to the next."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.state_names import GRADIENT
from trainhlo.aten.graph import Meta, SymbolicNumber
from trainhlo.objects.place import Place, Via

# The dtypes that hold Python's numbers, each of which can stand for those before it.
NUMBER_DTYPES = (torch.bool, torch.int64, torch.float64)


def is_number(value: Any) -> bool:
    """Return whether a value is a plain, a NumPy or a traced number. An enum's member is none."""
    return type(value) in (bool, int, float) or isinstance(value, (np.bool_, np.integer, np.floating, SymbolicNumber))


def number_dtype(*values: Any) -> torch.dtype:
    """Return the dtype that holds all these numbers."""
    ranks = (0 if isinstance(value, (bool, np.bool_)) else 2 - isinstance(value, numbers.Integral) for value in values)
    return NUMBER_DTYPES[max(ranks)]


@dataclass(eq=False)
class Entry:
    """A place that can hold state, with its state name."""

    name: str
    kind: str  # one of `state_names.KINDS`
    owner: str | None  # its key in `state=`
    place: Place
    is_attribute: bool = False  # a tensor that a module holds without registering it: state only if the step writes it

    @property
    def position(self) -> int | None:
        """Its index, if it is in a tuple, as Adam's `betas` are."""
        return self.place.key if self.place.via is Via.ELEMENT else None

    @property
    def key(self) -> Any:
        """Its key in its dict, or that of its tuple."""
        return next(place.key for place in self.place.lineage() if place.via is not Via.ELEMENT)

    @property
    def is_variable(self) -> bool:
        return isinstance(self, Variable)

    def get(self) -> Any:
        return self.place.get()


@dataclass(eq=False, kw_only=True)
class Variable(Entry):
    """A variable, attribute, item or `.grad` that tracing has found to be state.

    It *exists* while it holds a number or, unless `is_number`, a tensor of the type `meta`. It may hold None before.
    """

    meta: Meta
    is_number: bool = False
    number_types: set[type] = field(default_factory=set)  # if it holds several, as `total = 0` may
    is_rebound: bool = True  # or else its tensor stays, and is written in place
    has_history: bool = False  # a call leaves a tensor that still hangs on autograd's graph

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.place.holder, torch.Tensor) and self.place.label == GRADIENT

    def get(self) -> Any:
        """Return its value, or None if it does not exist."""
        value = self.place.get()
        fits = is_number(value) if self.is_number else isinstance(value, torch.Tensor) and Meta.of(value) == self.meta
        return value if fits else None
