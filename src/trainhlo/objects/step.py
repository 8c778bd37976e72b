"""Bundles the step functions of an export with their example batches and the objects that they may change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.artifact.nesting import flatten, nesting_of
from trainhlo.artifact.signature import MAX_TENSORS
from trainhlo.artifact.state_names import BUFFER, VARIABLE, owner_of
from trainhlo.errors import ExportError
from trainhlo.objects import naming
from trainhlo.objects.forms import Form
from trainhlo.objects.usage import Usage
from trainhlo.objects.variables import Variable
from trainhlo.objects.walk import HeapWalk


@dataclass
class Step:
    """What `export` or `export_steps` was asked to export. A job is a step that each call may take in another form.

    With `carry=`, the carried arguments are kept in `objects` like any other tensor, and `call` passes them in and
    stores the updated ones. The rest of the library thus sees one kind of step.
    """

    forms: list[Form]
    objects: dict[str, Any]
    usage: Usage
    optional: set[str] = field(default_factory=set)  # keys of `objects` that are state only if the step uses them
    carried: tuple[Any, ...] = ()
    carried_names: tuple[str, ...] = ()
    validates: bool = True  # whether the program gets the checks that the user did not write
    may_draw: bool = True  # until tracing has shown that it draws no random numbers
    calls_cond: bool = False  # whether tracing has met `torch.cond`
    variables: dict[str, Variable] = field(default_factory=dict)  # by state name, as tracing finds them

    @classmethod
    def of(
        cls, forms: Sequence[Form], objects: Mapping[str, Any] | None, carry: int = 0, usage: Usage | None = None
    ) -> Step:
        """Check the arguments of the export, and find the step's objects if `objects` is None."""
        if objects is not None and not isinstance(objects, Mapping):
            raise ExportError('state= takes a dict, as in state={"model": model, "optimizer": optimizer}')
        given, first = min(len(form.args) for form in forms), forms[0]
        if not isinstance(carry, int) or not 0 <= carry <= given:
            raise ExportError(f"carry={carry!r}, but the step is given {given} positional arguments")
        if len({repr(nesting_of(x.args[:carry], "carried", lambda _, leaf: describe(leaf))) for x in forms}) > 1:
            raise ExportError(f"carry={carry}, so every example must begin with the same {carry} arguments")
        own = [replace(form, args=form.args[carry:], arg_names=form.arg_names[carry:], written=set()) for form in forms]
        step = cls(own, {}, usage or Usage())
        step.usage.watches_every_call |= step.is_job
        if objects is None:
            objects_found, step.optional = naming.discover(step.functions, step.usage)
        step.objects = naming.with_wrapped_optimizers(objects_found if objects is None else objects)
        if carry:
            step._carry(first.args[:carry], first.arg_names[:carry], only_what_is_used=objects is None)
        step._check_size()
        return step

    @property
    def is_job(self) -> bool:
        return len(self.forms) > 1

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return list({id(form.function): form.function for form in self.forms}.values())

    def _check_size(self) -> None:
        """Refuse at once what the signature would refuse after minutes of tracing."""
        declared = {key: value for key, value in self.objects.items() if key not in self.optional}
        held = (entry.get() for entry in naming.entries(declared).values() if not entry.is_attribute)
        count = len({id(each) for each in held if isinstance(each, torch.Tensor)})
        count += max(len(form.named_arguments()) for form in self.forms)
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
        self.carried, self.carried_names = arguments, tuple(paths)

    def call(self, form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take one step on a batch, and return its outputs."""
        with self.usage.watching(), self.usage.files.watching():
            return self._call_with_carried(form, args, kwargs) if self.carried else form.function(*args, **kwargs)

    def entries(self) -> dict[str, naming.Entry]:
        """Return the places in `objects` that can be state, and the variables that exist, by their state names."""
        found = {name: entry for name, entry in naming.entries(self.objects).items() if name not in self.variables}
        for name, variable in self.variables.items():
            if variable[None] is not None:
                kind = VARIABLE if variable.is_number else BUFFER
                found[name] = naming.Entry(name, kind, owner_of(name, self.objects), variable, None)
        return found

    def walk(self) -> HeapWalk:
        return HeapWalk(self.functions, self.objects, self.usage)

    def _call_with_carried(self, form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, count = iter(self.carried_names), len(self.carried)
        results = form.function(*tree.map_leaves(lambda _: self.objects[next(names)], self.carried), *args, **kwargs)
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


def _same_nesting(first: Any, second: Any) -> bool:
    def nesting(value: Any) -> Any:
        return nesting_of(value, "", lambda *_: "")

    return isinstance(second, (tuple, list)) and nesting(tuple(first)) == nesting(tuple(second))
