"""Refuses a step that uses state which a walk cannot see into, before that state changes.

That is an iterator, whose position Python does not show and cannot turn back, or an object that is written in C.
"""

from __future__ import annotations

import contextlib
import io
import threading
import types
from collections.abc import Iterator
from typing import Any

from trainhlo.aten import per_thread
from trainhlo.aten.source import refuse
from trainhlo.objects.calls import Listener
from trainhlo.objects.contents import is_builtin_iterator
from trainhlo.objects.place import Place, instance_dict, slot_values
from trainhlo.objects.summaries import summary
from trainhlo.objects.walk import Walk

IN_THE_LOOP = "Do that in your loop, and pass what the step needs of it as a tensor argument."
# Objects of these modules hold no state of a step's, or tracing itself deals with them.
_HARMLESS = {"builtins", "_thread", "_contextvars", "_abc", "functools", "weakref", "types", "torch", "numpy"}
_MAY_WRITE = ("__call__", "__setitem__", "__delitem__", "__iadd__")


class _Tripwire:
    """Stands in an iterator's place. For other threads it is that iterator."""

    def __init__(self, iterator: Any, path: str) -> None:
        self._iterator, self._path, self._thread = iterator, path, threading.get_ident()

    def _used(self) -> Any:
        if threading.get_ident() == self._thread:
            refuse(f"the step advances an iterator ({self._path}), which the program would not do", IN_THE_LOOP)
        return self._iterator

    def __iter__(self) -> _Tripwire:
        return self

    def __next__(self) -> Any:
        return next(self._used())

    def __call__(self, *args: Any) -> Any:
        return self._used()(*args)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._iterator, name)
        return getattr(self._used(), name) if callable(attribute) else attribute


def _is_iterator(value: Any) -> bool:
    """Return whether a value is a built-in iterator that may have more to give, or a method of one."""
    if isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
        value = value.__self__
    return is_builtin_iterator(value) and getattr(value, "gi_frame", True) is not None


def _is_opaque(place: Place, walk: Walk) -> bool:
    value, kind = place.value, type(place.value)
    is_seen_into = walk.children[id(value)] or instance_dict(value) or slot_values(value) or summary(value) is not kind
    is_harmless = str(kind.__module__).partition(".")[0] in _HARMLESS or isinstance(value, io.IOBase)
    return not is_seen_into and not is_harmless


class OpaqueObjects(Listener):
    """Guards those objects of a walk."""

    def __init__(self, walk: Walk) -> None:
        self._iterators = [place for place in walk.places.values() if _is_iterator(place.value) and place.can_set]
        self.receivers: dict[int, Place] = {id(place.value): place for place in walk.objects if _is_opaque(place, walk)}

    def on_builtin(self, caller: types.FrameType, function: Any) -> None:
        self._check(function.__self__, function.__name__)

    def _check(self, receiver: Any, name: str) -> None:
        if place := self.receivers.get(id(receiver)):
            refuse(f"the step calls {place.path}.{name}, which is written in C and may keep state", IN_THE_LOOP)

    def _checked(self, method: Any) -> Any:
        def checked(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._check(receiver, method.__name__)
            return method(receiver, *args, **kwargs)

        return checked

    def _unreported_methods(self) -> Iterator[per_thread.Replacement]:
        """Guard the methods that pybind11 has bound, since a profile function does not hear of their calls."""
        for cls in {base for place in self.receivers.values() for base in type(place.value).__mro__}:
            for name, member in list(vars(cls).items()):
                if type(member).__name__ == "instancemethod" and (name[0] != "_" or name in _MAY_WRITE):
                    yield cls, name, self._checked(member.__func__)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Wrap one call of the step."""
        with per_thread.replaced(list(self._unreported_methods())), contextlib.ExitStack() as stack:
            for place in self._iterators:
                if not place.is_hidden and place.get() is place.value:
                    place.set(tripwire := _Tripwire(place.value, place.path))
                    stack.callback(_remove, place, tripwire)
            yield


def _remove(place: Place, tripwire: _Tripwire) -> None:
    if place.get() is tripwire:
        place.set(place.value)
