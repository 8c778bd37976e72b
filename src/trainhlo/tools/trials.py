"""Makes a *trial* of each op of a module: the op alone, with the trusted runtime's operands and results for it.

So no error of the suspect runtime hides or feeds another.
"""

import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trainhlo import progress
from trainhlo.artifact.arrays import is_exact, is_float8
from trainhlo.artifact.distance import distance
from trainhlo.hlo import ir
from trainhlo.hlo.excerpt import Excerpt, cut, values_read
from trainhlo.hlo.location import Origin
from trainhlo.tools.comparison import Comparison
from trainhlo.tools.fault import Fault, reproducer
from trainhlo.tools.rounding import Emulator
from trainhlo.tools.runners import Problem, Runner

Values = dict[ir.Value, np.ndarray]

_SUMS = {"convolution", "dot", "dot_general", "reduce", "reduce_window", "scatter", "select_and_scatter"}
_ROUNDED_ONCE = {"add", "subtract", "multiply"}
_EXACT = ir.MOVES_VALUES | {"stablehlo.convert", "stablehlo.bitcast_convert", "stablehlo.gather", "stablehlo.select"}

_emulator = functools.lru_cache(maxsize=256)(Emulator)


def kind_of(op: ir.Op) -> str:
    return f"{op.name} {op.attributes['name']}" if op.name == "stablehlo.composite" else op.name


