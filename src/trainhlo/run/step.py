"""Defines the callable that trains. It picks the program for each batch, and compiles it if need be."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.artifact.nesting import arguments_text, nesting_of
from trainhlo.artifact.signature import Signature, call_text, outputs_text
from trainhlo.errors import ArgumentError
from trainhlo.run.program import CompiledProgram
from trainhlo.run.protocol import Executable

Watcher = Callable[[Mapping[str, Any]], None]


class CompiledStep:
    """A step that is ready to train: `state, outputs = step(state, *batch)`.

    Attributes:
        name: The step's name in its job, or "".
        signatures: What each of its programs takes and returns in this process.
    """

    def __init__(
        self,
        name: str,
        whole_state: Signature,
        signatures: Sequence[Signature],
        compile_program: Callable[[int], CompiledProgram],
        watch: Watcher | None,
        ahead: bool,
    ) -> None:
        self.name, self.signatures, self._whole_state, self._watch = name, tuple(signatures), whole_state, watch
        self._program = functools.cache(compile_program)
        self._by_shapes: dict[Any, list[int]] = {}
        for number, signature in enumerate(signatures):
            self._by_shapes.setdefault(_shapes(signature.inputs), []).append(number)
            if ahead:
                self._program(number)

    def __repr__(self) -> str:
        if not self.name:
            return f"<CompiledStep: {call_text(self.signature)} -> {outputs_text(self.signature)}>"
        compiled = self._program.cache_info().currsize
        return f"<CompiledStep {self.name!r}: {compiled} of {len(self.signatures)} programs compiled>"

    @property
    def signature(self) -> Signature:
        """That of its first program, which is a lone step's only one."""
        return self.signatures[0]

    @property
    def executable(self) -> Executable:
        """The runtime's own callable on flat arrays, for that program."""
        return self._program(0).executable

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        """Take one training step.

        Args:
            state: `initial_state`, or what the last call returned, of any step in a job. Its memory may be reused,
                so do not use it again, unless the call raises. After a `StepError` or Ctrl-C, it holds a whole step.
            *args: The batch, arranged as at export, in NumPy, JAX or PyTorch arrays. What the step writes to them
                arrives here too.
            **kwargs: The rest of the batch.

        Returns:
            The new state, which stays on the device, and what the step function returned.

        Raises:
            ArgumentError: A name, the nesting, a shape or a dtype is wrong, the state was saved beside other frozen
                weights, or Python has changed something that the program cannot follow. Nothing has run then.
            CompileError: The program for this batch does not compile, or returns other results than it should.
            StepError: The Python step would have raised on this batch. The state is unchanged.
        """
        values = self._whole_state.flatten_state(state)
        if self._watch:
            self._watch(state)
        number, inputs = self._pick(args, kwargs)
        if (signature := self.signatures[number]) is not self._whole_state:
            values = [state[spec.name] for spec in signature.state]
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
        nestings = {"args": nesting_of(args, "args", _described), "kwargs": nesting_of(kwargs, "kwargs", _described)}
        lines = [f"the step {self.name!r} has no program for {arguments_text(nestings, str)}. It takes:"]
        lines += [f"  {call_text(signature)}" for signature in self.signatures]
        advice = "Pad the batch to one of these, or export the job with an example of this call too."
        raise ArgumentError("\n".join([*lines, reasons[0] if len(set(reasons)) == 1 else advice]))


def _shapes(arrays: Iterable[Any]) -> tuple[tuple[int, ...], ...]:
    """Return the shapes, sorted since keywords come in any order, and without scalars, which may be numbers."""
    return tuple(sorted(tuple(array.shape) for array in arrays if len(array.shape)))


def _described(_: str, array: Any) -> str:
    return describe(array)
