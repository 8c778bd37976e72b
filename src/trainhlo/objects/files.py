"""Refuses a step that changes a file or starts a process, before that happens.

An export calls the step many times, and runs branches that training has not reached. The program would not touch the
file at all. Python's audit events announce most such calls; the writers in native code are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import logging
import multiprocessing.process
import os
import stat
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.source import refuse
from trainhlo.objects.calls import is_importing

_WAY_OUT = "Do that in your loop, between two steps. If a library does it only once, take one eager step first."
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NATIVE_WRITE, _PROCESS, _THREAD = "trainhlo.write", "trainhlo.process", "trainhlo.thread"
# For each event: what it does, and for each path that it changes the positions of that and of its `dir_fd`.
_CHANGES: dict[str, tuple[str, list[tuple[int, int | None]]]] = {
    "open": ("writes to", [(0, None)]),
    _NATIVE_WRITE: ("writes to", [(0, None)]),
    "sqlite3.connect": ("opens the database", [(0, None)]),
    "os.truncate": ("truncates", [(0, None)]),
    "os.rename": ("renames a file to or from", [(0, 2), (1, 3)]),
    "os.remove": ("removes", [(0, 1)]),
    "os.rmdir": ("removes", [(0, 1)]),
    "shutil.rmtree": ("removes", [(0, 1)]),
    "os.mkdir": ("makes the folder", [(0, 2)]),
    "os.link": ("makes the link", [(1, 3)]),
    "os.symlink": ("makes the link", [(1, 2)]),
    "os.chmod": ("changes the mode of", [(0, 2)]),
    "os.chown": ("changes the owner of", [(0, 3)]),
    "os.utime": ("changes the time of", [(0, 3)]),
}
_STARTS_PROCESS = {_PROCESS, "subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"}
_STARTS_PROCESS |= {"os.spawn", "os.startfile"}
_EVENTS = {*_CHANGES, *_STARTS_PROCESS, _THREAD}

_on_duty: list[FileGuard] = []


@functools.cache
def _listen() -> None:
    """Add the audit hook. Python cannot remove one, so it does nothing between exports."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _on_duty and event in _EVENTS:
            for guard in _on_duty[-1:]:
                guard.notice(event, args)

    sys.addaudithook(hook)


class FileGuard:
    """Watches the calls of one export, and the threads that they start."""

    def __init__(self) -> None:
        self._watched: set[threading.Thread] = set()
        self._made: set[Path] = set()  # in the temporary folder
        self._is_collecting = False

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        """Wrap the whole export, since a call's threads may outlast it."""
        _listen()
        self._temporary = Path(tempfile.gettempdir()).resolve()
        exporter = threading.current_thread()

        def is_ours() -> bool:
            return threading.current_thread() is exporter or self._is_watched()

        with contextlib.ExitStack() as stack:
            for holder, name, position in _native_writers():
                announced = _announcing(getattr(holder, name), _NATIVE_WRITE, position)
                stack.enter_context(mock.patch.object(holder, name, announced))
            # `spawn` and `forkserver` have no audit event, nor has a thread on some releases of Python 3.11.
            for kind, event in ((multiprocessing.process.BaseProcess, _PROCESS), (threading.Thread, _THREAD)):
                announced = _announcing(kind.start, event, 0)
                stack.enter_context(per_thread.replaced_where(is_ours, kind, "start", announced))
            # Libraries log too, so a record for a log file is dropped, and is no reason to refuse a step.
            dropping = per_thread.replaced_where(self._is_watched, logging.FileHandler, "handle", lambda *_: False)
            stack.enter_context(dropping)
            gc.callbacks.append(self._on_collection)
            stack.callback(gc.callbacks.remove, self._on_collection)
            _on_duty.append(self)
            stack.callback(_on_duty.remove, self)
            yield

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap one call of the step."""
        self._watched.add(thread := threading.current_thread())
        try:
            yield
        finally:
            self._watched.discard(thread)

    def _is_watched(self) -> bool:
        return threading.current_thread() in self._watched

    def _on_collection(self, phase: str, _: Any) -> None:
        self._is_collecting = phase == "start"  # a finalizer that removes its temporary files is not the step

    def notice(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and not args[2] & _WRITING) or self._is_collecting:
            return
        if not self._is_watched() or is_importing(sys._getframe()):
            return
        if event == _THREAD:
            self._watched.add(args[0])
        elif event in _STARTS_PROCESS:
            refuse("the step starts a process, which the export would do many times and the program never", _WAY_OUT)
        elif event in _CHANGES:
            action, places = _CHANGES[event]
            for position, folder in places:
                path = _resolved(args[position], None if folder is None else args[folder], event)
                if path is not None and not self._is_harmless(event, path):
                    _refuse(f"{action} {path}")

    def _is_harmless(self, event: str, path: Path) -> bool:
        if not self._made.isdisjoint((path, *path.parents)):
            return True
        if path.parent == self._temporary and not os.path.lexists(path):
            self._made.add(path)
            return True
        if event in ("open", "os.mkdir") and path.is_dir():  # as by `makedirs(exist_ok=True)` and `TemporaryFile`
            return True
        return event == "open" and path.is_char_device()  # such as /dev/null


def _refuse(what: str) -> None:
    refuse(f"the step {what}, which the export would do at once and the program never", _WAY_OUT)


def _resolved(path: Any, dir_fd: int | None, event: str) -> Path | None:
    """Return the file that an event is about, or None if it is open already or lies in memory."""
    if not isinstance(path, (str, bytes, os.PathLike)) or (event == "sqlite3.connect" and path in (":memory:", "")):
        return None
    if dir_fd not in (None, -1) and _is_within("rmtree"):  # whose own event has been judged
        return None
    absolute = Path(os.fsdecode(path)).absolute()
    follows_links = event in ("open", _NATIVE_WRITE, "os.truncate")
    return absolute.resolve() if follows_links else absolute.parent.resolve() / absolute.name


def _is_within(function: str) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == function and frame.f_globals["__name__"] == "shutil" for frame, _ in frames)


def _native_writers() -> list[tuple[Any, str, int]]:
    """List the functions that open a file outside Python, as (holder, name, the position of the path)."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("safetensors"))
    of_safetensors = [(module, "serialize_file", 1) for module in modules if "serialize_file" in vars(module)]
    return of_safetensors + torch_private.file_writers()


def _announcing(function: Callable[..., Any], event: str, position: int) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def announced(*args: Any, **kwargs: Any) -> Any:
        sys.audit(event, (*args, *kwargs.values())[position])
        return function(*args, **kwargs)

    return announced


@contextlib.contextmanager
def sealed(objects: Iterable[Any]) -> Iterator[None]:
    """Refuse this thread's writes, inside the block, to those of the objects that are files and open already."""
    thread = threading.get_ident()

    def guarded(file: Any, method: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() == thread:
            _refuse(f"writes to {getattr(file, 'name', 'an open file')}")
        return method(*args)

    with contextlib.ExitStack() as stack:
        for file in filter(_is_open_file, objects):
            for name in ("write", "writelines", "truncate"):
                stack.enter_context(
                    mock.patch.object(file, name, functools.partial(guarded, file, getattr(file, name)))
                )
        yield


def _is_open_file(value: Any) -> bool:
    if not issubclass(type(value), io.IOBase) or value in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return False
    try:
        return value.writable() and stat.S_ISREG(os.fstat(value.fileno()).st_mode)
    except (OSError, ValueError):  # it is closed, or lies in memory
        return False
