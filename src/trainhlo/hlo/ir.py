"""Parses, walks and serializes StableHLO modules, through the MLIR bindings that jaxlib ships."""

import contextlib
import functools
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainhlo.errors import ArtifactError
from trainhlo.hlo.jax_private import PassManager, func, mlir, new_context, stablehlo

# MLIR's Python classes are typed differently from one jaxlib to the next.
Module = Any
Op = Any
Value = Any

ALIAS, NAME = "tf.aliasing_output", "trainhlo.name"  # attributes of the arguments of `@main`
STRUCTURE = ("builtin.module", "func.func", "func.return", "stablehlo.return")
CONTROL_FLOW = ("func.func", "stablehlo.while", "stablehlo.if", "stablehlo.case")  # other regions work on elements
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
MOVES_VALUES = frozenset(
    f"stablehlo.{name}"
    for name in ("reshape", "transpose", "broadcast_in_dim", "slice", "reverse", "concatenate", "pad")
)
PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
_BYTECODE = b"ML\xefR"
# NumPy's name for each of MLIR's element types.
DTYPES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"f8{kind.upper()}": f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}


@contextlib.contextmanager
def opened(source: str | bytes) -> Iterator[Module]:
    """Yield the module in some text, MLIR bytecode or portable bytecode, with its MLIR context current."""
    with new_context(), mlir.Location.unknown():
        yield parse(source)


def _context() -> Any:
    return mlir.Context.current


def parse(source: str | bytes) -> Module:
    """Parse a module into the current context."""
    with diagnostics() as messages:
        try:
            if isinstance(source, bytes) and source.startswith(_BYTECODE) and b"StableHLO_v" in source[:32]:
                return stablehlo.deserialize_portable_artifact(_context(), source)
            return mlir.Module.parse(source)
        except (ValueError, mlir.MLIRError) as error:
            raise ArtifactError(f"the module cannot be read: {(messages or [str(error)])[0][:500]}") from None


@contextlib.contextmanager
def diagnostics() -> Iterator[list[str]]:
    """Yield a list that collects what MLIR would print to stderr."""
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
    """Return portable bytecode for a StableHLO version, by default the installed one. This spoils `module`."""
    with diagnostics() as messages:
        try:
            return stablehlo.serialize_portable_artifact(module, version or stablehlo.get_current_version())
        except ValueError as error:
            reason = (messages or [str(error)])[0][:300]
            raise ArtifactError(f"the module cannot be written as StableHLO {version}: {reason}") from None


def bytecode(module: Module) -> bytes:
    """Return plain MLIR bytecode, which also holds ops that are not StableHLO."""
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def version_of(bytecode: bytes) -> str:
    """Return the StableHLO version that portable bytecode was written for, or "" for other bytes."""
    return bytecode[:64].partition(b"StableHLO_v")[2].partition(b"\0")[0].decode("ascii", "replace")


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def run_passes(module: Module, pipeline: str) -> None:
    """Run MLIR's or StableHLO's built-in passes, named as on the command line of `stablehlo-opt`."""
    _register_passes()
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def walk(root: Any) -> list[Op]:
    """List every op under a module or op, itself included. An op comes after those in its regions."""
    ops = []

    def visit(op: Op) -> Any:
        ops.append(op)
        return mlir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return ops


