"""Learns which of the things that a step can reach it may use, from the names in the code that it runs.

That tells the step's changes from those of another thread, spares the walk through data that the step never looks at,
and says which Python values the program has frozen. Code that computes a name counts as using every attribute.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
import threading
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from trainhlo.aten.source import Line, is_ours, written_by
from trainhlo.objects.attempts import Attempts
from trainhlo.objects.calls import Listener
from trainhlo.objects.place import Place, Via, instance_dict
from trainhlo.objects.summaries import is_plain

THREAD_WAY_OUT = "Do that work on the step's own thread, or in your loop: tracing sees only the thread that calls it."
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_ANY = "*"  # class or attribute
_BY_NAME, _ALL_AT_ONCE = ("getattr", "setattr"), ("vars", "__dict__", "asdict", "astuple", "attrgetter")


class _Mentions(NamedTuple):
    """The names in one function. An attribute comes with the class that has it, where it is one of `self`."""

    read: frozenset[tuple[str, str]]  # as a value, and not as a method
    touched: frozenset[tuple[str, str]]
    stored: frozenset[tuple[str, str]]
    strings: frozenset[str]
    names: frozenset[str]


@functools.lru_cache(maxsize=8192)
def _mentions(code: types.CodeType, is_framework: bool, qualified_name: str) -> _Mentions:
    """Read a function's names. Equal code can stand in several places, so the others are part of the cache's key."""
    cls = qualified_name.rpartition(".")[0]
    is_method = code.co_varnames[:1] == ("self",) and cls and not cls.endswith("<locals>")
    instructions = [
        current for current in dis.get_instructions(code) if current.opname not in ("EXTENDED_ARG", "PUSH_NULL")
    ]

    def is_self(load: dis.Instruction, following: dis.Instruction) -> bool:
        names = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        return (
            bool(is_method) and names[-1:] == ("self",) and load.opname != "LOAD_ATTR" and not following.is_jump_target
        )

    read, touched, stored = set(), set(), set()
    for index, (previous, current) in enumerate(itertools.pairwise(instructions), 1):
        if current.opname.endswith(("_ATTR", "_METHOD")) and isinstance(current.argval, str):
            on_self = is_self(previous, current)
            mention = (cls if on_self or (is_method and is_framework) else _ANY, current.argval)
            if on_self or not is_framework or current.opname == "STORE_ATTR":
                touched.add(mention)
                if current.opname == "LOAD_ATTR" and "NULL" not in current.argrepr:
                    read.add(mention)
                elif current.opname in ("STORE_ATTR", "DELETE_ATTR"):
                    stored.add(mention)
        if (
            not is_framework
            and current.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
            and current.argval in _BY_NAME + _ALL_AT_ONCE
        ):
            subject, *rest = instructions[index - 1 :: 2] if current.argval == "__dict__" else instructions[index + 1 :]
            name = next((later for later in rest if later.opname != "LOAD_ATTR"), current)
            if current.argval in _ALL_AT_ONCE or name.opname != "LOAD_CONST":
                names = subject.argval if isinstance(subject.argval, tuple) else (subject.argval,)
                is_own = is_method and names[:1] == ("self",) and (current.argval == "__dict__" or name is rest[0])
                read.add((cls if is_own else _ANY, _ANY))
    constants = (constant if isinstance(constant, (tuple, frozenset)) else (constant,) for constant in code.co_consts)
    strings = frozenset(item for item in itertools.chain.from_iterable(constants) if isinstance(item, str))
    if not is_framework and not set(_BY_NAME).isdisjoint(code.co_names):
        read |= {(_ANY, string) for string in strings - {_ANY}}
    if not is_framework and any(current.opname == "MATCH_CLASS" for current in instructions):
        read.add((_ANY, _ANY))
    if not is_framework and "format" in code.co_names:  # as in "{0.scale}"
        read |= {(_ANY, name) for string in strings if "{" in string for name in re.findall(r"\.(\w+)", string)}
    return _Mentions(
        frozenset(read),
        frozenset(touched | read),
        frozenset(stored),
        strings,
        frozenset(() if is_framework else code.co_names),
    )


@functools.lru_cache(maxsize=8192)
def _source(code: types.CodeType) -> str:
    """Return what a function does, as text that is the same in every process. Inner functions have their own."""
    constants = (x for x in code.co_consts if is_plain(x) or type(x) in (tuple, frozenset))
    return repr((code.co_code, code.co_names, [sorted(map(repr, x)) if type(x) is frozenset else x for x in constants]))


def other_threads() -> dict[int, types.FrameType]:
    """Return the frame that each other thread is in."""
    return {thread: frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()}


class Usage(Listener):
    """What one export has learnt of the code that its step runs."""

    builtin_names = ("getattr", "vars")

    def __init__(self, attempts: Attempts) -> None:
        tops = other_threads().values()
        running = (frame.f_code for top in tops for frame, _ in traceback.walk_stack(top))
        theirs = (code for code in running if written_by(code.co_filename) != "framework")
        self.has_other_threads = bool(tops)
        self.names_of_other_threads = {name for code in theirs for name in (*code.co_names, *code.co_freevars)}
        self.handed_over_at: tuple[Line, ...] | None = None  # where the step gives work to another thread
        self.strings: set[str] = set()
        self.sources: set[str] = set()  # of the functions that have run, PyTorch's and Python's aside
        self._attempts = attempts
        self._has_run: set[tuple[str, int]] = set()
        self._read: set[tuple[str, str]] = set()
        self._touched: set[tuple[str, str]] = set()
        self._names: set[str] = set()
        self._computing_names: set[tuple[str, int]] = set()  # the installed functions that may read any attribute
        self.function_names: set[str] = set()  # of those
        self._shown: set[type] = set()  # the types of what they have had at hand
        self._named: set[tuple[str, str]] = set()  # `_touched`, without those functions' claim to every attribute
        self._named_values: set[tuple[str, str]] = set()  # and without what is only called
        self._all_names: set[str] = set()  # PyTorch's too
        self._users_names: set[str] = set()
        self._called: set[str] = set()
        self.forget_places()
        self.is_walk_outdated = True  # whether the step can reach more than the walks so far have found

    def forget_places(self) -> None:
        self.skipped: dict[tuple[int, str], Place] = {}
        self._generator_places = [Place(Place.root("torch", torch), Via.ATTRIBUTE, "default_generator", None)]
        self.is_walk_outdated = False

    def walk_again(self, reason: str) -> None:
        """End the attempt, and have the next one look for the step's objects anew."""
        self.is_walk_outdated = True
        self._attempts.trace_again(reason)

    def skip(self, place: Place) -> bool:
        """Return whether a walk may leave out a place, which it may until the step is about to use it."""
        if self.touches(place):
            return False
        self.skipped[id(place.holder), place.label] = place
        return True

    def note_generator(self, place: Place) -> None:
        """Take note that PyTorch's global generator itself can be reached through this place."""
        self._generator_places.append(place)

    def spares_generator(self) -> bool:
        """Return whether PyTorch's global generator is left to other threads, as it is unless the step names it."""
        return self.has_other_threads and all(map(self.skip, self._generator_places))

    def names(self, name: str) -> bool:
        """Return whether the step's code, PyTorch aside, has a global or an attribute of this name."""
        return name in self._names

    def touches(self, place: Place) -> bool:
        """Return whether the step, or tracing itself, may have read or changed a place."""
        return self._touches(place, self._touched)

    def _touches(self, place: Place, mentions: set[tuple[str, str]]) -> bool:
        holder = place.holder
        is_structure = isinstance(holder, torch.nn.Module) and (
            place.label in MODULE_INTERNALS or isinstance(place.value, torch.Tensor)
        )
        return is_structure or isinstance(holder, torch.optim.Optimizer) or self._is_among(place, mentions)

    def may_depend_on(self, place: Place) -> bool:
        """Do what `touches` does, but take no installed code to read an object that it has not had at hand."""
        holder = place.holder
        if place.via is not Via.ATTRIBUTE:
            return self.touches(place)
        if isinstance(holder, type) and isinstance(place.value, types.FunctionType):
            return place.label in self._called or place.value.__name__ in self._called
        if isinstance(holder, torch.optim.Optimizer):  # whose `state` is a common name
            is_updated = "param_groups" in self._all_names
            return place.label in (self._all_names if is_updated else self._users_names)
        if not isinstance(holder, (torch.nn.Module, type)) and type(holder).__module__.startswith("torch."):
            return True  # PyTorch's functions read each other's attributes
        if type(holder) in self._shown or (isinstance(holder, type) and self._shown):
            return self.touches(place)
        return self._touches(place, self._named_values if is_plain(place.value) else self._named)

    def add_attributes(self, names: Iterable[str]) -> None:
        """Take note of attributes that the step may read although its code does not name them."""
        mentions = {(_ANY, name) for name in names}
        for known in (self._read, self._touched, self._named, self._named_values):
            known |= mentions

    def learn_from(self, other: Usage) -> None:
        """Take over the names that another export has seen, and none of its objects."""
        for name, known in vars(other).items():
            if isinstance(known, set) and name != "names_of_other_threads":
                getattr(self, name).update(known)

    def reads(self, place: Place) -> bool:
        """Return whether the step may have read the plain value in a place."""
        return self._is_among(place, self._read)

    def _is_among(self, place: Place, mentions: set[tuple[str, str]]) -> bool:
        holder = place.holder
        if place.via is not Via.ATTRIBUTE:
            return not isinstance(holder, types.FunctionType) or _start_of(holder.__code__) in self._has_run
        if isinstance(place.value, (types.FunctionType, torch.nn.Module)):
            return True  # what those hold counts only if their own code has run
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        if isinstance(holder, type):  # a subclass's methods read its attributes too
            classes += tuple(_subclasses(holder))
        owners = (_ANY, *(cls.__qualname__ for cls in classes))
        if isinstance(holder, types.ModuleType):  # nobody computes the name of PyTorch's generator
            return (_ANY, place.label) in mentions
        return any((owner, place.label) in mentions or (owner, _ANY) in mentions for owner in owners)

    def on_new_function(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if is_ours(code.co_filename):
            return
        self._has_run.add(_start_of(code))
        if written_by(code.co_filename) != "framework":
            self.sources.add(_source(code))
        mentions = _mentions(code, written_by(code.co_filename) == "framework", code.co_qualname)
        self._read |= mentions.read
        self._touched |= mentions.touched
        self._names |= mentions.names
        self._called.add(code.co_name)
        self._all_names.update(code.co_names)
        self._users_names.update(code.co_names if written_by(code.co_filename) == "user" else ())
        claim = {(_ANY, _ANY)} & mentions.touched if written_by(code.co_filename) == "package" else set()
        self._named |= mentions.touched - claim
        self._named_values |= (mentions.read | mentions.stored) - claim
        if claim:
            self._computing_names.add(_start_of(code))
            self.function_names.add(code.co_name)
            self.on_function(frame)
        self.strings |= mentions.strings
        if not self._attempts.reason and (used := next(filter(self.touches, self.skipped.values()), None)):
            self.walk_again(f"the step may use {used.path}, which the walk had left out")

    def on_function(self, frame: types.FrameType) -> None:
        """Note the types of what an installed function has at hand, if it computes the names of attributes."""
        if _start_of(frame.f_code) in self._computing_names:
            names = frame.f_code.co_names
            values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
            values += [instance_dict(value).get(name) for value in values for name in names]
            self._shown.update(map(type, values))

    def on_builtin(self, caller: types.FrameType, function: Any) -> None:
        self.on_function(caller)


def _start_of(code: types.CodeType) -> tuple[str, int]:
    return code.co_filename, code.co_firstlineno  # the same for a function's rewritten code


def _subclasses(cls: type) -> Iterator[Any]:
    for subclass in type.__subclasses__(cls):  # type: ignore[var-annotated]
        yield from (subclass, *_subclasses(subclass))
