"""Traces a step call after call, each time from the same symbolic state and with the guards on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainhlo.artifact import tree
from trainhlo.artifact.state_names import FLAG
from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.randomness import threefry
from trainhlo.aten.randomness.ordinals import SampleCounter
from trainhlo.aten.source import RefusalScope, lines_of, refuse
from trainhlo.capture import arguments, eager_paths, patches
from trainhlo.capture.aliasing import AliasingGuard
from trainhlo.capture.clock import ClockGuard
from trainhlo.capture.feature import Backward, Feature, Marked
from trainhlo.capture.function_mode import FunctionMode
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.paths import Fork
from trainhlo.capture.refusal import errors_as_refusals, would_raise_in_eager
from trainhlo.capture.state import StateInputs
from trainhlo.capture.threads import ThreadGuard
from trainhlo.capture.tracer import Tracer
from trainhlo.errors import Error
from trainhlo.objects import files, naming
from trainhlo.objects.arguments import Arguments
from trainhlo.objects.opaque import OpaqueObjects
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import unusable
from trainhlo.objects.variants import Variant
from trainhlo.objects.walk import Walk

MakeFeatures = Callable[["Session"], Sequence[Feature]]


@dataclass
class Trace:
    """What one call of the step has computed."""

    variant: Variant
    state: dict[StateInput, Node | None]  # what exists afterwards; None if it has another shape or dtype
    outputs: Any
    output_nodes: list[Node]
    marked: list[Marked]


class Session:
    """The tracer, the state's inputs and the guards of one attempt. All its traces share one graph."""

    def __init__(self, step: Step, snapshot: Snapshot, make_features: MakeFeatures, validates: bool) -> None:
        self.step, self.walk = step, snapshot.walk
        self.tracer = Tracer(snapshot, step.attempts, validates)
        self.graph, self.features = self.tracer.graph, self.tracer.features
        self.optimizers = naming.optimizers(step.objects)
        self.all_optimizers = [
            candidate
            for outer in self.optimizers.values()
            for candidate in (outer, *naming.wrapped_optimizers(outer).values())
        ]
        self.batches = {variant: self._declare_batch(variant, number) for number, variant in enumerate(step.variants)}
        self.tracer.assumptions.declare(self.tracer.rng, to_torch(threefry.first_rng(0)))
        for optimizer in self.all_optimizers:
            patches.prepare(optimizer)
        with errors_as_refusals(step.usage):
            self.state = StateInputs(step, self.tracer)
            self.features += make_features(self)
        self.aliasing = AliasingGuard(step, self.walk, self.tracer, self.state)
        self._threads, self._opaque = ThreadGuard(snapshot, self.tracer.position), OpaqueObjects(self.walk)
        self.overwrites = {variant: dict[int, set[int]]() for variant in step.variants}  # see `arguments.overwrites`
        self.has_updated = False
        self._returned: dict[Variant, int] = {}  # how many argument tensors the variant's first trace has returned

    def _declare_batch(self, variant: Variant, number: int) -> list[Node]:
        nodes = []
        for position, leaf in enumerate(tree.leaves(variant.example)):
            if problem := unusable(leaf):
                refuse(f"the example batch holds {problem[0]}", problem[1])
            nodes.append(self.graph.input(("input", number, position), Meta.of(leaf)))
            self.tracer.assumptions.declare(nodes[-1], leaf)
        return nodes

    def varying(self, changed: Collection[Node]) -> set[Node]:
        """Return the inputs that differ from call to call, given those of the state that do."""
        return {*changed, *(node for batch in self.batches.values() for node in batch), self.tracer.rng}

    def make_state(self, paths: Collection[str], walks: Sequence[Walk]) -> None:
        for feature in self.features:
            feature.make_state(paths, walks)

    def make_gradient_state(self, leaves: Iterable[torch.Tensor]) -> None:
        leaves = list(leaves)
        for feature in self.features:
            feature.make_gradient_state(leaves)

    def trace(
        self, variant: Variant, fork: Fork, present: Collection[StateInput], may_be_early: bool = False
    ) -> Trace | None:
        """Call the step once, on fake tensors, along the next path of `fork`. Return None if that path raises.

        With `may_be_early`, the call may fail for lack of what another step of the job leaves, such as gradients.
        """
        tracer, usage = self.tracer, self.step.usage
        with RefusalScope(variant.definition()) as scope, errors_as_refusals(usage):
            tracer.begin_call(SampleCounter(usage.spares_generator()), fork)
            self.state.rewind(present)
            args, kwargs = batch = self._fake_batch(variant)
            storages, tracer.memory.accesses = list(map(tracer.storage_of, tree.leaves(batch))), []
            before, earlier_findings = Arguments(batch), len(scope.findings)
            try:
                with tracer.ordinals, self._tracing():
                    outputs = self.step.call(variant, args, kwargs, is_traced=True)
            except (Exception, SystemExit) as error:
                is_early = may_be_early and len(scope.findings) == earlier_findings and not isinstance(error, Error)
                is_early &= {piece.node for piece in self.state if piece.entry.kind == FLAG}.issuperset(
                    tracer.paths.known()
                )
                is_ours = any(error is raised for raised, *_ in tracer.checks.raised)
                if not is_early and not (fork.answers and (is_ours or would_raise_in_eager(error))):
                    raise
                # What else this path did is of no account. The error's text may hold anything, so it is not saved.
                del scope.findings[earlier_findings:]
                at, cause = tuple(lines_of(error)) or tracer.paths.asked_at, error if is_ours else type(error).__name__
                tracer.checks.add(None, f"the step stops here ({cause})", (type(error),), at)
                return None
            finally:
                tracer.end_call()
                marked = [group for feature in self.features for group in feature.take_marked()]
                self.step.attempts.stop_if_due()
                self._threads.check()
            tracer.checks.refuse_guesses()
            tracer.ordinals.check_moved_on()
            self.aliasing.check_writes()
            finals, held = self.state.read(present)
            self.aliasing.note_rebinding(held)
            outputs = before.beside(outputs, self._written(variant, before))
            for feature in self.features:
                feature.after_call(outputs)
            output_nodes = [self.state.node_of(leaf) for leaf in tree.leaves(outputs)]
            for written, read in arguments.overwrites(storages, tracer.memory.accesses).items():
                self.overwrites[variant].setdefault(written, set()).update(read)
        # As shapes, since a fake tensor that is kept would count as a leftover.
        return Trace(variant, finals, _shapes_of(outputs, output_nodes), output_nodes, marked)

    def _written(self, variant: Variant, given: Arguments) -> set[int]:
        """Return the argument tensors that any path writes to. All traces must return the same ones."""
        accesses, self.tracer.memory.accesses = self.tracer.memory.accesses, []  # these reads are not the step's
        for position, (tensor, start) in enumerate(zip(given.tensors, self.batches[variant], strict=True)):
            if Meta.of(tensor) != start.meta:
                refuse(
                    "the step changes the shape or the dtype of an argument in place, which would not reach its caller",
                    "Use the out-of-place op: x = x.unsqueeze(0) for x.unsqueeze_(0).",
                )
            if self.tracer.node(tensor) is not start:
                variant.written.add(position)
        self.tracer.memory.accesses = accesses
        if self._returned.setdefault(variant, len(variant.written)) != len(variant.written):
            self.step.attempts.trace_again("a later path writes to another argument")
        return variant.written

    def _fake_batch(self, variant: Variant) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nodes = iter(self.batches[variant])

        def fake(leaf: torch.Tensor) -> torch.Tensor:
            tensor = self.tracer.tensor_like(next(nodes), leaf).requires_grad_(leaf.requires_grad)
            vars(tensor).update(vars(leaf) | vars(tensor))
            self.tracer.fakes[id(tensor)] = tensor
            return eager_paths.with_class(tensor, type(leaf))

        return tree.map_leaves(fake, variant.example)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        calls, replacements = self.step.calls, self._threads.replacements()
        with contextlib.ExitStack() as stack:
            for context in (
                patches.applied(self.walk),
                per_thread.replaced([*replacements, torch_private.around_backward(self._differentiating)]),
                files.sealed(place.value for place in self.walk.objects),
                self._opaque.guarding(),
                calls.listening(self._opaque),
                calls.listening(ClockGuard(self.tracer.assumptions.before_value)),
                *(feature.around_call() for feature in self.features),
            ):
                stack.enter_context(context)
            with (
                register_optimizer_step_pre_hook(self._before_update),
                register_optimizer_step_post_hook(self._after_update),
                self.tracer.position.in_step(),
                self.tracer,
                FunctionMode(self.tracer),
            ):
                yield

    @contextlib.contextmanager
    def _differentiating(self, *backward: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for feature in self.features:
                stack.enter_context(feature.around_backward(Backward(*backward)))
            yield

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.tracer.position.is_in_step():
            return None
        key = next((key for key, candidate in self.optimizers.items() if candidate is optimizer), None)
        key = key or next(
            (key for key, candidate in self.optimizers.items() if candidate.state is optimizer.state), None
        )
        if key is None and id(optimizer) in self.walk.children:
            refuse(
                f"the step runs an optimizer ({type(optimizer).__name__}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.has_updated = True
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is None or not patches.is_stock(optimizer):
            return self._begin_update(optimizer, key)
        # PyTorch's own optimizers call it before all else, and only then are the gradients known.
        return args[:1], {"closure": functools.partial(self._begin_update, optimizer, key, closure)}

    def _begin_update(self, optimizer: Optimizer, key: str | None, closure: Callable[[], Any] = lambda: None) -> Any:
        loss = closure()
        self.tracer.position.enter_optimizer(key)
        patches.start_momentum_at_zero(optimizer)
        for feature in self.features:
            feature.before_update(optimizer)
        return loss

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.position.is_in_step():
            for feature in reversed(self.features):
                feature.after_update(optimizer)
            self.tracer.position.leave_optimizer()


def _shapes_of(outputs: Any, nodes: list[Node]) -> Any:
    """Return a step's outputs with a tensor on the meta device in place of each fake tensor and `Number`."""
    metas = (node.meta for node in nodes)

    def empty(_: Any) -> torch.Tensor:
        shape, dtype = next(metas)
        return torch.empty(shape, dtype=dtype, device="meta")

    return tree.map_leaves(empty, outputs)
