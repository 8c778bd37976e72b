"""Made-up chips to practise on: XLA's CPU compiler, with rounded products, missing ops and planted faults.

Run, in this folder: python ../examples/bring_up.py --runtime toy_chip:first_silicon

A runtime is a function from a module's bytes to a callable on arrays. Yours would call your compiler. These edit the
module with trainhlo's own MLIR helpers, which are not a stable API.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.run.xla.executable import compile_for_xla

MANTISSA_BITS = {"bf16": 7, "tf32": 10}


def chip(
    precision: str | None = None, lacks: Collection[str] = (), wrong: Mapping[str, float] = {}
) -> Callable[[bytes], Any]:
    """Return a runtime. `wrong` gives, by op, a factor on its float32 result."""

    def is_float32(value: ir.Value) -> bool:
        return ir.shape_and_dtype(value.type)[1] == "float32"

    def toy_chip(bytecode: bytes) -> Any:
        with ir.opened(bytecode) as module:
            for op in ir.walk(module):
                name = op.name.removeprefix("stablehlo.")
                if name in lacks:
                    raise NotImplementedError(f"no kernel for {name}")
                if precision and op.name in ir.PRODUCTS and is_float32(op.operands[0]):
                    with mlir.InsertionPoint(op):
                        for i in (0, 1):
                            op.operands[i] = stablehlo.reduce_precision(op.operands[i], 8, MANTISSA_BITS[precision])
                if name in wrong and is_float32(op.result):
                    with mlir.InsertionPoint(op):
                        factor = mlir.DenseElementsAttr.get_splat(op.result.type, mlir.FloatAttr.get_f32(wrong[name]))
                        ir.replace(op, [stablehlo.multiply(op.clone().result, stablehlo.constant(factor))])
            return compile_for_xla(ir.serialize(module), "cpu")

    return toy_chip


LACKING = ("tanh", "power", "gather", "scatter", "convolution", "reduce_window", "select_and_scatter", "reverse")
first_silicon = chip("bf16", LACKING, wrong={"rsqrt": 1.05})
second_silicon = chip("bf16", LACKING)  # with the fault fixed
