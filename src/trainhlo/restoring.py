"""Copies a trained state back into PyTorch's modules and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from trainhlo import watching
from trainhlo.artifact import left_out, state_names
from trainhlo.aten import torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.errors import ArgumentError, ExportError
from trainhlo.handover import usable
from trainhlo.objects import naming
from trainhlo.objects.entries import NUMBER_DTYPES, Entry, is_number
from trainhlo.objects.observers import sized_observers
from trainhlo.objects.place import UNSET, Place, Via
from trainhlo.objects.summaries import CONTAINERS, is_plain
from trainhlo.objects.tensors import identity

Write = Callable[[], Any]
_COMPILED = "._orig_mod."


def restore(state: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
    """Copy a state into PyTorch objects, in place, so that PyTorch can evaluate the model or train on.

    Args:
        state: What a compiled step or `load_state` returned.
        objects: Modules, optimizers, tensors and other objects, under the keys of the export: `{"model": model}`. A
            Python value that is state is written back if it lives on one of them, as `scheduler.last_epoch` does.
            A hyper-parameter that has not changed stays exact, though the state has it in float32.

    Raises:
        ArgumentError: A key, a name or a shape does not fit, or the state was saved beside other frozen weights.
            All is checked first, so nothing has changed then.
    """
    if not isinstance(state, Mapping) or not isinstance(objects, Mapping):
        raise ArgumentError('restore takes two dicts: restore(state, {"model": model, "optimizer": optimizer})')
    with sized_observers(objects) as sizes:
        writes = _checked_writes(usable(state), objects)
        sizes.pop_all()
    with torch.no_grad():
        for write in writes:
            write()
    watching.saw([name for name in state if state_names.owner_of(name, objects)])


def _checked_writes(state: Mapping[str, Any], objects: Mapping[str, Any]) -> list[Write]:
    declared, objects = objects, naming.with_wrapped_optimizers(objects)
    try:
        entries = naming.entries(objects)
    except ExportError as error:
        raise ArgumentError(str(error)) from None
    left_out.check(state.values(), {name: entry.get() for name, entry in entries.items()} | dict(state))
    state, exists = _without_flags(_spelled_as(entries, state), state_names.EXISTS)
    state, scalar_tensors = _without_flags(state, state_names.IS_TENSOR)
    owned: dict[str, dict[str, Any]] = {key: {} for key in objects}
    for name, value in state.items():
        if key := state_names.owner_of(name, objects):
            owned[key][name] = value
    writes: list[Write] = []
    for key, values in owned.items():
        if not values and key in declared and not _needs_nothing(key, objects[key], entries, state):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in state))
            raise ArgumentError(f"the state has nothing under {key!r}; use the keys of the export: {known}")
        if isinstance(objects[key], Optimizer):
            kinds = {name: state_names.kind_in_optimizer(name, key) for name in values}
            slots = {name: values.pop(name) for name, kind in kinds.items() if kind == state_names.SLOT}
            stepped = bool(to_torch(values.pop(f"{key}.{state_names.STEPPED}", True)))
            absent = [name for name in slots if exists.get(name) is False]
            writes += [
                functools.partial(entries[name].place.holder.pop, entries[name].key)
                for name in absent
                if name in entries
            ]
            writes += _slot_writes(
                key, objects[key], objects, {k: v for k, v in slots.items() if k not in absent}, stepped, scalar_tensors
            )
        for name, value in values.items():
            is_variable = name in exists or name not in entries
            write = is_variable and _variable_write(
                name, key, objects[key], to_torch(value), exists.get(name), name in scalar_tensors
            )
            writes.append(write or _write(name, value, entries, objects[key]))
    _check_complete(entries, state, objects)
    return writes


def _spelled_as(entries: dict[str, Entry], state: Mapping[str, Any]) -> dict[str, Any]:
    """Rename a state so that it fits a model whether or not `torch.compile` has wrapped it or its parts."""
    names = {name.replace(_COMPILED, "."): name for name in entries}
    return {
        name if name in entries else names.get(name.replace(_COMPILED, "."), name): value
        for name, value in state.items()
    }


def _without_flags(state: dict[str, Any], suffix: str) -> tuple[dict[str, Any], dict[str, bool]]:
    """Take the flags `<name>.<suffix>` out of a state, and return them by those names."""
    flags = {name: f"{name}.{suffix}" for name in state if f"{name}.{suffix}" in state}
    exists = {name: bool(to_torch(state[flag])) for name, flag in flags.items()}
    dropped = set(flags.values())
    return {name: value for name, value in state.items() if name not in dropped}, exists


def _restored(entries: dict[str, Entry], state: Mapping[str, Any]) -> set[Any]:
    values = (entry.get() for name, entry in entries.items() if name in state)
    return {identity(value) for value in values if isinstance(value, torch.Tensor)}


def _needs_nothing(key: str, owner: Any, entries: dict[str, Entry], state: Mapping[str, Any]) -> bool:
    """Return whether it is no mistake that the state has no name under `key`."""
    if isinstance(owner, Optimizer):
        return not state_names.optimizer_keys(state)
    values = [entry.get() for entry in entries.values() if entry.owner == key]
    if not values and not isinstance(owner, torch.nn.Module):  # unless its numbers are there under another key
        return not any(hasattr(owner, name.partition(".")[2]) for name in state)
    restored = _restored(entries, state)
    return all(isinstance(value, torch.Tensor) and identity(value) in restored for value in values)


def _check_complete(entries: dict[str, Entry], state: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
    restored = _restored(entries, state)
    for name, entry in entries.items():
        value = entry.get()
        is_missing = isinstance(value, torch.nn.Parameter) and value.requires_grad and identity(value) not in restored
        if is_missing and entry.kind == state_names.PARAMETER and not naming.is_unclaimed(entry, objects):
            raise ArgumentError(
                f"the state has no {name}: restore into the model that was exported, with the same tied weights"
            )


def _write(name: str, value: Any, entries: dict[str, Entry], owner: Any) -> Write:
    tensor = to_torch(value)
    if name not in entries:
        prefix, _, hyper = name.rpartition(".")
        group, _, index = prefix.rpartition(".")
        if (
            isinstance(owner, Optimizer)
            and group.endswith(".param_groups")
            and index in map(str, range(len(owner.param_groups)))
        ):
            return functools.partial(owner.param_groups[int(index)].__setitem__, hyper, _slot_value(tensor, None))
        raise ArgumentError(f"the state has {name}, which the {type(owner).__name__} given for it does not")
    entry = entries[name]
    target = entry.get()
    is_rebound = entry.is_attribute and (tensor.shape != target.shape or not torch.can_cast(tensor.dtype, target.dtype))
    if is_rebound:
        return functools.partial(entry.place.set, tensor.to(target.device, copy=True))
    if isinstance(target, torch.Tensor):
        if tensor.shape != target.shape:
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)} in the state, and {tuple(target.shape)} in PyTorch"
            )
        # An expanded buffer, such as position ids, cannot be written to.
        return lambda: (0 in target.stride() and torch.equal(target.cpu(), tensor)) or target.copy_(tensor)
    if tensor.ndim:
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)} in the state, and is a number in PyTorch")
    is_unchanged = torch.tensor(target, dtype=tensor.dtype) == tensor
    return functools.partial(entry.place.set, target if is_unchanged else _number(tensor))


def _variable_write(
    name: str, key: str, owner: Any, value: torch.Tensor, exists: bool | None, is_tensor: bool
) -> Write | None:
    """Return the function that gives the variable `name` its value on `owner`, or None if that has no such place."""
    place, rest = Place.root(key, owner), name.removeprefix(f"{key}.").split(".")
    holder = None
    while rest and (inner := place.get()) is not None and inner is not UNSET:
        holder, place = inner, _place_in(place, inner, rest.pop(0))
    target = place.get()
    if isinstance(holder, torch.nn.Module):  # its layers and weights must be there already
        parameters, buffers, children = torch_private.module_stores(holder)
        label = place.label
        if label in parameters or label in children or (exists is None and (label in buffers or target is UNSET)):
            return None
    is_item = len(rest) == 1 and rest[0].isdecimal()  # of a tuple that is still None, as an LSTM's state may be
    is_usual = target is None or target is UNSET or is_number(target) or isinstance(target, torch.Tensor)
    if is_plain(holder) or (isinstance(holder, list) and place.key not in range(len(holder))):
        return None
    if name == key or (rest and not is_item) or not is_usual or (isinstance(holder, Optimizer) and rest):
        return None
    if exists is False:
        return lambda: place.set(None) if isinstance(target, torch.Tensor) else None
    is_python = not value.ndim and value.dtype in NUMBER_DTYPES and not (is_tensor or isinstance(target, torch.Tensor))
    like = holder if isinstance(holder, torch.Tensor) else target
    new = value.item() if is_python else value.to(like.device if isinstance(like, torch.Tensor) else None, copy=True)
    if not is_item:
        return functools.partial(place.set, new)

    def set_item() -> None:
        items = dict(enumerate(place.get() if type(place.get()) is tuple else ())) | {int(rest[0]): new}
        place.set(tuple(map(items.get, range(max(items) + 1))))

    return set_item


def _place_in(parent: Place, holder: Any, label: str) -> Place:
    if isinstance(holder, dict):
        return Place(parent, Via.ITEM, label, None, next((key for key in holder if str(key) == label), label))
    if isinstance(holder, CONTAINERS) and label.isdecimal():
        return Place(parent, Via.ELEMENT if isinstance(holder, tuple) else Via.ITEM, label, None, int(label))
    return Place(parent, Via.ATTRIBUTE, label, None)


def _number(tensor: torch.Tensor) -> Any:
    """Return a scalar as the shortest decimal that rounds to it: 0.05, not 0.05000000074505806."""
    return float(str(tensor.cpu().numpy())) if tensor.dtype is torch.float32 else tensor.item()


def _slot_value(tensor: torch.Tensor, device: torch.device | None, is_tensor: bool = False) -> Any:
    if not tensor.ndim and not tensor.is_floating_point() and not is_tensor:
        return tensor.item()  # a step count that the optimizer keeps as a Python int
    return tensor.detach().to(device, copy=True)


def _slot_writes(
    key: str,
    optimizer: Optimizer,
    objects: Mapping[str, Any],
    slots: dict[str, Any],
    stepped: bool,
    scalar_tensors: Collection[str],
) -> list[Write]:
    names = naming.parameter_names(optimizer, objects)
    names = {key: name.replace(_COMPILED[1:], "") for key, name in names.items()}
    homes = {names[id(p)]: (p, group) for group in optimizer.param_groups for p in group["params"]}
    fresh: dict[Any, dict[str, Any]] = {}
    for name, value in slots.items():
        parts = name.replace(_COMPILED, ".").removeprefix(f"{key}.state.").split(".")
        cut = next((i for i in range(len(parts) - 1, 0, -1) if ".".join(parts[:i]) in homes), None)
        if cut is None:
            if parts[0] in optimizer.state or len(parts) == 1:  # state of the whole optimizer
                _insert(fresh, parts, _slot_value(to_torch(value), None, name in scalar_tensors))
                continue
            raise ArgumentError(
                f"the state has {name}, but {key} has no such parameter: restore it together with its modules, "
                "under the keys of the export"
            )
        parameter, group = homes[".".join(parts[:cut])]
        tensor = to_torch(value)
        stays_on_host = not tensor.ndim and not (group.get("capturable") or group.get("fused")) and parameter.ndim > 0
        slot = _slot_value(tensor, torch.device("cpu") if stays_on_host else parameter.device, name in scalar_tensors)
        if isinstance(slot, torch.Tensor) and slot.shape == parameter.shape:  # fused kernels want the same strides
            slot = torch.empty_like(parameter, dtype=slot.dtype, requires_grad=False).copy_(slot)
        _insert(fresh.setdefault(parameter, {}), parts[cut:], slot)

    def write() -> None:
        for parameter in [
            holder for holder in optimizer.state if isinstance(holder, torch.Tensor) and holder not in fresh
        ]:
            del optimizer.state[parameter]
        for parameter, values in fresh.items():
            if not isinstance(values, dict):
                optimizer.state[parameter] = values
            elif stepped or any(torch.as_tensor(slot).any() for slot in values.values() if not isinstance(slot, dict)):
                optimizer.state[parameter].update({slot: _listed(value) for slot, value in values.items()})
            else:  # placeholders: the optimizer must still take its own first step
                optimizer.state.pop(parameter, None)

    return [write]


def _insert(holder: dict[Any, Any], path: list[str], value: Any) -> None:
    for part in path[:-1]:
        holder = holder.setdefault(part, {})
    holder[path[-1]] = value


def _listed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.keys() == set(map(str, range(len(value)))):
        return [_listed(value[str(index)]) for index in range(len(value))]
    return {key: _listed(item) for key, item in value.items()}
