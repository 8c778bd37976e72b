"""Rewrites a function's syntax tree, so that what Python would do unseen calls us. Lines and columns stay as they were.

| The function has             | It gets                                                     |
| `f(x)`                       | `routed(f)(x)`                                              |
| `a is b`, `a in b`           | `is_same(a, b)`, `contains(a, b)`                           |
| `match x:`, `x.__class__`    | `match exact(x):`, `class_of(x)`                            |
| `assert t`, `if t: raise e`  | `assert guarded(t, ...)`, `if guarded(t, ...): raise e`     |
| a site                       | a loop around it; see `_LOOP`                               |
| a variable of a site         | `read(variable)`                                            |
"""

from __future__ import annotations

import ast
import functools
import linecache
import pickle
from collections.abc import Mapping
from types import CodeType
from typing import Any

from trainhlo.features.rewriting.sites import Site
from trainhlo.features.rewriting.source import Definition, codes_in, final_raise

_FORK = ".fork"  # which no source can spell
_LOOP = """
with OPEN as FORK:
    while True:
        if FORK.next_path():
            pass
        if FORK.is_joined:
            break
"""
_ASSIGNMENT = """
if FORK.has_value("{0}"):
    {0} = FORK.value_of("{0}")
else:
    {0} = None
    del {0}
"""


def rewritten(code: CodeType, definition: Definition, sites: frozenset[Site], helpers: Mapping[str, Any]) -> CodeType:
    """Return the code that stands in for `code`. It has the same free variables."""

    def namesakes(codes: Any) -> list[CodeType]:
        return [
            other
            for other in codes
            if (other.co_qualname, other.co_firstlineno) == (code.co_qualname, code.co_firstlineno)
        ]

    own_sites = frozenset(site for site in sites if site.file == definition.file)
    codes = _rewritten(definition, own_sites, tuple(helpers.items()))
    return namesakes(codes)[namesakes(definition.codes).index(code)]


@functools.lru_cache(maxsize=256)
def _rewritten(definition: Definition, sites: frozenset[Site], helpers: tuple[tuple[str, Any], ...]) -> list[CodeType]:
    rewriter = _Rewriter(definition.file, sites, dict(helpers))
    statements = [rewriter.visit(node) for node in pickle.loads(pickle.dumps(definition.statements))]
    module = definition.compiled(map(ast.fix_missing_locations, statements))
    return list(codes_in(_with_objects(module, rewriter.objects)))


def _with_objects(code: CodeType, objects: dict[str, Any]) -> CodeType:
    """Put objects among a code's constants, so that it needs no name in any namespace."""
    constants = (
        _with_objects(constant, objects)
        if isinstance(constant, CodeType)
        else objects.get(constant, constant)
        if type(constant) is str
        else constant
        for constant in code.co_consts
    )
    return code.replace(co_consts=tuple(constants))


