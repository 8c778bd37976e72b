"""Runs a module that IREE has compiled, with the state kept on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainhlo.artifact.arrays import is_float8, type_text
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.run.iree.compiler import compile_vmfb, import_iree

# The compiler's back end for each of the runtime's drivers.
_BACKENDS = {
    "local-task": "llvm-cpu",
    "local-sync": "llvm-cpu",
    "cuda": "cuda",
    "metal": "metal-spirv",
    "vulkan": "vulkan-spirv",
}
_ELEMENT_TYPES = {"bool": "BOOL_8", "bfloat16": "BFLOAT_16", "complex64": "COMPLEX_64", "complex128": "COMPLEX_128"}


@functools.cache  # the programs of a job must share it
def _device(name: str) -> Any:
    runtime = import_iree("runtime")
    if not name.startswith("local-"):
        return runtime.get_device(name)
    # It keeps up to 64 freed buffers for the next call, which would otherwise take a page fault for every 4 KiB.
    return runtime.get_driver(name.partition(":")[0]).create_device_by_uri(name, allocators=["caching"])


class IreeArray:
    """A result on IREE's device. `numpy.asarray` copies it to the host.

    IREE's own `DeviceArray` has no bfloat16, and its NumPy views outlive the memory that they show.
    """

    def __init__(self, device: Any, view: Any, shape: tuple[int, ...], dtype: str) -> None:
        self.device, self.view, self.shape, self.dtype = device, view, shape, np.dtype(dtype)

    def __del__(self) -> None:
        self.view = None  # before the device: freeing a buffer crashes once its allocator is gone

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        if size == 0:
            return np.empty(self.shape, dtype or self.dtype)
        runtime = import_iree("runtime")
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
    """The executable of the "iree" runtime. `device` is one of IREE's names, such as "cuda://1"."""

    array_types = (IreeArray,)

    def __init__(self, module: bytes, device: str = "local-task", flags: Sequence[str] = ()) -> None:
        device = "local-task" if device == "cpu" else device
        driver = str(device).partition(":")[0]
        if driver not in _BACKENDS:
            raise ArgumentError(
                f"IREE has no device {device!r} that trainhlo drives: use cpu, {', '.join(_BACKENDS)}. For another, "
                "such as an AMD GPU, give save_vmfb the back end and the chip's flags, and use IREE's own tools"
            )
        self._runtime = runtime = import_iree("runtime")
        self._device = _device(device)
        with ir.opened(module) as parsed:
            self._results, main = ir.main_types(parsed)[1], ir.main_function(parsed)
            state = {*ir.donated_arguments(main), *ir.passed_on(main)}
            self._outputs = set(range(len(self._results))) - state if state else set()
        instance = runtime.VmInstance()
        program = runtime.VmModule.copy_buffer(instance, compile_vmfb(module, _BACKENDS[driver], flags))
        self._context = runtime.VmContext(instance, [runtime.create_hal_module(instance, self._device), program])
        self._main = program.lookup_function("main")

    def upload_argument(self, position: int, array: np.ndarray) -> IreeArray:
        return IreeArray(self._device, self._place(array), array.shape, array.dtype.name)

    def __call__(self, *arrays: Any) -> list[Any]:
        runtime = self._runtime
        arguments, results = runtime.VmVariantList(len(arrays)), runtime.VmVariantList(len(self._results))
        for array in arrays:
            arguments.push_ref(self._place(array))
        self._context.invoke(self._main, arguments, results)
        returned = [
            IreeArray(self._device, results.get_as_object(i, runtime.HalBufferView), shape, dtype)
            for i, (shape, dtype) in enumerate(self._results)
        ]
        # Results share one allocation, so a loss that stayed there and was kept would keep a whole state.
        return [np.asarray(array) if i in self._outputs else array for i, array in enumerate(returned)]

    def _place(self, array: Any) -> Any:
        if isinstance(array, IreeArray) and array.device is self._device:
            return array.view
        runtime, array = self._runtime, np.asarray(array, order="C")
        array = array.view(np.uint8) if is_float8(array.dtype.name) else array  # as the compiled module takes it
        kind = {"f": "FLOAT", "i": "SINT", "u": "UINT"}.get(array.dtype.kind)
        element_type = _ELEMENT_TYPES.get(array.dtype.name, f"{kind}_{8 * array.itemsize}")
        return self._device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT,
            device=self._device,
            buffer=array.view(np.uint16) if array.dtype.name == "bfloat16" else array,
            element_type=getattr(runtime.HalElementType, element_type),
        )
