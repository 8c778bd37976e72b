"""Where in the user's code an op comes from, and refusals that point there."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

from trainhlo.errors import ExportError

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Untraceable(Exception):
    """Raised with a cause and a way out by code that does not know the user's line. The tracer adds that."""


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}, in {self.function}' + (f"\n    {code}" if code else "")


class Origin(NamedTuple):
    stack: tuple[Line, ...] = ()  # outermost first
    modules: tuple[torch.nn.Module, ...] = ()  # outermost first
    functions: tuple[str, ...] = ()  # the torch functions that were being called, outermost first
    phase: str = "forward"
    optimizer: str | None = None  # its key in the state


@functools.cache
def owner(file: str) -> str:
    """Who wrote a file: "framework" (Python, PyTorch and we), "package" (anything else installed) or "user"."""
    if file.startswith((_OURS, _TORCH, "<frozen")):
        return "framework"
    if "site-packages" in file or "dist-packages" in file:
        return "package"
    return "framework" if file.startswith(_STANDARD_LIBRARY) else "user"


def call_stack(outermost: FrameType | None) -> tuple[tuple[Line, ...], tuple[torch.nn.Module, ...]]:
    """The lines and the modules that are running, below the frame `outermost`."""
    lines: list[Line] = []
    modules: list[torch.nn.Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code = frame.f_code
        if code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif owner(code.co_filename) != "framework" or code.co_filename.endswith("grad_scaler.py"):
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(reversed(lines)), tuple(reversed(modules))


_MODULE_CALL = torch.nn.Module.__call__.__code__


def own_line(stack: Iterable[Line]) -> Line | None:
    """The innermost line that the user wrote, or else the innermost."""
    lines = list(stack)
    return next(reversed([line for line in lines if owner(line.file) == "user"] or lines), None)


def refusal(cause: str, way_out: str, stack: Iterable[Line]) -> ExportError:
    lines = list(stack)
    if any(line.file.endswith("grad_scaler.py") for line in lines):
        cause = "GradScaler decides on the host whether to skip a step, which an exported program cannot do"
        way_out = "Use bfloat16 autocast, which needs no scaler, or multiply the loss by a fixed scale."
    line = own_line(lines)
    place = f"{line.file}:{line.number}: " if line else ""
    return ExportError("\n".join([f"{place}{cause}.", way_out, *(f"  {line}" for line in lines[-6:])]))
