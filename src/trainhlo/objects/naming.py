"""Gives each tensor and hyper-parameter of a step its state name, and knows where in PyTorch's objects it lives."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from trainhlo.artifact import tree
from trainhlo.artifact.state_names import BUFFER, HYPER_PARAMETER, PARAMETER, RNG, SLOT
from trainhlo.aten import torch_private
from trainhlo.aten.graph import SymbolicNumber
from trainhlo.errors import ExportError
from trainhlo.objects.entries import Entry, Variable
from trainhlo.objects.place import Place, Via, instance_dict
from trainhlo.objects.summaries import is_plain
from trainhlo.objects.walk import Walk

_ALWAYS_REAL = ("lr", "momentum", "weight_decay")


def entries(objects: Mapping[str, Any]) -> dict[str, Entry]:
    """Return every place in `objects` that can be state, by its state name."""
    listed: list[Entry] = []
    for key, value in objects.items():
        if not isinstance(key, str) or not key or key == RNG:
            raise ExportError(f"state= has the key {key!r}: use a name, and not the reserved {RNG!r}")
        if isinstance(value, Module):
            listed += _module_entries(key, value)
        elif not isinstance(value, Optimizer):
            loose = [entry for entry in _nested(key, None, key, objects, key) if isinstance(entry.get(), torch.Tensor)]
            if hasattr(value, "zero_grad") and (inner := next(iter(_held_optimizers(value)), None)):
                raise ExportError(
                    f"state[{key!r}] is a {type(value).__name__}, which wraps an optimizer and is none itself: "
                    f"give its attribute .{inner} instead"
                )
            if is_plain(value) or isinstance(value, (np.ndarray, Iterator)):
                raise ExportError(
                    f"state[{key!r}] is a {type(value).__name__}: give modules, optimizers, tensors, "
                    "and the lists, dicts or objects that hold tensors and numbers"
                )
            listed += loose
    known = {id(entry.get()) for entry in listed}
    for key, optimizer in optimizers(objects).items():
        for index, group in enumerate(optimizer.param_groups):
            prefix = f"{key}.param_groups.{index}"
            strays = [i for i, parameter in enumerate(group["params"]) if id(parameter) not in known]
            listed += [Entry(f"{prefix}.params.{i}", PARAMETER, key, Place.item(group["params"], i)) for i in strays]
            for hyper in (name for name in group if name not in ("params", "param_names")):
                listed += _nested(f"{prefix}.{hyper}", HYPER_PARAMETER, key, group, hyper)
        names = parameter_names(optimizer, objects)
        for parameter, slots in optimizer.state.items():
            label = names.get(id(parameter), parameter if isinstance(parameter, str) else None)
            if label is not None:
                listed += _nested(f"{key}.state.{label}", SLOT, key, optimizer.state, parameter)
            elif slots:
                raise ExportError(f"{key}.state holds something for a tensor that is not among its parameters")
    by_name: dict[str, Entry] = {}
    for entry in listed:
        if by_name.setdefault(entry.name, entry).get() is not entry.get():
            raise ExportError(f"two different things would be named {entry.name!r}: give other keys in state=")
    return by_name


def optimizers(objects: Mapping[str, Any]) -> dict[str, Optimizer]:
    return {key: value for key, value in objects.items() if isinstance(value, Optimizer)}


def _held_optimizers(holder: Any) -> dict[str, Optimizer]:
    return optimizers(instance_dict(holder))


def wrapped_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Return the optimizers inside another, at any depth, by their paths from it."""
    inside: dict[str, Optimizer] = {}
    pending = [("", optimizer)]
    for prefix, holder in pending:  # the list grows
        for name, inner in _held_optimizers(holder).items():
            if all(inner is not other for _, other in pending):
                inside[prefix + name] = inner
                pending.append((f"{prefix}{name}.", inner))
    return inside


