"""Puts a new state in an old one's place in one step, whether either is a file or a folder of shards.

In a folder the index says which shard files count, and each save gives its own new names. So replacing the index is
that one step, also on NFS, which cannot swap two folders.
"""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trainhlo.artifact.disk import files, staging
from trainhlo.artifact.disk.tensor_file import MAX_HEADER_BYTES
from trainhlo.errors import ArtifactError

INDEX = "state-index.safetensors"
SHARD = re.compile(r"shard-\d+\.[0-9a-f]{8}\.safetensors")
CHECKSUM = "trainhlo.state.checksum"
BYTES_CHECKSUM = "trainhlo.state.sha256"  # in older files. It covers neither dtypes nor shapes
_NEW, _LINK = "new", "link"


def shard_name(new: Path, process: int) -> str:
    return f"shard-{process:05}.{_token(new)}.safetensors"


def _token(new: Path) -> str:
    return new.parent.name.split(".")[-2]


def index_of(path: Path) -> Path:
    return path / INDEX if path.is_dir() else path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path. The file or folder that the block makes there then takes the place of the state."""
    with files.reporting("save to", path), staging.beside(target := path.resolve(), _clear) as hidden:
        with staging.turn(target):
            _check_replaceable(target, path)
        yield (new := hidden / _NEW)
        with staging.turn(target):  # another save may have replaced it since, and must not now
            _check_replaceable(target, path)
            _commit(new, target)
        for part in target.parent.glob(f".{glob.escape(target.name)}.part*"):  # of an older release's killed save
            if part.suffix.removeprefix(".part").isdecimal():
                part.unlink(missing_ok=True)
        if path.is_symlink() and target.stem == path.name:  # clear what the save that made the link has left
            with staging.beside(target.with_name(path.name), _clear):
                pass


def _commit(new: Path, target: Path) -> None:
    for file in list(new.iterdir()) if new.is_dir() else [new]:
        files.keep_permissions(index_of(target), file)
    files.flush(new)
    if not target.is_dir():
        if new.is_file() or not target.exists():
            new.replace(target)
        elif not files.exchange_at_once(new, target):
            _link_in(new, target)
    elif new.is_dir() or not _become_file(new, target):
        _move_in(new, target)
    files.flush(target.parent)


def _link_in(new: Path, target: Path) -> None:
    """Replace a file with a link to a folder. No rename can put the folder itself there without a gap."""
    home, link = target.with_name(f"{target.name}.{_token(new)}"), new.with_name(_LINK)
    try:
        link.symlink_to(home.name)
    except OSError as error:
        raise ArtifactError(
            f"this file system cannot replace the file {target} with a folder of shards in one step: "
            "save to another path"
        ) from error
    new.rename(home)
    files.flush(target.parent)
    link.replace(target)


def _become_file(new: Path, folder: Path) -> bool:
    """Replace a folder with a file, unless the user has files in it, or that would take two steps."""
    if not all(map(_is_ours, os.listdir(folder))):
        return False
    with contextlib.suppress(OSError):  # a private folder may have been all that hid its files
        new.chmod(stat.S_IMODE(new.stat().st_mode & folder.stat().st_mode))
    return files.exchange_at_once(new, folder)


def _move_in(new: Path, folder: Path) -> None:
    old_shards = list(filter(SHARD.fullmatch, os.listdir(folder)))
    for name in filter(SHARD.fullmatch, os.listdir(new) if new.is_dir() else ()):
        (new / name).rename(folder / name)
    files.flush(folder)
    index_of(new).replace(folder / INDEX)
    files.flush(folder)
    for name in old_shards:
        with contextlib.suppress(OSError):  # the state is saved, and the next save tries again
            (folder / name).unlink()


def _is_ours(name: str) -> bool:
    return name == INDEX or bool(SHARD.fullmatch(name))


def _clear(hidden: Path) -> None:
    if (link := hidden / _LINK).is_symlink():
        with contextlib.suppress(OSError):
            _remove(hidden.parent / link.readlink())
    for entry in hidden.iterdir() if hidden.is_dir() else ():
        _remove(entry)
    _remove(hidden)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for name in filter(_is_ours, os.listdir(path)):
        (path / name).unlink()
    path.rmdir()


def _check_replaceable(target: Path, path: Path) -> None:
    if target.is_dir() and not (target / INDEX).exists() and any(map(SHARD.fullmatch, os.listdir(target))):
        return
    if target.exists() and not _is_state_file(index_of(target)):
        raise ArtifactError(f"{path} exists and is not a saved state, so it is left alone: choose another path")


def _is_state_file(path: Path) -> bool:
    """Return whether `save_state` wrote a file, be it whole or truncated."""
    if not path.is_file():
        return False
    try:
        with safe_open(path, framework="numpy") as file:
            return not {CHECKSUM, BYTES_CHECKSUM}.isdisjoint(file.metadata() or {})
    except SafetensorError:
        with path.open("rb") as raw:
            length = raw.read(8)  # of the header, which is padded to 8 bytes
        header_bytes = int.from_bytes(length, "little")
        is_length = len(length) not in (1, 2, 3) and header_bytes % 8 == 0 and header_bytes < MAX_HEADER_BYTES
        return is_length and files.begins_like(path, b'{"__metadata__":{"trainhlo.state.', offset=8)
