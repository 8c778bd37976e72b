"""Gives each real tensor that a step touches a fake tensor that stands in for it, so that tracing changes nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import Origin, refuse
from trainhlo.aten.storage import Memory, Storage
from trainhlo.capture.assumptions import Assumptions
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.tensors import identity, may_repeat, unusable


@dataclass(eq=False)
class StandIn:
    """A real tensor and its fake."""

    real: torch.Tensor
    fake: torch.Tensor
    storage: Storage
    start: Node  # what it holds when a call begins
    path: str | None  # how the step reaches it, if it was there before the step ran
    is_gradient: bool  # it was in a `.grad` before the export
    rebound_at: Origin | None = None  # where the step assigned to its `.data`


class RealTensors:
    """The stand-ins of one export. Tensors that show the same memory in the same way share one."""

    def __init__(self, snapshot: Snapshot, memory: Memory, fake_mode: Any, assumptions: Assumptions) -> None:
        self.zeros_may_change = False  # whether a gradient that is zero at export may be anything in a later call
        self._snapshot, self._memory, self._fake_mode, self._assumptions = snapshot, memory, fake_mode, assumptions
        real = [place for place in snapshot.walk.tensors() if not isinstance(place.value, torch_private.FakeTensor)]
        self._gradients = {
            identity(f.value.grad): f.value for f in real if f.value.is_leaf and f.value.grad is not None
        }
        self._paths = {identity(place.value): place.path for place in reversed(real) if not place.is_hidden}
        self._rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.has_meta = False
        self.arrays = snapshot.walk.array_memory()
        self.stand_ins: dict[Any, StandIn] = {}  # by `identity`
        self.leaves: dict[int, torch.Tensor] = {}  # those that autograd may give a gradient, by id

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the fake that ops get in place of a real tensor."""
        if id(tensor) in self._rebound:
            return self._rebound[id(tensor)][1]
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor
            self._snapshot.add_leaf(tensor)
        return self.stand_in(tensor).fake

    def stand_in(self, tensor: torch.Tensor, variable: str | None = None) -> StandIn:
        """Return a tensor's stand-in. It starts as an input of the graph or, if the step made it, as a constant.

        A `variable` that the step rebinds has one of its own, whatever else holds the same tensor at export.
        """
        if problem := unusable(tensor):
            refuse(f"the step uses {problem[0]}", problem[1])
        key, graph = variable or identity(tensor), self._memory.graph
        if key not in self.stand_ins:
            path = variable or self._paths.get(key)
            self.has_meta |= tensor.is_meta
            if key in self._gradients:
                start = graph.full(0, Meta.of(tensor))
                if tensor.is_meta or self.zeros_may_change or tensor.any():
                    start = graph.add(g.CARRIED, (start, "gradient"), start.meta)
            elif path is None:
                start = graph.constant(tensor)
            else:
                start = graph.input(("tensor", len(self.stand_ins)), Meta.of(tensor))
                self._assumptions.declare(start, tensor, may_pin=not tensor.requires_grad)
            if start.target == g.INPUT and may_repeat(tensor):  # in a later call, its rows need not be equal
                fake = torch_private.fake_contiguous(self._fake_mode, *Meta.of(tensor), tensor.device)
            else:
                fake = torch_private.fake_strided(self._fake_mode, tensor)
            self._memory.allocate(fake, start, is_old=True)
            self.stand_ins[key] = StandIn(tensor, fake, self._memory.storage(fake), start, path, key in self._gradients)
        return self.stand_ins[key]

    def with_used_gradients(self) -> list[torch.Tensor]:
        """List the tensors whose gradients from before the export the step has used."""
        return [leaf for key, leaf in self._gradients.items() if key in self.stand_ins]

    def knows(self, tensor: torch.Tensor) -> bool:
        """Return whether the step's own objects lead to a tensor."""
        return identity(tensor) in self._paths

    def lasting(self) -> list[StandIn]:
        """Return the stand-ins that every call finds at their start value, which is all but the gradients'."""
        return [stand_in for stand_in in self.stand_ins.values() if not stand_in.is_gradient]

    def is_in_array(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor lies in the memory of one of the user's NumPy arrays."""
        return any(tensor.data_ptr() in addresses for addresses in self.arrays.values())

    def rebind(self, tensor: torch.Tensor, fake: torch.Tensor, origin: Origin) -> None:
        """Act on `tensor.data = fake` for the rest of this call, without touching the real tensor."""
        with torch_private.without_modes():
            self.stand_in(tensor).rebound_at = origin
        self.substitute(tensor, fake)

    def substitute(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        """Give ops this fake in place of a real tensor, for the rest of this call."""
        self._rebound[id(tensor)] = (tensor, fake)

    def forget_rebinding(self) -> None:
        self._rebound.clear()
