"""Compiling a module with IREE, and running it with the state kept on the device."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainhlo.artifact import files
from trainhlo.artifact.arrays import type_text
from trainhlo.errors import ArgumentError, ArtifactError, CompileError
from trainhlo.hlo import ir
from trainhlo.passes.legalize import adapt_for_iree

# The compiler's back end for each of the runtime's drivers.
_BACKENDS = {
    "local-task": "llvm-cpu",
    "local-sync": "llvm-cpu",
    "cuda": "cuda",
    "hip": "rocm",
    "metal": "metal-spirv",
    "vulkan": "vulkan-spirv",
}
_ELEMENT_TYPES = {"bool": "BOOL_8", "bfloat16": "BFLOAT_16", "complex64": "COMPLEX_64", "complex128": "COMPLEX_128"}


def _iree(part: str) -> Any:
    try:
        return importlib.import_module(f"iree.{part}")
    except ModuleNotFoundError as error:
        raise CompileError("IREE is not installed: pip install iree-base-compiler iree-base-runtime") from error


def compile_vmfb(module: bytes, backend: str, flags: Sequence[str] = ()) -> bytes:
    tools = _iree("compiler.tools")
    # IREE narrows float64 unless it is told not to.
    defaults = {"--iree-input-demote-f64-to-f32": "false", "--iree-input-demote-i64-to-i32": "false"}
    if backend == "llvm-cpu" and not any(flag.startswith("--iree-llvmcpu-target-") for flag in flags):
        defaults["--iree-llvmcpu-target-cpu"] = "host"
    given = {flag.partition("=")[0] for flag in flags}
    arguments = [f"{name}={value}" for name, value in defaults.items() if name not in given] + list(flags)
    try:
        return tools.compile_str(
            adapt_for_iree(module, backend), input_type="stablehlo", target_backends=[backend], extra_args=arguments
        )
    except tools.CompilerToolError as error:
        if backend not in (known := tools.query_available_targets()):
            raise ArgumentError(f"IREE has no back end {backend!r}; it has {', '.join(known)}") from None
        diagnostics = str(error).partition("Diagnostics:")[2].partition("Invoked with:")[0].strip() or str(error)
        raise CompileError(f"IREE cannot compile the module: {diagnostics[:1500]}") from None


def save_vmfb(module: bytes, path: files.PathLike, backend: str, flags: Sequence[str]) -> None:
    if Path(path).is_dir():
        raise ArtifactError(f"{path} is a folder: name the .vmfb file to write")
    vmfb = compile_vmfb(module, backend, flags)
    with files.replacing(path) as staging:
        staging.write_bytes(vmfb)


class IreeArray:
    """A result on IREE's device. `numpy.asarray` copies it to the host.

    IREE's own `DeviceArray` has no bfloat16, and its NumPy views outlive the memory that they show.
    """

    def __init__(self, device: Any, view: Any, shape: tuple[int, ...], dtype: str) -> None:
        self.device, self.view, self.shape, self.dtype = device, view, shape, np.dtype(dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        if size == 0:
            return np.empty(self.shape, dtype or self.dtype)
        runtime = _iree("runtime")
        as_bytes = runtime.HalBufferView(self.view.get_buffer(), [size], runtime.HalElementType.UINT_8)
        on_device = runtime.DeviceArray(self.device, as_bytes)
        return np.array(on_device.to_host().view(self.dtype).reshape(self.shape), dtype)

    def item(self) -> Any:
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self) if self.shape else self.item(), spec)

    def __repr__(self) -> str:
        return f"IreeArray({np.asarray(self)}, {type_text(self.dtype.name, self.shape)})"


class IreeExecutable:
    """`device` is one of IREE's device names, such as "local-task" or "cuda://1"."""

    array_types = (IreeArray,)

    def __init__(self, module: bytes, device: str = "local-task", flags: Sequence[str] = ()) -> None:
        device = "local-task" if device == "cpu" else device
        driver = str(device).partition(":")[0]
        if driver not in _BACKENDS:
            raise ArgumentError(f"IREE has no device {device!r}: use cpu, {', '.join(_BACKENDS)}")
        self._runtime = runtime = _iree("runtime")
        self._device = runtime.get_device(device)
        with ir.opened(module) as parsed:
            self._results = ir.main_types(parsed)[1]
        instance = runtime.VmInstance()
        program = runtime.VmModule.copy_buffer(instance, compile_vmfb(module, _BACKENDS[driver], flags))
        self._context = runtime.VmContext(instance, [runtime.create_hal_module(instance, self._device), program])
        self._main = program.lookup_function("main")

    def __call__(self, *arrays: Any) -> list[IreeArray]:
        runtime = self._runtime
        arguments, results = runtime.VmVariantList(len(arrays)), runtime.VmVariantList(len(self._results))
        for array in arrays:
            arguments.push_ref(self._place(array))
        self._context.invoke(self._main, arguments, results)
        return [
            IreeArray(self._device, results.get_as_object(i, runtime.HalBufferView), shape, dtype)
            for i, (shape, dtype) in enumerate(self._results)
        ]

    def _place(self, array: Any) -> Any:
        if isinstance(array, IreeArray) and array.device is self._device:
            return array.view
        runtime, array = self._runtime, np.asarray(array, order="C")
        kind = {"f": "FLOAT", "i": "SINT", "u": "UINT"}.get(array.dtype.kind)
        element_type = _ELEMENT_TYPES.get(array.dtype.name, f"{kind}_{8 * array.itemsize}")
        return self._device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT,
            device=self._device,
            buffer=array.view(np.uint16) if array.dtype.name == "bfloat16" else array,
            element_type=getattr(runtime.HalElementType, element_type),
        )