class _Rewriter(ast.NodeTransformer):
    """`objects` maps the strings that it has written in their place."""

    def __init__(self, file: str, sites: frozenset[Site], helpers: dict[str, Any]) -> None:
        self._file, self._helpers = file, helpers
        self._sites = {(site.start, site.is_rest_of_block): site for site in sites}
        self._variables = {name for site in sites for name in site.variables}
        self._raised: dict[int, str] = {}
        self.objects: dict[str, Any] = {}

    def _object(self, value: Any) -> ast.expr:
        self.objects[text := f"<trainhlo {id(value)}>"] = value
        return ast.Constant(text)

    def _call(self, helper: str, at: ast.AST, *args: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(self._object(self._helpers[helper]), list(args), []), at)

    def generic_visit(self, node: Any) -> Any:
        for name, value in ast.iter_fields(node):
            if name in ("annotation", "returns", "pattern", "type_params"):
                continue
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, name, self._block(value))
            elif isinstance(value, list):
                setattr(node, name, [self.visit(item) if isinstance(item, ast.AST) else item for item in value])
            elif isinstance(value, ast.AST):
                setattr(node, name, self.visit(value))
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        guards = [raising_side(node, statements[index + 1 :]) for index, node in enumerate(statements)]
        self._raised |= {id(guard[1]): _raised_name(guard[1]) for guard in guards if guard}  # before it is rewritten
        block: list[ast.stmt] = []
        for node, guard in zip(reversed(statements), reversed(guards), strict=True):
            start, new = (node.lineno, node.col_offset), [self.visit(node)]
            if guard:
                text = linecache.getline(self._file, guard[1].lineno).strip() or "it raises"
                new[0].test = self._guarded(new[0].test, guard[0], text, guard[1])
            if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) in self._variables:
                value = self._call("read", node, ast.Name(node.target.id, ast.Load()))  # type: ignore[union-attr]
                new.insert(0, ast.copy_location(ast.Assign([node.target], value), node))
            block = self._looped(new, (start, False)) + block
            block = self._looped(block, (start, True))
        return block

    def _looped(self, statements: list[ast.stmt], key: Any) -> list[ast.stmt]:
        if (site := self._sites.get(key)) is None:
            return statements
        wrapper: Any = ast.parse(_LOOP).body[0]
        loop = wrapper.body[0]
        loop.body[0].body += [ast.parse(_ASSIGNMENT.format(name)).body[0] for name in site.variables]
        wrapper.items[0].context_expr = self._call("fork", wrapper, self._object(site))
        for node in ast.walk(wrapper):
            ast.copy_location(node, statements[0])
            if isinstance(node, ast.Name) and node.id == "FORK":
                node.id = f"{_FORK}{site.start[0]}.{site.start[1]}.{site.is_rest_of_block}"
        loop.body += statements
        return [wrapper]

    def _guarded(self, test: ast.expr, raises_if: bool, text: str, stop: ast.stmt) -> ast.expr:
        """Wrap each part of a test of which one answer leads straight to the `raise`."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._guarded(test.operand, not raises_if, text, stop)
        elif isinstance(test, ast.BoolOp):
            first = 0 if isinstance(test.op, ast.Or) is raises_if else -1
            test.values[first:] = [self._guarded(part, raises_if, text, stop) for part in test.values[first:]]
        else:
            how = ast.Constant(raises_if), ast.Constant(text), ast.Constant(self._raised[id(stop)])
            return self._call("guarded", test, test, *how)
        return test

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        self.generic_visit(node)
        node.func = self._call("routed", function, node.func)
        if isinstance(function, ast.Attribute) and function.end_lineno not in (None, node.lineno):
            node.lineno, node.col_offset = function.end_lineno, 0  # type: ignore[assignment]  # as Python does for a method
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if node.ops[1:] and any(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
            node.left, *node.comparators = (
                self._call("exact", operand, operand) for operand in (node.left, *node.comparators)
            )
        helper = _COMPARISONS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        is_with_none = isinstance(other := node.comparators[0], ast.Constant) and other.value is None
        return self._call(helper, node, node.left, other) if helper and not is_with_none else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        is_class = node.attr == "__class__" and isinstance(node.ctx, ast.Load)
        return self._call("class_of", node, node.value) if is_class else node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        self.generic_visit(node)
        node.subject = self._call("exact", node.subject, node.subject)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._call("read", node, node) if node.id in self._variables and isinstance(node.ctx, ast.Load) else node


_COMPARISONS: dict[type, str] = {ast.Is: "is_same", ast.IsNot: "is_other", ast.In: "contains", ast.NotIn: "lacks"}


def _raised_name(statement: ast.stmt) -> str:
    """Return the source of the class that an `assert` or a `raise` raises, such as `errors.Diverged`."""
    if not isinstance(statement, ast.Raise):
        return "AssertionError"
    raised = statement.exc.func if isinstance(statement.exc, ast.Call) else statement.exc
    return ast.unparse(raised) if raised else ""


def raising_side(node: ast.stmt, following: list[ast.stmt]) -> tuple[bool, ast.stmt] | None:
    """For a statement of which just one side can only raise, return that answer of its test, and the `raise`."""
    if isinstance(node, ast.Assert):
        return False, node
    if not isinstance(node, ast.If):
        return None
    otherwise = node.orelse + following if isinstance(node.body[-1], ast.Return) else node.orelse
    if_true, if_false = final_raise(node.body), final_raise(otherwise)
    return (bool(if_true), statement) if (statement := if_true or if_false) and not (if_true and if_false) else None
