"""Disturbs an eager call in the ways in which a correct runtime may differ: in rounding, and in the order of ties."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private
from trainhlo.objects import naming
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import has_float8, identity, is_inexact, may_repeat, plain, widened
from trainhlo.reference.sketch import sketch_of_gap

aten = torch.ops.aten

FEW = 16  # of more elements, a few runs give a fair sample of the rounding
UNSET = 2.0**40  # stands in memory that nothing has written
_ROUNDING = 2**-21  # a few roundings in float32
_PATTERN = 65537
_SUMS = {aten.sum, aten.mean, aten.add, aten.sub, aten.rsub}
# The third result of these is a bias's gradient: a sum of the first argument, by channel or over the leading axes.
_BIAS_BY_CHANNEL = {aten.convolution_backward, aten.native_batch_norm_backward, aten.native_group_norm_backward}
_BIAS_SUMS = {*_BIAS_BY_CHANNEL, aten.native_layer_norm_backward}
_CASTS = {aten._to_copy.default: 0, aten.copy_.default: 1}  # with the position of the values
_SCALED_MATMULS = {getattr(aten, name) for name in ("_scaled_mm", "_scaled_mm_v2") if hasattr(aten, name)}
# The usual ops of which neither the result nor the gradient jumps. One that is missing here only costs time.
_CONTINUOUS = {
    name
    for family in (
        "mm addmm bmm baddbmm convolution embedding scaled_dot_product_flash_attention adam adamw sgd",
        "add sub rsub mul div neg reciprocal pow sqrt rsqrt exp log sin cos lerp addcmul addcdiv where masked_fill",
        "tanh sigmoid silu gelu softmax safe_softmax log_softmax nll_loss mse_loss",
        "sum mean norm linalg_vector_norm layer_norm batch_norm group_norm rms_norm avg_pool2d",
        "dropout amp_foreach_non_finite_check_and_unscale",
        "clone copy to_copy cat stack unsafe_view slice select index index_select index_put gather constant_pad_nd",
        "zero fill zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_empty_strided",
    )
    for name in family.split()
}


def _factors(like: torch.Tensor, size: float, generator: torch.Generator) -> torch.Tensor:
    """Draw numbers between -2 and 2 times `size`. They repeat in a large tensor, which is many times quicker."""
    return _spread(torch.rand(min(like.numel(), _PATTERN), generator=generator, device="cpu"), like, size)


def _spread(uniform: torch.Tensor, like: torch.Tensor, size: float) -> torch.Tensor:
    count, pattern = like.numel(), uniform.sub_(0.5).mul_(4 * size)
    return pattern.repeat(count // _PATTERN + 1)[:count].view(like.shape).to(like.device)


def nudge_weights(step: Step, names: Collection[str], seed: int, size: float) -> dict[str, torch.Tensor]:
    """Move each weight at random by about `size` of itself, in place. Return the moves' sketches by state name."""
    generator, seen, shifts = torch.Generator().manual_seed(seed), set(), {}
    for name, entry in naming.entries(step.objects).items():
        value = entry.get()
        is_weight = isinstance(value, torch.nn.Parameter) or name in step.carried_names
        if is_weight and name in names and value.is_floating_point() and identity(value) not in seen:
            seen.add(identity(value))
            weight = plain(value).data
            if not may_repeat(weight) and not has_float8(weight):
                old = widened(weight).clone()
                weight.addcmul_(old, _factors(weight, size, generator))
                shifts[name] = sketch_of_gap(weight, old)
    return shifts


def nudge_batch(batch: Any, seed: int, size: float) -> None:
    """Move a batch's floats by a few roundings, in place. Round values stay: they may be labels or masks."""
    generator = torch.Generator().manual_seed(seed)
    for values in map(plain, tree.leaves(batch)):
        if values.is_floating_point() and values.element_size() >= 4 and not may_repeat(values):
            is_round = (values == values.round()) | (values == values.bfloat16())
            factors = _factors(values, _ROUNDING if size > 0 else -_ROUNDING, generator)
            values.data.addcmul_(values, factors.masked_fill_(is_round, 0))


