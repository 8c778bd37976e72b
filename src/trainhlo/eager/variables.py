"""Describes state that lives outside modules and optimizers: what a step keeps in Python from one call to the next."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhlo.aten.graph import Meta, SymbolicNumber
from trainhlo.eager.places import Address

# The dtypes that hold Python's numbers, each of which can stand for those before it.
NUMBER_DTYPES = (torch.bool, torch.int64, torch.float64)


def is_number(value: Any) -> bool:
    """Return whether a value is a plain, a NumPy or a traced number. An enum's member is none."""
    return type(value) in (bool, int, float) or isinstance(value, (np.bool_, np.integer, np.floating, SymbolicNumber))


def number_dtype(*values: Any) -> torch.dtype:
    """Return the dtype that holds all these numbers."""
    ranks = (0 if isinstance(each, (bool, np.bool_)) else 2 - isinstance(each, numbers.Integral) for each in values)
    return NUMBER_DTYPES[max(ranks)]


@dataclass(eq=False)
class Variable:
    """A variable, attribute, item or `.grad` that is state. It can be the holder of a `naming.Entry`.

    It *exists* while it holds a number or, unless `is_number`, a tensor of the type `meta`. It may hold None before.
    """

    address: Address
    meta: Meta
    is_number: bool = False
    is_rebound: bool = True  # or else its tensor stays, and is written in place
    has_history: bool = False  # a call leaves a tensor that still hangs on autograd's graph

    def __getitem__(self, _: Any) -> Any:
        """Return its value, or None if it does not exist."""
        value = self.address.get()
        fits = is_number(value) if self.is_number else isinstance(value, torch.Tensor) and Meta.of(value) == self.meta
        return value if fits else None

    def __setitem__(self, _: Any, value: Any) -> None:
        self.address.set(value)
