"""Runs a module on StableHLO's reference interpreter, which follows the specification and is very slow."""

from typing import Any

import numpy as np

from trainhlo.errors import ArgumentError, CompileError
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo, to_attribute
from trainhlo.passes.legalize import put_batch_first, replace_deprecated_ops, return_readable_types
from trainhlo.passes.precision import convolve_in_float32

PASSES = [replace_deprecated_ops, convolve_in_float32, put_batch_first, return_readable_types]

# The interpreter ends the process when it meets one of these, so they are refused first.
_UNSUPPORTED = {
    f"stablehlo.{name}"
    for name in (
        *("batch_norm_grad", "batch_norm_inference", "batch_norm_training", "cholesky", "custom_call", "einsum"),
        *("fft", "rng", "rng_bit_generator", "torch_index_select", "triangular_solve", "unary_einsum"),
    )
}


class Interpreter:
    """The executable of the "reference" runtime."""

    def __init__(self, module: bytes, device: Any = "cpu") -> None:
        if device != "cpu":
            raise ArgumentError(f"the reference interpreter runs on the CPU, not on {device!r}")
        with ir.opened(module) as parsed:
            self._results = ir.main_types(parsed)[1]
            for rewrite in PASSES:
                parsed = rewrite(parsed)
            if unsupported := _UNSUPPORTED & {op.name for op in ir.walk(parsed)}:
                raise CompileError(f"StableHLO's interpreter does not implement {', '.join(sorted(unsupported))}")
            self._module = parsed

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        with self._module.context, mlir.Location.unknown():
            results = stablehlo.eval_module(self._module, [to_attribute(np.asarray(array)) for array in arrays])
        parts, outputs = map(np.array, results), []
        for _, dtype in self._results:
            outputs.append(next(parts).astype(dtype))
            if dtype.startswith("complex"):
                outputs[-1].imag = next(parts)
        return outputs
