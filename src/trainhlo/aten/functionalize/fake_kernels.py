"""Runs ops on fake tensors. A model repeats few combinations of op and shapes, and each is worked out once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private
from trainhlo.aten.functionalize.views import Geometry
from trainhlo.aten.graph import fingerprint
from trainhlo.capture.trace import traceable_forms


class _Layout(NamedTuple):
    geometry: Geometry
    device: torch.device

    @classmethod
    def of(cls, fake: torch.Tensor) -> _Layout:
        return cls(Geometry.of(fake), torch_private.fake_device(fake))


class Shapes:
    def __init__(self) -> None:
        self.mode = torch_private.FakeTensorMode(allow_fallback_kernels=False)
        self._known: dict[Any, Any] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written = schemas.written_arguments(op)
        in_place = written == ("self",) and schemas.returns_what_it_writes(op) and torch.Tag.inplace_view not in op.tags
        if op.namespace != "aten" or op.is_view or (written and not in_place):
            return self._run(op, args, kwargs)
        key = (op, torch.get_default_dtype(), fingerprint(args, kwargs, _Layout.of, torch.Tensor))
        if key in self._known:
            return args[0] if in_place else tree.map_leaves(self._new, self._known[key], of=_Layout, freeze=True)
        result = self._run(op, args, kwargs)
        is_plain = isinstance(result, (torch.Tensor, tuple)) and all(
            isinstance(each, torch_private.FakeTensor) and not each.storage_offset()
            for each in tree.leaves(result, of=torch.Tensor)
        )
        if in_place or is_plain:
            self._known[key] = tree.map_leaves(_Layout.of, result, of=torch.Tensor, freeze=True)
        return result

    def _new(self, layout: _Layout) -> torch.Tensor:
        shape, strides, _, dtype = layout.geometry
        return torch_private.FakeTensor(
            self.mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), layout.device
        )

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.mode:
            return traceable_forms.FAKE_KERNELS.get(op, op)(*schemas.with_lists(args), **kwargs)
