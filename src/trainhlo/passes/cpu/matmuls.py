"""Writes a matmul of two matrices in another form. XLA's kernel is much faster for some layouts than for others."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.passes.splice import Splicer

PLAIN = "plain"
LARGE = 2**29  # floating-point operations, from which on a matmul is worth a choice
_MAX_FLOPS, _MAX_ELEMENTS = 2**37, 2**27  # past which a trial would take too long, or too much memory
_MAX_COPY = 2**25  # bytes, since a copy adds to the step's memory


class Matmul(NamedTuple):
    """The types of a matmul, and the axis of each operand that it sums over."""

    shapes: tuple[tuple[int, ...], ...]
    axes: tuple[int, ...]
    dtype: str
    result_dtype: str

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shapes[0]) * self.shapes[1][1 - self.axes[1]]

    def forms(self) -> dict[str, "Form"]:
        """Return the forms that it can take, by name. The first is the one that it has."""
        sizes = [math.prod(shape) * np.dtype(self.dtype).itemsize for shape in self.shapes]
        return {name: form for name, form in _FORMS.items() if form.copied is None or sizes[form.copied] <= _MAX_COPY}


class Form(NamedTuple):
    """One way to compute a matmul. Each adds up the same terms."""

    is_swapped: bool = False  # it computes the result's transpose
    copied: int | None = None  # the operand that is transposed in memory first

    def apply(self, matmul: Matmul, *operands: jax.Array) -> jax.Array:
        pairs = list(zip(operands, matmul.axes, strict=True))
        if self.copied is not None:
            operand, axis = pairs[self.copied]
            pairs[self.copied] = lax.optimization_barrier(operand.T), 1 - axis
        (left, left_axis), (right, right_axis) = reversed(pairs) if self.is_swapped else pairs
        numbers = ((left_axis,), (right_axis,)), ((), ())
        result = lax.dot_general(left, right, numbers, "highest", np.dtype(matmul.result_dtype))
        return lax.optimization_barrier(result).T if self.is_swapped else result


_FORMS = {
    PLAIN: Form(),
    "swapped": Form(is_swapped=True),
    "left copied": Form(copied=0),
    "right copied": Form(copied=1),
    "swapped, right copied": Form(is_swapped=True, copied=1),
}


def rewrite_matmuls(module: ir.Module, choose: Callable[[Matmul], Form]) -> ir.Module:
    """Give each large matmul of `@main` the form that `choose` returns for it."""
    splicer = Splicer(module)
    for op in ir.operations(ir.main_function(module)):
        if (matmul := _large_matmul(op)) and (form := choose(matmul)) != Form():
            splicer.replace(op, functools.partial(form.apply, matmul), (matmul, form))
    return module


def _large_matmul(op: ir.Op) -> Matmul | None:
    if op.name != "stablehlo.dot_general" or any(value.type.rank != 2 for value in (*op.operands, op.result)):
        return None
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    shapes, dtypes = zip(*(ir.shape_and_dtype(operand.type) for operand in op.operands), strict=True)
    axes = (*numbers.lhs_contracting_dimensions, *numbers.rhs_contracting_dimensions)
    if len(axes) != 2 or "algorithm" in op.attributes or set(dtypes) not in ({"float32"}, {"bfloat16"}):
        return None
    matmul = Matmul(shapes, axes, dtypes[0], ir.shape_and_dtype(op.result.type)[1])
    elements = sum(math.prod(value.type.shape) for value in (*op.operands, op.result))
    return matmul if LARGE <= matmul.flops <= _MAX_FLOPS and elements <= _MAX_ELEMENTS else None
