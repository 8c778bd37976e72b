"""Runs parts of a module on the trusted runtime, and on a suspect one, which may stop working at any time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.distance import distance
from trainhlo.artifact.signature import TensorSpec
from trainhlo.errors import CRASHED, HUNG, REJECTED, WRONG, CompileError
from trainhlo.hlo import ir, portable
from trainhlo.hlo.excerpt import Excerpt
from trainhlo.run.child import ChildRuntime
from trainhlo.run.protocol import Executable, Runtime, check_results, compile_module, run_once, runtime_name

# How often a failure must show again. After a crash that takes a new process, and after a hang a whole timeout.
_RERUNS = {WRONG: 8, REJECTED: 2, CRASHED: 2, HUNG: 1}


class Problem(NamedTuple):
    """What the suspect runtime does wrong on some module."""

    text: str
    verdict: str = WRONG
    stderr: str = ""
    shows_in_next_call: bool = False  # the module gives its results, and leaves the device unusable

    @classmethod
    def of(cls, error: CompileError) -> "Problem":
        return cls(error.args[0], error.verdict, error.stderr)


class _Canary(NamedTuple):
    """A trivial module. A runtime that gets none of them right has nothing to say about any op."""

    element: str
    adds: bool

    def failure_on(self, runner: "Runner") -> Problem | None:
        kind, vector = f"tensor<4x{self.element}>", np.arange(4).astype(ir.DTYPES[self.element])
        body = f"%y = stablehlo.add %x, %x : {kind} return %y" if self.adds else "return %x"
        with ir.opened(f"func.func @main(%x: {kind}) -> {kind} {{ {body} : {kind} }}") as parsed:
            module = ir.serialize(parsed)
        try:
            (result,) = runner.run_module(module, [vector], [(vector.shape, vector.dtype.name)])
        except CompileError as error:
            return Problem.of(error)
        expected = vector + vector if self.adds else vector
        return None if distance(result, expected) < 0.01 else Problem(f"it returns {result} in place of {expected}")


_CANARIES = (_Canary("f32", adds=True), _Canary("f32", adds=False), _Canary("bf16", adds=True))


class Runner:
    """Compiles and runs excerpts of a module on one runtime."""

    def __init__(self, runtime: Runtime, device: Any) -> None:
        self.runtime, self.device, self.name = runtime, device, runtime_name(runtime)
        # A network repeats its ops, so most are compiled once.
        self._compile = functools.lru_cache(maxsize=1024)(self._compile_anew)

    def _compile_anew(self, module: bytes) -> Executable:
        return compile_module(portable.oldest_form(module), self.runtime, self.device)

    def run(self, excerpt: Excerpt, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.run_module(excerpt.module, arguments, [ir.shape_and_dtype(value.type) for value in excerpt.outputs])

    def run_module(self, module: bytes, arguments: Sequence[np.ndarray], types: Sequence[Any]) -> list[np.ndarray]:
        results = run_once(self._compile(module), arguments, self.runtime)
        check_results(results, [TensorSpec(f"result {i}", *kind) for i, kind in enumerate(types)])
        return [np.array(to_numpy(result)) for result in results]


class Suspect(Runner):
    """The runtime under examination. After each module it must still pass a trivial one, the *canary*."""

    def __init__(self, runtime: Runtime, device: Any) -> None:
        super().__init__(runtime, device)
        self._canary: _Canary | None = None  # the one that has passed

    def attempt(self, excerpt: Excerpt, arguments: Sequence[np.ndarray]) -> list[np.ndarray] | Problem:
        """Return an excerpt's results, or why there are none."""
        try:
            results = self.run(excerpt, arguments)
            if not self._canary or not (failure := self._canary.failure_on(self)):
                return results
            if failure.verdict == WRONG and not self._canary.failure_on(self):  # a lost device stays lost
                return results
            text = f"it gives its results, but then the next module fails: {failure.text}"
            problem = failure._replace(text=text, shows_in_next_call=True)
        except CompileError as error:
            problem = Problem.of(error)
        kinds = dict.fromkeys(op.name for op in ir.walk(ir.parse(excerpt.module)) if op.name not in ir.STRUCTURE)
        self.require_working(f"a module with {', '.join(kinds)}")
        return problem

    def repeats(self, problem: Problem, again: Callable[[], Problem | None]) -> bool:
        """Return whether a problem shows again, in a runtime that has started afresh and passed the canary."""
        self.start_afresh()
        self.require_working("a fault")
        return all(again() for _ in range(_RERUNS[problem.verdict]))

    def start_afresh(self) -> None:
        self._compile.cache_clear()
        if isinstance(self.runtime, ChildRuntime):
            self.runtime.close()

    def require_working(self, after: str) -> None:
        """Raise `CompileError` unless the canary passes. `after` names what has just failed."""
        failures = []
        for _ in range(2):
            for canary in [self._canary] if self._canary else _CANARIES:
                if (failure := canary.failure_on(self)) is None:
                    self._canary = canary
                    return
                failures.append(failure)
            self.start_afresh()
        if self._canary:
            state = f"has stopped working after {after}: it now fails on a module that it has passed. Reset its device"
        else:
            state = (
                "does not work: it fails even on a module that adds two vectors, and on one without any op. "
                f"Either it is not set up, or {after} has left its device in need of a reset"
            )
        raise CompileError(f"the runtime {self.name} {state}.\n  {failures[0].text}", stderr=failures[0].stderr)