def _error_of_sum(result: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """Return how far a few roundings move a sum, given the sum of its terms' magnitudes."""
    return size * (8 * torch.finfo(widened(result).dtype).eps)


def _is_continuous(op: Any, kwargs: dict[str, Any], result: Any) -> bool:
    is_rounded = kwargs.get("rounding_mode") or (isinstance(result, torch.Tensor) and not is_inexact(result))
    is_rounded = is_rounded or (isinstance(result, torch.Tensor) and has_float8(result) and not op.is_view)
    is_dropout = op is aten.bernoulli_.float  # whose mask depends on no tensor's values
    return op.namespace == "aten" and not is_rounded and (op.is_view or is_dropout or _stem(op) in _CONTINUOUS)


@functools.cache
def _stem(op: Any) -> str:
    """Return an op's name without the parts that its other forms and its backward add."""
    return re.sub(
        r"^_*(foreach_|native_|fused_)?|(_for_cpu)?(_dense)?(_forward|_backward)?(_data)?_*$",
        "",
        op.overloadpacket.__name__,
    )


def _filled(tensor: torch.Tensor, sign: int) -> torch.Tensor:
    if not is_inexact(tensor):
        return tensor.fill_(sign > 0)  # a valid index
    return tensor.fill_(sign * min(UNSET, torch.finfo(tensor.dtype).max))


class OtherRounding(torch_private.PlainDispatchMode):
    """A dispatch mode that breaks ties in another order, rounds otherwise where a sum cancels, and fills `empty`.

    Nudged weights would show none of that. Nor does their nudge survive a cast to float8, so values are nudged again
    where they enter and leave that type. The sign of `size` gives the direction, so that a pair of runs differs.
    """

    def __init__(self, seed: int, size: float) -> None:
        super().__init__()
        self._seed, self._sign = seed, 1 if size > 0 else -1
        self._size, self._generator = size, np.random.default_rng(seed)
        self.saw_half_precision = self.saw_ties = False
        self.is_smooth = True  # whether no op can jump, as a ReLU's gradient does, in more than a few elements

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op in _CASTS and isinstance(source := args[_CASTS[op]], torch.Tensor):
            self._nudge_float8_cast(source, result)
        if op.overloadpacket in _SCALED_MATMULS:
            self._nudge_float8_matmul(op, args, kwargs, result)
        if self.is_smooth and not _is_continuous(op, kwargs, result):
            operands = tree.leaves(args, of=torch.Tensor)
            self.is_smooth = not any(is_inexact(operand) and operand.numel() > FEW for operand in operands)
        if op.overloadpacket in _BIAS_SUMS and schemas.bind(op, args, kwargs)["output_mask"][2]:
            self._round_bias_otherwise(args[0], result[2], op.overloadpacket in _BIAS_BY_CHANNEL)
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, torch.Tensor):
            return result
        self.saw_half_precision |= first.is_floating_point() and first.element_size() == 2
        if op.overloadpacket in schemas.UNSET and first.layout == torch.strided:
            return _filled(first, self._sign)
        if op in (aten.topk.default, aten.sort.default, aten.sort.stable) and first.ndim and not kwargs.get("stable"):
            return self._reordered(schemas.bind(op, args, kwargs), *result)
        if op.overloadpacket in _SUMS and first.numel() <= FEW and first.is_floating_point() and "out" not in kwargs:
            return self._rounded_otherwise(op, args, kwargs, result)
        return result

    def _nudges(self, like: torch.Tensor) -> torch.Tensor:
        # NumPy's, since a draw of PyTorch's would be taken for one of the step.
        uniform = self._generator.random(min(like.numel(), _PATTERN), np.float32)
        return _spread(torch.from_numpy(uniform), like, self._size)

    def _nudge_float8_cast(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if has_float8(source) == has_float8(result) or not (source.is_floating_point() and result.is_floating_point()):
            return
        values = widened(source)
        # Every runtime computes round numbers alike, and so breaks their ties alike.
        if has_float8(source) or self.saw_half_precision or not values.equal(widened(values.bfloat16())):
            result.copy_(values * (1 + self._nudges(values)))

    def _nudge_float8_matmul(self, op: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        if has_float8(result):
            scales = tree.map_leaves(lambda scale: scale * (1 + self._size), args[2], of=torch.Tensor)
            result.copy_(op(*args[:2], scales, *args[3:], **kwargs))
        else:  # a sum's error goes by its terms, for which the other sums of its row stand
            sizes = widened(result).abs().nan_to_num(0.0, 0.0).mean(-1, keepdim=True) * (result != 0)
            result.add_(sizes * self._nudges(result))

    def _reordered(self, given: dict[str, Any], values: torch.Tensor, indices: torch.Tensor) -> Any:
        scores, dim = given["self"], given["dim"]
        count = scores.shape[dim]
        # NumPy's, since a draw of PyTorch's would be taken for one of the step.
        order = torch.tensor(np.random.default_rng(self._seed).permutation(count) if self._seed else np.arange(count))
        order = (order if self._sign > 0 else order.flip(0)).to(scores.device)
        descending = given.get("largest", given.get("descending"))
        ranks = scores.index_select(dim, order).argsort(stable=True, dim=dim, descending=descending)
        chosen = order[ranks.narrow(dim, 0, indices.shape[dim])]
        chosen = chosen.flip(dim) if self._sign < 0 and not given.get("sorted", True) else chosen
        if chosen.equal(indices):
            return values, indices
        self.saw_ties = True
        return values.copy_(scores.gather(dim, chosen)), indices.copy_(chosen)

    def _round_bias_otherwise(self, terms: torch.Tensor, gradient: torch.Tensor, by_channel: bool) -> None:
        """Move a gradient that is nothing but rounding, as that of a bias before BatchNorm is."""
        sizes = widened(terms).abs()
        error = _error_of_sum(gradient, (sizes.movedim(1, -1) if by_channel else sizes).sum_to_size(gradient.shape))
        if (gradient.abs() <= error).all():
            gradient.add_(error * self._sign)

    def _rounded_otherwise(self, op: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
        terms = args[0]
        if not isinstance(terms, torch.Tensor) or not terms.is_floating_point() or terms.layout != torch.strided:
            return result
        size = op(terms.abs(), *args[1:], **kwargs) if op.overloadpacket in (aten.sum, aten.mean) else terms.abs()
        error = _error_of_sum(result, size)
        # A sum that a few roundings can move by a thousandth has cancelled.
        return result.add_(torch.where(result.abs() < 1000 * error, error * self._sign, 0))
