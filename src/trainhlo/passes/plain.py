"""Turns what a tracer emits into the artifact's module: plain StableHLO that any consumer can read."""

from trainhlo.hlo import ir, location
from trainhlo.hlo.jax_private import chlo, mlir, stablehlo

_FRAMEWORK_PREFIXES = ("jax.", "mhlo.", "sdy.", "tf.", "xla_", "arg_attrs", "res_attrs")


def make_portable(module: ir.Module) -> None:
    """Turn what a tracer emitted into plain StableHLO, in place. `check_plain` says whether that succeeded."""
    _legalize(module)
    _strip(module)


def _legalize(module: ir.Module) -> None:
    """Rewrite the few ops of other dialects, or of new versions, that have a meaning in plain StableHLO 1.0."""
    has_chlo = False
    for op in ir.walk(module):
        name = op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else op.name
        has_chlo |= name.startswith(("chlo.", "mhlo."))
        if name in ("Sharding", "sdy.sharding_constraint"):
            ir.replace(op, list(op.operands))
        elif name == "sdy.mesh":
            op.erase()
        elif name == "stablehlo.fma":  # JAX's polynomials use it, and it needs StableHLO 1.24
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, [stablehlo.add(stablehlo.multiply(op.operands[0], op.operands[1]), op.operands[2])])
        elif name == "mhlo.erf":
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, [chlo.erf(op.operands[0])])
        elif name == "mhlo.topk" and _takes_largest(op):
            with mlir.InsertionPoint(op), op.location:
                ir.replace(op, chlo.TopKOp(op.operands[0], op.results[0].type.shape[-1]).results)
    if has_chlo:
        ir.run_passes(module, "func.func(chlo-legalize-to-stablehlo)")


def _takes_largest(top_k: ir.Op) -> bool:
    return not any("largest = false" in str(top_k.attributes[name]) for name in ir.attribute_names(top_k))


def _strip(module: ir.Module) -> None:
    """Drop the tracer's own attributes, and all of a location but its name: the rest holds the user's paths."""
    ops = ir.walk(module)
    names = location.full_names(ops)
    locations = {name: location.written(name, shares_stacks=True) for name in set(names) if name}
    ir.run_passes(module, "strip-debuginfo")
    for op, full_name in zip(ops, names, strict=True):
        if full_name:
            op.location = locations[full_name]
        for name in ir.attribute_names(op):
            # A kernel's custom call needs its configuration.
            if name.startswith(_FRAMEWORK_PREFIXES) and name != "mhlo.backend_config":
                del op.attributes[name]
    module.operation.attributes["sym_name"] = mlir.StringAttr.get("train_step")
