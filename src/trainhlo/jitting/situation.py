"""Takes one step: runs a program on the user's objects, and leaves them as the step function would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainhlo import interrupts
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Edited
from trainhlo.artifact.state_names import SLOT
from trainhlo.jitting import transfers
from trainhlo.jitting.binding import Binding, Bound
from trainhlo.jitting.calls import Batch
from trainhlo.jitting.effects import Assignment
from trainhlo.jitting.guard import Guard
from trainhlo.jitting.program import LoopProgram
from trainhlo.jitting.routes import shortened
from trainhlo.jitting.skeletons import Output, State, build, is_there, state_names
from trainhlo.jitting.survey import Survey
from trainhlo.objects import away
from trainhlo.run.edits import planned
from trainhlo.run.processes import gathered
from trainhlo.run.protocol import check_results


class Situation:
    """A program, bound to the objects of one survey for as long as `guard` holds. Turn function modes off for it."""

    def __init__(self, program: LoopProgram, survey: Survey) -> None:
        self.program, self.guard, self.facts = program, Guard(survey), survey.facts
        self._is_settled = False  # whether a call is known to leave the guard holding
        self._state, effects = Binding(program, survey), program.effects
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
        writes_numbers = any(piece.is_written for piece in self._state.numbers)
        self._changes_objects = bool(self._assignments or self._to_drop) or writes_numbers

    def _is_done(self, assignment: Assignment, value: Any) -> bool:
        """Return whether an assignment would change nothing in any call."""
        skeleton = assignment.present or assignment.absent
        names = [name for name in state_names(skeleton) if name in self._state.pieces] if skeleton else []
        may_come_or_go = any(name in self._state.absent or self._state.has_flag(name) for name in names)
        return skeleton is None or (not may_come_or_go and is_there(skeleton, value))

    def run(self, batch: Batch, tensors: list[torch.Tensor]) -> Any:
        """Take one step, and return what the step function would."""
        signature = self.program.signature
        edits = planned(signature, batch) if "edits" in signature.nesting else []
        if edits:
            signature.flatten_inputs(*signature.unflatten_inputs(tensors))  # refuses overlapping arguments
        # A built-in runtime uses up the old state. A second Ctrl-C may stop another one, which may hang.
        step = functools.partial(self._step, tensors, edits)
        return interrupts.to_the_end(step) if hasattr(self.program.executable, "array_types") else step()

    def _step(self, tensors: list[torch.Tensor], edits: list[Any]) -> Any:
        inputs = list(map(transfers.copied, tensors))
        bound = self._state.bind(tensors)
        results = self.program.executable(*bound.arrays, *inputs)
        return interrupts.to_the_end(functools.partial(self._write_back, bound, results, edits))

    def _write_back(self, bound: Bound, results: Sequence[Any], edits: list[Any]) -> Any:
        program, signature = self.program, self.program.signature
        if not self._is_settled:
            check_results(results, signature.results)
        for position, trip in bound.trips:
            trip.array = results[position]
        if signature.checks and (failed := int(np.asarray(results[-1]))):
            raise program.failure(failed)
        self._state.update(bound, results)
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
        was_settled, self._is_settled = self._is_settled, True
        return self._changes_objects or not was_settled

    def _assign(self, results: Sequence[Any], reported: dict[str, Any]) -> None:
        effects, made = self.program.effects, dict[str, Any]()

        def leaf(node: State | Output) -> Any:
            if isinstance(node, Output):
                return reported[node.name]
            if node.name not in self._state.absent:
                return kept[node.name]
            if node.name not in made:
                piece = self._state.absent[node.name]
                is_a_number = node.name in effects.number_types
                made[node.name] = (
                    to_numpy(results[piece.position]).item()
                    if is_a_number
                    else self._state.new_tensor(piece, results, *effects.layouts[node.name])
                )
            return made[node.name]

        skeletons = [
            x.present if x.present and self._have_come(state_names(x.present), results) else x.absent
            for _, x in self._assignments
        ]
        names = {
            name for skeleton in skeletons if skeleton for name in state_names(skeleton)
        } - self._state.absent.keys()
        kept = {name: effects.homes[name][0].follow(self.program.reach.contents).value for name in names}
        for (place, _), skeleton in zip(self._assignments, skeletons, strict=True):
            if skeleton is not None and (new := build(skeleton, old := place.get(), leaf)) is not old:
                place.set(new)

    def _have_come(self, names: list[str], results: Sequence[Any]) -> bool:
        """Return whether some state exists after a call. Slots without flags do, once an update has changed any."""
        if False in (flags := [self._state.exists(name, results) for name in names]):
            return False
        new = [self._state.absent.get(name) for name in names]
        if any(flags) or not all(piece and piece.spec.kind == SLOT for piece in new):
            return True
        by_size = sorted(filter(None, new), key=lambda piece: piece.spec.nbytes)
        if by_size[0].spec.shape and not self.program.effects.has_branches:  # a momentum of zeros is one too
            return True
        return any(
            (to_numpy(gathered(results[x.position])) != self.program.initial[x.spec.name]).any() for x in by_size
        )
