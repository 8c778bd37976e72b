"""The recorder for a whole training step: real tensors, random draws, source lines, and reads of values."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from trainhlo.artifact import tree
from trainhlo.aten import draws, torch_private
from trainhlo.aten import graph as g
from trainhlo.aten.evaluate import evaluate, settled
from trainhlo.aten.functionalize.recorder import Recorder
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Graph, Meta, Node
from trainhlo.aten.source import Origin, Untraceable, call_stack, refusal
from trainhlo.capture.trace.real_tensors import Twin, identity, unusable
from trainhlo.capture.trace.scalars import Number
from trainhlo.errors import ExportError

aten = torch.ops.aten
KEY = Meta((2,), torch.uint32)

_BRANCH = (
    "Python needs the value of a tensor here (a branch, a loop bound, an index or a conversion), "
    "and that value changes from step to step",
    "Keep it a tensor: torch.where(condition, a, b) for a branch, index_select for an index, and loss or loss.item() "
    "in place of float(loss). Or decide outside the step, and pass the result as an argument.",
)
_SHAPE = (
    "the shape of a result depends on the data, and a program's shapes are fixed",
    "Keep the shape and use a mask: (losses * mask).sum() / mask.sum(), torch.where, masked_fill or ignore_index.",
)
_PRINT = (
    "the step prints or formats a value that only exists when the program runs",
    "Return it from the step, and print it in your loop: state, loss = step(state, ...); print(float(loss)).",
)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Tracer(Recorder):
    def __init__(self, paths: dict[Any, str], gradients: set[Any], arrays: dict[str, range]) -> None:
        """`paths` and `gradients` hold the `identity` of the tensors that the step can reach; `arrays` is NumPy's."""
        super().__init__(Graph())
        self._paths, self._gradients, self.arrays = paths, gradients, arrays
        self.twins: dict[Any, Twin] = {}
        self.rng = self.graph.input("rng", KEY)
        # Inputs whose value tracing may use if they turn out never to change; else the saved refusal is raised.
        self.pinnable: dict[Node, torch.Tensor] = {}
        self.pinned: dict[Node, ExportError] = {}
        self.assumed_on: dict[Node, ExportError] = {}
        self.call_number = 0
        self.is_tracing = False
        self._thread = threading.get_ident()
        self.running_functions: list[str] = []
        self.running_optimizers: list[str | None] = []  # by their keys in the state
        self.first_refusal: ExportError | None = None
        self.read_left_over: Callable[[Node, Any], Node] = lambda node, _: node
        self.leaves_seen: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._outermost: FrameType | None = None
        self._forward_origins: dict[int, Origin] = {}
        self._rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def begin_call(self) -> None:
        self.call_number += 1
        self._outermost = sys._getframe(1)
        self.ordinals = draws.Ordinals()

    def forget_rebinding(self) -> None:
        self._rebound.clear()

    # Where we are

    def is_on_stack(self) -> bool:
        """Whether the caller is the step, and not another thread."""
        return self.is_tracing and threading.get_ident() == self._thread

    def located_graph(self) -> Graph:
        """The graph, set to give new nodes the place where the step is now."""
        stack, modules = call_stack(self._outermost)
        running = torch_private.running_autograd_node()
        functions = tuple(name for name in self.running_functions if name not in ("backward", "grad"))
        if self.running_optimizers and not modules:
            origin = Origin(stack, (), functions, "optimizer", self.running_optimizers[-1])
        elif running is None:
            origin = Origin(stack, modules, functions)
            self._forward_origins.setdefault(torch_private.newest_autograd_node(), origin)
        else:
            origin = self._forward_origins.get(running, Origin(stack, modules, functions))._replace(phase="backward")
            self._forward_origins.setdefault(torch_private.newest_autograd_node(), origin)
        self.graph.origin = origin
        return self.graph

    def refusal(self, cause: str, way_out: str) -> ExportError:
        return refusal(cause, way_out, call_stack(self._outermost)[0])

    def refuse(self, cause: str, way_out: str) -> NoReturn:
        # Kept, because the step may catch the error and go on along a path that eager would not take.
        self.first_refusal = self.first_refusal or self.refusal(cause, way_out)
        raise self.first_refusal

    # Real tensors

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch_private.FakeTensor):
            if not self.memory.knows(tensor):
                raise Untraceable("the step uses a fake tensor from another trace", "Export with real tensors.")
            return tensor
        if id(tensor) in self._rebound:
            return self._rebound[id(tensor)][1]
        if tensor.requires_grad and tensor.is_leaf:
            self.leaves_seen.setdefault(id(tensor), (tensor, tensor.grad))
        return self.twin(tensor).fake

    def twin(self, tensor: torch.Tensor) -> Twin:
        problem = unusable(tensor)
        if problem:
            raise Untraceable(f"the step uses {problem[0]}", problem[1])
        key = identity(tensor)
        if key not in self.twins:
            path = self._paths.get(key)
            if key in self._gradients:
                start = self.graph.full(0, Meta.of(tensor))
                if tensor.any():
                    start = self.graph.add(g.CARRIED, (start, "gradient"), start.meta)
            elif path is None:
                start = self.graph.constant(tensor)
            else:
                start = self.graph.input(("tensor", len(self.twins)), Meta.of(tensor))
                if not tensor.requires_grad:
                    self.pinnable[start] = tensor
            fake = self.memory.allocate(torch_private.fake_strided(self.fake_mode, tensor), start)
            self.twins[key] = Twin(tensor, fake, self.memory.storage(fake), start, path)
        return self.twins[key]

    def is_gradient(self, twin: Twin) -> bool:
        return identity(twin.real) in self._gradients

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        if any(tensor.data_ptr() in addresses for addresses in self.arrays.values()):
            return self.twin(tensor).fake.detach()  # from_numpy shares the array's memory, so a write must be noticed
        return super().lift(tensor)

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if Meta.of(tensor) != Meta.of(data) and not isinstance(tensor, torch_private.FakeTensor):
            self.refuse("assigning to .data changes a tensor's shape or dtype", "Do that before the export.")
        fake = data.detach()
        if isinstance(tensor, torch_private.FakeTensor):
            tensor.data = fake
        else:
            with self.paused():
                twin = self.twin(tensor)
            twin.rebound_at = self.located_graph().origin
            self._rebound[id(tensor)] = (tensor, fake)

    def was_read(self, node: Node) -> bool:
        return node in self.graph.used

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        with self.paused():
            return self.memory.storage(self.fake(torch_private.unwrapped(tensor)))

    def left_over(self, node: Node, holder: Any) -> Node:
        """What a read sees of a value that the previous call left in `holder`."""
        self.located_graph()
        return self.read_left_over(node, holder)

    # Values

    def item(self, tensor: torch.Tensor) -> Any:
        node = self.node(tensor)
        # A step count is a constant in the first step only, and both steps must give the same ops.
        if node.is_constant and not self.running_optimizers:
            with self.paused():
                return self.value(node).item()
        return Number.of_tensor(self, node)

    def value(self, node: Node, otherwise: tuple[str, str] = _BRANCH) -> torch.Tensor:
        """The node's value at export, which is then assumed for all steps."""
        with self.paused():
            if (answer := settled(node)) is not None:
                return torch.full(node.meta.shape, answer)
            needed = [each for each in g.ancestors([node]) if each.target in (g.INPUT, g.CARRIED)]
            if not all(each in self.pinnable for each in needed):
                self.refuse(*otherwise)
            for each in needed:
                if each not in self.pinned:
                    self.pinned[each] = self.refusal(*otherwise)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return evaluate(node, {each: self.pinnable[each].cpu() for each in needed})

    def printed(self, node: Node) -> torch.Tensor:
        return self.value(node, _PRINT)

    def assume_on(self, number: Number) -> bool:
        """Whether `number` is a positive hyper-parameter. If so, the program assumes that it never becomes 0."""
        if number.known is None or number.known <= 0 or number.node.target != g.INPUT:
            return False
        if number.node not in self.assumed_on:
            self.assumed_on[number.node] = self.refusal(*_BRANCH)
        return True

    # Ops

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.located_graph()
        try:
            return self._dispatch(op, args, kwargs)
        except Untraceable as problem:
            self.refuse(*problem.args)

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_private.composite_kernel(op):
            return super().dispatch(op, args, kwargs)
        if draws.is_random(op):
            with self:
                return draws.draw(op, args, kwargs, self._uniform)
        if op is aten.embedding_sparse_backward.default or "sparse" in op.name():
            raise Untraceable("the step uses sparse tensors", "Use dense ones: nn.Embedding(..., sparse=False).")
        if torch.Tag.data_dependent_output in op.tags:
            return self._run_on_values(op, args, kwargs, _BRANCH)
        if op.overloadpacket in _INDEXING:
            args = self._without_masks(op, args)
        try:
            return super().dispatch(op, args, kwargs)
        except torch_private.UnsupportedOperatorException:
            raise Untraceable(
                f"the shapes of the results of {op} cannot be known without running it",
                "Use another op, or register a fake kernel (torch.library.register_fake) and give lowerings=.",
            ) from None
        except torch_private.DynamicOutputShapeException:
            result = self._run_on_values(op, args, kwargs, _SHAPE)
            return tree.map_leaves(self.lift, result, of=torch.Tensor, freeze=True)

    def _run_on_values(self, op: Any, args: Any, kwargs: Any, otherwise: tuple[str, str]) -> Any:
        args, kwargs = tree.map_leaves(
            lambda each: self.value(self.node(each), otherwise), (args, kwargs), of=torch.Tensor, freeze=True
        )
        return op(*args, **kwargs)

    def _without_masks(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turns boolean masks into positions, which only constant masks have. `x[mask] = row` needs none."""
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
                positions += map(self.lift, self.value(self.node(index), _SHAPE).nonzero().t().contiguous())
            else:
                positions.append(index)
        return tensor, positions, *rest

    def _uniform(self, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        with self.paused():
            ordinal = self.ordinals.next()
        key = self.graph.add(g.DRAW_KEY, (self.rng, ordinal), KEY)
        return self.tensor(self.graph.add(g.UNIFORM, (key,), Meta(shape, torch.float32)), device)
