"""Traces a step call after call, each time from the same symbolic state and with the guards on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainhlo.artifact import tree
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import RefusalScope, refuse
from trainhlo.capture.composites.regions import Regions
from trainhlo.capture.composites.updates import Update
from trainhlo.capture.guards import clock
from trainhlo.capture.guards.aliasing import AliasingGuard
from trainhlo.capture.guards.hidden_state import HiddenStateGuard
from trainhlo.capture.refusal import errors_as_refusals
from trainhlo.capture.state_inputs import StateInputs
from trainhlo.capture.trace import patches
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.function_mode import FunctionMode
from trainhlo.capture.trace.inputs import StateInput
from trainhlo.eager import naming
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.step_function import Step
from trainhlo.eager.tensors import unusable


@dataclass
class Trace:
    """What one call of the step has computed."""

    state: dict[StateInput, Node | None]  # None: it is gone, or has another shape or dtype
    outputs: Any
    output_nodes: list[Node]
    updates: list[Update]  # for optimizers that are composites


class Session:
    """The tracer, the state's inputs and the guards of one export. All its traces share one graph."""

    def __init__(self, step: Step, snapshot: Snapshot, composites: Any) -> None:
        self.step, self.heap = step, snapshot.heap
        self.tracer = Tracer(snapshot)
        self.graph = self.tracer.graph
        self.regions = Regions(self.tracer, self.heap, composites)
        self.optimizers = naming.optimizers(step.objects)
        batch = tree.leaves((step.args, step.kwargs))
        self.batch = [self.graph.input(("input", i), Meta.of(leaf)) for i, leaf in enumerate(batch)]
        for optimizer in self.optimizers.values():
            patches.prepare(optimizer)
        with errors_as_refusals():
            self.state = StateInputs(step, self.tracer)
        self.aliasing = AliasingGuard(step, self.heap, self.tracer, self.state)

    def trace(self) -> Trace:
        """Call the step once, on fake tensors."""
        with RefusalScope(self.step.definition()), errors_as_refusals():
            self.tracer.begin_call()
            self.state.rewind()
            args, kwargs = self._fake_batch()
            with self._tracing():
                outputs = self.step.call(args, kwargs)
            self.tracer.ordinals.check_moved_on()
            self.aliasing.check_writes()
            if self.tracer.position.call_number == 1:
                self.state.adopt_new_slots()
            finals, storages = self.state.read()
            self.aliasing.note_rebinding(storages)
            output_nodes = [self.state.node_of(leaf) for leaf in tree.leaves(outputs)]
        return Trace(finals, outputs, output_nodes, self.regions.take_updates())

    def trace_again(self, previous: Trace) -> Trace:
        """Trace the call after `previous`. Refuses it if it uses or leaves anything outside the state."""
        changed = {piece.node for piece, node in previous.state.items() if node is not piece.node}
        self.state.rewind()
        guard = HiddenStateGuard(self.step, self.tracer)
        with guard.watching({*changed, *self.batch, self.tracer.rng}, self.state.lasting_storages(), self.heap):
            trace = self.trace()
        self.state.rewind()
        guard.check(self.trace)
        return trace

    def _fake_batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nodes = iter(self.batch)

        def fake(leaf: torch.Tensor) -> torch.Tensor:
            if problem := unusable(leaf):
                refuse(f"the example batch holds {problem[0]}", problem[1])
            return self.tracer.tensor_like(next(nodes), leaf).requires_grad_(leaf.requires_grad)

        return tree.map_leaves(fake, (self.step.args, self.step.kwargs))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        position = self.tracer.position
        guards = clock.replacements(position), clock.guarded_next(position, self.heap)
        with (
            patches.applied(self.heap, self.optimizers.values(), *guards),
            self.regions.watching(),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            position.in_step(),
            self.tracer,
            FunctionMode(self.tracer, self.regions.wrappers),
        ):
            yield

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.tracer.position.is_in_step():
            return
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        if key is None and any(found.value is optimizer for found in self.heap.found):
            refuse(
                f"the step runs an optimizer ({type(optimizer).__name__}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.tracer.position.enter_optimizer(key)
        patches.start_momentum_at_zero(optimizer)
        self.regions.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.position.is_in_step():
            self.regions.after_update(optimizer)
            self.tracer.position.leave_optimizer()
