"""The kinds of state, and the one place that reads a tensor's kind and owner from its name.

An export knows both, and records them in each `TensorSpec`. Names are read only where there is nothing else: in an
artifact that lacks the two fields, in a signature made by another route, and in the plain dict that `restore` gets.
"""

import re
from collections.abc import Collection, Iterable

PARAMETER = "parameter"
BUFFER = "buffer"  # any other tensor outside an optimizer
SLOT = "slot"  # an entry of `optimizer.state`, such as Adam's `exp_avg`
HYPER_PARAMETER = "hyper-parameter"
FLAG = "flag"  # `<optimizer>.stepped`, `<name>.exists` and `<name>.is_tensor`
KEY = "key"  # `rng`
VARIABLE = "variable"  # a Python number that the step changes
KINDS = (PARAMETER, BUFFER, SLOT, HYPER_PARAMETER, FLAG, KEY, VARIABLE)

RNG = "rng"
STEPPED = "stepped"  # `<optimizer>.stepped` is False until an optimizer whose first step differs has taken it
EXISTS = "exists"  # `<name>.exists` is False while PyTorch would not have that tensor, which holds zeros meanwhile
IS_TENSOR = "is_tensor"  # `<name>.is_tensor` tells `restore` that a scalar is no Python number
GRADIENT = "grad"  # `<parameter>.grad`
_GROUPS = ".param_groups."
_STATISTICS = ("running_mean", "running_var")


def owner_of(name: str, keys: Iterable[str]) -> str | None:
    """Return the key, among those of `state=`, that a name belongs to. A key may hold dots, so the longest wins."""
    return max((key for key in keys if name == key or name.startswith(f"{key}.")), key=len, default=None)


def optimizer_keys(names: Iterable[str]) -> list[str]:
    """Return the keys of the optimizers that have hyper-parameters among the names."""
    return list(dict.fromkeys(name.partition(_GROUPS)[0] for name in names if _GROUPS in name))


def kind_in_optimizer(name: str, key: str) -> str | None:
    """Return the kind of a name that belongs to the optimizer `key`, or None if an optimizer has no such name."""
    rest = name.removeprefix(key)
    if rest.startswith(_GROUPS):
        # A parameter that no declared module holds is named by its place in the optimizer.
        return PARAMETER if re.fullmatch(r"\d+\.params\.\d+", rest.removeprefix(_GROUPS)) else HYPER_PARAMETER
    return SLOT if rest.startswith(".state.") else FLAG if rest == f".{STEPPED}" else None


def kind_and_owner(name: str, dtype: str, optimizers: Collection[str]) -> tuple[str, str | None]:
    """Work out a tensor's kind and owner from its name, given the `optimizer_keys` of its state.

    A name does not say whether a model's tensor is trained. Integers, booleans and running statistics count as
    buffers, and the rest as parameters.
    """
    if name == RNG:
        return KEY, None
    if (key := owner_of(name, optimizers)) and (kind := kind_in_optimizer(name, key)):
        return kind, key
    is_buffer = dtype.startswith(("int", "uint", "bool")) or name.rpartition(".")[2] in _STATISTICS
    return BUFFER if is_buffer else PARAMETER, name.partition(".")[0]