def functions(module: Module) -> dict[str, Op]:
    ops = (op.operation for op in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func"}


def main_function(module: Module) -> Op:
    return functions(module)["main"]


def body(op: Op) -> Any:
    """Return the block of a function, or of an op's first region."""
    return op.regions[0].blocks[0]


def operations(function: Op) -> list[Op]:
    """List the ops of a function's own block, without those in their regions."""
    return [op.operation for op in body(function).operations]


def block_arguments(op: Op) -> list[Value]:
    return [value for region in op.regions for block in region.blocks for value in block.arguments]


def producer(value: Value) -> str:
    """Return the name of the op that makes a value, or "" for an argument."""
    return "" if isinstance(value.owner, mlir.Block) else value.owner.operation.name


def is_just(region: Any, name: str) -> bool:
    """Return whether a region only applies the op `name` to its arguments, in their order."""
    block = region.blocks[0]
    first, *rest = (op.operation for op in block.operations)
    is_one_op = len(rest) == 1 and list(rest[0].operands) == list(first.results)
    return is_one_op and first.name == name and list(first.operands) == list(block.arguments)


def callee(op: Op) -> str | None:
    """Return the name of the function that a call or a composite runs, or None for another op."""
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
    return tuple(tensor_type.shape), DTYPES.get(element, element)


def computed_dtypes(op: Op) -> set[str]:
    """Return the dtypes for which an op needs a kernel. Indices, predicates and a matmul's wider sums do not count."""
    by_operands = op.name in (*PRODUCTS, "stablehlo.compare", "stablehlo.is_finite")
    values = [*op.operands, *op.results] if op.name.endswith("convert") else op.operands if by_operands else op.results
    return {shape_and_dtype(value.type)[1] for value in values}


def is_float(value: Value) -> bool:
    return "float" in shape_and_dtype(value.type)[1]


def before_broadcasts(value: Value) -> Value:
    while producer(value) == "stablehlo.broadcast_in_dim":
        value = value.owner.operands[0]
    return value


def is_zero(value: Value) -> bool:
    value = before_broadcasts(value)
    if producer(value) != "stablehlo.constant":
        return False
    constant = value.owner.attributes["value"]
    return getattr(constant, "is_splat", False) and getattr(constant.get_splat_value(), "value", None) == 0


def integer(value: Value) -> int | None:
    """Return the number in a constant integer without axes, or None for any other value."""
    is_scalar = producer(value) == "stablehlo.constant" and shape_and_dtype(value.type)[0] == ()
    return int(np.array(value.owner.attributes["value"])) if is_scalar and not is_float(value) else None


def constant_values(ops: Iterable[Op]) -> set[Value]:
    """Return the results, among ops in the order of `walk`, that follow from constants alone."""
    values: set[Value] = set()
    for op in ops:
        if op.name != "stablehlo.while" and values.issuperset(op.operands):
            values.update(op.results)
    return values


def constant_array(constant: Op) -> np.ndarray:
    """Return the values of a float constant in float64. If they are all equal, it has no axes."""
    value = constant.attributes["value"]
    if value.is_splat:
        return np.array(value.get_splat_value().value)
    if shape_and_dtype(constant.result.type)[1].startswith(("bfloat16", "float8")):  # NumPy cannot read these at once
        return np.reshape(list(value), constant.result.type.shape)
    return np.array(value).astype(np.float64)


def attribute_names(op: Op) -> list[str]:
    return [op.attributes[i].name for i in range(len(op.attributes))]


def clone_ops(ops: Iterable[Op], copies: dict[Value, Value]) -> list[Op]:
    """Copy ops to the current insertion point, and return the copies.

    `copies` maps the values that the originals read to those that the copies shall read. It gains each op's results.
    """
    cloned = []
    for op in ops:
        cloned.append(op.clone().operation)
        for nested in walk(cloned[-1]):
            for position, operand in enumerate(nested.operands):
                if operand in copies:
                    nested.operands[position] = copies[operand]
        copies.update(zip(op.results, cloned[-1].results, strict=True))
    return cloned


def inlined(block: Any, arguments: Sequence[Value], location: Any = None) -> list[Value]:
    """Copy a block's ops to the current insertion point, perhaps with another location, and return what it returns."""
    copies = dict(zip(block.arguments, arguments, strict=True))
    *ops, returned = (op.operation for op in block.operations)
    for copy in clone_ops(ops, copies):
        for nested in walk(copy) if location is not None else ():
            nested.location = location
    return [copies.get(result, result) for result in returned.operands]


def replace(op: Op, values: Sequence[Value]) -> None:
    """Make the users of an op's results read `values`, and erase the op."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def call_decomposition(composite: Op) -> None:
    """Replace a composite by a call of its decomposition."""
    with mlir.InsertionPoint(composite), composite.location:
        call = func.CallOp(composite.results.types, composite.attributes["decomposition"], list(composite.operands))
    replace(composite, call.results)


def innermost(location: Any) -> Any:
    """Return the location behind the call sites that inlining adds."""
    while hasattr(location, "callee"):
        location = location.callee
    return location


def location_name(location: Any) -> str:
    """Return the name of a `NameLoc`, also behind call sites, or else ""."""
    return getattr(innermost(location), "name_str", "")


def donated_arguments(main: Op) -> list[int]:
    if "arg_attrs" not in main.attributes:
        return []
    return [i for i, attributes in enumerate(main.attributes["arg_attrs"]) if ALIAS in attributes]


def passed_on(main: Op) -> set[int]:
    """Return the positions at which a function's result is its argument at that position."""
    block = body(main)
    returned = block.operations[len(block.operations) - 1].operands
    return {
        i for i, (argument, result) in enumerate(zip(block.arguments, returned, strict=False)) if argument == result
    }


def ints(attribute: Any) -> list[int]:
    return [int(value) for value in attribute]


def dot_dimensions(op: Op) -> tuple[list[list[int]], list[list[int]]]:
    """Return the batching and the contracting dimensions of a `dot_general`, each for both operands."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = [numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions]
    return batch, [numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions]


def main_types(module: Module) -> tuple[list[tuple[tuple[int, ...], str]], ...]:
    """Return two lists of (shape, dtype): for the arguments of `@main`, and for its results."""
    main = function_type(main_function(module))
    return list(map(shape_and_dtype, main.inputs)), list(map(shape_and_dtype, main.results))


def is_view(op: Op) -> bool:
    """Return whether an op only rearranges its operand."""
    if op.name == "stablehlo.broadcast_in_dim":
        return math.prod(op.operands[0].type.shape) == math.prod(op.result.type.shape)
    return op.name in ("stablehlo.reshape", "stablehlo.transpose")
