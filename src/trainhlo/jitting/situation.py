"""Runs a program on the user's objects: takes the state from them, and writes its results back."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.artifact.arrays import dtype_name, to_numpy
from trainhlo.artifact.signature import Edited, TensorSpec
from trainhlo.artifact.state_names import EXISTS, FLAG, KEY, SLOT, STEPPED
from trainhlo.errors import ExportError
from trainhlo.jitting import transfers
from trainhlo.jitting.calls import Batch
from trainhlo.jitting.effects import Assignment, Write
from trainhlo.jitting.guard import Guard
from trainhlo.jitting.program import LoopProgram
from trainhlo.jitting.routes import getter, shortened
from trainhlo.jitting.skeletons import Output, State, build, is_there, state_names
from trainhlo.jitting.survey import Survey
from trainhlo.objects import away
from trainhlo.objects.entries import is_number
from trainhlo.objects.place import UNSET, Place
from trainhlo.objects.summaries import is_plain
from trainhlo.run.edits import planned
from trainhlo.run.protocol import check_results


@dataclass(eq=False)
class _Piece:
    """One tensor or number of the state, with the places that hold it."""

    position: int
    spec: TensorSpec
    places: list[Place]
    get: Callable[[], Any]  # the value in the first
    is_written: bool
    write: Write
    tensor: Any = None  # if it stays the same from call to call
    number: Any = UNSET  # the one that `array` was made of
    array: Any = None

    def is_in(self, value: Any, is_a_number: bool) -> bool:
        if is_a_number:
            return is_number(value)
        return isinstance(value, torch.Tensor) and (tuple(value.shape), dtype_name(value)) == (
            self.spec.shape,
            self.spec.dtype,
        )


class _Bound(NamedTuple):
    """The arguments of one call, and where its results belong."""

    arrays: list[Any]
    trips: list[tuple[int, away.Trip]]
    at_home: list[tuple[int, torch.Tensor]]  # and written


class Situation:
    """A program, bound to the objects of one survey for as long as `guard` holds. Turn function modes off for it."""

    def __init__(self, program: LoopProgram, survey: Survey) -> None:
        self.program, self.guard, self.facts = program, Guard(survey), survey.facts
        self.is_settled = False  # whether a call is known to leave the guard holding
        effects, specs = program.effects, program.signature.state
        self._positions = {spec.name: position for position, spec in enumerate(specs)}
        self._pieces: dict[str, _Piece] = {}
        self._tensors: list[_Piece] = []
        self._numbers: list[_Piece] = []
        self._gradients: list[_Piece] = []
        self._absent: dict[str, _Piece] = {}
        for position, spec in enumerate(specs):
            if spec.kind not in (FLAG, KEY):
                self._add(position, spec, survey)
        self._flags = {position: self._flag(spec) for position, spec in enumerate(specs) if spec.kind == FLAG}
        self._keys = [position for position, spec in enumerate(specs) if spec.kind == KEY]
        self._to_drop = [
            place.holder
            for place in map(survey.followed.__getitem__, effects.dropped)
            if type(place.value) is not away.Dropped
        ]
        self._assignments = [
            (shortened(survey.followed[route], survey.may_change), assignment)
            for route, assignment in effects.assignments.items()
            if not self._is_done(assignment, survey.followed[route].value)
        ]
        # The loop may keep a dict that the step replaces, so the state in it is changed in a copy.
        homes = (survey.followed[route] for spec in specs for route in effects.homes.get(spec.name, ()))
        holders = {x.path: x for home in homes for x in reversed([*home.lineage()][1:]) if survey.may_change(x)}
        self._renewed = [
            shortened(x, survey.may_change)
            for x in holders.values()
            if not isinstance(x.value, (tuple, torch.Tensor)) and not is_plain(x.value)
        ]
        self._changes_objects = bool(self._assignments or self._to_drop) or any(x.is_written for x in self._numbers)

    def _add(self, position: int, spec: TensorSpec, survey: Survey) -> None:
        effects, name = self.program.effects, spec.name
        if not (found := [survey.followed[route] for route in effects.homes.get(name, ())]):
            raise ExportError(
                f"the step uses {name}, and jit finds no variable or attribute that holds it: name it in state="
            )
        places = [shortened(place, survey.may_change) for place in found]
        piece = _Piece(
            position, spec, places, getter(places[0]), name in effects.written, effects.writes.get(name, Write.IN_PLACE)
        )
        self._pieces[name] = piece
        if name in effects.gradients:
            self._gradients.append(piece)
        elif not piece.is_in(found[0].value, name in effects.number_types):
            self._absent[name] = piece
        elif name in effects.number_types:
            self._numbers.append(piece)
        else:
            piece.tensor = None if survey.may_change(found[0]) else found[0].value
            self._tensors.append(piece)

    def _flag(self, spec: TensorSpec) -> bool:
        subject, _, suffix = spec.name.rpartition(".")
        if suffix == STEPPED:
            return not any(piece.spec.owner == spec.owner for piece in self._absent.values())
        return suffix != EXISTS or subject not in self._absent

    def _is_done(self, assignment: Assignment, value: Any) -> bool:
        """Return whether an assignment would change nothing in any call."""
        skeleton = assignment.present or assignment.absent
        names = [name for name in state_names(skeleton) if name in self._pieces] if skeleton else []
        may_come_or_go = any(name in self._absent or f"{name}.{EXISTS}" in self._positions for name in names)
        return skeleton is None or (not may_come_or_go and is_there(skeleton, value))

    def run(self, batch: Batch, tensors: list[torch.Tensor]) -> Any:
        """Take one step, and return what the step function would."""
        program, signature = self.program, self.program.signature
        edits = planned(signature, batch) if "edits" in signature.nesting else []
        if edits:
            signature.flatten_inputs(*signature.unflatten_inputs(tensors))  # refuses overlapping arguments
        inputs = [transfers.copied(tensor) for tensor in tensors]
        bound = self._bind(tensors)
        results = program.executable(*bound.arrays, *inputs)
        return self.write_back(bound, results, edits)

    def _bind(self, arguments: list[torch.Tensor]) -> _Bound:
        program = self.program
        arrays: list[Any] = [None] * len(self._positions)
        bound, host, at_home = _Bound(arrays, [], []), program.host, list[tuple[_Piece, torch.Tensor]]()
        for place in self._renewed:
            place.set(copy.copy(place.get()))
        for position, value in self._flags.items():
            arrays[position] = np.array(value)
        for name, piece in self._absent.items():
            arrays[piece.position] = self._stand_in(name)
        for piece in (*self._tensors, *self._present_gradients(arrays)):
            if piece.write is Write.NEW_TENSOR:
                transfers.renew(piece.places)
            tensor = piece.get() if piece.tensor is None else piece.tensor
            if (trip := away.trip_of(tensor)) and trip.host is host:
                arrays[piece.position] = trip.array
                bound.trips.append((piece.position, trip))
            else:
                at_home.append((piece, tensor))
        if at_home:
            self._upload(at_home, arguments, bound)
        for piece in self._numbers:
            if (number := piece.get()) is not piece.number or piece.array is None:
                piece.number, piece.array = number, np.array(number, piece.spec.dtype)
            arrays[piece.position], piece.array = piece.array, None  # the runtime may use it up
        for position in self._keys:
            arrays[position] = torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)
        return bound

    def _stand_in(self, name: str) -> np.ndarray:
        spec, initial = self._pieces[name].spec, self.program.initial.get(name)
        return (
            np.array(initial, order="C") if initial is not None and initial.any() else np.zeros(spec.shape, spec.dtype)
        )

    def _present_gradients(self, arrays: list[Any]) -> list[_Piece]:
        present = []
        for piece in self._gradients:
            gradient = piece.places[0].get()
            if (flag := self._positions.get(f"{piece.spec.name}.{EXISTS}")) is not None:
                arrays[flag] = np.array(gradient is not None)
            if gradient is None or type(gradient) is away.Dropped:
                arrays[piece.position] = self.program.spare_gradient(piece.spec)
            else:
                present.append(piece)
        return present

    def _upload(self, at_home: list[tuple[_Piece, torch.Tensor]], arguments: list[torch.Tensor], bound: _Bound) -> None:
        """Send away each tensor that nobody else holds the memory of, and copy the others."""
        held = [
            (x.spec.name, list({id(t): t for t in map(Place.get, x.places)}.values()), x.is_written) for x, _ in at_home
        ]
        transfers.check_apart(held, arguments)
        for piece, tensor in at_home:
            array = bound.arrays[piece.position] = transfers.uploaded(tensor, self.program.executable, piece.position)
            if piece.write is Write.NEW_DATA and not away.can_leave(tensor):
                tensor.data = tensor.data.clone()
            if self._may_leave(piece) and away.can_leave(tensor):
                away.send_away(tensor, trip := away.Trip(array, self.program.host))
                bound.trips.append((piece.position, trip))
            elif piece.is_written:
                bound.at_home.append((piece.position, tensor))

    def _may_leave(self, piece: _Piece) -> bool:
        is_gradient = piece.spec.name in self.program.effects.gradients
        return not is_gradient or isinstance(piece.places[0].holder, away.Away)

    def write_back(self, bound: _Bound, results: Sequence[Any], edits: list[Any]) -> Any:
        """Give the objects a call's results. Ctrl-C waits for a function of this name."""
        program, signature = self.program, self.program.signature
        if not self.is_settled:
            check_results(results, signature.results)
        for position, trip in bound.trips:
            trip.array = results[position]
        if signature.checks and (failed := int(np.asarray(results[-1]))):
            raise program.failure(failed)
        for position, tensor in bound.at_home:
            transfers.copy_back(tensor, results[position])
        for piece in self._numbers:
            piece.array = results[piece.position]
            if piece.is_written and (number := to_numpy(piece.array)) != np.array(piece.number, number.dtype):
                piece.number = number.item()
                for place in piece.places:
                    place.set(piece.number)
        for piece in self._gradients:
            self._leave_gradient(piece, results)
        for weight in self._to_drop:
            away.drop_gradient(weight)
        returned = program.nested(iter(results[len(signature.state) :]))
        if isinstance(returned, Edited):
            for edit, (*_, value) in zip(edits, returned.edits, strict=True):
                edit(value)
            returned = returned.outputs
        if self._assignments:
            self._assign(results, returned[1])
        return returned[0]

    def may_have_changed(self) -> bool:
        """Return whether the last call may have changed the facts."""
        was_settled, self.is_settled = self.is_settled, True
        return self._changes_objects or not was_settled

    def _exists(self, name: str, results: Sequence[Any]) -> bool | None:
        flag = self._positions.get(f"{name}.{EXISTS}")
        return None if flag is None else bool(np.asarray(results[flag]))

    def _leave_gradient(self, piece: _Piece, results: Sequence[Any]) -> None:
        place, exists = piece.places[0], self._exists(piece.spec.name, results)
        gradient = place.get()
        if exists is False:
            place.set(None)
        elif piece.is_written and (type(gradient) is away.Dropped or (gradient is None and exists)):
            place.set(gradient := self._new_tensor(piece, results, place.holder, place.holder.device))
        if gradient is not None and (trip := away.trip_of(gradient)):
            self.program.gradients[piece.spec.name] = weakref.ref(gradient), trip

    def _new_tensor(self, piece: _Piece, results: Sequence[Any], like: torch.Tensor, device: Any) -> torch.Tensor:
        tensor = away.send_away(away.blank(like, device), away.Trip(results[piece.position], self.program.host))
        if not self._may_leave(piece):
            away.bring_home(tensor)
        return tensor

    def _assign(self, results: Sequence[Any], reported: dict[str, Any]) -> None:
        effects, made = self.program.effects, dict[str, Any]()

        def leaf(node: State | Output) -> Any:
            if isinstance(node, Output):
                return reported[node.name]
            if node.name not in self._absent:
                return kept[node.name]
            if node.name not in made:
                piece = self._absent[node.name]
                is_a_number = node.name in effects.number_types
                made[node.name] = (
                    to_numpy(results[piece.position]).item()
                    if is_a_number
                    else self._new_tensor(piece, results, *effects.layouts[node.name])
                )
            return made[node.name]

        skeletons = [
            x.present if x.present and self._have_come(state_names(x.present), results) else x.absent
            for _, x in self._assignments
        ]
        names = {name for skeleton in skeletons if skeleton for name in state_names(skeleton)} - self._absent.keys()
        kept = {name: effects.homes[name][0].follow(self.program.reach.contents).value for name in names}
        for (place, _), skeleton in zip(self._assignments, skeletons, strict=True):
            if skeleton is not None and (new := build(skeleton, old := place.get(), leaf)) is not old:
                place.set(new)

    def _have_come(self, names: list[str], results: Sequence[Any]) -> bool:
        """Return whether some state exists after a call. Slots without flags do, once an update has changed any."""
        if False in (flags := [self._exists(name, results) for name in names]):
            return False
        new = [self._absent.get(name) for name in names]
        if any(flags) or not all(piece and piece.spec.kind == SLOT for piece in new):
            return True
        by_size = sorted(filter(None, new), key=lambda piece: piece.spec.nbytes)
        if by_size[0].spec.shape and not self.program.effects.has_branches:  # a momentum of zeros is one too
            return True
        return any((to_numpy(results[x.position]) != self.program.initial[x.spec.name]).any() for x in by_size)
