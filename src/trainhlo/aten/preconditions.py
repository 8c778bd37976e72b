"""Lists what PyTorch's kernels demand of their operands' values, and raise an error without.

A precondition is a function of an op's arguments. It yields a boolean tensor that must be all true, with the words for
its failure. It uses torch ops, so it works on real tensors and can be traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainhlo.aten import schemas

aten = torch.ops.aten
Conditions = Iterator[tuple[Tensor, str]]
Precondition = Callable[..., Conditions]

_OF_OPS: dict[Any, Precondition] = {}


def of_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Conditions:
    """Yield the conditions of one call of an ATen op."""
    if precondition := _OF_OPS.get(op.overloadpacket):
        yield from precondition(**schemas.bind(op, args, kwargs))


def has_any(op: Any) -> bool:
    return op.overloadpacket in _OF_OPS or op.overloadpacket is aten._assert_async


def _for(*ops: Any) -> Callable[[Precondition], Precondition]:
    """Register a precondition for ops and their in-place forms. It gets the arguments by their names in the schema."""

    def register(precondition: Precondition) -> Precondition:
        for op in ops:
            _OF_OPS[op] = _OF_OPS[getattr(aten, f"{op.__name__}_", op)] = precondition
        return precondition

    return register


def _within(index: Tensor, low: int, high: int) -> Tensor:
    index = index if index.dtype is torch.int64 or (index.dtype is torch.int32 and high < 2**31) else index.long()
    return (index >= low) & (index < high)


def _indexes(index: Tensor, size: int, wraps: bool = False) -> tuple[Tensor, str]:
    return _within(index, -size if wraps else 0, size), f"an index is out of range for a size of {size}"


def _labels(holds: Tensor, classes: int) -> tuple[Tensor, str]:
    return holds, f"a label is out of range for {classes} classes"


def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.ndim else 1


def _is_probability(x: Tensor) -> Tensor:
    return (x >= 0) & (x <= 1)


@_for(aten.index, aten.index_put, aten._index_put_impl)
def _advanced_indexing(self: Tensor, indices: Sequence[Tensor | None], **_: Any) -> Conditions:
    axis = 0
    for index in indices if all(index is None or index.numel() for index in indices) else ():
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _indexes(index, self.shape[axis], wraps=True)
        axis += index.ndim if index is not None and is_mask else 1


@_for(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
@_for(aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce)
def _along_an_axis(self: Tensor, dim: int, index: Tensor, **_: Any) -> Conditions:
    yield _indexes(index, _size(self, dim))


@_for(aten.index_fill)
def _index_fill(self: Tensor, dim: int, index: Tensor, **_: Any) -> Conditions:
    yield _indexes(index, _size(self, dim), wraps=True)


@_for(aten.take, aten.put)
def _flat(self: Tensor, index: Tensor, **_: Any) -> Conditions:
    yield _indexes(index, self.numel(), wraps=True)


@_for(aten.embedding)
def _embedding(weight: Tensor, indices: Tensor, **_: Any) -> Conditions:
    yield _indexes(indices, len(weight))


@_for(aten.embedding_renorm)
def _embedding_renorm(self: Tensor, indices: Tensor, **_: Any) -> Conditions:
    yield _indexes(indices, len(self), wraps=True)


@_for(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, **_: Any) -> Conditions:
    yield _indexes(indices, len(weight))
    rises = torch.cat([offsets[:1] == 0, offsets[1:] >= offsets[:-1], offsets[-1:] <= indices.numel()])
    yield rises, f"the offsets do not rise from 0 to at most {indices.numel()}"


@_for(aten._grouped_mm)
def _grouped_mm(offs: Tensor | None, **_: Any) -> Conditions:
    if offs is not None:  # the CPU kernel does not raise: see grouped_mm.py
        yield offs >= F.pad(offs, (1, -1)), "the offsets of the groups are negative, or fall"


@_for(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(indices: Tensor, output_size: Sequence[int], **_: Any) -> Conditions:
    yield _indexes(indices, math.prod(output_size))


@_for(aten.searchsorted)
def _searchsorted(sorted_sequence: Tensor, sorter: Tensor | None, **_: Any) -> Conditions:
    if sorter is not None:
        yield _indexes(sorter, sorted_sequence.shape[-1])


@_for(aten.masked_scatter)
def _masked_scatter(self: Tensor, mask: Tensor, source: Tensor, **_: Any) -> Conditions:
    marks = mask.expand(torch.broadcast_shapes(self.shape, mask.shape))
    if marks.numel() > source.numel():
        yield marks.sum() <= source.numel(), f"the mask has more marks than the {source.numel()} values"


@_for(aten.repeat_interleave)
def _repeat_interleave(repeats: Any, output_size: int | None, **_: Any) -> Conditions:
    if isinstance(repeats, Tensor) and output_size is not None:
        yield (repeats >= 0) & (repeats.sum() == output_size), f"the repeats are negative, or not {output_size} in all"


@_for(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(self: Tensor, target: Tensor, ignore_index: int, **_: Any) -> Conditions:
    classes = self.shape[min(self.ndim - 1, 1)]
    yield _labels(_within(target, 0, classes) | (target.long() == ignore_index), classes)


@_for(aten.multi_margin_loss)
def _multi_margin_loss(self: Tensor, target: Tensor, **_: Any) -> Conditions:
    yield _labels(_within(target, 0, _size(self, -1)), _size(self, -1))


@_for(aten.multilabel_margin_loss_forward)
def _multilabel_margin_loss(self: Tensor, target: Tensor, **_: Any) -> Conditions:
    yield _labels(_within(target, -1, _size(self, -1)), _size(self, -1))


@_for(aten._ctc_loss)
def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **_: Any) -> Conditions:
    frames, _batch, classes = log_probs.shape
    lengths = torch.as_tensor(target_lengths, device=targets.device).flatten()
    yield _within(torch.as_tensor(input_lengths), 0, frames + 1), f"an input's length is not from 0 to {frames}"
    yield _within(lengths, 0, targets.shape[-1] + 1), f"a target's length is not from 0 to {targets.shape[-1]}"
    is_class = _within(targets, 0, classes)
    if targets.ndim == 1:
        yield lengths.sum() == len(targets), f"the targets' lengths are not {len(targets)} in all"
    else:
        is_class = is_class | (torch.arange(targets.shape[1], device=targets.device) >= lengths[:, None])
    yield _labels(is_class, classes)


@_for(aten.binary_cross_entropy)
def _binary_cross_entropy(self: Tensor, target: Tensor, **_: Any) -> Conditions:
    yield _is_probability(self), "a probability is not from 0 to 1"
    yield _is_probability(target), "a target is not from 0 to 1"


@_for(aten.floor_divide, aten.remainder, aten.fmod)
def _integer_division(self: Any, other: Any, **_: Any) -> Conditions:
    if isinstance(other, Tensor):
        dtype = torch.result_type(self, other)
        if not dtype.is_floating_point and not dtype.is_complex:
            yield other != 0, "an integer is divided by zero"


@_for(aten.div)
def _div(self: Tensor, other: Any, rounding_mode: str | None = None, **_: Any) -> Conditions:
    if rounding_mode:
        yield from _integer_division(self, other)


@_for(aten._linalg_check_errors)
def _factorization(info: Tensor, api_name: str, **_: Any) -> Conditions:
    yield info == 0, "a matrix is not positive definite" if "cholesky" in api_name else "a matrix is singular"


@_for(aten.linalg_cholesky_ex)
def _cholesky_ex(self: Tensor, upper: bool, check_errors: bool = True, **_: Any) -> Conditions:
    if check_errors:
        yield from _factorization(aten.linalg_cholesky_ex(self, upper=upper)[1], "cholesky")


if hasattr(aten, "cholesky"):  # later versions of PyTorch have only the one above
    _for(aten.cholesky)(_cholesky_ex)


@_for(aten.linalg_inv_ex, aten.linalg_lu_factor_ex, aten._linalg_solve_ex)
def _lu_ex(A: Tensor, check_errors: bool, **_: Any) -> Conditions:
    if check_errors:
        yield from _factorization(aten.linalg_lu_factor_ex(A)[2], "lu")


@_for(aten.linalg_lu_solve)
def _lu_solve(LU: Tensor, pivots: Tensor, **_: Any) -> Conditions:
    yield _within(pivots, 1, LU.shape[-2] + 1), f"a pivot is not from 1 to {LU.shape[-2]}"


@_for(aten.lu_unpack)
def _lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_pivots: bool, **_: Any) -> Conditions:
    if unpack_pivots:
        yield from _lu_solve(LU_data, LU_pivots)


@_for(aten.histc)
def _histc(self: Tensor, min: float, max: float, **_: Any) -> Conditions:
    if min == max:
        yield self.isfinite(), "the range of a histogram is not finite"


@_for(aten.bernoulli)
def _bernoulli(self: Tensor, p: Any = None, **_: Any) -> Conditions:
    if isinstance(probability := self if p is None else p, Tensor):
        yield _is_probability(probability), "a probability is not from 0 to 1"


@_for(aten.multinomial)
def _multinomial(self: Tensor, **_: Any) -> Conditions:
    is_weight = (self >= 0) & (self < math.inf)
    yield is_weight & (self > 0).any(-1, keepdim=True), "a probability is negative or not finite, or all of a row are 0"


@_for(aten.normal)
def _normal(std: Any, **_: Any) -> Conditions:
    if isinstance(std, Tensor):
        yield std >= 0, "a standard deviation is negative or NaN"


def _one_hot(input: Tensor, num_classes: int = -1) -> Conditions:
    if num_classes > 0 and input.dtype is torch.int64:
        yield _labels(_within(input, 0, num_classes), num_classes)


def _gaussian_nll_loss(input: Tensor, target: Tensor, var: Any, *_: Any, **__: Any) -> Conditions:
    if isinstance(var, Tensor):
        yield ~(var < 0), "a variance is negative"


# Those of torch functions that check before they call any op. These get the call's own arguments.
OF_FUNCTIONS: dict[Any, Precondition] = {F.one_hot: _one_hot, F.gaussian_nll_loss: _gaussian_nll_loss}

_ERRORS: dict[Any, tuple[type[Exception], ...]] = {
    **dict.fromkeys((_advanced_indexing, _index_fill, _flat, _embedding, _nll_loss), (IndexError,)),
    **dict.fromkeys((_factorization, _cholesky_ex, _lu_ex), (torch.linalg.LinAlgError,)),
    _gaussian_nll_loss: (ValueError,),
}
_EITHER = (aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce, aten.embedding_renorm)


def errors_of(packet: Any) -> tuple[type[Exception], ...]:
    """Return the class that PyTorch's CPU kernel raises for an op or a function, or two if that varies."""
    if any(packet in (op, getattr(aten, f"{op.__name__}_", None)) for op in _EITHER):
        return IndexError, RuntimeError
    return _ERRORS.get(_OF_OPS.get(packet) or OF_FUNCTIONS.get(packet), (RuntimeError,))
