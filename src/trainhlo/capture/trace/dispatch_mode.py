"""Records a whole training step, in a dispatch mode that sees every ATen op below autograd."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import draws, torch_private
from trainhlo.aten import graph as g
from trainhlo.aten.functionalize.recorder import Recorder
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Graph, Meta
from trainhlo.aten.source import note, refuse
from trainhlo.capture.trace.assumptions import BRANCH, SHAPE, Assumptions, Reason
from trainhlo.capture.trace.choices import Choices
from trainhlo.capture.trace.earlier_values import EarlierValues
from trainhlo.capture.trace.position import Position
from trainhlo.capture.trace.real_tensors import RealTensors
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.usage import THREAD_WAY_OUT

aten = torch.ops.aten
KEY = Meta((2,), torch.uint32)

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These make a sparse tensor without being told its layout.
_SPARSE = {
    aten._spdiags,
    aten._to_sparse,
    aten._to_sparse_bsc,
    aten._to_sparse_bsr,
    aten._to_sparse_csc,
    aten._to_sparse_csr,
}


class Tracer(Recorder):
    """A `Recorder` that also copes with real tensors, random draws, and ops that need the values of their operands.

    What tracing learns on the way is kept by five parts, each of which alone writes its own fields: `position`,
    `real_tensors`, `assumptions`, `earlier_values` and `choices`.
    """

    def __init__(self, snapshot: Snapshot, fakes: MutableMapping[int, torch.Tensor]) -> None:
        """`fakes` gets every fake tensor that the step is handed, by id."""
        super().__init__(Graph())
        self.rng = self.graph.input("rng", KEY)
        self.position = Position(self.graph)
        self.assumptions = Assumptions()
        self.real_tensors = RealTensors(snapshot, self.memory, self.fake_mode, self.assumptions)
        self.earlier_values = EarlierValues(self.position)
        self.choices = Choices()
        self._usage, self._fakes = snapshot.heap.usage, fakes
        self._stale_views: MutableMapping[int, torch.Tensor] = weakref.WeakValueDictionary()

    def begin_call(self, ordinals: draws.Ordinals) -> None:
        self.position.begin_call()
        self.choices.begin_call()
        self.ordinals = ordinals

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(each, torch_private.FakeTensor):
                self._fakes[id(each)] = each
        return result

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch_private.FakeTensor):
            return self.real_tensors.fake(tensor)
        if id(tensor) in self._stale_views and torch.is_grad_enabled():
            note(
                "the step uses a view of a tensor whose axes it has since changed in place, and tracing would send "
                "the view's gradient to the wrong elements",
                "Use the out-of-place op: x = x.transpose(0, 1) for x.transpose_(0, 1).",
            )
        if not self.memory.knows(tensor):
            if self._usage.handed_over_at is not None:
                refuse(
                    "the step uses a tensor that another thread has computed",
                    THREAD_WAY_OUT,
                    self._usage.handed_over_at,
                )
            refuse("the step uses a fake tensor from another trace", "Export with real tensors.")
        return tensor

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.real_tensors.is_in_array(tensor):  # from_numpy shares the array's memory, so a write must be noticed
            return self.real_tensors.stand_in(tensor).fake.detach()
        return super().lift(tensor)

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Record `tensor.data = data`."""
        if isinstance(tensor, torch_private.FakeTensor):
            tensor.data = data.detach()
        elif Meta.of(tensor) != Meta.of(data):
            refuse("assigning to .data changes a tensor's shape or dtype", "Do that before the export.")
        else:
            self.real_tensors.rebind(tensor, data.detach(), self.position.located_graph().origin)

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        """Return the storage that writes to a real or fake tensor go to."""
        with torch_private.without_modes():
            return self.memory.storage(self.fake(torch_private.unwrapped(tensor)))

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.position.located_graph()
        if op.namespace == "c10d":
            refuse(
                f"the step communicates with other processes ({op}), and a program has no collectives",
                "Export the step of one process, with the model inside DistributedDataParallel (model.module). "
                "Then train it on several devices with compile(device=trainhlo.DataParallel()).",
            )
        if torch_private.is_forward_mode_on():
            self.position.forward_mode_at = self.graph.origin.stack
        if torch_private.composite_kernel(op):
            return super().dispatch(op, args, kwargs)
        if draws.is_random(op, args, kwargs):
            with self:
                return draws.draw(op, args, kwargs, self._uniform)
        if op.overloadpacket in _SPARSE or (
            op.namespace == "aten" and kwargs.get("layout") not in (None, torch.strided)
        ):
            refuse("the step uses sparse tensors", "Use dense ones: nn.Embedding(..., sparse=False).")
        if torch.Tag.data_dependent_output in op.tags:
            return self._run_on_values(op, args, kwargs, BRANCH)
        if torch.Tag.inplace_view in op.tags and args[0].requires_grad:
            # For fake tensors, autograd takes such a view again by its op, which now shows other elements.
            views = {key: each for key, each in self._fakes.items() if torch_private.is_view_of(each, args[0])}
            self._stale_views.update({key: each for key, each in views.items() if each.requires_grad})
        if op.overloadpacket in _INDEXING:
            args = self._without_masks(op, args)
        try:
            return super().dispatch(op, args, kwargs)
        except torch_private.UnsupportedOperatorException:
            refuse(
                f"the shapes of the results of {op} cannot be known without running it",
                "Use another op, or register a fake kernel (torch.library.register_fake) and give lowerings=.",
            )
        except torch_private.DynamicOutputShapeException:
            result = self._run_on_values(op, args, kwargs, SHAPE)
            return tree.map_leaves(self.lift, result, of=torch.Tensor, freeze=True)

    def _run_on_values(self, op: Any, args: Any, kwargs: Any, reason: Reason) -> Any:
        args, kwargs = tree.map_leaves(
            lambda each: self.assumptions.value(self.node(each), reason), (args, kwargs), of=torch.Tensor, freeze=True
        )
        return op(*args, **kwargs)

    def _without_masks(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turn boolean masks into positions, which needs their values. `x[mask] = row` keeps its mask."""
        tensor, indices, *rest = args
        given = [index for index in indices if index is not None]
        if op.overloadpacket is not aten.index and len(given) == 1:
            position = next(i for i, index in enumerate(indices) if index is not None)
            values, trailing = rest[0], tensor.ndim - position - given[0].ndim
            if all(size == 1 for size in values.shape[: max(values.ndim - trailing, 0)]):
                return args
        positions: list[Any] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                positions += map(self.lift, self.assumptions.value(self.node(index), SHAPE).nonzero().t().contiguous())
            else:
                positions.append(index)
        return tensor, positions, *rest

    def _uniform(self, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        with torch_private.without_modes():
            ordinal = self.ordinals.next()
        key = self.graph.add(g.DRAW_KEY, (self.rng, ordinal), KEY)
        return self.tensor(self.graph.add(g.UNIFORM, (key,), Meta(shape, torch.float32)), device)
