"""Moves the tensors of the state to a runtime, and gives their new values to those that must stay in PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.aten import torch_private
from trainhlo.aten.convert import as_bytes, numpy_dtype, to_torch
from trainhlo.errors import ArgumentError
from trainhlo.objects import away
from trainhlo.objects.place import Place
from trainhlo.objects.tensors import addresses, identity, plain
from trainhlo.run.processes import gathered
from trainhlo.run.program import LARGE
from trainhlo.run.protocol import Executable, Uploading


def uploaded(tensor: torch.Tensor, executable: Executable, position: int) -> Any:
    """Return a copy of a tensor for one of an executable's arguments."""
    array = as_bytes(plain(tensor).cpu()).view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    if array.nbytes >= LARGE and isinstance(executable, Uploading):
        return executable.upload_argument(position, array)
    return np.array(array)


def copied(argument: torch.Tensor) -> np.ndarray:
    """Return a copy, since a runtime may still be reading when the loop refills its batch."""
    away.bring_home(argument)
    return np.array(to_numpy(argument), order="C")


def copy_back(tensor: torch.Tensor, array: Any) -> None:
    with away.unwatched():
        tensor.copy_(to_torch(gathered(array)))


def renew(places: Sequence[Place]) -> None:
    """Put an equal tensor in the place of one that the step replaces, since the loop may hold on to the old one."""
    old = places[0].get()
    if trip := away.trip_of(old):
        new = torch_private.leaf_of_class(away.blank(old, old.device), away.own_class(old))
        away.send_away(new.requires_grad_(old.requires_grad), away.Trip(trip.array, trip.host))
    else:
        with away.unwatched():
            new = torch_private.leaf_of_class(old.detach().clone(), type(old)).requires_grad_(
                old.requires_grad and old.is_leaf
            )
    for place in places:
        place.set(new)
    reference = weakref.ref(old)
    del old
    if (held := reference()) is not None:
        away.bring_home(held)
    if trip:
        trip.array = None


def check_apart(state: Sequence[tuple[str, list[torch.Tensor], bool]], arguments: Sequence[torch.Tensor]) -> None:
    """Refuse memory that has two names and is written. `state` has each name's tensors, and whether it is written."""
    spans = [(addresses(plain(tensor)), tensor.device, "an argument", False) for tensor in arguments]
    for name, tensors, is_written in state:
        if len(set(map(identity, tensors))) > 1:
            raise ArgumentError(f"the tensors named {name} no longer share their memory: wrap the step in a new jit")
        spans.append((addresses(tensors[0]), tensors[0].device, name, is_written))
    spans = sorted((span for span in spans if span[0]), key=lambda span: span[0].start)
    for index, (memory, device, name, is_written) in enumerate(spans):
        for other, other_device, other_name, is_other_written in (spans[i] for i in range(index + 1, len(spans))):
            if other.start >= memory.stop:
                break
            if device == other_device and (is_written or is_other_written):
                raise ArgumentError(
                    f"{name} and {other_name} share memory, and the step writes to it: make one of them a clone()"
                )
