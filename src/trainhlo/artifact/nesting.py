"""Describes as JSON how a step's arguments and outputs nest, so that a loaded step takes and returns the same trees.

A nesting is `{"tensor": name}`, `{"constant": value}`, `{"float": text}`, or a container:
`{"kind": "tuple" | "list" | "dict" | "namedtuple" | "dataclass", "items": [...]}`, the last three with `"keys"`.
A container whose type is registered with PyTorch's pytree also has `"registered"` and `"context"`, and a dict whose
items are also its attributes has `"attributes"`.
"""

import ast
import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe
from trainhlo.errors import ArgumentError, printable

Nesting = dict[str, Any]
_ITEMS_SHOWN = 6


def nesting_of(value: Any, name: str, name_leaf: Callable[[str, Any], str], depth: int = 0) -> Nesting:
    """Describe the tree `value`, which is called `name` and lies `depth` levels deep in a larger one.

    `name_leaf(path, array)` is called for each array in order, with a path such as `batch.x`, and returns its name.
    """

    def dotted(path: tree.Path) -> str:
        return ".".join(map(str, (name, *path[depth:])))

    def of_constant(path: tree.Path, constant: Any) -> Nesting:
        if any(cls.__name__ == "Cache" for cls in type(constant).__mro__):
            raise ArgumentError(
                f"{dotted(path)} is {describe(constant)}, which a step cannot take or return: "
                "call the model with use_cache=False"
            )
        if not tree.is_constant(constant):
            raise ArgumentError(
                f"{dotted(path)} is {describe(constant)}, which a step cannot take or return: use tensors, numbers, "
                "strings and None, in tuples, lists, dicts, dataclasses and types registered with PyTorch's pytree"
            )
        # JSON has no infinity, and its tools rewrite 1.0 as 1.
        return {"float": repr(constant)} if isinstance(constant, float) else {"constant": constant}

    def of_array(path: tree.Path, array: Any) -> Nesting:
        return {"tensor": name_leaf(dotted(path), array)}

    return tree.walk(value, of_array, functools.partial(_of_container, name), of_constant, path=(None,) * depth)


def _of_container(name: str, container: tree.Container, items: list[Nesting]) -> Nesting:
    for key in container.items:
        if not isinstance(key, str | int):
            raise ArgumentError(f"a dict in {name} has the key {key!r}: use strings or integers as keys")
    nesting: Nesting = {"kind": container.kind}
    if container.kind in ("namedtuple", "dataclass"):
        nesting["type"] = type(container.value).__name__
    if container.kind not in ("tuple", "list"):
        nesting["keys"] = list(container.items)
    if container.kind == "dict" and (attributes := _attributes_of(container)):
        nesting["attributes"] = attributes
    if container.registration:
        context = _context_of(container)
        # A call's context is compared with this text, so the text must show the value and not where it lies.
        if " at 0x" in context or tree.leaves(container.registration.context):
            raise ArgumentError(
                f"a {type(container.value).__name__} in {name} has the pytree context {context[:200]}, which a call "
                "cannot be checked against: make tensors children, and keep only values with a repr in the context"
            )
        nesting |= {"registered": _qualified_name(type(container.value)), "context": context}
    return nesting | {"items": items}


def _attributes_of(container: tree.Container) -> list[str]:
    value = container.value
    if type(value) is dict or not all(
        isinstance(key, str) and getattr(value, key, None) is item for key, item in container.items.items()
    ):
        return []
    if isinstance(value, AttributeDict):
        return list(value._attributes)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return list(dict.fromkeys([*container.items, *fields]))


def _context_of(container: tree.Container) -> str:
    return repr(container.registration and container.registration.context)


def _qualified_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def tensor_names(nesting: Nesting, depth: int = 0) -> list[str]:
    """Return the names in a nesting, in order. Reads all of it, so a malformed one raises here and not in a call."""
    if depth > tree.MAX_DEPTH:
        raise tree.too_deep()
    if "tensor" in nesting:
        return [nesting["tensor"]]
    if "kind" not in nesting:
        _constant(nesting)
        return []
    names = [name for item in nesting["items"] for name in tensor_names(item, depth + 1)]
    _build(nesting, nesting["items"])
    return names


def text_of(nesting: Nesting, of_tensor: Callable[[str], str]) -> str:
    """Show a nesting much as Python would, with `of_tensor(name)` for each tensor."""
    if "kind" not in nesting:
        return of_tensor(nesting["tensor"]) if "tensor" in nesting else describe(_constant(nesting))
    opening, closing = {"dict": ("{", "}"), "list": ("[", "]")}.get(nesting["kind"], ("(", ")"))
    return printable(f"{nesting.get('type', '')}{opening}{', '.join(_items_text(nesting, of_tensor))}{closing}")


def arguments_text(nesting: dict[str, Nesting], of_tensor: Callable[[str], str]) -> str:
    """Show the "args" and "kwargs" of a call."""
    items = _items_text(nesting["args"], of_tensor) + _items_text(nesting["kwargs"], of_tensor)
    return printable(f"({', '.join(items)})")


