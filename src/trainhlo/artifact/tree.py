"""Walks trees: values nested in tuples, lists, dicts, dataclasses and types registered with PyTorch's pytree.

By default the leaves are arrays of any library, as in a step's batch and outputs. With `of=`, the leaves are the
instances of a type, and only tuples, lists and dicts are entered, as suits the arguments of an op.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from trainhlo.artifact.arrays import is_array
from trainhlo.errors import ArgumentError

MAX_DEPTH = 32
SEQUENCES = ("tuple", "list", "namedtuple")
Path = tuple[Any, ...]  # the keys that lead from the root to a value


class Registration(NamedTuple):
    """How PyTorch's pytree puts an instance of a registered type together again."""

    unflatten: Callable[[list[Any], Any], Any]
    context: Any  # what the instance holds beside its children


class Container(NamedTuple):
    """One level of a tree, opened."""

    value: Any
    kind: str  # "tuple", "list", "dict", "namedtuple" or "dataclass"
    items: dict[Any, Any]
    registration: Registration | None = None


def leaves(tree: Any, of: Any = None) -> list[Any]:
    """Return the leaves of a tree, in order."""
    matches: list[Any] = []
    if of is None:
        walk(tree, lambda _, leaf: matches.append(leaf))
    else:
        _collect((tree,), of, matches, MAX_DEPTH + 2)
    return matches


def map_leaves(
    function: Callable[[Any], Any], tree: Any, of: Any = None, *, freeze: bool = False, others_too: bool = False
) -> Any:
    """Return a copy of a tree with `function` applied to each leaf and, with `others_too`, to constants and the like.

    With `of` and `freeze`, lists become tuples.
    """
    if of is not None:
        return _mapped(function, (tree,), of, freeze, MAX_DEPTH + 2)[0]
    on_other = (lambda _, value: function(value)) if others_too else None
    return walk(tree, lambda _, leaf: function(leaf), rebuilt, on_other)


# Tracing goes through each op's arguments a dozen times, so these two keep no paths, and make no call for a number.
def _collect(items: Iterable[Any], of: Any, matches: list[Any], depth: int) -> None:
    for item in items:
        if depth < 0:
            raise too_deep()
        if isinstance(item, of):
            matches.append(item)
        elif isinstance(item, (tuple, list, dict)):
            _collect(item.values() if isinstance(item, dict) else item, of, matches, depth - 1)


def _mapped(function: Callable[[Any], Any], items: Iterable[Any], of: Any, freeze: bool, depth: int) -> list[Any]:
    results = []
    for item in items:
        if depth < 0:
            raise too_deep()
        if isinstance(item, of):
            item = function(item)
        elif isinstance(item, dict):
            item = dict(zip(item, _mapped(function, item.values(), of, freeze, depth - 1), strict=True)) if item else {}
        elif isinstance(item, (tuple, list)):
            inner = _mapped(function, item, of, freeze, depth - 1)
            item = inner if isinstance(item, list) and not freeze else tuple(inner)
        results.append(item)
    return results


def walk(
    tree: Any,
    on_leaf: Callable[[Path, Any], Any],
    on_container: Callable[[Any, list[Any]], Any] | None = None,
    on_other: Callable[[Path, Any], Any] | None = None,
    of: Any = None,
    path: Path = (),
) -> Any:
    """Visit a tree depth first, and return what the callbacks make of it.

    `on_container(container, results)` gets the results for a container's items, with the `Container` or, under `of`,
    the tuple, list or dict itself. `on_other` gets what is neither a leaf nor a container; by default that is kept.
    """
    container: Any
    if of is None:
        container = open_container(tree)
        if container is None and is_array(tree):
            return on_leaf(path, tree)
        items = container and container.items.items()
    elif isinstance(tree, of):
        return on_leaf(path, tree)
    else:
        container = tree
        items = enumerate(tree) if isinstance(tree, (tuple, list)) else tree.items() if isinstance(tree, dict) else None
    if items is None:
        return tree if on_other is None else on_other(path, tree)
    results = []
    for key, item in items:
        if len(path) > MAX_DEPTH:  # one more, for `(args, kwargs)`; the signature holds the exact limit
            raise too_deep()
        results.append(walk(item, on_leaf, on_container, on_other, of, (*path, key)))
    return on_container and on_container(container, results)


