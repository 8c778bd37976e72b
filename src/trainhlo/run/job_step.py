"""Defines the callable for one step of a job. It picks the program for each batch, and compiles it if need be."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.artifact.nesting import arguments_text, nesting_of
from trainhlo.artifact.signature import Signature, call_text
from trainhlo.errors import ArgumentError
from trainhlo.run.compiled import CompiledStep


class CompiledJobStep:
    """A step of a job that is ready to train: `state, outputs = step(state, *batch)`.

    Attributes:
        name: The step's name in its job.
        signatures: What each of its programs takes and returns in this process.
    """

    def __init__(
        self,
        name: str,
        whole_state: Signature,
        signatures: Sequence[Signature],
        compile_program: Callable[[int], CompiledStep],
        watch: Callable[[], None] | None,
    ) -> None:
        self.name, self.signatures, self._whole_state, self._watch = name, tuple(signatures), whole_state, watch
        self._names = {spec.name for spec in whole_state.state}
        self._program = functools.cache(compile_program)
        self._by_shapes: dict[Any, list[int]] = {}
        for number, signature in enumerate(signatures):
            self._by_shapes.setdefault(_shapes(signature.inputs), []).append(number)

    def __repr__(self) -> str:
        compiled = self._program.cache_info().currsize
        return f"<CompiledJobStep {self.name!r}: {compiled} of {len(self.signatures)} programs compiled>"

    @property
    def programs(self) -> list[CompiledStep]:
        """The programs, each over its own part of the state. Reading this compiles those that are not yet."""
        return list(map(self._program, range(len(self.signatures))))

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        """Take one step.

        Args:
            state: The job's `initial_state`, or what any of its steps has last returned. The memory of what this step
                writes may be reused. The rest is passed on as it is.
            *args: The batch, arranged and shaped as one of the examples, in NumPy, JAX or PyTorch arrays.
            **kwargs: The rest of the batch.

        Returns:
            The whole new state, and what the step function returned.

        Raises:
            ArgumentError: No program takes this batch, or the state is wrong. Nothing has run then.
            CompileError: The program for this batch does not compile. Nothing has run then either.
            StepError: The Python step would have raised here. The state is unchanged.
        """
        if self._watch:
            self._watch()
        if not isinstance(state, Mapping) or state.keys() != self._names:
            self._whole_state.flatten_state(state)  # which says what is wrong
        number, inputs = self._pick(args, kwargs)
        values = [state[spec.name] for spec in self.signatures[number].state]
        return self._program(number).run(state, values, inputs, (args, kwargs))

    def _pick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, list[Any]]:
        if len(self.signatures) == 1:
            return 0, self.signatures[0].flatten_inputs(args, kwargs)
        reasons = []
        for number in self._by_shapes.get(_shapes(tree.leaves((args, kwargs))), ()):
            try:
                return number, self.signatures[number].flatten_inputs(args, kwargs)
            except ArgumentError as error:
                reasons.append(str(error))
        given = {"args": nesting_of(args, "args", _described), "kwargs": nesting_of(kwargs, "kwargs", _described)}
        lines = [f"the step {self.name!r} has no program for {arguments_text(given, str)}. It takes:"]
        lines += [f"  {call_text(signature)}" for signature in self.signatures]
        advice = "Pad the batch to one of these, or export the job with an example of this call too."
        raise ArgumentError("\n".join([*lines, reasons[0] if len(set(reasons)) == 1 else advice]))


def _shapes(arrays: Iterable[Any]) -> tuple[tuple[int, ...], ...]:
    """Return the shapes, sorted since keywords come in any order, and without scalars, which may be numbers."""
    return tuple(sorted(tuple(each.shape) for each in arrays if len(each.shape)))


def _described(_: str, array: Any) -> str:
    return describe(array)
