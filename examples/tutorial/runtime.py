"""Chapter 2 of the tutorial: read the StableHLO, run it on a runtime of your own, and find a planted fault.

Run, after train.py and in the same folder: python examples/tutorial/runtime.py
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

import trainhlo

context = make_ir_context()
job = trainhlo.load("wave")
print(stablehlo.deserialize_portable_artifact(context, job["step"].programs[0].module))


def broadcast_in_dim(op: Any, x: np.ndarray) -> np.ndarray:
    shape, sizes = op.result.type.shape, dict(zip(op.broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def dot_general(op: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    axes = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
    assert not axes.lhs_batching_dimensions, "no batched matmul yet"
    return np.tensordot(a, b, (axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions))


def reduce(op: Any, x: np.ndarray, start: np.ndarray) -> np.ndarray:
    assert op.body.blocks[0].operations[0].name == "stablehlo.add", "only sums yet"
    return start + x.sum(tuple(op.dimensions))


KERNELS: dict[str, Callable[..., Any]] = {
    "stablehlo.add": lambda op, a, b: a + b,
    "stablehlo.subtract": lambda op, a, b: a - b,
    "stablehlo.multiply": lambda op, a, b: a * b,
    "stablehlo.divide": lambda op, a, b: a / b,
    "stablehlo.negate": lambda op, x: -x,
    "stablehlo.tanh": lambda op, x: np.tanh(x),
    "stablehlo.reshape": lambda op, x: x.reshape(op.result.type.shape),
    "stablehlo.constant": lambda op: np.array(op.value),
    "stablehlo.broadcast_in_dim": broadcast_in_dim,
    "stablehlo.dot_general": dot_general,
    "stablehlo.reduce": reduce,
}


def numpy_runtime(bytecode: bytes) -> Callable[..., list[np.ndarray]]:
    module = stablehlo.deserialize_portable_artifact(context, bytecode)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        main: Any = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
        values = dict(zip(main.arguments, arrays, strict=True))
        *ops, last = main.operations
        for op in ops:
            values[op.result] = np.asarray(KERNELS[op.name](op, *(values[x] for x in op.operands)))
        return [values[x] for x in last.operands]

    return run


print(trainhlo.verify(job, numpy_runtime))


def train() -> None:
    random = np.random.default_rng(0)
    program, state = job["step"].compile(numpy_runtime), job.initial_state
    for _ in range(300):
        x = random.uniform(-3, 3, (32, 1)).astype(np.float32)
        state, loss = program(state, x, np.sin(2 * x))
    print(f"loss {float(loss):.2f}")


train()

KERNELS["stablehlo.tanh"] = lambda op, x: np.clip(x * (27 + x * x) / (27 + 9 * x * x), -1, 1)
train()

try:
    trainhlo.verify(job, numpy_runtime)
except trainhlo.VerificationError as error:
    print(error)

print(trainhlo.bisect(job, numpy_runtime))
