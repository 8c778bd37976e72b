"""Decides which functions are rewritten, and swaps their code in for each traced call.

A function is rewritten once Python has asked in it for a traced value, or if it could tell one from a real value and
runs while such values are about. `syntax.py` has the rewrite, which calls the `_HELPERS` below.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.source import Line, calling_frame, is_ours, is_torchs, note, step_frames, written_by
from trainhlo.capture.feature import Feature
from trainhlo.capture.numbers import Number
from trainhlo.capture.session import Session
from trainhlo.features.rewriting import stand_ins, syntax, without_source
from trainhlo.features.rewriting.joined import JoinedTensors
from trainhlo.features.rewriting.sites import Site
from trainhlo.features.rewriting.source import Definition, codes_in, definition_of
from trainhlo.features.rewriting.stand_ins import StandIns
from trainhlo.objects.calls import Listener, is_importing
from trainhlo.objects.contents import names_in

_ASK_ABOUT_TYPES = (type, hasattr, isinstance, torch.is_tensor)


class _About(enum.Enum):
    """A kind of value that Python could tell from a real one."""

    NUMBER = enum.auto()
    FLAG = enum.auto()
    JOINED = enum.auto()  # a tensor that is one of two
    MIXED = enum.auto()  # its type depends on the path or on the call


def _kind_of(is_flag: bool, is_mixed: bool) -> _About:
    return _About.MIXED if is_mixed else _About.FLAG if is_flag else _About.NUMBER


@dataclass
class _Wanted:
    """The functions that earlier attempts have asked for, by the id of their code."""

    with_source: dict[int, tuple[CodeType, Definition]] = field(default_factory=dict)
    without_source: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)


class Rewriting(Feature, Listener):
    """The rewritten functions of one attempt. `features/branches/` sets `sites`, `fork` and `read`."""

    def __init__(self, session: Session) -> None:
        self._step, self._tracer = session.step, session.tracer
        self._wanted = session.step.attempts.memory(_Wanted)
        self.joined = JoinedTensors(
            session, lambda may_be_number: self._note(_About.MIXED if may_be_number else _About.JOINED)
        )
        self.stand_ins = StandIns(self.joined)
        self.sites: frozenset[Site] = frozenset()
        self.fork: Callable[[Site], Any] = _RunOnce
        self.read: Callable[[Any], Any] = lambda value: value
        self._definitions: dict[int, Definition] = {}  # of the rewritten code, by its id
        self._has_run: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._new: list[str] = []  # the names of the functions that this attempt has added

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        numbers = [variable for variable in self._step.variables.values() if variable.is_number]
        self._about = {_kind_of(variable.meta.dtype is torch.bool, bool(variable.number_types)) for variable in numbers}
        with contextlib.ExitStack() as stack:
            stack.callback(self.stop_if_any_is_new)  # only now, so that one attempt finds all
            stack.callback(setattr, _active, "rewriting", _active.rewriting)
            _active.rewriting = self
            for function, original, code in self._swaps:
                stack.callback(setattr, function, "__code__", original)
                function.__code__ = code
            for code, namespace in list(self._wanted.without_source.values()):
                stack.enter_context(without_source.shadowed(code, namespace, _routed))
            stack.enter_context(self._step.calls.listening(self))
            yield

    @functools.cached_property
    def _swaps(self) -> list[tuple[FunctionType, CodeType, CodeType]]:
        wanted, swaps = self._wanted.with_source, []
        if not wanted:
            return []
        gc.unfreeze()  # or the search would miss every function from before a `gc.freeze()`
        for function in gc.get_referrers(*(code for code, _ in wanted.values())):
            if type(function) is FunctionType and id(function.__code__) in wanted:
                original, definition = wanted[id(function.__code__)]
                swaps.append((function, original, code := syntax.rewritten(original, definition, self.sites, _HELPERS)))
                self._definitions |= dict.fromkeys(map(id, codes_in(code)), definition)
        return swaps

    def definition_of(self, frame: FrameType) -> Definition | None:
        return self._definitions.get(id(frame.f_code)) or definition_of(frame.f_code, frame.f_globals)

    def is_rewritten(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self._definitions

    def want(self, frame: FrameType) -> None:
        """Have a frame's function rewritten from the next attempt on, and those that define it anew in each call."""
        code, wanted = frame.f_code, self._wanted
        if self.is_rewritten(frame) or id(code) in wanted.with_source or id(code) in wanted.without_source:
            return
        outer = (pair for pair in self._has_run.values() if any(inner is code for inner in codes_in(pair[0])))
        for function_code, namespace in ((code, frame.f_globals), *outer):
            if definition := definition_of(function_code, namespace):
                wanted.with_source[id(function_code)] = function_code, definition
            else:
                wanted.without_source[id(function_code)] = function_code, namespace
        self._new.append(code.co_qualname)

    def stop_if_any_is_new(self) -> None:
        if self._new:
            self._step.attempts.trace_again(f"{', '.join(self._new[:3])} must be rewritten for traced values")

    def before_value(self) -> None:
        if frame := next(rewritable_frames(), None):
            self.want(frame)
            self.stop_if_any_is_new()

    def after_number(self, number: Any) -> None:
        if not self._tracer.position.optimizer_depth:  # whose own functions are looked at anyway
            self._note(_kind_of(number.dtype is torch.bool, len(number.types) > 1))

    def _note(self, kind: _About) -> None:
        """Take note that such values are about, and look at the functions again."""
        if kind not in self._about:
            self._about.add(kind)
            self._step.calls.count_all_as_new()
            for frame in step_frames():
                self.on_new_function(frame)

    def on_new_function(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_ours(code.co_filename) or self.is_rewritten(frame) or not code.co_flags & inspect.CO_OPTIMIZED:
            return
        self._has_run[id(code)] = code, frame.f_globals
        if "param_groups" in code.co_names and written_by(code.co_filename) != "framework":
            self._note(_About.NUMBER)  # the hyper-parameters
        is_exposed = self._about or self._tracer.position.optimizer_depth
        if not is_exposed or written_by(code.co_filename) == "framework" or is_importing(frame):
            return
        # A number of one type can be told from a real one in few ways, so `return loss.item()` needs no new attempt.
        may_tell = bool(self._about - {_About.NUMBER}) or _tests_identity(code)
        if _can_reach(frame, _ASK_ABOUT_TYPES if may_tell else _ASK_ABOUT_TYPES[:2]) or (
            may_tell and definition_of(code, frame.f_globals)
        ):
            self.want(frame)
        question = without_source.asks_unseen(code, _About.FLAG in self._about, _About.MIXED in self._about)
        if question and not definition_of(code, frame.f_globals):
            note(
                f"{code.co_qualname} has {question}, and without its source that cannot be answered for a traced value",
                "Define the function in a file, and import it.",
                [Line(code.co_filename, frame.f_lineno, code.co_name)],
            )

    def guarded(self, test: Any, raises_if: bool, text: str, raised_name: str) -> Any:
        """Make a check of a test of which one answer leads straight to a `raise`, so that this side need not run."""
        tracer = self._tracer
        is_tensor = (
            isinstance(test, torch_private.FakeTensor) and test.numel() == 1 and not torch_private.is_wrapped(test)
        )
        if not is_tensor and not (type(test) is Number and test.known is None):
            return test
        node = tracer.node(test) if is_tensor else test.node
        condition = tracer.position.located_graph().truth(node)
        is_open = not tracer.assumptions.is_fixed(node) and tracer.paths.answer_so_far(condition) is None
        errors = _classes_named(raised_name)
        if not is_open or tracer.checks.may_be_caught(errors or (BaseException,)):
            return test
        if not errors and self._step.follows_loop:  # the loop may catch it, so that side must run to show its class
            return test
        fails = condition if raises_if else tracer.graph.negation(condition)
        tracer.checks.add(fails, f"the step stops here ({text})", errors)
        return not raises_if


def _classes_named(dotted_name: str) -> tuple[type[BaseException], ...]:
    """Return the class of exceptions that has this name where the step now is, or nothing."""
    first, *attributes = dotted_name.split(".")
    frame: Any = calling_frame()
    value = collections.ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins).get(first)
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return (value,) if isinstance(value, type) and issubclass(value, BaseException) else ()


