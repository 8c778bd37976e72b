"""Defines the callable that trains. It checks each call, runs the executable, and names and nests the results."""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo import interrupts
from trainhlo.artifact import left_out
from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Signature, TensorSpec, call_text, edits_of, outputs_text
from trainhlo.errors import StepError
from trainhlo.handover import Handover, is_used_up, updated, usable
from trainhlo.run.edits import planned
from trainhlo.run.protocol import Executable, Uploading, check_results

_LARGE = 2**20  # bytes


class Returned:
    """The state that a runtime has last returned. It needs no second look, which matters with a thousand tensors.

    The programs of a job share one, since each is handed what the others return.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.device_types: tuple[type, ...] = ()
        self.handover = Handover()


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
            state: `initial_state`, or what the last call returned. Its memory may be reused, so do not use it again,
                unless the call raises. After a `StepError` or Ctrl-C, it holds a whole step's state.
            *args: The batch, arranged as at export, in NumPy, JAX or PyTorch arrays. What the step writes to them
                arrives here too.
            **kwargs: The rest of the batch.

        Returns:
            The new state, which stays on the device, and what the step function returned.

        Raises:
            ArgumentError: A name, the nesting, a shape or a dtype is wrong, or the state was saved beside other frozen
                weights. Nothing has run then.
            CompileError: The runtime returned other results than the signature lists.
            StepError: The Python step would have raised on this batch. The state is unchanged.
        """
        if self._watch:
            self._watch()
        values = self.signature.flatten_state(state)
        return self.run(state, values, self.signature.flatten_inputs(args, kwargs), (args, kwargs))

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
            own, outputs = self._execute(state, values, arguments, set(fresh))
            handover.begin(self._names, values, own)
            new_state = dict(state) if len(state) > len(own) else {}
            new_state.update(zip(self._names, own, strict=True))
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
        own = list(results[: len(values)])
        for position in self._unwritten:  # a runtime may have copied it
            if position not in fresh:
                own[position] = values[position]
        returned.arrays.update(zip(self._names, own, strict=True))
        return own, results[len(values) :]

    def _prepare(self, position: int, spec: TensorSpec, value: Any) -> Any:
        value = spec.accept(value)
        if isinstance(value, self._returned.device_types):
            return value
        array = to_numpy(value)
        if array.nbytes >= _LARGE and spec.kind and isinstance(self.executable, Uploading):
            return self.executable.upload_argument(position, np.asarray(array, order="C"))
        # A copy, because a runtime may still be reading when the caller refills the array, or may write into it.
        return np.array(array, order="C")