@dataclass
class Trial:
    """An op or a run of ops, what it is given, and what it must return."""

    ops: Sequence[ir.Op]
    origin: Origin
    excerpt: Excerpt
    operands: Values  # all that it reads
    expected: list[np.ndarray]
    tolerances: list[float]
    excused: Sequence[int] = ()  # how many elements of each exact result may differ, once rounding is allowed for

    @property
    def inputs(self) -> list[np.ndarray]:
        return [self.operands[value] for value in self.excerpt.inputs]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs, *self.expected))

    @functools.cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds of op in it, also those in its regions and its decomposition."""
        return frozenset(map(kind_of, ir.walk(ir.parse(self.excerpt.module))))

    @property
    def _is_compound(self) -> bool:
        """Whether its ops feed one another. A sum among them may cancel, which its tolerances cannot foresee."""
        return len(self.ops) > 1 or self.ops[0].name in (*ir.CONTROL_FLOW, "stablehlo.composite")

    def mismatch(self, results: Sequence[np.ndarray], precision: str | None) -> Problem | None:
        for i, (got, wanted, tolerance) in enumerate(zip(results, self.expected, self.tolerances, strict=True)):
            comparison = Comparison(0, f"result {i}", distance(got, wanted), tolerance)
            if comparison.share > 1 and self._allow_for_rounding(precision):
                return self.mismatch(results, precision)
            if comparison.share > 1 and not (self.excused and np.sum(got != wanted) <= self.excused[i]):
                return Problem(str(comparison))
        return None

    def _allow_for_rounding(self, precision: str | None) -> bool:
        """Widen the tolerances by what rounding explains, once. That waits for a need, as it compiles on XLA."""
        if self.excused or not (precision or self._is_compound):
            return False
        allowances = _emulator(self.excerpt.module, self._is_compound).allowances(self.inputs, precision)
        self.tolerances = [old + more.norm for old, more in zip(self.tolerances, allowances, strict=True)]
        self.excused = [allowance.elements for allowance in allowances]
        return True

    def fault(self, problem: Problem, precision: str | None) -> Fault:
        self._allow_for_rounding(precision)  # or the reproducer might go on failing once the op is fixed
        calls = 2 if problem.shows_in_next_call else 1
        step = reproducer(self.excerpt.module, self.inputs, self.expected, self.tolerances, calls)
        kinds = tuple(map(kind_of, self.ops))
        return Fault(kinds, problem.text, self.origin, step, verdict=problem.verdict, stderr=problem.stderr)


class Trials:
    """Makes the trials of one module."""

    def __init__(self, module: ir.Module, trusted: Runner) -> None:
        self.functions, self.trusted = ir.functions(module), trusted
        self.main = ir.body(self.functions["main"])

    def of_block(self, block: Any, values: Values, caller: Origin) -> Generator[Trial, None, list[np.ndarray]]:
        """Run a block op by op on the trusted runtime. Yield the trials, and return the block's results."""
        ops = [op.operation for op in block.operations]
        last_use = {value: op for op in ops for value in values_read([op])}
        for op in progress.counted("running the ops", ops[:-1]) if block == self.main else ops[:-1]:
            origin, results = caller or Origin.of(op), []
            if callee := ir.callee(op):
                body = ir.body(self.functions[callee])
                bound = dict(zip(body.arguments, map(values.__getitem__, op.operands), strict=True))
                results = yield from self.of_block(body, bound, origin)
            # A composite runs whole as well, since the runtime may have a kernel of its own for it.
            if op.name != "func.call" and len(op.results):
                yield (trial := self.of_ops([op], list(op.results), values, origin))
                results = trial.expected
            values.update(zip(op.results, results, strict=True))
            for value in values_read([op]):
                if last_use[value] is op:
                    del values[value]
        return [values[value] for value in ops[-1].operands]

    def inside(self, trial: Trial) -> Generator[Trial, None, None]:
        """Yield the trials of the ops in one op's regions."""
        (op,) = trial.ops
        for block in (region.blocks[0] for region in op.regions):
            is_loop = op.name == "stablehlo.while"
            arguments = [trial.operands[x] for x in op.operands] if is_loop else _made_up(block.arguments)
            values = trial.operands | dict(zip(block.arguments, arguments, strict=True))
            yield from self.of_block(block, values, trial.origin)

    def of_ops(self, ops: Sequence[ir.Op], outputs: Sequence[ir.Value], values: Values, origin: Origin) -> Trial:
        excerpt, name = cut(ops, outputs, self.functions), "" if ops[1:] else ops[0].name.removeprefix("stablehlo.")
        inputs = [values[value] for value in excerpt.inputs]
        magnitudes = expected = self.trusted.run(excerpt, inputs) if outputs else []
        if name in _SUMS:  # a sum's rounding error scales with its terms, even when they cancel
            magnitudes = self.trusted.run(excerpt, [x if is_exact(x.dtype.name) else abs(x) for x in inputs])
        tolerances = [_tolerance(name, *pair) for pair in zip(expected, magnitudes, strict=True)]
        return Trial(ops, origin, excerpt, {value: values[value] for value in values_read(ops)}, expected, tolerances)


def _made_up(arguments: Sequence[ir.Value]) -> list[np.ndarray]:
    """Return values for the scalars of a region that runs once for each element."""
    described = (ir.shape_and_dtype(value.type) for value in arguments)
    return [np.full(shape, 1.5 + i).astype(dtype) for i, (shape, dtype) in enumerate(described)]


def _tolerance(kind: str, expected: np.ndarray, magnitude: np.ndarray) -> float:
    """Return how far two correct runtimes can be apart on one op."""
    # A float8's last bit is an eighth of it or more, so any allowance would hide a cast that rounds wrongly.
    if is_exact(expected.dtype.name) or (is_float8(expected.dtype.name) and f"stablehlo.{kind}" in _EXACT):
        return 0.0
    info = ml_dtypes.finfo(expected.dtype)
    # Approximations and long sums differ by many roundings, but narrow types are computed in float32.
    roundings = 2 if kind in _ROUNDED_ONCE or info.bits <= 16 else 1000
    size, terms = (distance(np.where(np.isfinite(x), x, 0), np.zeros_like(x)) for x in (expected, magnitude))
    error = float(info.eps) * max(roundings * size, min(roundings, 32) * terms)
    flushed_to_zero = float(info.tiny) * math.sqrt(expected.size)
    return min(error + flushed_to_zero, float(np.finfo(np.float64).max))
