"""Replaces ops of a module by JAX functions. Passes and users' kernels can so be written in JAX, not in MLIR."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import func, merge_module, mlir
from trainhlo.passes.plain import make_portable


def specs_of(values: Sequence[ir.Value]) -> list[jax.ShapeDtypeStruct]:
    return [_spec(value.type) for value in values]


def _spec(tensor_type: Any) -> jax.ShapeDtypeStruct:
    shape, dtype = ir.shape_and_dtype(tensor_type)
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


class Splicer:
    """Puts JAX functions into one module. Each distinct replacement is traced once, and called where needed."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._symbols = mlir.SymbolTable(module.operation)
        self._traced: dict[Hashable, str] = {}

    def replace(
        self, op: ir.Op, fn: Callable[..., Any], key: Hashable, operands: Sequence[ir.Value] | None = None
    ) -> None:
        """Replace `op` by `fn(*operands)`; by default its own operands. Equal keys must mean the same function."""
        operands = list(op.operands if operands is None else operands)
        with mlir.InsertionPoint(op), op.location:
            ir.replace(op, self.call(fn, key, operands, [result.type for result in op.results]))

    def call(
        self, fn: Callable[..., Any], key: Hashable, operands: Sequence[ir.Value], result_types: Sequence[Any]
    ) -> list[ir.Value]:
        """Call `fn(*operands)` at the current insertion point."""
        key = (key, *(value.type for value in operands), *result_types)
        if key not in self._traced:
            self._traced[key] = self._trace(fn, specs_of(operands), list(map(_spec, result_types)))
        return list(func.CallOp(result_types, mlir.FlatSymbolRefAttr.get(self._traced[key]), operands).results)

    def _trace(self, fn: Callable[..., Any], operands: list[Any], results: list[Any]) -> str:
        name, traced = f"spliced_{len(self._traced)}", as_module(fn, operands, results)
        return merge_module(self._module, name, traced, self._symbols)


def as_module(fn: Callable[..., Any], operands: list[Any], results: list[Any]) -> ir.Module:
    """Trace a JAX function into the `@main` of a new module in the current context."""
    # Only where it is needed: with x64 on, a NumPy constant turns a float32 kernel into a float64 one.
    with jax.enable_x64(any(spec.dtype.name in ("int64", "uint64", "float64") for spec in operands + results)):
        module = _lower(fn, operands)
    make_portable(module)
    return module


def _lower(fn: Callable[..., Any], operands: list[Any]) -> ir.Module:
    jitted = jax.jit(fn, keep_unused=True)
    module = ir.parse(jitted.lower(*operands).as_text())
    targets = {op.attributes["call_target_name"].value for op in ir.walk(module) if op.name == "stablehlo.custom_call"}
    if any("callback" in target for target in targets):
        raise CompileError("a kernel cannot call back into Python: write it in JAX, Pallas or jax.ffi")
    if len(ir.main_types(module)[0]) == len(operands):
        return module
    # From JAX 0.12, `jit` turns large constants into arguments. `export` leaves them in the module.
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, targets))
    return ir.parse(jax.export.export(jitted, disabled_checks=allowed)(*operands).mlir_module_serialized)
