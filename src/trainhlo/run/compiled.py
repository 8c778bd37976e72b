"""Defines the callable that trains. It checks each call, runs the executable, and names and nests the results."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from trainhlo.artifact import left_out
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Signature, TensorSpec, call_text, outputs_text
from trainhlo.artifact.state import check_alive
from trainhlo.errors import StepError
from trainhlo.run.protocol import Executable, Uploading, check_results

_LARGE = 2**20  # bytes


class Returned:
    """The state that a runtime has last returned. It needs no second look, which matters with a thousand tensors.

    The programs of a job share one, since each is handed what the others return.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.device_types: tuple[type, ...] = ()


class CompiledStep:
    """A step that is ready to train: `state, outputs = step(state, *batch)`.

    Attributes:
        signature: What a call takes and returns in this process.
        executable: The runtime's own callable on flat arrays.
    """

    def __init__(
        self,
        signature: Signature,
        executable: Executable,
        unwritten: Collection[str] = (),
        watch: Callable[[], None] | None = None,
        returned: Returned | None = None,
    ) -> None:
        self.signature, self._watch = signature, watch
        self.executable = executable
        self._names = [spec.name for spec in signature.state]
        self._unwritten = [position for position, name in enumerate(self._names) if name in unwritten]
        self._returned = returned or Returned()
        self._returned.device_types = tuple({*self._returned.device_types, *getattr(executable, "array_types", ())})
        self._has_run = False

    def __repr__(self) -> str:
        return f"<CompiledStep: {call_text(self.signature)} -> {outputs_text(self.signature)}>"

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        """Take one training step.

        Args:
            state: `initial_state`, or what the last call returned. Its memory may be reused, so do not use it again.
            *args: The batch, arranged as at export, in NumPy, JAX or PyTorch arrays.
            **kwargs: The rest of the batch.

        Returns:
            The new state, which stays on the device, and what the step function returned.

        Raises:
            ArgumentError: A name, the nesting, a shape or a dtype is wrong, or the state was saved beside other frozen
                weights. Nothing has run then.
            CompileError: The runtime returned other results than the signature lists.
            StepError: The Python step would have raised on this batch. The error's `state` is the one from before.
        """
        if self._watch:
            self._watch()
        values = self.signature.flatten_state(state)
        return self.run(state, values, self.signature.flatten_inputs(args, kwargs))

    def run(self, state: Mapping[str, Any], values: list[Any], inputs: list[Any]) -> tuple[dict[str, Any], Any]:
        """Run on the state's `values` and the batch's arrays, in order. The rest of `state` is passed on."""
        signature, returned = self.signature, self._returned
        known = map(returned.arrays.get, self._names)
        fresh = {
            position for position, (value, last) in enumerate(zip(values, known, strict=True)) if value is not last
        }
        left_out.check(map(values.__getitem__, fresh), state)
        arguments = list(values)
        for position in sorted(fresh):
            arguments[position] = self._prepare(position, signature.state[position], values[position])
        try:
            results = self.executable(
                *arguments, *map(self._prepare, itertools.count(len(values)), signature.inputs, inputs)
            )
        except RuntimeError:
            for name, value in zip(self._names, values, strict=True):  # another step may have used it since
                check_alive(name, value)
            raise
        if not self._has_run:
            check_results(results, signature.results)
            returned.device_types = tuple({*returned.device_types, *map(type, results)} - {np.ndarray})
            self._has_run = True
        own, outputs = list(results[: len(values)]), results[len(values) :]
        for position in self._unwritten:  # a runtime may have copied it
            if position not in fresh:
                own[position] = values[position]
        returned.arrays.update(zip(self._names, own, strict=True))
        new_state = dict(state) if len(state) > len(own) else {}
        new_state.update(zip(self._names, own, strict=True))
        if signature.checks and (failed := int(to_numpy(outputs[-1]))):
            raise StepError(
                f"{signature.checks[failed - 1]}\nThe state is unchanged: go on from the error's .state.", new_state
            )
        return new_state, signature.unflatten_outputs(outputs)

    def _prepare(self, position: int, spec: TensorSpec, value: Any) -> Any:
        check_alive(spec.name, value)
        value = spec.accept(value)
        if isinstance(value, self._returned.device_types):
            return value
        array = to_numpy(value)
        if array.nbytes >= _LARGE and spec.kind and isinstance(self.executable, Uploading):
            return self.executable.upload_argument(position, np.asarray(array, order="C"))
        # A copy, because a runtime may still be reading when the caller refills the array, or may write into it.
        return np.array(array, order="C")
