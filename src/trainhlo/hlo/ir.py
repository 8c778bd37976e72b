"""Reading, walking and writing StableHLO modules, through the MLIR bindings that jaxlib ships."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir as jax_mlir
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from trainhlo.artifact.arrays import MLIR_TYPES
from trainhlo.errors import ArtifactError

# MLIR's Python classes are typed differently from one jaxlib to the next.
Module = Any
Op = Any
Value = Any

ALIAS = "tf.aliasing_output"
STRUCTURE = ("builtin.module", "func.func", "func.return", "stablehlo.return")
ELEMENTWISE = frozenset(
    f"stablehlo.{name}"
    for family in (
        "add subtract multiply divide remainder power maximum minimum clamp abs negate sign",
        "sqrt rsqrt cbrt exponential exponential_minus_one log log_plus_one logistic tanh sine cosine tan atan2",
        "floor ceil round_nearest_afz round_nearest_even reduce_precision convert compare select is_finite",
        "and or xor not shift_left shift_right_arithmetic shift_right_logical",
    )
    for name in family.split()
)
_MOVES_DATA = ("reshape", "transpose", "broadcast_in_dim", "reverse")
_BYTECODE = b"ML\xefR"
_DTYPES = {mlir_type: dtype for dtype, mlir_type in MLIR_TYPES.items()} | {"complex<f64>": "complex128"}


@contextlib.contextmanager
def opened(source: str | bytes) -> Iterator[Module]:
    """Parses text, MLIR bytecode or portable bytecode, and makes its context current."""
    with jax_mlir.make_ir_context(), mlir.Location.unknown():
        yield parse(source)


def _context() -> Any:
    return mlir.Context.current


def parse(source: str | bytes) -> Module:
    """Parses into the current context."""
    with diagnostics() as messages:
        try:
            if isinstance(source, bytes) and source.startswith(_BYTECODE) and b"StableHLO_v" in source[:32]:
                return stablehlo.deserialize_portable_artifact(_context(), source)
            return mlir.Module.parse(source)
        except (ValueError, mlir.MLIRError) as error:
            raise ArtifactError(f"the module cannot be read: {(messages or [str(error)])[0][:500]}") from None


@contextlib.contextmanager
def diagnostics() -> Iterator[list[str]]:
    """Collects what MLIR would print to stderr."""
    messages: list[str] = []

    def collect(diagnostic: Any) -> bool:
        messages.append(str(diagnostic.message))
        return True

    handler = _context().attach_diagnostic_handler(collect)
    try:
        yield messages
    finally:
        handler.detach()


def serialize(module: Module, version: str | None = None) -> bytes:
    """Portable bytecode for a StableHLO version; by default the installed one. Changes the module."""
    with diagnostics() as messages:
        try:
            return stablehlo.serialize_portable_artifact(module, version or stablehlo.get_current_version())
        except ValueError as error:
            reason = (messages or [str(error)])[0][:300]
            raise ArtifactError(f"the module cannot be written as StableHLO {version}: {reason}") from None


def version_of(bytecode: bytes) -> str:
    """The StableHLO version that portable bytecode was written for."""
    return bytecode[:64].partition(b"StableHLO_v")[2].partition(b"\0")[0].decode("ascii", "replace")


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def run_passes(module: Module, pipeline: str) -> None:
    _register_passes()
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def walk(root: Any) -> list[Op]:
    """Every op under a module or op, itself included; an op comes after those in its regions."""
    found = []

    def visit(op: Op) -> Any:
        found.append(op)
        return mlir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def functions(module: Module) -> dict[str, Op]:
    ops = (op.operation for op in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func"}


def body(op: Op) -> Any:
    """The block of a function, or of an op's first region."""
    return op.regions[0].blocks[0]


def operations(function: Op) -> list[Op]:
    """The ops of a function's own block, without those in their regions."""
    return [op.operation for op in body(function).operations]


def block_arguments(op: Op) -> list[Value]:
    return [value for region in op.regions for block in region.blocks for value in block.arguments]


def producer(value: Value) -> str:
    """The name of the op that makes a value; empty for an argument."""
    return "" if isinstance(value.owner, mlir.Block) else value.owner.operation.name


def is_just(region: Any, name: str) -> bool:
    """Whether a region returns one op of this name on its arguments, in their order."""
    block = region.blocks[0]
    first, *rest = (op.operation for op in block.operations)
    is_one_op = len(rest) == 1 and list(rest[0].operands) == list(first.results)
    return is_one_op and first.name == name and list(first.operands) == list(block.arguments)


def callee(op: Op) -> str | None:
    """The function that a call or a composite runs."""
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return op.attributes[key].value if key else None


def composite_attributes(op: Op) -> Any:
    if "composite_attributes" in op.attributes:
        return op.attributes["composite_attributes"]
    return mlir.DictAttr.get({})


def function_type(function: Op) -> Any:
    return mlir.FunctionType(mlir.TypeAttr(function.attributes["function_type"]).value)


def set_function_type(function: Op, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    function.attributes["function_type"] = mlir.TypeAttr.get(mlir.FunctionType.get(list(inputs), list(results)))
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


def shape_and_dtype(tensor_type: Any) -> tuple[tuple[int, ...], str]:
    if not isinstance(tensor_type, mlir.RankedTensorType):
        return (), str(tensor_type)  # a tuple or a token
    element = str(tensor_type.element_type)
    return tuple(tensor_type.shape), _DTYPES.get(element, element)


def tensor_type(shape: Sequence[int], dtype: str) -> Any:
    return mlir.RankedTensorType.get(list(shape), jax_mlir.dtype_to_ir_type(np.dtype(dtype)))


def attribute_names(op: Op) -> list[str]:
    return [op.attributes[i].name for i in range(len(op.attributes))]


def replace(op: Op, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def erase_unused(function: Op) -> None:
    """Erases the function's unused ops, except those that could have an effect."""
    for op in reversed(operations(function)):
        is_pure = op.name in ELEMENTWISE or op.name.removeprefix("stablehlo.") in _MOVES_DATA
        if is_pure and next(iter(op.result.uses), None) is None:
            op.erase()


def location_name(location: Any) -> str:
    """The name of a `NameLoc`, also behind the call sites that inlining adds; otherwise empty."""
    while hasattr(location, "callee"):
        location = location.callee
    return getattr(location, "name_str", "")


def donated_arguments(main: Op) -> list[int]:
    if "arg_attrs" not in main.attributes:
        return []
    return [i for i, attributes in enumerate(main.attributes["arg_attrs"]) if ALIAS in attributes]


def ints(attribute: Any) -> list[int]:
    return [int(value) for value in attribute]


def to_attribute(array: np.ndarray) -> Any:
    return jax_mlir.ir_attribute(array)


def main_types(module: Module) -> tuple[list[tuple[tuple[int, ...], str]], ...]:
    """The shape and dtype of each argument of `@main`, and of each result."""
    main = function_type(functions(module)["main"])
    return list(map(shape_and_dtype, main.inputs)), list(map(shape_and_dtype, main.results))


def drop_aliasing(main: Op) -> None:
    if "arg_attrs" in main.attributes:
        del main.attributes["arg_attrs"]


def inline_composites(module: Module) -> None:
    run_passes(module, "func.func(stablehlo-legalize-composite-to-call)")
