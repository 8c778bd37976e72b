"""Turns what a tracer emits into the artifact's module: plain StableHLO that any consumer can read."""

import re
from collections.abc import Sequence
from typing import Any

from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.hlo import ir, location
from trainhlo.hlo.jax_private import chlo, mlir, stablehlo

_FRAMEWORK_PREFIXES = ("jax.", "mhlo.", "sdy.", "tf.", "xla_", "arg_attrs", "res_attrs")


def make_portable(module: ir.Module) -> None:
    """Turn what a tracer emitted into plain StableHLO, in place. `check_plain` says whether that succeeded."""
    _legalize(module)
    _strip(module)


def serialize_step(
    module: ir.Module, state_count: int, arguments: Sequence[str], results: Sequence[str], version: str | None
) -> bytes:
    """Return portable bytecode for a StableHLO version, or for the oldest one that has the module's ops.

    The arguments and results of `@main` get these names. The first `state_count` arguments are marked as reusable for
    the results at the same positions, except those that it only passes on.
    """
    main, i32 = ir.main_function(module), mlir.IntegerType.get_signless(32)
    donated = set(range(state_count)) - ir.passed_on(main)
    for key, names in (("arg_attrs", arguments), ("res_attrs", results)):
        entries: list[dict[str, Any]] = [{ir.NAME: mlir.StringAttr.get(x.encode(errors="replace"))} for x in names]
        for i in donated if key == "arg_attrs" else ():
            entries[i][ir.ALIAS] = mlir.IntegerAttr.get(i32, i)
        main.attributes[key] = mlir.ArrayAttr.get(list(map(mlir.DictAttr.get, entries)))
    newest = ir.serialize(module)
    return oldest_form(newest) if version is None else _downgrade(newest, version)


def oldest_form(newest: bytes) -> bytes:
    """Rewrite portable bytecode for StableHLO 1.0.0 or, failing that, the oldest version that has its ops."""
    for minor in range(version_numbers(stablehlo.get_current_version())[1]):
        try:
            return _downgrade(newest, f"1.{minor}.0")
        except ArtifactError:
            continue
    return newest


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def check_version(version: str) -> None:
    """Raise `ArgumentError` unless this jaxlib can write and read that StableHLO version."""
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    well_formed = isinstance(version, str) and re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", version)
    if not well_formed or not version_numbers(oldest) <= version_numbers(version) <= version_numbers(newest):
        raise ArgumentError(f"stablehlo_version is {version!r}, but this jaxlib handles '{oldest}' to '{newest}'")


def _downgrade(bytecode: bytes, version: str) -> bytes:
    try:
        with ir.opened(bytecode) as module:
            return ir.serialize(module, version)
    except ArtifactError:
        with ir.opened(bytecode) as module:
            ir.run_passes(module, f"stablehlo-compatibility-expander{{target={version}}}")
            return ir.serialize(module, version)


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
    locations = {name: location.shared(name) for name in set(names) if name}
    ir.run_passes(module, "strip-debuginfo")
    for op, full_name in zip(ops, names, strict=True):
        if full_name:
            op.location = locations[full_name]
        for name in ir.attribute_names(op):
            # A kernel's custom call needs its configuration.
            if name.startswith(_FRAMEWORK_PREFIXES) and name != "mhlo.backend_config":
                del op.attributes[name]
    module.operation.attributes["sym_name"] = mlir.StringAttr.get("train_step")


def check_plain(module: ir.Module) -> None:
    """Raise `ArtifactError` unless the module has a `@main`, and only ops that every StableHLO compiler knows."""
    for op in ir.walk(module)[:-1]:
        if op.name == "stablehlo.custom_call":
            raise ArtifactError(
                f"the module has a custom call to {op.attributes['call_target_name']}, which other compilers "
                "cannot run: write that operation in plain ops"
            )
        if not op.name.startswith(("stablehlo.", "func.")):
            raise ArtifactError(
                f"the module has the op {op.name}, but only the stablehlo and func dialects are portable"
            )
    if "main" not in ir.functions(module):
        raise ArtifactError("the module has no function @main")
