"""The names of a step's state, and the places in modules and optimizers that they stand for."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.capture.trace.scalars import Number
from trainhlo.eager.heap_walk import Found, Reach
from trainhlo.errors import ExportError

RNG = "rng"
STEPPED = "stepped"  # `<optimizer>.stepped` is False until an optimizer whose first step differs has taken it
_ALWAYS_REAL = ("lr", "momentum", "weight_decay")

SCHEDULER_WAY_OUT = (
    "Take scheduler.step() out of the step and drive the schedule from your loop, which needs no new export: "
    "state, loss = step(state, *batch); state = trainhlo.step_scheduler(scheduler, state)."
)


@dataclass(frozen=True, eq=False)
class Entry:
    """`holder[key]`, or item `position` of the tuple there.

    A "tensor" or a "slot" is always in the state. An "attribute" or a "hyper" is there only if the step uses it.
    """

    name: str
    kind: Literal["tensor", "attribute", "slot", "hyper"]
    holder: Any
    key: Any
    position: int | None = None

    def get(self) -> Any:
        value = self.holder[self.key]
        return value if self.position is None else value[self.position]

    def set(self, value: Any) -> None:
        if self.position is not None:
            items = self.holder[self.key]
            value = type(items)(value if i == self.position else item for i, item in enumerate(items))
        self.holder[self.key] = value


def entries(objects: Mapping[str, Any]) -> dict[str, Entry]:
    """Everything in `objects` that can be state, as it is now."""
    found: list[Entry] = []
    for key, value in objects.items():
        if not isinstance(key, str) or not key or key == RNG:
            raise ExportError(f"state= has the key {key!r}: use a name, and not the reserved {RNG!r}")
        if isinstance(value, Module):
            found += _module_entries(key, value)
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            raise ExportError(f"state[{key!r}] is a scheduler, which runs on the host. {SCHEDULER_WAY_OUT}")
        elif not isinstance(value, Optimizer):
            loose = [each for each in _nested(key, "tensor", objects, key) if isinstance(each.get(), torch.Tensor)]
            if not loose:
                raise ExportError(
                    f"state[{key!r}] is a {type(value).__name__}: give modules, optimizers, tensors, "
                    "and lists or dicts of tensors"
                )
            found += loose
    known = {id(entry.get()) for entry in found}
    for key, optimizer in optimizers(objects).items():
        for index, group in enumerate(optimizer.param_groups):
            prefix = f"{key}.param_groups.{index}"
            strays = [i for i, parameter in enumerate(group["params"]) if id(parameter) not in known]
            found += [Entry(f"{prefix}.params.{i}", "tensor", group["params"], i) for i in strays]
            for hyper in (name for name in group if name not in ("params", "param_names")):
                found += _nested(f"{prefix}.{hyper}", "hyper", group, hyper)
        names = parameter_names(optimizer, objects)
        for parameter, slots in optimizer.state.items():
            label = names.get(id(parameter), parameter if isinstance(parameter, str) else None)
            if label is not None:
                found += _nested(f"{key}.state.{label}", "slot", optimizer.state, parameter)
            elif slots:
                raise ExportError(f"{key}.state holds something for a tensor that is not among its parameters")
    by_name: dict[str, Entry] = {}
    for entry in found:
        if by_name.setdefault(entry.name, entry).get() is not entry.get():
            raise ExportError(f"two different things would be named {entry.name!r}: give other keys in state=")
    return by_name


def optimizers(objects: Mapping[str, Any]) -> dict[str, Optimizer]:
    return {key: value for key, value in objects.items() if isinstance(value, Optimizer)}


def parameter_names(optimizer: Optimizer, objects: Mapping[str, Any]) -> dict[int, str]:
    """By id: the name within the module that has all the optimizer's parameters, or else the whole state name."""
    names = {
        id(parameter): f"param_groups.{g}.params.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
    whole: dict[int, str] = {}
    for key, value in objects.items():
        if isinstance(value, Module):
            own = {id(parameter): name for name, parameter in value.named_parameters()}
            if names.keys() <= own.keys():
                return {identity: own[identity] for identity in names}
            whole = {identity: f"{key}.{name}" for identity, name in own.items()} | whole
        elif not isinstance(value, Optimizer):
            whole = {id(entry.get()): entry.name for entry in _nested(key, "tensor", objects, key)} | whole
    return {identity: whole.get(identity, fallback) for identity, fallback in names.items()}


def _module_entries(key: str, root: Module) -> Iterator[Entry]:
    for prefix, module in root.named_modules(prefix=key, remove_duplicate=False):
        parameters, buffers, _ = torch_private.module_stores(module)
        for kind, store in (("tensor", parameters), ("tensor", buffers), ("attribute", vars(module))):
            for name, value in store.items():
                if isinstance(value, torch.Tensor):
                    yield Entry(f"{prefix}.{name}", kind, store, name)  # type: ignore[arg-type]


def _nested(name: str, kind: Any, holder: Any, key: Any) -> list[Entry]:
    """The tensors and numbers in `holder[key]`, at any depth of dicts and lists."""
    found = []

    def is_fixed(container: Any) -> bool:
        return isinstance(container, tuple) or (isinstance(container, list) and kind == "hyper")

    def add(path: tree.Path, value: Any) -> None:
        keys = (key, *path)
        holders = list(itertools.accumulate(keys[:-1], operator.getitem, initial=holder))
        if any(map(is_fixed, holders[1:-1])) or not all(isinstance(each, (str, int)) for each in path):
            return
        full_name = ".".join(map(str, (name, *path)))
        if not (path and is_fixed(holders[-1])):
            if not isinstance(value, bool):
                found.append(Entry(full_name, kind, holders[-1], keys[-1]))
        elif isinstance(value, (torch.Tensor, float)) or (kind == "hyper" and keys[-2] == "betas"):
            found.append(Entry(full_name, kind, holders[-2], keys[-2], keys[-1]))

    tree.walk(holder[key], add, of=(torch.Tensor, int, float, np.floating))
    return found


def can_vary(entry: Entry) -> bool:
    """Whether a number is state from the start. A zero turns a feature off, and a whole number is usually a count."""
    value = entry.get()
    if entry.kind == "slot" or type(value) is Number:
        return True
    if entry.key == "lr" or entry.position is not None:
        return True
    return value != 0 and (not isinstance(value, int) or entry.key in _ALWAYS_REAL)


def as_tensor(entry: Entry, wide: bool = False) -> torch.Tensor:
    """An entry's value. A float is float32, unless `wide` or unless that would spoil it or its distance from 1."""
    value = entry.get()
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, int) and not (entry.kind == "hyper" and can_vary(entry)):
        return torch.tensor(value)
    value = float(value)
    error = abs(torch.tensor(value, dtype=torch.float32).item() - value)
    spoiled = error > 2e-4 * min(abs(value), abs(1 - value))
    return torch.tensor(value, dtype=torch.float64 if wide or spoiled else torch.float32)


