"""Follows a selection's padded axis through the ops that treat each row by itself, and refuses all others."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private
from trainhlo.capture.feature import Run
from trainhlo.features.selections.padding import Padding, Paddings, refuse_use

aten = torch.ops.aten


# Beside the ops that PyTorch tags as pointwise, these mix elements only along the axes that their arguments name, or
# along an axis whose size does not reach their first result.
_ROW_WISE = """
    _log_softmax _prelu_kernel _softmax _to_copy addmm alias all amax amin any argmax argmin baddbmm bernoulli
    binary_cross_entropy binary_cross_entropy_with_logits bmm cat celu clone copy cumprod cumsum detach elu embedding
    empty_like fill flip floor_divide full_like gather gelu glu hardsigmoid hardswish hardtanh huber_loss index
    index_select isin leaky_relu linalg_vector_norm log_sigmoid_forward logsumexp masked_fill max mean min mish mm
    mse_loss mv native_dropout native_layer_norm nll_loss2d_forward nll_loss_forward normal ones_like prod rand_like
    randint_like randn_like roll rsub scatter scatter_add select silu slice smooth_l1_loss soft_margin_loss softplus
    sort split split_with_sizes std sum threshold topk unbind uniform var where zero zeros_like
""".split()  # noqa: SIM905
_BY_SAMPLE = frozenset(
    ("convolution", "avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices", "native_batch_norm")
)
_MOVES_AXES = frozenset(("permute", "squeeze", "stack", "t", "transpose", "unsqueeze"))
_LOOKS_AT_TYPE_ONLY = frozenset(("new_empty", "new_full", "new_ones", "new_zeros", "device"))
_TAKES_TYPE_ONLY = _LOOKS_AT_TYPE_ONLY | {"new_tensor", "to", "type_as"}
_RESHAPES = frozenset(("view", "_unsafe_view", "_reshape_alias"))
_MORE_ROWS = 13


def row_wise(paddings: Paddings, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function that must treat each row of its selections by itself, and mark its results."""
    selections = [tensor for tensor in tree.leaves((args, kwargs), of=Tensor) if paddings.of(tensor)]
    if not selections:
        return run(function, *args, **kwargs)
    name, draws = getattr(function, "__name__", ""), paddings.tracer.draw_position
    padding = paddings.required(selections[0], name)
    if name not in _TAKES_TYPE_ONLY:
        args, kwargs = tree.map_leaves(lambda each: paddings.gated(each, padding), (args, kwargs), of=Tensor)
    with _RowWise(paddings):
        result = run(function, *args, **kwargs)

    def broadcast(tensor: Tensor) -> Tensor:
        axis = padding.axis + tensor.ndim - selections[0].ndim
        if name not in ("expand_as", "broadcast_tensors") or tensor.stride(axis):
            refuse_use(f"{name}()")  # it has taken its size from the bound
        return paddings.repadded(tensor, padding._replace(axis=axis))

    if name not in _TAKES_TYPE_ONLY and not all(map(paddings.of, tree.leaves(result, of=Tensor))):
        return tree.map_leaves(lambda each: each if paddings.of(each) else broadcast(each), result, of=Tensor)
    first_padding = paddings.of(result)
    if first_padding is None or (paddings.tracer.draw_position is draws and name != "gather"):
        return result
    if first_padding.axis and name != "gather":
        refuse_use("a random draw")  # eager's would be laid out differently
    repadded = paddings.repadded(result, first_padding)  # its padding is no copy of the first row
    return result.copy_(repadded) if result is args[0] else repadded


