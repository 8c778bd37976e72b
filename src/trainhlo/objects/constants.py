"""Lists the Python values that a program has frozen, for its signature."""

from __future__ import annotations

import enum
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from trainhlo.objects.place import Place, Via
from trainhlo.objects.usage import MODULE_INTERNALS
from trainhlo.objects.walk import Walk

SCALARS = (bool, int, float, str, type(None), enum.Enum, np.bool_, np.integer, np.floating)
_MAX_LISTED = 16  # items of a list
_TEXT = "<text>"  # in place of a string, which may be a token or a path


def constants_of(walk: Walk, varying: Collection[str]) -> dict[str, Any]:
    """Return the numbers, strings and flags that a step reads, by path. `walk` is from after tracing."""
    by_path: dict[str, Any] = {}
    entered: set[int] = set()
    pending = list(walk.roots)
    for place in pending:  # breadth first: the list grows
        if not is_constant(place.value):
            if id(place.value) in walk.children and id(place.value) not in entered:
                entered.add(id(place.value))
                pending += _read_from(walk, place.value)
            continue
        is_private = any(os.path.isabs(ancestor.label) for ancestor in place.lineage())  # a dict's key is a file
        path, listed = place.path, _listed(place.value)
        if listed not in (None, ()) and not is_private and path not in varying and f"{path}.0" not in varying:
            while repr(by_path.setdefault(path, listed)) != repr(listed):  # two functions may share a name
                path += "'"
    return by_path


def is_constant(value: Any) -> bool:
    is_row = type(value) in (tuple, torch.Size) or (type(value) is list and len(value) > _MAX_LISTED)
    return all(isinstance(item, SCALARS) for item in value) if is_row else isinstance(value, SCALARS)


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
        elif usage.reads(place) if is_constant(place.value) else usage.touches(place):
            yield place
