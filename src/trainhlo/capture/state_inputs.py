"""The state during tracing: what each place holds when a call begins, and what a call leaves there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import Untraceable
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.real_tensors import identity, unusable
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager import naming
from trainhlo.eager.step_function import Step


@dataclass(eq=False)
class Variable:
    """One piece of state, under all its names."""

    entries: list[naming.Entry]
    node: Node
    initial: torch.Tensor | None  # None for a slot that the first call creates
    storage: Storage | None = None  # None for a Python number
    known: float | None = None

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def kind(self) -> str:
        return self.entries[0].kind


class Variables:
    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer = step, tracer
        self._all: list[Variable] = []
        self._tensors: dict[naming.Entry, torch.Tensor] = {}  # what each place holds when a call begins
        self.constants: dict[str, Any] = {}  # numbers that are not state, unless the first call changes them
        entries = sorted(naming.entries(step.objects).values(), key=lambda entry: entry.kind == "attribute")
        self._is_wide = any(entry.get().dtype is torch.float64 for entry in entries if entry.kind == "tensor")
        by_identity: dict[Any, Variable] = {}
        for entry in filter(self._is_state, entries):
            value = entry.get()
            if isinstance(value, torch.Tensor):
                self._tensors[entry] = value
            key = identity(value) if isinstance(value, torch.Tensor) else _place(entry)
            if key not in by_identity:
                by_identity[key] = self._declare(entry)
            by_identity[key].entries.append(entry)
        self._all = list(by_identity.values())

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._all)

    def _is_state(self, entry: naming.Entry) -> bool:
        value = entry.get()
        if not isinstance(value, torch.Tensor):
            if not naming.can_vary(entry):
                self.constants[entry.name] = value
            return naming.can_vary(entry)
        problem = unusable(value)
        if problem and entry.kind != "attribute" and not self._step.is_optional(entry.name):
            raise Untraceable(f"{entry.name} is {problem[0]}", problem[1])
        return not problem

    def _declare(self, entry: naming.Entry) -> Variable:
        value, initial = entry.get(), naming.as_tensor(entry, self._is_wide)
        if isinstance(value, torch.Tensor):
            twin = self._tracer.twin(value)
            return Variable([], twin.start, initial, twin.storage)
        node = self._tracer.graph.input(entry.name, Meta.of(initial))
        self._tracer.pinnable[node] = initial
        return Variable([], node, initial, known=float(value) if entry.kind == "hyper" else None)

    def adopt_new_slots(self) -> None:
        """What the first call has added to the optimizers is state from the second on."""
        tracer = self._tracer
        named = {entry.name for variable in self for entry in variable.entries}
        by_place: dict[Any, Variable] = {}
        for name, entry in naming.entries(self._step.objects).items():
            value = entry.get()
            unchanged = type(value) in (int, float) and name in self.constants and value == self.constants[name]
            if name in named or entry.kind not in ("slot", "hyper") or unchanged:
                continue
            if _place(entry) not in by_place:
                variable = by_place[_place(entry)] = Variable(
                    [], tracer.graph.input(name, self.node_of(value).meta), None
                )
                if isinstance(value, torch.Tensor):
                    self._tensors[entry] = tracer.tensor_like(variable.node, value)
                    variable.storage = tracer.storage_of(self._tensors[entry])
            variable = by_place[_place(entry)]
            variable.entries.append(entry)
            if variable.storage is not None:
                self._tensors[entry] = self._tensors[variable.entries[0]]
        self._all += by_place.values()

    def lasting_storages(self) -> dict[Storage, Node]:
        """Those that `rewind` resets, and to what. Any other is left over from an earlier call."""
        twins = (twin for twin in self._tracer.twins.values() if not self._tracer.is_gradient(twin))
        return {twin.storage: twin.start for twin in twins} | {each.storage: each.node for each in self if each.storage}

    def rewind(self) -> None:
        """Puts the state back to what a call starts from. The rest of Python's state stays as the last call left it."""
        self._tracer.forget_rebinding()
        for storage, node in self.lasting_storages().items():
            storage.reset(node)
        current = naming.entries(self._step.objects)
        for variable in self:
            for entry in variable.entries:
                start = (
                    self._tensors[entry] if variable.storage else Number(self._tracer, variable.node, variable.known)
                )
                current.get(entry.name, entry).set(start)

    def node_of(self, value: Any, dtype: torch.dtype | None = None) -> Node:
        graph = self._tracer.graph
        if isinstance(value, torch.Tensor):
            return self._tracer.node(value)
        if type(value) is Number:
            return graph.cast(value.node, dtype or value.dtype)
        real = torch.float64 if self._is_wide else torch.float32
        return graph.full(value, Meta((), dtype or (real if isinstance(value, float) else torch.int64)))

    def read(self) -> tuple[dict[Variable, Node | None], dict[Variable, Storage]]:
        """Each variable's value now, or None if it is gone or has another type; and the storage that holds it."""
        current = naming.entries(self._step.objects)
        finals: dict[Variable, Node | None] = {}
        storages: dict[Variable, Storage] = {}
        for variable in self:
            values = [current[entry.name].get() if entry.name in current else None for entry in variable.entries]
            dtype = variable.node.meta.dtype
            if variable.storage is None and not dtype.is_floating_point and isinstance(values[0], float):
                raise Untraceable(f"{variable.name} starts as an int and becomes a float", "Start it as a float: 0.0.")
            nodes = [None if value is None else self.node_of(value, dtype) for value in values]
            parted = [entry for entry, node in zip(variable.entries, nodes, strict=True) if node is not nodes[0]]
            if any(entry.kind != "attribute" for entry in parted):
                raise Untraceable(
                    f"{variable.name} is tied to {parted[0].name}, and the step unties them", "Update it in place."
                )
            # An attribute that has gone its own way is ordinary Python state from here on.
            variable.entries = [entry for entry in variable.entries if entry not in parted]
            finals[variable] = nodes[0] if nodes[0] is not None and nodes[0].meta == variable.node.meta else None
            if isinstance(values[0], torch.Tensor) and variable.storage is not None:
                storages[variable] = self._tracer.storage_of(values[0])
        return finals, storages

    def labels(self) -> dict[Node, str]:
        """The last part of the name of each slot, and then of each hyper-parameter."""
        entries = {each.node: each.entries[0] for kind in ("slot", "hyper") for each in self if each.kind == kind}
        return {
            node: str(entry.key) if entry.position is None else f"{entry.key}.{entry.position}"
            for node, entry in entries.items()
        }


def _place(entry: naming.Entry) -> Any:
    return id(entry.holder), entry.key, entry.position
