"""Records the ATen ops that PyTorch dispatches as a pure graph, and runs none of them.

The recorder sits below autograd. The user's real tensors pass through autograd as themselves, with their hooks,
attributes and identity, and only here are they exchanged for fakes. Nothing writes to their memory.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private, views
from trainhlo.aten.factored import FACTORED
from trainhlo.aten.fake_kernels import FakeKernels
from trainhlo.aten.graph import Graph, Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.aten.storage import Memory
from trainhlo.aten.views import Geometry

aten = torch.ops.aten

_FILLS = {
    **dict.fromkeys(
        [*schemas.UNSET, aten.zero, aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor], 0
    ),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
}
_FILLS_WITH_ARGUMENT = {aten.full, aten.full_like, aten.new_full, aten.fill}
# These alias their argument although their schemas do not say so.
_HIDDEN_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
# These are views that change the values, which a geometry cannot tell.
_LAZY_VIEWS = {aten._neg_view.default: aten.neg.default, aten._conj.default: aten._conj_physical.default}


class Recorder(torch_private.PlainDispatchMode):
    """A dispatch mode that adds a node to `graph` for each op called inside its `with` block.

    It suffices for code that has no state and draws nothing, such as a decomposition. `Tracer` adds the rest.
    """

    def __init__(self, graph: Graph, kernels: FakeKernels | None = None) -> None:
        super().__init__()
        self.graph = graph
        self.memory = Memory(graph)
        kernels = kernels or FakeKernels()
        self.fake_mode, self._run = kernels.mode, kernels.run

    def tensor(self, node: Node, device: Any = "cpu") -> torch.Tensor:
        """Make a fake tensor whose value is `node`."""
        with torch_private.without_modes():
            fake = torch_private.fake_contiguous(self.fake_mode, node.meta.shape, node.meta.dtype, device)
            return self.memory.allocate(fake, node)

    def tensor_like(self, node: Node, like: torch.Tensor) -> torch.Tensor:
        """Make a fake tensor whose value is `node`, with `like`'s strides unless its elements overlap."""
        with torch_private.without_modes():
            if Geometry.of(like).may_repeat():
                return self.tensor(node, like.device)
            return self.memory.allocate(torch_private.fake_strided(self.fake_mode, like), node)

    def node(self, tensor: torch.Tensor) -> Node:
        """Return the node that is the present value of a real or fake tensor."""
        with torch_private.without_modes():
            return self.memory.read(self.fake(torch_private.unwrapped(tensor)))

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the fake tensor that stands for `tensor`. Here a real one becomes a constant."""
        if isinstance(tensor, torch_private.FakeTensor):
            return tensor
        return self.memory.allocate(torch_private.fake_strided(self.fake_mode, tensor), self.graph.constant(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return torch_private.fake_device(args[0])
        with torch_private.without_function_modes():
            return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record one call of an op, and return its results as fake tensors."""
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            if not isinstance(args[0], torch_private.FakeTensor):
                return self.lift(args[0])
            op = aten.clone.default
        if kernel := FACTORED.get(op) or torch_private.composite_kernel(op):
            with self:
                return kernel(*args, **kwargs)
        if method := torch_private.foreach_methods().get(op.overloadpacket):
            with self:
                return unroll_foreach(method, args, kwargs)
        if op is aten.native_batch_norm.default:
            return self._batch_norm(*args, **kwargs)
        if op is aten._reshape_alias.default and not isinstance(args[0], torch_private.FakeTensor):
            op, args = aten.view.default, args[:2]  # its strides are for the real tensor, which a fake may not share
        op = _LAZY_VIEWS.get(op) or _HIDDEN_VIEWS.get(op) or op
        if torch.Tag.inplace_view in op.tags:
            return self._change_geometry(op, args, kwargs)
        fake_args, fake_kwargs = tree.map_leaves(self.fake, (args, kwargs), of=torch.Tensor, freeze=True)
        if schemas.written_arguments(op):
            return self._mutate(op, schemas.bind(op, args, kwargs), fake_args, fake_kwargs)
        result = self._run(op, fake_args, fake_kwargs)
        named = schemas.bind(op, fake_args, fake_kwargs)
        if op.is_view:
            self._link(op, named, Geometry.of(fake_args[0]), tree.leaves(result, of=torch.Tensor))
            return result
        return self._hold(result, self._emit(op, named, result))

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the fake for a tensor that was just made from Python data, as by `torch.tensor`."""
        return Recorder.fake(self, tensor)

    def _emit(self, op: Any, named: dict[str, Any], result: Any) -> Node | None:
        if not tree.leaves(result, of=torch.Tensor):
            return None
        meta = tree.map_leaves(Meta.of, result, of=torch.Tensor, freeze=True)
        packet = op.overloadpacket
        if packet in _FILLS:
            return self.graph.full(_FILLS[packet], meta)
        if packet in _FILLS_WITH_ARGUMENT or packet is aten.copy:
            source = next(named[name] for name in ("fill_value", "value", "src") if name in named)
            if not isinstance(source, torch.Tensor):
                return self.graph.full(source, meta)
            return self.graph.expand(self.graph.cast(self.memory.read(source), meta.dtype), meta.shape)
        if packet in (aten.clone, aten._to_copy):
            return self.graph.cast(self.memory.read(named["self"]), meta.dtype)
        if packet is aten._index_put_impl:
            op = aten.index_put.default
        args, kwargs = tree.map_leaves(self.memory.read, schemas.unbind(op, named), of=torch.Tensor, freeze=True)
        if op is aten.add.Tensor and self.graph.origin.phase == "backward" and kwargs["alpha"] == 1:
            # A gradient that was zeroed and one that was None must give the same graph.
            zeros = self.graph.full(0, meta)
            if args[0] is zeros and isinstance(args[1], Node) and args[1].meta == meta:
                return args[1]
        return self.graph.add(op, args, meta, kwargs)

    def _hold(self, result: Any, node: Node | None) -> Any:
        if node is None or not isinstance(result, (torch.Tensor, tuple, list)):
            return result
        if isinstance(result, torch.Tensor):
            if self.memory.knows(result):  # a fake kernel may return its argument where the real one copies
                result = torch_private.fake_strided(self.fake_mode, result)
            return self.memory.allocate(result, node)
        held = [item if item is None else self._hold(item, self.graph.pick(node, i)) for i, item in enumerate(result)]
        return held if isinstance(result, list) else tuple(held)

    def _link(self, op: Any, named: dict[str, Any], parent: Geometry, results: list[torch.Tensor]) -> None:
        if op is aten.as_strided.default:
            return  # it addresses the storage, so its geometry says everything
        args = tree.map_leaves(self.memory.read, schemas.unbind(op, named)[0][1:], of=torch.Tensor, freeze=True)
        all_steps = views.ops_of(op, args, parent, [Geometry.of(result) for result in results])
        for result, steps in zip(results, all_steps, strict=True):
            self.memory.link(result, parent, steps)

    def _change_geometry(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        tensor, pure = args[0], schemas.pure_counterpart(op)
        if not isinstance(tensor, torch_private.FakeTensor):
            _refuse_geometry(op)
        before = Geometry.of(tensor)
        if op.overloadpacket in (aten.resize_, aten.resize_as_) and not tensor.numel():
            self._run(op, tree.map_leaves(self.fake, args, of=torch.Tensor, freeze=True), kwargs)
            return self.memory.allocate(tensor, self.graph.full(0, Meta.of(tensor)))
        if op.overloadpacket is aten.set_:
            _refuse_geometry(op)
        self._run(op, tree.map_leaves(self.fake, args, of=torch.Tensor, freeze=True), kwargs)
        if pure is not None and pure.is_view:
            self._link(pure, schemas.bind(op, args, kwargs), before, [tensor])
        return tensor

    def _mutate(self, op: Any, given: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written, pure = schemas.written_arguments(op), schemas.pure_counterpart(op)
        named = schemas.bind(op, args, kwargs)
        targets = tree.leaves([named[name] for name in written], of=torch.Tensor)
        if pure is None or not schemas.returns_what_it_writes(op):
            # The node's results are the op's own, followed by the new values of what it writes.
            result = self._run(op, args, kwargs)
            returned_tensors = [] if schemas.returns_what_it_writes(op) else tree.leaves(result, of=torch.Tensor)
            node = self._emit(op, named, (*returned_tensors, *targets))
            assert node is not None
            for index, target in enumerate(targets, len(returned_tensors)):
                self.memory.write(target, self.graph.pick(node, index))
            if not schemas.returns_what_it_writes(op):
                held = [
                    self._hold(tensor, self.graph.pick(node, index)) for index, tensor in enumerate(returned_tensors)
                ]
                return held[0] if isinstance(result, torch.Tensor) else tuple(held) or result
        else:
            named = schemas.bind(pure, (), {"dtype": targets[0].dtype} | named)
            in_place = written == ("self",)
            result = self._run(op, args, kwargs) if in_place else self._run(pure, *schemas.unbind(pure, named))
            node = self._emit(pure, named, self._promoted(pure, named, result) if in_place else result)
            assert node is not None
            for index, target in enumerate(targets):
                value = node if isinstance(node.meta, Meta) else self.graph.pick(node, index)
                if tuple(target.shape) != value.meta.shape:
                    self._change_geometry(aten.resize_.default, (given[written[index]], value.meta.shape), {})
                self.memory.write(target, self.graph.cast(value, target.dtype))
        returned = tuple(given[name] for name in written)
        return returned[0] if len(returned) == 1 else returned

    def _promoted(self, pure: Any, named: dict[str, Any], target: torch.Tensor) -> torch.Tensor:
        """Return the type that an in-place op computes in: `x.add_(y)` may add in a wider one than `x` has."""
        operands = tree.leaves(named, of=torch.Tensor)
        if torch.Tag.pointwise in pure.tags and any(operand.dtype != target.dtype for operand in operands):
            return self._run(pure, *schemas.unbind(pure, named))
        return target

    def _batch_norm(self, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
        """Record `native_batch_norm`, which writes its running statistics although its schema denies it."""
        if mean is None:
            return Recorder.dispatch(self, aten._native_batch_norm_legit.no_stats, (x, weight, bias, *options), {})
        args = (x, weight, bias, mean, variance, *options)
        *results, new_mean, new_variance = self.dispatch(aten._native_batch_norm_legit_functional.default, args, {})
        if options[0]:
            self.dispatch(aten.copy_.default, (mean, new_mean), {})
            self.dispatch(aten.copy_.default, (variance, new_variance), {})
        return tuple(results)


def _refuse_geometry(op: Any) -> NoReturn:
    refuse(
        f"{op} changes the shape or the memory of a tensor in place, and a program's tensors are fixed",
        "Use the out-of-place op, or write the new values with copy_().",
    )


def unroll_foreach(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Call a method on each tensor in turn: `torch._foreach_add_(xs, ys)` becomes one `add_` for each."""
    stem, suffix = method.removesuffix("_"), "_" if method.endswith("_") else ""
    count = len(next(arg for arg in args if isinstance(arg, (list, tuple))))
    results = []
    for index in range(count):
        first, *rest = (arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args)
        options = dict(kwargs)
        if stem in ("addcmul", "addcdiv") and len(rest) == 3:
            factor = rest.pop()
            options["value"] = factor[index] if isinstance(factor, torch.Tensor) and factor.ndim else factor
        if stem == "norm":
            results.append(torch.linalg.vector_norm(first, *rest, **options))
        elif not isinstance(first, torch.Tensor):
            results.append(getattr(torch, stem)(first, *rest, **options))
        else:
            renamed = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(stem, stem)
            results.append(getattr(first, renamed + suffix)(*rest, **options))
    return None if suffix else results
