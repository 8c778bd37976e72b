"""Nested arguments and results: finding their arrays, and describing their nesting as JSON.

A nesting is `{"tensor": name}`, `{"constant": value}`, `{"float": text}`, or a container:
`{"kind": "tuple" | "list" | "dict" | "namedtuple" | "dataclass", "items": [...]}`, the last three with `"keys"`.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from trainhlo.artifact.arrays import describe, is_array
from trainhlo.errors import ArgumentError

Nesting = dict[str, Any]
MAX_DEPTH = 32
_SEQUENCES = ("tuple", "list", "namedtuple")


def _children(tree: Any) -> tuple[str, dict[Any, Any]] | None:
    """A container's kind and its items by key, or None for a leaf."""
    if isinstance(tree, Mapping):
        return "dict", dict(tree.items())
    if isinstance(tree, tuple | list):
        # PyTorch's own result tuples, such as that of `max`, name their fields in `__match_args__` only.
        if fields := getattr(tree, "_fields", None) or getattr(tree, "__match_args__", None):
            return "namedtuple", dict(zip(fields, tree, strict=True))
        return "tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type) and not is_array(tree):
        return "dataclass", {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArgumentError(
            f"arguments and outputs may be nested at most {MAX_DEPTH} deep, and may not hold themselves"
        )


def leaves(tree: Any) -> list[Any]:
    """The tree's arrays, in the order of the signature."""
    return list(_leaves(tree, 0))


def _leaves(tree: Any, depth: int) -> Iterator[Any]:
    _check_depth(depth)
    if container := _children(tree):
        for item in container[1].values():
            yield from _leaves(item, depth + 1)
    elif is_array(tree):
        yield tree


def map_leaves(fn: Callable[[Any], Any], tree: Any, _depth: int = 0) -> Any:
    """A copy of the tree, in the same container types, with `fn` applied to each array."""
    _check_depth(_depth)
    container = _children(tree)
    if container is None:
        return fn(tree) if is_array(tree) else tree
    kind, cls = container[0], type(tree)
    items = {key: map_leaves(fn, item, _depth + 1) for key, item in container[1].items()}
    if kind in _SEQUENCES:
        return getattr(cls, "_make", cls)(list(items.values()))
    if kind == "dict" and not isinstance(tree, MutableMapping):
        return cls(items)
    result = copy.copy(tree)
    for key, item in items.items():
        if kind == "dict":
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # also when the dataclass is frozen
    return result


def nesting_of(tree: Any, path: str, name_leaf: Callable[[str, Any], str], depth: int = 0) -> Nesting:
    """Describes a tree. `name_leaf(path, array)` is called for each array in order, and gives its name."""
    _check_depth(depth)
    container = _children(tree)
    if container is None:
        if is_array(tree):
            return {"tensor": name_leaf(path, tree)}
        if isinstance(tree, float):
            return {"float": repr(tree)}  # JSON has no infinity, and its tools rewrite 1.0 as 1
        if tree is None or isinstance(tree, bool | int | str):
            return {"constant": tree}
        raise ArgumentError(
            f"{path} is {describe(tree)}, which a step cannot take or return: use tensors, numbers, strings and None, "
            "in tuples, lists, dicts and dataclasses"
        )
    kind, items = container
    for key in items:
        if not isinstance(key, str | int):
            raise ArgumentError(f"{path} has the key {key!r}: use strings or integers as keys")
    nesting: Nesting = {"kind": kind}
    if kind in ("namedtuple", "dataclass"):
        nesting["type"] = type(tree).__name__
    if kind not in ("tuple", "list"):
        nesting["keys"] = list(items)
    nesting["items"] = [nesting_of(item, f"{path}.{key}", name_leaf, depth + 1) for key, item in items.items()]
    return nesting


def tensor_names(nesting: Nesting, depth: int = 0) -> list[str]:
    """The names in a nesting, in order. Reads all of it, so a malformed one raises here and not in a later call."""
    _check_depth(depth)
    if "tensor" in nesting:
        return [nesting["tensor"]]
    if "kind" not in nesting:
        _constant(nesting)
        return []
    names = [name for item in nesting["items"] for name in tensor_names(item, depth + 1)]
    _build(nesting, nesting["items"])
    return names


def _constant(nesting: Nesting) -> Any:
    return float(nesting["float"]) if "float" in nesting else nesting["constant"]


def flatten(nesting: Nesting, tree: Any, path: str) -> Iterator[Any]:
    """The values that stand where the nesting has tensors. Refuses a tree of another structure."""
    if "tensor" in nesting:
        yield tree
        return
    if "kind" not in nesting:
        traced = _constant(nesting)
        comparable = tree is None or isinstance(tree, bool | int | float | str)
        if not comparable or (tree != traced and repr(tree) != repr(traced)):
            raise ArgumentError(
                f"{path} is {describe(tree)}, but the step was exported with the constant {traced!r}: "
                "pass that value, or export with a tensor in its place"
            )
        return
    kind, items = _children(tree) or ("", {})
    expected, count = nesting["kind"], len(nesting["items"])
    keys = nesting.get("keys", range(count))
    # A DataLoader gives lists where its dataset gives tuples, so the two stand for each other.
    if kind in _SEQUENCES and expected in _SEQUENCES and not kind == expected == "namedtuple":
        if len(items) != count:
            raise ArgumentError(f"{path} has {len(items)} items, but the step takes {count}")
        items = dict(zip(keys, items.values(), strict=True))
    elif not kind or kind in ("tuple", "list") or expected in ("tuple", "list"):
        raise ArgumentError(f"{path} is {describe(tree)}, but the step takes a {expected} of {count} items")
    if items.keys() != set(keys):
        raise ArgumentError(f"{path} has the keys {list(items)}, but the step takes {list(keys)}")
    for key, item in zip(keys, nesting["items"], strict=True):
        yield from flatten(item, items[key], f"{path}.{key}")


def unflatten(nesting: Nesting, arrays: Iterator[Any]) -> Any:
    if "tensor" in nesting:
        return next(arrays)
    if "kind" not in nesting:
        return _constant(nesting)
    return _build(nesting, [unflatten(item, arrays) for item in nesting["items"]])


def _build(nesting: Nesting, items: list[Any]) -> Any:
    kind = nesting["kind"]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        return dict(zip(nesting["keys"], items, strict=True))
    return _record_type(kind, nesting["type"], tuple(nesting["keys"]))(*items)


@functools.cache
def _record_type(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    """A class with the same fields as the user's, which a loaded step must not import."""
    name = name if name.isidentifier() else "Record"
    if kind == "namedtuple":
        return collections.namedtuple(name, fields, rename=True)
    if kind == "dataclass":
        return dataclasses.make_dataclass(name, fields)
    raise ValueError(f"unknown container {kind!r}")
