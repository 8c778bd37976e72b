"""Records a whole training step, in a dispatch mode that sees every ATen op below autograd."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import preconditions, torch_private
from trainhlo.aten.fake_kernels import FakeKernels
from trainhlo.aten.graph import Graph, Meta
from trainhlo.aten.randomness import draws
from trainhlo.aten.randomness.ordinals import SampleCounter
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.source import note, refuse
from trainhlo.aten.storage import Storage
from trainhlo.capture.assumptions import SHAPE, VALUE, Assumptions, Reason
from trainhlo.capture.checks import Checks
from trainhlo.capture.earlier_values import EarlierValues
from trainhlo.capture.feature import Feature
from trainhlo.capture.leftovers import Leftovers
from trainhlo.capture.paths import Fork, Paths
from trainhlo.capture.position import Position
from trainhlo.capture.real_tensors import RealTensors
from trainhlo.objects.attempts import Attempts
from trainhlo.objects.calls import unreported
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.usage import THREAD_WAY_OUT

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

    What tracing learns on the way is kept by six parts, each of which alone writes its own fields: `position`,
    `real_tensors`, `paths`, `assumptions`, `earlier_values` and `checks`.
    """

    def __init__(self, snapshot: Snapshot, attempts: Attempts, validates: bool) -> None:
        super().__init__(Graph(), attempts.memory(FakeKernels))  # with the shapes that they have found
        self.attempts, self.features = attempts, list[Feature]()
        self.rng = self.graph.input("rng", KEY)
        self.position = Position(self.graph)
        self.paths = Paths(attempts, self.features)
        self.assumptions = Assumptions(self.graph, self.paths, self.features)
        self.real_tensors = RealTensors(snapshot, self.memory, self.fake_mode, self.assumptions)
        self.earlier_values = EarlierValues(self.position)
        self.checks = Checks(self, self.paths, self.assumptions, self.features, validates)
        # Every fake tensor that the step is handed, by id.
        self.fakes = attempts.memory(Leftovers).begin_attempt(self.memory, self.assumptions.examples)
        self._usage = snapshot.walk.usage
        self._stale_views: MutableMapping[int, torch.Tensor] = weakref.WeakValueDictionary()

    def begin_call(self, ordinals: SampleCounter, fork: Fork) -> None:
        self.position.begin_call()
        self.checks.begin_call()
        self.paths.forks = [fork]
        self.memory.journals.clear()
        for feature in self.features:
            feature.begin_call()
        self.ordinals = ordinals
        self.draw_position: Any = 0  # an int or a node: how many draws eager PyTorch has made when it comes here
        self._draw_positions: dict[int, Any] = {}  # by `ordinals`, which count the draws of both sides of a branch

    def end_call(self) -> None:
        self.memory.kept.clear()  # autograd's nodes can lead back here, in a cycle that nothing would collect

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "aten":
            result = unreported(super().__torch_dispatch__, op, types, args, kwargs)
        else:  # a custom op's kernels are the user's code
            result = super().__torch_dispatch__(op, types, args, kwargs)
        for returned in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(returned, torch_private.FakeTensor):
                self.fakes[id(returned)] = returned
                self.memory.kept.append(returned)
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
            self.attempts.memory(Leftovers).need_real(self.attempts)
            refuse("the step uses a fake tensor from another trace", "Export with real tensors.")
        return tensor

    def node(self, tensor: torch.Tensor) -> g.Node:
        for feature in self.features:
            feature.before_read(tensor)
        return super().node(tensor)

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.real_tensors.is_in_array(tensor):  # from_numpy shares the array's memory, so a write must be noticed
            return self.real_tensors.stand_in(tensor).fake.detach()
        return super().lift(tensor)

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Record `tensor.data = data`."""
        self.memory.note_final()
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
        for feature in self.features:
            feature.before_op(op, args, kwargs)
        if torch_private.composite_kernel(op):
            return super().dispatch(op, args, kwargs)
        for feature in self.features if op.namespace != "aten" else ():
            if stand_in := feature.stand_in_for(op):
                with self:
                    return stand_in(*args, **kwargs)
        if op.namespace in torch_private.COMMUNICATING:
            refuse(
                f"the step communicates with other processes by {op}, which a program cannot do",
                "Use all_reduce, all_gather, reduce_scatter or broadcast of torch.distributed, on tensors.",
            )
        if op.overloadpacket in _INDEXING:
            args = self._without_masks(op, args)
        if preconditions.has_any(op) and not self.position.follows_from_forward():
            with self:
                self.checks.before_op(op, args, kwargs)
        if draws.is_random(op, args, kwargs):
            with self:
                return draws.draw(op, args, kwargs, self._uniform)
        if op.overloadpacket in _SPARSE or (
            op.namespace == "aten" and kwargs.get("layout") not in (None, torch.strided)
        ):
            refuse("the step uses sparse tensors", "Make them before the export, or use dense ones.")
        if torch.Tag.data_dependent_output in op.tags:
            return self._run_on_values(op, args, kwargs, VALUE)
        if torch.Tag.inplace_view in op.tags and args[0].requires_grad:
            # For fake tensors, autograd takes such a view again by its op, which now shows other elements.
            views = {key: view for key, view in self.fakes.items() if torch_private.is_view_of(view, args[0])}
            self._stale_views.update({key: view for key, view in views.items() if view.requires_grad})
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
        real_indices = [index for index in indices if index is not None]
        if op.overloadpacket is not aten.index and len(real_indices) == 1:
            position = next(i for i, index in enumerate(indices) if index is not None)
            values, trailing = rest[0], tensor.ndim - position - real_indices[0].ndim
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
            ordinal = self.ordinals.next(device)
        graph, position = self.graph, self.draw_position
        if ordinal not in self._draw_positions:
            self._draw_positions[ordinal] = position
            is_known = isinstance(position, int)
            self.draw_position = (
                position + 1 if is_known else graph.add(aten.add.Tensor, (position, 1), position.meta, {"alpha": 1})
            )
        key = graph.add(g.DRAW_KEY, (self.rng, self._draw_positions[ordinal]), KEY)
        return self.tensor(self.graph.add(g.UNIFORM, (key,), Meta(shape, torch.float32)), device)
