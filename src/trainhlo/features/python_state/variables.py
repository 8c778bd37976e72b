"""Makes state of the Python values that one call leaves for the next. Tracing then starts again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from trainhlo.artifact.state_names import BUFFER, GRADIENT, RNG, VARIABLE, owner_of
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.numbers import NARROW, Number, types_of
from trainhlo.capture.session import Session
from trainhlo.objects.entries import Variable, is_number, number_dtype
from trainhlo.objects.place import Place, Via
from trainhlo.objects.walk import Walk


class Variables(Feature):
    """Adds to `step.variables`. Each hook returns only if it adds nothing."""

    def __init__(self, session: Session) -> None:
        self._step, self._first = session.step, session.walk

    def make_state(self, paths: Iterable[str], walks: Sequence[Walk]) -> None:
        variables = [variable for path in paths if (variable := self._variable_at(path, walks))]
        if any(variable.name not in self._step.variables for variable in variables):
            # What is only written comes along, such as a scheduler's last rates, so that `restore` can set it.
            written = (path for path, place in walks[-1].places.items() if self._became_traced(path, place))
            variables += [variable for path in written if (variable := self._variable_at(path, walks))]
        self._add(variables)

    def make_tensor_state(self, tensor: torch.Tensor) -> None:
        """A weight, and what belongs to a module or an optimizer, must be named in `state=` instead."""
        for path, place in self._first.places.items():
            if place.value is tensor and not tensor.requires_grad and _may_be_state(place):
                owners = (ancestor for ancestor in place.lineage() if isinstance(ancestor.value, (Module, Optimizer)))
                if not any(owner.path for owner in owners):  # a step that is a module has no path
                    self._add([self._variable(path, place, meta=Meta.of(tensor), is_rebound=False)])

    def make_gradient_state(self, leaves: Iterable[torch.Tensor]) -> None:
        names = {id(entry.get()): name for name, entry in reversed(self._step.entries().items())}
        roots = (Place.root(names[id(leaf)], leaf) for leaf in leaves if id(leaf) in names)
        places = (Place(root, Via.ATTRIBUTE, GRADIENT, None) for root in roots)
        self._add([self._variable(place.path, place, meta=Meta.of(place.holder)) for place in places])

    def _add(self, variables: list[Variable]) -> None:
        known, added = self._step.variables, []
        locations = {variable.place.location() for variable in known.values()}
        for variable in variables:
            if variable.name not in known and variable.place.location() not in locations:
                known[variable.name] = variable
                locations.add(variable.place.location())
                added.append(variable.name)
        if added:
            self._step.attempts.trace_again(f"a call leaves {', '.join(added[:3])} for the next")

    def _became_traced(self, path: str, place: Place) -> bool:
        start = self._first.places.get(path)
        if type(place.value) is not Number or start is None or not is_number(start.value):
            return False
        return not any(
            ancestor.label in ("state", "param_groups") and isinstance(ancestor.holder, Optimizer)
            for ancestor in place.lineage()
        )

    def _variable_at(self, path: str, walks: Sequence[Walk]) -> Variable | None:
        places = [walk.places[path] for walk in (self._first, *walks) if path in walk.places]
        places = [
            candidate
            for candidate in places
            if is_number(candidate.value) or isinstance(candidate.value, torch_private.FakeTensor)
        ]
        if not places or not _may_be_state(place := places[-1]):
            return None
        if place.label == "training" and isinstance(place.holder, Module):  # PyTorch's kernels take only a real bool
            return None
        name = self._name(path)
        if not is_number(place.value):
            return self._variable(name, place, meta=Meta.of(place.value), has_history=place.value.requires_grad)
        numbers = [candidate.value for candidate in places if is_number(candidate.value)]
        if any(isinstance(number, np.integer) and number.itemsize < 4 for number in numbers):
            refuse(*NARROW)
        if any(type(number) is int and not -(2**63) <= number < 2**63 for number in numbers):
            refuse(f"{name} changes from call to call, and needs more than 64 bits", "Keep it below 2**63.")
        types = set().union(*map(types_of, numbers))
        meta, mixed = Meta((), number_dtype(*numbers)), types if len(types) > 1 else set()
        return self._variable(name, place, meta=meta, is_number=True, number_types=mixed)

    def _variable(self, name: str, place: Place, **facts: Any) -> Variable:
        kind = VARIABLE if facts.get("is_number") else BUFFER
        return Variable(name, kind, owner_of(name, self._step.objects), place.without_values(), **facts)

    def _name(self, path: str) -> str:
        """Return a variable's state name. If `state=` has its tensor by the same name, it takes that one's place."""
        name, places = path.rstrip("'"), self._first.places
        if name in self._step.objects and path in places and places[path].value is self._step.objects[name]:
            return name
        return f"{path}_" if path == RNG else path


def _may_be_state(place: Place) -> bool:
    """Return whether a value can be put in a place, and the way to it stays the same from call to call."""
    is_inside = any(ancestor.via is Via.INSIDE and ancestor.label != "__self__" for ancestor in place.lineage())
    return place.can_set and not place.is_hidden and not is_inside
