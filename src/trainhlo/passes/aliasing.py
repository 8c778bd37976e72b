"""Takes back a module's offer to reuse its arguments."""

from trainhlo.hlo import ir


def drop_aliasing(module: ir.Module) -> ir.Module:
    """Remove the attributes that let `@main` reuse an argument's memory for a result, and the names with them."""
    main = ir.main_function(module)
    for key in {"arg_attrs", "res_attrs"}.intersection(ir.attribute_names(main)):
        del main.attributes[key]
    return module
