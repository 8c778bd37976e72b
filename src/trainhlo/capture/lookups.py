"""Finds the set or dict in which the step looks for a number, as in `if step in milestones`.

Python asks for the number's hash and not for a comparison. Knowing the keys, that becomes a branch for each.
"""

from __future__ import annotations

import inspect
from typing import Any

from trainhlo.aten.source import calling_frame
from trainhlo.capture.bytecode import flow_of


def searched_keys() -> list[Any] | None:
    """Return the numbers among the keys of what is being searched, or None if that is not known for sure."""
    frame = calling_frame()
    if frame is None or not (searched := flow_of(frame.f_code).searched(frame.f_lasti)):
        return None
    load, attributes = searched
    name = load.argval[-1] if "FAST" in load.opname and isinstance(load.argval, tuple) else load.argval
    scope = frame.f_globals if load.opname == "LOAD_GLOBAL" else frame.f_locals
    container = name if load.opname == "LOAD_CONST" else scope.get(name)
    for attribute in attributes:
        container = inspect.getattr_static(container, attribute, None)
    if isinstance(container, (dict, set, frozenset)) and all(type(key) in (int, float, str) for key in container):
        return [key for key in container if not isinstance(key, str)]
    return None
