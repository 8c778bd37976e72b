"""Traces a step from each *stage* that its Python objects can be in, and along each path through its branches.

A stage is what exists when a call begins, apart from the values of the state. Most steps have two: before the first
call, and after it, when the optimizer has its slots. A branch may add some: the update may be skipped at first.
A job's steps may be called in any order, so each of its variants is traced from every stage that any of them leads to.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from trainhlo import progress
from trainhlo.artifact import tree
from trainhlo.artifact.state_names import GRADIENT
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Code, RefusalScope, refuse
from trainhlo.aten.storage import Storage
from trainhlo.capture import patches
from trainhlo.capture.checks import Check
from trainhlo.capture.earlier_values import is_cache
from trainhlo.capture.hidden_state import Held, HiddenStateGuard, carried_gradients, held_values
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.numbers import Number
from trainhlo.capture.paths import Answers, Fork
from trainhlo.capture.session import Session, Trace
from trainhlo.objects.entries import is_number
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.summaries import generator_state
from trainhlo.objects.variants import Variant
from trainhlo.objects.walk import Walk, diff

MAX_STAGES, MAX_STAGES_OF_A_JOB = 16, 64


@dataclass(eq=False)
class Stage:
    """One stage, and the traces that begin in it."""

    present: frozenset[StateInput]  # the state that exists
    walk: Walk
    snapshot: Snapshot | None  # only for a step that may have to come back to it
    held: Held = field(default_factory=dict)
    gradients: dict[torch.Tensor, tuple[torch.Tensor, Storage, Node]] = field(default_factory=dict)  # by their leaves
    idle_calls: int = 0  # how many calls in a row have led here without making or removing state
    paths: list[tuple[Answers, Trace]] = field(default_factory=list)  # those that do not raise
    checks: dict[Variant, list[Check]] = field(default_factory=dict)

    def paths_of(self, variant: Variant) -> list[tuple[Answers, Trace]]:
        return [path for path in self.paths if path[1].variant is variant]


class Stages:
    """Finds and traces all stages, in its constructor."""

    def __init__(self, session: Session, snapshot: Snapshot) -> None:
        self._session, self._tracer = session, session.tracer
        step = session.step
        self._comes_back = self._tracer.paths.seen.has_call_paths or bool(step.variables) or step.is_job
        self.changed: set[Node] = set()  # the inputs of the state that some call changes
        self.varying: set[str] = set()  # the paths of the Python values that some call changes
        self.all = [Stage(frozenset(session.state), session.walk, snapshot if self._comes_back else None)]
        self._keeps_gradients = False  # whether a call leaves in `.grad` the tensor that it found there
        self._guards: list[HiddenStateGuard] = []
        for stage in self.all:  # the list grows
            self._trace(stage)
        for guard in self._guards if self._comes_back else ():
            guard.check_caches(self.changed)
        states = [trace.state for stage in self.all for _, trace in stage.paths]
        for feature in session.features:
            feature.before_join(states)
        for stage, variant in itertools.product(self.all, step.variants):
            if not any(other.paths_of(variant) for other in self.all if other.present >= stage.present):
                self._trace_variant(stage, variant, may_be_early=False)  # it lacked nothing, so this refuses it

    def traced_again(self, stage: Stage) -> Stage:
        """Return a second set of traces of the last stage that was traced."""
        again = Stage(stage.present, stage.walk, stage.snapshot, stage.held, stage.gradients, stage.idle_calls)
        self._trace(again)
        return again

    def make_state_of_differences(self, one: Stage, other: Stage) -> list[str]:
        """Make state of what tells two stages apart. If nothing can be, describe the plain values that do."""
        read = {path for guard in self._guards for path in guard.read_paths}
        changes = ((old, new) for old, new in diff(one.walk, other.walk) if old and new)
        values = {new: old.value for old, new in changes if _is_setting(old.value) and type(new.value) is not Number}
        numbers = [
            path for path, new in other.walk.places.items() if is_number(values.get(new)) and is_number(new.value)
        ]
        self._session.make_state(numbers, [one.walk, other.walk])
        caches = [
            path for path in read if path in other.held and one.held.get(path, (0, 0))[1] is not other.held[path][1]
        ]
        self._session.make_state(sorted(caches), [other.walk])
        if self._keeps_gradients:
            self._session.make_gradient_state(leaf for stage in self.all for leaf in stage.gradients)
        # Tracing itself changes the optimizers' options.
        theirs = (
            new
            for new in values
            if not any(isinstance(ancestor.value, torch.optim.Optimizer) for ancestor in new.lineage())
        )
        return [f"{new.path} ({values[new]!r}, then {new.value!r})" for new in theirs if _is_setting(new.value)]

    def _trace(self, stage: Stage) -> None:
        for variant in self._session.step.variants:
            self._trace_variant(stage, variant, may_be_early=self._session.step.is_job)

    def _trace_variant(self, stage: Stage, variant: Variant, may_be_early: bool) -> None:
        session, fork, is_unfinished = self._session, Fork(), True
        checks = stage.checks[variant] = []
        while is_unfinished:
            progress.note(f"tracing {variant.name}")
            self._enter(stage)
            guard = HiddenStateGuard(session.step, self._tracer, stage.walk, stage.held)
            rewound = {*session.state.lasting_storages(), *self._first_gradients(stage)}
            varies = session.varying(self.changed)
            is_first = not self._tracer.position.call_number
            with contextlib.nullcontext() if is_first else guard.watching(varies, rewound, session.walk):
                trace = session.trace(variant, fork, stage.present, may_be_early)
            scope = RefusalScope.current()
            if any(session.step.attempts.was_refused_for(finding.message) for finding in scope.findings):
                scope.stop_if_refused()  # the fallback is no cure, and may have many more paths
            checks += self._tracer.checks.found.values()
            answers, is_unfinished = fork.finish_run()
            self._guards.append(guard)
            if trace is not None:
                stage.paths.append((answers, trace))
                self.changed |= {piece.node for piece, node in trace.state.items() if node is not piece.node}
                session.state.check_fixed(self.changed)
                if self._comes_back and carried_gradients([node for node in trace.state.values() if node]):
                    session.make_gradient_state(stage.gradients)  # now, to spare the other traces
                self._arrive(stage, trace, guard)
        if not may_be_early and not stage.paths_of(variant):
            refuse(
                "every path through the step raises",
                "Make it run in eager PyTorch first.",
                self._tracer.paths.asked_at,
            )

    def _first_gradients(self, stage: Stage) -> dict[Storage, Node]:
        stand_ins = self._tracer.real_tensors.stand_ins.values() if stage is self.all[0] else ()
        return {stand_in.storage: stand_in.start for stand_in in stand_ins if stand_in.is_gradient}

    def _enter(self, stage: Stage) -> None:
        if stage.snapshot is not None:
            stage.snapshot.put_back()
            for optimizer in self._session.all_optimizers:
                patches.prepare(optimizer)
            for leaf in self._tracer.real_tensors.leaves.values() if stage is not self.all[0] else ():
                leaf.grad = stage.gradients[leaf][0] if leaf in stage.gradients else None
            saved = (*stage.held.values(), *(gradient[1:] for gradient in stage.gradients.values()))
            for holder, node in (*saved, *self._first_gradients(stage).items()):
                if isinstance(holder, Storage):
                    holder.reset(node)
        self._session.state.rewind(stage.present)

    def _arrive(self, start: Stage, trace: Trace, guard: HiddenStateGuard) -> None:
        """Find the stage in which a call has ended, and add it if it is new."""
        session, step, present = self._session, self._session.step, frozenset(trace.state)
        again = functools.partial(session.trace, trace.variant, Fork(), present)
        if reshaped := [piece.name for piece, node in trace.state.items() if node is None and piece.entry.is_attribute]:
            session.make_state(reshaped, [step.walk()])  # as when `total = total + loss` makes a float of a 0
        session.state.rewind(present)
        walk = step.walk()
        held, varies = held_values(self._tracer, walk), session.varying(self.changed)
        replaced = (path for path in _replaced(session.walk, walk) if path in held and not step.follows_loop)
        session.make_state([path for path in replaced if not is_cache(held[path][1], varies)], [walk])
        for feature in session.features:
            feature.after_rewind(walk)
        self._keeps_gradients |= any(leaf.grad is gradient for leaf, (gradient, *_) in start.gradients.items())
        changes = [] if start is self.all[0] else guard.changes(walk, held)
        idle_calls = start.idle_calls + 1 if present == start.present and start is not self.all[0] else 0
        if start is not self.all[0] and not self._comes_back and present == start.present:
            guard.refuse_changes(walk, changes, again)
            return
        stage = Stage(present, walk, None, held, self._gradients(), idle_calls)
        for known in self.all[1:]:
            if self._is_same(known, stage):
                # A gradient that some path leaves is there, and one that some path computes is not just zeros.
                richer = {
                    leaf: gradient
                    for leaf, gradient in stage.gradients.items()
                    if leaf not in known.gradients or known.gradients[leaf][2].is_constant > gradient[2].is_constant
                }
                if not known.checks or not richer:  # it has not been traced yet, or has been with all of these
                    known.gradients = known.gradients | richer
                    return
                stage.gradients = known.gradients | richer
        has_drawn = any(new and generator_state(new.value) for _, new in changes)
        limit = MAX_STAGES_OF_A_JOB if step.is_job else MAX_STAGES
        # A variable may take a call or two to settle, and a cache one for each variant.
        goes_on = idle_calls > 1 + len(step.variants) or (step.is_job and len(self.all) == limit)
        if has_drawn or (changes and goes_on):
            guard.refuse_changes(walk, changes, again)
            if step.is_job:  # each stage that waits would come to the same end
                RefusalScope.current().stop_if_refused()
            return
        if len(self.all) == limit:
            refuse(
                f"the step's branches on data give more than {limit} combinations of the slots and variables that "
                "exist so far",
                "Create them all before the export, for example with one eager step that takes every branch.",
                self._tracer.paths.asked_at,
                code=Code.TOO_MANY_PATHS,
            )
        self.varying |= {place.path for change in diff(session.walk, walk) for place in change if place}
        stage.snapshot = step.snapshot() if self._comes_back else None
        self.all.append(stage)

    def _gradients(self) -> dict[torch.Tensor, tuple[torch.Tensor, Storage, Node]]:
        leaves = (leaf for leaf in self._tracer.real_tensors.leaves.values() if leaf.grad is not None)
        storages = ((leaf, self._tracer.storage_of(leaf.grad)) for leaf in leaves)  # type: ignore[arg-type]
        return {leaf: (leaf.grad, storage, storage.value) for leaf, storage in storages}  # type: ignore[misc]

    def _is_same(self, one: Stage, other: Stage) -> bool:
        if one.present != other.present or diff(one.walk, other.walk):
            return False
        varies = self._session.varying(self.changed)
        pairs = ((node, other.held[path][1]) for path, (_, node) in one.held.items() if path in other.held)
        # To read any other value would make it state, so only caches can tell stages apart.
        return all(a is b or not (is_cache(a, varies) or is_cache(b, varies)) for a, b in pairs)


def _replaced(first: Walk, later: Walk) -> Iterator[str]:
    """Yield each path where a call has left a result in place of a tensor, which `restore` must give back.

    One that still hangs on autograd's graph is an activation or a derived weight, and is for that call only.
    """
    for path, new in later.places.items():
        is_result = isinstance(new.value, torch_private.FakeTensor) and not new.value.requires_grad
        if (
            is_result
            and (old := first.places.get(path))
            and isinstance(old.value, torch.Tensor)
            and old.label != GRADIENT
        ):
            yield path


def _is_setting(value: object) -> bool:
    return tree.is_constant(value) or isinstance(value, (enum.Enum, operator.itemgetter, types.BuiltinFunctionType))
