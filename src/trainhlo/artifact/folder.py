"""Writes and reads an artifact, which is a folder of a few files. `docs/reference/format.md` specifies them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainhlo.artifact import cases, manifest
from trainhlo.artifact.disk import files, folders, mapped
from trainhlo.artifact.manifest import CASES, MODULE, REFERENCE, SIGNATURE, STATE, Manifest
from trainhlo.artifact.reference import Reference, checked_arrays
from trainhlo.artifact.signature import Signature, TensorSpec, stored
from trainhlo.errors import ArgumentError, ArtifactError

MAX_MODULE_BYTES = 2 * 2**30


class Contents(NamedTuple):
    """One program, in memory, with the initial values of the state that it takes."""

    module: bytes
    signature: Signature
    state: dict[str, np.ndarray]
    reference: Reference | None


class Artifact(NamedTuple):
    """What an artifact holds: one program or, if it is a job, several."""

    specs: tuple[TensorSpec, ...]  # of the whole state
    state: dict[str, np.ndarray]
    programs: list[Contents]
    steps: list[str] | None = None  # in a job, the step that each program computes


def initial_state(specs: Iterable[TensorSpec], stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return fresh arrays, without those whose values are unknown. Zeros take no memory until they are written."""
    copies = mapped.fresh_copies(stored)
    known = (spec for spec in specs if spec.initial != "unknown")
    return {spec.name: np.zeros(spec.shape, spec.dtype) if spec.initial else copies[spec.name] for spec in known}


def write(artifact: Artifact, stablehlo_version: str, path: files.PathLike) -> None:
    """Write an artifact beside `path`, and then swap it into place."""
    with files.reporting("save to", Path(path)):
        folder = _destination(path)
        old_names = functools.partial(_files_to_replace, folder)
        write_files = functools.partial(_write_files, artifact, stablehlo_version)
        folders.replace(folder, SIGNATURE, manifest.OTHER_FILES.fullmatch, old_names, write_files)


def check_destination(path: files.PathLike) -> None:
    """Check that a step or a job may be saved to a path, so that a script can fail before a long export.

    Args:
        path: Where the artifact is to go. Nothing is written.

    Raises:
        ArtifactError: The path holds something other than an artifact or an empty folder, or cannot be read.
    """
    with files.reporting("save to", Path(path)):
        _files_to_replace(_destination(path))


def _destination(path: files.PathLike) -> Path:
    folder = files.located(path).resolve()
    if Path.cwd().is_relative_to(folder):
        raise ArtifactError(f"{folder} holds the working directory, and saving replaces it: name a folder inside it")
    return folder


def _files_to_replace(folder: Path) -> set[str]:
    """Return the names that belong to the artifact in a folder. Raises if something else is there."""
    names = {SIGNATURE, MODULE, STATE, REFERENCE}
    if not folder.exists():
        return names
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file, but an artifact is a folder: choose another path")
    if not os.access(folder, os.W_OK):
        raise ArtifactError(f"{folder} is read-only, so it is left alone: choose another path")
    if any(folder.iterdir()):
        try:
            with folders.member(folder, SIGNATURE).open("rb") as file:
                names |= manifest.listed_files(manifest.read_json(file))
        except ArtifactError:
            our_files = set(filter(manifest.OTHER_FILES.fullmatch, os.listdir(folder)))
            if our_files and manifest.is_cut_short(folder / SIGNATURE):
                return names | our_files
            raise ArtifactError(
                f"{folder} exists and is not a trainhlo artifact, so it is left alone: choose another path or remove it"
            ) from None
    return names


def _write_files(artifact: Artifact, stablehlo_version: str, folder: Path) -> None:
    index = Manifest(artifact.specs, [program.signature for program in artifact.programs], artifact.steps, {}, set())
    for name, program in zip(index.modules, artifact.programs, strict=True):
        if (size := len(program.module)) > MAX_MODULE_BYTES:
            raise ArtifactError(f"the module takes {size:,} bytes, over the limit of {MAX_MODULE_BYTES:,}")
        (folder / name).write_bytes(program.module)
    zeros = _large_zeros(artifact.state)
    files.write_tensors(folder / STATE, {name: x for name, x in artifact.state.items() if name not in zeros})
    first, *_ = references = [program.reference for program in artifact.programs]
    shrinks = cases.is_worth_packing(references)
    if first and artifact.steps is None and not shrinks:
        files.write_tensors(folder / REFERENCE, *cases.in_full(first))
    elif any(references):
        contents, has_shrunk = cases.packed(references, artifact.state, shrinks)
        files.write_tensors(folder / CASES, *contents)
        if has_shrunk:
            index.storage.add("sketches")
    if zeros:
        index.storage.add("zeros")
    index.files.update({path.name: (path.stat().st_size, files.sha256(path)) for path in sorted(folder.iterdir())})
    (folder / SIGNATURE).write_bytes(manifest.encode(index, stablehlo_version))


def _large_zeros(state: Mapping[str, np.ndarray]) -> set[str]:
    """Name the tensors whose bytes are all 0, if leaving them out is worth a feature that readers must know."""
    zeros = {name for name, array in state.items() if array.ndim and not array.view(f"u{array.itemsize}").any()}
    return zeros if sum(state[name].nbytes for name in zeros) > cases.WORTH_PACKING else set()


def read(path: files.PathLike, check_module: Callable[[bytes, Signature], None]) -> Artifact:
    """Read an artifact and check all of it. The caller supplies `check_module`, since that needs MLIR."""
    folder = files.located(path)
    with files.reporting("load", folder), folders.opened(folder, SIGNATURE, manifest.OTHER_FILES.fullmatch) as opened:
        index = manifest.decode(opened.file(SIGNATURE))
        optional = CASES if index.steps or CASES in index.files else REFERENCE
        if index.files.keys() - {optional} != {*index.modules, STATE}:
            raise ArtifactError(f"{folder / SIGNATURE} lists {sorted(index.files)}, not the files of an artifact")
        for name, (size, digest) in index.files.items():
            if name in index.modules and size > MAX_MODULE_BYTES:
                raise ArtifactError(f"{folder / name} is over the limit of {MAX_MODULE_BYTES:,} bytes")
            folders.check_intact(opened.file(name), size, digest)

        modules = [opened.file(name).read() for name in index.modules]
        for name, module, signature in zip(index.modules, modules, index.signatures, strict=True):
            with _blaming(folder / name):
                check_module(module, signature)
        with _blaming(folder / STATE):
            specs = stored(index.state)
            zeros = {x.name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in specs if "zeros" in index.storage}
            state = checked_arrays(zeros | opened.tensors(STATE)[0], specs, "the state")
        states = [{spec.name: state[spec.name] for spec in stored(signature.state)} for signature in index.signatures]
        with _blaming(folder / optional):
            references: list[Reference | None] = [None] * len(modules)
            if CASES in index.files:
                references = cases.from_packed(*opened.tensors(CASES), index.signatures, states)
            elif REFERENCE in index.files:
                references = [cases.from_full(*opened.tensors(REFERENCE))]
            references = [
                cases and cases.checked(signature)
                for cases, signature in zip(references, index.signatures, strict=True)
            ]
    return Artifact(index.state, state, list(map(Contents, modules, index.signatures, states, references)), index.steps)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArtifactError) as error:
        raise ArtifactError(f"{path}: {error}") from None