def with_wrapped_optimizers(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Add each optimizer that one of `objects` wraps and that has slots of its own, as `<key>.<attribute>`."""
    extended = dict(objects)
    for key, optimizer in optimizers(objects).items():
        for path, inner in wrapped_optimizers(optimizer).items():
            if all(inner.state is not other.state for other in optimizers(extended).values()):
                extended[f"{key}.{path}"] = inner
    return extended


def parameter_names(optimizer: Optimizer, objects: Mapping[str, Any]) -> dict[int, str]:
    """Map the id of each of an optimizer's parameters to the name that its slots are listed under.

    That is its name within the module that has all of them or, if no module does, its whole state name.
    """
    names = {
        id(parameter): f"param_groups.{g}.params.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
    whole: dict[int, str] = {}
    for key, value in objects.items():
        if isinstance(value, Module):
            names_in_module = {id(parameter): name for name, parameter in value.named_parameters()}
            if names.keys() <= names_in_module.keys():
                return {identity: names_in_module[identity] for identity in names}
            whole = {identity: f"{key}.{name}" for identity, name in names_in_module.items()} | whole
        elif not isinstance(value, Optimizer):
            whole = {id(entry.get()): entry.name for entry in _nested(key, None, key, objects, key)} | whole
    return {identity: whole.get(identity, fallback) for identity, fallback in names.items()}


def _module_entries(key: str, root: Module) -> Iterator[Entry]:
    for prefix, module in root.named_modules(prefix=key, remove_duplicate=False):
        parameters, buffers, _ = torch_private.module_stores(module)
        for kind, store in ((PARAMETER, parameters), (BUFFER, buffers), (BUFFER, vars(module))):
            for name, value in store.items():
                if isinstance(value, torch.Tensor):
                    yield Entry(
                        f"{prefix}.{name}", kind, key, Place.item(store, name), is_attribute=store is vars(module)
                    )


def _nested(name: str, kind: str | None, owner: str, holder: Any, key: Any) -> list[Entry]:
    """List the tensors and numbers in `holder[key]`, at any depth of dicts and lists."""
    listed = []

    def is_fixed(container: Any) -> bool:
        return isinstance(container, tuple) or (isinstance(container, list) and kind == HYPER_PARAMETER)

    def add(path: tree.Path, value: Any) -> None:
        keys = (key, *path)
        holders = list(itertools.accumulate(keys[:-1], operator.getitem, initial=holder))
        if any(map(is_fixed, holders[1:-1])) or not all(isinstance(key, (str, int)) for key in path):
            return
        if not (path and is_fixed(holders[-1])):
            place, may_be_state = Place.item(holders[-1], keys[-1]), not isinstance(value, bool)
        else:
            place = Place(Place.item(holders[-2], keys[-2]), Via.ELEMENT, "", None, keys[-1])
            may_be_state = isinstance(value, (torch.Tensor, float)) or (kind == HYPER_PARAMETER and keys[-2] == "betas")
        if may_be_state:
            listed.append(Entry(".".join(map(str, (name, *path))), kind or kind_of_tensor(value), owner, place))

    tree.walk(holder[key], add, of=(torch.Tensor, int, float, np.floating))
    return listed


def kind_of_tensor(value: Any) -> str:
    """Return the kind of a tensor that no module or optimizer holds."""
    return PARAMETER if isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False) else BUFFER


def is_unclaimed(entry: Entry, objects: Mapping[str, Any]) -> bool:
    """Return whether an entry is a parameter that only its optimizer holds, and no module or key of `objects`."""
    return entry.kind == PARAMETER and isinstance(objects.get(entry.owner or ""), Optimizer)


def can_vary(entry: Entry) -> bool:
    """Return whether a number is state from the start. A zero turns a feature off, and an int is often a count."""
    value = entry.get()
    if entry.kind == SLOT or isinstance(value, SymbolicNumber):
        return True
    if entry.key == "lr" or entry.position is not None:
        return True
    return value != 0 and (not isinstance(value, int) or entry.key in _ALWAYS_REAL)


def as_tensor(entry: Entry, wide: bool = False) -> torch.Tensor:
    """Return an entry's value. A float is float32, unless `wide` or that spoils it or its distance from 1."""
    value = entry.get()
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense() if value.is_sparse else value.detach()
    if isinstance(entry, Variable):
        return torch.tensor(value, dtype=entry.meta.dtype)
    if isinstance(value, int) and not (entry.kind == HYPER_PARAMETER and can_vary(entry)):
        return torch.tensor(value)
    return torch.tensor(float(value), dtype=torch.float64 if wide or needs_double(value) else torch.float32)


def needs_double(value: Any) -> bool:
    """Return whether float32 spoils a number, or its distance from 1."""
    return bool(abs(ctypes.c_float(value).value - value) > 2e-4 * min(abs(value), abs(1 - value)))


def named_state(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """List the state of PyTorch objects under the names that an export gives it, for use in other export routes.

    Args:
        objects: Modules, optimizers and tensors by key, as for `export(..., state=)`.

    Returns:
        The parameters, buffers, existing optimizer slots and hyper-parameters. Tensors are detached, not copied. A tied
            tensor is listed once.

    Raises:
        ExportError: An object cannot be state, or two things would get one name.
    """
    named: dict[str, torch.Tensor] = {}
    seen: set[int] = set()
    for name, entry in entries(with_wrapped_optimizers(objects)).items():
        value = entry.get()
        if isinstance(value, torch.Tensor):
            if not entry.is_attribute and id(value) not in seen:
                seen.add(id(value))
                named[name] = value.detach()
        elif can_vary(entry):
            named[name] = as_tensor(entry)
    return named


def discover(steps: Sequence[Any], walk: Walk, installed: Collection[int]) -> tuple[dict[str, Any], set[str]]:
    """Find a step's state when `state=` is left out.

    Returns the modules, optimizers and loose tensors that the step can reach, by key, and the keys of those tensors.
    `installed` has the ids of the walk's roots in installed code.
    """
    roots = {id(getattr(step, "__self__", step)) for step in steps}

    def is_within(place: Place | None) -> bool:
        while place is not None and (place := place.parent) is not None:
            if isinstance(place.value, (Module, Optimizer, torch.Tensor)) and id(place.value) not in roots:
                return True
        return False

    in_the_open = [place for place in walk.objects if not place.is_hidden]
    objects: dict[str, Any] = {}
    paths: dict[str, str] = {}
    candidates = [
        candidate
        for candidate in in_the_open
        if isinstance(candidate.value, (Module, Optimizer)) and id(candidate.value) not in roots
    ]
    outermost = [
        candidate for candidate in candidates if isinstance(candidate.value, Optimizer) or not is_within(candidate)
    ]
    for place in outermost:
        if any(place.value is not other.value and _contains(other.value, place.value) for other in outermost):
            continue
        if place.name in objects and place.value in _wrapped_in(objects[place.name]):
            continue
        if objects.get(place.name) in _wrapped_in(place.value):
            del objects[place.name]
        name = place.name
        while name in objects and id([*place.lineage()][-1].value) in installed:  # which the user could not name
            name += "_"
        if objects.setdefault(name, place.value) is not place.value:
            raise ExportError(
                f"the step reaches two things named {place.name!r} ({paths[place.name]} and {place.path}): "
                'name them yourself, with state={"model": ..., "optimizer": ...}'
            )
        paths[name] = place.path
    covered = {id(entry.get()) for entry in entries(objects).values() if not is_unclaimed(entry, objects)}
    loose = {
        place.path: place.value
        for place in in_the_open
        if isinstance(place.value, torch.Tensor) and id(place.value) not in covered
        if place.path not in objects and place.path != RNG and _is_named(place, roots)
    }
    return objects | loose, set(loose)


def _wrapped_in(value: Any) -> list[Optimizer]:
    return list(wrapped_optimizers(value).values()) if isinstance(value, Optimizer) else []


def _contains(outer: Any, inner: Any) -> bool:
    return isinstance(outer, Module) and any(module is inner for module in outer.modules())


def _is_named(place: Place, roots: set[int]) -> bool:
    """Return whether a tensor is the step's own variable or attribute, or an item of one, and not a model's."""
    parent = place.parent
    while parent is not None and isinstance(parent.value, (dict, list, tuple)) and id(parent.value) not in roots:
        parent = parent.parent
    return parent is not None and (id(parent.value) in roots or not isinstance(parent.value, (Module, Optimizer)))
