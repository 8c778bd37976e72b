"""Finds a runtime by its name, and compiles a module with it.

A runtime is a *factory*: a function from a module's bytes to an *executable*, which maps the arguments of `@main` to
its results. The built-in runtimes follow the same protocol as a user's.
"""

import contextlib
import functools
import pkgutil
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from trainhlo.artifact.arrays import describe, is_array, to_numpy
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import CRASHED, HUNG, REJECTED, ArgumentError, CompileError, Error
from trainhlo.hlo import ir, portable
from trainhlo.passes import apply_passes
from trainhlo.passes.kernels import use_kernels
from trainhlo.run.plugin import load_plugin
from trainhlo.run.processes import gathered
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


_PLUGIN = re.compile(r"(?i)\.(so(\.\d+)*|dylib)$")


def runtime_name(runtime: Runtime) -> str:
    runtime = getattr(runtime, "stands_for", runtime)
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
        raise CompileError(f"the runtime {runtime_name(runtime)} {what}: {reason}", *_fate_of_tool(error)) from error


def _fate_of_tool(error: BaseException) -> tuple[str, str]:
    """Return the verdict and the stderr behind an error, if it is that of a command which the runtime has run."""
    if not isinstance(error, subprocess.CalledProcessError | subprocess.TimeoutExpired):
        return REJECTED, ""
    stderr = error.stderr.decode(errors="replace") if isinstance(error.stderr, bytes) else error.stderr or ""
    if isinstance(error, subprocess.TimeoutExpired):
        return HUNG, stderr
    is_signal = error.returncode < 0 or 128 < error.returncode < 160  # as a shell reports one
    return CRASHED if is_signal else REJECTED, stderr


def check_name(runtime: Runtime) -> None:
    is_name = isinstance(runtime, str) and (runtime in BUILT_IN or ":" in runtime or _PLUGIN.search(runtime))
    if not is_name and not callable(runtime):
        forms = "package.module:factory or the path of a PJRT plugin, as a str"
        raise ArgumentError(f"unknown runtime {runtime!r}: use {', '.join(BUILT_IN)}, {forms}")


def find_factory(runtime: Runtime) -> Factory:
    """Return a runtime's factory, given that itself, a built-in name, "package.module:factory" or a plugin's path."""
    check_name(runtime)
    if callable(runtime):
        return runtime
    if _PLUGIN.search(runtime):
        return load_plugin(runtime)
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
    if kernels:
        module = portable.oldest_form(apply_passes(module, [functools.partial(use_kernels, kernels=kernels)]))
    options = {} if device is None else {"device": device}
    named = getattr(runtime, "stands_for", runtime)
    if replicas == 1 or named == "xla":
        return call_factory(runtime, module, **options)
    if named in ("iree", "reference"):
        raise CompileError(f"{named} runs one replica, and the step has {replicas}: use xla or a runtime of your own")
    return Stacked(module, call_factory(runtime, module, **options, replicas=replicas))


def call_factory(runtime: Runtime, module: bytes, **options: Any) -> Executable:
    factory = find_factory(runtime)
    with blaming(runtime, "cannot compile the module", passing=Error):
        executable = factory(module, **options)
    if not callable(executable):
        raise CompileError(f"the runtime {runtime_name(runtime)} returned {executable!r}, not a callable")
    return executable


def run_once(executable: Executable, arguments: Sequence[np.ndarray], runtime: Runtime) -> Sequence[Any]:
    """Call an executable on copies of the arguments. Its failure becomes a `CompileError`."""
    with blaming(runtime, "fails to run the module", passing=Error):
        results = executable(*(np.array(array, order="C") for array in arguments))
        # A lazy runtime fails only when its results are read.
        return (
            [to_numpy(gathered(x)) if is_array(x) else x for x in results]
            if isinstance(results, list | tuple)
            else results
        )


def module_types(module: bytes) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Tell a runtime what the module that it is given takes and returns.

    Args:
        module: The bytes that a runtime's factory gets.

    Returns:
        The arguments of `@main` and its results, each with its `shape`, `dtype`, `nbytes` and `name`. In the parts of
            a step that `bisect` cuts out, the names are "argument 0", "result 0" and so on.

    Raises:
        ArtifactError: The bytes are no module.
    """
    with ir.opened(module) as parsed:
        main, (arguments, results) = ir.main_function(parsed), ir.main_types(parsed)

        def specs(types: Sequence[Any], key: str, noun: str) -> list[TensorSpec]:
            entries = enumerate(main.attributes[key]) if key in main.attributes else ()
            names = {i: entry[ir.NAME].value for i, entry in entries if ir.NAME in entry}
            return [TensorSpec(names.get(i, f"{noun} {i}"), *kind) for i, kind in enumerate(types)]

        return specs(arguments, "arg_attrs", "argument"), specs(results, "res_attrs", "result")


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
