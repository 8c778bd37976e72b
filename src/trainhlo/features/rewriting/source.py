"""Finds the syntax tree of a running function. It is used only if it compiles to the very code that is loaded."""

from __future__ import annotations
import __future__

import ast
import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class Definition:
    """The top-level statements of a file among which a function is defined."""

    file: str
    statements: tuple[ast.stmt, ...]
    flags: int  # of `__future__`
    codes: tuple[CodeType, ...]  # all that they compile to

    def compiled(self, statements: Iterable[ast.stmt]) -> CodeType:
        return _compiled(statements, self.file, self.flags)

    def around(self, frame: FrameType) -> list[ast.stmt]:
        """List the `def` of a frame and the statements in it that are running, outermost first. A lambda has none."""
        code = frame.f_code
        line, last_line, column, last_column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
        chain: list[ast.stmt] = []
        inner: Iterable[Any] = self.statements if None not in (line, last_line, column, last_column) else ()
        while containing := [
            node
            for node in inner
            if (node.lineno, node.col_offset) <= (line, column)
            and (last_line, last_column) <= (node.end_lineno, node.end_col_offset)
        ]:
            chain.append(containing[0])
            inner = [statement for block in blocks_of(containing[0]) for statement in block]
        names = [(node.name, first_line(node)) if isinstance(node, ast.FunctionDef) else None for node in chain]
        return chain[names.index(wanted) :] if (wanted := (code.co_name, code.co_firstlineno)) in names else []


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """Return None if there is no source, as for `exec`, or if the file has changed, or an import hook has edited it."""
    return _definition(code, code.co_filename, _text(code, namespace))


@functools.lru_cache(maxsize=1024)
def _definition(code: CodeType, file: str, text: str) -> Definition | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = _parsed(text)
    around = (node for node in module.body if first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0))
    statements = tuple(around)
    # A call through an imported name compiles otherwise, but not in a notebook, which compiles each statement alone.
    for imports in (_imports(module), ()):
        if code in (definition := _defined(file, statements, flags, imports)).codes:
            return definition
    return None


def _text(code: CodeType, namespace: dict[str, Any]) -> str:
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-c")
    of_prompt: Any = getattr(linecache, "_getlines_from_code", lambda _: [])  # from Python 3.13 on
    return "".join(linecache.getlines(code.co_filename, namespace) or of_prompt(code))


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError):
            return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def _defined(file: str, statements: tuple[ast.stmt, ...], flags: int, imports: tuple[ast.stmt, ...]) -> Definition:
    try:
        return Definition(file, statements, flags, tuple(codes_in(_compiled((*imports, *statements), file, flags))))
    except SyntaxError:
        return Definition(file, statements, flags, ())


def _imports(module: ast.Module) -> tuple[ast.stmt, ...]:
    nodes = (node for node in in_scope(module.body) if isinstance(node, (ast.Import, ast.ImportFrom)))
    return tuple(node for node in nodes if getattr(node, "module", None) != "__future__")


def _compiled(statements: Iterable[ast.stmt], file: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        module = ast.Module(list(statements), [])
        return compile(module, file, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield some code and that of the functions in it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """List the lists of statements directly inside a statement."""
    parts = (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    return [getattr(node, name, []) for name in ("body", "orelse", "finalbody")] + [part.body for part in parts]


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield nodes and all in them, except what belongs to an inner function, class or comprehension's target."""
    for node in nodes:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, SCOPES):
            body = node.body if isinstance(node.body, list) else [node.body]
            children = [child for child in children if child not in body]
        yield from in_scope(
            child for child in children if not isinstance(node, ast.comprehension) or child is not node.target
        )


def jumps_out_of(statements: Iterable[ast.AST]) -> set[type]:
    """Return the kinds of statement by which some code can be left other than at its end, exceptions aside."""
    kinds: set[type] = set()
    for node in statements:
        if isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
            kinds |= (jumps_out_of(node.body) - {ast.Break, ast.Continue}) | jumps_out_of(node.orelse)
        elif isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            kinds.add(type(node))
        elif not isinstance(node, SCOPES):
            kinds |= jumps_out_of(statement for block in blocks_of(node) for statement in block)
    return kinds


def final_raise(statements: list[ast.stmt]) -> ast.Raise | None:
    """Return the `raise` in which a block ends, if it can end in no other way."""
    last = statements[-1] if statements else None
    return last if isinstance(last, ast.Raise) and not jumps_out_of(statements) else None
