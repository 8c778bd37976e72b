"""Defines `ExportedStep`, which joins a step's saved parts to the runtimes, and what it shares with a job."""

import abc
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainhlo.artifact import folder
from trainhlo.artifact.arrays import to_numpy, type_text
from trainhlo.artifact.disk.files import PathLike
from trainhlo.artifact.narrowing import narrow
from trainhlo.artifact.reference import Reference, checked_arrays
from trainhlo.artifact.signature import (
    FAILED_CHECK,
    Signature,
    TensorSpec,
    call_text,
    layout_of,
    outputs_text,
    state_signature,
    state_text,
    stored,
)
from trainhlo.artifact.state_names import HYPER_PARAMETER
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.hlo import ir, location, portable
from trainhlo.hlo.jax_private import tensor_type
from trainhlo.hlo.sharding import Layout
from trainhlo.passes import apply_passes
from trainhlo.passes.kernels import check_kernels, composite_names
from trainhlo.passes.mesh.partition import Plan, partition
from trainhlo.passes.narrowing import narrow_types
from trainhlo.passes.plain import make_portable
from trainhlo.run.iree.compiler import save_vmfbs
from trainhlo.run.mesh import Mesh, in_this_process, plan
from trainhlo.run.program import CompiledProgram, Returned
from trainhlo.run.protocol import Executable, Runtime, compile_module, find_factory
from trainhlo.run.step import CompiledStep, Watcher
from trainhlo.run.xla import devices

Kernels = Mapping[str, Callable[..., Any]] | None


class Target(NamedTuple):
    """One program, with the part of a tool's options that applies to it."""

    program: "ExportedStep"
    step: str  # its name, in a job
    number: int  # among all programs of its job
    device: Any
    kernels: Kernels
    state: tuple[TensorSpec, ...]  # of its whole job

    @property
    def label(self) -> str:
        """In a job, the step's name and the call that the program takes."""
        return self.step and f"{repr(self.step)[1:-1]}{call_text(self.program.signature)}"

    def prepared(self, runtime: Runtime) -> tuple[Signature, Callable[[], Executable]]:
        """Check the options. Return what this process passes to the program, and the function that compiles it."""
        module, signature, mesh = self.program.module, self.program.signature, self.device
        if not isinstance(mesh, Mesh):
            return signature, lambda: compile_module(module, runtime, mesh, self.kernels, signature.replicas)
        check_runs_meshes(runtime, mesh)
        split, used = dataclasses.replace(plan(mesh, self.state, signature), kernels=self.kernels or {}), None
        if runtime == "xla":
            used, signature = (
                devices.chosen(mesh.devices, split.layout.mesh),
                in_this_process(mesh, signature, split.layout),
            )
        return signature, functools.partial(_compile_share, self.program, split, runtime, used)

    def executable(self, runtime: Runtime) -> Executable:
        return self.prepared(runtime)[1]()


