"""Finding a runtime by its name, and compiling a module with it."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from trainhlo.errors import ArgumentError, CompileError, Error
from trainhlo.passes.kernels import with_kernels
from trainhlo.run.compiled import Executable

# A factory takes portable bytecode, and `device=` if the caller names one.
Factory = Callable[..., Executable]
Runtime = str | Factory

BUILT_IN = {
    "xla": "trainhlo.run.xla.executable:compile_for_xla",
    "iree": "trainhlo.run.iree.executable:IreeExecutable",
    "reference": "trainhlo.run.reference:Interpreter",
}


def runtime_name(runtime: Runtime) -> str:
    return runtime if isinstance(runtime, str) else getattr(runtime, "__name__", type(runtime).__name__)


def find_factory(runtime: Runtime) -> Factory:
    if callable(runtime):
        return runtime
    if not isinstance(runtime, str) or (runtime not in BUILT_IN and ":" not in runtime):
        raise ArgumentError(f"unknown runtime {runtime!r}: use {', '.join(BUILT_IN)} or package.module:factory")
    try:
        factory = pkgutil.resolve_name(BUILT_IN.get(runtime, runtime))
    except (ImportError, AttributeError, ValueError) as error:
        raise CompileError(f"cannot load the runtime {runtime} ({error}): is it on PYTHONPATH?") from error
    if not callable(factory):
        raise CompileError(f"the runtime {runtime} is not a function from a module's bytes to a callable")
    return factory


def compile_module(
    module: bytes, runtime: Runtime, device: Any = None, kernels: Mapping[str, Callable[..., Any]] | None = None
) -> Executable:
    factory = find_factory(runtime)
    if kernels:
        module = with_kernels(module, kernels)
    try:
        executable = factory(module) if device is None else factory(module, device=device)
    except Error:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error)[:2000]}"
        raise CompileError(f"the runtime {runtime_name(runtime)} cannot compile the module: {reason}") from error
    if not callable(executable):
        raise CompileError(f"the runtime {runtime_name(runtime)} returned {executable!r}, not a callable")
    return executable
