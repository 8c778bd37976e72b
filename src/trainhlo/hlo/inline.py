"""Inlines a module's calls. MLIR's own inliner leaves `func.call` alone in jaxlib's build."""

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir


def inline_calls(module: ir.Module) -> ir.Module:
    """Replace each call in `@main` by its function's ops, which get the call's location."""
    functions = ir.functions(module)
    main = functions.pop("main")
    while calls := [op for op in ir.walk(main) if op.name == "func.call"]:
        for call in calls:
            _inline(call, functions[ir.callee(call) or ""])
    ir.run_passes(module, "symbol-dce")
    return module


def _inline(call: ir.Op, function: ir.Op) -> None:
    copies = dict(zip(ir.body(function).arguments, call.operands, strict=True))
    *ops, returned = ir.operations(function)
    with mlir.InsertionPoint(call):
        for copy in ir.clone_ops(ops, copies):
            for nested in ir.walk(copy):
                nested.location = call.location
    ir.replace(call, [copies[result] for result in returned.operands])