class Exported(abc.ABC):
    """Programs over one state: a job, one step of a job, or a lone step, which is a job with one program.

    Attributes:
        state_specs: The names, shapes and dtypes of the whole state.
        watch: Raises if Python has changed what the programs have frozen. Only an export sets it, in its own process.
    """

    state_specs: tuple[TensorSpec, ...]
    watch: Watcher | None = None
    _state: dict[str, np.ndarray]

    @abc.abstractmethod
    def _all_programs(self) -> list[tuple[str, "ExportedStep"]]:
        """List the whole job's programs, each with the name of its step. A lone step's is ""."""

    @abc.abstractmethod
    def rewritten(self, change: Callable[["ExportedStep"], "ExportedStep"]) -> Any:
        """Change each program. One step of a job gives a job with just that step.

        Args:
            change: A function that keeps the names, shapes and dtypes of a program's state.

        Returns:
            A new step or job.
        """

    def _has_step(self, name: str) -> bool:
        return True

    @property
    def initial_state(self) -> dict[str, Any]:
        """A fresh copy of the state at export, as NumPy arrays. It lacks what was on the meta device."""
        return folder.initial_state(self.state_specs, self._state)

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the state that no program writes, hyper-parameters aside, for `save_state(..., without=)`."""
        written = {name for _, program in self._all_programs() for name in program._written}
        return frozenset(
            spec.name for spec in self.state_specs if spec.name not in written and spec.kind != HYPER_PARAMETER
        )

    @property
    def constants(self) -> dict[str, Any]:
        """The Python values that the programs have frozen, by their paths. A string's value is not kept."""
        return {
            path: value for _, program in self._all_programs() for path, value in program.signature.constants.items()
        }

    @property
    def stablehlo_version(self) -> str:
        """The oldest StableHLO that reads every module."""
        return max((ir.version_of(program.module) for _, program in self._all_programs()), key=portable.version_numbers)

    def save(self, path: PathLike) -> None:
        """Write it to a folder. An interrupted save leaves what was there before.

        Args:
            path: The folder. If it exists, it must be empty or hold another artifact, which is replaced.

        Raises:
            ArtifactError: The path holds something else, or cannot be written.
        """
        targets = self.targets()
        names = [target.step for target in targets] if targets[0].step else None
        artifact = folder.Artifact(
            self.state_specs, self._state, [target.program.contents for target in targets], names
        )
        folder.write(artifact, self.stablehlo_version, path)

    def targets(self, device: Any = None, kernels: Kernels = None) -> list[Target]:
        """List the programs, and share out options among them.

        Args:
            device: As for `compile`. A `Mesh` may replicate an input that only some programs of the job have.
            kernels: Likewise, and only some programs may have their composites.

        Returns:
            Each program with its step's name, its number in the job, its device and its kernels.

        Raises:
            ArgumentError: A kernel matches no composite.
        """
        programs, composites = self._all_programs(), dict[int, set[str]]()
        for number, (_, program) in enumerate(programs if kernels else ()):
            with ir.opened(program.module) as module:
                composites[number] = composite_names(module)
        if kernels:
            check_kernels(kernels, set().union(*composites.values()))
        inputs = {spec.name for _, program in programs for spec in program.signature.inputs}

        def target(number: int, name: str, program: ExportedStep) -> Target:
            own_device, of_others = device, inputs - {spec.name for spec in program.signature.inputs}
            if isinstance(device, Mesh) and of_others:
                own_device = device.replicating(set(device.replicate) - of_others)
            own_kernels = {key: kernel for key, kernel in (kernels or {}).items() if key in composites[number]}
            return Target(program, name, number, own_device, own_kernels, self.state_specs)

        return [
            target(number, name, program) for number, (name, program) in enumerate(programs) if self._has_step(name)
        ]

    def _compile(
        self, runtime: Runtime, device: Any, kernels: Kernels, ahead: bool, returned: Returned | None = None
    ) -> CompiledStep:
        """The steps of a job share `returned`. A lone step's runtime may use up even the state that it only reads."""
        find_factory(runtime)
        targets = self.targets(device, kernels)
        signatures, compilers = zip(*(target.prepared(runtime) for target in targets), strict=True)

        def compile_one(number: int) -> CompiledProgram:
            written = targets[number].program._written if returned else None
            return CompiledProgram(signatures[number], compilers[number](), written, returned or Returned())

        whole_state = state_signature(self.state_specs) if returned else signatures[0]
        return CompiledStep(targets[0].step, whole_state, signatures, compile_one, self.watch, ahead)


