"""Replaces attributes of modules and classes for one thread. Other threads go on calling the originals."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

Replacement = tuple[Any, str, Any]  # a module or class, an attribute's name, and the value for this thread


@contextlib.contextmanager
def replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    """Apply the replacements inside the block. One in a module must be a function."""
    thread, imported, originals = threading.get_ident(), set(sys.modules), {}
    with contextlib.ExitStack() as stack:
        for holder, name, value in replacements:
            if isinstance(holder, types.ModuleType):
                either = only_here(value, original := getattr(holder, name))
                originals[id(either)] = original
                stack.enter_context(mock.patch.object(holder, name, either))
            else:
                stack.enter_context(replaced_where(lambda: threading.get_ident() == thread, holder, name, value))
        try:
            yield
        finally:
            # A module that was imported meanwhile may have copied a replacement, by `from torch import cond`.
            for name in set(sys.modules) - imported:
                namespace = getattr(sys.modules.get(name), "__dict__", {})
                if copied := {
                    key: originals[id(value)] for key, value in list(namespace.items()) if id(value) in originals
                }:
                    namespace.update(copied)


def replaced_where(applies: Callable[[], bool], cls: type, name: str, value: Any) -> AbstractContextManager[Any]:
    """Replace a class's attribute inside the block, on the threads on which `applies()`."""
    return mock.patch.object(cls, name, _ClassAttribute(inspect.getattr_static(cls, name), value, applies))


def only_here(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that is `replacement` on this thread and `original` on others, to put among globals."""
    thread = threading.get_ident()

    @functools.wraps(original, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return either


class _ClassAttribute:
    """A class's attribute that is `value` on some threads and `original` on all others."""

    def __init__(self, original: Any, value: Any, applies: Callable[[], bool]) -> None:
        self._original, self._value, self._applies = original, value, applies

    def __get__(self, instance: Any, cls: type) -> Any:
        attribute = self._value if self._applies() else self._original
        return attribute.__get__(instance, cls) if hasattr(attribute, "__get__") else attribute
