"""Makes inputs of the gradients that add up over several calls, each with a flag that says whether it is None.

To a traced call such a gradient is always there, with that flag as its presence. The flag stays in the state only if
something depends on it, which is so when a weight may go without a gradient up to its update.

In a job, a step such as `apply` cannot know which gradients there are. Those that come and go together are read by one
flag, or else code that asks for each in turn would have a path for every combination.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.artifact.state_names import EXISTS, FLAG
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.storage import Storage
from trainhlo.capture.feature import Feature
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.session import Session
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches import presence
from trainhlo.features.branches.gradients import Gradients
from trainhlo.objects.entries import Entry, Variable
from trainhlo.objects.place import Place


@dataclass
class _Groups:
    """What earlier attempts have found: for each gradient, the first one that exists whenever it does."""

    first: dict[str, str] = field(default_factory=dict)


class KeptGradients(Feature):
    """Adds the gradients among the step's variables to its state."""

    def __init__(self, session: Session, gradients: Gradients) -> None:
        step, flags = session.step, dict[Any, Node]()
        self._attempts, self._groups = step.attempts, step.attempts.memory(_Groups).first
        self._kept = [
            _KeptGradient(variable, session.tracer, gradients)
            for variable in step.variables.values()
            if variable.is_gradient
        ]
        for kept in self._kept:
            value, flag = kept.pieces
            group = self._groups.get(value.name) if step.is_job else value.name
            kept.flag = flags.setdefault((bool(flag.initial), group), flag.node)
        session.state.parts += self._kept

    def before_join(self, states: Sequence[Mapping[Any, Node | None]]) -> None:
        """Trace again, if some call has left only a part of the gradients that share a flag."""
        firsts: dict[Any, str] = {}
        for kept in self._kept:
            value, flag = kept.pieces
            history = tuple(None if state[flag] is flag.node else state[flag] for state in states)
            self._groups[value.name] = firsts.setdefault((kept.flag, history), value.name)
        if len(firsts) > len({kept.flag for kept in self._kept}):
            self._attempts.trace_again("some gradients do not come and go together")


class _KeptGradient:
    """The `.grad` of one weight, as the two `pieces` of state: its value, which is zeros for None, and its flag."""

    def __init__(self, variable: Variable, tracer: Tracer, gradients: Gradients) -> None:
        self._tracer, self._gradients = tracer, gradients
        self._weight = weight = variable.place.holder
        meta, exists = Meta.of(weight), weight.grad is not None
        value = weight.grad.detach().to_dense() if exists else torch.zeros((), dtype=meta.dtype).expand(meta.shape)
        entries = variable, Entry(f"{variable.name}.{EXISTS}", FLAG, variable.owner, Place.root("", None))
        self.pieces = [
            StateInput([entry], tracer.graph.input(entry.name, Meta.of(initial)), initial)
            for entry, initial in zip(entries, (value, torch.tensor(exists)), strict=True)
        ]
        for piece in self.pieces:
            tracer.assumptions.declare(piece.node, piece.initial)  # type: ignore[arg-type]
        self.flag = self.pieces[1].node  # or another gradient's
        self._tensor = tracer.tensor_like(self.pieces[0].node, weight)
        self.pieces[0].storage = tracer.storage_of(self._tensor)

    def rewind(self) -> None:
        self._weight.grad = self._tensor
        self._gradients.set_presence(self._tensor, presence.choice(self.flag, True, False))

    def read(self) -> tuple[dict[StateInput, Node | None], dict[StateInput, Storage]]:
        graph, gradient = self._tracer.graph, self._weight.grad
        exists, zeros = self._gradients.presence(gradient), graph.full(0, self.pieces[0].node.meta)
        flag = presence.node_of(graph, exists)
        value = zeros if gradient is None else self._tracer.node(gradient)
        if not isinstance(exists, bool) and (value, flag) != (self.pieces[0].node, self.flag):
            value = graph.select(flag, value, zeros)
        nodes = value, self.pieces[1].node if flag is self.flag else flag
        storages = {} if gradient is None else {self.pieces[0]: self._tracer.storage_of(gradient)}
        return dict(zip(self.pieces, nodes, strict=True)), storages
