"""Notices state in the globals and the classes of installed code, so that it counts wherever its file lies.

To walk all that a library's functions can reach would take minutes. So each function's own globals and class are kept
just before it first runs. If the step then turns out to keep state there, they are put back, and join every later walk.
"""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.source import written_by
from trainhlo.objects.calls import Listener, is_importing
from trainhlo.objects.contents import Contents, author, is_builtin_iterator, names_in
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.summaries import is_plain, summary
from trainhlo.objects.walk import Change, Walk

_LOOK_UP_BY_STRING = frozenset({"globals", "eval", "exec", "sys", "importlib", "import_module", "__import__"})


@dataclass
class InstalledRoots:
    """What earlier attempts have found to matter."""

    roots: dict[Any, Any] = field(default_factory=dict)
    entered: dict[int, Any] = field(default_factory=dict)  # the functions and classes on the way to the state
    has_run: dict[Any, types.FunctionType] = field(default_factory=dict)  # a stand-in for each installed function

    def places(self) -> list[Place]:
        return [Place.root(root.__name__, root) for root in self.roots.values()]


class _UnknownContents(Contents):
    """Leaves out the globals that a walk has already, as it has those of the user's own functions."""

    def __init__(self, main: Walk, functions: Collection[int]) -> None:
        super().__init__((), functions, everywhere=True)
        self._known = {place.location_as_found() for place in main.places.values() if place.via is Via.GLOBAL}

    def of(self, place: Place) -> list[Place]:
        inner = super().of(place)
        return [child for child in inner if child.via is not Via.GLOBAL or child.location_as_found() not in self._known]


class InstalledCode(Listener):
    """Watches the functions that a step runs, for what the `main` walk of its objects lacks."""

    def __init__(self, main: Walk, found: InstalledRoots) -> None:
        self._main, self._found = main, found
        self._codes: set[int] = set()
        self._functions: set[int] = set()
        self._walk = Walk(_UnknownContents(main, self._functions), main.usage)
        self._snapshot = Snapshot(self._walk)
        self._filled: dict[Place, Any] = {}  # how a call has left each cache
        held = (place.value for place in main.places.values() if place.via not in (Via.GLOBAL, Via.CELL))
        self._held_modules = sorted(  # as by `self.config = config`, so that any function may get at them
            {value.__name__ for value in held if type(value) is types.ModuleType and author(value) != "framework"}
        )

    def on_new_function(self, frame: types.FrameType) -> None:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED and written_by(code.co_filename) != "framework"
        if id(code) in self._codes or not is_function or is_importing(frame):
            return
        # The real cells are reached through the caller. These lead only to the modules whose attributes it names.
        free = (frame.f_locals.get(name) for name in code.co_freevars)
        cells = tuple(types.CellType(value if issubclass(type(value), types.ModuleType) else None) for value in free)
        names = (*code.co_names, *self._held_modules, *_names_in_strings(frame))
        function = types.FunctionType(code.replace(co_names=names), frame.f_globals, closure=cells)
        if written_by(code.co_filename) == "package":
            self._found.has_run.setdefault((code.co_filename, code.co_firstlineno), function)
        self._codes.add(id(code))
        self._functions.add(id(function))
        subject: Any = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        classes = (subject if issubclass(type(subject), type) else type(subject)).__mro__
        with torch_private.without_modes():
            roots, count = [function, *filter(self._walk.contents.is_entered, classes)], len(self._walk.objects)
            self._walk.extend([Place.root(root.__name__, root) for root in roots], without=self._main)
            self._snapshot.catch_up()
            self._adopt(
                [place for place in self._walk.objects[count:] if _must_be_known(place.value) and not place.is_hidden]
            )

    def check(self) -> None:
        """After a call, end the attempt if it has changed any of this, other than by filling a cache."""
        with torch_private.without_modes():
            changed = list(filter(self._holds_state, self._walk.objects))
            self._snapshot.put_back(only=set(changed)) if changed else None
            self._adopt(changed)

    def _holds_state(self, holder: Place) -> bool:
        value, changes = holder.value, list(self._walk.changes_in(holder))
        now = holder.summary if isinstance(value, types.FunctionType) else summary(value)  # tracing swaps its code
        if not changes and now == holder.summary:
            return False
        may_be_cache = isinstance(value, (dict, set)) or now == holder.summary
        left = now, [summary(change.after) for change in changes]
        return not (may_be_cache and all(map(_fills_cache, changes))) or self._filled.setdefault(holder, left) != left

    def _adopt(self, places: list[Place]) -> None:
        entered, count = self._found.entered, len(self._found.entered)
        for place in places:
            *inner, root = (ancestor.value for ancestor in place.lineage())
            key = (root.__code__.co_filename, root.__code__.co_firstlineno) if inspect.isfunction(root) else id(root)
            root = self._found.roots.setdefault(key, root)
            entered |= {id(value): value for value in (root, *inner) if value is root or isinstance(value, type)}
        if len(entered) > count:
            self._main.usage.walk_again(f"installed code keeps state in {places[0].path}")


def _names_in_strings(frame: types.FrameType) -> list[str]:
    """List the modules and globals that a function may look up by a string, as in `globals()["count"]`."""
    if _LOOK_UP_BY_STRING.isdisjoint(names_in(frame.f_code)[0]):
        return []
    text = " ".join(constant for constant in frame.f_code.co_consts if type(constant) is str)
    return [frame.f_globals.get("__name__", ""), *re.findall(r"[\w.]+", text)]


def _must_be_known(value: Any) -> bool:
    """Return whether the main walk must have an object before the step uses it, since no diff would show that."""
    is_real = isinstance(value, torch.Tensor) and not isinstance(value, torch_private.FakeTensor)
    return is_real or isinstance(value, torch.optim.Optimizer) or is_builtin_iterator(value)


def _fills_cache(change: Change) -> bool:
    """Return whether a change is what a library does once, and would not bear being undone: it registers or builds."""
    if change.before is not UNSET and change.before is not None:
        return False
    is_value = is_plain(change.after) or isinstance(change.after, torch.Tensor)
    return change.place.via in (Via.ITEM, Via.INSIDE) or not is_value
