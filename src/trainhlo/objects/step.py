"""Bundles the step functions of an export with their example batches and the objects that they may change."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from trainhlo import interrupts
from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.artifact.nesting import flatten, nesting_of
from trainhlo.artifact.signature import MAX_TENSORS
from trainhlo.artifact.state_names import owner_of
from trainhlo.errors import ExportError
from trainhlo.objects import away, naming
from trainhlo.objects.attempts import Attempts
from trainhlo.objects.calls import Calls, profile_function
from trainhlo.objects.contents import Contents
from trainhlo.objects.entries import Entry, Variable
from trainhlo.objects.files import FileGuard
from trainhlo.objects.installed import InstalledCode, InstalledRoots
from trainhlo.objects.place import Place
from trainhlo.objects.snapshot import Snapshot, keep_container
from trainhlo.objects.usage import Usage
from trainhlo.objects.variants import Variant
from trainhlo.objects.walk import Walk, process_roots

T = TypeVar("T")
_WATCHED_EAGER_CALLS = 2  # enough for a step without bulky data or other threads
_in_step = contextvars.ContextVar("in_step", default=False)


def is_in_step() -> bool:
    """Return whether an export is calling a step, to trace it or to compare with it."""
    return _in_step.get()


class Step:
    """What `export` or `export_steps` was asked to export. A job is a step that each call may take in another variant.

    With `carry=`, the carried arguments are kept in `objects` like any other tensor, and `call` passes them in and
    stores the updated ones. The rest of the library thus sees one kind of step.

    Attributes:
        objects: The modules, optimizers and so on that it may change, by their keys in `state=`.
        optional: Those of the keys that are state only if the step uses them.
        variables: The Python values that tracing has found to be state, by their state names.
        passed: The objects that the calls are passed beside their batch, by the arguments' names. Only `jit` has any.
    """

    follows_loop = False  # whether the objects learn of each call's results, and may be changed between calls

    def __init__(self, variants: Sequence[Variant], declared: Mapping[str, Any] | None, carry: int = 0) -> None:
        _check_arguments(variants, declared, carry)
        self.given_variants = variants
        self.variants = [
            replace(variant, args=variant.args[carry:], arg_names=variant.arg_names[carry:], written=set())
            for variant in variants
        ]
        self.declared, self.carried, self._carried_labels = (
            declared,
            variants[0].args[:carry],
            variants[0].arg_names[:carry],
        )
        self.may_draw = True  # until tracing has shown that it draws no random numbers
        self.calls_cond = False  # whether tracing has met `torch.cond`
        self.calls_grouped_mm = False  # likewise
        self.attempts, self.calls, self._files = Attempts(), Calls(), FileGuard()
        self.usage, self.installed = Usage(self.attempts), InstalledRoots()
        self.passed: dict[str, Any] = {}
        self.unknown_gradients: set[int] = set()  # the ids of the weights whose gradients `jit` has dropped
        self._watched_calls = 0

    def learn_from(self, other: Step) -> None:
        """Begin with what another export of the same step has found out about its code."""
        self.attempts.learn_from(other.attempts)
        self.usage.learn_from(other.usage)
        self.installed = InstalledRoots(*map(dict, vars(other.installed).values()))

    def run(self, work: Callable[[], T]) -> T:
        """Find the step's objects, and return the result of the first `work()` that needs no further attempt."""

        def attempt() -> T:
            if self.usage.is_walk_outdated:
                self.find_objects()
            with self._files.on_duty():
                return work()

        with contextlib.ExitStack() as self._until_the_end:
            return self.attempts.run(attempt)

    def find_objects(self) -> None:
        self.usage.forget_places()
        self.objects: dict[str, Any] = {}
        self.optional: set[str] = set()
        self.variables: dict[str, Variable] = {}
        self.carried_names: tuple[str, ...] = ()
        objects, walk = self.declared, self.walk_from(self.roots())
        for place in walk.tensors():
            self._until_the_end.enter_context(away.at_home(place.value, self.unknown_gradients))
        if objects is None:
            objects, self.optional = naming.discover([*self.functions, self.passed], walk, self.installed.entered)
        self.objects = naming.with_wrapped_optimizers(objects)
        if self.carried:
            self._carry(self.carried, self._carried_labels, only_what_is_used=self.declared is None)
        self._check_size()
        self._installed_code, self._watched_calls = InstalledCode(self.walk(), self.installed), 0

    @property
    def is_job(self) -> bool:
        return len(self.variants) > 1

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return list({id(variant.function): variant.function for variant in self.variants}.values())

    def _check_size(self) -> None:
        """Refuse at once what the signature would refuse after minutes of tracing."""
        declared = {key: value for key, value in self.objects.items() if key not in self.optional}
        held = (entry.get() for entry in naming.entries(declared).values() if not entry.is_attribute)
        count = len({id(value) for value in held if isinstance(value, torch.Tensor)})
        count += max(len(variant.named_arguments()) for variant in self.variants)
        if count > MAX_TENSORS:
            raise ExportError(
                f"a step may take and return at most {MAX_TENSORS:,} tensors, and this one takes {count:,}"
            )

    def _carry(self, arguments: tuple[Any, ...], names: tuple[str, ...], only_what_is_used: bool) -> None:
        def leaf_names(bare_dicts: bool) -> list[str]:
            paths: list[str] = []
            for name, argument in zip(names, arguments, strict=True):
                start = len(name) + 1 if bare_dicts and isinstance(argument, Mapping) else 0
                nesting_of(argument, name, lambda path, _, start=start: paths.append(path[start:]) or path)  # type: ignore[misc,func-returns-value]
            return paths

        paths = leaf_names(bare_dicts=True)
        if len(set(paths)) < len(paths):
            paths = leaf_names(bare_dicts=False)
        if only_what_is_used:
            self.optional = set(self.objects)
        # Copies, so that the carried tensors are not also those of a model that the function closes over.
        values = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in tree.leaves(arguments)]
        self.objects = dict(zip(paths, values, strict=True)) | {
            f"{key}_" if any(owner_of(path, [key]) for path in paths) else key: value
            for key, value in self.objects.items()
        }
        self.optional = {key if key in self.objects and key not in paths else f"{key}_" for key in self.optional}
        self.carried_names = tuple(paths)

    def call(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any], is_traced: bool = False) -> Any:
        """Take one step on a batch, and return its outputs."""
        interrupts.check()
        is_early = is_traced or self._watched_calls < _WATCHED_EAGER_CALLS
        self._watched_calls += 1
        with contextlib.ExitStack() as stack:
            stack.callback(self.attempts.stop_if_due)  # the step may have caught it
            stack.callback(_in_step.reset, _in_step.set(True))
            stack.enter_context(self.calls.listening(self.usage))
            if is_early:
                stack.callback(self._installed_code.check)
                stack.enter_context(self.calls.listening(self._installed_code))
            stack.enter_context(self._files.watching())
            if is_early or self.usage.has_other_threads or self.usage.skipped:
                stack.enter_context(self.calls.reported())
            return self._call_with_carried(variant, args, kwargs) if self.carried else variant.call(args, kwargs)

    def entries(self) -> dict[str, Entry]:
        """Return the places in `objects` that can be state, and the variables that exist, by their state names."""
        with profile_function(None):  # a module's own `__hash__` runs here, and is no part of the step
            declared = {name: x for name, x in naming.entries(self.objects).items() if name not in self.variables}
        return declared | {name: variable for name, variable in self.variables.items() if variable.get() is not None}

    def walk(self) -> Walk:
        """Find all that the step can reach. `objects` come first, so that their keys begin the paths."""
        declared = [Place.root(key, value) for key, value in self.objects.items()]
        return self.walk_from(declared, self._function_roots(), process_roots())

    def roots(self) -> list[Place]:
        """List what the caller has given, from which all of `objects` can be reached."""
        return [*(Place.root(key, value) for key, value in (self.declared or {}).items()), *self._function_roots()]

    def _function_roots(self) -> list[Place]:
        subjects = [Place.root("", getattr(function, "__self__", function)) for function in self.functions]
        functions = [Place.root("step_fn", function) for function in self.functions]
        return [Place.root("", self.passed), *subjects, *functions] if self.passed else [*subjects, *functions]

    def walk_from(self, *groups: Sequence[Place], entering: Collection[int] = ()) -> Walk:
        contents = Contents(self.functions, {*self.installed.entered, *entering})
        return Walk(contents, self.usage).extend(*groups, self.installed.places())

    def snapshot(self, with_values: bool = False, copies: Mapping[str, torch.Tensor] | None = None) -> Snapshot:
        """Keep all that the step can change. `copies` has values, by state name, that the caller has copied already."""
        snapshot = Snapshot(self.walk())
        snapshot.also(keep_container(self.objects))
        snapshot.also(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        if not self.usage.spares_generator():
            snapshot.also(functools.partial(torch.set_rng_state, torch.get_rng_state()))
            if torch.cuda.is_initialized():
                snapshot.also(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if with_values:
            state = [(entry.get(), (copies or {}).get(name)) for name, entry in self.entries().items()]
            snapshot.keep_values(
                state + [(place.value.grad, None) for place in snapshot.walk.tensors() if place.value.is_leaf]
            )
        return snapshot

    def _call_with_carried(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, count = iter(self.carried_names), len(self.carried)
        results = variant.function(*tree.map_leaves(lambda _: self.objects[next(names)], self.carried), *args, **kwargs)
        if count == 1 and (not isinstance(results, (tuple, list)) or _same_nesting(results, self.carried[0])):
            results = (results,)
        if not isinstance(results, (tuple, list)) or len(results) < count:
            raise ExportError(f"carry={count}, so the step must return its first {count} arguments, updated, first")
        nesting = nesting_of(self.carried, "carried", lambda path, _: path)
        updated = list(flatten(nesting, tuple(results[:count]), "results"))
        for name, value in zip(self.carried_names, updated, strict=True):
            if not isinstance(value, torch.Tensor):
                raise ExportError(f"the carried tensor {name} comes back as a {type(value).__name__}")
            self.objects[name] = value.detach().requires_grad_(self.objects[name].requires_grad)
        rest = tuple(results[count:])
        return rest[0] if len(rest) == 1 else rest or None

    def is_optional(self, name: str) -> bool:
        return owner_of(name, self.optional) is not None


def _check_arguments(variants: Sequence[Variant], declared: Any, carry: int) -> None:
    if declared is not None and not isinstance(declared, Mapping):
        raise ExportError('state= takes a dict, as in state={"model": model, "optimizer": optimizer}')
    count = min(len(variant.args) for variant in variants)
    if not isinstance(carry, int) or not 0 <= carry <= count:
        raise ExportError(f"carry={carry!r}, but the step is given {count} positional arguments")
    if (
        len({repr(nesting_of(variant.args[:carry], "carried", lambda _, leaf: describe(leaf))) for variant in variants})
        > 1
    ):
        raise ExportError(f"carry={carry}, so every example must begin with the same {carry} arguments")


def _same_nesting(first: Any, second: Any) -> bool:
    def nesting(value: Any) -> Any:
        return nesting_of(value, "", lambda *_: "")

    return isinstance(second, (tuple, list)) and nesting(tuple(first)) == nesting(tuple(second))
