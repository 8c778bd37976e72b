"""Finds where a step's state lives in the user's objects, and what a call returns. A plain export needs neither."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.state_names import HYPER_PARAMETER, SLOT
from trainhlo.aten.program import Program
from trainhlo.capture.feature import Feature
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.session import Session
from trainhlo.jitting.effects import Activations, Effects, Write
from trainhlo.jitting.routes import Route, spot
from trainhlo.objects.entries import Entry
from trainhlo.objects.place import Place
from trainhlo.objects.tensors import identity
from trainhlo.objects.walk import Walk


class FindHomes(Feature):
    """Adds the state and the outputs to `effects`.

    Attributes:
        first: A walk from before the first call.
        now: One from after the latest, with the state rewound.
        state_at: The names of the state in that, by `spot`.
    """

    def __init__(self, session: Session, effects: Effects) -> None:
        self._session, self._step, self._effects = session, session.step, effects
        self.first = self.now = self._step.walk_from(self._step.roots())
        # Slots may be gone after a call. A number cannot be found yet, since other places may hold the same object.
        self._find_state([piece for piece in session.state if piece.entry.kind == SLOT and piece.storage])

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        self._before = {name: entry.get() for name, entry in self._step.entries().items()}
        yield

    def after_call(self, outputs: Any) -> None:
        before, self._before, entries, attempts = self._before, {}, self._step.entries(), self._step.attempts
        after = {name: entry.get() for name, entry in entries.items()}
        rebound = [
            name for name in before.keys() & after if entries[name].is_attribute and after[name] is not before[name]
        ]
        attempts.learn(
            attempts.memory(Activations), *rebound, reason=f"a call replaces {', '.join(sorted(rebound)[:3])}"
        )
        self._note_writes(before, after)
        values: list[Any] = []
        tree.map_leaves(values.append, outputs, others_too=True)
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                is_tracked = self._effects.tensors.get(position, (None, False))[1] or value.requires_grad
                self._effects.tensors[position] = value.device, is_tracked

    def _note_writes(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        writes, stand_ins = self._effects.writes, self._session.tracer.real_tensors.stand_ins.values()
        with_new_data = {id(stand_in.real) for stand_in in stand_ins if stand_in.rebound_at}
        for name in before | after:
            old, new = before.get(name), after.get(name)
            if old is None and isinstance(new, torch.Tensor):
                layout = torch.empty_strided(new.shape, new.stride(), dtype=new.dtype, device="meta")
                self._effects.layouts[name] = layout, new.device
            elif isinstance(old, torch.Tensor) and new is not old:
                writes[name] = Write.NEW_TENSOR
            elif id(old) in with_new_data:
                writes.setdefault(name, Write.NEW_DATA)

    def after_rewind(self, walk: Walk) -> None:
        self.now = self._step.walk_from(self._step.roots())
        self._find_state(self._session.state)

    def _find_state(self, pieces: Iterable[StateInput]) -> None:
        by_value: dict[int, list[Place]] = {}
        for place in self.now.places.values():
            by_value.setdefault(id(place.value), []).append(place)
        self.state_at, current = dict[Any, str](), self._step.entries()
        for piece in pieces:
            for entry in (current[entry.name] for entry in piece.entries if entry.name in current):
                if getattr(entry, "is_gradient", False):
                    continue
                for place in self._places_of(entry, by_value.get(id(entry.get()), [])):
                    self.state_at[spot(place)], homes = piece.name, self._effects.homes.setdefault(piece.name, [])
                    homes += [route] if (route := Route.to(place, self.now.place_of)) not in homes else []
                if piece.storage is None:
                    types = {int, float} if entry.kind == HYPER_PARAMETER else getattr(entry, "number_types", set())
                    self._effects.number_types[piece.name] = types

    def _places_of(self, entry: Entry, candidates: list[Place]) -> list[Place]:
        """Choose an entry's own place among those that hold its value."""
        if entry.place.holder is self._step.objects:
            return ([place for place in candidates if place.parent] or candidates)[:1]
        key = entry.place.key if entry.place.is_item else entry.place.label
        named = [place for place in candidates if (place.key if place.is_item else place.label) in (key, str(key))]
        is_in_module = not entry.is_variable and isinstance(entry.place.holder, dict)
        exact = [place for place in named if is_in_module and spot(place) == entry.place.location()]
        return (exact or named or candidates)[:1]

    def finish(self, program: Program, constants: Any) -> Program:
        """Add the tensors that the step only reads, and those whose values the program has frozen."""
        effects, tracer = self._effects, self._session.tracer
        names = dict(zip(program.function.parameters, program.state, strict=False))
        places: dict[Any, list[Place]] = {}
        for place in self.first.places.values():
            if isinstance(place.value, torch.Tensor):
                places.setdefault(identity(place.value), []).append(place)
        for stand_in in tracer.real_tensors.lasting():
            found = places.get(identity(stand_in.real), [])
            routes = [Route.to(place, self.first.place_of) for place in found]
            if stand_in.start in tracer.assumptions.pinned or stand_in.start.is_constant:
                effects.pinned += routes
            elif (name := names.get(stand_in.start)) and name not in effects.homes:
                effects.homes[name] = [route for route, place in zip(routes, found, strict=True) if not place.is_hidden]
        for piece in self._session.state:
            if piece.node in tracer.assumptions.pinned and piece.name in program.state:
                effects.pinned += effects.homes[piece.name]
        effects.read, effects.written = program.read(), program.written()
        effects.has_branches = bool(program.conditions)
        assumed = {*tracer.assumptions.pinned, *tracer.assumptions.nonzero}
        effects.unread = {x.name for x in self._session.state if not x.storage and x.node not in assumed} - effects.read
        effects.outputs, effects.errors = program.outputs, program.errors
        effects.lazy = {piece.name for piece in self._session.state if piece.initial is None}
        return program
