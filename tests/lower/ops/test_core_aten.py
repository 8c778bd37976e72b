"""Every core ATen op with a static shape exports and agrees with eager PyTorch."""

import torch
from against_eager import Call, mismatches

aten = torch.ops.aten

DATA_DEPENDENT = {"nonzero.default"}
# These return Python numbers.
NO_TENSOR_RESULT = ("sym_", "_local_scalar_dense")


def core_ops():
    packets = {
        name.removeprefix("aten::").split(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    overloads = (
        getattr(getattr(aten, name), each) for name in sorted(packets) for each in getattr(aten, name).overloads()
    )
    return {str(op).removeprefix("aten."): op for op in overloads if torch.Tag.core in op.tags}


def examples():
    """Arguments by op name. Ops that take only tensors and scalars are filled in from their schemas."""
    line, image, volume = torch.randn(2, 4, 5), torch.randn(2, 4, 5, 6), torch.randn(2, 2, 3, 4, 5)
    matrix, channels, index = torch.randn(3, 4), torch.rand(4) + 0.5, torch.randint(3, (3, 4))
    ids, pooled, everything = torch.tensor([2, 0, 2]), torch.randn(2, 4, 2, 3), [True] * 3
    convolution = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    window = ([2, 2], [2, 2], [0, 0])
    return {
        "_adaptive_avg_pool2d": (image, [3, 4]),
        "_adaptive_avg_pool2d_backward": (pooled, image),
        "_adaptive_avg_pool3d": (volume, [2, 3, 2]),
        "_cdist_forward": (matrix, matrix[:2] + 1, 3.0, None),
        "_embedding_bag": (matrix, ids, torch.tensor([0, 1])),
        "_fft_c2r": (torch.randn(3, 4, dtype=torch.complex64), [1], 2, 7),
        "_fft_r2c": (matrix, [0, 1], 1, True),
        "_log_softmax": (matrix, 0, False),
        "_native_batch_norm_legit.default": (image, channels, channels, channels, channels, True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, channels, channels, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, channels, channels, channels, channels, 0.1, 1e-5),
        "_softmax": (matrix, 0, False),
        "adaptive_avg_pool1d": (line, [3]),
        "addmm": (channels, matrix, torch.randn(4, 4)),
        "any.dim": (index, 1),
        "any.dims": (index, [0]),
        "arange": (1, 3, 0.25),
        "as_strided": (matrix, [2, 2], [1, 3], 1),
        "avg_pool1d": (line, [2]),
        "avg_pool2d": (image, [2, 3]),
        "avg_pool2d_backward": (pooled, image, *window, False, True, None),
        "avg_pool3d": (volume, [2, 2, 3]),
        "bmm": (line, torch.randn(2, 5, 3)),
        "cat": ([matrix, matrix[:1]],),
        "clamp.default": (matrix, -0.5, 0.5),
        "clamp.Tensor": (matrix, -channels, channels),
        "col2im": (torch.randn(2, 8, 6), [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "constant_pad_nd": (matrix, [1, -1, 0, 2], 3),
        "convolution": (image, torch.randn(4, 4, 4, 4), channels, *convolution),
        "convolution_backward": (pooled, image, torch.randn(4, 4, 4, 4), [4], *convolution, everything),
        "cumsum": (matrix, 1),
        "embedding": (matrix, index),
        "embedding_dense_backward": (matrix, ids, 3, 0, True),
        "empty": ([0, 2],),
        "empty_strided": ([0, 2], [2, 1]),
        "expand": (channels, [2, 4]),
        "flip": (matrix, [1]),
        "full": ([2, 3], 1.5),
        "gather": (matrix, 0, index),
        "grid_sampler_2d": (image, torch.randn(2, 3, 3, 2), 0, 0, False),
        "index": (matrix, [None, ids]),
        "index_put": (matrix, [ids], matrix, True),
        "index_select": (matrix, 1, ids),
        "masked_scatter": (matrix, index > 0, line),
        "max": (matrix, 1),
        "max_pool2d_with_indices": (image, [2, 3]),
        "max_pool2d_with_indices_backward": (
            *(pooled, image, *window, [1, 1], False),
            aten.max_pool2d_with_indices(image, *window)[1],
        ),
        "max_pool3d_with_indices": (volume, [2, 2, 3]),
        "mean.dim": (matrix, [1]),
        "min": (matrix, 0),
        "mm": (matrix, torch.randn(4, 2)),
        "native_dropout": (matrix, 0.5, True),
        "native_group_norm": (line, channels, channels, 2, 4, 5, 2, 1e-5),
        "native_group_norm_backward": (line, line + 1, *torch.rand(2, 2, 2), channels, 2, 4, 5, 2, everything),
        "native_layer_norm": (matrix, [4], channels, channels, 1e-5),
        "native_layer_norm_backward": (matrix, matrix + 1, [4], *torch.rand(2, 3, 1), channels, channels, everything),
        "permute": (line, [2, 0, 1]),
        "prod.dim_int": (matrix, 1),
        "rand": ([3],),
        "randn": ([3],),
        "randperm": (5,),
        **{f"{mode}_pad1d": (line, [1, 2]) for mode in ("reflection", "replication")},
        **{f"{mode}_pad2d": (image, [1, 2, 0, 1]) for mode in ("reflection", "replication")},
        **{f"{mode}_pad3d": (volume, [1, 2, 0, 1, 2, 0]) for mode in ("reflection", "replication")},
        "repeat": (matrix, [2, 1, 2]),
        "resize_": (matrix, [2, 5]),
        "scatter.src": (matrix, 0, index[:1], matrix + 1),
        "scatter.value": (matrix, 0, index, 2),
        "scatter_add": (matrix, 0, index, matrix),
        "scatter_reduce": (matrix, 0, index, matrix + 1, "amax"),
        "select": (matrix, 1, -2),
        "select_scatter": (matrix, channels, 0, 1),
        "slice": (matrix, 1, 1, None, 2),
        "slice_scatter": (matrix, torch.randn(3, 2), 1, 1, None, 2),
        "split_with_sizes": (matrix, [1, 2]),
        "squeeze.dim": (matrix[:1], 0),
        "squeeze.dims": (matrix[:1], [0, 1]),
        "sum": (matrix, [0]),
        "topk": (matrix, 2),
        "unsqueeze": (matrix, -1),
        "upsample_bilinear2d": (image, None, False, [1.5, 0.7]),
        "upsample_nearest2d": (image, [7, 4], None),
        "var.dim": (matrix, [1]),
        "view": (matrix, [2, -1]),
        "where": (index > 0, matrix, channels),
    }


def from_schema(name, op):
    whole = name.startswith("bitwise")
    required = [argument for argument in op._schema.arguments if not argument.has_default_value()]
    values = {
        "Tensor": lambda: torch.randint(-9, 9, (3, 4)) if whole else 2 * torch.randn(3, 4),
        "number": lambda: 3 if whole else 1.5,
        "Optional[str]": lambda: "floor",
    }
    args = tuple(values[str(argument.type)]() for argument in required if not argument.kwarg_only)
    return args, {argument.name: values[str(argument.type)]() for argument in required if argument.kwarg_only}


def test_every_core_op_with_a_static_shape():
    torch.manual_seed(0)
    table, calls = examples(), []
    for name, op in core_ops().items():
        if name in DATA_DEPENDENT or name.startswith(NO_TENSOR_RESULT):
            continue
        args = table.get(name) or table.get(name.split(".")[0])
        # The bag's other three results are scratch space for its backward.
        function = (lambda *args, op=op: op(*args)[0]) if name.startswith("_embedding_bag") else op
        calls.append(Call(function, *((args,) if args else from_schema(name, op)), label=name))
    assert len(calls) > 175
    assert mismatches(calls) == []
