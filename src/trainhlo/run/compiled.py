"""Defines the callable that trains. It checks each call, runs the executable, and names and nests the results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state import check_alive
from trainhlo.errors import StepError
from trainhlo.run.protocol import Executable, check_results


class CompiledStep:
    """A step that is ready to train: `state, outputs = step(state, *batch)`.

    Attributes:
        signature: What a call takes and returns in this process.
        executable: The runtime's own callable on flat arrays.
    """

    def __init__(self, signature: Signature, executable: Executable, watch: Callable[[], None] | None = None) -> None:
        self.signature, self._watch = signature, watch
        self.executable = executable
        self._names = [spec.name for spec in signature.state]
        self._device_types: tuple[type, ...] = tuple(getattr(executable, "array_types", ()))
        self._last_state: Sequence[Any] = [None] * len(self._names)
        self._has_run = False

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        """Take one training step.

        Args:
            state: `initial_state`, or what the last call returned. Its memory may be reused, so do not use it again.
            *args: The batch, arranged as at export, in NumPy, JAX or PyTorch arrays.
            **kwargs: The rest of the batch.

        Returns:
            The new state, which stays on the device, and what the step function returned.

        Raises:
            ArgumentError: A name, the nesting, a shape or a dtype is wrong. Nothing has run then.
            CompileError: The runtime returned other results than the signature lists.
            StepError: The Python step would have raised on this batch. The error's `state` is the one from before.
        """
        if self._watch:
            self._watch()
        signature = self.signature
        values = signature.flatten_state(state)
        inputs = signature.flatten_inputs(args, kwargs)
        # What the last call returned needs no second look, which matters with a thousand tensors.
        arguments = [
            value if value is last else self._prepare(spec, value)
            for spec, value, last in zip(signature.state, values, self._last_state, strict=True)
        ]
        try:
            results = self.executable(*arguments, *map(self._prepare, signature.inputs, inputs))
        except RuntimeError:
            for name, value in zip(self._names, values, strict=True):  # another step may have used it since
                check_alive(name, value)
            raise
        if not self._has_run:
            check_results(results, signature.results)
            self._device_types += tuple(set(map(type, results)) - {np.ndarray})
            self._has_run = True
        self._last_state, outputs = results[: len(values)], results[len(values) :]
        new_state = dict(zip(self._names, self._last_state, strict=True))
        if signature.checks and (failed := int(to_numpy(outputs[-1]))):
            raise StepError(
                f"{signature.checks[failed - 1]}\nThe state is unchanged: go on from the error's .state.", new_state
            )
        return new_state, signature.unflatten_outputs(outputs)

    def _prepare(self, spec: TensorSpec, value: Any) -> Any:
        check_alive(spec.name, value)
        value = spec.accept(value)
        if isinstance(value, self._device_types):
            return value
        # A copy, because a runtime may still be reading when the caller refills the array, or may write into it.
        return np.array(to_numpy(value), order="C")
