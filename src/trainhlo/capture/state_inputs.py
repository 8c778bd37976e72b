"""Makes each piece of a step's state an input of the graph, and reads what a traced call leaves in its place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from trainhlo.artifact.state_names import HYPER_PARAMETER, SLOT
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.inputs import StateInput
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager import naming
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import identity, unusable


class StateInputs:
    """The `StateInput`s of one export, in the order of the signature."""

    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer = step, tracer
        self._tensors: dict[naming.Entry, torch.Tensor] = {}  # what each place holds when a call begins
        self.constants: dict[str, Any] = {}  # numbers that are not state, unless the first call changes them
        entries = sorted(naming.entries(step.objects).values(), key=lambda entry: entry.is_attribute)
        weights = (entry for entry in entries if entry.kind not in (SLOT, HYPER_PARAMETER) and not entry.is_attribute)
        self._is_wide = any(entry.get().dtype is torch.float64 for entry in weights)
        by_identity: dict[Any, StateInput] = {}
        for entry in filter(self._is_state, entries):
            value = entry.get()
            if isinstance(value, torch.Tensor):
                self._tensors[entry] = value
            key = identity(value) if isinstance(value, torch.Tensor) else _place(entry)
            if key not in by_identity:
                by_identity[key] = self._declare(entry)
            by_identity[key].entries.append(entry)
        self._all = list(by_identity.values())

    def __iter__(self) -> Iterator[StateInput]:
        return iter(self._all)

    def _is_state(self, entry: naming.Entry) -> bool:
        value = entry.get()
        if not isinstance(value, torch.Tensor):
            if not naming.can_vary(entry):
                self.constants[entry.name] = value
            return naming.can_vary(entry)
        problem = unusable(value)
        if problem and not entry.is_attribute and not self._step.is_optional(entry.name):
            refuse(f"{entry.name} is {problem[0]}", problem[1])
        return not problem

    def _declare(self, entry: naming.Entry) -> StateInput:
        value, initial = entry.get(), naming.as_tensor(entry, self._is_wide)
        if isinstance(value, torch.Tensor):
            stand_in = self._tracer.real_tensors.stand_in(value)
            return StateInput([], stand_in.start, initial, stand_in.storage)
        node = self._tracer.graph.input(entry.name, Meta.of(initial))
        self._tracer.assumptions.declare(node, initial, may_pin=True)
        return StateInput([], node, initial, known=float(value) if entry.kind == HYPER_PARAMETER else None)

    def adopt_new_slots(self) -> None:
        """Make inputs of what the first call has added to the optimizers, for the later calls."""
        tracer = self._tracer
        named = {entry.name for piece in self for entry in piece.entries}
        by_place: dict[Any, StateInput] = {}
        for name, entry in naming.entries(self._step.objects).items():
            value = entry.get()
            unchanged = type(value) in (int, float) and name in self.constants and value == self.constants[name]
            if name in named or entry.kind not in (SLOT, HYPER_PARAMETER) or unchanged:
                continue
            if _place(entry) not in by_place:
                piece = by_place[_place(entry)] = StateInput(
                    [], tracer.graph.input(name, self.node_of(value).meta), None
                )
                tracer.assumptions.declare(
                    piece.node, torch.zeros((), dtype=piece.node.meta.dtype).expand(piece.node.meta.shape)
                )
                if isinstance(value, torch.Tensor):
                    self._tensors[entry] = tracer.tensor_like(piece.node, value)
                    piece.storage = tracer.storage_of(self._tensors[entry])
            piece = by_place[_place(entry)]
            piece.entries.append(entry)
            if piece.storage is not None:
                self._tensors[entry] = self._tensors[piece.entry]
        self._all += by_place.values()

    def lasting_storages(self) -> dict[Storage, Node]:
        """Map each storage that `rewind` resets to its start value. Any other is a call's leftover."""
        return {each.storage: each.start for each in self._tracer.real_tensors.lasting()} | {
            each.storage: each.node for each in self if each.storage
        }

    def rewind(self) -> None:
        """Make the state hold its input nodes again. Python's other objects stay as the last call left them."""
        self._tracer.real_tensors.forget_rebinding()
        for storage, node in self.lasting_storages().items():
            storage.reset(node)
        current = naming.entries(self._step.objects)
        for piece in self:
            for entry in piece.entries:
                start = self._tensors[entry] if piece.storage else Number(self._tracer, piece.node, piece.known)
                current.get(entry.name, entry).set(start)

    def node_of(self, value: Any, dtype: torch.dtype | None = None) -> Node:
        """Return the node for a tensor, a `Number` or a plain number. `dtype` applies to the last two."""
        graph = self._tracer.graph
        if isinstance(value, torch.Tensor):
            return self._tracer.node(value)
        if type(value) is Number:
            return graph.cast(value.node, dtype or value.dtype)
        real = torch.float64 if self._is_wide else torch.float32
        return graph.full(value, Meta((), dtype or (real if isinstance(value, float) else torch.int64)))

    def read(self) -> tuple[dict[StateInput, Node | None], dict[StateInput, Storage]]:
        """Return each piece's present node, or None if it is gone or has another type; and its storage."""
        current = naming.entries(self._step.objects)
        finals: dict[StateInput, Node | None] = {}
        storages: dict[StateInput, Storage] = {}
        for piece in self:
            values = [current[entry.name].get() if entry.name in current else None for entry in piece.entries]
            dtype = piece.node.meta.dtype
            if piece.storage is None and not dtype.is_floating_point and isinstance(values[0], float):
                refuse(f"{piece.name} starts as an int and becomes a float", "Start it as a float: 0.0.")
            nodes = [None if value is None else self.node_of(value, dtype) for value in values]
            parted = [entry for entry, node in zip(piece.entries, nodes, strict=True) if node is not nodes[0]]
            if any(not entry.is_attribute for entry in parted):
                refuse(f"{piece.name} is tied to {parted[0].name}, and the step unties them", "Update it in place.")
            # An attribute that has gone its own way is ordinary Python state from here on.
            piece.entries = [entry for entry in piece.entries if entry not in parted]
            finals[piece] = nodes[0] if nodes[0] is not None and nodes[0].meta == piece.node.meta else None
            if isinstance(values[0], torch.Tensor) and piece.storage is not None:
                storages[piece] = self._tracer.storage_of(values[0])
        return finals, storages

    def labels(self) -> dict[Node, str]:
        """Return short names for the inputs of slots and then of hyper-parameters, such as `exp_avg`."""
        entries = {
            each.node: each.entry for kind in (SLOT, HYPER_PARAMETER) for each in self if each.entry.kind == kind
        }
        return {
            node: str(entry.key) if entry.position is None else f"{entry.key}.{entry.position}"
            for node, entry in entries.items()
        }


def _place(entry: naming.Entry) -> Any:
    return id(entry.holder), entry.key, entry.position
