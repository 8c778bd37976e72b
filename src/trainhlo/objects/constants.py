"""Lists the Python values that a program has frozen, and notices when the user's loop changes one of them."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainhlo.objects.place import UNSET, Place, Via, cell_value, strong
from trainhlo.objects.usage import MODULE_INTERNALS
from trainhlo.objects.walk import Walk

_SCALARS = (bool, int, float, str, type(None), enum.Enum, np.bool_, np.integer, np.floating)
_MAX_LISTED = 16  # items of a list
_TEXT = "<text>"  # in place of a string, which may be a token or a path

Fetch = Callable[[Any], Any]


@dataclass(eq=False)
class _Holder:
    """An object on the way to frozen values. It is found anew from its parent each time, since it may be replaced."""

    fetch: Fetch | None  # from the parent
    remembered: Callable[[], Any]  # for when the parent is gone; it keeps none of the user's objects alive
    values: list[tuple[Fetch, Any, str]] = field(default_factory=list)  # with the value at export, and the path
    holders: list[_Holder] = field(default_factory=list)


class Constants:
    """The numbers, strings and flags that a step reads. `walk` is a walk after tracing. `varying` is left out."""

    def __init__(self, walk: Walk, varying: Collection[str]) -> None:
        self.by_path: dict[str, Any] = {}
        self._top, self._warned = _Holder(None, _nothing), set[str]()
        entered: set[int] = set()
        pending = [(self._top, None, root) for root in walk.roots]
        for parent, owner, place in pending:  # breadth first: the list grows
            fetch, value = _fetcher(owner, place), place.value
            if _is_constant(value):
                if place.path not in varying and f"{place.path}.0" not in varying:
                    self._add(parent, owner, place, fetch)
            elif id(value) in walk.children and (place.via is Via.CLASS or id(value) not in entered):
                # An instance may come to have its own value for a class's attribute, so each is asked itself.
                if place.via is not Via.CLASS:
                    entered.add(id(value))
                parent.holders.append(holder := _Holder(fetch, _remember(owner, place)))
                subject = owner if place.via is Via.CLASS else value
                pending += [(holder, subject, child) for child in _read_from(walk, value)]
        _prune(self._top)

    def _add(self, parent: _Holder, owner: Any, place: Place, fetch: Fetch | None) -> None:
        try:
            value = fetch(owner) if fetch else place.value
        except Exception:  # the holder's own __getattribute__ objects to the name
            value, fetch = place.value, None
        if not _is_constant(value):
            return
        is_private = any(os.path.isabs(ancestor.label) for ancestor in place.lineage())  # a dict's key is a file
        if (listed := _listed(value)) not in (None, ()) and not is_private:
            path = place.path
            while repr(self.by_path.setdefault(path, listed)) != repr(listed):  # two functions may share a name
                path += "'"
        if place.via in (Via.CELL, Via.GLOBAL):  # the function may be gone while the variable lives on
            parent.holders.append(parent := _Holder(None, _variable_home(owner, place)))
            fetch = _variable_fetcher(place)
        if fetch:
            parent.values.append((fetch, value.copy() if isinstance(value, list) else value, place.path))

    def __call__(self) -> None:
        """Warn of each value that is no longer as it was at export, once."""
        for path, frozen, now in _changes(self._top, None):
            if path not in self._warned:
                warnings.warn(
                    f"{path} was {frozen!r:.80} at export and is {now!r:.80} now, but the program has frozen it. "
                    "Pass it to the step as a tensor, or export again.",
                    stacklevel=3,  # the caller of the step
                )
                self._warned.add(path)

    def __reduce__(self) -> Any:
        return _nothing, ()  # a copy of an exported step watches nothing


def _nothing() -> None:
    return None


def _is_constant(value: Any) -> bool:
    is_row = type(value) in (tuple, torch.Size) or (type(value) is list and len(value) > _MAX_LISTED)
    return all(isinstance(item, _SCALARS) for item in value) if is_row else isinstance(value, _SCALARS)


def _listed(value: Any) -> Any:
    """Return a constant as the signature holds it: short, of a built-in type, and without text."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_listed, value)) if len(value) <= _MAX_LISTED else f"<{len(value)} values>"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return _TEXT
    kind = next((kind for kind in (bool, int, float) if isinstance(value, kind)), None)
    return kind(value) if kind else value if value is None else value.item()


