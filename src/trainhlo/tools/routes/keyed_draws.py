"""Makes random ops draw from the state's key in plain torch ops, which any tracer of PyTorch code can follow."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainhlo.artifact.state_names import RNG
from trainhlo.aten import torch_private
from trainhlo.aten.randomness import draws, threefry
from trainhlo.objects.backends import plain_kernels


class _Words:
    """Unsigned 32-bit arithmetic for `threefry`. It is done on int32, since PyTorch has hardly any ops for uint32."""

    def __init__(self, bits: torch.Tensor) -> None:
        self.bits = bits

    def _apply(self, op: Callable[..., torch.Tensor], other: Any) -> _Words:
        return _Words(op(self.bits, other.bits if isinstance(other, _Words) else self.bits.new_full((1,), int(other))))

    def __getitem__(self, index: slice) -> _Words:
        return _Words(self.bits[index])

    def __add__(self, other: Any) -> _Words:
        return self._apply(torch.add, other)

    def __xor__(self, other: Any) -> _Words:
        return self._apply(torch.bitwise_xor, other)

    def __or__(self, other: Any) -> _Words:
        return self._apply(torch.bitwise_or, other)

    def __lshift__(self, count: Any) -> _Words:
        return self._apply(torch.bitwise_left_shift, count)

    def __rshift__(self, count: Any) -> _Words:
        with_sign = self._apply(torch.bitwise_right_shift, count)
        return with_sign._apply(torch.bitwise_and, 2 ** (32 - int(count)) - 1)


def uniform(rng: torch.Tensor, ordinal: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Draw what `threefry.uniform` draws with the key of that ordinal. `rng` is int32."""
    zero = _Words(rng.new_zeros(1))
    key = torch.cat([half.bits for half in threefry.threefry(_Words(rng), zero + ordinal, zero)])
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=rng.device)
    words, _ = threefry.threefry(_Words(key), _Words(counter), zero)
    return ((words >> 8).bits.float() * 2**-24).reshape(shape)


class _LastResult(torch_private.PlainDispatchMode):
    """Notes a result as dispatch modes see it. For a lazy tensor that is not the object that Python code holds."""

    result: torch.Tensor | None = None  # stays None under torchax, which converts types above the modes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.result = op(*args, **(kwargs or {}))
        return self.result


class _PyTorchsAttention(TorchFunctionMode):
    """Keeps a tracer from putting in an attention of its own, as torchax would, whose dropout we could not feed."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        with torch_private.without_function_modes() if is_attention else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def keyed_draws(state: MutableMapping[str, torch.Tensor]) -> Iterator[None]:
    """Make dropout and the other random ops of a block use the state's key, in ops that any tracer can follow.

    They get the random numbers that the reference of a `Route` has, and that a step from `export` would get.

    Args:
        state: Traced tensors by state name. Its "rng" is replaced by that of the next step. If it has none, the block
            runs as it is.

    Returns:
        A context manager.

    Raises:
        ExportError: The block has a random op that cannot be written in terms of uniform samples.
    """
    if RNG not in state:
        yield
        return
    rng, ordinals = state[RNG], itertools.count()
    with _LastResult() as seen:
        bits = rng.to(torch.int32)
    below_modes = bits if seen.result is None else seen.result
    with (
        plain_kernels(),
        _PyTorchsAttention(),
        draws.SuppliedSamples(lambda shape, _: uniform(below_modes, next(ordinals), shape)),
    ):
        yield
    state[RNG] = (bits + torch.arange(2, dtype=torch.int32, device=rng.device)).to(rng.dtype)
