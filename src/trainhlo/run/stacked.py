"""Runs a step for several replicas on a user's runtime, whose callable has one row for each replica in every array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import to_numpy
from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.collectives import Replicas


class Stacked:
    """An executable on whole tensors, around such a callable. The state passes through the host in each call."""

    def __init__(self, module: bytes, run: Callable[..., Sequence[Any]]) -> None:
        with ir.opened(module) as parsed:
            self._replicas, (self._arguments, self._results) = Replicas.of(parsed), ir.main_types(parsed)
        self._run = run

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        count = self._replicas.number
        arguments = zip(map(to_numpy, arrays), self._replicas.arguments, self._arguments, strict=True)
        rows = self._run(
            *(x.reshape(count, *spec[0]) if split else np.stack([x] * count) for x, split, spec in arguments)
        )
        if [np.shape(x) for x in rows] != [(count, *shape) for shape, _ in self._results]:
            raise CompileError(
                f"the runtime must return each result of @main with one row for each of {count} replicas"
            )
        results = []
        for position, (stack, split) in enumerate(zip(map(to_numpy, rows), self._replicas.results, strict=True)):
            if not split and not ((stack == stack[0]) | ((stack != stack) & (stack[0] != stack[0]))).all():
                raise CompileError(f"the replicas disagree on result {position} of @main: look at the collectives")
            results.append(np.concatenate(stack) if split else stack[0, ...])
        return results
