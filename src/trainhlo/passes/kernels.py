"""Replaces a module's composites by the user's own JAX functions."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from trainhlo.artifact.arrays import describe
from trainhlo.errors import ArgumentError, CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir
from trainhlo.passes.splice import Splicer, specs_of


def composite_names(module: ir.Module) -> set[str]:
    return {op.attributes["name"].value for op in ir.walk(module) if op.name == "stablehlo.composite"}


def check_kernels(kernels: Mapping[str, Callable[..., Any]], names: Collection[str]) -> None:
    """Raise `ArgumentError` unless each kernel is a function for one of these composites."""
    for name, kernel in kernels.items():
        if name not in names:
            has = ", ".join(sorted(names)) or "none: name them with export(composites=...)"
            raise ArgumentError(f"the step has no composite named {name!r}; it has {has}")
        if not callable(kernel):
            raise ArgumentError(f"the kernel for {name} is {describe(kernel)}, not a function")


def use_kernels(module: ir.Module, kernels: Mapping[str, Callable[..., Any]]) -> ir.Module:
    """Replace each composite whose name is in `kernels` by the JAX function `kernel(*operands, **attributes)`."""
    composites = [(op.attributes["name"].value, op) for op in ir.walk(module) if op.name == "stablehlo.composite"]
    check_kernels(kernels, {name for name, _ in composites})
    splicer = Splicer(module)
    for name, op in composites:
        if name in kernels:
            use_kernel(splicer, op, kernels[name])
    ir.run_passes(module, "symbol-dce")
    return module


def use_kernel(splicer: Splicer, op: ir.Op, kernel: Callable[..., Any]) -> None:
    name = op.attributes["name"].value
    call = functools.partial(_call_checked, name, kernel, python_attributes(op), specs_of(op.results))
    splicer.replace(op, call, (name, ir.composite_attributes(op)))


def _call_checked(
    name: str, kernel: Callable[..., Any], attributes: dict[str, Any], expected: list[Any], *operands: jax.Array
) -> list[jax.Array]:
    call = ", ".join([*map(describe, operands), *(f"{key}={value!r}" for key, value in attributes.items())])
    try:
        returned = kernel(*operands, **attributes)
    except Exception as error:
        raise CompileError(f"the kernel for {name} fails on ({call}): {type(error).__name__}: {error}") from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    got, wanted = (", ".join(map(describe, values)) for values in (results, expected))
    if got != wanted:
        raise CompileError(f"the kernel for {name} returns ({got}) for ({call}), but the composite returns ({wanted})")
    return results


def python_attributes(composite: ir.Op) -> dict[str, Any]:
    """Return a composite's attributes as a dict of Python values."""
    return _to_python(ir.composite_attributes(composite))


def _to_python(attribute: Any) -> Any:
    if isinstance(attribute, mlir.DictAttr):
        entries = (attribute[i] for i in range(len(attribute)))
        return {entry.name: _to_python(entry.attr) for entry in entries}
    if isinstance(attribute, mlir.ArrayAttr):
        return [_to_python(item) for item in attribute]
    if isinstance(attribute, mlir.DenseElementsAttr):
        return np.array(attribute).tolist()
    return attribute.value
