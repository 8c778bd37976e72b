"""Gives a traced module the arguments of a signature, for tracers that list them in order of use."""

from collections.abc import Sequence
from typing import Any

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.signature import Signature
from trainhlo.errors import ArgumentError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, tensor_type, to_attribute


def arrange_arguments(bytecode: bytes, sources: Sequence[Any], signature: Signature) -> str:
    """Make `@main` take a signature's arguments, in its order, where a tracer has left some out or added its own.

    Args:
        bytecode: The traced module.
        sources: For each argument that `@main` has now, a name in the signature, or an array that becomes a constant.
        signature: What `@main` shall take.

    Returns:
        The module's text.

    Raises:
        ArgumentError: `sources` has another length than the arguments, or a name that the signature lacks.
    """
    with ir.opened(bytecode) as module:
        main = ir.main_function(module)
        block = ir.body(main)
        old = list(block.arguments)
        if len(sources) != len(old):
            raise ArgumentError(f"@main has {len(old)} arguments, but there are {len(sources)} sources")
        new = {
            spec.name: block.add_argument(tensor_type(spec.shape, spec.dtype), mlir.Location.unknown())
            for spec in signature.arguments
        }
        if unknown := {source for source in sources if isinstance(source, str)} - new.keys():
            raise ArgumentError(f"the signature has no argument named {min(unknown)}")
        with mlir.InsertionPoint.at_block_begin(block):
            for argument, source in zip(old, sources, strict=True):
                argument.replace_all_uses_with(new[source] if isinstance(source, str) else _constant(source, argument))
        for _ in old:
            block.erase_argument(0)
        ir.set_function_type(main, [value.type for value in new.values()], ir.function_type(main).results)
        if "arg_attrs" in main.attributes:
            del main.attributes["arg_attrs"]
        return str(module)


def _constant(array: Any, like: ir.Value) -> ir.Value:
    shape, dtype = ir.shape_and_dtype(like.type)
    return stablehlo.constant(to_attribute(to_numpy(array).astype(dtype).reshape(shape)))
