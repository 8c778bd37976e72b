"""Has XLA's SPMD partitioner write one device's `@main`, and gives back what XLA's own form of a module loses.

That is the composites, the locations, and the order of the ops, which decides how much memory a step needs.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from trainhlo.errors import CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.excerpt import values_read
from trainhlo.hlo.jax_private import after_spmd_partitioner, func, mlir, stablehlo, to_attribute
from trainhlo.hlo.sharding import WHOLE, Layout, share_shape
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.legalize import replace_deprecated_ops
from trainhlo.passes.mesh import shardy
from trainhlo.passes.plain import make_portable
from trainhlo.passes.simplify import simplify

_COMPOSITE = "trainhlo_composite"
_OF_XLA = {"channel_handle", "use_global_device_ids", "result_layout"}


def partition(module: ir.Module, layout: Layout) -> None:
    """Replace the annotated `@main`, whose composites are all in manual computations, by one device's."""
    whole = ir.main_function(module)
    originals = ir.walk(whole)
    try:
        partitioned = ir.parse(after_spmd_partitioner(_for_xla(module, layout), layout.replicas))
    except jax.errors.JaxRuntimeError as error:
        raise CompileError(f"XLA's partitioner cannot split the step: {str(error)[:2000]}") from error
    with mlir.InsertionPoint(whole):
        main = ir.main_function(inline_calls(partitioned)).clone().operation
    _return_results(main)
    for kinds, shardings, shares in zip(_types(whole), layout[1:], _types(main), strict=True):
        wanted = [
            share_shape(layout.mesh, sharding, kind.shape) for kind, sharding in zip(kinds, shardings, strict=True)
        ]
        if wanted != [tuple(share.shape) for share in shares]:
            raise CompileError("XLA's partitioner has split the step otherwise than it was asked: please report this")
    _sort(main)
    for op in ir.walk(main):
        number = ir.location_name(op.location)
        original = originals[int(number)] if number.isdecimal() else whole
        op.location = original.location
        _for_replicas(op)
    for op in [op for op in ir.walk(main) if op.name == "stablehlo.custom_call"]:
        if (target := op.attributes["call_target_name"].value).startswith(_COMPOSITE):
            _put_back(originals[int(target.removeprefix(_COMPOSITE))], op)
    whole.erase()
    make_portable(replace_deprecated_ops(module))
    simplify(inline_calls(module))


def _types(function: ir.Op) -> tuple[list[Any], list[Any]]:
    return list(ir.function_type(function).inputs), list(ir.function_type(function).results)


def _for_xla(module: ir.Module, layout: Layout) -> bytes:
    """Return a copy in which each op's location is its number, and each composite is an opaque call."""
    copy = ir.parse(ir.bytecode(module))
    main = ir.main_function(copy)
    ops = ir.walk(main)
    for number, op in enumerate(ops):
        op.location = mlir.Location.name(str(number))
        if op.name == "stablehlo.composite":
            with mlir.InsertionPoint(op), op.location:
                # Equal calls must stay apart, or a value that is computed again would be kept instead.
                types = [result.type for result in op.results]
                ir.replace(op, stablehlo.CustomCallOp(types, list(op.operands), f"{_COMPOSITE}{number}").results)
    # The results end in a barrier that nothing reads. XLA erases them after it has partitioned, and compiles nothing.
    returned = ir.operations(main)[-1]
    with mlir.InsertionPoint(returned):
        results = list(map(shardy.constrained, returned.operands, layout.results))
        barrier = stablehlo.OptimizationBarrierOp([stablehlo.constant(to_attribute(np.zeros(()))), *results])
        barrier.attributes[shardy.SHARDING] = shardy.per_value((WHOLE, *layout.results), barrier.results.types)
        func.ReturnOp([barrier.results[0]])
    returned.erase()
    ir.set_function_type(main, ir.function_type(main).inputs, [barrier.results[0].type])
    if "arg_attrs" in main.attributes:
        shardings = ({shardy.SHARDING: entry[shardy.SHARDING]} for entry in main.attributes["arg_attrs"])
        main.attributes["arg_attrs"] = mlir.ArrayAttr.get(list(map(mlir.DictAttr.get, shardings)))
    ir.run_passes(copy, "symbol-dce")
    return ir.bytecode(copy)


def _return_results(main: ir.Op) -> None:
    returned = ir.operations(main)[-1]
    barrier = returned.operands[0].owner.operation
    results = list(barrier.operands)[1:]
    with mlir.InsertionPoint(returned):
        func.ReturnOp(results)
    returned.erase()
    barrier.erase()
    ir.set_function_type(main, ir.function_type(main).inputs, [value.type for value in results])


def _sort(main: ir.Op) -> None:
    """Put the ops in their first order. One that XLA has added comes just before the first that needs it."""
    *ops, returned = ir.operations(main)
    waiting = set(ops)

    def producers(values: Iterable[ir.Value]) -> list[ir.Op]:
        return [value.owner.operation for value in values if ir.producer(value) and value.owner.operation in waiting]

    numbered = [op for op in ops if ir.location_name(op.location).isdecimal()]
    pending = [returned, *sorted(numbered, key=lambda op: int(ir.location_name(op.location)))[::-1]]
    while len(pending) > 1 or producers(returned.operands):
        op = pending[-1]
        if needed := producers(values_read([op]) if len(op.regions) else op.operands):
            pending += reversed(needed)
        elif pending.pop() in waiting:
            waiting.remove(op)
            op.move_before(returned)


def _for_replicas(op: ir.Op) -> None:
    """Write an op of XLA's as plain StableHLO for replicas."""
    for name in _OF_XLA.intersection(ir.attribute_names(op)):
        del op.attributes[name]
    if op.name == "stablehlo.partition_id":
        with mlir.InsertionPoint(op), op.location:
            ir.replace(op, [stablehlo.replica_id()])
    elif op.name == "mhlo.copy":
        ir.replace(op, list(op.operands))


def _put_back(composite: ir.Op, call: ir.Op) -> None:
    with mlir.InsertionPoint(call):
        copy = composite.clone()
    for position, operand in enumerate(call.operands):
        copy.operands[position] = operand
    if len(call.results) == len(copy.results):
        ir.replace(call, list(copy.results))
        return
    for reader in [use.owner.operation for use in call.result.uses]:  # XLA gives several results as a tuple
        ir.replace(reader, [copy.results[reader.attributes["index"].value]])
    call.erase()
