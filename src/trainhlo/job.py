"""Defines `ExportedJob`, which is several steps over one state, and `load`, which opens a job or a lone step."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trainhlo.artifact import folder
from trainhlo.artifact.disk.files import PathLike
from trainhlo.artifact.narrowing import narrow_arrays, narrow_spec
from trainhlo.artifact.signature import TensorSpec, call_text, outputs_text, state_text
from trainhlo.errors import ArgumentError, UnknownStepError
from trainhlo.exported import Exported, ExportedStep, Kernels, check_saved_module
from trainhlo.run.mesh import Mesh
from trainhlo.run.program import Returned
from trainhlo.run.protocol import Runtime
from trainhlo.run.step import CompiledStep, Watcher

_CALLS_SHOWN = 3


class ExportedJob(Exported, Mapping[str, "JobStep"]):
    """Several steps over one state, as a mapping from each name to its `JobStep`. `export_steps` and `load` make one.

    Args:
        specs: The whole state's names, shapes and dtypes.
        state: Its initial values, as read-only arrays.
        programs: Each program with the name of its step.
        watch: What to call before each step.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        specs: Iterable[TensorSpec],
        state: dict[str, np.ndarray],
        programs: Iterable[tuple[str, ExportedStep]],
        watch: Watcher | None = None,
    ) -> None:
        self.state_specs, self._state, self._programs, self.watch = tuple(specs), state, list(programs), watch

    def _all_programs(self) -> list[tuple[str, ExportedStep]]:
        return self._programs

    def rewritten(self, change: Callable[[ExportedStep], ExportedStep]) -> "ExportedJob":
        return ExportedJob(
            self.state_specs, self._state, ((name, change(program)) for name, program in self._programs), self.watch
        )

    def __getitem__(self, name: str) -> "JobStep":
        if not (programs := tuple(program for step, program in self._programs if step == name)):
            raise UnknownStepError(f"the job has no step {name!r}; it has {', '.join(map(repr, self))}")
        return JobStep(name, programs, self)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for name, _ in self._programs))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        steps = (f"{name!r} ({_counted(len(step.programs), 'program')})" for name, step in self.items())
        return f"<ExportedJob: {', '.join(steps)}; {state_text(self.state_specs)}>"

    def narrowed(self) -> "ExportedJob":
        """Replace 64-bit types by 32-bit ones, as `ExportedStep.narrowed` does.

        Returns:
            A new job.

        Raises:
            ArgumentError: A constant, the state or a reference does not fit, or an op needs all 64 bits.
        """
        programs = ((name, program.narrowed()) for name, program in self._programs)
        return ExportedJob(map(narrow_spec, self.state_specs), narrow_arrays(self._state), programs, self.watch)


class JobStep(Exported):
    """One step of a job.

    Args:
        name: Its name in the job.
        programs: An `ExportedStep` for each of its examples, over the part of the state that it reads or writes.
        job: The job.
    """

    def __init__(self, name: str, programs: tuple[ExportedStep, ...], job: ExportedJob) -> None:
        self.name, self.programs, self.job = name, programs, job
        self.state_specs, self._state, self.watch = job.state_specs, job._state, job.watch

    def _all_programs(self) -> list[tuple[str, ExportedStep]]:
        return self.job._programs

    def _has_step(self, name: str) -> bool:
        return name == self.name

    def rewritten(self, change: Callable[[ExportedStep], ExportedStep]) -> ExportedJob:
        return ExportedJob(
            self.state_specs, self._state, ((self.name, change(program)) for program in self.programs), self.watch
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobStep) and (self.job, self.name) == (other.job, other.name)

    def __hash__(self) -> int:
        return hash((self.job, self.name))

    def __repr__(self) -> str:
        calls = [f"{call_text(program.signature)} -> {outputs_text(program.signature)}" for program in self.programs]
        more = [f"{len(calls) - _CALLS_SHOWN} more"] if calls[_CALLS_SHOWN:] else []
        return f"<JobStep {self.name!r}: {' | '.join(calls[:_CALLS_SHOWN] + more)}>"

    def compile(
        self, runtime: Runtime = "xla", device: Any = None, kernels: Kernels = None, *, ahead: bool = False
    ) -> CompiledStep:
        """Prepare the step for a runtime. Each program is compiled when a batch first needs it.

        Args:
            runtime: As for `ExportedStep.compile`.
            device: Likewise. A `Mesh` may replicate an input that only another step of the job has.
            kernels: Likewise. They may include one that only another step of the job needs.
            ahead: Whether to compile all programs now.

        Returns:
            The function that trains: `state, outputs = step(state, *args, **kwargs)`, on the job's whole state.

        Raises:
            CompileError: The runtime is missing or, with `ahead`, a program does not compile.
            ArgumentError: The runtime's name is unknown, a kernel matches no composite, or the mesh does not fit
                the job or the devices.
        """
        returned = _RETURNED.setdefault((self.job, *host_key(runtime, device)), Returned())
        return self._compile(runtime, device, kernels, ahead, returned)


# Shared by the compiled steps of one job on one device, for as long as any of them lives.
_RETURNED: weakref.WeakValueDictionary[Any, Returned] = weakref.WeakValueDictionary()


def host_key(runtime: Any, device: Any) -> tuple[Any, ...]:
    """Return a key that is equal wherever the same runtime and device are named."""
    return tuple(repr(choice) if isinstance(choice, (str, Mesh)) else id(choice) for choice in (runtime, device))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def checked(exported: Any) -> Exported:
    if not isinstance(exported, Exported):
        raise ArgumentError(
            f"expected an ExportedStep or a job, not a {type(exported).__name__}: open a path with trainhlo.load"
        )
    return exported


def load(path: PathLike) -> Any:  # not a union, which would make every caller narrow it
    """Open a saved step or job. Every file is checked, and no code from the folder is run.

    Large tensors are mapped, not read: do not overwrite the files in place while they are in use. `save` never does.

    Args:
        path: The folder that `save` wrote.

    Returns:
        The `ExportedStep` or the `ExportedJob`. Using it needs no PyTorch.

    Raises:
        ArtifactError: A file is missing, damaged, inconsistent with the others, or of a newer format.
    """
    artifact = folder.read(path, check_saved_module)
    programs = list(map(ExportedStep._of_checked, artifact.programs))
    if artifact.steps is None:
        return programs[0]
    return ExportedJob(artifact.specs, artifact.state, zip(artifact.steps, programs, strict=True))