class _RowWise(torch_private.PlainDispatchMode):
    """A dispatch mode for one call of a torch function that is given a selection."""

    def __init__(self, paddings: Paddings) -> None:
        super().__init__()
        self._paddings = paddings

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        operands = [(x, padding) for x in tree.leaves((args, kwargs), of=Tensor) if (padding := self._paddings.of(x))]
        if not operands or name in _LOOKS_AT_TYPE_ONLY:
            return op(*args, **kwargs)
        if kernel := torch_private.composite_kernel(op):
            with self:
                return kernel(*args, **kwargs)
        padding, result = self._paddings.common([padding for _, padding in operands]), None
        if name in _RESHAPES and op is not aten.view.dtype:
            return self._paddings.mark(result := op(*args, **kwargs), _reshaped(args[0], padding, result))
        if name == "expand":
            axis = padding.axis + (result := op(*args, **kwargs)).ndim - args[0].ndim
            return self._paddings.mark(result, padding._replace(axis=axis))
        named = schemas.bind(op, args, kwargs)
        if not _is_row_wise(op, name, named, operands):
            refuse_use(str(op))
        axes = self._result_axes(op, args, kwargs, _MORE_ROWS * padding.width)
        result = op(*args, **kwargs)
        for tensor, axis in zip(tree.leaves(result, of=Tensor), axes, strict=True):
            if axis is not None:
                if not isinstance(tensor, torch_private.FakeTensor) or (
                    schemas.written_arguments(op) and not self._paddings.of(tensor)
                ):
                    refuse_use(str(op))
                self._paddings.mark(tensor, padding._replace(axis=axis))
        return result

    def _result_axes(self, op: Any, args: Any, kwargs: dict[str, Any], more: int) -> list[int | None]:
        """Find the padded axis of each result, as the one that grows with the operands' padding."""

        def shapes(extra: int) -> list[torch.Size]:
            def empty(tensor: Tensor) -> Tensor:
                padding = self._paddings.of(tensor)
                shape = [
                    size + extra * (padding is not None and axis == padding.axis)
                    for axis, size in enumerate(tensor.shape)
                ]
                return torch.empty(shape, dtype=tensor.dtype, device="meta")

            on_meta, options = tree.map_leaves(empty, (args, kwargs), of=Tensor)
            options |= {"device": torch.device("meta")} if "device" in options else {}
            return [tensor.shape for tensor in tree.leaves(op(*on_meta, **options), of=Tensor)]

        try:
            with torch_private.without_modes():
                pairs = list(zip(shapes(0), shapes(more), strict=True))
                grown = [
                    {axis: b - a for axis, (a, b) in enumerate(zip(*pair, strict=True)) if a != b} for pair in pairs
                ]
        except (RuntimeError, ValueError, IndexError, AssertionError):  # another operand has a fixed size there
            grown = []
        if not grown or not grown[0] or any(list(tensor.values()) not in ([], [more]) for tensor in grown):
            refuse_use(str(op))
        return [next(iter(tensor), None) for tensor in grown]


def _is_row_wise(op: Any, name: str, named: dict[str, Any], operands: list[tuple[Tensor, Padding]]) -> bool:
    if name in _MOVES_AXES:
        return True
    if name in _BY_SAMPLE:
        (tensor, padding), *others = operands
        return not others and tensor is next(iter(named.values())) and padding.axis == 0 and not named.get("training")
    if name == "slice" and named["start"] in (None, 0) and named["step"] == 1 and (named["end"] or 2**62) >= 2**62:
        return named["end"] != 0
    dims = tree.leaves([named.get("dim"), named.get("dims")], of=int)
    sources = [operand for operand in operands if name not in ("index_select", "gather") or operand[0] is named["self"]]
    if any(dim % tensor.ndim == padding.axis for dim in dims for tensor, padding in sources):
        return False
    return (name in _ROW_WISE or torch.Tag.pointwise in op.tags) and not (name == "roll" and not dims)


def _reshaped(tensor: Tensor, padding: Padding, result: Tensor) -> Padding:
    """Return the padding after a reshape, which must keep the rows on one axis of their own."""
    before, rows = math.prod(tensor.shape[: padding.axis]), tensor.shape[padding.axis] // padding.width
    for axis, size in enumerate(result.shape):
        if math.prod(result.shape[:axis]) == before and rows > 1 and size % rows == 0:
            return Padding(axis, padding.rows, size // rows)
    refuse_use("a reshape")
