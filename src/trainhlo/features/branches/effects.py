"""Notes what one path through a statement has done, undoes it, and at the end puts the joined values in place."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.storage import Journal, Storage
from trainhlo.capture.paths import Answers, folded
from trainhlo.capture.session import Session
from trainhlo.features.branches.values import Count, Gradient, Joiner, Unjoinable, Unjoined
from trainhlo.features.rewriting.sites import Site
from trainhlo.objects.place import UNSET, Place
from trainhlo.objects.summaries import CONTAINERS, summary
from trainhlo.objects.walk import Change

Outcome = dict[Hashable, Any]  # the new value of each storage, variable or other place that a path has changed
_Edit = tuple[Hashable, Any, Any, Callable[[Any], Any]]  # a place, its old and its new value, and how to set it


class Effects:
    """Watches all that a statement can reach through the names in it. Raises `Unjoinable` for what it cannot undo."""

    def __init__(
        self,
        session: Session,
        joiner: Joiner,
        site: Site,
        namespace: dict[str, Any],
        variables: dict[str, Any],
        sites_with_copies: set[Site],
    ) -> None:
        self._tracer, self._joiner, self._site, self._sites_with_copies = (
            session.tracer,
            joiner,
            site,
            sites_with_copies,
        )
        self._variables = dict(variables)
        self._places: dict[Hashable, tuple[Any, Callable[[Any], Any]]] = {}  # the old value, and how to set one
        self._draws, self._modes = self._tracer.draw_position, _modes()
        self._copies: dict[str, torch.Tensor] = {}
        self._overwritten: set[Storage] = set()  # whose value some path has made unknown
        mentions = types.FunctionType(site.mentions, namespace)
        roots = [Place.root(name, side) for name, value in variables.items() for side in _sides(value)]
        with torch_private.without_modes():
            self._walk = session.step.walk_from([*roots, Place.root("", mentions)], entering=[id(mentions)])
            self._summaries = [_summary(place.value) for place in self._walk.objects]
        joiner.is_old = self._walk.has_entered
        self._journal, self._assigned = Journal(), dict[int, Any]()
        self._tracer.memory.journals.append(self._journal)
        joiner.gradients.assigned.append(self._assigned)
        self.begin_path(variables)

    def begin_path(self, variables: dict[str, Any]) -> None:
        """Let a path that adds to a loss in place work on a copy, since autograd cannot undo that."""
        for name in self._site.variables if self._site in self._sites_with_copies else ():
            if isinstance(tensor := variables.get(name), torch_private.FakeTensor) and not tensor.is_leaf:
                variables[name] = self._copies[name] = self._joiner.copy(tensor)

    def close(self) -> None:
        self._tracer.memory.journals.pop()
        self._joiner.gradients.assigned.pop()

    def undo(self, variables: dict[str, Any]) -> Outcome:
        """Return what the path has changed, and make everything as it was before."""
        journal, site = self._journal, self._site
        if journal.has_tracked_write:
            self._tracer.attempts.learn(self._sites_with_copies, site, reason=f"{site} writes to what autograd tracks")
        if journal.has_tracked_write or journal.is_final or _modes() != self._modes:
            raise Unjoinable
        outcome: Outcome = {storage: storage.value for storage in journal.before}
        self._overwritten |= {now for now, old in journal.before.items() if now.on_read not in (None, old.on_read)}
        journal.undo()
        for key, old, new, assign in reversed(list(self._edits(variables))):  # a list shrinks from its end
            outcome[key] = new
            self._places[key] = old, assign
            assign(old)
        return outcome

    def join(self, paths: list[tuple[Answers, Outcome]], variables: dict[str, Any]) -> None:
        """Give each place its value on whichever path is taken."""
        memory, joiner = self._tracer.memory, self._joiner
        self._tracer.position.located_graph()
        # Memory first, so that a tensor which is joined below shows what its own path wrote.
        for storage in dict.fromkeys(key for _, outcome in paths for key in outcome if isinstance(key, Storage)):
            values = [(path, new.get(storage) or memory.read_at(storage, storage.root)) for path, new in paths]
            memory.write_at(storage, storage.root, folded(values, joiner.join))
        for key, (old, assign) in reversed(self._places.items()):
            values = [(path, new.get(key, old)) for path, new in paths]
            if not isinstance(key, str):
                assign(folded(values, joiner.join))
            else:
                variables[key] = folded(values, joiner.join if key in self._site.shared else joiner.join_local)
        for storage in self._overwritten:
            joiner.forbid(storage)

    def _edits(self, variables: dict[str, Any]) -> Iterator[_Edit]:
        tracer, gradients = self._tracer, self._joiner.gradients
        for name, copy in self._copies.items():
            original = tracer.storage_of(self._variables[name])
            if tracer.storage_of(copy).written_at:
                self._overwritten.add(original)
                original.on_read = None
            elif variables.get(name) is copy:
                variables[name] = self._variables[name]
        for name in self._site.variables:
            if (new := variables.get(name, UNSET)) is not (old := self._variables.get(name, UNSET)):
                yield name, old, new, functools.partial(variables.__setitem__, name)
        if tracer.draw_position is not self._draws:
            counts = Count(self._draws), Count(tracer.draw_position)
            yield (Count,), *counts, lambda count: setattr(tracer, "draw_position", count.value)
        for leaf, old in list(self._assigned.values()):
            if leaf.grad is not old:
                before, after = (Gradient(gradient, gradients.presence(gradient)) for gradient in (old, leaf.grad))
                yield (Gradient, id(leaf)), before, after, functools.partial(self._set_gradient, leaf)
        with torch_private.without_modes():
            changes = list(self._changes())
        for change in changes:
            yield change.place.location_as_found(), change.before, change.after, change.place.assign

    def _set_gradient(self, leaf: torch.Tensor, gradient: Gradient) -> None:
        leaf.grad = gradient.tensor
        if gradient.tensor is not None:
            self._joiner.gradients.set_presence(gradient.tensor, gradient.exists)

    def _changes(self) -> Iterator[Change]:
        """Yield the changes to Python's objects. Only additions and new values leave the order of items as it was."""
        usage = self._walk.usage
        for holder, (before, keys) in zip(self._walk.objects, self._summaries, strict=True):
            after, later_keys = _summary(holder.value)
            if after != before or later_keys[: len(keys)] != keys:
                raise Unjoinable
            for change in self._walk.changes_in(holder):
                if not usage.has_other_threads or usage.touches(change.place):
                    if change.new is None or change.place.is_hidden or not change.place.can_assign:
                        raise Unjoinable
                    yield change


def _sides(value: Any) -> Iterator[Any]:
    if type(value) is Unjoined:
        yield from (side for each in value.sides for side in _sides(each))
    else:
        yield value


def _summary(value: Any) -> tuple[Any, list[Any]]:
    """Sum up what the places of an object do not show, and list its keys."""
    if isinstance(value, torch_private.FakeTensor):
        return (value.requires_grad, [(name, id(item)) for name, item in vars(value).items() if name[0] != "_"]), []
    whole = summary(value)
    if isinstance(value, dict):
        return whole.rest, whole.keys
    return whole.rest if isinstance(value, CONTAINERS) else whole, []


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
