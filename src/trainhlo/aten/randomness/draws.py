"""Writes PyTorch's random ops in terms of uniform draws, so that the program and the reference draw alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainhlo.aten import preconditions, schemas, torch_private
from trainhlo.aten.randomness import gamma
from trainhlo.aten.source import note, refuse

Uniform = Callable[[Any], torch.Tensor]  # shape -> float32 in [0, 1)

aten = torch.ops.aten

# The distribution of each random op that the program can draw from.
_DISTRIBUTIONS = {
    packet: distribution
    for distribution, packets in {
        "bernoulli": (aten.bernoulli, aten.bernoulli_),
        "cauchy": (aten.cauchy, aten.cauchy_),
        "dirichlet": (aten._sample_dirichlet,),
        "dropout": (aten.native_dropout,),
        "exponential": (aten.exponential, aten.exponential_),
        "gamma": (aten._standard_gamma,),
        "geometric": (aten.geometric, aten.geometric_),
        "log_normal": (aten.log_normal, aten.log_normal_),
        "multinomial": (aten.multinomial,),
        "normal": (aten.normal, aten.normal_, aten.normal_functional),
        "rand": (aten.rand, aten.rand_like),
        "randint": (aten.randint, aten.randint_like),
        "randn": (aten.randn, aten.randn_like),
        "random": (aten.random, aten.random_),
        "randperm": (aten.randperm,),
        "uniform": (aten.uniform, aten.uniform_),
    }.items()
    for packet in packets
}
# The gradient of a draw counts as part of it, so that the program and the reference agree on that too.
_SLOPES: dict[Any, Callable[..., torch.Tensor]] = {
    aten._standard_gamma_grad.default: gamma.gamma_slope,
    aten._dirichlet_grad.default: gamma.dirichlet_slope,
}


def _open_interval(uniform: Uniform, shape: Any) -> torch.Tensor:
    return uniform(shape).clamp(min=2**-25)


def _gaussian(uniform: Uniform, shape: Any) -> torch.Tensor:
    return torch.erfinv(uniform(shape) * 2 - (1 - 2**-24)) * math.sqrt(2)


def _unit(uniform: Uniform, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize >= 4:
        return uniform(shape)
    levels = 2 / torch.finfo(dtype).eps  # rounding to a narrow type must not reach 1
    return (uniform(shape) * levels).floor() / levels


def _integers(uniform: Uniform, shape: Any, low: int, high: int) -> torch.Tensor:
    bits = (uniform(shape) * 2**24).long()
    if high - low > 2**8:  # more bits keep the remainder's bias negligible
        bits = (bits * 2**24 + (uniform(shape) * 2**24).long()) * 2**15 + (uniform(shape) * 2**15).long()
    return bits % (high - low) + low


def _multinomial(uniform: Uniform, weights: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    if not replacement:
        return (weights / -_open_interval(uniform, weights.shape).log()).topk(count).indices
    edges = weights.float().cumsum(-1).unsqueeze(-2)
    return (edges <= uniform((*weights.shape[:-1], count, 1)) * edges[..., -1:]).sum(-1)


def _sample(name: str, uniform: Uniform, shape: Any, dtype: torch.dtype, given: dict[str, Any]) -> torch.Tensor | None:
    match name:
        case "rand":
            return _unit(uniform, shape, dtype)
        case "uniform":
            return _unit(uniform, shape, dtype) * (given["to"] - given["from"]) + given["from"]
        case "randn":
            return _gaussian(uniform, shape)
        case "normal":
            return _gaussian(uniform, shape) * given["std"] + given["mean"]
        case "log_normal":
            return (_gaussian(uniform, shape) * given["std"] + given["mean"]).exp()
        case "bernoulli":
            return uniform(shape) < given.get("p", given["self"])
        case "exponential":
            return _open_interval(uniform, shape).log() / -given["lambd"]
        case "geometric":
            return (_open_interval(uniform, shape).log() / math.log1p(-given["p"])).ceil()
        case "cauchy":
            return ((_open_interval(uniform, shape) - 0.5) * math.pi).tan() * given["sigma"] + given["median"]
        case "gamma" | "dirichlet":
            sampler = gamma.gamma if name == "gamma" else gamma.dirichlet
            return sampler(given["self"], partial(_open_interval, uniform), partial(_gaussian, uniform))
        case "randint" if isinstance(given["high"], int):
            return _integers(uniform, shape, given.get("low", 0), given["high"])
        case "random" if given.get("to") is not None:
            return _integers(uniform, shape, given.get("from", 0), given["to"])
        case "randperm":
            return _integers(uniform, (given["n"],), 0, 2**62).argsort(stable=True)
        case "multinomial":
            return _multinomial(uniform, given["self"], given["num_samples"], given["replacement"])
    return None


def is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of an op draws random numbers, or is the gradient of a draw."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op in _SLOPES
    if op.overloadpacket in _DISTRIBUTIONS:
        return True
    # Fused attention and RNN kernels carry the tag for the sake of a dropout that is usually off.
    named = schemas.bind(op, args, kwargs)
    is_off = named.get("dropout_p", named.get("dropout")) == 0 or named.get("train") is False
    return not is_off


def draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], source: Callable[[Any, Any], torch.Tensor]) -> Any:
    """Do what a random op does, with `source(shape, device)` as the supply of uniform numbers."""
    named = schemas.bind(op, args, kwargs)
    if op in _SLOPES:
        return _SLOPES[op](*named.values())
    if named.get("generator") not in (None, torch.default_generator):
        note(
            "the step draws from a torch.Generator of its own, whose state the program cannot carry",
            "Leave out generator=, and seed the program with trainhlo.export(..., seed=...).",
        )
    name = _DISTRIBUTIONS.get(op.overloadpacket, "")
    tensors = [value for value in named.values() if isinstance(value, torch.Tensor)]
    device = named.get("device") or (tensors[0].device if tensors else "cpu")

    def uniform(shape: Any) -> torch.Tensor:
        return source(tuple(shape), device)

    if name == "dropout":
        x, p = named["input"], 0.0 if named["train"] is False else named["p"]
        keep = uniform(x.shape) < 1 - p
        return x * keep * (1 / (1 - p) if p < 1 else 0.0), keep
    if op in (aten.rrelu_with_noise.default, aten.rrelu_with_noise_.default):
        x, low, high = named["self"], named["lower"], named["upper"]
        slope = uniform(x.shape) * (high - low) + low if named["training"] else torch.full_like(x, (low + high) / 2)
        noise = named["noise"].copy_(torch.where(x > 0, 1.0, slope))
        return x * noise if op is aten.rrelu_with_noise.default else x.mul_(noise)

    target = next((named[argument] for argument in schemas.written_arguments(op)), None)
    if name in ("randint", "randperm") and not tensors:
        fallback = torch.int64
    else:
        fallback = torch.int64 if name == "multinomial" else tensors[0].dtype if tensors else torch.get_default_dtype()
    dtype = target.dtype if target is not None else named.get("dtype") or fallback
    dtype = dtype if isinstance(dtype, torch.dtype) else fallback  # a schema's default is a bare number
    shape = named["size"] if "size" in named else torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    value = None if dtype.is_complex else _sample(name, uniform, shape, dtype, named)
    if value is None:
        refuse(
            f"the random op {op} has no counterpart in the program",
            "Build the draw from torch.rand or torch.randn, or draw outside the step and pass it as an argument.",
        )
    return value.to(dtype) if target is None else target.copy_(value)


class SuppliedSamples(torch_private.PlainDispatchMode):
    """A dispatch mode that runs ops as they are, but feeds random ones from `source`, as `draw` does."""

    def __init__(self, source: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self._source = source

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        if kernel := torch_private.composite_kernel(op):  # these come here whole in inference mode
            with self:
                return kernel(*args, **(kwargs or {}))
        for holds, cause in preconditions.of_op(op, args, kwargs or {}):
            if not holds.all():
                raise RuntimeError(f"{op}: {cause}")  # as PyTorch's own kernel would
        return draw(op, args, kwargs or {}, self._source)
