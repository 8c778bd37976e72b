"""Finds a runtime by its name, and compiles a module with it.

A runtime is a *factory*: a function from a module's bytes to an *executable*, which maps the arguments of `@main` to
its results. The built-in runtimes follow the same protocol as a user's.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from trainhlo.artifact.arrays import describe
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import ArgumentError, CompileError, Error
from trainhlo.hlo import portable
from trainhlo.passes import apply_passes
from trainhlo.passes.kernels import use_kernels
from trainhlo.run.stacked import Stacked

Executable = Callable[..., Sequence[Any]]
# A factory takes portable bytecode, `device=` if the caller names one, and `replicas=` if there are several.
Factory = Callable[..., Executable]
Runtime = str | Factory


@runtime_checkable
class Uploading(Protocol):
    """An executable that copies an argument to its device when asked, so that the host needs no copy of its own."""

    def upload_argument(self, position: int, array: np.ndarray) -> Any: ...


BUILT_IN = {
    "xla": "trainhlo.run.xla.executable:compile_for_xla",
    "iree": "trainhlo.run.iree.executable:IreeExecutable",
    "reference": "trainhlo.run.reference:Interpreter",
}


def runtime_name(runtime: Runtime) -> str:
    return runtime if isinstance(runtime, str) else getattr(runtime, "__name__", type(runtime).__name__)


@contextlib.contextmanager
def blaming(runtime: Runtime, what: str, passing: Any = ()) -> Iterator[None]:
    """Make a `CompileError` of what a runtime raises, but for the classes in `passing`."""
    try:
        yield
    except passing:
        raise
    except (Exception, SystemExit) as error:  # a compiler's `main` may exit, and with 0 that would look like success
        reason = f"{type(error).__name__}: {str(error)[:2000]}"
        raise CompileError(f"the runtime {runtime_name(runtime)} {what}: {reason}") from error


def find_factory(runtime: Runtime) -> Factory:
    """Return a runtime's factory, given the factory itself, a built-in name or "package.module:factory"."""
    if callable(runtime):
        return runtime
    if not isinstance(runtime, str) or (runtime not in BUILT_IN and ":" not in runtime):
        raise ArgumentError(f"unknown runtime {runtime!r}: use {', '.join(BUILT_IN)} or package.module:factory")
    with blaming(runtime, "fails as it is imported", passing=Error):
        try:
            factory = pkgutil.resolve_name(BUILT_IN.get(runtime, runtime))
        except (ImportError, AttributeError, ValueError) as error:
            raise CompileError(f"cannot load the runtime {runtime} ({error}): is it on PYTHONPATH?") from error
    if not callable(factory):
        raise CompileError(f"the runtime {runtime} is not a function from a module's bytes to a callable")
    return factory


def compile_module(
    module: bytes,
    runtime: Runtime,
    device: Any = None,
    kernels: Mapping[str, Callable[..., Any]] | None = None,
    replicas: int = 1,
) -> Executable:
    """Return a module's executable, with `kernels` in place of composites. Raises `CompileError` on failure."""
    factory = find_factory(runtime)
    if kernels:
        module = portable.oldest_form(apply_passes(module, [functools.partial(use_kernels, kernels=kernels)]))
    options = {} if device is None else {"device": device}
    is_stacked = replicas > 1 and runtime != "xla"
    if is_stacked and runtime in ("iree", "reference"):
        raise CompileError(f"{runtime} runs one replica, and the step has {replicas}: use xla or a runtime of your own")
    with blaming(runtime, "cannot compile the module", passing=Error):
        executable = factory(module, **options, **({"replicas": replicas} if is_stacked else {}))
    if not callable(executable):
        raise CompileError(f"the runtime {runtime_name(runtime)} returned {executable!r}, not a callable")
    return Stacked(module, executable) if is_stacked else executable


def check_results(results: Any, specs: Sequence[TensorSpec]) -> None:
    """Raise `CompileError` unless an executable has returned one fitting array for each spec."""
    if not isinstance(results, list | tuple) or len(results) != len(specs):
        actual = f"{len(results)} results" if isinstance(results, list | tuple) else describe(results)
        raise CompileError(
            f"the runtime returned {actual}, but must return a list of the {len(specs)} results of @main"
        )
    for spec, result in zip(specs, results, strict=True):
        if not spec.matches(result):
            raise CompileError(f"the runtime returned {describe(result)} for {spec.name}, which is {spec}")
