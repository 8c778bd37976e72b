"""Replaces and opens a folder of files as one whole, and leaves the user's other files in it alone."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainhlo.artifact.disk import files, mapped
from trainhlo.errors import ArtifactError

_ATTEMPTS = 100


def replace(folder: Path, old_names: Collection[str], write: Callable[[Path], None]) -> None:
    """Have `write` fill a new folder beside this one, and swap them. Of the old files, only `old_names` go."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = files.sibling(folder)
    staging.mkdir()
    ours: set[str] | None = None
    try:
        files.keep_permissions(folder, staging)  # first, so that a private folder's new files are never open
        write(staging)
        for entry in staging.iterdir():
            if entry.name not in old_names and os.path.lexists(folder / entry.name):
                raise ArtifactError(f"{folder / entry.name} is not the artifact's, which needs its name: move it")
            files.keep_permissions(folder / entry.name, entry)
            files.flush(entry)
        files.flush(staging)
        ours = {*old_names, *os.listdir(staging)}
        _swap_in(staging, folder, ours)
    finally:
        # Our files only: if anything of the user's is here, it could not be moved back.
        with contextlib.suppress(OSError):
            for name in set(os.listdir(staging)).intersection(ours or os.listdir(staging)):
                (staging / name).unlink()
            staging.rmdir()


def _swap_in(staging: Path, folder: Path, ours: set[str]) -> None:
    """Put the new folder in the old one's place, and move the user's other files over. A failure undoes both."""

    def swap_back(new: os.stat_result) -> None:
        if os.path.samestat(folder.stat(), new):
            files.exchange(staging, folder)

    def move_back(name: str) -> None:
        if os.path.lexists(folder / name):
            (folder / name).rename(staging / name)

    with contextlib.ExitStack() as undo:
        if folder.exists():
            undo.callback(swap_back, staging.stat())  # first, since Ctrl-C may come right after the swap
            files.exchange(staging, folder)
            for name in {entry.name for entry in staging.iterdir()} - ours:
                undo.callback(move_back, name)
                (staging / name).rename(folder / name)
        else:
            staging.rename(folder)
        files.flush(folder.parent)
        undo.pop_all()


class OpenFiles:
    """A folder's files, all opened at once, so that a later save cannot change what is read.

    A file that cannot be opened raises its error when it is asked for.
    """

    def __init__(self, folder: Path, index: str, is_ours: Callable[[str], Any], stack: contextlib.ExitStack) -> None:
        def attempt(open_file: Callable[[Path], Any], name: str) -> Any:
            try:
                return stack.enter_context(open_file(member(folder, name)))
            except (ArtifactError, OSError, RuntimeError) as error:
                return error

        self._folder, binary = folder, functools.partial(Path.open, mode="rb")
        self._files = {index: attempt(binary, index)}
        with contextlib.suppress(OSError):  # the index says what is wrong
            self._files |= {name: attempt(binary, name) for name in os.listdir(folder) if is_ours(name)}
        self._tensors = {name: attempt(files.open_tensors, name) for name in self._files if name.endswith("tensors")}

    def file(self, name: str) -> BinaryIO:
        if name not in self._files:
            raise ArtifactError(f"{self._folder / name} is missing")
        (file := _unless_failed(self._files[name])).seek(0)
        return file

    def tensors(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        checked = _unless_failed(self._tensors[name])
        return mapped.tensors_in(checked, self.file(name)), checked.metadata() or {}


def _unless_failed(opened: Any) -> Any:
    if isinstance(opened, Exception):
        raise opened
    return opened


@contextlib.contextmanager
def opened(folder: Path, index: str, is_ours: Callable[[str], Any]) -> Iterator[OpenFiles]:
    """Open the file `index` and our others. If a save replaces the folder meanwhile, open those of the new one."""
    for attempt in range(_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            found = OpenFiles(folder, index, is_ours, stack)
            try:
                # The index was opened first. While it is open, no other file can get its number.
                is_whole = os.path.samestat(os.fstat(found.file(index).fileno()), (folder / index).stat())
            except (ArtifactError, OSError):
                is_whole = False
                if attempt > _ATTEMPTS // 2 or (attempt and not files.is_being_replaced(folder.absolute())):
                    if folder.is_dir():
                        raise
                    what = "is a file" if folder.exists() else "does not exist"
                    raise ArtifactError(f"{folder} {what}: name the folder that holds {index}") from None
            if is_whole:
                yield found
                return
        time.sleep(0.005)
    raise ArtifactError(f"{folder} is replaced again and again, more quickly than it can be opened")


def member(folder: Path, name: str) -> Path:
    path = folder / name
    if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
        raise ArtifactError(f"{path} is a link that leaves the artifact's folder: copy the file itself there (cp -L)")
    if not path.is_file():
        raise ArtifactError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    return path


def check_intact(file: BinaryIO, size: int, digest: str) -> None:
    path, found = file.name, os.fstat(file.fileno()).st_size
    if found != size:
        cause = "is truncated" if found < size else "was altered"
        raise ArtifactError(f"{path} {cause}: it has {found:,} bytes, but {size:,} were saved. Copy or export it again")
    if hashlib.file_digest(file, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
        raise ArtifactError(f"{path} was altered: it does not match its checksum. Copy or export it again")
