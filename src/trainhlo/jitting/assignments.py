"""Finds what a call leaves in the user's objects, by comparing them after each trace with how they began.

What differs is state, or is returned by the program, or is a constant to assign. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.numbers import Number
from trainhlo.capture.session import Session
from trainhlo.jitting.effects import Assignment, Effects
from trainhlo.jitting.homes import FindHomes
from trainhlo.jitting.routes import Route, spot
from trainhlo.jitting.skeletons import Constant, Container, Output, Skeleton, State, empty_like, nodes, state_names
from trainhlo.objects.entries import is_number
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.summaries import CONTAINERS, generator_state, is_plain, summary
from trainhlo.objects.tensors import identity
from trainhlo.objects.walk import Walk

_WAY_OUT = "Do that in your loop, or take one step in eager PyTorch first if only the first call does it."


class FindAssignments(Feature):
    """Adds the assignments to `effects`. It comes after `homes`."""

    def __init__(self, session: Session, effects: Effects, homes: FindHomes) -> None:
        self._session, self._step, self._homes = session, session.step, homes
        self._effects, self._reported = effects, effects.reported
        self._requires_grad = {place: place.value.requires_grad for place in homes.first.tensors()}
        self._left: dict[Route, list[Skeleton]] = {}  # by each of the traces that have changed the place
        self._began_as: dict[Route, Any] = {}
        self._containers: dict[int, Any] = {}  # those that earlier traces have made
        self._results: dict[Route, tuple[Walk, list[str]]] = {}  # the numbers and tensors that a trace has left there
        self._holders: dict[int, Route] = {}  # by the id of each such number, or of the tensor's storage
        self._traces = 0

    def after_rewind(self, walk: Walk) -> None:
        now, tracer, self._traces = self._homes.now, self._session.tracer, self._traces + 1
        # The loop may change what a later call reads, so even a cache is state.
        for read in tracer.earlier_values.reads if self._traces > 1 else ():
            if route := self._holders.get(id(read.holder)):
                self._make_state_in(route)
        self._made: dict[int, Any] = {}
        self._unreported: dict[str, Route] = {}
        paths = {spot(place): path for path, place in reversed(walk.places.items())}
        for route, (place, old) in {Route.to(x, now.place_of): (x, old) for x, old in self._changes()}.items():
            self._began_as[route], self._leaves = old, list[Place]()
            self._left.setdefault(route, []).append(self._skeleton(place, ()))
            if self._leaves:
                self._results[route] = walk, [paths[spot(leaf)] for leaf in self._leaves if spot(leaf) in paths]
            for value in (leaf.value for leaf in self._leaves):
                self._holders[id(tracer.storage_of(value) if isinstance(value, torch.Tensor) else value)] = route
            if isinstance(old, torch.Tensor) and (now.has_entered(old) or self._is_read(old)):  # moved, or replaced
                self._make_state_in(route)
        self._containers |= self._made
        for route, skeletons in self._left.items():
            self._effects.assignments[route] = self._joined(route, skeletons)
        if self._unreported:
            self._reported |= self._unreported
            self._step.attempts.trace_again(f"a call leaves {', '.join(list(self._unreported)[:3])} for the loop")

    def _is_read(self, tensor: torch.Tensor) -> bool:
        stand_in = self._session.tracer.real_tensors.stand_ins.get(identity(tensor))
        return stand_in is not None and stand_in.start in self._session.graph.used

    def _changes(self) -> Iterator[tuple[Place, Any]]:
        """Yield each place of an old object that holds something else now, with what it held."""
        first, usage = self._homes.first, self._step.usage
        ours = first.used_by_the_step()
        for holder in first.objects:
            if (
                holder.is_hidden
                or (ours is not None and holder not in ours)
                or not self._homes.now.has_entered(holder.value)
            ):
                continue
            value, changes = holder.value, list(first.changes_in(holder))
            if holder in self._requires_grad and value.requires_grad != self._requires_grad[holder]:
                yield Place(holder, Via.ATTRIBUTE, "requires_grad", value.requires_grad), self._requires_grad[holder]
            is_opaque = not isinstance(value, (*CONTAINERS, torch.Tensor)) and not generator_state(value)
            if (is_opaque and summary(value) != holder.summary) or any(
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
        if name := self._homes.state_at.get(spot(place)):
            return State(name)
        if is_number(value) or isinstance(value, torch_private.FakeTensor):
            self._leaves.append(place)
        if _is_traced(value):
            route = Route.to(place, self._homes.now.place_of)
            name = next((name for name, known in self._reported.items() if known == route), None)
            if name is None:
                name = place.path + "'" * sum(
                    key.rstrip("'") == place.path for key in self._reported | self._unreported
                )
                self._unreported[name] = route
            return Output(name)
        if is_plain(value):
            return Constant(place.stored)
        if (old := self._homes.first.place_of(value)) and not isinstance(value, tuple):
            self._effects.assigned_objects.add(Route.to(old, self._homes.first.place_of))
            return Constant(place.stored)
        stays, empty = id(value) in self._containers, empty_like(value)
        self._made[id(value)] = value
        children = [child for child in self._homes.now.contents.of(place) if child.via is not Via.CLASS]
        is_buildable = (empty or isinstance(value, tuple)) and all(child.via is not Via.INSIDE for child in children)
        if is_buildable and id(value) not in around and place.stored is value:
            keys = (child.key for child in children)
            if not any(isinstance(key, torch.Tensor) for key in keys):
                parts = [(x.via, x.label, x.key, self._skeleton(x, (*around, id(value)))) for x in children]
                return Container(type(value), parts, empty, stays)
        inside = Walk(self._homes.now.contents, self._step.usage).extend(
            [Place.root("", value)], without=self._homes.first
        )
        if any(_is_traced(x.value) for x in inside.places.values()):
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
        if route in self._results:
            (walk, paths), earlier = self._results[route], dict(self._reported)
            self._reported.clear()  # what becomes state is not returned
            self._session.make_state(paths, [walk])
            self._reported |= earlier


def _is_traced(value: Any) -> bool:
    return type(value) is Number or isinstance(value, torch_private.FakeTensor)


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
