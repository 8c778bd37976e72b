"""Learns which of the things that a step can reach it really uses, from the names in the code that it runs.

That tells the step's changes from those of another thread, spares the walk through data that the step never looks at,
and says which Python values the program has frozen.
"""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from trainhlo import interrupts
from trainhlo.aten.source import Line, is_ours, written_by
from trainhlo.objects.files import FileGuard
from trainhlo.objects.links import Link, Via

T = TypeVar("T")

THREAD_WAY_OUT = "Do that work on the step's own thread, or in your loop: tracing sees only the thread that calls it."
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_WATCHED_CALLS = 2  # enough to list the constants, which is all that a step without bulky data or company needs
_ANY_CLASS = ""
# Tracing switches PyTorch's settings for the whole process, so exports take turns.
_ONE_AT_A_TIME = threading.RLock()


class _Mentions(NamedTuple):
    """The names in one function. An attribute comes with the class that has it, where it is one of `self`."""

    read: frozenset[tuple[str, str]]  # as a value, and not as a method
    touched: frozenset[tuple[str, str]]
    strings: frozenset[str]
    names: frozenset[str]
    computes_names: bool  # as in `getattr(self, name)`
    singles_out_bools: bool = False  # as in `done is True`


@functools.lru_cache(maxsize=8192)
def _mentions(code: types.CodeType, file: str, qualified_name: str) -> _Mentions:
    """Read a function's bytecode. Equal code can stand in several places, so these are part of the cache's key."""
    author, cls = written_by(file), qualified_name.rpartition(".")[0]
    is_method = code.co_varnames[:1] == ("self",) and cls and not cls.endswith("<locals>")
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read, touched, computes_names = set(), set(), False
    for index, (previous, each) in enumerate(itertools.pairwise(instructions), 1):
        if each.opname.endswith(("_ATTR", "_METHOD")) and isinstance(each.argval, str):
            holder = previous.argval[-1:] if isinstance(previous.argval, tuple) else (previous.argval,)
            on_self = is_method and holder == ("self",) and previous.opname != "LOAD_ATTR" and not each.is_jump_target
            mention = (cls if on_self or (is_method and author == "framework") else _ANY_CLASS, each.argval)
            if on_self or author != "framework" or each.opname == "STORE_ATTR":
                touched.add(mention)
                if each.opname == "LOAD_ATTR" and "NULL" not in each.argrepr:
                    read.add(mention)
        if author == "user" and each.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            name = next((later for later in instructions[index + 2 :] if later.opname != "LOAD_ATTR"), each)
            computes_names |= each.argval in ("getattr", "setattr") and name.opname != "LOAD_CONST"
            computes_names |= each.argval in ("vars", "__dict__", "asdict", "astuple", "attrgetter")
    constants = (each if isinstance(each, (tuple, frozenset)) else (each,) for each in code.co_consts)
    strings = frozenset(each for each in itertools.chain.from_iterable(constants) if isinstance(each, str))
    if author == "framework":
        return _Mentions(frozenset(read), frozenset(touched), strings, frozenset(), False)
    by_string = {(_ANY_CLASS, each) for each in strings} if {"getattr", "setattr"} & set(code.co_names) else set()
    pairs = itertools.pairwise(instructions)
    by_identity = author == "user" and any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in pairs)
    read, touched = read | by_string, touched | by_string
    return _Mentions(
        frozenset(read), frozenset(touched), strings, frozenset(code.co_names), computes_names, by_identity
    )


class _StartAgain(BaseException):
    """The step is about to use something that no snapshot has kept."""


