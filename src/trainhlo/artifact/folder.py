"""Writes and reads an artifact, which is a folder of four files. `docs/format.md` specifies them."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from trainhlo.artifact import files, manifest
from trainhlo.artifact.manifest import MODULE, REFERENCE
from trainhlo.artifact.reference import Case, Reference, checked_arrays
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError, ArtifactError

SIGNATURE, STATE = "signature.json", "state.safetensors"
_OURS = (SIGNATURE, MODULE, STATE, REFERENCE)
_CASE_PARTS = ("inputs", "state", "expected", "tolerance")
_NOTES = "trainhlo.cases"  # in the metadata, which a reader that does not know it ignores
_ATTEMPTS = 100
MAX_MODULE_BYTES = 2 * 2**30


class Contents(NamedTuple):
    """What an artifact holds, in memory."""

    module: bytes
    signature: Signature
    state: dict[str, np.ndarray]
    reference: Reference | None


def write(contents: Contents, stablehlo_version: str, path: files.PathLike) -> None:
    """Write an artifact beside `path`, and then swap it into place."""
    with files.reporting("save to", Path(path)):
        folder = files.located(path).resolve()
        _check_replaceable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = files.sibling(folder)
        staging.mkdir()
        try:
            files.keep_permissions(folder, staging)  # first, so that a private folder's new files are never open
            _write_files(contents, stablehlo_version, staging)
            for entry in staging.iterdir():
                files.keep_permissions(folder / entry.name, entry)
            _swap_in(staging, folder)
        finally:
            # Our files only: if anything of the user's is here, it could not be moved back.
            with contextlib.suppress(OSError):
                for name in _OURS:
                    (staging / name).unlink(missing_ok=True)
                staging.rmdir()


def _swap_in(staging: Path, folder: Path) -> None:
    """Put the new artifact in the old one's place, and move the user's other files over. A failure undoes both."""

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
            for name in {entry.name for entry in staging.iterdir()} - set(_OURS):
                undo.callback(move_back, name)
                (staging / name).rename(folder / name)
        else:
            staging.rename(folder)
        files.flush(folder.parent)
        undo.pop_all()


def check_destination(path: files.PathLike) -> None:
    """Check that `ExportedStep.save` may write to a path, so that a script can fail before a long export.

    Args:
        path: Where the artifact is to go. Nothing is written.

    Raises:
        ArtifactError: The path holds something other than an artifact or an empty folder, or cannot be read.
    """
    with files.reporting("save to", Path(path)):
        _check_replaceable(files.located(path).resolve())


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file, but an artifact is a folder: choose another path")
    if Path.cwd().is_relative_to(folder):
        raise ArtifactError(f"{folder} holds the working directory, and saving replaces it: name a folder inside it")
    if not os.access(folder, os.W_OK):
        raise ArtifactError(f"{folder} is read-only, so it is left alone: choose another path")
    if any(folder.iterdir()):
        try:
            with _member(folder, SIGNATURE).open("rb") as file:
                manifest.read_json(file)
        except ArtifactError:
            raise ArtifactError(
                f"{folder} exists and is not a trainhlo artifact, so it is left alone: choose another path or remove it"
            ) from None


def _write_files(contents: Contents, stablehlo_version: str, folder: Path) -> None:
    if len(contents.module) > MAX_MODULE_BYTES:
        raise ArtifactError(f"the module takes {len(contents.module):,} bytes, over the limit of {MAX_MODULE_BYTES:,}")
    (folder / MODULE).write_bytes(contents.module)
    files.write_tensors(folder / STATE, contents.state)
    if contents.reference is not None:
        tensors = {
            f"{index}/{part}/{name}": np.asarray(value)
            for index, case in enumerate(contents.reference.cases)
            for part in _CASE_PARTS
            for name, value in getattr(case, part).items()
        }
        notes = [{"leeway": case.leeway, "unjudged": case.unjudged} for case in contents.reference.cases]
        files.write_tensors(folder / REFERENCE, tensors, {_NOTES: json.dumps(notes)})
    listing = {
        path.name: {"bytes": path.stat().st_size, "sha256": files.sha256(path)} for path in sorted(folder.iterdir())
    }
    (folder / SIGNATURE).write_bytes(manifest.encode(contents.signature, stablehlo_version, listing))
    for path in (*folder.iterdir(), folder):
        files.flush(path)


def read(path: files.PathLike, check_module: Callable[[bytes, Signature], None]) -> Contents:
    """Read an artifact and check all of it. The caller supplies `check_module`, since that needs MLIR."""
    folder = files.located(path)
    with files.reporting("load", folder), _opened(folder) as opened:
        signature, listing = manifest.decode(opened.file(SIGNATURE))
        if listing.keys() - {REFERENCE} != {MODULE, STATE}:
            raise ArtifactError(f"{folder / SIGNATURE} lists {sorted(listing)}, not the files of an artifact")
        if listing[MODULE][0] > MAX_MODULE_BYTES:
            raise ArtifactError(f"{folder / MODULE} is over the limit of {MAX_MODULE_BYTES:,} bytes")
        for name, (size, digest) in listing.items():
            _check_intact(opened.file(name), size, digest)

        with _blaming(folder / MODULE):
            module = opened.file(MODULE).read()
            check_module(module, signature)
        with _blaming(folder / STATE):
            state = checked_arrays(opened.tensors(STATE)[0], signature.state, "the state")
        with _blaming(folder / REFERENCE):
            reference = _reference(*opened.tensors(REFERENCE)).checked(signature) if REFERENCE in listing else None
    return Contents(module, signature, state, reference)


class _OpenFiles:
    """An artifact's files, all opened at once, so that a later save cannot change what is read.

    A file that cannot be opened raises its error when it is asked for.
    """

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        def attempt(open_file: Callable[[Path], Any], name: str) -> Any:
            try:
                return stack.enter_context(open_file(_member(folder, name)))
            except (ArtifactError, OSError, RuntimeError) as error:
                return error

        self._files = {name: attempt(functools.partial(Path.open, mode="rb"), name) for name in _OURS}
        self._tensors = {name: attempt(files.open_tensors, name) for name in (STATE, REFERENCE)}

    def file(self, name: str) -> BinaryIO:
        (file := _unless_failed(self._files[name])).seek(0)
        return file

    def tensors(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        tensors, metadata = files.tensors_in(_unless_failed(self._tensors[name]))
        for array in tensors.values():
            array.flags.writeable = False
        return tensors, metadata


def _unless_failed(opened: Any) -> Any:
    if isinstance(opened, Exception):
        raise opened
    return opened


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[_OpenFiles]:
    """Open the files of one artifact. If a save replaces the folder meanwhile, open those of the new one."""
    for attempt in range(_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            opened = _OpenFiles(folder, stack)
            try:
                # The signature was opened first. While it is open, no other file can get its number.
                is_whole = os.path.samestat(os.fstat(opened.file(SIGNATURE).fileno()), (folder / SIGNATURE).stat())
            except (ArtifactError, OSError):
                is_whole = False
                if attempt > _ATTEMPTS // 2 or (attempt and not files.is_being_replaced(folder.absolute())):
                    if folder.is_dir():
                        raise
                    found = "is a file" if folder.exists() else "does not exist"
                    raise ArtifactError(f"{folder} {found}: name the folder that holds {SIGNATURE}") from None
            if is_whole:
                yield opened
                return
        time.sleep(0.005)
    raise ArtifactError(f"{folder} is replaced again and again, more quickly than it can be opened")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArtifactError) as error:
        raise ArtifactError(f"{path}: {error}") from None


def _member(folder: Path, name: str) -> Path:
    path = folder / name
    if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
        raise ArtifactError(f"{path} is a link that leaves the artifact's folder: copy the file itself there (cp -L)")
    if not path.is_file():
        raise ArtifactError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    return path


def _check_intact(file: BinaryIO, size: int, digest: str) -> None:
    path, found = file.name, os.fstat(file.fileno()).st_size
    if found != size:
        cause = "is truncated" if found < size else "was altered"
        raise ArtifactError(f"{path} {cause}: it has {found:,} bytes, but {size:,} were saved. Copy or export it again")
    if hashlib.file_digest(file, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
        raise ArtifactError(f"{path} was altered: it does not match its checksum. Copy or export it again")


def _reference(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> Reference:
    cases: dict[int, Case] = {}
    for key, array in tensors.items():
        index, _, rest = key.partition("/")
        part, _, name = rest.partition("/")
        if not index.isdecimal() or part not in _CASE_PARTS or (part == "tolerance" and array.shape):
            raise ArtifactError(f"it has the unexpected tensor {key}")
        getattr(cases.setdefault(int(index), Case({}, {}, {}, {})), part)[name] = array
    try:
        for number, notes in zip(sorted(cases), json.loads(metadata.get(_NOTES, "[]")), strict=False):
            leeway, unjudged = dict(notes["leeway"]), tuple(map(str, notes["unjudged"]))
            cases[number] = dataclasses.replace(cases[number], leeway=leeway, unjudged=unjudged)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ArtifactError(f"its metadata {_NOTES} is malformed: {error!r}") from None
    return Reference(tuple(cases[number] for number in sorted(cases)))
