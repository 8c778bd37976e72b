"""Finds the shapes, strides and dtypes of an op's results by running it on fake tensors, which have no data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private
from trainhlo.aten.graph import fingerprint
from trainhlo.aten.source import refuse
from trainhlo.aten.views import Geometry

aten = torch.ops.aten


class _Layout(NamedTuple):
    """All that an op's fake kernel can see of a tensor."""

    geometry: Geometry
    device: torch.device

    @classmethod
    def of(cls, fake: torch.Tensor) -> _Layout:
        return cls(Geometry.of(fake), torch_private.fake_device(fake))


class FakeKernels:
    """Runs ops on fake tensors. A model repeats few combinations of op and shapes, so results are cached."""

    def __init__(self) -> None:
        self.mode = torch_private.FakeTensorMode(allow_fallback_kernels=False)
        self._known: dict[Any, Any] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written = schemas.written_arguments(op)
        in_place = written == ("self",) and schemas.returns_what_it_writes(op) and torch.Tag.inplace_view not in op.tags
        if op.namespace != "aten" or (written and not in_place) or (op.is_view and _is_marked(args[0])):
            return self._run(op, args, kwargs)
        key = (op, torch.get_default_dtype(), fingerprint(args, kwargs, _Layout.of, torch.Tensor))
        if key in self._known:
            make = functools.partial(self._view, args[0]) if op.is_view else self._new
            return args[0] if in_place else tree.map_leaves(make, self._known[key], of=_Layout)
        result = self._run(op, args, kwargs)
        is_plain = isinstance(result, (torch.Tensor, tuple, list)) and all(
            isinstance(tensor, torch_private.FakeTensor)
            and not _is_marked(tensor)
            and (tensor.untyped_storage() is args[0].untyped_storage() if op.is_view else not tensor.storage_offset())
            for tensor in tree.leaves(result, of=torch.Tensor)
        )
        if in_place or is_plain:
            self._known[key] = tree.map_leaves(_Layout.of, result, of=torch.Tensor)
        return result

    def _view(self, base: torch.Tensor, layout: _Layout) -> torch.Tensor:
        shape, strides, offset, dtype = layout.geometry
        view = torch.empty(0, dtype=dtype, device="meta").set_(base.untyped_storage(), offset, shape, strides)
        return torch_private.FakeTensor(self.mode, view, layout.device)

    def _new(self, layout: _Layout) -> torch.Tensor:
        shape, strides, _, dtype = layout.geometry
        return torch_private.FakeTensor(
            self.mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), layout.device
        )

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.mode:
            return _OWN_KERNELS.get(op, op)(*schemas.with_lists(args), **kwargs)


def _is_marked(tensor: Tensor) -> bool:
    """Return whether a tensor has a flag that its layout does not show."""
    return tensor.is_conj() or tensor.is_neg() or torch_private.is_zero_tangent(tensor)


def _like_input(grad: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def _ctc_results(log_probs: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    # The second result's width depends on the longest target, but the lowering of the backward does not read it.
    steps, batch, _classes = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 1)


def _multilabel_results(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(() if reduction else x.shape[:-1]), x.new_empty(target.shape)


def _grouped_product(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    groups = () if a.ndim != b.ndim else (len(a if offs is None else offs),)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


def _scaled_matmul(*args: Any, **kwargs: Any) -> Tensor:
    result = aten._scaled_mm.default(*args, **kwargs)
    has_scale = schemas.bind(aten._scaled_mm.default, args, kwargs)["scale_result"] is not None
    if has_scale and result.itemsize == 1 and result.device.type not in ("cpu", "meta"):
        refuse(
            "torch._scaled_mm has a scale_result on a GPU, where it may not divide as it does on a CPU",
            "Ask for a float32 result, and scale and cast that.",
        )
    return result


def _bits_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float4_e2m1fn_x2:
        refuse("the step uses float4, which has no lowering", "Use float8, or unpack the bytes with integer ops.")
    return aten.view.dtype(x, dtype)


def _lstm_cell(gates: Tensor, hidden_gates: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape), gates.new_empty(gates.shape)


def _gru_cell(gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, width = grad.shape
    gates = [grad.new_empty(batch, 3 * width) for _ in range(2)]
    return *gates, grad.new_empty(batch, width), *(grad.new_empty(3 * width) if has_bias else None for _ in gates)


def _with_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _observed(x: Tensor, observes: Tensor, quantizes: Tensor, least: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if not least.numel():
        refuse(
            "a per-channel observer has seen no data yet, and its first call would change the shapes of its buffers",
            "Call the prepared model on one batch before the export.",
        )
    return _with_mask(x)


# On a GPU, ctc_loss asks these whether to use the vendor's kernel. torch 2.9 has only the first.
_CTC_CHOICES = [getattr(aten, name) for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss") if hasattr(aten, name)]

# What these ops return, in place of a fake kernel that is missing or wrong, reads the data or refuses float32.
_OWN_KERNELS: dict[Any, Callable[..., Any]] = {
    **{op: lambda *_: False for packet in _CTC_CHOICES for op in (packet.default, packet.Tensor)},
    aten._convolution.default: lambda *args: aten.convolution(*args[:9]),
    aten._ctc_loss.Tensor: _ctc_results,
    aten._ctc_loss_backward.default: _like_input,
    aten._ctc_loss_backward.Tensor: _like_input,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _with_mask,
    aten._fused_moving_avg_obs_fq_helper.default: _observed,
    aten._grouped_mm.default: _grouped_product,
    aten._scaled_mm.default: _scaled_matmul,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._weight_norm_interface_backward.default: lambda grad, v, g, *_: (torch.empty_like(v), torch.empty_like(g)),
    aten.fake_quantize_per_channel_affine_cachemask.default: _with_mask,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _with_mask,
    aten.fractional_max_pool3d_backward.default: _like_input,
    aten.histc.default: lambda x, bins=100, *_: x.new_empty(bins),
    aten.multi_margin_loss_backward.default: _like_input,
    aten.multilabel_margin_loss_backward.default: _like_input,
    aten.multilabel_margin_loss_forward.default: _multilabel_results,
    aten.view.dtype: _bits_as,
}
