"""Defines `ExportedJob`, which is several steps over one state, and `load`, which opens a job or a lone step."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trainhlo.artifact import folder
from trainhlo.artifact.disk.files import PathLike
from trainhlo.artifact.narrowing import narrow_arrays, narrow_spec
from trainhlo.artifact.signature import TensorSpec, call_text, outputs_text, state_signature, state_text
from trainhlo.errors import ArgumentError, UnknownStepError
from trainhlo.exported import (
    ExportedStep,
    check_saved_module,
    compile_program,
    contents_of,
    from_checked,
    frozen_names,
    placed,
)
from trainhlo.hlo import ir, portable
from trainhlo.passes.kernels import check_kernels, composite_names
from trainhlo.run.compiled import CompiledStep, Returned
from trainhlo.run.job_step import CompiledJobStep
from trainhlo.run.protocol import Runtime, find_factory
from trainhlo.run.xla.parallel import DataParallel

Kernels = Mapping[str, Callable[..., Any]] | None
_CALLS_SHOWN = 3


class ExportedJob(Mapping[str, "JobStep"]):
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
        watch: Callable[[], None] | None = None,
    ) -> None:
        self._whole, self._state, self._programs, self._watch = state_signature(specs), state, list(programs), watch

    def __getitem__(self, name: str) -> "JobStep":
        if not (own := tuple(program for step, program in self._programs if step == name)):
            raise UnknownStepError(f"the job has no step {name!r}; it has {', '.join(map(repr, self))}")
        return JobStep(name, own, self)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for name, _ in self._programs))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        steps = (f"{name!r} ({_counted(len(step.programs), 'program')})" for name, step in self.items())
        return f"<ExportedJob: {', '.join(steps)}; {state_text(self.state_specs)}>"

    @property
    def state_specs(self) -> tuple[TensorSpec, ...]:
        """The names, shapes and dtypes of the whole state."""
        return self._whole.state

    @property
    def initial_state(self) -> dict[str, Any]:
        """A fresh copy of the state at export, as NumPy arrays. Every step takes it."""
        return folder.initial_state(self.state_specs, self._state)

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the state that no step writes, hyper-parameters aside, for `save_state(..., without=)`."""
        return frozen_names(self.state_specs, (program for _, program in self._programs))

    @property
    def constants(self) -> dict[str, Any]:
        """The Python numbers, strings and flags that the steps read and the programs have frozen, by their paths."""
        return {path: value for _, program in self._programs for path, value in program.constants.items()}

    @property
    def stablehlo_version(self) -> str:
        """The oldest StableHLO that reads every module."""
        return max((program.stablehlo_version for _, program in self._programs), key=portable.version_numbers)

    def narrowed(self) -> "ExportedJob":
        """Replace 64-bit types by 32-bit ones, as `ExportedStep.narrowed` does.

        Returns:
            A new job.

        Raises:
            ArgumentError: A constant, the state or a reference does not fit, or an op needs all 64 bits.
        """
        programs = ((name, program.narrowed()) for name, program in self._programs)
        return ExportedJob(map(narrow_spec, self.state_specs), narrow_arrays(self._state), programs, self._watch)

    def save(self, path: PathLike) -> None:
        """Write the job to a folder. An interrupted save leaves what was there before.

        Args:
            path: The folder. If it exists, it must be empty or hold another artifact, which is replaced.

        Raises:
            ArtifactError: The path holds something else, or cannot be written.
        """
        names, programs = [name for name, _ in self._programs], [contents_of(each) for _, each in self._programs]
        folder.write(folder.Artifact(self.state_specs, self._state, programs, names), self.stablehlo_version, path)


