"""Passes that remove structure from a module, to prepare it for other passes or for a compiler."""

from trainhlo.hlo import ir

_MOVES_DATA = {f"stablehlo.{name}" for name in ("reshape", "transpose", "broadcast_in_dim", "reverse")}


def inline_composites(module: ir.Module) -> ir.Module:
    """Replace each composite by a call of its decomposition."""
    ir.run_passes(module, "func.func(stablehlo-legalize-composite-to-call)")
    return module


def drop_aliasing(module: ir.Module) -> ir.Module:
    """Remove the attributes that let `@main` reuse an argument's memory for a result, and the names with them."""
    main = ir.main_function(module)
    for key in {"arg_attrs", "res_attrs"}.intersection(ir.attribute_names(main)):
        del main.attributes[key]
    return module


def erase_unused_ops(module: ir.Module) -> ir.Module:
    """Erase the elementwise ops and the views of `@main` that nothing reads."""
    for op in reversed(ir.operations(ir.main_function(module))):
        if (op.name in ir.ELEMENTWISE or op.name in _MOVES_DATA) and next(iter(op.result.uses), None) is None:
            op.erase()
    return module


def merge_equal_ops(module: ir.Module) -> ir.Module:
    """Keep one of each set of ops that compute the same value from the same operands."""
    ir.run_passes(module, "cse")
    return module
