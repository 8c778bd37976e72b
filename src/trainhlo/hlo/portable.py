"""Checks that a module is plain StableHLO, and writes it for the oldest version that can read it."""

import re
from collections.abc import Sequence
from typing import Any

from trainhlo.errors import ArgumentError, ArtifactError
from trainhlo.hlo import grouped_matmul, ir
from trainhlo.hlo.jax_private import mlir, stablehlo

_FIRST_WITH_COMPOSITES = (0, 19, 0)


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
            if version_numbers(version) < _FIRST_WITH_COMPOSITES:
                _call_grouped_matmuls(module)
            ir.run_passes(module, f"stablehlo-compatibility-expander{{target={version}}}")
            return ir.serialize(module, version)


def _call_grouped_matmuls(module: ir.Module) -> None:
    """Replace these composites by calls. Nobody has asked for them, so they must not rule a version out."""
    for op in ir.walk(module):
        if op.name == "stablehlo.composite" and op.attributes["name"].value == grouped_matmul.NAME:
            ir.call_decomposition(op)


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
