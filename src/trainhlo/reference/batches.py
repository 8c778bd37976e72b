"""Makes batches from the example: exact copies for the step to write to, and others that differ in every tensor."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.objects.tensors import has_float8, is_inexact, like, plain, span, widened

Tensor = torch.Tensor


def copied(batch: Any) -> Any:
    """Copy a batch as it is: with its types and strides, and with the memory that its tensors share."""
    groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for leaf in tree.leaves(batch):
        groups[plain(leaf).untyped_storage().data_ptr(), leaf.dtype, leaf.device][id(leaf)] = leaf
    copies = {}
    for group in groups.values():
        views = [plain(leaf) for leaf in group.values()]
        start = min(view.storage_offset() for view in views)
        # Only the pages that are written take memory, so a few rows of a large table cost little.
        memory = views[0].new_empty(max(view.storage_offset() + span(view) for view in views) - start)
        for leaf, view in zip(group.values(), views, strict=True):
            copy = memory.as_strided(view.shape, view.stride(), view.storage_offset() - start).data
            once = tuple(slice(None if stride else 1) for stride in view.stride())
            copy[once] = view[once]
            copies[id(leaf)] = like(leaf, copy)
    return tree.map_leaves(lambda leaf: copies[id(leaf)], batch)


def made_up(example: Any, seed: int) -> Iterator[Any]:
    """Yield batches that may be as valid as the example, laid out afresh. The most unlike it comes first."""
    leaves = [plain(leaf) for leaf in tree.leaves(example)]
    resampled, reordered = (_row_chooser(leaves, seed, may_repeat) for may_repeat in (True, False))
    ways: list[tuple[Callable[[Tensor], Tensor], ...]] = [
        (resampled, _scaled, _varied),
        (resampled, _varied),
        (resampled, _scaled),
        (reordered,),
        (_scaled,),
    ]
    for way in ways if leaves else ():

        def remade(leaf: Tensor, way: Any = way) -> Tensor:
            values = _computable(plain(leaf))
            for change in way:
                values = change(values)
            return like(leaf, values.to(leaf.dtype, memory_format=torch.contiguous_format, copy=True))

        try:
            yield tree.map_leaves(remade, example)
        except RuntimeError:  # PyTorch has few kernels for some dtypes, such as uint32
            continue


def permuted(example: Any, seed: int) -> Any:
    """Return the example with its rows in another order, which is the change least likely to make a step raise."""
    choose = _row_chooser([plain(leaf) for leaf in tree.leaves(example)], seed, may_repeat=False)
    return tree.map_leaves(lambda leaf: like(leaf, choose(plain(leaf)).clone()), example)


def _computable(tensor: Tensor) -> Tensor:
    return widened(tensor) if has_float8(tensor) else tensor


def _rows_axis(tensor: Tensor) -> int | None:
    return next((axis for axis, size in enumerate(tensor.shape) if size > 1), None) if tensor.numel() else None


def _row_chooser(leaves: list[Tensor], seed: int, may_repeat: bool) -> Callable[[Tensor], Tensor]:
    """Return a function that picks other rows. Tensors with as many rows get the same, so labels keep their data."""
    # Distinct integers may be places to write to. Repeats would make the result depend on the order of the writes.
    vectors = (leaf.tolist() for leaf in leaves if leaf.ndim == 1 and not is_inexact(leaf))
    distinct = {len(values) for values in vectors if len(set(values)) == len(values)}
    has_floats = any(is_inexact(leaf) and not _is_whole(_computable(leaf)) for leaf in leaves)

    def choose(tensor: Tensor) -> Tensor:
        if (axis := _rows_axis(tensor)) is None:
            return tensor
        count = tensor.shape[axis]
        rows = torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
        rows = rows.roll(1) if rows.equal(torch.arange(count, device="cpu")) else rows
        if may_repeat and not (has_floats and count in distinct):
            repeated = max(count // 4, 1)
            rows[:repeated] = rows[-repeated:]
        if _may_be_offsets(tensor) and len({leaf.shape[:1] for leaf in leaves if leaf.ndim}) > 1:
            rows = rows.sort().values
            rows[0], rows[-1] = 0, count - 1
        return tensor.index_select(axis, rows.to(tensor.device))

    return choose


def _may_be_offsets(tensor: Tensor) -> bool:
    """Return whether integers rise from 0, as an `EmbeddingBag`'s offsets do. Kernels do not check that order."""
    values = tensor.tolist() if tensor.ndim == 1 and not is_inexact(tensor) else []
    return values[:1] == [0] and all(low <= high for low, high in itertools.pairwise(values))


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_complex() and tensor.equal(tensor.round())


def _scaled(tensor: Tensor) -> Tensor:
    """Shrink each row of real data by its own factor, so that repeated rows are not tied."""
    if not is_inexact(tensor) or _is_whole(tensor):
        return tensor
    axis = _rows_axis(tensor)
    shape = [size if index == axis else 1 for index, size in enumerate(tensor.shape)]
    factors = torch.linspace(0.875, 0.75, 1 if axis is None else tensor.shape[axis], device=tensor.device)
    return tensor * factors.view(shape).to(tensor.dtype)


def _varied(tensor: Tensor) -> Tensor:
    """Change the last element of a tensor of one whole number, such as a mask without padding."""
    flat = tensor.flatten().clone()
    if not len(flat) or (is_inexact(flat) and not _is_whole(flat)) or not flat.eq(flat[0]).all():
        return tensor
    if is_inexact(tensor) and not tensor.ndim:  # a weight of 0 would hide the gradients
        return tensor + 1
    flat[-1] = abs(flat[-1].item() - 1)
    return flat.view(tensor.shape)
