"""Finds the user's lines that are running, for an op's source metadata and for refusals.

A refusal is the `ExportError` for a step that cannot be exported faithfully. It names the user's line, the cause and
the way out. All refusals go through `note` or `refuse`.
"""

from __future__ import annotations

import enum
import functools
import importlib.util
import itertools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple, NoReturn

import torch

from trainhlo import errors

_OURS = os.path.dirname(errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# PyTorch and trainhlo call these themselves while a step runs.
_DEPENDENCIES = ("numpy", "jax", "jaxlib", "ml_dtypes", "sympy", "mpmath", "typing_extensions")
_ORIGINS = (spec.origin for spec in map(importlib.util.find_spec, _DEPENDENCIES) if spec and spec.origin)
_FRAMEWORK = (_OURS, _TORCH, "<frozen", *(origin.removesuffix("__init__.py") for origin in _ORIGINS))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MAX_FINDINGS = 12
_MODULE_CALL = torch.nn.Module.__call__.__code__


class Line(NamedTuple):
    """One frame of a call stack."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return self._text(self.file)

    @property
    def short_file(self) -> str:
        """The file's path within its package, or else its name. An artifact must not tell where the user works."""
        return _within_package(self.file)

    def portable(self) -> str:
        """Return the text to save in an artifact."""
        return self._text(self.short_file)

    def _text(self, file: str) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f'File "{file}", line {self.number}, in {self.function}' + (f"\n    {code}" if code else "")


@functools.cache
def _within_package(file: str) -> str:
    path = Path(file)
    packages = list(itertools.takewhile(lambda folder: folder.name and (folder / "__init__.py").exists(), path.parents))
    return path.relative_to((packages[-1] if packages else path).parent).as_posix()


class Origin(NamedTuple):
    """Where in the step an op was called."""

    stack: tuple[Line, ...] = ()  # outermost first
    modules: tuple[torch.nn.Module, ...] = ()  # outermost first
    functions: tuple[str, ...] = ()  # the torch functions that were being called, outermost first
    phase: str = "forward"
    optimizer: str | None = None  # its key in the state
    recomputation: int = 0  # the number, within the call, of the latest one; see `recomputation.py`
    is_repeated: bool = False  # whether that one has computed this op
    collective: int = 0  # for a collective, its number within the call


@functools.cache
def written_by(file: str) -> Literal["framework", "package", "user"]:
    """Classify a source file. The framework is the code that we know: Python, PyTorch, NumPy, JAX and trainhlo.

    Other installed code is a package. It must be treated as the user's is, except to choose a message or to save time.
    """
    if file.startswith(_FRAMEWORK):
        return "framework"
    if "site-packages" in file or "dist-packages" in file:
        return "package"
    return "framework" if file.startswith(_STANDARD_LIBRARY) else "user"


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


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
        elif written_by(code.co_filename) != "framework":
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(reversed(lines)), tuple(reversed(modules))


def step_frames() -> Iterator[FrameType]:
    """Yield the frames from the caller's out to the step function's, ours included."""
    frame: FrameType | None = sys._getframe(1)
    end = RefusalScope.current().frame
    while frame is not None and frame is not end:
        yield frame
        frame = frame.f_back


def calling_frame() -> FrameType | None:
    """Return the innermost frame of the step that is not ours."""
    return next((frame for frame in step_frames() if not is_ours(frame.f_code.co_filename)), None)


def user_level() -> int:
    """Return the `stacklevel` at which a warning of our caller names the line that called trainhlo."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((i for i, frame in enumerate(frames, 1) if written_by(frame.f_code.co_filename) != "framework"), 1)


def lines_of(error: BaseException) -> list[Line]:
    """Return the step's lines that were running when an exception was raised, outermost first."""
    frames = traceback.extract_tb(error.__traceback__)
    return [Line(f.filename, f.lineno or 0, f.name) for f in frames if written_by(f.filename) != "framework"]


def own_line(stack: Iterable[Line]) -> Line | None:
    """Return the innermost line that the user wrote or, if there is none, the innermost line."""
    lines = list(stack)
    return next(reversed([line for line in lines if written_by(line.file) == "user"] or lines), None)


class Code(enum.Enum):
    """The kind of a finding, for code that must tell them apart. An `ExportError` has its findings' in `codes`."""

    UNSUPPORTED = enum.auto()
    TOO_MANY_PATHS = enum.auto()
    UNKNOWN_CAUSE = enum.auto()
    FAILS_IN_EAGER = enum.auto()


class Finding(NamedTuple):
    """One reason to refuse a step."""

    code: Code
    line: Line | None
    message: str
    error: BaseException | None


class RefusalScope:
    """A `with` block in which a step runs. The outermost one ends by raising all refusals that happened inside it.

    The step may catch a refusal and go on along a path that eager PyTorch would not take, so raising once is not
    enough. `definition` is the line to blame when none of the step's lines is running. An `apart` scope counts as
    outermost.
    """

    def __init__(self, definition: Sequence[Line] = (), apart: bool = False) -> None:
        self.definition, self._is_apart = definition, apart
        self.frame: FrameType | None = None  # frames from here outwards are not the step's
        self.findings: list[Finding] = []
        self.is_stopped = False
        self._thread = threading.get_ident()

    @staticmethod
    def current() -> RefusalScope:
        """Return this thread's innermost scope. A helper thread of the step has none, and shares the newest."""
        of_thread = [scope for scope in _open_scopes if scope._thread == threading.get_ident()]
        return (of_thread or _open_scopes or [RefusalScope()])[-1]

    def __enter__(self) -> RefusalScope:
        outer = [scope for scope in _open_scopes if scope._thread == self._thread and not self._is_apart]
        self._is_outermost, self.findings = not outer, outer[-1].findings if outer else []
        self.frame = sys._getframe(1)
        _open_scopes.append(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _open_scopes.remove(self)
        self.frame = None
        is_due = self.findings and (self._is_outermost or self.is_stopped) and isinstance(error, Exception | None)
        if is_due and str(error) != _message(self.findings):
            self.stop_if_refused()

    def stop_if_refused(self) -> None:
        """Raise the `ExportError` for all findings so far, if there are any."""
        if self.findings:
            self.is_stopped = True
            error = errors.ExportError(_message(self.findings))
            error.codes = frozenset(finding.code for finding in self.findings)
            raise error from next(filter(None, (finding.error for finding in self.findings)), None)


_open_scopes: list[RefusalScope] = []


def _message(findings: list[Finding]) -> str:
    first, *rest = (finding.message for finding in findings)
    return "\n\n".join(
        [first, f"The step is refused for {len(rest)} more reason{'s' * (len(rest) > 1)}:", *rest] if rest else [first]
    )


def note(
    cause: str, way_out: str, at: Sequence[Line] = (), error: BaseException | None = None, code: Code = Code.UNSUPPORTED
) -> None:
    """Refuse the step, but let tracing go on, so that one `ExportError` lists all that is wrong.

    The message names the lines `at`, or else the step's lines that are running, or else the step's definition. A line
    is blamed once, since a second finding there tends to follow from the first.
    """
    scope = RefusalScope.current()
    lines = at or call_stack()[0] or scope.definition
    line = own_line(lines)
    if not scope.is_stopped and all(finding.line != line for finding in scope.findings):
        place = f"{line.file}:{line.number}: " if line else ""
        scope.findings.append(
            Finding(code, line, "\n".join([f"{place}{cause}.", way_out, *(f"  {x}" for x in lines[-6:])]), error)
        )
    if scope.frame is None or len(scope.findings) >= _MAX_FINDINGS:
        scope.stop_if_refused()


def refuse(
    cause: str, way_out: str, at: Sequence[Line] = (), error: BaseException | None = None, code: Code = Code.UNSUPPORTED
) -> NoReturn:
    """Do what `note` does, and raise the `ExportError` at once, chained to `error` if that caused it."""
    note(cause, way_out, at, error, code)
    RefusalScope.current().stop_if_refused()
    raise AssertionError("a refusal always leaves a finding")
