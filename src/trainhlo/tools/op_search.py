"""Runs parts of a module on a suspect runtime and on a trusted one, to find where they depart.

Each op runs alone, on the values that the trusted runtime computed for it, so that no error hides or feeds another. A
fault that needs several ops, as one of fusion does, is found by halving the run of ops that the suspect gets.
"""

import bisect as binary_search
import functools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trainhlo import progress
from trainhlo.artifact.arrays import is_exact, to_numpy
from trainhlo.artifact.distance import distance
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import CompileError
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir, portable
from trainhlo.hlo.excerpt import Excerpt, cut, values_read
from trainhlo.hlo.location import Origin
from trainhlo.run.protocol import Executable, Runtime, check_results, compile_module, runtime_name
from trainhlo.tools.fault import Fault, reproducer
from trainhlo.tools.rounding import Emulator
from trainhlo.tools.verification import Comparison, case_allowing, compare_case, run_once

Values = dict[ir.Value, np.ndarray]

_SUMS = {"convolution", "dot", "dot_general", "reduce", "reduce_window", "scatter", "select_and_scatter"}
_ROUNDED_ONCE = {"add", "subtract", "multiply"}


class Runner:
    """Compiles and runs excerpts of a module on one runtime."""

    def __init__(self, runtime: Runtime, device: Any) -> None:
        self.runtime, self.device = runtime, device
        # A network repeats its ops, so most are compiled once.
        self._compile = functools.lru_cache(maxsize=1024)(self._compile_anew)

    def _compile_anew(self, module: bytes) -> Executable:
        return compile_module(portable.oldest_form(module), self.runtime, self.device)

    def run(self, excerpt: Excerpt, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = run_once(self._compile(excerpt.module), arguments, self.runtime)
        types = (ir.shape_and_dtype(value.type) for value in excerpt.outputs)
        check_results(results, [TensorSpec(f"result {i}", *kind) for i, kind in enumerate(types)])
        return [np.array(to_numpy(result)) for result in results]


class _Problem(NamedTuple):
    """What the suspect runtime does wrong on some ops."""

    text: str
    is_rejection: bool


class Search:
    """Looks for the ops of one module on which the suspect runtime departs from the trusted one."""

    def __init__(
        self,
        module: ir.Module,
        exported: ExportedStep,
        suspect: Runner,
        trusted: Runner,
        precision: str | None,
        known: Mapping[str, Fault],
    ) -> None:
        """`known` has the faults so far by kind, and may grow."""
        self._functions, self._exported, self._suspect, self._trusted = ir.functions(module), exported, suspect, trusted
        self._precision, self._known = precision, known
        self._emulator = functools.lru_cache(maxsize=256)(Emulator)
        self.has_met_fault = False

    def _arguments(self, index: int) -> Values:
        exported = self._exported
        assert exported.reference is not None
        arrays = exported.reference.cases[index].arguments(exported.signature, exported.contents.state)
        return dict(zip(ir.body(self._functions["main"]).arguments, arrays, strict=True))

    def op_by_op(self, index: int) -> Iterator[Fault]:
        """Yield the faults of single ops in a reference case."""
        yield from self._walk(ir.body(self._functions["main"]), self._arguments(index), Origin(), is_main=True)

    def _walk(
        self, block: Any, values: Values, caller: Origin, is_main: bool = False
    ) -> Generator[Fault, None, list[np.ndarray]]:
        """Run a block op by op. Yield its faults, and return its results."""
        ops = [op.operation for op in block.operations]
        last_use = {value: op for op in ops for value in values_read([op])}
        for op in progress.counted("running ops one by one", ops[:-1]) if is_main else ops[:-1]:
            origin, results = caller or Origin.of(op), []
            if callee := ir.callee(op):
                body = ir.body(self._functions[callee])
                bound = dict(zip(body.arguments, map(values.__getitem__, op.operands), strict=True))
                results = yield from self._walk(body, bound, origin)
            # A composite runs whole as well, since the runtime may have a kernel of its own for it.
            if op.name != "func.call" and len(op.results):
                results = yield from self._check(op, values, origin)
            values.update(zip(op.results, results, strict=True))
            for value in values_read([op]):
                if last_use[value] is op:
                    del values[value]
        return [values[value] for value in ops[-1].operands]

    def _check(self, op: ir.Op, values: Values, origin: Origin) -> Generator[Fault, None, list[np.ndarray]]:
        excerpt = cut([op], list(op.results), self._functions)
        inputs = [values[value] for value in excerpt.inputs]
        expected, name = self._trusted.run(excerpt, inputs), op.name.removeprefix("stablehlo.")
        if _kind(op) in self._known:
            self.has_met_fault = True
            return expected
        magnitudes = expected
        if name in _SUMS:  # a sum's rounding error scales with its terms, even when they cancel
            magnitudes = self._trusted.run(excerpt, [x if is_exact(x.dtype.name) else abs(x) for x in inputs])
        tolerances = [_tolerance(name, *pair) for pair in zip(expected, magnitudes, strict=True)]
        problem = self._problem(excerpt, inputs, expected, tolerances)
        if problem and not problem.is_rejection and self._precision:
            tolerances, excused = self._allowing(excerpt, inputs, tolerances)
            problem = self._problem(excerpt, inputs, expected, tolerances, excused)
        if problem:
            self.has_met_fault = True
            for region in op.regions:
                block = region.blocks[0]
                operands = [values[x] for x in op.operands] if name == "while" else _made_up(block.arguments)
                yield from self._walk(block, values | dict(zip(block.arguments, operands, strict=True)), origin)
            if not self._is_explained(excerpt, problem):
                yield _fault([op], problem, origin, reproducer(excerpt.module, inputs, expected, tolerances))
        return expected

    def _allowing(
        self, excerpt: Excerpt, inputs: list[np.ndarray], tolerances: list[float]
    ) -> tuple[list[float], list[int]]:
        """Return the tolerances for rounded matmuls, and how many elements of each exact result may differ."""
        assert self._precision
        norms, counts = zip(*self._emulator(excerpt.module).allowances(inputs, self._precision), strict=True)
        return [sum(pair) for pair in zip(tolerances, norms, strict=True)], list(counts)

    def _is_explained(self, excerpt: Excerpt, problem: _Problem) -> bool:
        """Return whether an op inside this one, as an addition is inside a sum, is known to have that problem."""
        inside = (self._known.get(_kind(op)) for op in ir.walk(ir.parse(excerpt.module)))
        return any(fault and fault.is_rejected == problem.is_rejection for fault in inside)

    def _problem(
        self,
        excerpt: Excerpt,
        inputs: list[np.ndarray],
        expected: list[np.ndarray],
        tolerances: list[float],
        excused: Sequence[int] = (),
    ) -> _Problem | None:
        try:
            results = self._suspect.run(excerpt, inputs)
        except CompileError as error:
            return _Problem(str(error), True)
        for i, (got, wanted, tolerance) in enumerate(zip(results, expected, tolerances, strict=True)):
            comparison = Comparison(0, f"result {i}", distance(got, wanted), tolerance)
            if comparison.share > 1 and not (excused and np.sum(got != wanted) <= excused[i]):
                return _Problem(str(comparison).replace("PyTorch", runtime_name(self._trusted.runtime)), False)
        return None

    def shortest_run(self, index: int) -> Fault | None:
        """Find the shortest run of ops that fails a reference case when the trusted runtime does the rest."""
        ops, arguments = ir.operations(self._functions["main"]), self._arguments(index)
        case = case_allowing(self._exported, index, self._precision)

        def advance(runner: Runner, start: int, stop: int, values: Values) -> Excerpt:
            later = set(values_read(ops[stop:]))
            excerpt = cut(
                ops[start:stop], [x for op in ops[start:stop] for x in op.results if x in later], self._functions
            )
            if excerpt.outputs:
                values.update(
                    zip(excerpt.outputs, runner.run(excerpt, [values[x] for x in excerpt.inputs]), strict=True)
                )
            return excerpt

        def problem(start: int, stop: int) -> _Problem | None:
            progress.note(f"running ops {start} to {stop} of {len(ops) - 1} together")
            values = dict(arguments)
            advance(self._trusted, 0, start, values)
            try:
                advance(self._suspect, start, stop, values)
            except CompileError as error:
                return _Problem(str(error), True)
            advance(self._trusted, stop, len(ops) - 1, values)
            compared = compare_case(self._exported.signature, case, 0, [values[value] for value in ops[-1].operands])
            return next((_Problem(str(comparison), False) for comparison in compared if comparison.share > 1), None)

        if not problem(0, len(ops) - 1):
            return None
        stop = binary_search.bisect_left(range(len(ops) - 1), True, key=lambda stop: bool(problem(0, stop)))
        start = binary_search.bisect_left(range(stop), True, lo=1, key=lambda start: not problem(start, stop)) - 1
        values = dict(arguments)
        advance(self._trusted, 0, start, values)
        excerpt = advance(self._trusted, start, stop, values)
        inputs, expected = ([values[value] for value in group] for group in (excerpt.inputs, excerpt.outputs))
        tolerances = [_tolerance("", array, array) for array in expected]
        if self._precision and expected:
            tolerances, _ = self._allowing(excerpt, inputs, tolerances)
        description, step = problem(start, stop), reproducer(excerpt.module, inputs, expected, tolerances)
        return _fault(ops[start:stop], description, Origin.of(ops[stop - 1]), step) if description else None


def _kind(op: ir.Op) -> str:
    return f"{op.name} {op.attributes['name']}" if op.name == "stablehlo.composite" else op.name


def _made_up(arguments: Sequence[ir.Value]) -> list[np.ndarray]:
    """Return values for the scalars of a region that runs once for each element."""
    described = (ir.shape_and_dtype(value.type) for value in arguments)
    return [np.full(shape, 1.5 + i).astype(dtype) for i, (shape, dtype) in enumerate(described)]


def _tolerance(kind: str, expected: np.ndarray, magnitude: np.ndarray) -> float:
    """Return how far two correct runtimes can be apart on one op."""
    if is_exact(expected.dtype.name):
        return 0.0
    info = ml_dtypes.finfo(expected.dtype)
    # Approximations and long sums differ by many roundings, but 16-bit types are computed in float32.
    roundings = 2 if kind in _ROUNDED_ONCE or info.bits == 16 else 1000
    size, terms = (distance(np.where(np.isfinite(x), x, 0), np.zeros_like(x)) for x in (expected, magnitude))
    error = float(info.eps) * max(roundings * size, min(roundings, 32) * terms)
    flushed_to_zero = float(info.tiny) * math.sqrt(expected.size)
    return min(error + flushed_to_zero, float(np.finfo(np.float64).max))


def _fault(ops: Sequence[ir.Op], problem: _Problem, origin: Origin, step: ExportedStep) -> Fault:
    return Fault(tuple(map(_kind, ops)), problem.text, origin, step, is_rejected=problem.is_rejection)
