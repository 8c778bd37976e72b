"""Names element types, and converts the arrays of NumPy, JAX, PyTorch and users' runtimes to NumPy."""

import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trainhlo.errors import ArgumentError

# The element types that a signature may hold, by their names in PyTorch and NumPy.
DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bfloat16", "complex64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),  # safetensors 0.7 cannot write the two "fnuz" kinds
)
NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32"}


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def dtype_name(array: Any) -> str:
    return _name_of(array.dtype)


@functools.cache  # NumPy works a name out anew each time, which a small step would notice
def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_exact(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint"))


def is_float8(dtype: str) -> bool:
    return dtype.startswith("float8_")


def type_text(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def scaled(amount: int, unit: str) -> str:
    power = min((len(str(amount)) - 1) // 3, 5)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


def describe(value: Any) -> str:
    """Return a short description of a value for an error message, such as `float32[8,3]`."""
    if is_array(value):
        return type_text(dtype_name(value), value.shape)
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)[:80]
    return f"a {type(value).__name__}"


def spans_processes(array: Any) -> bool:
    """Return whether this is a JAX array of which this process holds only a part."""
    return not getattr(array, "is_fully_addressable", True) and not array.is_fully_replicated


def to_numpy(array: Any) -> np.ndarray:
    """Return the values of any library's array on the host. The result may share the array's memory."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if extended := getattr(ml_dtypes, dtype_name(array), None):  # bfloat16 and float8, which NumPy lacks
            return array.detach().cpu().view(getattr(torch, f"int{8 * array.itemsize}")).numpy().view(extended)
        return array.numpy(force=True)
    if spans_processes(array):
        raise ArgumentError("the array is sharded over processes: call save_state in each of them, then load_state")
    values = np.asarray(array)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def is_writable(array: Any) -> bool:
    """Return whether an array is NumPy's or PyTorch's. Those of JAX and of the runtimes cannot be written."""
    return isinstance(array, np.ndarray) or hasattr(array, "data_ptr")


def share_memory(first: Any, second: Any) -> bool:
    """Return whether a write to one array could show in another."""
    if all(hasattr(array, "data_ptr") and array.device.type != "cpu" for array in (first, second)):
        return first.data_ptr() == second.data_ptr() != 0
    return is_writable(first) and is_writable(second) and np.shares_memory(to_numpy(first), to_numpy(second))


def frozen(array: Any) -> np.ndarray:
    """Return a read-only copy, which no training step can change. A read-only NumPy array is not copied."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return array
    values = np.array(to_numpy(array), order="C")
    values.flags.writeable = False
    return values


def dense(array: np.ndarray) -> np.ndarray:
    """Return an array in row-major order. Repeated zeros, as in a new slot, take no memory until they are written."""
    if array.size > 1 and not any(array.strides) and not any(array.flat[:1].tobytes()):
        return np.zeros(array.shape, array.dtype)
    return np.asarray(array, order="C")


def digest(array: np.ndarray) -> str:
    """Return the SHA-256 of an array's type, as in `float32[8,3]`, followed by its bytes."""
    hasher = hashlib.sha256(describe(array).encode())
    hasher.update(dense(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def cast_if_fits(values: np.ndarray, dtype: str) -> np.ndarray | None:
    """Return the values in another dtype, or None if that would change an integer or overflow a float."""
    if values.dtype.kind in "OSU" or (values.dtype.kind == "c" and not dtype.startswith("complex")):
        return None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if is_exact(dtype):
            fits = np.array_equal(cast, values)
        else:
            fits = np.array_equal(np.isfinite(cast), np.isfinite(values))
    return cast if fits else None
