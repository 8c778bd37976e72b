"""Sums up the objects that a program depends on as *facts*. A program fits wherever its facts are as they were."""

from __future__ import annotations

import collections
import contextvars
import enum
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trainhlo.aten import torch_private
from trainhlo.jitting.routes import Route, spot
from trainhlo.objects import away
from trainhlo.objects.attempts import Attempts
from trainhlo.objects.contents import CACHED_FUNCTION, Contents, is_builtin_iterator
from trainhlo.objects.entries import is_number
from trainhlo.objects.naming import needs_double
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.step import Step
from trainhlo.objects.summaries import generator_state, is_plain, summary
from trainhlo.objects.tensors import checksum, unusable
from trainhlo.objects.usage import Usage

Facts = dict[str, Any]  # by path


class Role(enum.Enum):
    """What a place is to a program. Of most places, which have no role, it has frozen the value."""

    TENSOR = enum.auto()  # state that is only read, or written in place
    REBOUND = enum.auto()  # state for which each call leaves a new tensor
    NUMBER = enum.auto()  # state that is a Python number
    REAL = enum.auto()  # such a number, where an int and a float are alike
    RATE = enum.auto()  # such a number in float32
    NONZERO_RATE = enum.auto()
    GRADIENT = enum.auto()  # state that may be anything, or None
    READ_GRADIENT = enum.auto()  # state that must not be dropped
    DROPPED_GRADIENT = enum.auto()  # no state, since it was dropped and is only added to
    OUTPUT = enum.auto()  # written and never read
    CONSTANT = enum.auto()  # the step puts a constant there, or a container that stays
    RENEWED = enum.auto()  # each call puts a new container there
    PINNED = enum.auto()  # a tensor whose values the program has frozen


class Value(NamedTuple):
    """The fact of a plain value."""

    kind: type
    summary: Any


def fact_of(value: Any, role: Role | None) -> Any:
    """Return what a program relies on, of a value itself. What the value holds has facts of its own."""
    if role is not None and (fact := _fact_in_role(value, role)) is not None:
        return fact
    if is_plain(value):
        return Value(type(value), summary(value))
    if isinstance(value, torch.Tensor):
        return _fact_of_tensor(value, role)
    if isinstance(value, contextvars.ContextVar):
        return summary(value.get(None))
    if is_builtin_iterator(value) or generator_state(value):  # a step that used it would be refused
        return type(value)
    return type(value), summary(value)


def _fact_in_role(value: Any, role: Role) -> Any:
    if role in (Role.RATE, Role.NONZERO_RATE) and is_number(value):
        return "a rate", needs_double(value), role is Role.NONZERO_RATE and value <= 0
    if role in (Role.NUMBER, Role.REAL) and is_number(value):
        return "a number", role is Role.NUMBER and type(value)
    if role is Role.OUTPUT and (isinstance(value, torch.Tensor) or is_number(value)):
        return "a result"
    if role in (Role.GRADIENT, Role.READ_GRADIENT, Role.DROPPED_GRADIENT):
        return "a gradient", role is not Role.GRADIENT and type(value) is away.Dropped
    return None


def _fact_of_tensor(tensor: torch.Tensor, role: Role | None) -> Any:
    cls = away.own_class(tensor)
    if not isinstance(tensor, away.Away) and unusable(tensor):  # a sparse matrix is a constant of the program
        return cls, id(tensor), torch_private.write_count(tensor)
    values = checksum(tensor) if role is Role.PINNED else None
    return cls, tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, values


class _AllClasses(Contents):
    """Also enters the classes of installed code."""

    def is_entered(self, value: Any, anywhere: bool = False) -> bool:
        return super().is_entered(value, anywhere or isinstance(value, type))


