"""Lets PyTorch's own optimizers skip the weights whose gradient is None in some calls, without a branch for each.

They treat each weight by itself. So all are updated, and the weight and its slots keep their old values in those calls.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainhlo.aten.graph import Meta, Node
from trainhlo.capture.feature import Feature
from trainhlo.capture.patches import is_stock
from trainhlo.capture.session import Session
from trainhlo.features.branches import presence
from trainhlo.features.branches.gradients import Gradients


class _Gate(NamedTuple):
    """One weight before its update."""

    weight: Tensor
    has_gradient: Node
    value: Node
    slots: dict[str, Node]


class AbsentGradients(Feature):
    """Wraps each update of a traced call."""

    def __init__(self, session: Session, gradients: Gradients) -> None:
        self._step, self._tracer, self._gradients = session.step, session.tracer, gradients
        self._gates: dict[int, list[_Gate]] = {}
        self._has_made_slots = False  # which eager might not have

    def before_update(self, optimizer: Optimizer) -> None:
        tracer, gates = self._tracer, self._gates.setdefault(id(optimizer), [])
        gates.clear()
        if not self._gradients.has_joins or not is_stock(optimizer) or isinstance(optimizer, torch.optim.SparseAdam):
            return
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if not isinstance(exists := self._gradients.presence(weight.grad), bool):
                held = optimizer.state.get(weight, {}).items()
                slots = {name: tracer.node(slot) for name, slot in held if isinstance(slot, Tensor)}
                self._has_made_slots |= any(node.is_constant for node in slots.values())
                gates.append(_Gate(weight, presence.node_of(tracer.graph, exists), tracer.node(weight), slots))
                self._gradients.gated.add(id(weight))

    def after_update(self, optimizer: Optimizer) -> None:
        tracer, gates = self._tracer, self._gates.pop(id(optimizer), [])
        names = {id(entry.get()): name for name, entry in self._step.entries().items()} if gates else {}
        for gate in gates:
            self._gradients.gated.discard(id(gate.weight))
            self._keep(gate, gate.weight, gate.value)
            for name, slot in optimizer.state.get(gate.weight, {}).items():
                if isinstance(slot, Tensor):
                    self._has_made_slots |= name not in gate.slots
                    self._keep(gate, slot, gate.slots.get(name) or tracer.graph.input(names[id(slot)], Meta.of(slot)))

    def before_flags(self) -> None:
        if self._has_made_slots:  # they exist in every call, so no flag could be right
            self._gradients.give_up()

    def _keep(self, gate: _Gate, tensor: Tensor, old: Node) -> None:
        tracer = self._tracer
        new = tracer.position.located_graph().select(gate.has_gradient, tracer.node(tensor), old)
        with torch.no_grad():
            tensor.copy_(tracer.tensor(new, tensor.device))
