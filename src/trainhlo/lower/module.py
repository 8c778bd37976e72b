"""A captured program as a StableHLO module."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from jaxlib.mlir import ir

from trainhlo.artifact import mlir
from trainhlo.capture import graph as g
from trainhlo.capture.origin import own_line
from trainhlo.capture.program import Program
from trainhlo.errors import ExportError
from trainhlo.lower import metadata
from trainhlo.lower.interpreter import SCOPE, Interpreter, spec_of


def lower(program: Program, lowerings: Mapping[Any, Callable[..., Any]], with_metadata: bool) -> bytes:
    interpreter = Interpreter(lowerings)
    specs = [spec_of(parameter.meta) for parameter in program.function.parameters]

    def step(*arrays: Any) -> tuple[Any, ...]:
        return tuple(interpreter.run(program.function, arrays))

    with jax.enable_x64(True), jax.default_matmul_precision(_matmul_precision()), jax.numpy_dtype_promotion("standard"):
        traced = jax.jit(step, keep_unused=True).trace(*specs)
        if interpreter.failures:
            raise _unsupported(interpreter.failures, program.module_names)
        module = traced.lower(lowering_platforms=("cpu",)).compiler_ir()
    with module.context, ir.Location.unknown():
        _name_composites(module, list(interpreter.regions))
        names = (
            {index: metadata.location_name(node, program.module_names) for index, node in interpreter.nodes.items()}
            if with_metadata
            else {}
        )
        _inline_and_locate(module, names)
        written = io.BytesIO()
        module.operation.write_bytecode(written)
    return written.getvalue()


def _matmul_precision() -> str:
    """float32 products are as exact as PyTorch is set to make them. Left unsaid, a GPU or TPU would round them."""
    is_reduced = getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32"
    return "high" if is_reduced else "highest"


def _name_composites(module: Any, regions: list[g.Region]) -> None:
    decompositions: dict[int, Any] = {}
    functions = mlir.functions(module)
    for op in mlir.walk(module):
        if op.name == "stablehlo.composite" and (
            found := re.fullmatch(r"trainhlo\.region_(\d+)", op.attributes["name"].value)
        ):
            number = int(found[1])
            region = regions[number]
            if number not in decompositions:
                symbol = f"{region.name}.impl_{number}"
                functions[mlir.callee(op) or ""].attributes["sym_name"] = ir.StringAttr.get(symbol)
                decompositions[number] = ir.FlatSymbolRefAttr.get(symbol)
            attributes = {key: _attribute(value) for key, value in json.loads(region.attributes).items()}
            op.attributes["name"] = ir.StringAttr.get(region.name)
            op.attributes["decomposition"] = decompositions[number]
            op.attributes["composite_attributes"] = ir.DictAttr.get(attributes)
            op.attributes["version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), region.version)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return ir.ArrayAttr.get([_attribute(item) for item in value])
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else ir.StringAttr.get(value)


def _inline_and_locate(module: Any, names: dict[int, str]) -> None:
    """Leaves no function but `@main` and the decompositions, and no location but ours."""
    mlir.run_passes(module, "symbol-dce,inline{default-pipeline=},symbol-dce")
    if not names:
        mlir.run_passes(module, "strip-debuginfo")
        return
    locations = {index: ir.Location.name(name) for index, name in names.items()}
    # Users before operands: a constant that JAX hoisted out of its scope takes the place of the op that follows it.
    latest = next(iter(locations.values()))
    for op in reversed(mlir.walk(module)):
        location = op.location
        while hasattr(location, "caller"):
            location = location.caller
        numbers = re.findall(rf"{SCOPE}(\d+)", mlir.location_name(location))
        latest = op.location = locations[int(numbers[-1])] if numbers else latest


def _unsupported(failures: list[tuple[g.Node, str]], module_names: Mapping[int, str]) -> ExportError:
    grouped: dict[tuple[str, str], list[g.Node]] = {}
    for node, reason in failures:
        op = node.args[0].target if node.target == g.PICK else node.target
        grouped.setdefault((str(op), reason.strip().partition("\n")[0][:300]), []).append(node)
    lines = [f"the step uses ops that cannot be lowered: {', '.join(dict.fromkeys(op for op, _ in grouped))}."]
    for (op, reason), nodes in grouped.items():
        modules = dict.fromkeys(name for node in nodes for name in list(metadata.module_stack(node, module_names))[-1:])
        used_in = f", in {', '.join(list(modules)[:5])}{' and more' * (len(modules) > 5)}" if modules else ""
        line = own_line(nodes[0].origin.stack)
        lines.append(f"  {op}: {reason}{used_in}" + (f", at {line.file}:{line.number}" if line else ""))
    example = next(iter(grouped))[0]
    lines.append(
        f"Give each one a JAX function of the op's arguments: trainhlo.export(..., lowerings={{torch.ops.{example}: fn}})."
    )
    return ExportError("\n".join(lines))
