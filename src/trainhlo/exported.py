"""Defines `ExportedStep`, which joins a step's saved parts to the runtimes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trainhlo.artifact import folder
from trainhlo.artifact.arrays import to_numpy, type_text
from trainhlo.artifact.disk.files import PathLike
from trainhlo.artifact.narrowing import narrow
from trainhlo.artifact.reference import Reference, checked_arrays
from trainhlo.artifact.signature import FAILED_CHECK, Signature, TensorSpec, call_text, outputs_text, state_text, stored
from trainhlo.artifact.state_names import HYPER_PARAMETER
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.hlo import ir, location, portable
from trainhlo.hlo.collectives import Replicas
from trainhlo.hlo.jax_private import mlir, tensor_type
from trainhlo.passes import apply_passes
from trainhlo.passes.narrowing import narrow_types
from trainhlo.passes.plain import make_portable
from trainhlo.run.compiled import CompiledStep, Returned
from trainhlo.run.iree.compiler import save_vmfbs
from trainhlo.run.protocol import Runtime, compile_module
from trainhlo.run.xla.parallel import DataParallel


class ExportedStep:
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

    # Warns if a frozen Python value has changed. Only `export` can set it, in the process that has those values.
    _watch: Callable[[], None] | None = None

    def __init__(
        self,
        module: str | bytes,
        signature: Signature,
        state: Mapping[str, Any],
        reference: Reference | None = None,
        *,
        stablehlo_version: str | None = None,
    ) -> None:
        self._contents = folder.Contents(
            _portable_bytecode(module, signature, stablehlo_version),
            signature,
            checked_arrays(state, stored(signature.state), "the state"),
            None if reference is None else reference.checked(signature),
        )

    def __repr__(self) -> str:
        signature = self.signature
        call = f"{call_text(signature)} -> {outputs_text(signature)}"
        replicas = f", on {signature.replicas} replicas" * (signature.replicas > 1)
        return f"<ExportedStep: {state_text(signature.state)}, {call}{replicas}>"

    @property
    def module(self) -> bytes:
        """The step as StableHLO portable bytecode."""
        return self._contents.module

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of what the step takes and returns."""
        return self._contents.signature

    @property
    def reference(self) -> Reference | None:
        """What eager PyTorch computed at export, or None after `export(..., reference=False)`."""
        return self._contents.reference

    @property
    def constants(self) -> dict[str, Any]:
        """The Python values that the program has frozen, by their paths. A string's value is not kept."""
        return dict(self.signature.constants)

    @property
    def stablehlo_version(self) -> str:
        """The oldest StableHLO that reads `module`."""
        return ir.version_of(self.module)

    @property
    def initial_state(self) -> dict[str, Any]:
        """A fresh copy of the state at export, as NumPy arrays. It lacks what was on the meta device."""
        return folder.initial_state(self.signature.state, self._contents.state)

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

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the state that training never changes, for `save_state(..., without=)`."""
        return frozen_names(self.signature.state, [self])

    @functools.cached_property
    def _unwritten(self) -> set[str]:
        with ir.opened(self.module) as module:
            kept = ir.passed_on(ir.main_function(module))
        return {spec.name for position, spec in enumerate(self.signature.state) if position in kept}

    def mlir_module(self) -> str:
        """Render the module as MLIR.

        Returns:
            The text, with each op's source location if the step was exported with `export_node_metadata=True`.
        """
        with ir.opened(self.module) as module:
            ops = ir.walk(module)
            names = location.full_names(ops)
            for op, name in zip(ops, names, strict=True):
                op.location = mlir.Location.name(name) if name else op.location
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
        narrowed = ExportedStep(*narrow(self._contents, module), stablehlo_version=self.stablehlo_version)
        return watching(narrowed, self._watch)

    def save(self, path: PathLike) -> None:
        """Write the step to a folder. An interrupted save leaves what was there before.

        Args:
            path: The folder. If it exists, it must be empty or hold another artifact, which is replaced.

        Raises:
            ArtifactError: The path holds something else, or cannot be written.
        """
        artifact = folder.Artifact(self.signature.state, self._contents.state, [self._contents])
        folder.write(artifact, self.stablehlo_version, path)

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
        kernels: Mapping[str, Callable[..., Any]] | None = None,
    ) -> CompiledStep:
        """Compile the step for a runtime.

        Args:
            runtime: "xla", "iree", "reference", or your own: a function from the module's bytes to a callable on
                arrays, or that function's name as "package.module:factory".
            device: A device of that runtime, such as "cuda:1", or a `DataParallel`. By default, the runtime's choice.
            kernels: JAX functions to run in place of composites, by the composites' names.

        Returns:
            The function that trains: `state, outputs = step(state, *args, **kwargs)`. It may reuse the memory of the
                state that it is given, so keep only the state that it returns.

        Raises:
            CompileError: The runtime or the device is missing, or the module or a kernel does not compile.
            ArgumentError: The runtime's name is unknown, a kernel matches no composite, or the batch does not divide
                among the devices.
        """
        return compile_program(self, *placed(self.signature, runtime, device), runtime, kernels)


def placed(signature: Signature, runtime: Runtime, device: Any) -> tuple[Signature, Any]:
    """Return what this process passes to a program, and the device as the runtime is to get it."""
    if not isinstance(device, DataParallel):
        return signature, device
    if signature.replicas > 1:
        raise ArgumentError(f"the step is spread over {signature.replicas} replicas already: leave out DataParallel")
    if runtime != "xla":
        raise ArgumentError("DataParallel runs on XLA's partitioner: use runtime='xla'")
    placement = device.placement(signature)
    return device.local_signature(signature), placement


def compile_program(
    exported: ExportedStep,
    signature: Signature,
    device: Any,
    runtime: Runtime,
    kernels: Mapping[str, Callable[..., Any]] | None,
    returned: Returned | None = None,
) -> CompiledStep:
    """Compile a step, given what `placed` makes of it. The programs of a job share `returned`."""
    executable = compile_module(exported.module, runtime, device, kernels, signature.replicas)
    # A lone step's runtime may use up every argument that it returns a result for.
    unwritten = exported._unwritten if returned else ()
    return CompiledStep(signature, executable, unwritten, exported._watch, returned)


def frozen_names(state: Iterable[TensorSpec], programs: Iterable[ExportedStep]) -> frozenset[str]:
    """Return what no program writes. Hyper-parameters are not among it, since the loop's scheduler writes those."""
    written = {spec.name for each in programs for spec in each.signature.state if spec.name not in each._unwritten}
    return frozenset(spec.name for spec in state if spec.name not in written and spec.kind != HYPER_PARAMETER)


