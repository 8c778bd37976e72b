"""Seeded random options for convolution, pooling, resizing and indexing, forward and gradient, against eager."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from against_eager import Call, mismatches

# For a longer search: TRAINHLO_OPTION_SEEDS=50 pytest tests/lower/ops/test_op_options.py
SEEDS = range(int(os.environ.get("TRAINHLO_OPTION_SEEDS", "1")))
CALLS_PER_TEST = 12


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def ties(*shape):
    return torch.randint(-1, 2, shape).float().requires_grad_()


def some(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def flag(rng):
    return rng.random() < 0.5


def batched(rng, channels, sizes):
    return (*some(rng, flag(rng), 1, 3), channels, *sizes)


def convolution(rng):
    rank, groups, (inward, outward) = rng.randint(1, 3), rng.randint(1, 3), some(rng, 2, 1, 2)
    options = {"stride": some(rng, rank, 1, 3), "padding": some(rng, rank, 0, 3), "dilation": some(rng, rank, 1, 3)}
    kernel, x = some(rng, rank, 1, 3), floats(*batched(rng, groups * inward, some(rng, rank, 1, 8)))
    bias = floats(groups * outward) if flag(rng) else None
    if flag(rng):
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [rng.randrange(limit) for limit in limits]
        function, weight = getattr(F, f"conv_transpose{rank}d"), floats(groups * inward, outward, *kernel)
    else:
        if rng.random() < 0.2:
            options |= {"stride": 1, "padding": rng.choice(["same", "valid"])}
        function, weight = getattr(F, f"conv{rank}d"), floats(groups * outward, inward, *kernel)
    return Call(function, (x, weight, bias), {**options, "groups": groups})


def window(rng, rank):
    kernel = some(rng, rank, 1, 7 if rank < 3 else 4)
    padding = [rng.randint(0, size // 2) for size in kernel]
    return {"kernel_size": kernel, "stride": some(rng, rank, 1, 3), "padding": padding, "ceil_mode": flag(rng)}


def max_pool(rng):
    rank = rng.randint(1, 3)
    options = window(rng, rank) | {"dilation": some(rng, rank, 1, 2), "return_indices": True}
    # Wide enough that no window sees only padding, for which PyTorch's index is out of bounds.
    return Call(getattr(F, f"max_pool{rank}d"), (ties(*batched(rng, 2, some(rng, rank, 3, 11))),), options)


def average_pool(rng):
    rank = rng.randint(1, 3)
    options = window(rng, rank) | {"count_include_pad": flag(rng)}
    if rng.random() < 0.3:
        options["stride"] = options["kernel_size"]
    if rank > 1 and rng.random() < 0.3:
        options["divisor_override"] = 3
    return Call(getattr(F, f"avg_pool{rank}d"), (floats(*batched(rng, 2, some(rng, rank, 1, 9))),), options)


def adaptive_pool(rng):
    rank, kind = rng.randint(1, 3), rng.choice(["avg", "max"])
    x = ties(*batched(rng, 2, some(rng, rank, 1, 8)))
    return Call(getattr(F, f"adaptive_{kind}_pool{rank}d"), (x, some(rng, rank, 1, 6)))


def resize(rng):
    modes = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
    mode, rank = rng.choice(modes + [(mode, rng.randint(1, 3)) for mode in ("nearest", "nearest-exact")])
    options = {"size": some(rng, rank, 1, 9)}
    if flag(rng):
        options = {"scale_factor": [rng.choice([0.5, 0.7, 1.0, 1.5, 1.7, 2.0, 3.0]) for _ in range(rank)]}
    if "nearest" not in mode:
        options |= {"align_corners": flag(rng), "antialias": rank == 2 and flag(rng)}
    return Call(F.interpolate, (floats(2, 2, *some(rng, rank, 1, 7)),), {**options, "mode": mode})


def subscript(rng, shape):
    """Slices, integers, new axes and index tensors that broadcast, with negative and repeated values."""
    length = rng.randint(1, 3)
    kinds = [
        lambda size: slice(rng.randint(-size, size), rng.choice([None, -1, size]), rng.randint(1, 2)),
        lambda size: slice(None),
        lambda size: rng.randrange(-size, size),
        lambda size: torch.randint(-size, size, (length,)),
        lambda size: torch.randint(-size, size, (2, 1), dtype=torch.int32),
    ]
    items = [rng.choice(kinds)(size) for size in shape]
    items.insert(rng.randint(0, len(items)), rng.choice([None, ...]))
    return tuple(items)


def read(rng):
    shape = some(rng, rng.randint(1, 4), 1, 4)
    return Call(lambda x, items: x[items], (floats(*shape), subscript(rng, shape)))


def write(rng):
    shape = some(rng, rng.randint(1, 4), 1, 4)
    x, items = floats(*shape), subscript(rng, shape)

    def assign(x, items, value):
        x = x.clone()
        x[items] = value
        return x

    # One value, since PyTorch leaves open which of two writes to one element wins.
    return Call(assign, (x, items, floats()))


def accumulate(rng):
    shape = some(rng, rng.randint(1, 4), 1, 4)
    indices = [torch.randint(-size, size, rng.choice([(3,), (2, 1)])) if flag(rng) else None for size in shape]
    indices[rng.randrange(len(shape))] = torch.zeros(3, dtype=torch.int64)
    x = floats(*shape)
    values = torch.ops.aten.index(x, indices).shape
    return Call(torch.ops.aten.index_put, (x, indices, floats(*values[rng.randint(0, 2) :]), True))


def along_an_axis(rng):
    shape = some(rng, rng.randint(1, 3), 1, 4)
    dim, index_shape = rng.randrange(-len(shape), len(shape)), [rng.randint(1, size) for size in shape]
    index_shape[dim] = rng.randint(1, 6)
    x, index = ties(*shape), torch.randint(shape[dim], index_shape)
    if rng.random() < 0.3:
        return Call(torch.gather, (x, dim, index))
    how = rng.choice(["sum", "prod", "mean", "amax", "amin"])
    return Call(torch.scatter_reduce, (x, dim, index, ties(*index_shape), how), {"include_self": flag(rng)})


def bags(rng):
    mode, count = rng.choice(["sum", "mean", "max"]), rng.randint(1, 9)
    last = [count] if flag(rng) else []
    offsets = torch.tensor([0, *sorted(some(rng, rng.randint(0, 3), 0, count)), *last])
    options = {"mode": mode, "include_last_offset": bool(last), "padding_idx": rng.choice([None, 1, -1])}
    if mode == "sum" and flag(rng):
        options["per_sample_weights"] = floats(count)
    return Call(F.embedding_bag, (torch.randint(4, (count,)), ties(4, 3), offsets), options)


def padded_labels(rng):
    shape = some(rng, rng.randint(0, 2), 1, 5)
    labels = torch.randint(-1, shape[-1] if shape else 1, shape)
    return Call(F.multilabel_margin_loss, (floats(*shape), labels), {"reduction": rng.choice(["none", "mean", "sum"])})


GENERATORS = [convolution, max_pool, average_pool, adaptive_pool, resize, read, write, accumulate, along_an_axis, bags]
GENERATORS += [padded_labels]


def valid_calls(generate, seed):
    rng, calls = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(20 * CALLS_PER_TEST):
        call = generate(rng)
        calls += [call] if call.runs_in_eager() else []
        if len(calls) == CALLS_PER_TEST:
            return calls
    raise AssertionError(f"eager PyTorch rejects nearly everything that {generate.__name__} draws")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", GENERATORS)
def test_random_options(generate, seed):
    assert mismatches(valid_calls(generate, seed)) == []


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generate", GENERATORS)
def test_iree_is_wrong_for_no_options(generate, seed):
    assert mismatches(valid_calls(generate, seed), "iree") == []


@pytest.mark.parametrize("seed", SEEDS)
def test_iree_takes_the_same_forms(seed):
    assert mismatches([valid_calls(generate, seed)[0] for generate in GENERATORS], "iree") == []
