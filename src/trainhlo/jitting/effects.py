"""Finds where a step's state lives, and all else that a call does to the user's objects. A plain export needs neither.

After each traced call, the objects are compared with how they began. What differs is state, or is returned by the
program, or is a constant to assign; anything else is refused.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.state_names import HYPER_PARAMETER, SLOT
from trainhlo.aten import torch_private
from trainhlo.aten.program import Program
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.numbers import Number
from trainhlo.capture.session import Session
from trainhlo.jitting.routes import Route, spot
from trainhlo.jitting.skeletons import Constant, Container, Output, Skeleton, State, empty_like, nodes, state_names
from trainhlo.objects.entries import Entry, is_number
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.summaries import CONTAINERS, generator_state, is_plain, summary
from trainhlo.objects.tensors import identity
from trainhlo.objects.walk import Walk

_WAY_OUT = "Do that in your loop, or take one step in eager PyTorch first if only the first call does it."


class Write(enum.IntEnum):
    """How a call changes a tensor of the state, and so what someone sees who has held on to the old one."""

    IN_PLACE = 0
    NEW_DATA = 1  # `tensor.data = ...`
    NEW_TENSOR = 2


class Activations(set[str]):
    """The tensors that a module holds as plain attributes and each call replaces. Their shapes may follow the batch."""


@dataclass
class Assignment:
    """What each call leaves in a place: `present` if the state in that exists afterwards, and otherwise `absent`."""

    present: Skeleton | None = None
    absent: Skeleton | None = None


@dataclass
class Effects:
    """What the last attempt has found."""

    reported: dict[str, Route]  # the places whose values the program returns; all attempts add to them
    homes: dict[str, list[Route]] = field(default_factory=dict)  # by state name; a tied weight has several
    writes: dict[str, Write] = field(default_factory=dict)
    assignments: dict[Route, Assignment] = field(default_factory=dict)
    assigned_objects: set[Route] = field(default_factory=set)  # those that are constants of an assignment
    pinned: list[Route] = field(default_factory=list)
    dropped: dict[Route, bool] = field(default_factory=dict)  # gradients, with whether they must have been dropped
    read: set[str] = field(default_factory=set)  # the state that some result is computed from
    unread: set[str] = field(default_factory=set)  # the numbers that are sure to make no difference
    written: set[str] = field(default_factory=set)
    lazy: set[str] = field(default_factory=set)  # the state that does not exist yet
    gradients: set[str] = field(default_factory=set)  # those that are state
    number_types: dict[str, set[type]] = field(default_factory=dict)  # for each number of the state
    layouts: dict[str, tuple[torch.Tensor, torch.device]] = field(default_factory=dict)  # with a tensor on `meta`
    outputs: Any = None  # as in `Program`
    # The device of each output that is a tensor, and whether it requires a gradient, by its position.
    tensors: dict[int, tuple[torch.device, bool]] = field(default_factory=dict)
    errors: dict[str, tuple[type[BaseException], ...]] = field(default_factory=dict)
    has_branches: bool = False


class FindEffects(Feature):
    """Fills in `effects`."""

    def __init__(self, session: Session, effects: Effects) -> None:
        self._session, self._step, self._effects, self._reported = session, session.step, effects, effects.reported
        self._first = self._walk()
        self._requires_grad = {place: place.value.requires_grad for place in self._first.tensors()}
        self._left: dict[Route, list[Skeleton]] = {}  # by each of the traces that have changed the place
        self._began_as: dict[Route, Any] = {}
        self._containers: dict[int, Any] = {}  # those that earlier traces have made
        self._traces = 0
        # Slots may be gone after a call. A number cannot be found yet, since other places may hold the same object.
        self._find_state(self._first, [piece for piece in session.state if piece.entry.kind == SLOT and piece.storage])

    def _walk(self) -> Walk:
        return self._step.walk_from(self._step.roots())

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        self._before = {name: entry.get() for name, entry in self._step.entries().items()}
        yield

    def after_call(self, outputs: Any) -> None:
        writes, stand_ins = self._effects.writes, self._session.tracer.real_tensors.stand_ins.values()
        with_new_data = {id(stand_in.real) for stand_in in stand_ins if stand_in.rebound_at}
        entries, attempts = self._step.entries(), self._step.attempts
        after = {name: entry.get() for name, entry in entries.items()}
        rebound = [
            name
            for name, old in self._before.items()
            if name in after and entries[name].is_attribute and after[name] is not old
        ]
        attempts.learn(attempts.memory(Activations), *rebound, reason=f"a call replaces {', '.join(rebound[:3])}")
        for name in self._before | after:
            old, new = self._before.get(name), after.get(name)
            if old is None and isinstance(new, torch.Tensor):
                layout = torch.empty_strided(new.shape, new.stride(), dtype=new.dtype, device="meta")
                self._effects.layouts[name] = layout, new.device
            if isinstance(old, torch.Tensor):
                write = (
                    Write.NEW_TENSOR
                    if new is not old
                    else Write.NEW_DATA
                    if id(old) in with_new_data
                    else Write.IN_PLACE
                )
                writes[name] = max(write, writes.get(name, write))
        self._before = {}
        values: list[Any] = []
        tree.map_leaves(values.append, outputs, others_too=True)
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                tracked = self._effects.tensors.get(position, (None, False))[1] or value.requires_grad
                self._effects.tensors[position] = value.device, tracked

    def after_rewind(self, full_walk: Walk) -> None:
        self._full_walk, self._now, self._traces = full_walk, self._walk(), self._traces + 1
        self._state_at = self._find_state(self._now, self._session.state)
        self._made: dict[int, Any] = {}
        self._unreported: dict[str, Route] = {}
        left = {Route.to(place, self._now.place_of): (place, old) for place, old in self._changes()}
        for route, (place, old) in left.items():
            self._began_as[route] = old
            self._left.setdefault(route, []).append(self._skeleton(place, ()))
        self._containers |= self._made
        for route, skeletons in self._left.items():
            self._effects.assignments[route] = self._joined(route, skeletons)
        if self._unreported:
            self._reported |= self._unreported
            self._step.attempts.trace_again(f"a call leaves {', '.join(list(self._unreported)[:3])} for the loop")

    def _find_state(self, walk: Walk, pieces: Iterable[StateInput]) -> dict[Any, str]:
        """Note the routes to the state that exists, and return its names by `spot`."""
        by_value: dict[int, list[Place]] = {}
        for place in walk.places.values():
            by_value.setdefault(id(place.value), []).append(place)
        state_at, current = {}, self._step.entries()
        for piece in pieces:
            for entry in (current[entry.name] for entry in piece.entries if entry.name in current):
                if getattr(entry, "is_gradient", False):
                    continue
                for place in self._places_of(entry, by_value.get(id(entry.get()), [])):
                    state_at[spot(place)], homes = piece.name, self._effects.homes.setdefault(piece.name, [])
                    homes += [route] if (route := Route.to(place, walk.place_of)) not in homes else []
                if piece.storage is None:
                    is_setting = entry.kind == HYPER_PARAMETER
                    self._effects.number_types[piece.name] = (
                        {int, float} if is_setting else getattr(entry, "number_types", set())
                    )
        return state_at

    def _places_of(self, entry: Entry, candidates: list[Place]) -> list[Place]:
        """Choose an entry's own place among those that hold its value."""
        if entry.place.holder is self._step.objects:
            return ([place for place in candidates if place.parent] or candidates)[:1]
        key = entry.place.key if entry.place.is_item else entry.place.label
        named = [place for place in candidates if (place.key if place.is_item else place.label) in (key, str(key))]
        is_in_module = not entry.is_variable and isinstance(entry.place.holder, dict)
        exact = [place for place in named if is_in_module and spot(place) == entry.place.location()]
        return (exact or named or candidates)[:1]

    def _changes(self) -> Iterator[tuple[Place, Any]]:
        """Yield each place of an old object that holds something else now, with what it held."""
        first, usage = self._first, self._step.usage
        ours = first.used_by_the_step()
        for holder in first.objects:
            if holder.is_hidden or (ours is not None and holder not in ours) or not self._now.has_entered(holder.value):
                continue
            value, changes = holder.value, list(first.changes_in(holder))
            if holder in self._requires_grad and value.requires_grad != self._requires_grad[holder]:
                yield Place(holder, Via.ATTRIBUTE, "requires_grad", value.requires_grad), self._requires_grad[holder]
            is_opaque = not isinstance(value, (*CONTAINERS, torch.Tensor)) and not generator_state(value)
            if (is_opaque and ours is None and summary(value) != holder.summary) or any(
                not change.place.can_set and not change.place.is_hidden for change in changes
            ):
                refuse(f"the step changes {holder.path}, and jit cannot do that after each call", _WAY_OUT)
            if changes and holder.get() is not value:
                refuse(f"the step both changes and moves {holder.path}", "Do one of the two in your loop.")
            # A list shrinks at its end, so what is removed comes last, and backwards.
            for change in (
                *(each for each in changes if each.new),
                *reversed([each for each in changes if not each.new]),
            ):
                place = change.place
                if not place.is_hidden and (ours is None or usage.touches(place)):
                    yield change.new or Place(place.parent, place.via, place.label, UNSET, place.key), change.before

    def _skeleton(self, place: Place, around: tuple[int, ...]) -> Skeleton:
        value = place.value
        if name := self._state_at.get(spot(place)):
            return State(name)
        if type(value) is Number or isinstance(value, torch_private.FakeTensor):
            route = Route.to(place, self._now.place_of)
            name = next((name for name, known in self._reported.items() if known == route), None)
            if name is None:
                name = place.path + "'" * sum(
                    key.rstrip("'") == place.path for key in self._reported | self._unreported
                )
                self._unreported[name] = route
            return Output(name)
        if is_plain(value):
            return Constant(place.stored)
        if (old := self._first.place_of(value)) and not isinstance(value, tuple):
            self._effects.assigned_objects.add(Route.to(old, self._first.place_of))
            return Constant(place.stored)
        stays, empty = id(value) in self._containers, empty_like(value)
        self._made[id(value)] = value
        children = [child for child in self._now.contents.of(place) if child.via is not Via.CLASS]
        is_buildable = (empty or isinstance(value, tuple)) and all(child.via is not Via.INSIDE for child in children)
        if is_buildable and id(value) not in around and place.stored is value:
            keys = (child.key for child in children)
            if not any(isinstance(key, torch.Tensor) for key in keys):
                parts = [(x.via, x.label, x.key, self._skeleton(x, (*around, id(value)))) for x in children]
                return Container(type(value), parts, empty, stays)
        inside = Walk(self._now.contents, self._step.usage).extend([Place.root("", value)], without=self._first)
        if any(
            type(x.value) is Number or isinstance(x.value, torch_private.FakeTensor) for x in inside.places.values()
        ):
            refuse(
                f"the step leaves its results in {place.path}, a {type(value).__name__} that jit cannot build again",
                "Keep them in tuples, lists, dicts or plain objects.",
            )
        return Constant(place.stored, is_new=not stays)

    def _joined(self, route: Route, skeletons: list[Skeleton]) -> Assignment:
        """Return one assignment for what all traces have left in a place."""
        if route.label == torch_private.HAS_STEPPED:
            return Assignment(absent=Constant(True))
        began_as = self._began_as[route]
        with_state = [skeleton for skeleton in skeletons if state_names(skeleton)]
        without = [skeleton for skeleton in skeletons if not state_names(skeleton)]
        if len(skeletons) < self._traces and not with_state:
            is_empty = isinstance(began_as, (dict, list)) and not began_as  # so a new one is as good
            without.append(Container(type(began_as), [], empty_like(began_as)) if is_empty else Constant(began_as))
        if all(_are_alike(alike) for alike in (with_state, without)):
            fallback = Constant(began_as) if is_plain(began_as) and not is_number(began_as) else None
            return Assignment(_merged(with_state), _merged(without) or fallback)
        self._make_state_in(route)
        refuse(
            f"the step leaves different things in {route.path} from call to call, and they are no numbers or tensors",
            "Return what tells them apart, and set it in your loop.",
        )

    def _make_state_in(self, route: Route) -> None:
        """Trace again, if there are numbers or tensors at a route that can become state."""
        inside = (place for place in self._now.places.values() if _is_below(place, route, self._now))
        spots, walk = {spot(place) for place in inside}, self._full_walk
        earlier = dict(self._reported)
        self._reported.clear()  # what becomes state is not returned
        self._session.make_state([path for path, place in walk.places.items() if spot(place) in spots], [walk])
        self._reported |= earlier

    def finish(self, program: Program, constants: Any) -> Program:
        """Add the tensors that the step only reads, and those whose values the program has frozen."""
        effects, tracer = self._effects, self._session.tracer
        names = dict(zip(program.function.parameters, program.state, strict=False))
        places: dict[Any, list[Place]] = {}
        for place in self._first.places.values():
            if isinstance(place.value, torch.Tensor):
                places.setdefault(identity(place.value), []).append(place)
        for stand_in in tracer.real_tensors.lasting():
            found = places.get(identity(stand_in.real), [])
            routes = [Route.to(place, self._first.place_of) for place in found]
            if stand_in.start in tracer.assumptions.pinned or stand_in.start.is_constant:
                effects.pinned += routes
            elif (name := names.get(stand_in.start)) and name not in effects.homes:
                effects.homes[name] = [route for route, place in zip(routes, found, strict=True) if not place.is_hidden]
        for piece in self._session.state:
            if piece.node in tracer.assumptions.pinned and piece.name in program.state:
                effects.pinned += effects.homes[piece.name]
        effects.read, effects.written, effects.has_branches = (
            program.read(),
            program.written(),
            bool(program.conditions),
        )
        assumed = {*tracer.assumptions.pinned, *tracer.assumptions.nonzero}
        effects.unread = {x.name for x in self._session.state if not x.storage and x.node not in assumed} - effects.read
        effects.outputs, effects.errors = program.outputs, program.errors
        effects.lazy = {piece.name for piece in self._session.state if piece.initial is None}
        return program


def _is_below(place: Place, route: Route, walk: Walk) -> bool:
    value = place.value
    return (is_number(value) or isinstance(value, torch.Tensor)) and Route.to(place, walk.place_of).is_within(route)


def _are_alike(skeletons: list[Skeleton]) -> bool:
    def comparable(skeleton: Skeleton) -> Any:  # an object that one call has made is no longer new in the next
        return Constant(skeleton.value, True) if isinstance(skeleton, Constant) else skeleton

    return all(comparable(skeleton) == comparable(skeletons[0]) for skeleton in skeletons)


def _merged(skeletons: list[Skeleton]) -> Skeleton | None:
    """Return one of some equal skeletons. A container stays if any trace has found it there already."""
    for same in zip(*map(nodes, skeletons), strict=True):
        if isinstance(same[0], Container):
            same[0].stays = any(getattr(node, "stays", False) for node in same)
        elif isinstance(same[0], Constant):
            same[0].is_new = all(getattr(node, "is_new", False) for node in same)
    return skeletons[0] if skeletons else None
