"""Makes inputs of the gradients that add up over several calls, each with a flag that says whether it is None.

To a traced call such a gradient is always there, with that flag as its presence. The flag stays in the state only if
something depends on it, which is so when a weight may go without a gradient up to its update.
"""

from __future__ import annotations

import torch

from trainhlo.artifact.state_names import BUFFER, EXISTS, FLAG, owner_of
from trainhlo.aten.graph import Meta, Node
from trainhlo.capture.decisions import presence
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.inputs import StateInput
from trainhlo.eager.naming import Entry
from trainhlo.eager.step_function import Step


class KeptGradient:
    """The `.grad` of one weight, as the two `pieces` of state: its value, which is zeros for None, and its flag."""

    def __init__(self, step: Step, tracer: Tracer, name: str) -> None:
        self._tracer, variable, owner = tracer, step.variables[name], owner_of(name, step.objects)
        self._weight = weight = variable.address.root
        meta, exists = Meta.of(weight), weight.grad is not None
        value = weight.grad.detach().to_dense() if exists else torch.zeros((), dtype=meta.dtype).expand(meta.shape)
        entries = Entry(name, BUFFER, owner, variable, None), Entry(f"{name}.{EXISTS}", FLAG, owner, {}, None)
        self.pieces = [
            StateInput([entry], tracer.graph.input(entry.name, Meta.of(initial)), initial)
            for entry, initial in zip(entries, (value, torch.tensor(exists)), strict=True)
        ]
        for piece in self.pieces:
            tracer.assumptions.declare(piece.node, piece.initial)  # type: ignore[arg-type]
        self._tensor = tracer.tensor_like(self.pieces[0].node, weight)
        self.pieces[0].storage = tracer.storage_of(self._tensor)

    def rewind(self) -> None:
        self._weight.grad = self._tensor
        self._tracer.gradients.set_presence(self._tensor, presence.choice(self.pieces[1].node, True, False))

    def read(self) -> dict[StateInput, Node | None]:
        graph, gradient = self._tracer.graph, self._weight.grad
        exists, zeros = self._tracer.gradients.presence(gradient), graph.full(0, self.pieces[0].node.meta)
        flag = presence.node_of(graph, exists)
        value = zeros if gradient is None else self._tracer.node(gradient)
        value = value if isinstance(exists, bool) else graph.select(flag, value, zeros)
        return dict(zip(self.pieces, (value, flag), strict=True))
