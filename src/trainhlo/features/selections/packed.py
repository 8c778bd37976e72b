"""Rewrites the functions of packed sequences. Their data is a selection, of the steps that each sequence has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.storage import Storage
from trainhlo.capture.feature import Feature, Run
from trainhlo.features import recurrent
from trainhlo.features.selections.padding import Padding, Paddings, refuse_use

_PACK, _UNPACK = torch_private.packing_functions()


class PackedSequences(Feature):
    """Knows which steps each packed sequence has."""

    def __init__(self, paddings: Paddings) -> None:
        self._paddings, self._tracer = paddings, paddings.tracer
        self._masks: dict[Storage, Node] = {}  # by the `batch_sizes`: which steps each sequence has, time first

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is not _PACK and not self._masks:
            return NotImplemented
        with self._paddings.handled():
            if function is _PACK:
                return self._pack(*args, **kwargs)
            if (
                function is Tensor.__getitem__
                and type(args[1]) is int
                and args[1] == 0
                and (mask := self._mask(args[0]))
            ):
                return torch.tensor(mask.meta.shape[1])  # each sequence has a first step
            if (function is _UNPACK or function in recurrent.FUNCTIONS) and (mask := self._mask(args[1])):
                steps = self._tracer.tensor(mask, args[0].device)
                return (
                    self._pad(steps, *args) if function is _UNPACK else self._recur(function, steps, args[0], *args[2:])
                )
        return NotImplemented

    def _mask(self, batch_sizes: Any) -> Node | None:
        return self._masks.get(self._tracer.storage_of(batch_sizes)) if self._paddings.of(batch_sizes) else None

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        paddings, x = self._paddings, input.transpose(0, 1) if batch_first else input
        first_padding = paddings.of(input)
        if paddings.of(lengths) or (first_padding and first_padding.axis != batch_first):
            refuse_use("pack_padded_sequence")
        is_valid = (
            (lengths > 0).all()
            & (lengths <= (paddings.count(first_padding) if first_padding else len(x))).all()
            & (lengths[1:] <= lengths[:-1]).all()
        )
        if not self._tracer.assumptions.is_fixed(paddings.node(is_valid)) or not self._tracer.assumptions.truth(
            paddings.node(is_valid)
        ):
            paddings.require(
                is_valid, "a length is 0 or too large, or the lengths do not fall although enforce_sorted is on"
            )
        steps = torch.arange(len(x))[:, None] < lengths
        batch_sizes = paddings.repadded(steps.sum(1), Padding(0, paddings.node(lengths.max())))
        self._masks[self._tracer.storage_of(batch_sizes)] = paddings.node(steps)
        return self._packed(x, steps.to(x.device)), batch_sizes

    def _packed(self, x: Tensor, steps: Tensor) -> Tensor:
        times, sequences = self._paddings.columns(steps)
        return self._paddings.repadded(x[times, sequences], self._paddings.required(times, "packing"))

    def _unpacked(self, data: Tensor, steps: Tensor, value: float = 0) -> Tensor:
        padding = self._paddings.of(data)
        if padding is None or padding.axis or len(data) != steps.numel():
            refuse_use("a PackedSequence")
        self._paddings.common([padding, Padding(0, self._paddings.node((steps != 0).sum()))])
        rows = (steps.flatten().cumsum(0) - 1).view(steps.shape)
        return data[rows].masked_fill(~steps.view(*steps.shape, *[1] * (data.ndim - 1)), value)

    def _pad(
        self, steps: Tensor, data: Tensor, _: Tensor, batch_first: bool, value: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        x, longest = self._unpacked(data, steps, value), self._paddings.bound_of(length)
        if not longest:
            x = torch.cat([x[:length], x.new_full((max(length - len(x), 0), *x.shape[1:]), value)])
        x = x.transpose(0, 1) if batch_first else x
        return self._paddings.repadded(x, longest[0]._replace(axis=int(batch_first))) if longest else x, steps.sum(
            0
        ).cpu()

    def _recur(
        self, function: Any, steps: Tensor, data: Tensor, start: Any, weights: Sequence[Tensor], *options: Any
    ) -> tuple[Tensor, ...]:
        has_bias, layers, dropout, is_training, is_bidirectional = options

        def dropped(x: Tensor) -> Tensor:
            if not (dropout and is_training):
                return x
            data = self._packed(x, steps)  # eager draws for the packed rows
            padding = self._paddings.required(data, "dropout")
            return self._unpacked(self._paddings.mark(torch.dropout(data, dropout, True), padding), steps)

        x, settings = self._unpacked(data, steps), (has_bias, layers, is_bidirectional, dropped, steps[..., None])
        x, *finals = recurrent.run_layers(self._tracer, function, x, start, weights, *settings)
        return self._packed(x, steps), *finals
