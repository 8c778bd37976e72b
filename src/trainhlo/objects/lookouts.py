"""Notices changes to what an exported step may have read, and keeps none of the user's objects alive for that."""

from __future__ import annotations

import sys
import types
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.convert import as_bytes
from trainhlo.objects import weak
from trainhlo.objects.constants import SCALARS, is_constant
from trainhlo.objects.place import UNSET, Place, Via, cell_value, strong
from trainhlo.objects.summaries import CONTAINERS, is_plain, summary
from trainhlo.objects.tensors import checksum, plain, unusable
from trainhlo.objects.usage import MODULE_INTERNALS
from trainhlo.objects.walk import Walk

Fetch = Callable[[Any], Any]
_SAMPLED = 1024  # elements of a tensor, for writes through `.data` or NumPy, which PyTorch does not count


@dataclass(eq=False)
class Lookout:
    """One watched place. `mark` sums up what it holds, and `seen` is that summary as it was."""

    path: str
    fetch: Fetch  # from its holder
    mark: Callable[[Any], Any]
    seen: Any
    checksum: Any = None  # of a tensor

    def see(self, value: Any) -> None:
        self.seen, self.checksum = self.mark(value), _mark_whole(value) if self.mark is _mark_tensor else None


@dataclass(eq=False)
class _Holder:
    """An object on the way to lookouts. It is found anew from its parent each time, since it may be replaced."""

    fetch: Fetch | None  # from the parent
    remembered: Callable[[], Any]  # for when the parent is gone
    lookouts: list[Lookout] = field(default_factory=list)
    holders: list[_Holder] = field(default_factory=list)
    # Where another path has led to the same object first: that path's holder, and a getter for the object.
    alias_of: tuple[_Holder, Callable[[], Any]] | None = None

    def copy(self) -> _Holder:
        holders = [holder.copy() for holder in self.holders if not holder.alias_of]  # aliases may form cycles
        return _Holder(self.fetch, self.remembered, list(map(replace, self.lookouts)), holders)


class Lookouts:
    """Watches the places of a walk that the step's code names. `ignored` has paths that the step itself changes."""

    def __init__(self, walk: Walk, ignored: Collection[str]) -> None:
        self._top = _Holder(None, _nothing)
        held = (place for place in walk.places.values() if isinstance(place.holder, torch.nn.Module))
        self._of_modules = {id(place.value) for place in held}
        entered: dict[int, _Holder] = {}
        pending = [(self._top, None, root) for root in walk.roots]
        for parent, owner, place in pending:  # breadth first: the list grows
            fetch, value = _fetcher(owner, place), place.value
            if fetch and place.via is not Via.CLASS and place.path not in ignored:
                self._add(parent, owner, place, fetch)
            if id(value) not in walk.children or isinstance(value, torch.Tensor):
                continue
            parent.holders.append(holder := _Holder(fetch, _remember(owner, place)))
            if place.via is Via.CLASS:  # an instance may come to have its own value, so each is asked itself
                pending += [(holder, owner, child) for child in _watched_in(walk, value)]
            elif id(value) in entered:
                holder.alias_of = entered[id(value)], weak.reference(value)
            else:
                entered[id(value)] = holder
                pending += [(holder, value, child) for child in _watched_in(walk, value)]
                if isinstance(value, torch.nn.Module):
                    holder.lookouts.append(Lookout(place.path, _itself, _count_parts, _count_parts(value)))
        _prune(self._top)

    def _add(self, parent: _Holder, owner: Any, place: Place, fetch: Fetch) -> None:
        try:
            value = fetch(owner)
        except Exception:  # the holder's own __getattribute__ objects to the name
            return
        if place.via in (Via.CELL, Via.GLOBAL):  # the function may be gone while the variable lives on
            parent.holders.append(parent := _Holder(None, _variable_home(owner, place)))
            fetch = _variable_fetcher(place)
        if not isinstance(value, torch.Tensor):
            parent.lookouts.append(Lookout(place.path, fetch, _mark, _mark(value)))
            return
        parent.lookouts.append(Lookout(f"{place.path}.requires_grad", fetch, _requires_grad, value.requires_grad))
        is_in_module = any(isinstance(ancestor.holder, torch.nn.Module) for ancestor in place.lineage())
        if not is_in_module and id(value) not in self._of_modules and place.parent and place.parent.label != "params":
            parent.lookouts.append(lookout := Lookout(place.path, fetch, _mark_tensor, None))
            lookout.see(value)

    def changes(self) -> list[tuple[Lookout, Any]]:
        """List the lookouts whose places are no longer as they were seen, each with its present value."""
        changed: list[tuple[Lookout, Any]] = []
        _look(self._top, None, changed)
        return changed


