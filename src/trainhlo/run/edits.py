"""Does to the caller's arguments what the Python step would have done to them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import describe, is_writable, to_numpy
from trainhlo.artifact.signature import COPY, SET, Signature, edits_of, given_inputs
from trainhlo.errors import ArgumentError

Edit = Callable[[Any], Any]  # takes the value that the program has computed for it


def planned(signature: Signature, batch: tuple[Sequence[Any], dict[str, Any]]) -> list[Edit]:
    """Return a function for each of the signature's edits. Raises `ArgumentError` if an argument cannot take one."""
    edits: list[Edit] = []
    for how, place, result in edits_of(signature, signature.outputs):
        if how == COPY:
            name, array = signature.inputs[place].name, given_inputs(signature, *batch)[place]
            if not is_writable(array) or (isinstance(array, np.ndarray) and not array.flags.writeable):
                raise ArgumentError(
                    f"the step writes to its argument {name}, and this {type(array).__name__} cannot be written: pass "
                    "a NumPy or PyTorch array or, if you do not need the write, clone() it in the step and export again"
                )
            if math.prod(result.shape) != math.prod(array.shape):
                raise ArgumentError(
                    f"the step writes to its argument {name}, of which this process has only a part: clone() it in the "
                    "step, and export again"
                )
            edits.append(functools.partial(_copy, array))
        else:
            edits.append(_item_edit(batch, place, is_set=how == SET))
    return edits


def _copy(array: Any, result: Any) -> None:
    values = to_numpy(result).reshape(array.shape)  # each replica's rows may come as one row of their own
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        is_foreign = values.dtype.name.startswith(("bfloat16", "float8"))  # PyTorch cannot read these from NumPy
        array.detach().copy_(array.new_tensor(values.astype(np.float32) if is_foreign else values))


def _item_edit(batch: Any, path: Sequence[Any], is_set: bool) -> Edit:
    holder, (*way, key) = batch, path
    for step in way:
        container = tree.open_container(holder)
        holder = container and container.items.get(step)
    if isinstance(holder, list) and isinstance(key, int):
        return lambda value: operator.setitem(holder, slice(key, key + 1), [value] if is_set else [])
    if isinstance(holder, MutableMapping):
        return lambda value: operator.setitem(holder, key, value) if is_set else holder.pop(key)
    if dataclasses.is_dataclass(holder) and key in (field.name for field in dataclasses.fields(holder)):
        return functools.partial(setattr, holder, key)
    raise ArgumentError(
        f"the step changes the item {key!r} of an argument, and {describe(holder)} cannot take that: pass the type "
        "that the step was exported with"
    )
