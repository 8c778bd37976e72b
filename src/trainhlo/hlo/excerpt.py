"""Copies a run of ops out of a function into a module of their own, which can be compiled alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import func, mlir


@dataclass(frozen=True)
class Excerpt:
    """Such a module, and the values of the original function that its arguments and results stand for."""

    module: bytes  # without locations, so that equal ops give equal bytes
    inputs: list[ir.Value]  # the values of the original that `@main` takes
    outputs: list[ir.Value]  # and those that it returns


def values_read(ops: Sequence[ir.Op]) -> list[ir.Value]:
    """Return the values that the ops, or the ops in their regions, take from elsewhere."""
    inner = [nested for op in ops for nested in ir.walk(op)]
    defined = {value for op in inner for value in (*op.results, *ir.block_arguments(op))}
    return list(dict.fromkeys(value for op in inner for value in op.operands if value not in defined))


def cut(ops: Sequence[ir.Op], outputs: Sequence[ir.Value], functions: dict[str, ir.Op]) -> Excerpt:
    """Copy the ops with the functions that they call. Constants stay constants, as a compiler may rely on that."""
    read = values_read(ops)
    constants = [value.owner.operation for value in read if ir.producer(value) == "stablehlo.constant"]
    inputs = [value for value in read if ir.producer(value) != "stablehlo.constant"]
    module = mlir.Module.create()
    with mlir.InsertionPoint(module.body):
        main: ir.Op = func.FuncOp("main", ([value.type for value in inputs], [value.type for value in outputs]))
        for name in _called(ops, functions):
            functions[name].clone()
    block = main.add_entry_block()
    copies = dict(zip(inputs, block.arguments, strict=True))
    with mlir.InsertionPoint(block):
        ir.clone_ops((*constants, *ops), copies)
        func.ReturnOp([copies[value] for value in outputs])
    ir.run_passes(module, "strip-debuginfo")
    return Excerpt(ir.serialize(module), inputs, list(outputs))


def _called(ops: Sequence[ir.Op], functions: dict[str, ir.Op]) -> list[str]:
    names: dict[str, None] = {}
    pending = list(ops)
    while pending:
        for name in filter(None, map(ir.callee, ir.walk(pending.pop()))):
            if name not in names:
                names[name] = None
                pending.append(functions[name])
    return list(names)
