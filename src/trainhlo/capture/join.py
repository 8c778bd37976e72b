"""Joins the traces of all paths and all stages into one graph that holds for every call.

Traces are laid over each other from the results down. Where two stages differ only in constant values for the state
that one lacks (Adam's zeros), those become the initial state. Otherwise flags in the state select between them.
A job's variants are laid side by side for this, so that they all agree on the state.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.state_names import EXISTS, HYPER_PARAMETER, SLOT, STEPPED
from trainhlo.aten import graph as g
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.capture.checks import Check
from trainhlo.capture.feature import Marked
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.outputs import unify_outputs
from trainhlo.capture.overlay import Pair, merge, overlay
from trainhlo.capture.paths import folded
from trainhlo.capture.session import Session
from trainhlo.capture.stages import Stage, Stages
from trainhlo.objects.variants import Variant

aten = torch.ops.aten
Row = list[Node]  # for each variant: the new state, the outputs, and whether each of its checks fails


class Flag(NamedTuple):
    """A boolean of the state that says which stage a call begins in."""

    name: str
    owner: str | None
    node: Node
    initial: bool


class Results(NamedTuple):
    """What one variant computes."""

    state: dict[Node, Node]  # by the inputs of the pieces and of the flags
    output_nodes: list[Node]
    outputs: Any  # with tensors on the meta device as leaves
    checks: list[Check]


class Joined(NamedTuple):
    """A step whose graph holds for every call."""

    initial: dict[StateInput, torch.Tensor]
    flags: list[Flag]
    results: dict[Variant, Results]


def join(session: Session, state: list[StateInput], stages: Stages) -> Joined:
    """Join all traces. Refuses if they differ in more than what the state can tell."""
    return _Join(session, state, stages).joined()


class _Join:
    """What joining needs to know of all stages at once."""

    def __init__(self, session: Session, state: list[StateInput], stages: Stages) -> None:
        self._session, self._graph, self._state, self._stages = session, session.graph, state, stages
        traces = [trace for stage in stages.all for _, trace in stage.paths]
        self._variants = session.step.variants
        self._outputs = self._unified_outputs(stages.all)
        self._vanishing = {
            p for stage in stages.all for _, trace in stage.paths for p in stage.present - trace.state.keys()
        }
        self._lazy = [piece for piece in state if piece.initial is None or piece in self._vanishing]
        self._checks = {
            variant: {place: check for stage in stages.all for place, check in _by_place(stage.checks[variant]).items()}
            for variant in self._variants
        }
        self._initial = {p: _filled(0, p.node.meta) if p.initial is None else p.initial for p in state}
        for piece in state:
            may_vanish = piece.entry.is_variable or piece.entry.kind == SLOT
            if any(trace.state.get(piece, piece.node) is None for trace in traces) or (
                piece in self._vanishing and not may_vanish
            ):
                refuse(
                    f"the step removes {piece.name}, or gives it another shape or dtype",
                    "State keeps its shape and dtype: allocate it whole before the export, and update it in place.",
                )

    def joined(self) -> Joined:
        rows = {stage: self._row(stage) for stage in self._stages.all}
        kinds = self._kinds(rows)
        if (full := kinds.get(frozenset(self._lazy))) and (constants := self._constants(rows, full)) is not None:
            self._initial |= {piece: _constant(value) for piece, value in constants.items() if piece.initial is None}
            return self._finished([], [], rows[full], _marked(full))
        for feature in self._session.features:
            feature.before_flags()
        last = self._stages.all[-1]
        is_first_step = self._differ_in_first_step(list(kinds.values()), rows)
        # Flags tell stages apart, so nothing else may: a further call must be like the last.
        again = self._stages.traced_again(last)
        self._unified_outputs([*self._stages.all, again])
        self._kinds({last: rows[last], again: self._row(again)})
        return self._with_flags(is_first_step)

    def _unified_outputs(self, stages: list[Stage]) -> dict[Variant, Any]:
        return {
            variant: unify_outputs(self._graph, [trace for stage in stages for _, trace in stage.paths_of(variant)])
            for variant in self._variants
        }

    def _row(self, stage: Stage, flagged: Sequence[StateInput] = ()) -> Row:
        """Return a stage's row. It begins with whether each of the `flagged` pieces exists after each variant."""
        parts, count = [self._part(stage, variant, flagged) for variant in self._variants], len(flagged)
        return [node for part in parts for node in part[:count]] + [node for part in parts for node in part[count:]]

    def _part(self, stage: Stage, variant: Variant, flagged: Sequence[StateInput]) -> Row:
        graph = self._graph

        def of_path(state: Mapping[StateInput, Node | None], outputs: Iterable[Node]) -> Row:
            absent = {
                p: graph.full(0, p.node.meta) if p in self._vanishing else p.node for p in self._lazy if p not in state
            }
            flags = [graph.full(piece in state, g.BOOLEAN) for piece in flagged]
            return [*flags, *(state.get(p) or absent[p] for p in self._state), *outputs]

        if paths := stage.paths_of(variant):
            row = folded(
                [(answers, of_path(trace.state, trace.output_nodes)) for answers, trace in paths], self._either
            )
        else:  # the variant can only fail here
            zeros = (graph.full(0, Meta.of(leaf)) for leaf in tree.leaves(self._outputs[variant]))
            row = of_path({piece: piece.node for piece in stage.present}, zeros)
        of_stage, never = _by_place(stage.checks[variant]), graph.full(False, g.BOOLEAN)
        places = self._checks[variant].items()
        return row + [
            of_stage[place].fails if place in of_stage else check.fails if check.is_for_every_call else never
            for place, check in places
        ]

    def _either(self, condition: Node, if_true: Row, if_false: Row) -> Row:
        if any(map(_marked, self._stages.all)):  # an update that is to be a composite must stay as it was traced
            return [self._graph.select(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
        return merge(self._graph, lambda _: condition, if_true, if_false)

    def _kinds(self, rows: dict[Stage, Row]) -> dict[frozenset[StateInput], Stage]:
        """Return one stage for each set of state that exists. Stages with the same set must compute the same."""
        kinds: dict[frozenset[StateInput], Stage] = {}
        for stage, row in rows.items():
            other = kinds.setdefault(stage.present.intersection(self._lazy), stage)
            if parted := overlay(list(zip(rows[other], row, strict=True)))[1]:
                self._refuse_difference(other, stage, parted[0])
        return kinds

    def _constants(self, rows: dict[Stage, Row], full: Stage) -> dict[StateInput, Node] | None:
        """Return the values with which the stage that has all the state does what the others do, if there are any."""
        graph, constants = self._graph, {piece: self._graph.full(0, piece.node.meta) for piece in self._vanishing}
        for stage, row in rows.items():
            lacking = {piece.node: piece for piece in self._lazy if piece not in stage.present}
            others = []
            for value, slot in overlay(list(zip(row, rows[full], strict=True)))[1]:
                if (
                    slot not in lacking
                    or not value.is_constant
                    or constants.setdefault(lacking[slot], value) is not value
                ):
                    others.append((value, slot))
            # A slot that one side makes as zeros and the other leaves unmade differs until both are filled in.
            filled = {
                node: constants.get(piece) or graph.full(0, node.meta) for node, piece in lacking.items() if others
            }
            if others and (not self._session.tracer.paths.conditions or not _agree(graph, others, filled)):
                return None
            constants |= {lacking[node]: value for node, value in filled.items()}
        return constants

    def _differ_in_first_step(self, kinds: list[Stage], rows: dict[Stage, Row]) -> bool:
        """Return whether all that tells stages apart is that the optimizers have taken their first step."""
        first, new = kinds[0], {piece.node for piece in self._lazy}
        is_optimizers = all(piece.entry.kind in (SLOT, HYPER_PARAMETER) for piece in self._lazy)
        if len(kinds) != 2 or self._vanishing or not is_optimizers:
            return False
        if not all(piece in trace.state for _, trace in first.paths for piece in self._lazy):
            return False
        for pair in overlay(list(zip(rows[first], rows[kinds[1]], strict=True)))[1]:
            if not (pair[1] in new or any(node.origin.phase == "optimizer" for node in pair)):
                if self._session.tracer.paths.conditions:
                    return False
                self._refuse_difference(first, kinds[1], pair)
        return len(_marked(first)) == len(_marked(kinds[1]))

    def _with_flags(self, is_first_step: bool) -> Joined:
        """Select among the stages by flags that say which state exists.

        Each piece has its own or, if only the first step differs, each optimizer has one for all its slots.
        """
        graph, numbers = self._graph, self._session.state.constants
        names = {p: f"{p.entry.owner}.{STEPPED}" if is_first_step else f"{p.name}.{EXISTS}" for p in self._lazy}
        flagged = {name: piece for piece, name in names.items()}
        flags = [
            Flag(name, p.entry.owner, graph.input(name, g.BOOLEAN), p.initial is not None)
            for name, p in flagged.items()
        ]
        rows = {stage: self._row(stage, list(flagged.values())) for stage in self._stages.all}
        *others, last = kinds = list(self._kinds(rows).values())
        # One flag speaks for all that exist in the same stages.
        pairs = reversed(list(zip(flags, flagged.values(), strict=True)))
        speakers = {tuple(piece in stage.present for stage in kinds): (flag, piece) for flag, piece in pairs}.values()
        row, marked = rows[last], [group for stage in kinds for group in _marked(stage)]
        if is_first_step:
            self._initial |= {
                piece: torch.tensor(numbers[piece.name], dtype=piece.node.meta.dtype)
                for piece in self._lazy
                if piece.name in numbers
            }
            # The two stages have the same updates, so each stays one, with the selects inside it.
            merged = functools.partial(merge, graph, functools.partial(self._flag_at, flags))
            updates = zip(_marked(last), _marked(others[0]), strict=True)
            marked = [later.with_nodes(merged(later.nodes, first.nodes)) for later, first in updates]
            row = merged(row, rows[others.pop()])
        for stage in reversed(others):
            is_this_stage = graph.all_of((flag.node, piece in stage.present) for flag, piece in speakers)
            row = self._either(is_this_stage, rows[stage], row)
        count = len(flags) * len(self._variants)
        return self._finished(flags, row[:count], row[count:], marked)

    def _flag_at(self, flags: list[Flag], pair: Pair) -> Node:
        """Return the flag of the optimizer in whose first step two traces part, so that each can be reset alone."""
        owners = [piece.entry.owner for piece in self._lazy if piece.node is pair[1]]
        owners += [node.origin.optimizer for node in pair]
        return next((flag for owner in owners for flag in flags if flag.owner == owner), flags[0]).node

    def _finished(self, flags: list[Flag], flag_results: Row, row: Row, updates: list[Marked]) -> Joined:
        labels = self._session.state.labels() | {flag.node: flag.name.rpartition(".")[2] for flag in flags}
        for feature in self._session.features:
            row = feature.after_join(row, updates, labels)
        nodes, flag_nodes = iter(row), iter(flag_results)
        results = {}
        for variant in self._variants:
            state = {piece.node: next(nodes) for piece in self._state} | {flag.node: next(flag_nodes) for flag in flags}
            outputs = self._outputs[variant]
            output_nodes = list(itertools.islice(nodes, len(tree.leaves(outputs))))
            checks = [check._replace(fails=next(nodes)) for check in self._checks[variant].values()]
            results[variant] = Results(state, output_nodes, outputs, checks)
        return Joined(self._initial, flags, results)

    def _refuse_difference(self, one: Stage, other: Stage, pair: Pair) -> NoReturn:
        values = self._stages.make_state_of_differences(one, other)
        located = next((node for node in reversed(pair) if node.origin.stack and node.operands), pair[1])
        if modes := [text for text in values if text.partition(" ")[0].endswith("training")]:
            suspects = ", or ".join([modes[0], *(text for text in values if text not in modes)][:2])
            refuse(
                f"what the step computes here depends on what an earlier call has left: {suspects}",
                "Call model.train() or model.eval() at the start of each step.",
                located.origin.stack,
            )
        outside = f"{values[0]}, which cannot be state" if values else "something outside its state and batch"
        refuse(
            f"two calls of the step compute different things here, so it depends on {outside}",
            "If only the first call is special, take one eager step before the export. "
            "Otherwise pass what changes as a tensor argument.",
            located.origin.stack,
        )


def _by_place(checks: list[Check]) -> dict[Any, Check]:
    """Key a stage's checks as those of the other stages are keyed: by their line, and how often it has run."""
    counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return {
        (check.message, check.fails if check.is_for_every_call else next(counts[check.message])): check
        for check in checks
    }


def _agree(graph: g.Graph, pairs: list[Pair], replacements: dict[Node, Node]) -> bool:
    ones, others = (graph.substitute(side, replacements) for side in zip(*pairs, strict=True))
    return all(map(operator.is_, ones, others))


def _marked(stage: Stage) -> list[Marked]:
    return [update for _, trace in stage.paths for update in trace.marked]


def _filled(value: Any, meta: Meta) -> torch.Tensor:
    return torch.full((), value, dtype=meta.dtype).expand(meta.shape)  # takes no memory


def _constant(node: Node) -> torch.Tensor:
    return _filled(node.args[1], node.meta) if node.target is aten.full.default else evaluate(node, {})
