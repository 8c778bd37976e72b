"""Replaces and opens a folder of files as one whole, and leaves the user's other files in it alone."""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainhlo.artifact.disk import files, mapped, staging
from trainhlo.errors import ArtifactError

_ATTEMPTS = 100
_SAFETENSORS_TEMPORARY = re.compile(r"\.tmp\w{6}")


def replace(
    folder: Path,
    index: str,
    is_ours: Callable[[str], Any],
    old_names: Callable[[], Collection[str]],
    write: Callable[[Path], None],
) -> None:
    """Have `write` fill a new folder beside this one, and swap them. Of the old files, only `old_names()` go.

    `index` is the file that is written last. `is_ours` says which names our other files can have.
    """
    own_folders, theirs = list[Path](), set[str]()

    def clear(hidden: Path) -> None:
        if hidden not in own_folders and not folder.exists() and (hidden / index).exists():
            hidden.rename(folder)  # a save was killed between two renames
            return
        for entry in hidden.iterdir():
            is_own = entry.name == index or is_ours(entry.name) or _SAFETENSORS_TEMPORARY.fullmatch(entry.name)
            entry.unlink() if is_own and entry.name not in theirs else _merge(entry, folder / entry.name)
        hidden.rmdir()

    with staging.beside(folder, clear) as new:
        own_folders.append(new)
        with staging.turn(folder):
            old_names()  # refuses before anything is written
            files.keep_permissions(folder, new)  # first, so that a private folder's new files are never open
        write(new)
        for entry in new.iterdir():
            files.keep_permissions(folder / entry.name, entry)
            files.flush(entry)
        with staging.turn(folder):  # another save may have replaced the folder since, and must not now
            ours, new_names = set(old_names()), set(os.listdir(new))
            others = set(os.listdir(folder)) - ours if folder.exists() else set()
            if taken := others & new_names:
                raise ArtifactError(f"{folder / min(taken)} is not the artifact's, which needs its name: move it")
            theirs.update(others)
            if folder.exists():
                _swap_in(new, folder, ours | new_names)
            else:
                files.flush(new)
                new.rename(folder)
                files.flush(folder.parent)


def _swap_in(new: Path, folder: Path, ours: set[str]) -> None:
    """Put the new folder in the old one's place, with the user's files. A failure undoes that."""

    def swap_back(swapped_in: os.stat_result) -> None:
        if os.path.samestat(folder.stat(), swapped_in):
            files.exchange(new, folder)

    # The user's files are in both folders during the swap, so a kill cannot hide them.
    for name in set(os.listdir(folder)) - ours:
        with contextlib.suppress(OSError):  # a file system may have no links
            _link(folder / name, new / name)
    files.flush(new)
    with contextlib.ExitStack() as undo:
        undo.callback(swap_back, new.stat())  # first, since Ctrl-C may come right after the swap
        files.exchange(new, folder)
        files.flush(folder.parent)
        for name in set(os.listdir(new)) - ours:
            if _is_folder(new / name) and _is_folder(folder / name):
                # The very same folder goes back, since a process may be working in it.
                if files.exchange_at_once(new / name, folder / name):
                    continue
                _merge(folder / name, new / name)
            if not os.path.lexists(folder / name):
                (new / name).rename(folder / name)
        undo.pop_all()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link(source: Path, target: Path) -> None:
    if _is_folder(source):
        target.mkdir(source.stat().st_mode | stat.S_IRWXU)
        for entry in source.iterdir():
            _link(entry, target / entry.name)
    else:
        os.link(source, target, follow_symlinks=False)


def _merge(source: Path, target: Path) -> None:
    """Move a file or folder of the user's back, but for what is there already."""
    if not os.path.lexists(target):
        source.rename(target)
    elif _is_folder(source) and _is_folder(target):
        for entry in source.iterdir():
            _merge(entry, target / entry.name)
        source.rmdir()
    elif os.path.samestat(source.lstat(), target.lstat()):
        source.unlink()
    else:  # the user has made another since
        source.rename(target.with_name(f"{target.name}.{secrets.token_hex(4)}.recovered"))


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
            open_files = OpenFiles(folder, index, is_ours, stack)
            try:
                # The index was opened first. While it is open, no other file can get its number.
                is_whole = os.path.samestat(os.fstat(open_files.file(index).fileno()), (folder / index).stat())
            except (ArtifactError, OSError):
                is_whole = False
                if attempt > _ATTEMPTS // 2 or (attempt and not staging.siblings(folder.absolute())):
                    if folder.is_dir():
                        raise
                    what = "is a file" if folder.exists() else "does not exist"
                    raise ArtifactError(f"{folder} {what}: name the folder that holds {index}") from None
            if is_whole:
                yield open_files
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
    path, actual_size = file.name, os.fstat(file.fileno()).st_size
    if actual_size != size:
        cause = "is truncated" if actual_size < size else "was altered"
        raise ArtifactError(
            f"{path} {cause}: it has {actual_size:,} bytes, but {size:,} were saved. Copy or export it again"
        )
    if hashlib.file_digest(file, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
        raise ArtifactError(f"{path} was altered: it does not match its checksum. Copy or export it again")
