"""Makes inputs of the gradients that add up over several calls, each with a flag that says whether it is None.

To a traced call such a gradient is always there, with that flag as its presence. The flag stays in the state only if
something depends on it, which is so when a weight may go without a gradient up to its update.

In a job, a step such as `apply` cannot know which gradients there are. Those that come and go together are read by one
flag, or else code that asks for each in turn would have a path for every combination.
"""

from __future__ import annotations

from typing import Any

import torch

from trainhlo.artifact.state_names import BUFFER, EXISTS, FLAG, owner_of
from trainhlo.aten.graph import Meta, Node
from trainhlo.capture import presence
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.lessons import Lessons
from trainhlo.capture.tracer import Tracer
from trainhlo.objects.naming import Entry
from trainhlo.objects.step import Step


class KeptGradient:
    """The `.grad` of one weight, as the two `pieces` of state: its value, which is zeros for None, and its flag."""

    def __init__(self, step: Step, tracer: Tracer, name: str, shared_flags: dict[Any, Node]) -> None:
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
        company = tracer.lessons.gradient_companies.get(name) if step.is_job else name
        self.flag = shared_flags.setdefault((exists, company), self.pieces[1].node)
        self._tensor = tracer.tensor_like(self.pieces[0].node, weight)
        self.pieces[0].storage = tracer.storage_of(self._tensor)

    def rewind(self) -> None:
        self._weight.grad = self._tensor
        self._tracer.gradients.set_presence(self._tensor, presence.choice(self.flag, True, False))

    def read(self) -> dict[StateInput, Node | None]:
        graph, gradient = self._tracer.graph, self._weight.grad
        exists, zeros = self._tracer.gradients.presence(gradient), graph.full(0, self.pieces[0].node.meta)
        flag = presence.node_of(graph, exists)
        value = zeros if gradient is None else self._tracer.node(gradient)
        if not isinstance(exists, bool) and (value, flag) != (self.pieces[0].node, self.flag):
            value = graph.select(flag, value, zeros)
        return dict(zip(self.pieces, (value, self.pieces[1].node if flag is self.flag else flag), strict=True))


def check_companies(
    gradients: list[KeptGradient], states: list[dict[StateInput, Node | None]], lessons: Lessons
) -> None:
    """Trace again, if some call has left only a part of the gradients that share a flag."""
    firsts: dict[Any, str] = {}
    for each in gradients:
        value, own = each.pieces
        history = tuple(None if state[own] is own.node else state[own] for state in states)
        lessons.gradient_companies[value.name] = firsts.setdefault((each.flag, history), value.name)
    if len(firsts) > len({each.flag for each in gradients}):
        lessons.trace_again()