def named_state(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Parameters, buffers, existing optimizer slots and hyper-parameters, by their state names. Tied ones come once."""
    named: dict[str, torch.Tensor] = {}
    seen: set[int] = set()
    for name, entry in entries(objects).items():
        value = entry.get()
        if isinstance(value, torch.Tensor):
            if entry.kind != "attribute" and id(value) not in seen:
                seen.add(id(value))
                named[name] = value.detach()
        elif can_vary(entry):
            named[name] = as_tensor(entry)
    return named


def discover(step_fn: Callable[..., Any]) -> tuple[dict[str, Any], set[str]]:
    """The modules, optimizers and tensors that a step can reach, and the keys of those tensors."""
    root = getattr(step_fn, "__self__", step_fn)

    def is_within(found: Found | None) -> bool:
        while found is not None and (found := found.parent) is not None:
            if isinstance(found.value, (Module, Optimizer, torch.Tensor)) and found.value is not root:
                return True
        return False

    reach = Reach(step_fn, {})
    objects: dict[str, Any] = {}
    paths: dict[str, str] = {}
    candidates = [
        each for each in reach.found if isinstance(each.value, (Module, Optimizer)) and each.value is not root
    ]
    outermost = [each for each in candidates if isinstance(each.value, Optimizer) or not is_within(each)]
    for found in outermost:
        if any(found.value is not other.value and _contains(other.value, found.value) for other in outermost):
            continue
        if objects.setdefault(found.key, found.value) is not found.value:
            raise ExportError(
                f"the step reaches two things named {found.key!r} ({paths[found.key]} and {found.path}): "
                'name them yourself, with state={"model": ..., "optimizer": ...}'
            )
        paths[found.key] = found.path
    covered = {id(entry.get()) for entry in entries(objects).values() if ".params." not in entry.name}
    loose = {
        found.path: found.value
        for found in reach.tensors()
        if id(found.value) not in covered and found.path not in objects and found.path != RNG and _is_named(found, root)
    }
    return objects | loose, set(loose)


def _contains(outer: Any, inner: Any) -> bool:
    return isinstance(outer, Module) and any(module is inner for module in outer.modules())


def _is_named(found: Found, root: Any) -> bool:
    """Whether a tensor is the step's own variable or attribute, or an item of one, and not part of a model."""
    parent = found.parent
    while parent is not None and isinstance(parent.value, (dict, list, tuple)):
        parent = parent.parent
    return parent is not None and (parent.value is root or not isinstance(parent.value, (Module, Optimizer)))
