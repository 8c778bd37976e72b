"""Says whether the step might catch an error on data. If so, the error is raised on a path of its own, to find out."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from trainhlo.aten.source import is_ours, step_frames, written_by
from trainhlo.capture.feature import Feature
from trainhlo.features.rewriting.functions import Rewriting
from trainhlo.features.rewriting.source import definition_of, final_raise, first_line, in_scope, jumps_out_of
from trainhlo.objects.calls import Calls, Listener

Errors = tuple[type[BaseException], ...]


class Handlers(Feature, Listener):
    """Knows the `try` blocks and the context managers that the step is in. A wrong "yes" only costs traces."""

    function_names = ("__enter__", "__exit__", "push")

    def __init__(self, rewriting: Rewriting, calls: Calls) -> None:
        self._rewriting, self._calls = rewriting, calls
        self._managers: list[Any] = []
        self._with_callbacks: set[int] = set()  # the exit stacks that were handed an `__exit__`

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        with self._calls.listening(self):
            try:
                yield
            finally:
                self._managers, self._with_callbacks = [], set()

    def on_function(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_argcount and frame.f_back and not is_ours(frame.f_back.f_code.co_filename):
            manager = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__enter__":
                self._managers.append(manager)
            elif code is contextlib.ExitStack.push.__code__:
                self._with_callbacks.add(id(manager))
            elif code.co_name == "__exit__" and (
                at := [i for i, entered in enumerate(self._managers) if entered is manager]
            ):
                del self._managers[at[-1]]

    def may_catch(self, errors: Errors) -> bool:
        generators = (getattr(manager, "__dict__", {}).get("gen") for manager in self._managers)  # of `contextmanager`
        frames = [*step_frames(), *filter(None, (getattr(generator, "gi_frame", None) for generator in generators))]
        may_swallow = any(
            id(manager) in self._with_callbacks or _may_swallow(manager, errors) for manager in self._managers
        )
        return may_swallow or any(self._has_handler(frame, errors) for frame in frames)

    def _has_handler(self, frame: FrameType, errors: Errors) -> bool:
        if written_by(frame.f_code.co_filename) == "framework" or not _has_try(frame.f_code):
            return False
        if (definition := self._rewriting.definition_of(frame)) is None:
            return True
        for node, inner in itertools.pairwise(definition.around(frame)):
            if isinstance(node, (ast.Try, ast.TryStar)):
                handlers = [
                    handler for handler in node.handlers if inner in node.body and _matches(handler.type, frame, errors)
                ]
                if jumps_out_of(node.finalbody) or not all(map(_raises_again, handlers)):
                    return True
        return False


@functools.lru_cache(maxsize=4096)
def _has_try(code: CodeType) -> bool:
    """Spare the parsing of a file, if a function's only handlers are those of `with`."""
    pairs = itertools.pairwise(dis.get_instructions(code) if code.co_exceptiontable else ())
    return any(one.opname == "PUSH_EXC_INFO" and other.opname != "WITH_EXCEPT_START" for one, other in pairs)


def _matches(kinds: ast.expr | None, frame: FrameType, errors: Errors) -> bool:
    if kinds is None or any(isinstance(node, ast.Call) for node in ast.walk(kinds)):
        return True
    try:
        caught = eval(compile(ast.Expression(kinds), "", "eval"), frame.f_globals, dict(frame.f_locals))
        return any(error is BaseException or issubclass(error, caught) for error in errors)
    except Exception:
        return True


def _raises_again(handler: ast.ExceptHandler) -> bool:
    return (last := final_raise(handler.body)) is not None and last.exc is None


def _may_swallow(manager: Any, errors: Errors) -> bool:
    if type(manager) is contextlib.suppress:
        return any(error is BaseException or manager.__exit__(error, error(), None) for error in errors)
    code = getattr(leave := getattr(type(manager), "__exit__", None), "__code__", None)
    if code is None or written_by(code.co_filename) == "framework":
        return False
    definition = definition_of(code, leave.__globals__)  # type: ignore[union-attr]
    nodes = (node for top in definition.statements for node in ast.walk(top)) if definition else ()
    function = next(
        (node for node in nodes if isinstance(node, ast.FunctionDef) and first_line(node) == code.co_firstlineno), None
    )
    results = (node.value for node in in_scope(function.body if function else ()) if isinstance(node, ast.Return))
    return function is None or any(
        result and not (isinstance(result, ast.Constant) and not result.value) for result in results
    )
