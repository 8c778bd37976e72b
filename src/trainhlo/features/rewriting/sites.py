"""Chooses the statement that is to be run once for each side of a branch. It has one way in and one way out."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

from trainhlo.features.rewriting.source import Definition, first_line, in_scope, jumps_out_of

_LOOPS = (ast.For, ast.While)
_STAYS_IN_PLACE = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)


@dataclass(frozen=True)
class Site:
    """A statement or, where `continue` may skip it, the rest of a loop's body.

    Attributes:
        variables: The variables of its function that it mentions, and that it may thus have to set.
        shared: Those of them that are `nonlocal`.
        names: All its names, and its function's first parameter.
        mentions: A function that has its names and attributes, through which a walk finds the globals that it uses.
    """

    file: str
    start: tuple[int, int]
    is_rest_of_block: bool
    variables: tuple[str, ...] = field(compare=False)
    shared: frozenset[str] = field(compare=False)
    names: tuple[str, ...] = field(compare=False)
    mentions: CodeType = field(compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.start[0]}"


def sites_around(definition: Definition, chain: list[ast.stmt]) -> Iterator[Site]:
    """Yield the smallest site around a branch, and then each `try` or `with`, which may catch what leaves that one."""
    is_first = True
    for parent, node in reversed(list(itertools.pairwise(chain))):
        is_elif = isinstance(parent, ast.If) and parent.orelse == [node] and parent.col_offset == node.col_offset
        if is_elif or not (is_first or isinstance(node, (ast.Try, ast.With))):
            continue
        statements = [node]
        if jumps_out_of(statements) and isinstance(parent, _LOOPS) and node in parent.body:
            statements = parent.body[parent.body.index(node) :]
            is_rest, is_closed = True, jumps_out_of(statements) == {ast.Continue}
        else:
            is_rest, is_closed = False, not jumps_out_of(statements)
        if is_closed and (site := _site(definition, chain[0], tuple(statements), is_rest)):
            is_first = False
            yield site


def ends_a_while_loop(chain: list[ast.stmt]) -> bool:
    """Return whether a branch decides if a `while` loop goes on."""
    loop = next((node for node in reversed(chain) if isinstance(node, _LOOPS)), None)
    is_inside = isinstance(loop, ast.While) and not any(node in loop.orelse for node in chain)
    return is_inside and (chain[-1] is loop or bool(jumps_out_of(chain[-1:]) - {ast.Continue}))


@functools.lru_cache(maxsize=1024)
def _site(definition: Definition, function: ast.stmt, statements: tuple[ast.stmt, ...], is_rest: bool) -> Site | None:
    assert isinstance(function, ast.FunctionDef)
    everything = [node for statement in statements for node in ast.walk(statement)]
    names = dict.fromkeys([*(node.id for node in everything if isinstance(node, ast.Name)), *_bound(statements)])
    is_mangled = any(name.startswith("__") and not name.endswith("__") for name in names)
    if is_mangled or any(isinstance(node, _STAYS_IN_PLACE) for node in in_scope(statements)):
        return None
    declared = {
        kind: {name for node in in_scope(function.body) if isinstance(node, kind) for name in node.names}
        for kind in (ast.Global, ast.Nonlocal)
    }
    parameters = [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
    local_names = {*parameters, *_bound(function.body)} - declared[ast.Global]
    attributes = dict.fromkeys(f"_.{node.attr}" for node in everything if isinstance(node, ast.Attribute))
    mentions = eval(
        f"lambda _: [{', '.join([*(name for name in names if name not in local_names), *attributes])}]"
    ).__code__
    return Site(
        definition.file,
        (statements[0].lineno, statements[0].col_offset),
        is_rest,
        tuple(name for name in names if name in local_names),
        frozenset(declared[ast.Nonlocal]),
        (*names, *parameters[:1]),  # `super()` uses that one
        mentions.replace(co_filename=definition.file, co_firstlineno=first_line(function)),
    )


def _bound(statements: Iterable[ast.stmt]) -> Iterator[str]:
    """Yield the names that some statements give a value, or delete."""
    for node in in_scope(statements):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):  # a def, an `as`, or a pattern
            yield name
