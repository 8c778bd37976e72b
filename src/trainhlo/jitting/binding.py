"""Takes a program's state from the user's objects before a call, and gives them its new values afterwards."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import TensorSpec
from trainhlo.artifact.state_names import EXISTS, FLAG, KEY, STEPPED
from trainhlo.errors import ExportError
from trainhlo.jitting import transfers
from trainhlo.jitting.effects import Write
from trainhlo.jitting.program import LoopProgram
from trainhlo.jitting.routes import getter, shortened
from trainhlo.jitting.survey import Survey
from trainhlo.objects import away
from trainhlo.objects.entries import is_number
from trainhlo.objects.place import UNSET, Place
from trainhlo.objects.summaries import is_plain


@dataclass(eq=False)
class Piece:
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
        return isinstance(value, torch.Tensor) and self.spec.matches(value)


class Bound(NamedTuple):
    """The arguments of one call, and where its results belong."""

    arrays: list[Any]
    trips: list[tuple[int, away.Trip]]
    at_home: list[tuple[int, torch.Tensor]]  # and written


class Binding:
    """The pieces of one program's state, in the objects of one survey.

    Attributes:
        pieces: All of them, by name.
        absent: Those that do not exist yet, such as an optimizer's slots before its first step.
    """

    def __init__(self, program: LoopProgram, survey: Survey) -> None:
        self._program, effects, specs = program, program.effects, program.signature.state
        self._positions = {spec.name: position for position, spec in enumerate(specs)}
        self.pieces: dict[str, Piece] = {}
        self._tensors: list[Piece] = []
        self.numbers: list[Piece] = []
        self._gradients: list[Piece] = []
        self.absent: dict[str, Piece] = {}
        for position, spec in enumerate(specs):
            if spec.kind not in (FLAG, KEY):
                self._add(position, spec, survey)
        self._flags = {position: self._flag(spec) for position, spec in enumerate(specs) if spec.kind == FLAG}
        self._keys = [position for position, spec in enumerate(specs) if spec.kind == KEY]
        # The loop may keep a dict that the step replaces, so the state in it is changed in a copy.
        homes = (survey.followed[route] for spec in specs for route in effects.homes.get(spec.name, ()))
        holders = {x.path: x for home in homes for x in reversed([*home.lineage()][1:]) if survey.may_change(x)}
        self._renewed = [
            shortened(x, survey.may_change)
            for x in holders.values()
            if not isinstance(x.value, (tuple, torch.Tensor)) and not is_plain(x.value)
        ]

    def _add(self, position: int, spec: TensorSpec, survey: Survey) -> None:
        effects, name = self._program.effects, spec.name
        if not (found := [survey.followed[route] for route in effects.homes.get(name, ())]):
            raise ExportError(
                f"the step uses {name}, and jit finds no variable or attribute that holds it: name it in state="
            )
        places = [shortened(place, survey.may_change) for place in found]
        piece = Piece(
            position, spec, places, getter(places[0]), name in effects.written, effects.writes.get(name, Write.IN_PLACE)
        )
        self.pieces[name] = piece
        if name in effects.gradients:
            self._gradients.append(piece)
        elif not piece.is_in(found[0].value, name in effects.number_types):
            self.absent[name] = piece
        elif name in effects.number_types:
            self.numbers.append(piece)
        else:
            piece.tensor = None if survey.may_change(found[0]) else found[0].value
            self._tensors.append(piece)

    def _flag(self, spec: TensorSpec) -> bool:
        subject, _, suffix = spec.name.rpartition(".")
        if suffix == STEPPED:
            return not any(piece.spec.owner == spec.owner for piece in self.absent.values())
        return suffix != EXISTS or subject not in self.absent

    def bind(self, arguments: list[torch.Tensor]) -> Bound:
        """Return the state's arrays. The batch's `arguments` may not share memory with what the call writes."""
        program = self._program
        arrays: list[Any] = [None] * len(self._positions)
        bound, host, at_home = Bound(arrays, [], []), program.host, list[tuple[Piece, torch.Tensor]]()
        for place in self._renewed:
            place.set(copy.copy(place.get()))
        for position, value in self._flags.items():
            arrays[position] = np.array(value)
        for name, piece in self.absent.items():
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
        for piece in self.numbers:
            if (number := piece.get()) is not piece.number or piece.array is None:
                piece.number, piece.array = number, np.array(number, piece.spec.dtype)
            arrays[piece.position], piece.array = piece.array, None  # the runtime may use it up
        for position in self._keys:
            arrays[position] = torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)
        return bound

    def _stand_in(self, name: str) -> np.ndarray:
        spec, initial = self.pieces[name].spec, self._program.initial.get(name)
        is_zeros = initial is None or not initial.any()
        return np.zeros(spec.shape, spec.dtype) if is_zeros else np.array(initial, order="C")

    def _present_gradients(self, arrays: list[Any]) -> list[Piece]:
        present = []
        for piece in self._gradients:
            gradient = piece.places[0].get()
            if (flag := self._positions.get(f"{piece.spec.name}.{EXISTS}")) is not None:
                arrays[flag] = np.array(gradient is not None)
            if gradient is None or type(gradient) is away.Dropped:
                arrays[piece.position] = self._program.spare_gradient(piece.spec)
            else:
                present.append(piece)
        return present

    def _upload(self, at_home: list[tuple[Piece, torch.Tensor]], arguments: list[torch.Tensor], bound: Bound) -> None:
        """Send away each tensor that nobody else holds the memory of, and copy the others."""
        held = [(piece.spec.name, list(map(Place.get, piece.places)), piece.is_written) for piece, _ in at_home]
        transfers.check_apart(held, arguments)
        for piece, tensor in at_home:
            array = bound.arrays[piece.position] = transfers.uploaded(tensor, self._program.executable, piece.position)
            if piece.write is Write.NEW_DATA and not away.can_leave(tensor):
                tensor.data = tensor.data.clone()
            if self._may_leave(piece) and away.can_leave(tensor):
                away.send_away(tensor, trip := away.Trip(array, self._program.host))
                bound.trips.append((piece.position, trip))
            elif piece.is_written:
                bound.at_home.append((piece.position, tensor))

    def _may_leave(self, piece: Piece) -> bool:
        is_gradient = piece.spec.name in self._program.effects.gradients
        return not is_gradient or isinstance(piece.places[0].holder, away.Away)

    def update(self, bound: Bound, results: Sequence[Any]) -> None:
        """Write the results of a call that has succeeded to what is not away."""
        for position, tensor in bound.at_home:
            transfers.copy_back(tensor, results[position])
        for piece in self.numbers:
            piece.array = results[piece.position]
            if piece.is_written and (number := to_numpy(piece.array)) != np.array(piece.number, number.dtype):
                piece.number = number.item()
                for place in piece.places:
                    place.set(piece.number)
        for piece in self._gradients:
            self._leave_gradient(piece, results)

    def has_flag(self, name: str) -> bool:
        return f"{name}.{EXISTS}" in self._positions

    def exists(self, name: str, results: Sequence[Any]) -> bool | None:
        flag = self._positions.get(f"{name}.{EXISTS}")
        return None if flag is None else bool(np.asarray(results[flag]))

    def _leave_gradient(self, piece: Piece, results: Sequence[Any]) -> None:
        place, exists = piece.places[0], self.exists(piece.spec.name, results)
        gradient = place.get()
        if exists is False:
            place.set(None)
        elif piece.is_written and (type(gradient) is away.Dropped or (gradient is None and exists)):
            place.set(gradient := self.new_tensor(piece, results, place.holder, place.holder.device))
        if gradient is not None and (trip := away.trip_of(gradient)):
            self._program.gradients[piece.spec.name] = weakref.ref(gradient), trip

    def new_tensor(self, piece: Piece, results: Sequence[Any], like: torch.Tensor, device: Any) -> torch.Tensor:
        tensor = away.send_away(away.blank(like, device), away.Trip(results[piece.position], self._program.host))
        if not self._may_leave(piece):
            away.bring_home(tensor)
        return tensor
