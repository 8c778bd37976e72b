"""Describes an input of the graph that is state. `capture/state.py` makes these, and the guards read them."""

from dataclasses import dataclass

import torch

from trainhlo.aten.graph import Node
from trainhlo.aten.storage import Storage
from trainhlo.objects.naming import Entry


@dataclass(eq=False)
class StateInput:
    """One tensor or number of the state, with every place that holds it: a tied weight has several."""

    entries: list[Entry]
    node: Node
    initial: torch.Tensor | None  # None for a slot that the first call creates
    storage: Storage | None = None  # None for a Python number
    known: float | None = None  # a hyper-parameter's exact value at export

    @property
    def entry(self) -> Entry:
        """The place that it is named after."""
        return self.entries[0]

    @property
    def name(self) -> str:
        return self.entry.name
