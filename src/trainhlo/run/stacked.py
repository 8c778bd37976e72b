"""Runs a step for several replicas on a user's runtime, whose callable has one row for each replica in every array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import to_numpy
from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.sharding import Layout, Sharding, share_index, whole_shape


class Stacked:
    """An executable on whole tensors, around such a callable. The state passes through the host in each call."""

    def __init__(self, module: bytes, run: Callable[..., Sequence[Any]]) -> None:
        with ir.opened(module) as parsed:
            self._layout, self._results = Layout.of(parsed), ir.main_types(parsed)[1]
        self._run = run

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        count = self._layout.replicas
        rows = self._run(*map(self._stacked, map(to_numpy, arrays), self._layout.arguments))
        if [np.shape(x) for x in rows] != [(count, *shape) for shape, _ in self._results]:
            raise CompileError(
                f"the runtime must return each result of @main with one row for each of {count} replicas"
            )
        results = []
        for position, (stack, sharding) in enumerate(zip(map(to_numpy, rows), self._layout.results, strict=True)):
            whole = np.empty(whole_shape(self._layout.mesh, sharding, stack.shape[1:]), stack.dtype)
            for index, row in zip(self._indices(whole, sharding), stack, strict=True):
                whole[index] = row
            if not np.all(((again := self._stacked(whole, sharding)) == stack) | ((again != again) & (stack != stack))):
                raise CompileError(f"the replicas disagree on result {position} of @main: look at the collectives")
            results.append(whole)
        return results

    def _indices(self, whole: np.ndarray, sharding: Sharding) -> list[tuple[slice, ...]]:
        return [share_index(self._layout.mesh, sharding, whole.shape, i) for i in range(self._layout.replicas)]

    def _stacked(self, whole: np.ndarray, sharding: Sharding) -> np.ndarray:
        return np.stack([whole[index] for index in self._indices(whole, sharding)])
