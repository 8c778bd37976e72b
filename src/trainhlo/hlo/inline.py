"""Inlines a module's calls. MLIR's own inliner leaves `func.call` alone in jaxlib's build."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir as mlir

from trainhlo.hlo import ir


def inline_calls(module: Any) -> None:
    """Leaves no call in `@main`, and no function that only calls used. An inlined op has the location of its call."""
    functions = ir.functions(module)
    main = functions.pop("main")
    while calls := [op for op in ir.walk(main) if op.name == "func.call"]:
        for call in calls:
            _inline(call, ir.body(functions[ir.callee(call) or ""]))
    ir.run_passes(module, "symbol-dce")


def _inline(call: Any, body: Any) -> None:
    values = dict(zip(body.arguments, call.operands, strict=True))
    *ops, returned = body.operations
    for op in ops:
        copy = op.operation.clone(mlir.InsertionPoint(call))
        for inner in ir.walk(copy):
            inner.location = call.location
            for position, operand in enumerate(inner.operands):
                if operand in values:
                    inner.operands[position] = values[operand]
        values.update(zip(op.results, copy.results, strict=True))
    ir.replace(call, [values[result] for result in returned.operands])
