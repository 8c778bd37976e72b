"""Builds the StableHLO module of a captured program, with its composites and source metadata."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import torch

from trainhlo import progress
from trainhlo.aten import graph as g
from trainhlo.aten.program import Program
from trainhlo.aten.source import own_line, refuse, user_level
from trainhlo.hlo import ir, split_rules
from trainhlo.hlo.jax_private import constants_embedded, mlir, module_of
from trainhlo.lower import metadata
from trainhlo.lower.conditionals import cases_as_ifs
from trainhlo.lower.interpreter import REGION, SCOPE, Interpreter, spec_of
from trainhlo.lower.roundings import keep_roundings
from trainhlo.lower.subnormals import widen_subnormals
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.simplify import simplify
from trainhlo.run.xla.gpu import leave_memory_for_pytorch


def lower(programs: Sequence[Program], lowerings: Mapping[Any, Callable[..., Any]], with_metadata: bool) -> list[bytes]:
    """Return each program as MLIR bytecode. Raises one `ExportError` that lists every op without a lowering."""
    interpreters = [Interpreter(lowerings, program.conditions) for program in programs]
    with _jax_settings():
        pairs = list(zip(interpreters, programs, strict=True))
        traced = [
            _traced(interpreter, program.function) for interpreter, program in progress.counted("lowering ops", pairs)
        ]
    if failures := [failure for interpreter in interpreters for failure in interpreter.failures]:
        _refuse_unsupported(failures, programs[0].module_names)
    if unused := [
        f"torch.ops.{op}" for op in lowerings if all(op not in interpreter.ops_met for interpreter in interpreters)
    ]:
        warnings.warn(
            f"lowerings= has {', '.join(unused)}, which matches no op in the step. Check the overload. An op that "
            "PyTorch runs as other ops (aten.linear as aten.addmm) or that works in place needs the key of those ops "
            "or of its out-of-place form.",
            stacklevel=user_level(),
        )
    return [_module(*pair, traced.pop(0), with_metadata) for pair in progress.counted("building modules", pairs)]


def _module(interpreter: Interpreter, program: Program, traced: list[Any], with_metadata: bool) -> bytes:
    with _jax_settings():
        modules = [module_of(lowered.lower(lowering_platforms=("cpu",))) for lowered in traced]
    nodes = interpreter.nodes if with_metadata else {}
    names = {index: metadata.location_name(node, program.module_names) for index, node in nodes.items()}
    for module in modules:
        with module.context:
            inline_calls(module)
            keep_roundings(widen_subnormals(cases_as_ifs(module)), _node_number)
            _locate(module, names)
            simplify(module)
    with modules[0].context, mlir.Location.unknown():
        _link_composites(modules[0], interpreter.regions, [ir.bytecode(body) for body in modules[1:]])
        return ir.bytecode(modules[0])


def check_ops(
    lowerings: Mapping[Any, Callable[..., Any]], function: g.Function, module_names: Mapping[int, str]
) -> None:
    """Refuse the ops that `lower` would refuse, in the graph of a step that is refused for another reason."""
    interpreter = Interpreter(lowerings)
    with _jax_settings():
        _traced(interpreter, function)
    if failures := [failure for failure in interpreter.failures if not isinstance(failure[0].target, str)]:
        _refuse_unsupported(failures, module_names)


def _traced(interpreter: Interpreter, main: g.Function) -> list[Any]:
    """Trace a function and then each of its regions with JAX."""

    def trace(function: g.Function) -> Any:
        def step(*arrays: Any) -> tuple[Any, ...]:
            return tuple(interpreter.run(function, arrays))

        return jax.jit(step, keep_unused=True).trace(*(spec_of(parameter.meta) for parameter in function.parameters))

    traced = [trace(main)]
    traced += (trace(region.body) for region in interpreter.regions)  # the list grows by nested regions
    return traced


@contextlib.contextmanager
def _jax_settings() -> Iterator[None]:
    leave_memory_for_pytorch()
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision(matmul_precision()),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        constants_embedded(),
    ):
        yield


def matmul_precision() -> str:
    """Return the precision that PyTorch is set to for float32 matmuls. Unsaid, a GPU would round them."""
    is_reduced = getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32"
    return "high" if is_reduced else "highest"


def _link_composites(module: Any, regions: list[g.Region], bodies: list[bytes]) -> None:
    """Replace the interpreter's placeholder calls by composites, with `bodies` as their decompositions."""
    symbols = [f"{region.name}.impl_{number}" for number, region in enumerate(regions)]
    for symbol, body in zip(symbols, bodies, strict=True):
        source = ir.parse(body)
        with mlir.InsertionPoint(module.body):
            function = ir.main_function(source).clone().operation
        function.attributes["sym_name"] = mlir.StringAttr.get(symbol)
        function.attributes["sym_visibility"] = mlir.StringAttr.get("private")
    for op in ir.walk(module) if regions else []:
        target = op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""
        if target.startswith(REGION):
            number = int(target.removeprefix(REGION))
            region = regions[number]
            given = {key: _attribute(value) for key, value in json.loads(region.attributes).items()}
            rule = {key: given.pop(key) for key in [split_rules.ATTRIBUTE] if key in given}
            attributes = rule | {
                "name": mlir.StringAttr.get(region.name),
                "decomposition": mlir.FlatSymbolRefAttr.get(symbols[number]),
                "composite_attributes": mlir.DictAttr.get(given),
                "version": mlir.IntegerAttr.get(mlir.IntegerType.get_signless(32), region.version),
            }
            types = [result.type for result in op.results]
            with mlir.InsertionPoint(op), op.location:
                composite = mlir.Operation.create("stablehlo.composite", types, list(op.operands), attributes)
            ir.replace(op, composite.results)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return mlir.ArrayAttr.get([_attribute(item) for item in value])
    if isinstance(value, bool):
        return mlir.BoolAttr.get(value)
    if isinstance(value, int):
        return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), value)
    return mlir.FloatAttr.get_f64(value) if isinstance(value, float) else mlir.StringAttr.get(value)