class Reach:
    """What one program may depend on: all that its step's code names, from these roots on."""

    def __init__(self, step: Step) -> None:
        self.usage, installed = Usage(Attempts()), step.installed
        self.usage.learn_from(step.usage)
        self.roots = [*step.roots(), *installed.places()]
        self.roots += [Place.root(function.__qualname__, function) for function in installed.has_run.values()]
        if self.usage.names("environ") or self.usage.names("getenv"):
            self.roots.append(Place.root("os.environ", os.environ))
        self.contents = _AllClasses(step.functions, {*installed.entered, *map(id, installed.has_run.values())})

    def children(self, place: Place) -> Iterator[Place]:
        value = place.value
        if isinstance(value, (types.GeneratorType, contextvars.ContextVar)) or is_builtin_iterator(value):
            return
        for child in self.contents.of(place):
            is_cached_result = isinstance(value, CACHED_FUNCTION) and child.via is Via.INSIDE
            is_bookkeeping = type(child.value) is away.Trip or child.label == torch_private.HAS_STEPPED
            if not is_cached_result and not is_bookkeeping and self.usage.may_depend_on(child):
                yield child
        if isinstance(value, torch.Tensor) and value.is_leaf:
            yield Place(place, Via.ATTRIBUTE, "grad", value.grad)


class Survey:
    """One look at the objects, for one program. Make it with function modes off, or away tensors come home.

    Attributes:
        facts: By path.
        places: Likewise.
        followed: The place that each of the program's routes leads to.
        entered: The first place of each object whose contents were looked at.
    """

    def __init__(self, reach: Reach, roles: Mapping[Route, Role], same_objects: Iterable[Route]) -> None:
        self.followed = {route: route.follow(reach.contents) for route in roles}
        self._roles = {spot(self.followed[route]): role for route, role in roles.items()}
        self.facts: Facts = {f"the identity of {x.path}": id(x.follow(reach.contents).value) for x in same_objects}
        self.places: dict[str, Place] = {}
        self.entered: list[Place] = []
        first_paths: dict[int, str] = {}
        pending = collections.deque(reach.roots)
        while pending:
            place = pending.popleft()
            path, value, role = self._add(place), place.value, self.role_of(place)
            if is_gradient(place) and role in (None, Role.CONSTANT):
                self.facts[path] = value is not None
            elif isinstance(value, dict) and place.parent and place.parent.label == "param_groups":
                self.facts[path] = frozenset(value)  # `load_state_dict` reorders the keys
            if is_plain(value) or is_gradient(place) or role in (Role.OUTPUT, Role.REBOUND):
                continue
            if not isinstance(value, tuple) and first_paths.setdefault(id(value), path) != path:
                self.facts[path] = "the same as", first_paths[id(value)], role is Role.PINNED and self.facts[path]
                continue
            self.entered.append(place)
            pending += reach.children(place)
        # The names in the code may have missed the way to some state.
        seen = set(map(spot, self.places.values()))
        for place in (ancestor for end in self.followed.values() for ancestor in end.lineage()):
            if spot(place) not in seen and place.label != "requires_grad":
                seen.add(spot(place))
                self._add(place)

    def _add(self, place: Place) -> str:
        path = place.path
        while path in self.places:
            path += "'"
        self.places[path], self.facts[path] = place, fact_of(place.value, self.role_of(place))
        return path

    def role_of(self, place: Place) -> Role | None:
        return self._roles.get(spot(place))

    def route_to(self, place: Place) -> Route:
        return Route.to(place, lambda tensor: next((x for x in self.entered if x.value is tensor), None))

    def may_change(self, place: Place) -> bool:
        """Return whether a place can get another object while the facts stay as they are, as a rule."""
        roles = map(self.role_of, place.lineage())
        return any(role not in (None, Role.TENSOR, Role.PINNED, Role.CONSTANT) for role in roles)


def is_gradient(place: Place) -> bool:
    return place.label == "grad" and isinstance(place.holder, torch.Tensor)


def differences(old: Facts, new: Facts) -> list[str]:
    return [path for path in new | old if old.get(path, UNSET) != new.get(path, UNSET)]
