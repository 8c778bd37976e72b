"""Inlines a module's calls and composites. MLIR's own inliner leaves `func.call` alone in jaxlib's build."""

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir


def inline_calls(module: ir.Module) -> ir.Module:
    """Replace each call, in `@main` and in the decompositions, by its function's ops, which get the call's location."""
    ir.run_passes(module, "symbol-dce")
    functions = ir.functions(module)
    while calls := [op for op in ir.walk(module) if op.name == "func.call"]:
        for call in calls:
            with mlir.InsertionPoint(call):
                body = ir.body(functions[ir.callee(call) or ""])
                ir.replace(call, ir.inlined(body, list(call.operands), call.location))
    ir.run_passes(module, "symbol-dce")
    return module


def inline_composites(module: ir.Module) -> ir.Module:
    """Replace each composite by a call of its decomposition."""
    ir.run_passes(module, "func.func(stablehlo-legalize-composite-to-call)")
    return module
