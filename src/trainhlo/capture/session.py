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
from trainhlo.aten import draws, threefry
from trainhlo.aten.convert import to_torch
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import RefusalScope, refuse
from trainhlo.capture.composites.regions import Regions
from trainhlo.capture.composites.updates import Update
from trainhlo.capture.guards import arguments, clock
from trainhlo.capture.guards.aliasing import AliasingGuard
from trainhlo.capture.guards.hidden_state import HiddenStateGuard
from trainhlo.capture.guards.threads import ThreadGuard
from trainhlo.capture.leftovers import Leftovers
from trainhlo.capture.refusal import errors_as_refusals
from trainhlo.capture.state_inputs import StateInputs
from trainhlo.capture.trace import eager_paths, patches, scalars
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

    def __init__(self, step: Step, snapshot: Snapshot, composites: Any, leftovers: Leftovers) -> None:
        self.step, self.heap, self._fakes = step, snapshot.heap, leftovers.fakes
        self.tracer = Tracer(snapshot, leftovers.fakes)
        leftovers.memory, leftovers.examples = self.tracer.memory, self.tracer.assumptions.examples
        self.graph = self.tracer.graph
        self.regions = Regions(self.tracer, self.heap, composites)
        self.optimizers = naming.optimizers(step.objects)
        batch = tree.leaves((step.args, step.kwargs))
        self.batch = [self.graph.input(("input", i), Meta.of(leaf)) for i, leaf in enumerate(batch)]
        for node, leaf in zip(self.batch, batch, strict=True):
            if problem := unusable(leaf):
                refuse(f"the example batch holds {problem[0]}", problem[1])
            self.tracer.assumptions.declare(node, leaf)
        self.tracer.assumptions.declare(self.tracer.rng, to_torch(threefry.first_rng(0)))
        for optimizer in self.optimizers.values():
            patches.prepare(optimizer)
        with errors_as_refusals(step.usage):
            self.state = StateInputs(step, self.tracer)
        self.aliasing = AliasingGuard(step, self.heap, self.tracer, self.state)
        self.threads = ThreadGuard(snapshot)
        self.overwrites: dict[int, set[int]] = {}  # see `arguments.overwrites`
        self.varying: set[str] = set()  # the paths of the Python values that are state, or that the first call changes
        self.has_updated = False

    def trace(self) -> Trace:
        """Call the step once, on fake tensors."""
        tracer, usage = self.tracer, self.step.usage
        with RefusalScope(self.step.definition()), errors_as_refusals(usage):
            tracer.begin_call(draws.Ordinals(usage.spares_generator()))
            self.state.rewind()
            args, kwargs = batch = self._fake_batch()
            storages, tracer.memory.accesses = list(map(tracer.storage_of, tree.leaves(batch))), []
            try:
                with tracer.ordinals, self._tracing():
                    outputs = self.step.call(args, kwargs)
            finally:
                self.threads.check()
            tracer.ordinals.check_moved_on()
            self.aliasing.check_writes()
            if tracer.position.call_number == 1:
                self.state.adopt_new_slots()
            finals, held = self.state.read()
            self.aliasing.note_rebinding(held)
            output_nodes = [self.state.node_of(leaf) for leaf in tree.leaves(outputs)]
            self.overwrites = arguments.overwrites(storages, tracer.memory.accesses)
        # As shapes, since a fake tensor that is kept would count as a leftover.
        return Trace(finals, _shapes_of(outputs, output_nodes), output_nodes, self.regions.take_updates())

    def trace_again(self, previous: Trace) -> Trace:
        """Trace the call after `previous`. Refuses it if it uses or leaves anything outside the state."""
        changed = {piece.node for piece, node in previous.state.items() if node is not piece.node}
        self.state.rewind()
        guard = HiddenStateGuard(self.step, self.tracer)
        self.varying |= {found.path for change in guard.before.changes(self.heap) for found in change if found}
        with guard.watching({*changed, *self.batch, self.tracer.rng}, self.state.lasting_storages(), self.heap):
            trace = self.trace()
        self.state.rewind()
        guard.check(self.trace)
        return trace

    def _fake_batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nodes = iter(self.batch)

        def fake(leaf: torch.Tensor) -> torch.Tensor:
            tensor = self.tracer.tensor_like(next(nodes), leaf).requires_grad_(leaf.requires_grad)
            vars(tensor).update(vars(leaf) | vars(tensor))
            self._fakes[id(tensor)] = tensor
            return eager_paths.with_class(tensor, type(leaf))

        return tree.map_leaves(fake, (self.step.args, self.step.kwargs))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        position = self.tracer.position
        guarded = clock.replacements(position) + self.threads.replacements()
        builtins = scalars.extremes(self.tracer) | {"next": clock.guarded_next(position, self.heap)}
        with (
            patches.applied(self.heap, self.optimizers.values(), guarded, builtins),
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
        if key is None and (found := next((each for each in self.heap.found if each.value is optimizer), None)):
            name = type(optimizer).__name__
            if wrapper := next((each for each in found.lineage() if each.path in self.optimizers), None):
                refuse(
                    f"{wrapper.path} ({type(wrapper.value).__name__}) wraps another optimizer ({name}), whose slots "
                    "and hyper-parameters are not part of the state",
                    f'Name that one too: trainhlo.export(..., state={{..., "inner": {found.path}}}).',
                )
            refuse(
                f"the step runs an optimizer ({name}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        self.has_updated = True
        self.tracer.choices.before_update(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.tracer.position.enter_optimizer(key)
        patches.start_momentum_at_zero(optimizer)
        self.regions.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.position.is_in_step():
            self.regions.after_update(optimizer)
            self.tracer.position.leave_optimizer()


def _shapes_of(outputs: Any, nodes: list[Node]) -> Any:
    """Return a step's outputs with a tensor on the meta device in place of each fake tensor and `Number`."""
    metas = (node.meta for node in nodes)

    def empty(_: Any) -> torch.Tensor:
        shape, dtype = next(metas)
        return torch.empty(shape, dtype=dtype, device="meta")

    return tree.map_leaves(empty, outputs)