def _node_number(op: ir.Op) -> int | None:
    """Return the index of the node that an op was lowered from."""
    numbers = re.findall(rf"{SCOPE}(\d+)", ir.location_name(op.location))
    return int(numbers[-1]) if numbers else None


def _locate(module: Any, names: dict[int, str]) -> None:
    """Give each op the location that `names` has for its node's index. Without names, remove all locations."""
    if not names:
        ir.run_passes(module, "strip-debuginfo")
        return
    # Users before operands: a constant that JAX hoisted out of its scope takes the place of the op that follows it.
    latest = next(iter(names.values()))
    for op in reversed(ir.walk(module)):
        latest = latest if (number := _node_number(op)) is None else names[number]
        op.location = mlir.Location.name(latest)


def _refuse_unsupported(failures: list[tuple[g.Node, str]], module_names: Mapping[int, str]) -> NoReturn:
    grouped: dict[tuple[str, str], list[g.Node]] = {}
    for node, reason in failures:
        op = node.args[0].target if node.target == g.PICK else node.target
        grouped.setdefault((str(op), reason.strip().partition("\n")[0][:300]), []).append(node)
    cause = f"the step uses ops that cannot be lowered: {', '.join(dict.fromkeys(op for op, _ in grouped))}"
    lines = []
    for (op, reason), nodes in grouped.items():
        modules = dict.fromkeys(name for node in nodes for name in list(metadata.module_stack(node, module_names))[-1:])
        used_in = f", in {', '.join(list(modules)[:5])}{' and more' * (len(modules) > 5)}" if modules else ""
        line = own_line(nodes[0].origin.stack)
        lines.append(f"  {op}: {reason}{used_in}" + (f", at {line.file}:{line.number}" if line else ""))
    example = next(iter(grouped))[0]
    lines.append(
        f"Give each a JAX function of its arguments: trainhlo.export(..., lowerings={{torch.ops.{example}: fn}})."
    )
    refuse(cause, "\n".join(lines), failures[0][0].origin.stack)
