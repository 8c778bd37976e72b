"""Gives each save a hidden place beside its target, and finds the places that killed saves have left.

Every running save holds a shared lock on its target's lock file, and the system drops the lock of a process that dies.
So a save that can get the lock for itself knows that all hidden places are abandoned.
"""

import contextlib
import glob
import os
import secrets
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_MAX_STEM = 40
_THREADS_TURN = threading.RLock()


def _stem(target: Path) -> str:
    name = target.name
    return f".{name}" if len(name) <= _MAX_STEM else f".{name[:_MAX_STEM]}-{zlib.crc32(os.fsencode(name)):08x}"


def sibling(target: Path) -> Path:
    """Return an unused hidden path beside `target`. Being on the same file system, it can be renamed atomically."""
    return target.with_name(f"{_stem(target)}.{secrets.token_hex(4)}.tmp")


def siblings(target: Path) -> list[Path]:
    """List the hidden paths of the saves to `target` that are under way, or were killed."""
    return sorted(target.parent.glob(f"{glob.escape(_stem(target))}.{'[0-9a-f]' * 8}.tmp"))


@contextlib.contextmanager
def beside(target: Path, clear: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a new hidden folder. `clear` is called for it in the end, and for what killed saves have left."""
    target.parent.mkdir(parents=True, exist_ok=True)

    def clear_abandoned() -> None:
        for path in siblings(target):
            with contextlib.suppress(OSError):
                # Where there are no locks, its save may be running. That must fail, and not go on with some files gone.
                clear(path.rename(sibling(target)))
        with contextlib.suppress(OSError):
            _turn_file(target).unlink()

    with _shared_lock(target.with_name(f"{_stem(target)}.lock"), when_alone=clear_abandoned):
        (folder := sibling(target)).mkdir()
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                clear(folder)


@contextlib.contextmanager
def turn(target: Path) -> Iterator[None]:
    """Wait until no other save to `target` is in such a block. Use it inside `beside`, which removes its file."""
    # Unlike `flock`, `lockf` belongs to the process, so a save in a signal handler cannot wait for its own thread.
    with _THREADS_TURN, _turn_file(target).open("ab") as file:
        with contextlib.suppress(OSError):  # a file system may have no locks
            if sys.platform != "win32":
                fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _turn_file(target: Path) -> Path:
    return target.with_name(f"{_stem(target)}.turn")


@contextlib.contextmanager
def _shared_lock(path: Path, when_alone: Callable[[], None]) -> Iterator[None]:
    """Hold a lock for the block. Call `when_alone` before it and after it, unless another save holds one too."""
    while True:
        with path.open("a+b") as file:
            if _lock(file.fileno(), alone=True) and _is_at(path, file.fileno()):
                when_alone()
            _lock(file.fileno(), alone=False)
            if not _is_at(path, file.fileno()):  # a save that has just ended has removed it
                continue
            try:
                yield
            finally:
                if _lock(file.fileno(), alone=True) and _is_at(path, file.fileno()):
                    when_alone()
                    if sys.platform == "win32":
                        file.close()
                    with contextlib.suppress(OSError):
                        path.unlink()
            return


def _lock(descriptor: int, alone: bool) -> bool:
    """Take a shared lock, or try for the only one. A file system without locks counts as having given it."""
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
