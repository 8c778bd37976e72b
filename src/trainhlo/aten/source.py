"""Finds the user's lines that are running, for an op's source metadata and for refusals.

A refusal is the `ExportError` for a step that cannot be exported faithfully. It names the user's line, the cause and
the way out. All refusals are raised by `refuse`.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Literal, NamedTuple, NoReturn

import torch

from trainhlo import errors

_OURS = os.path.dirname(errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MODULE_CALL = torch.nn.Module.__call__.__code__


class Line(NamedTuple):
    """One frame of a call stack."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}, in {self.function}' + (f"\n    {code}" if code else "")


class Origin(NamedTuple):
    """Where in the step an op was called."""

    stack: tuple[Line, ...] = ()  # outermost first
    modules: tuple[torch.nn.Module, ...] = ()  # outermost first
    functions: tuple[str, ...] = ()  # the torch functions that were being called, outermost first
    phase: str = "forward"
    optimizer: str | None = None  # its key in the state


@functools.cache
def written_by(file: str) -> Literal["framework", "package", "user"]:
    """Classify a source file: Python, PyTorch and trainhlo are the framework, and other installed code a package."""
    if file.startswith((_OURS, _TORCH, "<frozen")):
        return "framework"
    if "site-packages" in file or "dist-packages" in file:
        return "package"
    return "framework" if file.startswith(_STANDARD_LIBRARY) else "user"


def call_stack() -> tuple[tuple[Line, ...], tuple[torch.nn.Module, ...]]:
    """Return the step's lines and the `nn.Module`s that are running, outermost first."""
    lines: list[Line] = []
    modules: list[torch.nn.Module] = []
    scope = RefusalScope.current()
    frame: FrameType | None = sys._getframe(1) if scope.frame else None
    while frame is not None and frame is not scope.frame:
        code = frame.f_code
        if code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif written_by(code.co_filename) != "framework" or code.co_filename.endswith("grad_scaler.py"):
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(reversed(lines)), tuple(reversed(modules))


def lines_of(error: BaseException) -> list[Line]:
    """Return the step's lines that were running when an exception was raised, outermost first."""
    frames = traceback.extract_tb(error.__traceback__)
    return [Line(f.filename, f.lineno or 0, f.name) for f in frames if written_by(f.filename) != "framework"]


def own_line(stack: Iterable[Line]) -> Line | None:
    """Return the innermost line that the user wrote or, if there is none, the innermost line."""
    lines = list(stack)
    return next(reversed([line for line in lines if written_by(line.file) == "user"] or lines), None)


class RefusalScope:
    """A `with` block in which a step runs. It ends by raising the first refusal that happened inside it.

    The step may catch a refusal and go on along a path that eager PyTorch would not take, so raising once is not
    enough. `definition` is the line to blame when none of the step's lines is running.
    """

    def __init__(self, definition: Sequence[Line] = ()) -> None:
        self.definition = definition
        self.frame: FrameType | None = None  # frames from here outwards are not the step's
        self.first_refusal: errors.ExportError | None = None
        self._thread = threading.get_ident()

    @staticmethod
    def current() -> RefusalScope:
        """Return this thread's innermost scope. A helper thread of the step has none, and shares the newest."""
        own = [scope for scope in _open_scopes if scope._thread == threading.get_ident()]
        return (own or _open_scopes or [RefusalScope()])[-1]

    def __enter__(self) -> None:
        self.frame = sys._getframe(1)
        _open_scopes.append(self)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _open_scopes.remove(self)
        self.frame = None
        if self.first_refusal not in (None, error) and isinstance(error, Exception | None):
            raise self.first_refusal from None  # type: ignore[misc]


_open_scopes: list[RefusalScope] = []


def refuse(cause: str, way_out: str, at: Sequence[Line] = (), error: Exception | None = None) -> NoReturn:
    """Raise the `ExportError` for a step that cannot be exported, chained to `error` if that caused it.

    The message names the lines `at`, or else the step's lines that are running, or else the step's definition.
    """
    scope = RefusalScope.current()
    if scope.first_refusal is None:
        lines = at or call_stack()[0] or scope.definition
        if any(line.file.endswith("grad_scaler.py") for line in lines):
            cause = "GradScaler decides on the host whether to skip a step, which an exported program cannot do"
            way_out = "Use bfloat16 autocast, which needs no scaler, or multiply the loss by a fixed scale."
        line = own_line(lines)
        place = f"{line.file}:{line.number}: " if line else ""
        message = "\n".join([f"{place}{cause}.", way_out, *(f"  {line}" for line in lines[-6:])])
        scope.first_refusal = errors.ExportError(message)
        scope.first_refusal.__cause__ = error
    raise scope.first_refusal
