"""StableHLO's reference interpreter: the specification's word on a small step, and very slow on a large one."""

from typing import Any

import numpy as np
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import func, stablehlo

from trainhlo.errors import ArgumentError, CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Convolution

# The interpreter ends the process when it meets one of these, so they are refused first.
_UNSUPPORTED = {
    f"stablehlo.{name}"
    for name in (
        *("batch_norm_grad", "batch_norm_inference", "batch_norm_training", "cholesky", "custom_call", "einsum"),
        *("fft", "rng", "rng_bit_generator", "torch_index_select", "triangular_solve", "unary_einsum"),
    )
}


class Interpreter:
    def __init__(self, module: bytes, device: Any = "cpu") -> None:
        if device != "cpu":
            raise ArgumentError(f"the reference interpreter runs on the CPU, not on {device!r}")
        with ir.opened(module) as parsed:
            if any(op.name in ("stablehlo.broadcast", "stablehlo.dot") for op in ir.walk(parsed)):
                ir.run_passes(parsed, "func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})")
            if found := _UNSUPPORTED & {op.name for op in ir.walk(parsed)}:
                raise CompileError(f"StableHLO's interpreter does not implement {', '.join(sorted(found))}")
            for op in ir.walk(parsed):
                if op.name == "stablehlo.convolution":
                    _put_batch_first(op)
            self._module, self._results = parsed, ir.main_types(parsed)[1]
            _return_readable_types(ir.functions(parsed)["main"])

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        with self._module.context, mlir.Location.unknown():
            results = stablehlo.eval_module(self._module, [ir.to_attribute(np.asarray(array)) for array in arrays])
        parts, outputs = map(np.array, results), []
        for _, dtype in self._results:
            outputs.append(next(parts).astype(dtype))
            if dtype.startswith("complex"):
                outputs[-1].imag = next(parts)
        return outputs


def _put_batch_first(op: ir.Op) -> None:
    """jaxlib 0.10's interpreter ends the process on a result whose features come first, as a weight gradient's do."""
    conv = Convolution.of(op)
    (lhs_batch, lhs_feature, *lhs_space), (rhs_out, rhs_in, *rhs_space) = conv.lhs_order, conv.rhs_order
    out_space = list(range(2, len(conv.out_order)))
    shape, dtype = ir.shape_and_dtype(op.result.type)
    with mlir.InsertionPoint(op):
        plain = op.clone()
        plain.attributes["dimension_numbers"] = stablehlo.ConvDimensionNumbers.get(
            lhs_batch, lhs_feature, lhs_space, rhs_in, rhs_out, rhs_space, 0, 1, out_space
        )
        plain.result.set_type(ir.tensor_type([shape[i] for i in conv.out_order], dtype))
        ir.replace(op, [stablehlo.transpose(plain.result, np.argsort(conv.out_order).tolist())])


def _return_readable_types(main: ir.Op) -> None:
    """NumPy cannot read MLIR's bfloat16 and complex values: return float32, and real and imaginary parts."""
    *_, old_return = ir.body(main).operations
    values = []
    with mlir.InsertionPoint(old_return):
        for value in old_return.operands:
            shape, dtype = ir.shape_and_dtype(value.type)
            if dtype.startswith("complex"):
                values += [stablehlo.real(value), stablehlo.imag(value)]
            else:
                values.append(
                    stablehlo.convert(ir.tensor_type(shape, "float32"), value) if dtype == "bfloat16" else value
                )
        func.ReturnOp(values)
    old_return.erase()
    ir.set_function_type(main, ir.function_type(main).inputs, [value.type for value in values])
