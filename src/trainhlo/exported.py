"""`ExportedStep`: a training step as StableHLO, with its signature, its initial state and eager's results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact import folder
from trainhlo.artifact.arrays import type_text
from trainhlo.artifact.files import PathLike
from trainhlo.artifact.narrowing import narrow
from trainhlo.artifact.reference import Reference, checked_arrays
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.hlo import ir, portable
from trainhlo.hlo.jax_private import tensor_type
from trainhlo.passes import apply_passes
from trainhlo.passes.narrowing import narrow_types
from trainhlo.run.compiled import CompiledStep
from trainhlo.run.iree.compiler import save_vmfb
from trainhlo.run.protocol import Runtime, compile_module
from trainhlo.run.xla.parallel import DataParallel


class ExportedStep:
    """A pure function `(state, batch) -> (new state, outputs)`.

    `module` is MLIR text, MLIR bytecode or portable bytecode, whose `@main` takes and returns what `signature`
    lists. It is made portable here, or refused. `state` is the initial state.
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
        self._contents = folder.Contents(
            _portable_bytecode(module, signature, stablehlo_version),
            signature,
            checked_arrays(state, signature.state, "the state"),
            None if reference is None else reference.checked(signature),
        )

    def __repr__(self) -> str:
        signature = self.signature
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        return f"<ExportedStep: {len(signature.state)} state tensors, ({inputs}) -> ({outputs})>"

    @property
    def module(self) -> bytes:
        """StableHLO portable bytecode."""
        return self._contents.module

    @property
    def signature(self) -> Signature:
        return self._contents.signature

    @property
    def reference(self) -> Reference | None:
        return self._contents.reference

    @property
    def stablehlo_version(self) -> str:
        """The oldest StableHLO that reads `module`."""
        return ir.version_of(self.module)

    @property
    def initial_state(self) -> dict[str, Any]:
        """A fresh copy of the state at export, as NumPy arrays."""
        return {name: np.array(array, order="C") for name, array in self._contents.state.items()}

    def mlir_module(self) -> str:
        """The module as text, with its source metadata if it has any."""
        with ir.opened(self.module) as module:
            has_metadata = any(ir.location_name(op.location).startswith("{") for op in ir.walk(module))
            return module.operation.get_asm(enable_debug_info=has_metadata)

    def op_counts(self) -> dict[str, int]:
        """How often each op stands in the module, such as `{"stablehlo.add": 12}`; the commonest comes first."""
        with ir.opened(self.module) as module:
            counts = Counter(op.name for op in ir.walk(module))
        return {name: count for name, count in counts.most_common() if name not in ir.STRUCTURE}

    def narrowed(self) -> "ExportedStep":
        """The same step with 32-bit types for 64-bit ones. Refuses constants and state that do not fit."""
        module = apply_passes(self.module, [narrow_types])
        return ExportedStep(*narrow(self._contents, module), stablehlo_version=self.stablehlo_version)

    def save(self, path: PathLike) -> None:
        """Writes the artifact's folder, atomically. Replaces only another artifact or an empty folder."""
        folder.write(self._contents, self.stablehlo_version, path)

    def save_vmfb(self, path: PathLike, backend: str = "llvm-cpu", flags: Sequence[str] = ()) -> None:
        """Compiles the step to a file that IREE's tools run: for this machine, unless `flags` name another."""
        save_vmfb(self.module, path, backend, flags)

    def compile(
        self,
        runtime: Runtime = "xla",
        device: Any = None,
        kernels: Mapping[str, Callable[..., Any]] | None = None,
    ) -> CompiledStep:
        """Compiles the step: `state, outputs = step(state, *batch)`."""
        signature = self.signature
        if isinstance(device, DataParallel):
            if runtime != "xla":
                raise ArgumentError("DataParallel runs on XLA's partitioner: use runtime='xla'")
            device, signature = device.placement(signature), device.local_signature(signature)
        return CompiledStep(signature, compile_module(self.module, runtime, device, kernels))


def load(path: PathLike) -> ExportedStep:
    """Opens the folder that `ExportedStep.save` wrote. Runs none of its content, and checks all of it."""
    exported = ExportedStep.__new__(ExportedStep)
    exported._contents = folder.read(
        path, _check_saved_module
    )  # portable already, and its bytes stay as they were saved
    return exported


def _portable_bytecode(source: str | bytes, signature: Signature, version: str | None) -> bytes:
    if version is not None:
        portable.check_version(version)
    with ir.opened(source) as module:
        portable.make_portable(module)
        _check_module(module, signature)
        return portable.serialize_step(module, len(signature.state), version)


def _check_saved_module(bytecode: bytes, signature: Signature) -> None:
    version = ir.version_of(bytecode)
    if not version:
        raise ArtifactError("it is not StableHLO portable bytecode")
    try:
        portable.check_version(version)
    except ArgumentError as error:
        raise ArtifactError(f"{error}: upgrade jaxlib, or export for an older version") from None
    with ir.opened(bytecode) as module:
        _check_module(module, signature)


def _check_module(module: ir.Module, signature: Signature) -> None:
    portable.check_plain(module)
    main_type = ir.function_type(ir.main_function(module))
    _check_types(main_type.inputs, signature.arguments, "argument")
    _check_types(main_type.results, signature.results, "result")


def _check_types(types: Sequence[Any], specs: Sequence[TensorSpec], kind: str) -> None:
    if len(types) != len(specs):
        advice = " (jax.jit drops unused ones without keep_unused=True)" if kind == "argument" else ""
        raise ArtifactError(f"@main has {len(types)} {kind}s, but the signature has {len(specs)}{advice}")
    for i, (found, spec) in enumerate(zip(types, specs, strict=True)):
        if found != tensor_type(spec.shape, spec.dtype):
            shape, dtype = ir.shape_and_dtype(found)
            shown = type_text(dtype, shape)
            raise ArtifactError(f"{kind} {i} of @main is {shown}, but the signature has {spec.name} there, a {spec}")
