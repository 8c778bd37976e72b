"""Compiles and runs a module on XLA, or on any PJRT plugin that JAX sees."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from trainhlo import cache
from trainhlo.artifact.arrays import is_writable, to_numpy
from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import call_module
from trainhlo.hlo.sharding import Layout, whole_shape
from trainhlo.passes import apply_passes
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.run import processes
from trainhlo.run.protocol import module_types
from trainhlo.run.xla import cpu, devices, gpu

_SAMPLED = 4096  # elements of each tensor of the state that processes compare


def _single_device_sharding(device: Any) -> Any:
    # JAX 0.12 deprecates the class for a function that 0.10 lacks.
    newer = "make_single_device_sharding"
    return getattr(jax.sharding, newer if hasattr(jax.sharding, newer) else "SingleDeviceSharding")(device)


def find_device(device: Any) -> Any:
    """Return the `jax.Device` for a name such as "gpu" or "cuda:1". None means JAX's default device."""
    if isinstance(device, jax.Device):
        return device
    gpu.leave_memory_for_pytorch()
    platform, _, index = str(device or "").partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        known = ", ".join(f"{device.platform}:{i}" for i, device in enumerate(jax.local_devices()))
        raise CompileError(f"JAX has no device {device!r}; it has {known}") from error


class XlaExecutable:
    """The executable of the "xla" runtime.

    Its attribute `compiled` is JAX's own executable, with `as_text()`, `cost_analysis()` and `memory_analysis()`.
    `device` is one device, or a tuple with one for each replica.
    """

    array_types = (jax.Array,)

    def __init__(self, module: bytes, device: Any = None) -> None:
        with ir.opened(module) as parsed:
            arguments, results = ir.main_types(parsed)
            # What the step only passes on is neither donated nor copied: the caller gets its own array back.
            kept = ir.passed_on(ir.main_function(parsed))
            donated = [i for i in ir.donated_arguments(ir.main_function(parsed)) if i not in kept]
            layout = Layout.of(parsed)
        used = _devices_for(device, layout.replicas)
        self.has_shares = layout.replicas > 1
        self._spans_processes = len({device.process_index for device in used}) > 1
        if self.has_shares:
            placement, module = devices.Placement.of(layout, used), apply_passes(module, [devices.as_partitions])
        else:
            single = _single_device_sharding(used[0])
            placement = devices.Placement((single,) * len(arguments), (single,) * len(results))
        self._specs = module_types(module)[0] if self._spans_processes else []
        self._checksum = processes.program_checksum(self._specs)
        platform = used[0].platform
        if platform == "cpu":
            module = cpu.tune_for_cpu(module, is_timed=not self._spans_processes)
        elif platform == "gpu":
            module = gpu.tune_for_gpu(module)
        self._passed_on = kept = {i for i in kept if placement.arguments[i] == placement.results[i]}
        self._shardings, self._state_count = placement.arguments, max([-1, *donated, *kept]) + 1
        self._shapes = [
            whole_shape(layout.mesh, x, shape) for x, (shape, _) in zip(layout.arguments, arguments, strict=True)
        ]
        self._uploaded: dict[int, tuple[int, int]] = {}  # since the last call, as `processes.check_same` takes them

        def call(*arrays: jax.Array) -> list[jax.Array]:
            return call_module(lambda: drop_aliasing(ir.parse(module)), arrays, results)

        # Called from a jitted function, the module gets jit's dispatch, donation, partitioning and cache.
        def train_step(*arrays: jax.Array) -> list[jax.Array | None]:
            computed = (devices.on_each(call, placement) if self.has_shares else call)(*arrays)
            return [None if i in kept else result for i, result in enumerate(computed)]

        jitted = jax.jit(
            train_step,
            in_shardings=placement.arguments,
            out_shardings=[None if i in kept else sharding for i, sharding in enumerate(placement.results)],
            donate_argnums=donated,
            keep_unused=True,
        )
        with jax.enable_x64(True):
            lowered = jitted.lower(
                *(jax.ShapeDtypeStruct(x, dtype) for x, (_, dtype) in zip(self._shapes, arguments, strict=True))
            )
            if platform == "cpu":
                self.compiled = cpu.compile_for_cpu(lowered)
            else:
                self.compiled = lowered.compile(gpu.COMPILER_OPTIONS if platform == "gpu" else None)

    def upload_argument(self, position: int, array: Any) -> jax.Array:
        placed = self._on_device(position, array).block_until_ready()
        if self.has_shares:
            return placed
        # A CPU device adopts memory that happens to be aligned.
        memory = range(*np.lib.array_utils.byte_bounds(array))
        is_adopted = next(iter(placed.devices())).platform == "cpu" and placed.unsafe_buffer_pointer() in memory
        return self._on_device(position, array.copy()) if is_adopted else placed

    def _on_device(self, position: int, array: Any) -> jax.Array:
        """A host array is whole, and only this process's shares of it are read, or it has this process's rows."""
        sharding, shape = self._shardings[position], self._shapes[position]
        with jax.enable_x64(True):
            if isinstance(array, jax.Array) and (sharding.is_fully_addressable or not array.is_fully_addressable):
                return array if array.sharding == sharding else jax.device_put(array, sharding)
            if not self.has_shares:
                return jax.device_put(array, sharding)
            first, array = 0, to_numpy(array) if isinstance(array, jax.Array) or is_writable(array) else array
            if tuple(array.shape) != shape:
                first = min(index[0].start for index in sharding.addressable_devices_indices_map(shape).values())
            if self._spans_processes and isinstance(array, np.ndarray):
                values = array.flat[:_SAMPLED] if position < self._state_count else array
                self._uploaded[position] = first, processes.checksum(values)
            if tuple(array.shape) != shape:
                return jax.make_array_from_process_local_data(sharding, array, shape)
            return jax.make_array_from_callback(shape, sharding, lambda index: np.array(to_numpy(array[index])))

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        # Without x64, JAX narrows NumPy's int64 and float64 on the way in.
        with jax.enable_x64(True):
            if len(set(map(id, arrays))) < len(arrays):
                arrays = _without_repeats(arrays)
            arguments, results = list(arrays), None
            for i in self._passed_on:
                if getattr(arguments[i], "sharding", None) is not self._shardings[i]:
                    arguments[i] = self._on_device(i, arguments[i])
            if not self.has_shares:
                # JAX checks where the arrays are before it runs, and far faster than Python can.
                try:
                    results = self.compiled(*arguments)
                except ValueError:
                    if all(getattr(x, "sharding", s) == s for x, s in zip(arguments, self._shardings, strict=True)):
                        raise  # such as a lack of memory, after which the state may be gone
            if results is None:
                placed = enumerate(zip(arguments, self._shardings, strict=True))
                arguments = [x if getattr(x, "sharding", None) is s else self._on_device(i, x) for i, (x, s) in placed]
                if self._spans_processes:
                    parts = [self._uploaded.pop(i, (0, 0)) for i in range(len(arguments))]
                    processes.check_same(self._checksum, self._specs, parts)
                results = self.compiled(*arguments)
        for i in self._passed_on:
            results[i] = arguments[i]
        if self._spans_processes:
            processes.name_results(results)
        return results


