"""Finds the first op that a runtime rejects or gets wrong.

Each op runs alone, on the values that a trusted runtime computed for it, so that no error hides or feeds another. A
fault that needs several ops, as one of fusion does, is then found by halving the run of ops that the runtime gets.
"""

import bisect as binary_search
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from trainhlo import progress
from trainhlo.artifact.arrays import is_exact, to_numpy
from trainhlo.artifact.disk import files
from trainhlo.artifact.distance import distance
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.diagnose.verification import Comparison, compare, compare_case, run_once
from trainhlo.errors import CompileError, VerificationError
from trainhlo.exported import ExportedStep, contents_of
from trainhlo.hlo import ir, portable
from trainhlo.hlo.excerpt import Excerpt, cut, values_read
from trainhlo.hlo.location import Origin
from trainhlo.job import Exported, Target, targets
from trainhlo.run.protocol import Executable, Runtime, check_results, compile_module, find_factory, runtime_name

_SUMS = {"convolution", "dot", "dot_general", "reduce", "reduce_window", "scatter", "select_and_scatter"}
_ROUNDED_ONCE = {"add", "subtract", "multiply"}


@dataclass(frozen=True)
class Fault:
    """The op, or the run of ops, that a runtime rejects or gets wrong. Print it for a summary.

    Attributes:
        ops: The ops' names.
        problem: The runtime's error, or how far its result is off.
        origin: The layer and source line of the last op.
        reproducer: A step made of these ops alone, with their real inputs and expected outputs as its reference.
        program: In a job, the step's name and the call that the faulty program takes.
    """

    ops: tuple[str, ...]
    problem: str
    origin: Origin
    reproducer: ExportedStep
    program: str = ""

    def __str__(self) -> str:
        origin, signature = self.origin, self.reproducer.signature
        what = self.ops[0] if len(self.ops) == 1 else f"{len(self.ops)} ops together, {self.ops[0]} to {self.ops[-1]}"
        inputs, outputs = (", ".join(map(str, specs)) for specs in (signature.inputs, signature.outputs))
        facts = {
            "step": self.program,
            "problem": self.problem,
            "layer": origin.layer and f"{origin.layer} ({origin.layer_type})",
            "line": f"{origin.source} {origin.code}".strip(),
            "phase": origin.phase,
            "ATen op": origin.aten,
            "note": "" if origin else "export with export_node_metadata=True to see its layer and line",
        }
        lines = [f"  {label + ':':9}{fact}" for label, fact in facts.items() if fact]
        return "\n".join([f"First fault: {what} ({inputs}) -> ({outputs})", *lines])

    def save(self, path: files.PathLike) -> None:
        """Write the reproducer as an artifact, with its module also as text in `module.mlir`.

        Args:
            path: The folder, as for `ExportedStep.save`.

        Raises:
            ArtifactError: The path holds something else, or cannot be written.
        """
        self.reproducer.save(path)
        with files.replacing(Path(path, "module.mlir")) as staging:
            staging.write_text(self.reproducer.mlir_module(), encoding="utf-8")


def bisect(exported: Exported, runtime: Runtime, device: Any = None, *, against: Runtime | None = None) -> Fault | None:
    """Find the first op of a step that a runtime rejects or gets wrong.

    Args:
        exported: A step, a job, or one step of a job. It must have a reference.
        runtime: The runtime to examine, as for `ExportedStep.compile`.
        device: A device of that runtime.
        against: The runtime to trust. By default XLA on the CPU or, to examine that, StableHLO's interpreter.

    Returns:
        The fault, which can be printed and saved as a reproducer, or None if the runtime passes `verify`.

    Raises:
        VerificationError: There is no reference, the trusted runtime fails too, or no run of ops shows the fault.
        CompileError: A runtime cannot be loaded.
        ArgumentError: A runtime's name is unknown.
    """
    find_factory(runtime)
    with progress.shown("bisect"):
        for target in targets(exported, device):
            if fault := _first_fault(target, runtime, against):
                return dataclasses.replace(fault, program=target.label)
    return None


