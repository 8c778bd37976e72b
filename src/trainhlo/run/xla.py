"""Running a module on XLA, or on any PJRT plugin that JAX sees."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir as jax_mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from trainhlo.artifact import mlir
from trainhlo.errors import CompileError
from trainhlo.run.xla_cpu import tune_for_cpu

# As a JAX primitive the module gets jit's fast dispatch, donation, partitioning and compilation cache.
_call_module = Primitive("trainhlo_module")
_call_module.multiple_results = True
_call_module.def_abstract_eval(lambda *_, bytecode, results: results)


def _lower_call(context: Any, *arguments: mlir.Value, bytecode: bytes, results: Any) -> Sequence[mlir.Value]:
    module = mlir.parse(bytecode)
    main = mlir.functions(module)["main"]
    result_types = mlir.function_type(main).results
    mlir.drop_aliasing(main)
    outer = context.module_context
    name = jax_mlir.merge_mlir_modules(outer.module, "step", module, dst_symtab=outer.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results


jax_mlir.register_lowering(_call_module, _lower_call)


def find_device(device: Any) -> Any:
    """A `jax.Device` from itself, from a name such as "gpu" or "cuda:1", or from None for JAX's default."""
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device or "").partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        known = ", ".join(f"{found.platform}:{i}" for i, found in enumerate(jax.local_devices()))
        raise CompileError(f"JAX has no device {device!r}; it has {known}") from error


class XlaExecutable:
    array_types = (jax.Array,)

    def __init__(self, module: bytes, device: Any = None) -> None:
        device = find_device(device)
        self._sharding = jax.sharding.SingleDeviceSharding(device)
        if device.platform == "cpu":
            module = tune_for_cpu(module)
        with mlir.opened(module) as parsed:
            arguments, results = mlir.main_types(parsed)
            self._donated = mlir.donated_arguments(mlir.functions(parsed)["main"])

        def train_step(*arrays: jax.Array) -> list[jax.Array]:
            shapes = tuple(jax.core.ShapedArray(shape, jax.numpy.dtype(dtype)) for shape, dtype in results)
            return _call_module.bind(*arrays, bytecode=module, results=shapes)

        jitted = jax.jit(
            train_step,
            in_shardings=self._sharding,
            out_shardings=self._sharding,
            donate_argnums=self._donated,
            keep_unused=True,
        )
        with jax.enable_x64(True):
            self.compiled = jitted.lower(*(jax.ShapeDtypeStruct(*argument) for argument in arguments)).compile()

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        # Without x64, JAX narrows NumPy's int64 and float64 on the way in.
        with jax.enable_x64(True):
            if len(set(map(id, arrays))) < len(arrays):
                arrays = _without_repeats(arrays)
            return self.compiled(*arrays)


def _without_repeats(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """One buffer cannot be donated twice, nor donated and read."""
    first = {id(array): i for i, array in reversed(list(enumerate(arrays)))}
    return tuple(array if first[id(array)] == i else array.copy() for i, array in enumerate(arrays))
