"""Runs one compiled program: it checks the arrays, calls the executable, and names and nests the results."""

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo import interrupts
from trainhlo.artifact import left_out
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Signature, TensorSpec, edits_of
from trainhlo.errors import StepError
from trainhlo.handover import Handover, is_used_up, updated, usable
from trainhlo.run.edits import planned
from trainhlo.run.protocol import Executable, Uploading, check_results

LARGE = 2**20  # bytes


class Returned:
    """The state that a runtime has last returned. It needs no second look, which matters with a thousand tensors.

    The programs of a job share one, since each is handed what the others return.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.device_types: tuple[type, ...] = ()
        self.handover = Handover()


class CompiledProgram:
    """A program on a runtime. The state that is not among `written` is passed on as it is, unless that is None."""

    def __init__(
        self, signature: Signature, executable: Executable, written: Collection[str] | None, returned: Returned
    ) -> None:
        self.signature, self.executable = signature, executable
        self._names = [spec.name for spec in signature.state]
        self._unwritten = [i for i, name in enumerate(self._names) if written is not None and name not in written]
        self._returned = returned
        self._returned.device_types = tuple({*self._returned.device_types, *getattr(executable, "array_types", ())})
        self._has_run = False

    def run(
        self, state: Mapping[str, Any], values: list[Any], inputs: list[Any], batch: Any
    ) -> tuple[dict[str, Any], Any]:
        """Run on the state's `values` and the `batch`'s `inputs`, in order. The rest of `state` is passed on."""
        signature, handover = self.signature, self._returned.handover
        known = map(self._returned.arrays.get, self._names)
        fresh = [
            position for position, (value, last) in enumerate(zip(values, known, strict=True)) if value is not last
        ]
        if any(is_used_up(values[position]) for position in fresh):
            state = usable(state)
            return self.run(state, [state[name] for name in self._names], inputs, batch)
        left_out.check(map(values.__getitem__, fresh), state)
        edits = planned(signature, batch)
        arguments = list(values)
        for position in fresh:
            arguments[position] = self._prepare(position, signature.state[position], values[position])
        usable({spec.name: value for spec, value in zip(signature.inputs, inputs, strict=True)})
        arguments += map(self._prepare, itertools.count(len(values)), signature.inputs, inputs)

        def take_step() -> tuple[dict[str, Any], Any]:
            new_values, outputs = self._execute(state, values, arguments, set(fresh))
            handover.begin(self._names, values, new_values)
            new_state = dict(state) if len(state) > len(new_values) else {}
            new_state.update(zip(self._names, new_values, strict=True))
            if signature.checks and (failed := int(to_numpy(outputs[-1]))):
                raise StepError(f"{signature.checks[failed - 1]}\nThe state is as it was before this call.", new_state)
            for edit, (*_, value) in zip(edits, edits_of(signature, outputs), strict=True):
                edit(value)
            return new_state, signature.unflatten_outputs(outputs)

        handover.forget()
        try:
            results = interrupts.safely_interruptible(take_step)
            handover.is_complete = True
            return results
        except BaseException:
            if any(map(operator.is_, values, arguments)):  # or else the runtime has only had copies
                updated(state, handover.successors(state))
            raise

    def _execute(
        self, state: Mapping[str, Any], values: list[Any], arguments: list[Any], fresh: set[int]
    ) -> tuple[list[Any], Sequence[Any]]:
        """Call the runtime, and return the state's new values and the other results."""
        returned = self._returned
        try:
            results = self.executable(*arguments)
        except RuntimeError:
            usable(state)  # another step may have used it since
            raise
        if not self._has_run:
            check_results(results, self.signature.results)
            returned.device_types = tuple({*returned.device_types, *map(type, results)} - {np.ndarray})
            self._has_run = True
        new_values = list(results[: len(values)])
        for position in self._unwritten:  # a runtime may have copied it
            if position not in fresh:
                new_values[position] = values[position]
        returned.arrays.update(zip(self._names, new_values, strict=True))
        return new_values, results[len(values) :]

    def _prepare(self, position: int, spec: TensorSpec, value: Any) -> Any:
        value = spec.accept(value)
        if isinstance(value, self._returned.device_types):
            return value
        if spec.kind and getattr(self.executable, "has_shares", False) and hasattr(value, "__getitem__"):
            return self.executable.upload_argument(position, value)  # type: ignore[attr-defined]  # it reads no more
        array = to_numpy(value)
        if array.nbytes >= LARGE and spec.kind and isinstance(self.executable, Uploading):
            return self.executable.upload_argument(position, np.asarray(array, order="C"))
        # A copy, because a runtime may still be reading when the caller refills the array, or may write into it.
        return np.array(array, order="C")