def _first_fault(target: Target, runtime: Runtime, against: Runtime | None) -> Fault | None:
    exported, device = target.program, target.device
    try:
        mismatches = compare(exported, runtime, device, label=target.label).mismatches
        if not mismatches:
            return None
        index, symptom = min(found.case for found in mismatches), str(mismatches[0])
    except CompileError as error:
        index, symptom = 0, str(error)
    against = against or ("reference" if runtime == "xla" and device in (None, "cpu") else "xla")
    trusted = _Runner(against, "cpu" if against == "xla" else None)
    if wrong := compare(exported, against, trusted.device, label=target.label).mismatches:
        raise VerificationError(
            f"the trusted runtime, {runtime_name(against)}, also differs from eager PyTorch, so the module itself "
            f"is at fault: {wrong[0]}"
        )
    with ir.opened(exported.module) as module:
        search = _Search(module, exported, index, _Runner(runtime, device), trusted)
        fault = search.first_op() or search.shortest_run()
    if fault is None:
        raise VerificationError(
            f"{runtime_name(runtime)} runs the same ops correctly in a copy of @main without `{ir.ALIAS}` and "
            f"locations, so look at how it handles those: {symptom}"
        )
    return fault


class _Runner:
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
        check_results(results, [TensorSpec(f"result {i}", *found) for i, found in enumerate(types)])
        return [np.array(to_numpy(result)) for result in results]