def too_deep() -> ArgumentError:
    return ArgumentError(f"arguments and outputs may be nested at most {MAX_DEPTH} deep, and may not hold themselves")


def is_constant(value: Any) -> bool:
    """Return whether a value can be fixed in a signature."""
    return value is None or isinstance(value, bool | int | float | str)


def open_container(tree: Any) -> Container | None:
    """Return a value's kind and items, or None if it is no container."""
    plain = _open_plain(tree)
    registered = None if type(tree) in (tuple, list, dict) else _open_registered(tree)
    # A registered dataclass or dict keeps its field names, unless its fields miss what the registration knows.
    return plain if registered is None or (plain is not None and _shows_the_same(plain, registered)) else registered


def registered_types() -> Mapping[Any, Any]:
    """Return PyTorch's pytree registry, which is private. It is empty in a process that has not imported torch."""
    pytree = sys.modules.get("torch.utils._pytree")
    return {} if pytree is None else pytree.SUPPORTED_NODES


def _open_plain(tree: Any) -> Container | None:
    if isinstance(tree, Mapping):
        return Container(tree, "dict", dict(tree.items()))
    if isinstance(tree, tuple | list):
        # PyTorch's own result tuples, such as that of `max`, name their fields in `__match_args__` only.
        if fields := getattr(tree, "_fields", None) or getattr(tree, "__match_args__", None):
            return Container(tree, "namedtuple", dict(zip(fields, tree, strict=True)))
        return Container(tree, "tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree)))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type) and not is_array(tree):
        return Container(
            tree, "dataclass", {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        )
    return None


def _open_registered(tree: Any) -> Container | None:
    entry = registered_types().get(type(tree))
    if entry is None or isinstance(tree, sys.modules["torch"].Tensor):
        return None
    children, context = entry.flatten_fn(tree)
    children, registration = list(children), Registration(entry.unflatten_fn, context)
    keys = [key for key, _ in entry.flatten_with_keys_fn(tree)[0]] if entry.flatten_with_keys_fn else []
    for kind, field in (("namedtuple", "name"), ("dict", "key")):  # the fields of GetAttrKey and MappingKey
        names = [getattr(key, field, None) for key in keys]
        if names and all(isinstance(name, str | int) for name in names) and len(set(names)) == len(children):
            return Container(tree, kind, dict(zip(names, children, strict=True)), registration)
    return Container(tree, "tuple", dict(enumerate(children)), registration)


def _shows_the_same(plain: Container, registered: Container) -> bool:
    def contents(container: Container) -> dict[int, Any]:
        by_id: dict[int, Any] = {}
        walk(container.items, lambda *_: None, on_other=lambda _, value: by_id.update({id(value): value}), of=())
        return {key: value for key, value in by_id.items() if not is_constant(value)}

    fields, children = contents(plain), contents(registered)
    others = (value for key, value in fields.items() if key not in children)
    return children.keys() <= fields.keys() and all(is_array(other) or _open_plain(other) for other in others)


def rebuilt(container: Container, items: list[Any]) -> Any:
    original, kind, cls = container.value, container.kind, type(container.value)
    if container.registration:
        return container.registration.unflatten(items, container.registration.context)
    if kind in SEQUENCES:
        return getattr(cls, "_make", cls)(items)
    by_key = dict(zip(container.items, items, strict=True))
    if kind == "dict" and not isinstance(original, MutableMapping):
        return cls(by_key)
    result = copy.copy(original)
    for key, item in by_key.items():
        if kind == "dict":
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # also when the dataclass is frozen
    return result