def watching(exported: ExportedStep, watch: Callable[[], None] | None) -> ExportedStep:
    """Have the step's compiled forms call `watch` before each step, and return it."""
    exported._watch = watch
    return exported


def contents_of(exported: ExportedStep) -> folder.Contents:
    """Return a step's parts, without copying its state."""
    return exported._contents


def with_module(exported: ExportedStep, module: bytes, version: str | None = None) -> ExportedStep:
    """Return the step with another module for the same signature, by default for the same version of StableHLO."""
    bytecode = _portable_bytecode(module, exported.signature, version or exported.stablehlo_version)
    return watching(from_checked(exported._contents._replace(module=bytecode)), exported._watch)


def from_checked(contents: folder.Contents) -> ExportedStep:
    """Return the step whose parts have been checked. The module's bytes stay as they are."""
    exported = ExportedStep.__new__(ExportedStep)
    exported._contents = contents
    return exported


def _portable_bytecode(source: str | bytes, signature: Signature, version: str | None) -> bytes:
    if version is not None:
        portable.check_version(version)
    with ir.opened(source) as module:
        make_portable(module)
        _check_module(module, signature)
        arguments, results = ([spec.name for spec in specs] for specs in (signature.arguments, signature.results))
        _replicas_of(signature).mark(module)
        return portable.serialize_step(module, len(signature.state), arguments, results, version)


def _replicas_of(signature: Signature) -> Replicas:
    flags = (tuple(spec.split for spec in specs) for specs in (signature.arguments, signature.results))
    return Replicas(signature.replicas, *flags)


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
        if Replicas.of(module) != _replicas_of(signature):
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
    for i, (found, spec) in enumerate(zip(types, specs, strict=True)):
        if found != tensor_type(spec.shape, spec.dtype):
            shape, dtype = ir.shape_and_dtype(found)
            shown = type_text(dtype, shape)
            raise ArtifactError(f"{kind} {i} of @main is {shown}, but the signature has {spec.name} there, a {spec}")
