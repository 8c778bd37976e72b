"""Takes a call apart into its batch, which are the program's inputs, and the rest, which are objects like any other.

So a number that is passed is guarded, or made an input, just as one in a variable is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe, is_array
from trainhlo.aten import torch_private
from trainhlo.aten.source import refuse
from trainhlo.errors import ArgumentError
from trainhlo.jitting.routes import Route
from trainhlo.objects.arguments import Arguments
from trainhlo.objects.away import own_class
from trainhlo.objects.contents import Contents
from trainhlo.objects.entries import is_number
from trainhlo.objects.place import UNSET
from trainhlo.objects.variants import Variant

Batch = tuple[tuple[Any, ...], dict[str, Any]]


class Call(NamedTuple):
    """One call's arguments."""

    key: Any  # equal for calls that one program can take: the nesting, the tensors' types, and PyTorch's modes
    tensors: list[torch.Tensor]
    others: dict[tree.Path, Any]  # by their paths in `(args, kwargs)`


def parse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    key: list[Any] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()]
    key += [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    key += torch_private.global_hooks()
    call = Call(key, [], {})
    for part, items in enumerate((enumerate(args), kwargs.items())):
        for name, value in items:
            key.append(name)
            if _is_data(value) or _is_batch(value, name):
                _add(call, value, (part, name))
            else:
                key.append(None)
                call.others[part, name] = value
    return Call(tuple(key), call.tensors, call.others)


def _is_data(value: Any) -> bool:
    """Return whether a value is a tensor other than a weight, or an input that is to get a gradient."""
    is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    return is_tensor and not (value.requires_grad and value.is_leaf)


def _is_batch(value: Any, name: Any) -> bool:
    """Return whether a value is a container of data, with nothing beside them but constants."""
    tensors = []
    for leaf in _leaves(value):
        if not is_array(leaf):
            return False
        tensors.append(leaf)
    if foreign := [array for array in tensors if not isinstance(array, torch.Tensor)]:
        raise ArgumentError(
            f"the step's argument {name!r} holds a {type(foreign[0]).__name__} ({describe(foreign[0])}), whose values "
            "would be frozen in the program: pass torch.as_tensor(...) of it"
        )
    return bool(tensors) and all(map(_is_data, tensors))


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield what a tree has beside constants."""
    if depth < tree.MAX_DEPTH and (container := tree.open_container(value)):
        for item in container.items.values():
            yield from _leaves(item, depth + 1)
    elif not tree.is_constant(value) and not isinstance(value, np.generic):
        yield value


def _add(call: Call, value: Any, path: tree.Path) -> None:
    if isinstance(value, torch.Tensor):
        call.key.append((own_class(value), value.shape, value.dtype, value.device, value.requires_grad))
        call.tensors.append(value)
    elif container := tree.open_container(value):
        context = repr(container.registration.context) if container.registration else None
        call.key.append((type(value), tuple(container.items), context))
        for name, item in container.items.items():
            _add(call, item, (*path, name))
    elif isinstance(value, (str, bool)) or value is None:
        call.key.append(repr(value))
    else:
        call.key.append(None)
        call.others[path] = value


def replaced(value: Any, items: Mapping[tree.Path, Any], path: tree.Path = ()) -> Any:
    """Return a tree with other items at some paths. Only the containers on the way to those are copied."""
    if path in items:
        return items[path]
    container = tree.open_container(value) if any(path == end[: len(path)] for end in items) else None
    if container is None:
        return value
    return tree.rebuilt(container, [replaced(item, items, (*path, key)) for key, item in container.items.items()])


@dataclass(eq=False)
class PartialVariant(Variant):
    """A variant whose example lacks some arguments.

    Attributes:
        supplied: For each of those, by its path, the function that gives it from what the example has there.
        reported: The places whose values a call returns beside its outputs, by name.
    """

    supplied: dict[tree.Path, Callable[[Any], Any]] = field(default_factory=dict)
    reported: dict[str, Route] | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = args, kwargs
        whole = replaced(batch, {path: supply(_at(batch, path)) for path, supply in self.supplied.items()})
        copies = Arguments([[_at(whole, path[:2]) for path in self.supplied if path[2:]]])
        with torch_private.without_function_modes():
            tracked = [tensor for tensor in tree.leaves(batch) if tensor.requires_grad]
        outputs = self.function(*whole[0], **whole[1])
        if copies.beside(None, ()):
            refuse(
                "the step changes an argument that holds both tensors and numbers", "Pass the numbers by themselves."
            )
        if any(tensor.is_leaf and tensor.grad is not None for tensor in tracked):
            refuse(
                "the step differentiates through an argument, into what was computed outside it",
                "Pass it detached, or compute it inside the step.",
            )
        if self.reported is None:
            return outputs
        contents = Contents([self.function], (), everywhere=True)
        left = {name: route.follow(contents).value for name, route in self.reported.items()}
        return outputs, {
            name: None if value is UNSET or not _is_result(value) else value for name, value in left.items()
        }


def _is_result(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_number(value)


def _at(value: Any, path: tree.Path) -> Any:
    for key in path:
        value = tree.open_container(value).items[key]  # type: ignore[union-attr]
    return value
