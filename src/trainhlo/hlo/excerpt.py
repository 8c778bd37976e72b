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
    return _copied([(ops, outputs)], functions)


def side_by_side(ops: Sequence[ir.Op], functions: dict[str, ir.Op]) -> Excerpt:
    """Copy each op as `cut` would alone, but all into one module. None of them reads what another computes."""
    return _copied([([op], list(op.results)) for op in ops], functions)


def _copied(parts: Sequence[tuple[Sequence[ir.Op], Sequence[ir.Value]]], functions: dict[str, ir.Op]) -> Excerpt:
    reads = [values_read(ops) for ops, _ in parts]
    inputs = [value for read in reads for value in read if ir.producer(value) != "stablehlo.constant"]
    outputs = [value for _, returned in parts for value in returned]
    module = mlir.Module.create()
    with mlir.InsertionPoint(module.body):
        main: ir.Op = func.FuncOp("main", ([value.type for value in inputs], [value.type for value in outputs]))
        for name in called_functions([op for ops, _ in parts for op in ops], functions):
            functions[name].clone()
    block = main.add_entry_block()
    arguments, results = iter(block.arguments), []
    with mlir.InsertionPoint(block):
        for (ops, returned), read in zip(parts, reads, strict=True):
            copies = {value: next(arguments) for value in read if ir.producer(value) != "stablehlo.constant"}
            ir.clone_ops((*(value.owner.operation for value in read if value not in copies), *ops), copies)
            results += [copies[value] for value in returned]
        func.ReturnOp(results)
    ir.run_passes(module, "strip-debuginfo")
    return Excerpt(ir.serialize(module), inputs, outputs)


def called_functions(ops: Sequence[ir.Op], functions: dict[str, ir.Op]) -> list[str]:
    """Name the functions that the ops need, also through others."""
    names: dict[str, None] = {}
    pending = list(ops)
    while pending:
        for name in filter(None, map(ir.callee, ir.walk(pending.pop()))):
            if name not in names:
                names[name] = None
                pending.append(functions[name])
    return list(names)