@dataclasses.dataclass(frozen=True, repr=False)
class JobStep:
    """One step of a job.

    Attributes:
        name: Its name in the job.
        programs: An `ExportedStep` for each of its examples, over the part of the state that it reads or writes.
        job: The job.
    """

    name: str
    programs: tuple[ExportedStep, ...]
    job: ExportedJob

    def __repr__(self) -> str:
        calls = [f"{call_text(each.signature)} -> {outputs_text(each.signature)}" for each in self.programs]
        more = [f"{len(calls) - _CALLS_SHOWN} more"] if calls[_CALLS_SHOWN:] else []
        return f"<JobStep {self.name!r}: {' | '.join(calls[:_CALLS_SHOWN] + more)}>"

    @property
    def initial_state(self) -> dict[str, Any]:
        """The job's `initial_state`."""
        return self.job.initial_state

    def compile(
        self, runtime: Runtime = "xla", device: Any = None, kernels: Kernels = None, *, ahead: bool = False
    ) -> CompiledJobStep:
        """Prepare the step for a runtime. Each program is compiled when a batch first needs it.

        Args:
            runtime: As for `ExportedStep.compile`.
            device: Likewise. A `DataParallel` may replicate an input that only another step of the job has.
            kernels: Likewise. They may include one that only another step of the job needs.
            ahead: Whether to compile all programs now.

        Returns:
            The function that trains: `state, outputs = step(state, *args, **kwargs)`, on the job's whole state.

        Raises:
            CompileError: The runtime is missing or, with `ahead`, a program does not compile.
            ArgumentError: The runtime's name is unknown, a kernel matches no composite, or a batch does not divide
                among the devices.
        """
        find_factory(runtime)
        programs = targets(self, device, kernels)
        places = [placed(each.program.signature, runtime, each.device) for each in programs]
        returned = _RETURNED.setdefault((self.job, _identity(runtime), _identity(device)), Returned())

        def compile_one(number: int) -> CompiledStep:
            return compile_program(self.programs[number], *places[number], runtime, programs[number].kernels, returned)

        step = CompiledJobStep(self.name, self.job._whole, [x[0] for x in places], compile_one, self.job._watch)
        if ahead:
            _ = step.programs
        return step


# Shared by the compiled steps of one job on one device, for as long as any of them lives.
_RETURNED: weakref.WeakValueDictionary[Any, Returned] = weakref.WeakValueDictionary()
Exported = ExportedStep | ExportedJob | JobStep


def _identity(choice: Any) -> Any:
    return repr(choice) if isinstance(choice, (str, DataParallel)) else id(choice)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclasses.dataclass(frozen=True)
class Target:
    """One program of what a tool was given, with the part of the tool's options that applies to it."""

    program: ExportedStep
    step: str = ""  # its name, in a job
    number: int = 0  # among all programs of its job
    device: Any = None
    kernels: Kernels = None

    @property
    def label(self) -> str:
        """In a job, the step's name and the call that the program takes."""
        return self.step and f"{repr(self.step)[1:-1]}{call_text(self.program.signature)}"


def targets(exported: Exported, device: Any = None, kernels: Kernels = None) -> list[Target]:
    """List the programs of a lone step, a job or one step of a job."""
    if isinstance(exported, ExportedStep):
        return [Target(exported, device=device, kernels=kernels)]
    if not isinstance(exported, (ExportedJob, JobStep)):
        raise ArgumentError(
            f"expected an ExportedStep or a job, not a {type(exported).__name__}: open a path with trainhlo.load"
        )
    programs = (exported.job if isinstance(exported, JobStep) else exported)._programs
    composites: dict[int, set[str]] = {}
    if kernels:
        for number, (_, program) in enumerate(programs):
            with ir.opened(program.module) as module:
                composites[number] = composite_names(module)
        check_kernels(kernels, set().union(*composites.values()))
    inputs = {spec.name for _, program in programs for spec in program.signature.inputs}

    def target(number: int, name: str, program: ExportedStep) -> Target:
        own_device, of_others = device, inputs - {spec.name for spec in program.signature.inputs}
        if isinstance(device, DataParallel):
            own_device = dataclasses.replace(device, replicate=set(device.replicate) - of_others)
        own_kernels = {key: kernel for key, kernel in (kernels or {}).items() if key in composites[number]}
        return Target(program, name, number, own_device, own_kernels)

    chosen = {exported.name} if isinstance(exported, JobStep) else set(exported)
    return [target(number, name, program) for number, (name, program) in enumerate(programs) if name in chosen]


def rewritten(exported: Exported, change: Callable[[ExportedStep], ExportedStep]) -> ExportedStep | ExportedJob:
    """Return a step or a job with each program changed. One step of a job gives a job with just that step."""
    if isinstance(exported, ExportedStep):
        return change(exported)
    job, steps = (exported.job, [exported]) if isinstance(exported, JobStep) else (exported, exported.values())
    programs = ((step.name, change(program)) for step in steps for program in step.programs)
    return ExportedJob(job.state_specs, job._state, programs, job._watch)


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
    programs = list(map(from_checked, artifact.programs))
    if artifact.steps is None:
        return programs[0]
    return ExportedJob(artifact.specs, artifact.state, zip(artifact.steps, programs, strict=True))