class _Search:
    """Looks for the ops on which the suspect runtime departs from the trusted one, in one reference case."""

    def __init__(
        self, module: ir.Module, exported: ExportedStep, index: int, suspect: _Runner, trusted: _Runner
    ) -> None:
        assert exported.reference is not None
        self._functions, self._suspect, self._trusted = ir.functions(module), suspect, trusted
        self._signature, self._case = exported.signature, exported.reference.cases[index]
        self._arguments = self._case.arguments(exported.signature, contents_of(exported).state)

    def _open(self, name: str, arguments: Sequence[np.ndarray]) -> tuple[list[ir.Op], dict[ir.Value, np.ndarray]]:
        """Return a function's ops, ending with its return, and the values of its arguments."""
        block = ir.body(self._functions[name])
        return [op.operation for op in block.operations], dict(zip(block.arguments, arguments, strict=True))

    def first_op(self) -> Fault | None:
        found = self._walk("main", self._arguments, Origin())
        return found if isinstance(found, Fault) else None

    def _walk(self, name: str, arguments: Sequence[np.ndarray], caller: Origin) -> Fault | list[np.ndarray]:
        """Run a function op by op. Return the first fault, or the function's results."""
        ops, values = self._open(name, arguments)
        last_use = {value: op for op in ops for value in values_read([op])}
        for op in progress.counted("running ops one by one", ops[:-1]) if name == "main" else ops[:-1]:
            origin, callee = caller or Origin.of(op), ir.callee(op)
            results = self._walk(callee, [values[x] for x in op.operands], origin) if callee else None
            if isinstance(results, Fault):
                return results
            # A composite runs whole as well, since the runtime may have a kernel of its own for it.
            if op.name != "func.call" and len(op.results):
                results = self._check(op, values, origin)
            if isinstance(results, Fault):
                return results
            values.update(zip(op.results, results or [], strict=True))
            for value in values_read([op]):
                if last_use[value] is op:
                    del values[value]
        return [values[value] for value in ops[-1].operands]

    def _check(self, op: ir.Op, values: dict[ir.Value, np.ndarray], origin: Origin) -> Fault | list[np.ndarray]:
        excerpt = cut([op], list(op.results), self._functions)
        inputs = [values[value] for value in excerpt.inputs]
        expected, kind = self._trusted.run(excerpt, inputs), op.name.removeprefix("stablehlo.")
        magnitudes = expected
        if kind in _SUMS:  # a sum's rounding error scales with its terms, even when they cancel
            magnitudes = self._trusted.run(excerpt, [x if is_exact(x.dtype.name) else abs(x) for x in inputs])
        tolerances = [_tolerance(kind, *pair) for pair in zip(expected, magnitudes, strict=True)]
        problem = self._problem(excerpt, inputs, expected, tolerances)
        return _fault([op], problem, origin, excerpt, inputs, expected, tolerances) if problem else expected

    def _problem(
        self, excerpt: Excerpt, inputs: list[np.ndarray], expected: list[np.ndarray], tolerances: list[float]
    ) -> str:
        try:
            results = self._suspect.run(excerpt, inputs)
        except CompileError as error:
            return str(error)
        for i, (got, wanted, tolerance) in enumerate(zip(results, expected, tolerances, strict=True)):
            if (found := Comparison(0, f"result {i}", distance(got, wanted), tolerance)).share > 1:
                return str(found).replace("PyTorch", runtime_name(self._trusted.runtime))
        return ""

    def shortest_run(self) -> Fault | None:
        """Find the shortest run of ops that fails `verify` when the trusted runtime does the rest."""
        ops, arguments = self._open("main", self._arguments)

        def advance(runner: _Runner, start: int, stop: int, values: dict[ir.Value, np.ndarray]) -> Excerpt:
            later = set(values_read(ops[stop:]))
            excerpt = cut(
                ops[start:stop], [x for op in ops[start:stop] for x in op.results if x in later], self._functions
            )
            if excerpt.outputs:
                values.update(
                    zip(excerpt.outputs, runner.run(excerpt, [values[x] for x in excerpt.inputs]), strict=True)
                )
            return excerpt

        def problem(start: int, stop: int) -> str:
            progress.note(f"running ops {start} to {stop} of {len(ops) - 1} together")
            values = dict(arguments)
            advance(self._trusted, 0, start, values)
            try:
                advance(self._suspect, start, stop, values)
            except CompileError as error:
                return str(error)
            advance(self._trusted, stop, len(ops) - 1, values)
            compared = compare_case(self._signature, self._case, 0, [values[value] for value in ops[-1].operands])
            return next((str(found) for found in compared if found.share > 1), "")

        if not problem(0, len(ops) - 1):
            return None
        stop = binary_search.bisect_left(range(len(ops) - 1), True, key=lambda stop: bool(problem(0, stop)))
        start = binary_search.bisect_left(range(stop), True, lo=1, key=lambda start: not problem(start, stop)) - 1
        values = dict(arguments)
        advance(self._trusted, 0, start, values)
        excerpt = advance(self._trusted, start, stop, values)
        inputs, expected = ([values[value] for value in group] for group in (excerpt.inputs, excerpt.outputs))
        tolerances = [_tolerance("", array, array) for array in expected]
        return _fault(
            ops[start:stop], problem(start, stop), Origin.of(ops[stop - 1]), excerpt, inputs, expected, tolerances
        )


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


def _fault(
    ops: Sequence[ir.Op],
    problem: str,
    origin: Origin,
    excerpt: Excerpt,
    inputs: list[np.ndarray],
    expected: list[np.ndarray],
    tolerances: list[float],
) -> Fault:
    signature = Signature.from_example({}, inputs, outputs=expected)
    input_names, output_names = ([spec.name for spec in specs] for specs in (signature.inputs, signature.outputs))
    case = Case(
        inputs=dict(zip(input_names, inputs, strict=True)),
        state={},
        expected=dict(zip(output_names, expected, strict=True)),
        tolerance=dict(zip(output_names, tolerances, strict=True)),
    )
    names = tuple(f"{op.name} {op.attributes['name']}" if op.name == "stablehlo.composite" else op.name for op in ops)
    return Fault(names, problem, origin, ExportedStep(excerpt.module, signature, {}, Reference((case,))))
