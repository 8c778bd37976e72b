"""Refuses writes that the program could not follow: to tensors outside the state, and to shared memory.

In eager PyTorch, two names may share memory from one call to the next. In the program, each piece of state is a value
of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch

from trainhlo.aten.source import note
from trainhlo.aten.storage import Storage
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.real_tensors import StandIn
from trainhlo.capture.tracer import Tracer
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import addresses, identity, may_repeat
from trainhlo.objects.walk import Walk


class AliasingGuard:
    """Looks at what each traced call has written and rebound. `walk` is from before the first call."""

    def __init__(self, step: Step, walk: Walk, tracer: Tracer, state: Iterable[StateInput]) -> None:
        self._step, self._walk, self._tracer, self._state = step, walk, tracer, state
        self._read = tracer.graph.used
        self._handed_over: dict[Storage, str] = {}  # what an earlier call left in the state, and under which name
        self._left_together: dict[tuple[StateInput, StateInput], None] = {}  # in one storage
        self.ever_written: set[Storage] = set()

    def check_writes(self) -> None:
        """Refuse the call that has just ended if it wrote outside the state, or to memory that has two names."""
        declared = {piece.node for piece in self._state}
        lasting = self._tracer.real_tensors.lasting()
        for stand_in in lasting:
            if (changed_at := stand_in.storage.written_at or stand_in.rebound_at) is None:
                continue
            self.ever_written.add(stand_in.storage)
            if stand_in.start not in declared:
                for feature in self._tracer.features:
                    feature.make_tensor_state(stand_in.real)
                what = (
                    f"the tensor {stand_in.path}"
                    if stand_in.path
                    else f"a tensor of shape {tuple(stand_in.real.shape)}"
                )
                note(
                    f"the step changes {what}, which is not part of the state",
                    'Name it, or the module that owns it: trainhlo.export(..., state={..., "name": tensor}).',
                    changed_at.stack,
                )
            self._check_arrays(stand_in)
            if stand_in.storage.written_at and may_repeat(stand_in.real):
                note(
                    f"the step writes to {stand_in.path or 'a tensor'}, whose elements share memory",
                    "Make it a clone() before the export.",
                    changed_at.stack,
                )
        for pair in _overlapping(
            [stand_in for stand_in in lasting if stand_in.storage.written_at or stand_in.start in self._read]
        ):
            if written_at := pair[0].storage.written_at or pair[1].storage.written_at:
                note(
                    f"{' and '.join(map(self._name, pair))} share memory, and the step writes to it",
                    "Keep one of them, and take the view inside the step; or clone() the other.",
                    written_at.stack,
                )
        for storage, name in (self._handed_over | self._shared_and_used()).items():
            if storage.written_at:
                note(
                    f"{name} is left sharing memory with a tensor that the next call writes to",
                    "Store a clone(), or update it in place with copy_().",
                    storage.written_at.stack,
                )

    def _name(self, stand_in: StandIn) -> str:
        return next(
            (piece.name for piece in self._state if piece.node is stand_in.start), stand_in.path or "another tensor"
        )

    def _shared_and_used(self) -> dict[Storage, str]:
        """Return the storages of the pieces that were left in one. That is harmless if a call only replaces one."""
        entries = self._step.entries() if self._left_together else {}

        def is_only_replaced(piece: StateInput) -> bool:
            value = entries[piece.name].get() if piece.name in entries else None
            is_kept = isinstance(value, torch.Tensor) and self._tracer.storage_of(value) is piece.storage
            return piece.node not in self._read and not is_kept and not (piece.storage and piece.storage.written_at)

        pairs = (pair for pair in self._left_together if not any(map(is_only_replaced, pair)))
        return {piece.storage: piece.name for pair in pairs for piece in pair if piece.storage}

    def _check_arrays(self, written: StandIn) -> None:
        memory = addresses(written.real)
        for path, array in self._tracer.real_tensors.arrays.items():
            if max(memory.start, array.start) < min(memory.stop, array.stop):
                note(
                    f"the NumPy array {path} shares memory with {written.path}, which the step changes",
                    "Use the tensor itself, or make the array a copy.",
                )

    def note_rebinding(self, storages: dict[StateInput, Storage]) -> None:
        """Take note of the storage in which a call has left each piece of state, for the next `check_writes`."""
        first_holder: dict[Storage, StateInput] = {}
        rebound: dict[Storage | None, StateInput] = {}
        # Memory that its own piece has left is free for another, as when weights are swapped with their average.
        vacated = {piece.storage for piece, storage in storages.items() if storage is not piece.storage}
        for piece, storage in storages.items():
            other = first_holder.setdefault(storage, piece)
            if piece.entry.is_attribute and piece.node not in self._read:
                continue
            if storage is not piece.storage:
                self._handed_over |= {
                    shared: piece.name for shared in (storage, *storage.may_share) if shared not in vacated
                }
                if piece.initial is not None:
                    rebound[piece.storage] = piece
            if other is not piece:
                self._left_together[piece, other] = None
        if rebound:
            self._check_old_references(rebound)

    def _check_old_references(self, rebound: dict[Storage | None, StateInput]) -> None:
        """Refuse a second reference to rebound state: in eager it would keep the old value."""
        names = {entry.name for piece in self._state for entry in piece.entries}
        for path, place in self._step.walk().places.items():
            earlier, tensor = self._walk.places.get(path), place.value
            is_old = earlier is not None and earlier.value is tensor and isinstance(tensor, torch.Tensor)
            if is_old and path.rstrip("'") not in names and identity(tensor) in self._tracer.real_tensors.stand_ins:
                piece = rebound.get(self._tracer.storage_of(tensor))
                if piece is not None and piece.node in self._read:
                    note(
                        f"the step rebinds {piece.name}, while {path} goes on referring to the old tensor",
                        f"Update {piece.name} in place, or make {path} a clone().",
                    )


def _overlapping(stand_ins: list[StandIn]) -> list[tuple[StandIn, StandIn]]:
    """List the pairs of tensors that may show some of the same memory."""
    ordered = sorted((one for one in stand_ins if one.real.data_ptr()), key=lambda one: one.real.data_ptr())
    pairs = []
    for index, one in enumerate(ordered):
        for later in itertools.islice(ordered, index + 1, None):
            if later.real.data_ptr() >= addresses(one.real).stop:
                break
            if later.real.device == one.real.device:
                pairs.append((one, later))
    return pairs