def _devices_for(device: Any, count: int) -> tuple[Any, ...]:
    return device if isinstance(device, tuple) else devices.following(find_device(device), count)


def compile_for_xla(module: bytes, device: Any = None) -> XlaExecutable:
    """Return a module's executable for a device, or for a tuple of them. This is the "xla" runtime's factory."""
    return _compile_once(module, device if isinstance(device, tuple) else find_device(device))


# Verifying a step and then training it compiles the same bytes twice. An executable holds no state.
@functools.lru_cache(maxsize=16)  # for the programs of a job
def _compile_once(module: bytes, device: Any) -> XlaExecutable:
    own = next(x for x in _devices_for(device, 1) if x.process_index == x.client.process_index())
    if gpu.has_cudnn(own):
        with jax.default_device(own):
            module = gpu.with_cudnn_attention(module, functools.partial(XlaExecutable, device=own))
    return XlaExecutable(module, device)


@contextlib.contextmanager
def keeping_executables() -> Iterator[None]:
    """Turn JAX's persistent cache on inside the block, unless the user has. Its key is the module and XLA's options."""
    with contextlib.ExitStack() as stack:
        if not jax.config.values["jax_compilation_cache_dir"] and (folder := cache.folder()):
            stack.callback(compilation_cache.reset_cache)
            settings = {"jax_compilation_cache_dir": str(folder / "xla"), "jax_compilation_cache_max_size": 2**30}
            for name, value in settings.items():
                stack.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, value)
            compilation_cache.reset_cache()
        yield


def _without_repeats(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Copy each array that occurs again, since one buffer cannot be donated twice, or donated and read."""
    first = {id(array): i for i, array in reversed(list(enumerate(arrays)))}
    return tuple(array if first[id(array)] == i else array.copy() for i, array in enumerate(arrays))