def _items_text(nesting: Nesting, of_tensor: Callable[[str], str]) -> list[str]:
    items = [text_of(item, of_tensor) for item in nesting["items"][:_ITEMS_SHOWN]]
    items = [f"{key}={item}" for key, item in zip(nesting["keys"], items, strict=False)] if "keys" in nesting else items
    return items + ["..."] * (len(nesting["items"]) > _ITEMS_SHOWN)


def _constant(nesting: Nesting) -> Any:
    return float(nesting["float"]) if "float" in nesting else nesting["constant"]


def flatten(nesting: Nesting, value: Any, path: str) -> Iterator[Any]:
    """Yield what `value` has where the nesting has tensors. Raises `ArgumentError` for a tree of another structure."""
    if "tensor" in nesting:
        yield value
        return
    if "kind" not in nesting:
        traced = _constant(nesting)
        if not tree.is_constant(value) or (value != traced and repr(value) != repr(traced)):
            raise ArgumentError(
                f"{path} is {describe(value)}, but the step was exported with the constant {traced!r}: "
                "pass that value, or export with a tensor in its place"
            )
        return
    container = tree.open_container(value) or tree.Container(value, "", {})
    kind, items, expected, count = container.kind, container.items, nesting["kind"], len(nesting["items"])
    keys = nesting.get("keys", range(count))
    if container.registration and _context_of(container) != nesting.get("context", "None"):
        raise ArgumentError(
            f"{path} has the pytree context {_context_of(container)[:200]}, but the step was exported with "
            f"{nesting.get('context')}: pass that, or export with a tensor for what varies"
        )
    # A DataLoader gives lists where its dataset gives tuples, so the two stand for each other.
    if kind in tree.SEQUENCES and expected in tree.SEQUENCES and not kind == expected == "namedtuple":
        if len(items) != count:
            raise ArgumentError(f"{path} has {len(items)} items, but the step takes {count}")
        items = dict(zip(keys, items.values(), strict=True))
    elif not kind or kind in ("tuple", "list") or expected in ("tuple", "list"):
        raise ArgumentError(f"{path} is {describe(value)}, but the step takes a {expected} of {count} items")
    if items.keys() != set(keys):
        raise ArgumentError(f"{path} has the keys {list(items)}, but the step takes {list(keys)}")
    for key, item in zip(keys, nesting["items"], strict=True):
        yield from flatten(item, items[key], f"{path}.{key}")


def unflatten(nesting: Nesting, arrays: Iterator[Any]) -> Any:
    """Build the tree that a nesting describes, with the next of `arrays` for each tensor."""
    if "tensor" in nesting:
        return next(arrays)
    if "kind" not in nesting:
        return _constant(nesting)
    items = [unflatten(item, arrays) for item in nesting["items"]]
    registration = _find_registration(nesting) if "registered" in nesting else None
    return registration.unflatten(items, registration.context) if registration else _build(nesting, items)


def _find_registration(nesting: Nesting) -> tree.Registration | None:
    """The user's own type can be built only if this process has registered it, and its context is a literal."""
    entries = [entry for cls, entry in tree.registered_types().items() if _qualified_name(cls) == nesting["registered"]]
    try:
        return tree.Registration(entries[-1].unflatten_fn, ast.literal_eval(nesting["context"])) if entries else None
    except (SyntaxError, ValueError):
        return None


def _build(nesting: Nesting, items: list[Any]) -> Any:
    kind = nesting["kind"]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        pairs = zip(nesting["keys"], items, strict=True)
        return AttributeDict(map(str, nesting["attributes"]), pairs) if "attributes" in nesting else dict(pairs)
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


class AttributeDict(dict[Any, Any]):
    """A dict whose items can be read by attribute and by position.

    It stands for a dict such as a `ModelOutput`. Of its `attributes`, those that it lacks are None.
    """

    def __init__(self, attributes: Iterable[str], items: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(items)
        self._attributes = tuple(attributes)
        for library in ("jax.tree_util", "torch.utils._pytree"):
            if library in sys.modules:
                _register(library)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_attributes", ()):
            raise AttributeError(f"the step's output has no {name!r}")
        return self.get(name)

    def __missing__(self, key: Any) -> Any:
        if type(key) is not int:
            raise KeyError(key)
        return list(self.values())[key]


@functools.cache
def _register(library: str) -> None:
    """Have a library's tree functions enter an `AttributeDict`, as they do a plain dict."""

    def flatten(record: AttributeDict) -> tuple[list[Any], Any]:
        return list(record.values()), (record._attributes, tuple(record))

    def unflatten(*parts: Any) -> AttributeDict:
        (attributes, keys), values = parts if library.startswith("jax") else reversed(parts)
        return AttributeDict(attributes, zip(keys, values, strict=True))

    sys.modules[library].register_pytree_node(AttributeDict, flatten, unflatten)