def _read_from(walk: Walk, holder: Any) -> Iterator[Place]:
    held, usage = walk.children[id(holder)], walk.usage
    if isinstance(holder, dict):  # a step that names some keys is taken to read just those
        named = [child for child in held if child.label in usage.strings or usage.names(child.label)]
        held = named or held
    for place in held:
        if place.via is Via.ATTRIBUTE and place.label in MODULE_INTERNALS and isinstance(holder, torch.nn.Module):
            if place.label.endswith("hooks"):
                yield place
        elif usage.reads(place) if _is_constant(place.value) else usage.touches(place):
            yield place


def _fetcher(owner: Any, place: Place) -> Fetch | None:
    """Return the function that follows a link from its holder, or None for a link that cannot change."""
    via, label, key = place.via, place.label, place.key
    if via is Via.ATTRIBUTE:
        return lambda holder: getattr(holder, label)
    if place.is_item and isinstance(key, _SCALARS):
        # `get` would not add the key to a defaultdict.
        return (lambda holder: holder.get(key, UNSET)) if isinstance(owner, dict) else lambda holder: holder[key]
    if via is Via.CLASS:
        return lambda instance: instance
    if via in (Via.CELL, Via.GLOBAL):
        fetch, home = _variable_fetcher(place), _variable_home(owner, place)
        return lambda function: fetch(function.__closure__[key] if via is Via.CELL else home())
    return None


def _variable_fetcher(place: Place) -> Fetch:
    name = place.label.rpartition(".")[2]
    return cell_value if place.via is Via.CELL else lambda namespace: namespace[name]


def _variable_home(function: Any, place: Place) -> Callable[[], Any]:
    """Return a getter for the cell or the globals that hold a variable. Only a cell of plain data is kept alive."""
    weak, key = weakref.ref(function), place.key
    if place.via is Via.CELL:
        cell = function.__closure__[key] if _is_data(place.value) else None
        return lambda: cell if cell is not None else (alive := weak()) and alive.__closure__[key]
    name = key or function.__globals__.get("__name__")
    if key or getattr(sys.modules.get(name), "__dict__", None) is function.__globals__:
        return lambda: getattr(sys.modules.get(name), "__dict__", None)
    return lambda: (alive := weak()) and alive.__globals__


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) is types.SimpleNamespace:
        value = vars(value)
    if type(value) in (dict, list, tuple) and depth:
        return all(_is_data(item, depth - 1) for item in (value.values() if type(value) is dict else value))
    return isinstance(value, _SCALARS)


def _remember(owner: Any, place: Place) -> Callable[[], Any]:
    value = owner if place.via is Via.CLASS else place.value
    if place.via is Via.GLOBAL or (place.via is Via.CELL and _is_data(value)):
        fetch, home = _variable_fetcher(place), _variable_home(owner, place)
        return lambda: fetch(home())
    with contextlib.suppress(TypeError):
        return weakref.ref(value)
    return (lambda: value) if _is_data(value) else _nothing


def _prune(holder: _Holder) -> bool:
    holder.holders = list(filter(_prune, holder.holders))
    return bool(holder.values or holder.holders)


def _changes(holder: _Holder, parent: Any) -> list[tuple[str, Any, Any]]:
    changed, subject = [], None
    try:
        subject = strong(holder.fetch(parent)) if holder.fetch and parent is not None else holder.remembered()
        for fetch, frozen, path in holder.values if subject is not None else ():
            now = fetch(subject)
            if now is not frozen and not (isinstance(now, (*_SCALARS, tuple, list)) and now == frozen):
                changed.append((path, frozen, now))
    except Exception:
        pass  # the loop has taken the object apart, so the step could not run in eager either
    for inner in holder.holders:
        changed += _changes(inner, subject)
    return changed