class Usage:
    """What one export has learnt of the code that its step runs."""

    def __init__(self) -> None:
        others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        self.has_company = bool(others)  # whether other threads are alive
        running = (frame.f_code for top in others for frame, _ in traceback.walk_stack(top))
        users = (code for code in running if written_by(code.co_filename) != "framework")
        self.names_of_others = {name for code in users for name in (*code.co_names, *code.co_freevars)}
        self.handed_over_at: tuple[Line, ...] | None = None  # where the step gives work to another thread
        self.files = FileGuard()
        self.strings: set[str] = set()
        self._codes: dict[int, types.CodeType] = {}
        self._read: set[tuple[str, str]] = set()
        self._touched: set[tuple[str, str]] = set()
        self._names: set[str] = set()
        self._computes_names = False
        self.singles_out_bools = False  # whether the user's code could tell a traced number from True and False
        self.watches_every_call = False  # needed once calls take different paths
        self._begin()

    def _begin(self) -> None:
        self._set_aside: dict[tuple[int, str], tuple[Any, Link]] = {}
        self._generator_links = [(torch, Link(Via.ATTRIBUTE, "default_generator", None))]
        self._calls, self._must_start_again = 0, False

    def run(self, work: Callable[[], T]) -> T:
        """Return `work()`, which is started again whenever the step turns out to use what was set aside."""
        with _ONE_AT_A_TIME, self.files.on_duty():
            while True:
                self._begin()
                with contextlib.suppress(_StartAgain):
                    # In a copy, since a context variable that the step has set cannot be unset.
                    return contextvars.copy_context().run(interrupts.safely_interruptible, work, _is_users)

    def set_aside(self, holder: Any, link: Link) -> bool:
        """Return whether a walk may leave out a link, which it may until the step is about to use it."""
        if self.touches(holder, link):
            return False
        self._set_aside[id(holder), link.label] = (holder, link)
        return True

    def note_generator(self, holder: Any, link: Link) -> None:
        """Take note that PyTorch's global generator itself can be reached through this link."""
        self._generator_links.append((holder, link))

    def spares_generator(self) -> bool:
        """Return whether PyTorch's global generator is left to other threads, as it is unless the step names it."""
        return self.has_company and all(self.set_aside(*each) for each in self._generator_links)

    def names(self, name: str) -> bool:
        """Return whether the step's code, PyTorch aside, has a global or an attribute of this name."""
        return name in self._names

    def touches(self, holder: Any, link: Link) -> bool:
        """Return whether the step, or tracing itself, may have followed or changed a link."""
        is_structure = isinstance(holder, torch.nn.Module) and (
            link.label in MODULE_INTERNALS or isinstance(link.value, torch.Tensor)
        )
        return is_structure or isinstance(holder, torch.optim.Optimizer) or self._follows(holder, link, self._touched)

    def reads(self, holder: Any, link: Link) -> bool:
        """Return whether the step may have read the plain value at the end of a link."""
        return self._follows(holder, link, self._read)

    def _follows(self, holder: Any, link: Link, mentions: set[tuple[str, str]]) -> bool:
        if link.via is not Via.ATTRIBUTE:
            return not isinstance(holder, types.FunctionType) or id(holder.__code__) in self._codes
        if self._computes_names or isinstance(link.value, (types.FunctionType, torch.nn.Module)):
            return True  # what those hold counts only if their own code has run
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        if isinstance(holder, type):  # a subclass's methods read its attributes too
            classes += tuple(_subclasses(holder))
        return any((cls, link.label) in mentions for cls in (_ANY_CLASS, *(each.__qualname__ for each in classes)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Take note of each function that this thread runs inside the block, which is one call of the step."""
        interrupts.check()
        self._calls += 1
        is_needed = self._calls <= _WATCHED_CALLS or self.watches_every_call or self.has_company or self._set_aside
        try:
            with calls_reported(self._note) if is_needed else contextlib.nullcontext():
                yield
        finally:
            if self._must_start_again:  # also if the step has caught the first one
                raise _StartAgain

    def _note(self, frame: types.FrameType) -> None:
        if id(code := frame.f_code) in self._codes:
            return
        self._codes[id(code)] = code
        if is_ours(code.co_filename):
            return
        found = _mentions(code, code.co_filename, code.co_qualname)
        self._read |= found.read
        self._touched |= found.touched
        self._names |= found.names
        self.strings |= found.strings
        self._computes_names |= found.computes_names
        self.singles_out_bools |= found.singles_out_bools
        if not self._must_start_again and any(self.touches(*each) for each in self._set_aside.values()):
            self._must_start_again = True
            raise _StartAgain


def _is_users(file: str) -> bool:
    return written_by(file) == "user"


def _subclasses(cls: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(cls):
        yield from (each, *_subclasses(each))


@contextlib.contextmanager
def calls_reported(report: Callable[[types.FrameType], Any]) -> Iterator[None]:
    """Call `report` before each Python function that this thread runs. It may return a trace function for that frame.

    A debugger goes on working in the other frames.
    """
    debugger = sys.gettrace()

    def on_call(frame: types.FrameType, event: Any, argument: Any) -> Any:
        if (own := report(frame)) or debugger is None:
            return own
        local = debugger(frame, event, argument)
        sys.settrace(on_call)  # coverage.py's tracer has just put itself back
        return local

    with trace_function(on_call):
        yield


@contextlib.contextmanager
def trace_function(function: Callable[..., Any] | None) -> Iterator[None]:
    """Give this thread another trace function, or none, inside the block."""
    earlier = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(earlier)
