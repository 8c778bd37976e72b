"""Compiles and runs a module on XLA, or on any PJRT plugin that JAX sees."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from trainhlo import cache
from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.collectives import Replicas
from trainhlo.hlo.jax_private import call_module
from trainhlo.passes import apply_passes
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.run.xla import cpu, gpu, replicas
from trainhlo.run.xla.parallel import Placement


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
    """

    array_types = (jax.Array,)

    def __init__(self, module: bytes, device: Any = None) -> None:
        with ir.opened(module) as parsed:
            arguments, results = ir.main_types(parsed)
            # What the step only passes on is neither donated nor copied: the caller gets its own array back.
            kept = ir.passed_on(ir.main_function(parsed))
            donated = [i for i in ir.donated_arguments(ir.main_function(parsed)) if i not in kept]
            spread = Replicas.of(parsed)
        placement = device
        if spread.number > 1:
            placement, arguments = (
                replicas.placement(spread, find_device(device)),
                replicas.whole_shapes(spread, arguments),
            )
            module = apply_passes(module, [replicas.as_partitions])
        if not isinstance(placement, Placement):
            single = _single_device_sharding(find_device(device))
            placement = Placement((single,) * len(arguments), (single,) * len(results))
        platforms = {device.platform for sharding in placement.results[:1] for device in sharding.device_set}
        if platforms == {"cpu"}:
            module = cpu.tune_for_cpu(module, is_partitioned=isinstance(device, Placement))
        elif platforms == {"gpu"}:
            module = gpu.tune_for_gpu(module)
        self._passed_on = kept = {i for i in kept if placement.arguments[i] == placement.results[i]}
        self._is_local = spread.number == 1 and not isinstance(device, Placement)
        self._shardings, self._shapes = placement.arguments, [shape for shape, _ in arguments]

        def call(*arrays: jax.Array) -> list[jax.Array]:
            return call_module(lambda: drop_aliasing(ir.parse(module)), arrays, results)

        # Called from a jitted function, the module gets jit's dispatch, donation, partitioning and cache.
        def train_step(*arrays: jax.Array) -> list[jax.Array | None]:
            computed = (replicas.on_each(call, placement) if spread.number > 1 else call)(*arrays)
            return [None if i in kept else result for i, result in enumerate(computed)]

        jitted = jax.jit(
            train_step,
            in_shardings=placement.arguments,
            out_shardings=[None if i in kept else sharding for i, sharding in enumerate(placement.results)],
            donate_argnums=donated,
            keep_unused=True,
        )
        with jax.enable_x64(True):
            lowered = jitted.lower(*(jax.ShapeDtypeStruct(*argument) for argument in arguments))
            if platforms == {"cpu"}:
                self.compiled = cpu.compile_for_cpu(lowered)
            else:
                self.compiled = lowered.compile(gpu.COMPILER_OPTIONS if platforms == {"gpu"} else None)

    def upload_argument(self, position: int, array: np.ndarray) -> jax.Array:
        placed = self._on_device(position, array).block_until_ready()
        # A CPU device adopts memory that happens to be aligned.
        memory = range(*np.lib.array_utils.byte_bounds(array))
        shards = (shard.data for shard in placed.addressable_shards if shard.device.platform == "cpu")
        is_adopted = any(shard.unsafe_buffer_pointer() in memory for shard in shards)
        return self._on_device(position, array.copy()) if is_adopted else placed

    def _on_device(self, position: int, array: Any) -> jax.Array:
        with jax.enable_x64(True):
            placed = _place(array, self._shardings[position], self._shapes[position])
            return jax.device_put(placed, self._shardings[position]) if isinstance(placed, np.ndarray) else placed

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        # Without x64, JAX narrows NumPy's int64 and float64 on the way in.
        with jax.enable_x64(True):
            if len(set(map(id, arrays))) < len(arrays):
                arrays = _without_repeats(arrays)
            arguments, results = list(arrays), None
            for i in self._passed_on:
                if getattr(arguments[i], "sharding", None) is not self._shardings[i]:
                    arguments[i] = self._on_device(i, arguments[i])
            if self._is_local:
                # JAX checks where the arrays are before it runs, and far faster than Python can.
                try:
                    results = self.compiled(*arguments)
                except ValueError:
                    if all(getattr(x, "sharding", s) == s for x, s in zip(arguments, self._shardings, strict=True)):
                        raise  # such as a lack of memory, after which the state may be gone
            if results is None:
                placed = zip(arguments, self._shardings, self._shapes, strict=True)
                results = self.compiled(
                    *(x if getattr(x, "sharding", None) is s else _place(x, s, shape) for x, s, shape in placed)
                )
        for i in self._passed_on:
            results[i] = arguments[i]
        return results


def compile_for_xla(module: bytes, device: Any = None) -> XlaExecutable:
    """Return a module's executable for a device or a `Placement`. This is the "xla" runtime's factory."""
    return _compile_once(module, device if isinstance(device, Placement) else find_device(device))


# Verifying a step and then training it compiles the same bytes twice. An executable holds no state.
@functools.lru_cache(maxsize=16)  # for the programs of a job
def _compile_once(module: bytes, device: Any) -> XlaExecutable:
    # The partitioner cannot split a spliced kernel, so each of several devices would attend over the whole batch.
    if isinstance(device, jax.Device) and gpu.has_cudnn(device):
        with jax.default_device(device):
            module = gpu.with_cudnn_attention(module, functools.partial(XlaExecutable, device=device))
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


def _place(array: Any, sharding: Any, shape: tuple[int, ...]) -> Any:
    if sharding.is_fully_addressable:
        # The executable itself sends each device its part of a NumPy array.
        return array if isinstance(array, np.ndarray) or array.sharding == sharding else jax.device_put(array, sharding)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_process_local_data(sharding, np.asarray(array), shape)


def _without_repeats(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Copy each array that occurs again, since one buffer cannot be donated twice, or donated and read."""
    first = {id(array): i for i, array in reversed(list(enumerate(arrays)))}
    return tuple(array if first[id(array)] == i else array.copy() for i, array in enumerate(arrays))