class ExportedStep(Exported):
    """A training step as a pure StableHLO function, `(state, batch) -> (new state, outputs)`.

    `export` and `load` make one. Call the class itself only for a module that another tool has traced.

    Args:
        module: MLIR text, MLIR bytecode or portable bytecode. Its `@main` takes and returns what `signature` lists.
        signature: The names, shapes and dtypes of the state, the inputs and the outputs.
        state: The initial state, as arrays by name.
        reference: Eager PyTorch's results, which `verify` needs.
        stablehlo_version: The oldest StableHLO that must read the module, such as "1.3.0". By default, the oldest from
            1.0.0 on that has all its ops.

    Raises:
        ArtifactError: The module cannot be read, has an op that is not plain StableHLO, or contradicts the signature.
        ArgumentError: The state or the reference contradicts the signature, or the version is unknown.
    """

    def __init__(
        self,
        module: str | bytes,
        signature: Signature,
        state: Mapping[str, Any],
        reference: Reference | None = None,
        *,
        stablehlo_version: str | None = None,
    ) -> None:
        contents = folder.Contents(
            _portable_bytecode(module, signature, stablehlo_version),
            signature,
            checked_arrays(state, stored(signature.state), "the state"),
            None if reference is None else reference.checked(signature),
        )
        self._hold(contents)

    @classmethod
    def _of_checked(cls, contents: folder.Contents, watch: Watcher | None = None) -> "ExportedStep":
        """Return the step whose parts have been checked. The module's bytes stay as they are."""
        exported = cls.__new__(cls)
        exported._hold(contents)
        exported.watch = watch
        return exported

    def _hold(self, contents: folder.Contents) -> None:
        self.contents, self.state_specs, self._state = contents, contents.signature.state, contents.state

    def _all_programs(self) -> list[tuple[str, "ExportedStep"]]:
        return [("", self)]

    def rewritten(self, change: Callable[["ExportedStep"], "ExportedStep"]) -> "ExportedStep":
        return change(self)

    def with_module(self, module: bytes, stablehlo_version: str | None = None) -> "ExportedStep":
        """Put another module in the place of this step's.

        Args:
            module: One that fits the same signature.
            stablehlo_version: The version to write it for. By default, this step's.

        Returns:
            A new step.
        """
        bytecode = _portable_bytecode(module, self.signature, stablehlo_version or self.stablehlo_version)
        return self._of_checked(self.contents._replace(module=bytecode), self.watch)

    def __repr__(self) -> str:
        signature = self.signature
        call = f"{call_text(signature)} -> {outputs_text(signature)}"
        replicas = f", on {signature.replicas} replicas" * (signature.replicas > 1)
        return f"<ExportedStep: {state_text(signature.state)}, {call}{replicas}>"

    @property
    def module(self) -> bytes:
        """The step as StableHLO portable bytecode."""
        return self.contents.module

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of what the step takes and returns."""
        return self.contents.signature

    @property
    def reference(self) -> Reference | None:
        """What eager PyTorch computed at export, or None after `export(..., reference=False)`."""
        return self.contents.reference

    def replica_state(self, state: Mapping[str, Any], rank: int = 0) -> dict[str, Any]:
        """Pick one process's state, for `restore`, out of that of a step which several processes have exported.

        Args:
            state: The state of all replicas, where a tensor in which they differ has one row for each.
            rank: The replica's number.

        Returns:
            The state with the shapes that PyTorch has.

        Raises:
            ArgumentError: A name is missing or unknown, or there is no such replica.
        """
        if rank not in range(self.signature.replicas):
            raise ArgumentError(f"rank is {rank!r}, and the step has {self.signature.replicas} replicas")
        pairs = zip(self.signature.state, self.signature.flatten_state(state), strict=True)
        return {spec.name: to_numpy(value)[rank, ...] if spec.split else value for spec, value in pairs}

    @functools.cached_property
    def _written(self) -> set[str]:
        with ir.opened(self.module) as module:
            kept = ir.passed_on(ir.main_function(module))
        return {spec.name for position, spec in enumerate(self.signature.state) if position not in kept}

    def mlir_module(self) -> str:
        """Render the module as MLIR.

        Returns:
            The text, with each op's source location if the step was exported with `export_node_metadata=True`.
        """
        with ir.opened(self.module) as module:
            ops = ir.walk(module)
            names = location.full_names(ops)
            spelled_out = {name: location.written(name, shares_stacks=False) for name in set(names)}
            for op, name in zip(ops, names, strict=True):
                op.location = spelled_out[name] if name else op.location
            return module.operation.get_asm(enable_debug_info=any(name.startswith("{") for name in names))

    def op_counts(self) -> dict[str, int]:
        """Count the module's ops.

        Returns:
            A dict such as `{"stablehlo.add": 12}`, with the commonest op first.
        """
        with ir.opened(self.module) as module:
            counts = Counter(op.name for op in ir.walk(module))
        return {name: count for name, count in counts.most_common() if name not in ir.STRUCTURE}

    def narrowed(self) -> "ExportedStep":
        """Replace 64-bit types by 32-bit ones, for hardware that has none.

        Returns:
            A new step. It still takes 64-bit arrays whose values fit.

        Raises:
            ArgumentError: A constant, the state or the reference does not fit, or an op needs all 64 bits.
        """
        module = apply_passes(self.module, [narrow_types])
        narrowed = ExportedStep(*narrow(self.contents, module), stablehlo_version=self.stablehlo_version)
        narrowed.watch = self.watch
        return narrowed

    def save_vmfb(self, path: PathLike, backend: str = "llvm-cpu", flags: Sequence[str] = ()) -> None:
        """Compile the step to a file that IREE's own tools run.

        Args:
            path: The `.vmfb` file to write.
            backend: IREE's target back end.
            flags: Further flags for `iree-compile`. Unless they name a CPU, the file is built for this machine's.

        Raises:
            CompileError: IREE is not installed, or rejects the module.
            ArgumentError: IREE has no such back end.
            ArtifactError: The file cannot be written.
        """
        save_vmfbs({path: self.module}, backend, flags)

    def compile(
        self,
        runtime: Runtime = "xla",
        device: Any = None,
        kernels: Kernels = None,
    ) -> CompiledStep:
        """Compile the step for a runtime.

        Args:
            runtime: "xla", "iree", "reference", or your own: a function from the module's bytes to a callable on
                arrays, that function's name as "package.module:factory", or the path of a PJRT plugin.
            device: A device of that runtime, such as "cuda:1", or a `Mesh`. By default, the runtime's choice.
            kernels: JAX functions to run in place of composites, by the composites' names.

        Returns:
            The function that trains: `state, outputs = step(state, *args, **kwargs)`. It may reuse the memory of the
                state that it is given, so keep only the state that it returns.

        Raises:
            CompileError: The runtime or the device is missing, or the module or a kernel does not compile.
            ArgumentError: The runtime's name is unknown, a kernel matches no composite, or the mesh does not fit
                the step or the devices.
        """
        return self._compile(runtime, device, kernels, ahead=True)


def check_runs_meshes(runtime: Runtime, mesh: Mesh) -> None:
    if runtime in ("iree", "reference"):
        raise ArgumentError(f"{runtime} runs on one device: for a mesh, use runtime='xla' or a runtime of your own")
    if runtime != "xla" and (mesh.devices is not None or -1 in mesh.axes.values()):
        raise ArgumentError("this mesh is over JAX's devices: use runtime='xla', or a Mesh that has only its sizes")


def _compile_share(program: ExportedStep, split: Plan, runtime: Runtime, used: Any) -> Executable:
    """Compile one device's module. Each kernel then gets its device's share."""
    module, kernels = program.module, split.kernels
    if split.layout.replicas > 1:
        with ir.opened(module) as parsed:
            split.layout.mark(partition(parsed, split))
            kernels = {name: kernels[name] for name in kernels.keys() & composite_names(parsed)}
            module = _serialized(parsed, program.signature, None)
    for name, reason in split.inlined.items():
        logging.getLogger("trainhlo").warning("the composite %s is inlined, since %s", name, reason)
    return compile_module(module, runtime, used, kernels, split.layout.replicas)


def _portable_bytecode(source: str | bytes, signature: Signature, version: str | None) -> bytes:
    if version is not None:
        portable.check_version(version)
    with ir.opened(source) as module:
        make_portable(module)
        _check_module(module, signature)
        layout_of(signature).mark(module)
        return _serialized(module, signature, version)


def _serialized(module: ir.Module, signature: Signature, version: str | None) -> bytes:
    arguments, results = ([spec.name for spec in specs] for specs in (signature.arguments, signature.results))
    return portable.serialize_step(module, len(signature.state), arguments, results, version)


def check_saved_module(bytecode: bytes, signature: Signature) -> None:
    version = ir.version_of(bytecode)
    if not version:
        raise ArtifactError("it is not StableHLO portable bytecode")
    try:
        portable.check_version(version)
    except ArgumentError as error:
        raise ArtifactError(f"{error}: upgrade jaxlib, or export for an older version") from None
    with ir.opened(bytecode) as module:
        _check_module(module, signature)
        if (layout := Layout.of(module)) != (said := layout_of(signature)) or list(layout.mesh) != list(said.mesh):
            raise ArtifactError("the module is spread over replicas in another way than the signature says")


def _check_module(module: ir.Module, signature: Signature) -> None:
    portable.check_plain(module)
    main_type = ir.function_type(ir.main_function(module))
    arguments, results = list(map(signature.share, signature.arguments)), list(map(signature.share, signature.results))
    _check_types(main_type.inputs, arguments, "argument", " (jax.jit drops unused ones without keep_unused=True)")
    has_checks = list(main_type.results)[len(results) :] == [tensor_type(FAILED_CHECK.shape, FAILED_CHECK.dtype)]
    advice = " (export adds one for its checks: give Route.finish the step itself, or pass validate=False)"
    _check_types(main_type.results, results, "result", advice if has_checks else "")


def _check_types(types: Sequence[Any], specs: Sequence[TensorSpec], kind: str, advice: str) -> None:
    if len(types) != len(specs):
        raise ArtifactError(f"@main has {len(types)} {kind}s, but the signature has {len(specs)}{advice}")
    for i, (actual, spec) in enumerate(zip(types, specs, strict=True)):
        if actual != tensor_type(spec.shape, spec.dtype):
            shape, dtype = ir.shape_and_dtype(actual)
            shown = type_text(dtype, shape)
            raise ArtifactError(f"{kind} {i} of @main is {shown}, but the signature has {spec.name} there, a {spec}")
