"""Traces a step call after call, each time from the same symbolic state and with the guards on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.randomness import threefry
from trainhlo.aten.randomness.ordinals import Ordinals
from trainhlo.aten.source import RefusalScope, lines_of, refuse
from trainhlo.capture import arguments, clock, eager_paths, patches, stand_ins
from trainhlo.capture.aliasing import AliasingGuard
from trainhlo.capture.fork import Fork
from trainhlo.capture.function_mode import FunctionMode, Rewrite
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.leftovers import Leftovers
from trainhlo.capture.lessons import Lessons, Need
from trainhlo.capture.refusal import errors_as_refusals, is_raised_on_purpose
from trainhlo.capture.state_inputs import StateInputs
from trainhlo.capture.threads import ThreadGuard
from trainhlo.capture.tracer import Tracer
from trainhlo.errors import Error
from trainhlo.features import distributions
from trainhlo.features.branches import cond
from trainhlo.features.branches.absent_gradients import AbsentGradients
from trainhlo.features.branches.statements import Statements
from trainhlo.features.collectives.stand_ins import Collectives
from trainhlo.features.composites.regions import Regions
from trainhlo.features.composites.updates import Update
from trainhlo.features.python_state.lifting import Lifter
from trainhlo.features.recurrent import as_loops
from trainhlo.features.selections.functions import Selections, size_replacements
from trainhlo.features.selections.packed import PackedSequences
from trainhlo.features.selections.padding import Paddings
from trainhlo.features.selections.slices import Slices
from trainhlo.features.sparse import Sparse
from trainhlo.objects import files, naming
from trainhlo.objects.arguments import Arguments
from trainhlo.objects.forms import Form
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import unusable


@dataclass
class Trace:
    """What one call of the step has computed."""

    form: Form
    state: dict[StateInput, Node | None]  # what exists afterwards; None if it has another shape or dtype
    outputs: Any
    output_nodes: list[Node]
    updates: list[Update]  # for optimizers that are composites


class Session:
    """The tracer, the state's inputs and the guards of one export. All its traces share one graph."""

    def __init__(self, step: Step, snapshot: Snapshot, composites: Any, leftovers: Leftovers, lessons: Lessons) -> None:
        self.step, self.heap, self._fakes = step, snapshot.heap, leftovers.fakes
        self.tracer = Tracer(snapshot, leftovers.fakes, lessons, step.validates)
        leftovers.memory, leftovers.examples = self.tracer.memory, self.tracer.assumptions.examples
        self.graph = self.tracer.graph
        self.regions = Regions(self.tracer, self.heap, composites)
        self.optimizers = naming.optimizers(step.objects)
        self.all_optimizers = [
            each for outer in self.optimizers.values() for each in (outer, *naming.wrapped_optimizers(outer).values())
        ]
        self.batches = {form: self._declare_batch(form, number) for number, form in enumerate(step.forms)}
        self.tracer.assumptions.declare(self.tracer.rng, to_torch(threefry.first_rng(0)))
        for optimizer in self.all_optimizers:
            patches.prepare(optimizer)
        with errors_as_refusals(step.usage):
            self.state = StateInputs(step, self.tracer)
        self.lifter = Lifter(step, self.heap, lessons)
        self.aliasing = AliasingGuard(step, self.heap, self.tracer, self.state, self.lifter)
        self.absent_gradients = AbsentGradients(step, self.tracer)
        self._sparse, paddings = Sparse(self.tracer), Paddings(self.tracer)
        self._rewrites: list[Rewrite] = [
            self._sparse,
            PackedSequences(paddings),
            Selections(paddings),
            Slices(self.tracer),
            functools.partial(as_loops, self.tracer),
        ]
        self._statements = Statements(step, self.tracer)
        self.collectives = Collectives(self.tracer)
        self.threads = ThreadGuard(snapshot, self.tracer.position)
        self.overwrites = {form: dict[int, set[int]]() for form in step.forms}  # see `arguments.overwrites`
        self.has_updated = False
        self._returned: dict[Form, int] = {}  # how many argument tensors the form's first trace has returned

    def _declare_batch(self, form: Form, number: int) -> list[Node]:
        nodes = []
        for position, leaf in enumerate(tree.leaves(form.example)):
            if problem := unusable(leaf):
                refuse(f"the example batch holds {problem[0]}", problem[1])
            nodes.append(self.graph.input(("input", number, position), Meta.of(leaf)))
            self.tracer.assumptions.declare(nodes[-1], leaf)
        return nodes

    def varying(self, changed: Collection[Node]) -> set[Node]:
        """Return the inputs that differ from call to call, given those of the state that do."""
        return {*changed, *(node for batch in self.batches.values() for node in batch), self.tracer.rng}

    def trace(
        self, form: Form, fork: Fork, present: Collection[StateInput], may_be_early: bool = False
    ) -> Trace | None:
        """Call the step once, on fake tensors, along the next path of `fork`. Return None if that path raises.

        With `may_be_early`, the call may fail for lack of what another step of the job leaves, such as gradients.
        """
        tracer, usage = self.tracer, self.step.usage
        with RefusalScope(form.definition()) as scope, errors_as_refusals(usage):
            tracer.begin_call(Ordinals(usage.spares_generator()), fork)
            self.state.rewind(present)
            args, kwargs = batch = self._fake_batch(form)
            storages, tracer.memory.accesses = list(map(tracer.storage_of, tree.leaves(batch))), []
            given, earlier_findings = Arguments(batch), len(scope.findings)
            try:
                with tracer.ordinals, self._tracing():
                    outputs = self.step.call(form, args, kwargs)
            except (Exception, SystemExit) as error:
                is_early = may_be_early and len(scope.findings) == earlier_findings and not isinstance(error, Error)
                is_early &= self.state.gradient_flags.issuperset(tracer.decisions.known())
                if not is_early and not (fork.answers and is_raised_on_purpose(error)):
                    raise
                # What else this path did is of no account. The error's text may hold anything, so it is not saved.
                del scope.findings[earlier_findings:]
                at = tuple(lines_of(error)) or tracer.decisions.asked_at
                tracer.decisions.check(None, f"the step stops here ({type(error).__name__})", at)
                self.regions.take_updates()
                return None
            finally:
                if tracer.lessons.is_due:  # also if the step has caught it
                    tracer.lessons.trace_again()
                self.threads.check()
            tracer.ordinals.check_moved_on()
            self.aliasing.check_writes()
            finals, held = self.state.read(present)
            self.aliasing.note_rebinding(held)
            outputs = given.beside(outputs, self._written(form, given))
            output_nodes = [self.state.node_of(leaf) for leaf in tree.leaves(outputs)]
            for written, read in arguments.overwrites(storages, tracer.memory.accesses).items():
                self.overwrites[form].setdefault(written, set()).update(read)
        # As shapes, since a fake tensor that is kept would count as a leftover.
        return Trace(form, finals, _shapes_of(outputs, output_nodes), output_nodes, self.regions.take_updates())

    def _written(self, form: Form, given: Arguments) -> set[int]:
        """Return the argument tensors that any path writes to. All traces must return the same ones."""
        accesses, self.tracer.memory.accesses = self.tracer.memory.accesses, []  # these reads are not the step's
        for position, (tensor, start) in enumerate(zip(given.tensors, self.batches[form], strict=True)):
            if Meta.of(tensor) != start.meta:
                refuse(
                    "the step changes the shape or the dtype of an argument in place, which would not reach its caller",
                    "Use the out-of-place op: x = x.unsqueeze(0) for x.unsqueeze_(0).",
                )
            if self.tracer.node(tensor) is not start:
                form.written.add(position)
        self.tracer.memory.accesses = accesses
        if self._returned.setdefault(form, len(form.written)) != len(form.written):
            self.tracer.lessons.trace_again()
        return form.written

    def _fake_batch(self, form: Form) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nodes = iter(self.batches[form])

        def fake(leaf: torch.Tensor) -> torch.Tensor:
            tensor = self.tracer.tensor_like(next(nodes), leaf).requires_grad_(leaf.requires_grad)
            vars(tensor).update(vars(leaf) | vars(tensor))
            self._fakes[id(tensor)] = tensor
            return eager_paths.with_class(tensor, type(leaf))

        return tree.map_leaves(fake, form.example)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        position = self.tracer.position
        guarded = clock.replacements(position) + self.threads.replacements() + self._sparse.replacements()
        guarded += self.regions.replacements + self.collectives.replacements()
        guarded += distributions.replacements(self.tracer.validation)
        guarded.append(cond.replacement(self.step, self.tracer))
        guarded.append(torch_private.around_backward(self._differentiating))
        guarded += size_replacements() if Need.TRACED_SIZES in self.tracer.lessons.needs else []
        self._sparse.begin_call()
        builtins = stand_ins.extremes(self.tracer) | {"next": clock.guarded_next(position, self.heap)}
        with (
            patches.applied(self.heap, self.all_optimizers, guarded, builtins),
            files.sealed(found.value for found in self.heap.found),
            self.regions.watching(),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            position.in_step(),
            self.tracer,
            FunctionMode(self.tracer, self.regions.wrappers, self._rewrites),
            self._statements.joining(),
        ):
            yield

    @contextlib.contextmanager
    def _differentiating(self, roots: Any, inputs: Any, may_be_unused: bool, accumulates: bool) -> Iterator[None]:
        differentiating = self.tracer.gradients.differentiating(roots, inputs, may_be_unused, accumulates)
        with self.collectives.averaging(accumulates), differentiating:
            yield

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.tracer.position.is_in_step():
            return
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        key = key or next((key for key, each in self.optimizers.items() if each.state is optimizer.state), None)
        if key is None and any(each.value is optimizer for each in self.heap.found):
            refuse(
                f"the step runs an optimizer ({type(optimizer).__name__}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        self.has_updated = True
        if isinstance(optimizer, torch.optim.LBFGS):
            refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.tracer.position.enter_optimizer(key)
        patches.start_momentum_at_zero(optimizer)
        self.absent_gradients.before_update(optimizer)
        self.regions.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.position.is_in_step():
            self.regions.after_update(optimizer)
            self.absent_gradients.after_update(optimizer)
            self.tracer.position.leave_optimizer()


def _shapes_of(outputs: Any, nodes: list[Node]) -> Any:
    """Return a step's outputs with a tensor on the meta device in place of each fake tensor and `Number`."""
    metas = (node.meta for node in nodes)

    def empty(_: Any) -> torch.Tensor:
        shape, dtype = next(metas)
        return torch.empty(shape, dtype=dtype, device="meta")

    return tree.map_leaves(empty, outputs)
