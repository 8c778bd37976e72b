"""Everything that trainhlo takes from JAX and jaxlib outside their stable API.

That includes MLIR's Python bindings, which jaxlib ships: other files import `mlir`, `stablehlo`, `func`, `chlo` and
`sdy` from here. tests/hlo/test_jax_private.py fails when one of these APIs moves.
"""

import contextlib
import functools
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir as jax_mlir
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import chlo, func, sdy, stablehlo
from jaxlib.mlir.passmanager import PassManager

__all__ = ["PassManager", "chlo", "func", "mlir", "sdy", "stablehlo"]


def new_context() -> Any:
    """Return an MLIR context that knows StableHLO and the other dialects that JAX writes."""
    return jax_mlir.make_ir_context()


def tensor_type(shape: Sequence[int], dtype: Any) -> Any:
    """Return the MLIR type of a tensor with a NumPy dtype, given as a dtype or by name."""
    return mlir.RankedTensorType.get(list(shape), jax_mlir.dtype_to_ir_type(np.dtype(dtype)))


def to_attribute(array: np.ndarray) -> Any:
    """Return an array's values as an MLIR attribute, such as a constant holds."""
    return jax_mlir.ir_attribute(array)


def merge_module(target: Any, name: str, source: Any, symbols: Any) -> str:
    """Copy the functions of `source` into `target`, whose symbol table is `symbols`.

    Returns the name that `source`'s `@main` has there: `name`, unless that was taken.
    """
    return jax_mlir.merge_mlir_modules(target, name, source, dst_symtab=symbols)


def module_of(lowered: jax.stages.Lowered) -> Any:
    """Return the MLIR module that `jax.jit(...).lower(...)` made, without printing and parsing it."""
    return lowered.compiler_ir()


def chlo_function(name: str) -> Callable[[Any], Any]:
    """Return an elementwise JAX function that lowers to the CHLO op of this name, which expands to plain StableHLO."""
    primitive = Primitive(f"chlo_{name}")
    primitive.def_abstract_eval(lambda x: x)
    jax_mlir.register_lowering(primitive, lambda context, x: [getattr(chlo, name)(x)])
    return primitive.bind


def call_module(
    make_module: Callable[[], Any], arrays: Sequence[Any], results: Sequence[tuple[tuple[int, ...], str]]
) -> list[jax.Array]:
    """Call the `@main` of an MLIR module from a function under `jax.jit`.

    `make_module` gives the module in the current MLIR context. `results` has the shape and dtype of each result.
    """
    shapes = tuple(jax.core.ShapedArray(shape, np.dtype(dtype)) for shape, dtype in results)
    return _module_call.bind(*arrays, make_module=make_module, results=shapes)


def _lower_module_call(context: Any, *arguments: Any, make_module: Callable[[], Any], results: Any) -> Sequence[Any]:
    outer = context.module_context
    name = merge_module(outer.module, "step", make_module(), outer.symbol_table)
    types = [tensor_type(result.shape, result.dtype) for result in results]
    return func.CallOp(types, mlir.FlatSymbolRefAttr.get(name), list(arguments)).results


_module_call = Primitive("trainhlo_module")
_module_call.multiple_results = True
_module_call.def_abstract_eval(lambda *_, make_module, results: results)
jax_mlir.register_lowering(_module_call, _lower_module_call)


@contextlib.contextmanager
def constants_embedded() -> Iterator[None]:
    """Keep large constants inside the modules that JAX lowers. From 0.12 on, it would make them arguments."""
    with contextlib.ExitStack() as stack:
        limit = "jax_embedded_constants_max_bytes"
        if limit in jax.config.values:
            stack.callback(jax.config.update, limit, jax.config.values[limit])
            jax.config.update(limit, 2**62)
        yield


def platform_version(device: Any) -> str:
    """Return how a device's back end describes itself, which tells a CUDA GPU from a ROCm one."""
    return device.client.platform_version


def plugin_devices(path: Path) -> list[Any]:
    """Load a PJRT plugin and return its devices. JAX's own list of platforms, and its default one, stay as they are."""
    from jaxlib import xla_client  # here, so that only plugins are lost if it moves

    name = f"trainhlo_{zlib.crc32(bytes(path)):08x}"
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_dynamically(name, str(path))
    if not xla_client.pjrt_plugin_initialized(name):
        xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name).local_devices()


def compile_on(device: Any, module: bytes) -> Callable[[list[jax.Array]], list[jax.Array]]:
    """Hand a module straight to the compiler behind a device, and return the function that runs it there."""
    from jax.extend.backend import get_compile_options

    options = get_compile_options(1, 1, np.array([[device.id]]))
    return device.client.compile_and_load(module, [device], options).execute


def after_spmd_partitioner(module: bytes, count: int) -> bytes:
    """Return one device's part of a module with Shardy's annotations, as XLA's partitioner leaves it for `count`.

    XLA shows that only in a dump, and goes on to compile it.
    """
    from jax.extend.backend import get_compile_options
    from jaxlib import _jax

    # All partitions are assigned to one device. A back end with that many would start threads for each.
    options, client = get_compile_options(1, count, np.zeros((1, count), int)), _cpu_client()
    options.env_option_overrides = [("xla_enable_rgv3_materialization", False)]  # groups as plain lists of devices
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    with tempfile.TemporaryDirectory() as folder:
        debug = build.debug_options
        debug.xla_dump_to, debug.xla_dump_hlo_pass_re, debug.xla_dump_hlo_as_proto = folder, "spmd-partitioning", True
        debug.xla_dump_hlo_module_re, debug.xla_dump_compress_protos = ".*", False  # whatever XLA_FLAGS says
        client.compile_and_load(module, client.devices(), options)
        (dump,) = Path(folder).glob("*.after_spmd-partitioning.*.pb")
        proto = dump.read_bytes()
    # The module is the first field of that message: a tag, its length in groups of 7 bits, and its bytes.
    start = next(i for i in itertools.count(1) if proto[i] < 128) + 1
    length = sum((byte & 127) << 7 * i for i, byte in enumerate(proto[1:start]))
    return _jax.mlir.hlo_to_stablehlo(proto[start : start + length])


@functools.cache
def _cpu_client() -> Any:
    """Return a back end of our own. JAX's may lack the CPU, and once it has started its devices are fixed."""
    from jaxlib import _jax

    return _jax.get_tfrt_cpu_client(num_devices=1)
