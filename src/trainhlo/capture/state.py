"""Makes each piece of a step's state an input of the graph, and reads what a traced call leaves in its place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from trainhlo.artifact.state_names import HYPER_PARAMETER, SLOT
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.aten.storage import Storage
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.numbers import Number, types_of
from trainhlo.capture.tracer import Tracer
from trainhlo.objects import naming
from trainhlo.objects.entries import NUMBER_DTYPES, Entry, Variable, is_number, number_dtype
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import identity, is_sparse_constant, unusable


@dataclass
class Changing:
    """What earlier attempts have found of the state, by state name."""

    names: set[str] = field(default_factory=set)  # what the step changes, so that it may not be pinned
    wide: set[str] = field(default_factory=set)  # numbers of an optimizer that need float64


class Part(Protocol):
    """Some state that a feature keeps in a way of its own."""

    pieces: list[StateInput]

    def rewind(self) -> None: ...

    def read(self) -> tuple[dict[StateInput, Node | None], dict[StateInput, Storage]]: ...


class StateInputs:
    """The `StateInput`s of one export, in the order of the signature."""

    def __init__(self, step: Step, tracer: Tracer) -> None:
        self._step, self._tracer, self._changing = step, tracer, step.attempts.memory(Changing)
        self._tensors: dict[Entry, torch.Tensor] = {}  # what each place holds when a call begins
        self.constants: dict[str, Any] = {}  # numbers that are not state, unless the first call changes them
        kept = [name for name, variable in step.variables.items() if variable.is_gradient]
        entries = sorted(
            (entry for entry in step.entries().values() if entry.name not in kept), key=lambda entry: entry.is_attribute
        )
        weights = (entry for entry in entries if entry.kind not in (SLOT, HYPER_PARAMETER) and not entry.is_attribute)
        self._is_wide = any(entry.get().dtype is torch.float64 for entry in weights if not entry.is_variable)
        by_identity: dict[Any, StateInput] = {}
        for entry in filter(self._is_state, entries):
            value = entry.get()
            if isinstance(value, torch.Tensor):
                self._tensors[entry] = value
            key = identity(value) if isinstance(value, torch.Tensor) and not _is_rebound(entry) else _place(entry)
            if key not in by_identity:
                by_identity[key] = self._declare(entry)
            by_identity[key].entries.append(entry)
        self._all = list(by_identity.values())
        self.parts: list[Part] = []

    def __iter__(self) -> Iterator[StateInput]:
        return itertools.chain(self._all, *(part.pieces for part in self.parts))

    def _is_state(self, entry: Entry) -> bool:
        value = entry.get()
        if not isinstance(value, torch.Tensor):
            if not (varies := entry.is_variable or naming.can_vary(entry) or entry.name in self._changing.names):
                self.constants[entry.name] = value
            return varies
        if is_sparse_constant(value):
            return False
        problem = unusable(value)
        if problem and not entry.is_attribute and not self._step.is_optional(entry.name):
            refuse(f"{entry.name} is {problem[0]}", problem[1])
        return not problem

    def _declare(self, entry: Entry) -> StateInput:
        tracer, value = self._tracer, entry.get()
        initial = naming.as_tensor(entry, self._is_wide)
        varies = entry.is_variable or entry.name in self._changing.names
        if isinstance(value, torch.Tensor):
            stand_in = tracer.real_tensors.stand_in(value, entry.name if _is_rebound(entry) else None)
            self._tensors[entry] = stand_in.fake if _is_rebound(entry) else value
            if varies:
                tracer.assumptions.never_pin(stand_in.start)
            return StateInput([], stand_in.start, initial, stand_in.storage)
        if entry.name in self._changing.wide:
            initial = torch.tensor(value, dtype=torch.float64)
        node = tracer.graph.input(entry.name, Meta.of(initial))
        tracer.assumptions.declare(node, initial, may_pin=not varies)
        return StateInput(
            [], node, initial, known=float(value) if entry.kind == HYPER_PARAMETER and not varies else None
        )

    def adopt_new_state(self) -> None:
        """Make inputs of the slots and variables that a call has made, for the later calls."""
        tracer = self._tracer
        named = {entry.name for piece in self for entry in piece.entries}
        by_place: dict[Any, StateInput] = {}
        for name, entry in self._step.entries().items():
            value = entry.get()
            unchanged = type(value) in (int, float) and name in self.constants and value == self.constants[name]
            if name in named or not (entry.is_variable or entry.kind in (SLOT, HYPER_PARAMETER)) or unchanged:
                continue
            if _place(entry) not in by_place:
                meta = entry.meta if isinstance(entry, Variable) else self.node_of(value).meta
                meta = Meta((), torch.float64) if name in self._changing.wide else meta
                piece = by_place[_place(entry)] = StateInput([], tracer.graph.input(name, meta), None)
                tracer.assumptions.declare(piece.node, torch.zeros((), dtype=meta.dtype).expand(meta.shape))
                if isinstance(value, torch.Tensor):
                    self._tensors[entry] = tracer.tensor_like(piece.node, value)
                    piece.storage = tracer.storage_of(self._tensors[entry])
            piece = by_place[_place(entry)]
            piece.entries.append(entry)
            if piece.storage is not None:
                self._tensors[entry] = self._tensors[piece.entry]
        self._all += by_place.values()

    def check_fixed(self, changed: Collection[Node]) -> None:
        """Trace again if a value was taken for fixed and is among the `changed` inputs."""
        assumptions = self._tracer.assumptions
        moving = [piece for piece in self if piece.node in changed]
        wrong = [piece for piece in moving if piece.node in assumptions.pinned or piece.node in assumptions.nonzero]
        if self._tracer.paths.seen.has_branches or self._step.variables or self._step.follows_loop:
            wrong += [piece for piece in moving if piece.name in self.constants]  # no flag could say when it starts
        # A scheduler computes each learning rate from the last, and float32 would drift.
        rates = [p for p in moving if self._step.variables and p.known is not None and p.entry.kind == HYPER_PARAMETER]
        self._changing.wide |= {piece.name for piece in rates}
        names = [entry.name for piece in wrong + rates for entry in piece.entries]
        self._step.attempts.learn(self._changing.names, *names, reason=f"the step changes {', '.join(names[:3])}")

    def lasting_storages(self) -> dict[Storage, Node]:
        """Map each storage that `rewind` resets to its start value. Any other is a call's leftover."""
        return {stand_in.storage: stand_in.start for stand_in in self._tracer.real_tensors.lasting()} | {
            piece.storage: piece.node for piece in self if piece.storage
        }

    def rewind(self, present: Collection[StateInput]) -> None:
        """Make the state that exists hold its input nodes again. Python's other objects stay as they are."""
        self._tracer.real_tensors.forget_rebinding()
        for storage, node in self.lasting_storages().items():
            storage.reset(node)
        current = self._step.entries()
        for part in self.parts:
            part.rewind()
        for piece in (piece for piece in self._all if piece in present):
            for entry in piece.entries:
                current.get(entry.name, entry).place.set(self._start(piece, entry))

    def _start(self, piece: StateInput, entry: Entry) -> Any:
        if piece.storage is None:
            number = Number(self._tracer, piece.node, piece.known, is_double=entry.is_variable)
            number.may_be(*getattr(entry, "number_types", ()))
            return number
        if not (isinstance(entry, Variable) and entry.has_history):
            return self._tensors[entry]
        with torch.enable_grad():
            make = functools.partial(self._tracer.tensor_like, piece.node, self._tensors[entry])
            tensor = _EarlierCall.apply(make, piece.name, torch.zeros((), requires_grad=True))
        piece.storage = self._tracer.storage_of(tensor)
        return tensor

    def node_of(self, value: Any, dtype: torch.dtype | None = None) -> Node:
        """Return the node for a tensor, a `Number` or a plain number. `dtype` applies to the last two."""
        graph = self._tracer.graph
        if isinstance(value, torch.Tensor):
            return self._tracer.node(value)
        if type(value) is Number:
            return graph.cast(value.node, dtype or value.dtype)
        real = torch.float64 if self._is_wide else torch.float32
        return graph.full(value, Meta((), dtype or (real if isinstance(value, float) else torch.int64)))

    def read(self, present: Collection[StateInput]) -> tuple[dict[StateInput, Node | None], dict[StateInput, Storage]]:
        """Return the node of each piece that exists, or None if it has another type; and its storage.

        `present` has those that existed when the call began.
        """
        self.adopt_new_state()
        current = self._step.entries()
        finals: dict[StateInput, Node | None] = {}
        storages: dict[StateInput, Storage] = {}
        for nodes_of_part, storages_of_part in (part.read() for part in self.parts):
            finals |= nodes_of_part
            storages |= storages_of_part
        for piece in self._all:
            values = [current[entry.name].get() if entry.name in current else None for entry in piece.entries]
            dtype = piece.node.meta.dtype
            is_untouched = type(values[0]) in (int, float) and values[0] == self.constants.get(piece.name)
            if all(value is None for value in values) or (is_untouched and piece not in present):
                continue
            if piece.storage is None and is_number(values[0]):
                self._make_room(piece, number_dtype(values[0]))
                if isinstance(piece.entry, Variable):
                    types = types_of(values[0]) | types_of(self._start(piece, piece.entry))
                    self._learn_types(piece.entry, types)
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

    def _make_room(self, piece: StateInput, dtype: torch.dtype) -> None:
        """Trace again with a wider dtype, if a number that began as an int has become a float, or a bool an int."""
        present_dtype, reason = piece.node.meta.dtype, f"{piece.name} needs the dtype {dtype}"
        if not present_dtype.is_floating_point and NUMBER_DTYPES.index(dtype) > NUMBER_DTYPES.index(present_dtype):
            if not isinstance(piece.entry, Variable):
                return self._step.attempts.learn(
                    self._changing.wide, *(entry.name for entry in piece.entries), reason=reason
                )
            piece.entry.meta = Meta((), dtype)
            self._step.attempts.trace_again(reason)

    def _learn_types(self, variable: Variable, types: set[type]) -> None:
        """Trace again if a variable holds a type of number in some calls that it was not known to hold."""
        if len(types) > 1:
            self._step.attempts.learn(variable.number_types, *types, reason=f"{variable.name} changes its type")

    def labels(self) -> dict[Node, str]:
        """Return short names for the inputs of slots and then of hyper-parameters, such as `exp_avg`."""
        entries = {
            piece.node: piece.entry for kind in (SLOT, HYPER_PARAMETER) for piece in self if piece.entry.kind == kind
        }
        return {
            node: str(entry.key) if entry.position is None else f"{entry.key}.{entry.position}"
            for node, entry in entries.items()
        }


class _EarlierCall(torch.autograd.Function):
    """Stands for the graph of the previous call, on which a variable that was not detached still hangs."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], torch.Tensor], name: str, _: torch.Tensor) -> torch.Tensor:
        ctx.variable_name = name
        return make()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        name = ctx.variable_name
        refuse(f"the step differentiates through {name}, back into the previous call", f"Use {name}.detach().")


def _is_rebound(entry: Entry) -> bool:
    return isinstance(entry, Variable) and entry.is_rebound


def _place(entry: Entry) -> Any:
    return (
        id(entry)
        if entry.is_variable
        else (
            id(next(ancestor for ancestor in entry.place.lineage() if not ancestor.parent).value),
            entry.key,
            entry.position,
        )
    )