def _look(holder: _Holder, parent: Any, changed: list[tuple[Lookout, Any]]) -> None:
    subject = None
    try:
        subject = strong(holder.fetch(parent)) if holder.fetch and parent is not None else holder.remembered()
        if holder.alias_of and subject is not None and subject is not holder.alias_of[1]():
            own = holder.alias_of[0].copy()  # the paths have parted
            holder.lookouts, holder.holders, holder.alias_of = own.lookouts, own.holders, None
        for lookout in holder.lookouts if subject is not None else ():
            value = lookout.fetch(subject)
            if value is not lookout.seen and (mark := lookout.mark(value)) is not lookout.seen and mark != lookout.seen:
                if lookout.checksum is not None and lookout.checksum == _mark_whole(value):
                    lookout.seen = mark  # tracing counts as a write, and an equal tensor will do
                else:
                    changed.append((lookout, value))
    except Exception:
        pass  # the loop has taken the object apart, so the step could not run in eager either
    for inner in holder.holders:
        _look(inner, subject, changed)


def _mark(value: Any) -> Any:
    if isinstance(value, SCALARS):
        return value if value == value else "nan"
    if isinstance(value, CONTAINERS):
        return len(value)
    if isinstance(value, torch.nn.Module):
        return type(value)
    value = getattr(value, "__func__", value) if isinstance(value, types.MethodType) else value
    return summary(value) if is_plain(value) or callable(value) or hasattr(value, "ndim") else type(value)


def _count_parts(value: Any) -> Any:
    return list(map(len, torch_private.module_stores(value))) if isinstance(value, torch.nn.Module) else None


def _requires_grad(value: Any) -> Any:
    return getattr(value, "requires_grad", None)


def _mark_tensor(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.is_meta or unusable(value):
        return type(value)
    writes = 0 if value.is_inference() else torch_private.write_count(value)
    is_sampled = value.is_cpu and value.is_contiguous()
    sample = as_bytes(plain(value).view(-1)[:: value.numel() // _SAMPLED + 1]).data if is_sampled else b""
    return id(value), writes, zlib.crc32(sample)


def _mark_whole(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.is_meta or unusable(value):
        return None
    return value.shape, value.dtype, checksum(value)


def _watched_in(walk: Walk, holder: Any) -> Iterator[Place]:
    for place in walk.children[id(holder)]:
        if isinstance(holder, torch.nn.Module) and place.via is Via.ATTRIBUTE and place.label in MODULE_INTERNALS:
            is_watched = place.label == "training" or place.label.endswith(("ward_hooks", "ward_pre_hooks"))
        elif isinstance(holder, torch.optim.Optimizer):
            is_watched = place.label == "param_groups"
        else:
            is_watched = walk.usage.may_depend_on(place) and (not is_constant(place.value) or walk.usage.reads(place))
        if is_watched:
            yield place


def _nothing() -> None:
    return None


def _itself(value: Any) -> Any:
    return value


def _fetcher(owner: Any, place: Place) -> Fetch | None:
    """Return the function that follows a link from its holder, or None for a link that cannot change."""
    via, label, key = place.via, place.label, place.key
    if via is Via.ATTRIBUTE:
        stores = torch_private.module_stores(owner) if isinstance(owner, torch.nn.Module) else ()
        for number in (number for number, store in enumerate(stores) if label in store):
            return lambda module: torch_private.module_stores(module)[number][label]
        return lambda holder: getattr(holder, label)
    if place.is_item and isinstance(key, SCALARS):
        # `get` would not add the key to a defaultdict.
        return (lambda holder: holder.get(key, UNSET)) if isinstance(owner, dict) else lambda holder: holder[key]
    if via is Via.CLASS:
        return _itself
    if via is Via.CELL:
        return lambda function: cell_value(function.__closure__[key])
    if via is Via.GLOBAL:
        variable = _remember(owner, place)
        return lambda _: variable()
    return None


def _variable_fetcher(place: Place) -> Fetch:
    name = place.label.rpartition(".")[2]
    return cell_value if place.via is Via.CELL else lambda namespace: namespace[name]


def _variable_home(function: Any, place: Place) -> Callable[[], Any]:
    """Return a getter for the cell or the globals that hold a variable."""
    function, key = getattr(function, "__func__", function), place.key
    if place.via is Via.CELL:
        return weak.cell_of(function, key)
    return (lambda: vars(sys.modules[key])) if key else weak.globals_of(function)


def _remember(owner: Any, place: Place) -> Callable[[], Any]:
    if place.via in (Via.CELL, Via.GLOBAL):
        fetch, home = _variable_fetcher(place), _variable_home(owner, place)
        return lambda: fetch(home())
    return weak.reference(owner if place.via is Via.CLASS else place.value)


def _prune(holder: _Holder) -> bool:
    holder.holders = list(filter(_prune, holder.holders))
    return bool(holder.lookouts or holder.holders or holder.alias_of)