def rewritable_frames() -> Iterator[FrameType]:
    """Yield the step's frames from the inside out, except ours, Python's own, and those below the dispatch mode."""
    frames = list(step_frames())
    below = max((i for i, frame in enumerate(frames) if frame.f_code.co_name == "__torch_dispatch__"), default=-1)
    for frame in frames[below + 1 :]:
        file = frame.f_code.co_filename
        if written_by(file) != "framework" or (is_torchs(file) and not torch_private.is_plumbing(frame)):
            yield frame


@functools.lru_cache(maxsize=4096)
def _tests_identity(code: CodeType) -> bool:
    return any(op.opname == "IS_OP" or op.opname.startswith("MATCH_") for op in dis.get_instructions(code))


def _can_reach(frame: FrameType, functions: tuple[Any, ...]) -> bool:
    """Return whether a frame has one of some functions as a variable, or names it as an attribute."""
    global_names, names = names_in(frame.f_code)
    values = [
        *(frame.f_globals.get(name, frame.f_builtins.get(name)) for name in global_names),
        *frame.f_locals.values(),
    ]
    is_attribute = any(function.__name__ in names and function.__module__ != "builtins" for function in functions)
    return is_attribute or not set(map(id, functions)).isdisjoint(map(id, values))


class _Active(threading.local):
    """On any other thread, and after the export, rewritten code does just what its source says."""

    rewriting: Rewriting | None = None


class _RunOnce(contextlib.nullcontext[Any]):
    """Passes for the fork of a site, and lets it run once."""

    def __init__(self, _: Site) -> None:
        super().__init__(self)
        self.is_joined: bool | None = None

    def next_path(self) -> bool:
        self.is_joined = self.is_joined is not None
        return False


_active = _Active()


def _routed(function: Any) -> Any:
    return _active.rewriting.stand_ins.of(function) if _active.rewriting else function


_HELPERS: dict[str, Callable[..., Any]] = {
    "routed": _routed,
    "is_same": lambda a, b: _active.rewriting.stand_ins.is_same(a, b) if _active.rewriting else a is b,
    "is_other": lambda a, b: _active.rewriting.stand_ins.is_other(a, b) if _active.rewriting else a is not b,
    "contains": stand_ins.contains,
    "lacks": lambda item, container: not stand_ins.contains(item, container),
    "exact": lambda value: _active.rewriting.stand_ins.exact(value) if _active.rewriting else value,
    "class_of": lambda value: _active.rewriting.stand_ins.class_of(value) if _active.rewriting else value.__class__,
    "guarded": lambda test, *how: _active.rewriting.guarded(test, *how) if _active.rewriting else test,
    "fork": lambda site: _active.rewriting.fork(site) if _active.rewriting else _RunOnce(site),
    "read": lambda value: _active.rewriting.read(value) if _active.rewriting else value,
}
