"""Keeps the processes of a `jax.distributed` run in step while they save, so that they all succeed or all raise."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from trainhlo.errors import ArgumentError, ArtifactError


@contextlib.contextmanager
def together(path: Path) -> Iterator[list[Any]]:
    """Leave the block once every process has finished it. The list then has what they all appended, in their order."""
    results: list[Any] = []
    try:
        yield results
    except BaseException as error:
        _gather({"error": str(error) or type(error).__name__}, path)
        raise
    outcomes = _gather({"results": results}, path)
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise ArtifactError(f"cannot save to {path}, since process {process} failed: {outcome['error']}")
    results[:] = [result for outcome in outcomes for result in outcome["results"]]


def refuse_disagreement(descriptions: dict[str, str], path: Path) -> None:
    """Raise `ArgumentError` in every process, with the first name that they describe differently."""
    first, *others = _gather(descriptions, path)
    for process, other in enumerate(others, 1):
        if differences := first.items() ^ other.items():
            name, _ = min(differences)
            raise ArgumentError(
                f"cannot save to {path}: {name} is {first.get(name, 'absent')} in process 0, but "
                f"{other.get(name, 'absent')} in process {process}. Give every process the same names, shapes and mesh"
            )


def _gather(message: Any, path: Path) -> list[Any]:
    text = json.dumps(message).encode()
    try:
        longest = int(multihost_utils.process_allgather(np.array(len(text), np.int32)).max())
        padded = text.ljust(1 << max(longest.bit_length(), 10))  # since each new length is compiled
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    except (RuntimeError, ValueError) as error:
        raise ArtifactError(f"cannot save to {path}, since another process does not answer: {error}") from error
    return [json.loads(row.tobytes()) for row in rows]
