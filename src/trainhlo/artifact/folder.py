"""Writes and reads an artifact, which is a folder of four files. `docs/format.md` specifies them."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainhlo.artifact import files, manifest
from trainhlo.artifact.reference import Case, Reference, checked_arrays
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError, ArtifactError

SIGNATURE, MODULE, STATE, REFERENCE = "signature.json", "module.mlirbc", "state.safetensors", "reference.safetensors"
_OURS = (SIGNATURE, MODULE, STATE, REFERENCE)
_CASE_PARTS = ("inputs", "state", "expected", "tolerance")
_NOTES = "trainhlo.cases"  # in the metadata, which a reader that does not know it ignores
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
        folder = Path(path).resolve()
        _check_replaceable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = files.sibling(folder)
        staging.mkdir()
        try:
            _write_files(contents, stablehlo_version, staging)
            if folder.exists():
                files.exchange(staging, folder)
            else:
                staging.rename(folder)
            files.flush(folder.parent)
        finally:
            _clear(staging, folder)


def check_destination(path: files.PathLike) -> None:
    """Check that `ExportedStep.save` may write to a path, so that a script can fail before a long export.

    Args:
        path: Where the artifact is to go. Nothing is written.

    Raises:
        ArtifactError: The path holds something other than an artifact or an empty folder, or cannot be read.
    """
    with files.reporting("save to", Path(path)):
        _check_replaceable(Path(path).resolve())


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file, but an artifact is a folder: choose another path")
    if Path.cwd().is_relative_to(folder):
        raise ArtifactError(f"{folder} holds the working directory, and saving replaces it: name a folder inside it")
    if any(folder.iterdir()):
        try:
            manifest.read_json(_member(folder, SIGNATURE))
        except ArtifactError:
            raise ArtifactError(
                f"{folder} exists and is not a trainhlo artifact, so it is left alone: choose another path or remove it"
            ) from None


def _clear(staging: Path, folder: Path) -> None:
    """Remove a half-written or replaced artifact. Files that the user kept in the old one move to the new one."""
    if not staging.exists():
        return
    if (staging / SIGNATURE).exists():
        for entry in list(staging.iterdir()):
            if entry.name not in _OURS:
                entry.rename(folder / entry.name)
    shutil.rmtree(staging)


def _write_files(contents: Contents, stablehlo_version: str, folder: Path) -> None:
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
    folder = Path(path)
    with files.reporting("load", folder):
        if not folder.is_dir():
            found = "is a file" if folder.exists() else "does not exist"
            raise ArtifactError(f"{folder} {found}: name the folder that holds {SIGNATURE}")
        signature, listing = manifest.decode(_member(folder, SIGNATURE))
        if listing.keys() - {REFERENCE} != {MODULE, STATE}:
            raise ArtifactError(f"{folder / SIGNATURE} lists {sorted(listing)}, not the files of an artifact")
        if listing[MODULE][0] > MAX_MODULE_BYTES:
            raise ArtifactError(f"{folder / MODULE} is over the limit of {MAX_MODULE_BYTES:,} bytes")
        for name, (size, digest) in listing.items():
            _check_intact(_member(folder, name), size, digest)

        with _blaming(folder / MODULE):
            module = (folder / MODULE).read_bytes()
            check_module(module, signature)
        with _blaming(folder / STATE):
            state = checked_arrays(_read_frozen(folder / STATE)[0], signature.state, "the state")
        with _blaming(folder / REFERENCE):
            reference = _read_reference(folder / REFERENCE).checked(signature) if REFERENCE in listing else None
    return Contents(module, signature, state, reference)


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


def _check_intact(path: Path, size: int, digest: str) -> None:
    found = path.stat().st_size
    if found != size:
        cause = "is truncated" if found < size else "was altered"
        raise ArtifactError(f"{path} {cause}: it has {found:,} bytes, but {size:,} were saved. Copy or export it again")
    if files.sha256(path) != digest:
        raise ArtifactError(f"{path} was altered: it does not match its checksum. Copy or export it again")


def _read_frozen(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    tensors, metadata = files.read_tensors(path)
    for array in tensors.values():
        array.flags.writeable = False
    return tensors, metadata


def _read_reference(path: Path) -> Reference:
    cases: dict[int, Case] = {}
    tensors, metadata = _read_frozen(path)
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
