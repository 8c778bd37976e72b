"""Traces a step call after call, each time from the same symbolic state."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import Line, Untraceable, owner, refusal
from trainhlo.capture.composites.regions import Regions
from trainhlo.capture.composites.updates import Update
from trainhlo.capture.guards.aliasing import Sharing
from trainhlo.capture.state_inputs import Variable, Variables
from trainhlo.capture.trace import patches
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.function_mode import Calls
from trainhlo.capture.trace.real_tensors import identity, unusable
from trainhlo.eager import naming
from trainhlo.eager.heap_walk import Reach
from trainhlo.eager.step_function import Step
from trainhlo.errors import ExportError


@dataclass
class Trace:
    state: dict[Variable, Node | None]  # None: it is no longer a tensor of its kind
    outputs: Any
    output_nodes: list[Node]
    updates: list[Update]


class Session:
    def __init__(self, step: Step, reach: Reach, composites: Any) -> None:
        self.step, self.reach = step, reach
        real = [found for found in reach.tensors() if not isinstance(found.value, torch_private.FakeTensor)]
        gradients = {identity(f.value.grad) for f in real if f.value.is_leaf and f.value.grad is not None}
        paths = {identity(found.value): found.path for found in reversed(real)}
        self.tracer = Tracer(paths, gradients, reach.array_memory())
        self.graph = self.tracer.graph
        self.calls = Calls(self.tracer)
        self.regions = Regions(self.tracer, self.calls, reach, composites)
        self.optimizers = naming.optimizers(step.objects)
        self.inputs = [
            self.graph.input(("input", i), Meta.of(leaf))
            for i, leaf in enumerate(tree.leaves((step.args, step.kwargs)))
        ]
        for optimizer in self.optimizers.values():
            patches.prepare(optimizer)
        with self._explained():
            self.variables = Variables(step, self.tracer)
        self.sharing = Sharing(step, reach, self.tracer, self.variables)

    def fail(self, cause: str, way_out: str, stack: Any = ()) -> ExportError:
        return refusal(cause, way_out, stack or self.step.definition())

    def trace(self) -> Trace:
        tracer = self.tracer
        tracer.begin_call()
        self.variables.rewind()
        inputs = iter(self.inputs)

        def fake_input(leaf: torch.Tensor) -> torch.Tensor:
            if problem := unusable(leaf):
                raise self.fail(f"the example batch holds {problem[0]}", problem[1])
            return tracer.tensor_like(next(inputs), leaf).requires_grad_(leaf.requires_grad)

        args, kwargs = tree.map_leaves(fake_input, (self.step.args, self.step.kwargs))
        with self._tracing():
            outputs = self.step.call(args, kwargs)
        with self._explained():
            tracer.ordinals.check_moved_on()
            self.sharing.check_writes()
            if tracer.call_number == 1:
                self.variables.adopt_new_slots()
            finals, storages = self.variables.read()
            self.sharing.note_rebinding(storages)
            output_nodes = [self.variables.node_of(leaf) for leaf in tree.leaves(outputs)]
        return Trace(finals, outputs, output_nodes, self.regions.take_updates())

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        tracer = self.tracer
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._explained())
            stack.enter_context(patches.tracing(tracer, self.reach, self.optimizers.values()))
            stack.enter_context(self.regions.watching())
            stack.callback(register_optimizer_step_pre_hook(self._before_update).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
            stack.callback(setattr, tracer, "is_tracing", False)
            tracer.is_tracing = True
            with tracer, self.calls:
                yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.tracer.first_refusal is not None:
                raise self.tracer.first_refusal from None
            if isinstance(error, Untraceable):
                raise self.fail(*error.args) from None
            if isinstance(error, ExportError):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            lines = [Line(f.filename, f.lineno or 0, f.name) for f in frames if owner(f.filename) != "framework"]
            cause = f"the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
            way_out = "If it runs in eager PyTorch, this line needs real data, which tracing does not have."
            raise self.fail(cause, way_out, lines) from error
        if self.tracer.first_refusal is not None:
            raise self.tracer.first_refusal

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.tracer.is_on_stack():
            return
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        if key is None and any(found.value is optimizer for found in self.reach.found):
            self.tracer.refuse(
                f"the step runs an optimizer ({type(optimizer).__name__}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            self.tracer.refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.tracer.running_optimizers.append(key)
        patches.start_momentum_at_zero(optimizer)
        self.regions.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.is_on_stack():
            self.regions.after_update(optimizer)
            self.tracer.running_optimizers.pop()

    def gradient_storages(self) -> set[Storage]:
        leaves = [found.value for found in self.reach.tensors() if found.value.is_leaf]
        leaves += [tensor for tensor, _ in self.tracer.leaves_seen.values()]
        return {self.tracer.storage_of(leaf.grad) for leaf in leaves if leaf.grad is not None}

    def forget_gradients(self) -> None:
        """Takes fakes off the tensors that the walk did not reach."""
        for tensor, gradient in self.tracer.leaves_seen.values():
            tensor.grad = None if isinstance(gradient, torch_private.FakeTensor) else gradient
