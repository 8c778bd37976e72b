"""Stands in for `torch.distributed`'s collectives and for `DistributedDataParallel` while a step is traced.

Both hand their tensors to C++ and to other threads, where no mode can follow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import per_thread, schemas, torch_private
from trainhlo.aten.evaluate import REDUCTIONS
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.program import Program
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Backward, Feature
from trainhlo.capture.session import Session
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.collectives import batch_norm, dtensors
from trainhlo.features.collectives.groups import check_group, is_initialized
from trainhlo.features.collectives.merging import is_rank
from trainhlo.objects.backends import replaced_everywhere


class _Done:
    """What a collective returns with `async_op=True`."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


class Collectives(Feature):
    """The stand-ins of one attempt."""

    def __init__(self, session: Session, gradients: Gradients) -> None:
        self._tracer, self._walk, self._gradients = session.tracer, session.walk, gradients
        self._step, self._count = session.step, 0  # of this call's collectives so far
        self._awaiting: dict[DistributedDataParallel, None] = {}
        self._branches: dict[g.Node, set[g.Node]] = {}  # for each collective, the conditions that led to it
        self._is_distributed = is_initialized()
        self._has_reducer = False  # whether a `DistributedDataParallel` counts the weights that get a gradient

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        self._awaiting.clear()
        self._count = 0
        with contextlib.ExitStack() as stack:
            if self._is_distributed:
                stack.enter_context(replaced_everywhere(self._replacements(), self._walk))
                if "torch.distributed.fsdp" in sys.modules:
                    stack.enter_context(register_module_forward_pre_hook(self._before_layer))
                # In eager, a functional collective returns a subclass that has these.
                waits: Any = dict.fromkeys(("wait", "trigger_wait"), lambda tensor: tensor)
                stack.enter_context(mock.patch.multiple(torch_private.FakeTensor, create=True, **waits))
            yield

    def _before_layer(self, layer: torch.nn.Module, _: Any) -> None:
        if self._tracer.position.is_in_step():
            dtensors.check_use(self._step, layer)

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracer = self._tracer
        for tensor in tree.leaves((args, kwargs), of=Tensor) if self._is_distributed else ():
            dtensors.check_use(self._step, tensor)
            may_be_tally = self._has_reducer and not isinstance(tensor, torch_private.FakeTensor)
            if may_be_tally and torch_private.is_reducers_tally(tensor) and not tracer.real_tensors.knows(tensor):
                tracer.real_tensors.substitute(tensor, tracer.tensor(tracer.graph.full(0, g.Meta.of(tensor))))

    def stand_in_for(self, op: Any) -> Callable[..., Any] | None:
        """Record the functional collectives below autograd, so that their gradients are PyTorch's own."""
        if op.namespace not in torch_private.COMMUNICATING[1:]:
            return None
        name = op.overloadpacket.__name__
        if name in ("wait_tensor", "wait_tensors"):
            return lambda tensors: tensors
        stem = name.removesuffix("_").removesuffix("_coalesced").removesuffix("_out")
        if stem not in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast", "reduce"):
            return None

        def call(*args: Any, **kwargs: Any) -> Any:
            named = schemas.bind(op, args, kwargs)
            check_group(named["group_name"])
            results = tree.map_leaves(lambda x: self._functional(stem, x, named), args[0], of=Tensor)
            if not (written := schemas.written_arguments(op)):
                return results
            for target, result in zip(tree.leaves(named[written[0]]), tree.leaves(results), strict=True):
                target.copy_(result.reshape(target.shape))
            return named[written[0]]

        return call

    def _functional(self, name: str, x: Tensor, options: dict[str, Any]) -> Tensor:
        count = dist.get_world_size()
        if name == "broadcast":
            return self._node(g.BROADCAST, x, options["src"])
        if name == "all_gather_into_tensor":
            x = x if x.ndim else x.unsqueeze(0)
            return self._node(g.ALL_GATHER, x, 0, (len(x) * count, *x.shape[1:]))
        op = options["reduce_op"]
        op = getattr(dist.ReduceOp, op.upper(), op) if isinstance(op, str) else op
        if name == "reduce":
            return self._reduced_to(options["dst"], x, op)
        if name == "all_reduce":
            return self._reduced(g.ALL_REDUCE, x, op)
        return self._reduced(g.REDUCE_SCATTER, x, op, (len(x) // count, *x.shape[1:]))

    def shared_failure(self, failed: g.Node) -> g.Node:
        """Let one replica's failed check stop them all."""
        if not self._branches:
            return failed
        self._tracer.graph.origin = failed.origin._replace(collective=0)
        return self._tracer.graph.add(g.ALL_REDUCE, (failed, "maximum", dist.get_world_size()), failed.meta)

    def finish(self, program: Program, constants: Mapping[g.Node, g.Node]) -> Program:
        conditions = program.graph.substitute(set().union(*self._branches.values()), constants)
        return dataclasses.replace(program, collective_conditions=frozenset(conditions))

    def _replacements(self) -> list[Replacement]:
        functions: dict[str, Callable[..., None]] = {
            "all_reduce": lambda tensor, op, **_: _write(tensor, self._reduced(g.ALL_REDUCE, tensor, op)),
            "broadcast": self._broadcast,
            "barrier": lambda **_: None,
            **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), self._all_gather),
            **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), self._reduce_scatter),
        }
        stand_ins = {
            name: _like(getattr(dist, name), stand_in) for name, stand_in in functions.items() if hasattr(dist, name)
        }
        replacements = [
            (home, name, stand_in) for name, stand_in in stand_ins.items() for home in (dist, dist.distributed_c10d)
        ]
        return [
            *replacements,
            torch_private.without_async_tensors(),
            batch_norm.traced(),
            (DistributedDataParallel, "forward", lambda *args, **kwargs: self._forward(*args, **kwargs)),
        ]

    def _node(self, kind: str, tensor: Tensor, option: Any, shape: Any = None) -> Tensor:
        tracer, count = self._tracer, dist.get_world_size()
        with torch_private.without_function_modes():
            meta = g.Meta(tuple(tensor.shape if shape is None else shape), tensor.dtype)
            node = tracer.node(tensor)
            if count > 1:
                graph, self._count = tracer.position.located_graph(), self._count + 1
                graph.origin = graph.origin._replace(collective=self._count)
                node = graph.add(kind, (node, option, count), meta)
                self._branches.setdefault(node, set()).update(tracer.paths.known())
            return tracer.tensor(node, tensor.device)

    def _reduced(self, kind: str, tensor: Tensor, op: Any, shape: Any = None) -> Tensor:
        if op == dist.ReduceOp.AVG:
            return self._node(kind, tensor, "add", shape) / dist.get_world_size()
        combiner = next((key for key, name in REDUCTIONS.items() if op == getattr(dist.ReduceOp, name)), None)
        if combiner is None:
            refuse(f"the step reduces with {op}, which StableHLO lacks", "Scale the tensor, and use ReduceOp.SUM.")
        return self._node(kind, tensor, combiner, shape)

    def _reduced_to(self, rank: int, tensor: Tensor, op: Any) -> Tensor:
        """Return the reduced tensor in one replica, and zeros in the others."""
        total, count = self._reduced(g.ALL_REDUCE, tensor, op), dist.get_world_size()
        if count == 1:
            return total
        return total.where(self._tracer.tensor(is_rank(self._tracer.graph, rank, count), total.device), 0)

    def _broadcast(self, tensor: Tensor, src: int | None, group_src: int | None = None, **_: Any) -> None:
        _write(tensor, self._node(g.BROADCAST, tensor, group_src if src is None else src))

    def _all_gather(self, target: Any, tensor: Tensor, **_: Any) -> None:
        rows = self._node(g.ALL_GATHER, tensor.unsqueeze(0), 0, (dist.get_world_size(), *tensor.shape))
        for destination, value in [(target, rows)] if isinstance(target, Tensor) else zip(target, rows, strict=True):
            if destination.numel() != value.numel():
                refuse("the step gathers tensors of different sizes", "Pad them to one size.")
            _write(destination, value)

    def _reduce_scatter(self, target: Tensor, given: Any, op: Any, **_: Any) -> None:
        rows = (given if isinstance(given, Tensor) else torch.stack(given)).reshape(
            dist.get_world_size(), *target.shape
        )
        _write(target, self._reduced(g.REDUCE_SCATTER, rows, op, (1, *target.shape)))

    def _forward(self, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        check_group(wrapper.process_group)
        if ways := torch_private.own_ways_of(wrapper):
            refuse(
                f"DistributedDataParallel has {ways[0]}, which cannot be traced",
                "Leave it out. To reduce gradients in your own way, call all_reduce on them after backward().",
            )
        self._has_reducer |= wrapper.find_unused_parameters
        if wrapper.will_sync_module_buffers():
            for name, buffer in wrapper.module.named_buffers():
                if name not in wrapper.parameters_to_ignore:
                    self._broadcast(buffer, 0)
        wrapper.require_forward_param_sync = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if wrapper.require_forward_param_sync:
            self._awaiting[wrapper] = None
        return wrapper.module(*args, **kwargs)

    @contextlib.contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        # PyTorch's own formulas go through `scatter` and `reduce`, which send more and leave some results undefined.
        formulas: list[Callable[..., Any]] = [
            lambda _, *gradients: (None, batch_norm.summed_share(gradients)),
            lambda context, gradient: (None, None, self._reduced_to(context.src, gradient, dist.ReduceOp.SUM)),
        ]
        pairs = zip(torch_private.differentiable_collectives(), formulas, strict=False)
        replacements = [(cls, "backward", staticmethod(formula)) for cls, formula in pairs]
        with per_thread.replaced(replacements), self._averaging(backward):
            yield

    @contextlib.contextmanager
    def _averaging(self, backward: Backward) -> Iterator[None]:
        """Wrap a backward pass, after which the wrappers that it went through average their gradients."""
        if not (backward.accumulates and self._awaiting) or torch_private.running_autograd_node() is not None:
            yield
            return
        reached: dict[DistributedDataParallel, None] = {}
        with contextlib.ExitStack() as stack:
            for wrapper in self._awaiting:
                note = functools.partial(lambda own, _: reached.update({own: None}), wrapper)
                with torch_private.without_modes():
                    for weight in _weights(wrapper):
                        stack.enter_context(torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(note))
            yield
        for wrapper in reached:
            del self._awaiting[wrapper]
            with torch.no_grad(), torch_private.without_function_modes():
                for gradient in (weight.grad for weight in _weights(wrapper) if weight.grad is not None):
                    if self._gradients.presence(gradient) is not True:
                        refuse(
                            "under DistributedDataParallel, a weight has a gradient only for some batches",
                            "Use torch.where in place of the branch, so that every replica has the same gradients.",
                        )
                    _write(gradient, self._node(g.ALL_REDUCE, gradient / dist.get_world_size(), "add"))


def _weights(wrapper: DistributedDataParallel) -> list[Tensor]:
    named = wrapper.module.named_parameters()
    return [weight for name, weight in named if weight.requires_grad and name not in wrapper.parameters_to_ignore]


def _write(target: Tensor, value: Tensor) -> None:
    target.data.copy_(value.reshape(target.shape))  # autograd does not see a collective's writes either


def _like(original: Callable[..., Any], stand_in: Callable[..., None]) -> Callable[..., Any]:
    """Give a stand-in the original's parameters. It gets the tensors by position, and the rest by name."""
    signature = inspect.signature(original)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        check_group(bound.arguments["group"])
        names = [name for name in bound.arguments if "tensor" in name or name.startswith(("input", "output"))]
        tensors = list(map(bound.arguments.pop, names))
        with torch.no_grad():
            stand_in(*tensors, **bound.arguments)
        return _Done() if bound.arguments["async_op"] else None

    return call
