"""Reads a function's control flow from its bytecode: where the statement around a branch begins and ends."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_RETURNS, _RAISES = ("RETURN_VALUE", "RETURN_CONST"), ("RAISE_VARARGS", "RERAISE")
_STORES = ("STORE_FAST", "STORE_FAST_STORE_FAST")
_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Statement(NamedTuple):
    """A stretch of code with one way in and one way out, at both of which all data is in variables."""

    code: CodeType
    start: int  # an offset in the bytecode
    end: int
    line: int  # of the start
    names: frozenset[str]  # the variables and attributes that it mentions
    live: frozenset[str]  # the variables that may be read after it


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opcode not in (*dis.haslocal, *dis.hasfree, *dis.hasname):
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


class Flow:
    """The ways through one function, exceptions aside. Get one from `flow_of`."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        bytecode: Any = dis.Bytecode(code)
        self._at: dict[int, dis.Instruction] = {each.offset: each for each in bytecode}
        self._handlers = bytecode.exception_entries
        self._following = dict(zip(self._at, list(self._at)[1:], strict=False))
        self._lines = {offset: line for offset, line in dis.findlinestarts(code) if line}

    def instruction(self, offset: int) -> dis.Instruction:
        """Return the instruction that a frame's `f_lasti` lies in."""
        return self._at[max(each for each in self._at if each <= offset)]

    def _successors(self, offset: int) -> list[int]:
        instruction = self._at[offset]
        if instruction.opname in (*_RETURNS, *_RAISES):
            return []
        target = [instruction.argval] if instruction.opcode in dis.hasjrel else []
        return target if instruction.opname in _ALWAYS_JUMPS else [self._following[offset], *target]

    def _reach(self, starts: Iterable[int], stop: Callable[[int], bool], by: Any = None) -> set[int]:
        """Return the offsets that can be reached from `starts`. Those for which `stop` holds are not entered."""
        found, pending = set(), list(starts)
        while pending:
            if (offset := pending.pop()) not in found and not stop(offset):
                found.add(offset)
                pending += (by or self._successors)(offset)
        return found

    def _returns_from(self, start: int, avoiding: int = -1) -> bool:
        return any(self._at[offset].opname in _RETURNS for offset in self._reach([start], avoiding.__eq__))

    def _is_with(self, handler: Any) -> bool:
        return self._at[self._following[handler.target]].opname == "WITH_EXCEPT_START"

    @functools.cached_property
    def _depths(self) -> dict[int, tuple[int, int]]:
        """Map each offset to the depth of the stack, and to how much of that the loops and `with` blocks hold."""
        found: dict[int, tuple[int, int]] = {}
        pending = [(0, 0, 0)]
        while pending:
            offset, depth, held = pending.pop()
            if offset in found:
                continue
            instruction = self._at[offset]
            blocks = (each.depth for each in self._handlers if each.start <= offset < each.end and self._is_with(each))
            held = min(max(held, *blocks, held), depth)
            held += instruction.opname == "FOR_ITER" and depth == held + 1
            found[offset] = depth, held
            for successor in self._successors(offset):
                jumps = successor == instruction.argval and instruction.opcode in dis.hasjrel
                pending.append(
                    (successor, depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps), held)
                )
        return found

    def statement_around(self, offset: int) -> Statement | None:
        """Return the smallest statement that holds an instruction, or None if its sides meet only by returning."""
        if self.code.co_flags & _SUSPENDS or not self.code.co_flags & inspect.CO_OPTIMIZED:
            return None
        offset = self.instruction(offset).offset
        edges = [each for each, (depth, held) in sorted(self._depths.items()) if depth == held and self._is_line(each)]
        ends = sorted(edges, key=lambda each: (each < offset, abs(each - offset)))
        for start in reversed([each for each in edges if each <= offset and each in self._lines]):
            depth = self._depths[start][0]
            for end in (each for each in ends if each != start and self._depths[each][0] == depth):
                inside = self._reach([start], end.__eq__)
                if offset in inside and self._is_closed(start, inside) and self._returns_from(end):
                    names = frozenset(name for each in inside for name in _names(self._at[each]))
                    return Statement(self.code, start, end, self._lines[start], names, self._live_at(end))
        return None

    def _is_line(self, offset: int) -> bool:
        return offset in self._lines or self._at[offset].opname == "FOR_ITER"

    def _is_closed(self, start: int, inside: set[int]) -> bool:
        """Return whether the code neither returns, nor starts again, nor touches the loops and blocks around it."""
        depth = self._depths[start][0]
        for offset in inside:
            name, (own, held) = self._at[offset].opname, self._depths[offset]
            if name in _RETURNS or start in self._successors(offset) or held < depth:
                return False
            if name == "FOR_ITER" and own == depth:
                return False
        return True

    def _live_at(self, offset: int) -> frozenset[str]:
        def by(each: int) -> list[int]:
            return self._successors(each) + [
                entry.target for entry in self._handlers if entry.start <= each < entry.end
            ]

        def is_live(name: str) -> bool:
            def overwrites(each: int) -> bool:
                return self._at[each].opname in _STORES and name in _names(self._at[each])

            mentions = (self._at[each] for each in self._reach([offset], overwrites, by))
            return any(each.opcode in dis.haslocal and name in _names(each) for each in mentions)

        code = self.code
        reads_all = not {"locals", "vars", "eval", "exec"}.isdisjoint(code.co_names)
        live = (name for name in code.co_varnames if reads_all or is_live(name))
        return frozenset((*live, *code.co_cellvars, *code.co_freevars))

    def _sides(self, offset: int) -> dict[bool, int]:
        """Return where the code goes on for each answer, if the instruction asks for the truth of a value."""
        instruction = self.instruction(offset)
        if instruction.opname in ("TO_BOOL", "COMPARE_OP"):  # from Python 3.13 on, these ask for the jump after them
            instruction = self._at[self._following[instruction.offset]]
            while instruction.opname == "EXTENDED_ARG":
                instruction = self._at[self._following[instruction.offset]]
        if not instruction.opname.startswith("POP_JUMP") or not instruction.opname.endswith(("TRUE", "FALSE")):
            return {}
        jumps_if = instruction.opname.endswith("TRUE")
        return {jumps_if: instruction.argval, not jumps_if: self._following[instruction.offset]}

    def raising_side(self, offset: int) -> tuple[bool, int] | None:
        """For a branch of which just one side can only raise, return that answer and the line of the `raise`."""
        stopping = [(answer, side) for answer, side in self._sides(offset).items() if not self._returns_from(side)]
        if len(stopping) != 1:
            return None
        raises = [each for each in self._reach([stopping[0][1]], lambda _: False) if self._at[each].opname in _RAISES]
        position = self._at[min(raises)].positions if raises else None
        return (stopping[0][0], position.lineno or 0) if position else None

    def ends_a_while_loop(self, offset: int) -> bool:
        """Return whether one side of a branch stays in a `while` loop, and the other leaves it."""

        def is_for(each: int) -> bool:
            return self._at[each].opname == "FOR_ITER"

        offset = self.instruction(offset).offset
        sides = [side for side in self._sides(offset).values() if self._returns_from(side)]
        return len({offset in self._reach([side], is_for) for side in sides}) == 2

    @functools.cached_property
    def may_catch(self) -> bool:
        """Whether the function has a `try`, or may suppress an exception."""
        begins = (each for each in self._handlers if self._at[each.target].opname == "PUSH_EXC_INFO")
        return "suppress" in self.code.co_names or not all(map(self._is_with, begins))

    def searched(self, offset: int) -> tuple[dis.Instruction, list[str]] | None:
        """For `x in a.b.c`, return the instruction that loads `a`, and the attributes. Otherwise return None."""
        if (instruction := self.instruction(offset)).opname != "CONTAINS_OP":
            return None
        attributes: list[str] = []
        for each in reversed([each for each in self._at.values() if each.offset < instruction.offset]):
            if instruction.is_jump_target or each.opname not in ("LOAD_ATTR", *_LOADS):
                return (each, attributes) if "LOAD_FAST" in each.opname and not instruction.is_jump_target else None
            if each.opname in _LOADS:
                return each, attributes
            instruction, attributes = each, [each.argval, *attributes]
        return None


flow_of = functools.lru_cache(maxsize=1024)(Flow)


@functools.lru_cache(maxsize=4096)
def statement_around(code: CodeType, offset: int) -> Statement | None:
    return flow_of(code).statement_around(offset)
