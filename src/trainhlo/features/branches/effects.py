"""Notes what one path through a statement has done, undoes it, and at the end puts the joined values in place."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.storage import Journal, Storage
from trainhlo.capture.bytecode import Statement
from trainhlo.capture.fork import Answers, folded
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches.values import Count, Gradient, Joiner, Unjoinable
from trainhlo.objects import places
from trainhlo.objects.links import CONTAINERS, MAX_ITEMS, UNSET, Link, Links, Via, is_plain, summary
from trainhlo.objects.step import Step
from trainhlo.objects.walk import HeapWalk

Outcome = dict[Hashable, Any]  # the new value of each storage, variable or other place that a path has changed


class Effects:
    """Watches all that a statement can reach through the names in it. Raises `Unjoinable` for what it cannot undo."""

    def __init__(
        self,
        step: Step,
        tracer: Tracer,
        joiner: Joiner,
        statement: Statement,
        namespace: dict[str, Any],
        variables: dict[str, Any],
    ) -> None:
        self._tracer, self._joiner, self._statement, self._namespace = tracer, joiner, statement, namespace
        self._variables = dict(variables)
        self._globals = {name: namespace.get(name, UNSET) for name in statement.names}
        self._places: dict[Hashable, tuple[Any, Callable[[Any], Any]]] = {}  # the old value, and how to set one
        self._draws, self._modes = tracer.draw_position, _modes()
        self._copies: dict[str, torch.Tensor] = {}
        self._overwritten: set[Storage] = set()
        with torch_private.without_modes():
            self._heap = HeapWalk(step.functions, dict(self._roots(step)), step.usage, only_declared=True)
            self._summaries = [_summary(found.value) for found in self._heap.found]
        joiner.is_old = lambda value: id(value) in self._heap.held
        self._journal, self._assigned = Journal(), dict[int, Any]()
        tracer.memory.journals.append(self._journal)
        tracer.gradients.assigned.append(self._assigned)
        self.begin_path(variables)

    def _roots(self, step: Step) -> Iterator[tuple[str, Any]]:
        is_users = Links(step.functions).is_users
        for name in self._statement.names:
            for place, values in enumerate((self._variables, self._globals, sys.modules)):
                value = values.get(name)
                is_own_module = isinstance(value, types.ModuleType) and is_users(value)
                yield f"{name}{place}", vars(value) if is_own_module else value

    def begin_path(self, variables: dict[str, Any]) -> None:
        """Let a path that adds to a loss in place work on a copy, since autograd cannot undo that."""
        for name in self._statement.names if self._statement in self._tracer.lessons.with_copies else ():
            if isinstance(tensor := variables.get(name), torch_private.FakeTensor) and not tensor.is_leaf:
                variables[name] = self._copies[name] = self._joiner.copy(tensor)

    def close(self) -> None:
        self._tracer.memory.journals.pop()
        self._tracer.gradients.assigned.pop()

    def undo(self, variables: dict[str, Any]) -> Outcome:
        """Return what the path has changed, and make everything as it was before."""
        tracer, journal = self._tracer, self._journal
        if journal.has_tracked_write:
            tracer.lessons.learn(tracer.lessons.with_copies, self._statement)
        if journal.has_tracked_write or journal.is_final or _modes() != self._modes:
            raise Unjoinable
        outcome: Outcome = {storage: storage.value for storage in journal.before}
        journal.undo()
        for key, old, new, assign in reversed(list(self._changes(variables))):  # a list shrinks from its end
            outcome[key] = new
            self._places[key] = old, assign
            assign(old)
        return outcome

    def join(self, paths: list[tuple[Answers, Outcome]], variables: dict[str, Any]) -> None:
        """Give each place its value on whichever path is taken."""
        memory = self._tracer.memory
        self._tracer.position.located_graph()

        def joined(key: Hashable, old: Callable[[], Any]) -> Any:
            return folded([(path, new[key] if key in new else old()) for path, new in paths], self._joiner.join)

        # Memory first, so that a tensor which is joined below shows what its own path wrote.
        for storage in dict.fromkeys(key for _, outcome in paths for key in outcome if isinstance(key, Storage)):
            memory.write_at(
                storage, storage.root, joined(storage, functools.partial(memory.read_at, storage, storage.root))
            )
        for key, (old, assign) in reversed(self._places.items()):
            if isinstance(key, str):
                if key in self._statement.live:
                    variables[key] = folded(
                        _bound([(path, new.get(key, old)) for path, new in paths]), self._joiner.join
                    )
            else:
                assign(joined(key, functools.partial(lambda value: value, old)))
        for storage in self._overwritten:
            self._joiner.forbid(storage)

    def _changes(self, variables: dict[str, Any]) -> Iterator[tuple[Hashable, Any, Any, Callable[[Any], Any]]]:
        """Yield each changed place with its old and its new value, and the function that sets it."""
        tracer = self._tracer
        for name, copy in self._copies.items():
            original = tracer.storage_of(self._variables[name])
            if tracer.storage_of(copy).written_at:
                self._overwritten.add(original)
                original.on_read = None
            elif variables[name] is copy:
                variables[name] = self._variables[name]
        for name in self._statement.code.co_varnames + tuple(variables.keys() - self._statement.code.co_varnames):
            if (new := variables.get(name, UNSET)) is not (old := self._variables.get(name, UNSET)):
                yield name, old, new, functools.partial(variables.__setitem__, name)
        for name, old in self._globals.items():
            if (new := self._namespace.get(name, UNSET)) is not old:
                link = Link(Via.ITEM, name, None, name)
                yield (Via.GLOBAL, name), old, new, functools.partial(places.assign, self._namespace, link)
        if tracer.draw_position is not self._draws:
            positions = (Count(each) for each in (self._draws, tracer.draw_position))
            yield (Tracer, "draws"), *positions, lambda count: setattr(tracer, "draw_position", count.value)  # type: ignore[misc]
        for leaf, old in list(self._assigned.values()):
            if leaf.grad is not old:
                gradients = (Gradient(each, tracer.gradients.presence(each)) for each in (old, leaf.grad))
                yield (id(leaf), "grad"), *gradients, functools.partial(self._set_gradient, leaf)  # type: ignore[misc]
        with torch_private.without_modes():
            changes = list(self._heap_changes())
        for holder, link, old, new in changes:
            yield (id(holder), link.via, link.label), old, new, functools.partial(places.assign, holder, link)

    def _set_gradient(self, leaf: torch.Tensor, gradient: Gradient) -> None:
        leaf.grad = gradient.tensor
        if gradient.tensor is not None:
            self._tracer.gradients.set_presence(gradient.tensor, gradient.exists)

    def _heap_changes(self) -> Iterator[tuple[Any, Link, Any, Any]]:
        heap = self._heap
        for found, summed_up in zip(heap.found, self._summaries, strict=True):
            holder = found.value
            if _summary(holder) != summed_up:
                raise Unjoinable
            old, new = [each.link for each in heap.held[id(holder)]], list(heap.links.of(holder))
            if len(old) == len(new) and all(
                a.value is b.value and a.label == b.label for a, b in zip(old, new, strict=True)
            ):
                continue
            before, after = ({(link.via, link.label): link for link in links} for links in (old, new))
            # Only additions can be undone, and leave the order as it was.
            if len(before) < len(old) or [key for key in after if key in before] != list(before):
                raise Unjoinable
            for key, link in after.items():
                value = before[key].value if key in before else UNSET
                is_same = value is link.value or (is_plain(value) and _is_equal(value, link.value))
                if not is_same and (not heap.usage.has_company or heap.usage.touches(holder, link)):
                    if link.is_hidden or not places.can_assign(holder, link):
                        raise Unjoinable
                    yield holder, link, value, link.value


def _bound(paths: list[tuple[Answers, Any]]) -> list[tuple[Answers, Any]]:
    """Leave out the paths on which a variable has no value. To read it there would be an error."""
    return [path for path in paths if path[1] is not UNSET] or paths[:1]


def _is_equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) and summary(first) == summary(second) != "number"


def _summary(value: Any) -> Any:
    """Sum up what links do not show of an object."""
    if isinstance(value, torch_private.FakeTensor):
        return value.requires_grad, [(name, id(item)) for name, item in vars(value).items() if name[0] != "_"]
    return None if isinstance(value, CONTAINERS) and len(value) < MAX_ITEMS else summary(value)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
