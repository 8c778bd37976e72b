"""Keeps the processes of one mesh in step. Each feeds only its own devices, so XLA cannot see them differ."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from trainhlo.artifact.arrays import spans_processes, to_numpy
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import ArgumentError

_STEP, _READ = range(2)
_POSITION = "_trainhlo_position"


def _agree(action: int, subject: int) -> None:
    """Raise in every process unless all are about to do the same. Otherwise their collectives would be mixed up."""
    intents = multihost_utils.process_allgather(np.array([action, subject], np.uint32))
    if others := np.flatnonzero((intents != intents[0]).any(1)).tolist():
        first, other = ("reads a sharded tensor" if intents[i, 0] == _READ else "takes a step" for i in (0, others[0]))
        raise ArgumentError(
            f"process 0 {first}, and process {others[0]} {other if other != first else 'another one'}. All must make "
            "the same calls in the same order: also to save in one process, read the weights in every one"
        )


def checksum(array: Any) -> int:
    """Return a number above 0 that tells host arrays apart."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data) | 1


def program_checksum(arguments: Sequence[TensorSpec]) -> int:
    """Return a number that tells programs apart by their arguments."""
    return zlib.crc32(repr([(spec.name, str(spec)) for spec in arguments]).encode())


def check_same(program: int, arguments: Sequence[TensorSpec], parts: Sequence[tuple[int, int]]) -> None:
    """Raise in every process if two differ in `program_checksum`, or in the same part of an argument.

    `parts` has each argument's first row, and its checksum, which is 0 if it is on the devices already.
    """
    _agree(_STEP, program)
    everyones = multihost_utils.process_allgather(np.array(parts, np.uint32).reshape(-1, 2))
    for position in np.flatnonzero(everyones[:, :, 1].any(0)).tolist():
        seen: dict[int, tuple[int, int]] = {}
        for process, (row, values) in enumerate(everyones[:, position].tolist()):
            if values and (first := seen.setdefault(row, (process, values)))[1] != values:
                raise ArgumentError(
                    f"processes {first[0]} and {process} pass other values for {arguments[position].name}, which they "
                    "share. Give all the same state, as by one seed, and the same batch: a compiled step takes its "
                    "mesh.rows(), and a step under jit all of it"
                )


def name_results(results: Sequence[jax.Array]) -> None:
    for position, array in enumerate(results):
        setattr(array, _POSITION, position)


def gathered(array: Any) -> Any:
    """Return an array whole on the host, if it is sharded over processes. All of them must then call this."""
    if not spans_processes(array):
        return array
    _agree(_READ, getattr(array, _POSITION, 0))
    with jax.enable_x64(True):
        return to_numpy(multihost_utils.process_allgather(array, tiled=True))
