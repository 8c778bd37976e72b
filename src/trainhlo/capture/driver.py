"""Turns a Python step into a pure graph of (state, batch): find the state, trace, guard, join."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from trainhlo.artifact.state_names import FLAG, HYPER_PARAMETER, IS_TENSOR, KEY, RNG, SLOT
from trainhlo.aten import graph as g
from trainhlo.aten import grouped_mm, recomputation, torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.graph import Function, Node
from trainhlo.aten.program import Program
from trainhlo.aten.randomness import threefry
from trainhlo.aten.source import RefusalScope, note, user_level
from trainhlo.capture import outcome, patches
from trainhlo.capture.arguments import check_apart_from_state
from trainhlo.capture.hidden_state import carried_gradients
from trainhlo.capture.inputs import StateInput
from trainhlo.capture.join import Joined, join
from trainhlo.capture.leftovers import Leftovers, holding_nothing
from trainhlo.capture.session import MakeFeatures, Session
from trainhlo.capture.stages import Stage, Stages
from trainhlo.objects import naming
from trainhlo.objects.attempts import TraceAgain
from trainhlo.objects.collector import collector_paused
from trainhlo.objects.entries import NUMBER_DTYPES
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant

CheckOps = Callable[[Function, Mapping[int, str]], None]


def capture(
    step: Step,
    make_features: MakeFeatures = lambda _: (),
    seed: int = 0,
    validates: bool = True,
    check_ops: CheckOps | None = None,
) -> list[Program]:
    """Return a program for each variant, or raise `ExportError`. Either way the user's objects end as they began.

    Call this through `step.run`, which answers `TraceAgain`. If the step is refused, `check_ops`
    may add to the reasons.
    """
    is_last = True
    with collector_paused():  # nearly all that tracing makes lives to its end, and fake tensors take no memory
        try:
            try:
                with holding_nothing():
                    return _capture(step, make_features, seed, validates, check_ops)
            except Exception as error:
                step.attempts.fall_back(error)
        except TraceAgain:
            is_last = step.usage.is_walk_outdated
            raise
        finally:
            step.attempts.memory(Leftovers).make_real(is_last)


def _capture(
    step: Step, make_features: MakeFeatures, seed: int, validates: bool, check_ops: CheckOps | None
) -> list[Program]:
    with step.snapshot() as snapshot, RefusalScope(step.variants[0].definition()) as scope:
        # Find the state: each tensor and hyper-parameter of the step's objects becomes an input of the graph.
        session = Session(step, snapshot, make_features, validates)

        # Trace two calls or more, since optimizers create their slots in the first.
        stages = Stages(session, snapshot)
        step.may_draw = session.tracer.rng in session.graph.used
        step.calls_grouped_mm = session.graph.has_op(grouped_mm.OP)

        # Guard. Writes, the clock and Python's state were watched during the calls; this needs their results.
        state = _needed_state(session, stages.all)
        results = _results(stages.all, state)
        _check_gradients(session, stages.all, results)
        check_apart_from_state(step, session.state, stages.changed & {piece.node for piece in state})
        _check_not_flushed(state, stages.changed)
        if scope.findings and check_ops:
            inputs = (node for node in g.ancestors(results) if node.target == g.INPUT)
            check_ops(Function(tuple(inputs), tuple(results)), _module_names(session))
        scope.stop_if_refused()
        _warn_of_lost_gradients(session, results)

        # Join the traces.
        return _programs(session, join(session, state, stages), stages.varying, seed)


def _results(stages: list[Stage], state: Collection[StateInput]) -> list[Node]:
    """List all that the traces give or branch on, with the new values of these pieces of the state."""
    nodes: list[Node | None] = [check.fails for stage in stages for checks in stage.checks.values() for check in checks]
    for answers, trace in (path for stage in stages for path in stage.paths):
        nodes += [*(condition for condition, _ in answers), *map(trace.state.get, state), *trace.output_nodes]
    return [node for node in nodes if node]


def _check_gradients(session: Session, stages: list[Stage], results: list[Node]) -> None:
    """Make state of the gradients if a call uses those that an earlier one left."""
    for stack in carried_gradients(results):
        session.make_gradient_state(leaf for stage in stages for leaf in stage.gradients)
        session.make_gradient_state(
            leaf for leaf in session.tracer.real_tensors.leaves.values() if leaf.grad is not None
        )
        if session.step.follows_loop:  # which makes them anew for each call
            session.make_gradient_state(session.tracer.real_tensors.with_used_gradients())
        note(
            "the step uses gradients that an earlier call left in the .grad of a tensor outside the state",
            "Name that tensor in state=, or set its .grad to None in the step.",
            stack,
        )


def _warn_of_lost_gradients(session: Session, results: list[Node]) -> None:
    """Warn of a micro-step: one that runs `backward()` for the sake of a later call, which the program would forget."""
    leaves = session.tracer.real_tensors.leaves.values()
    fakes = (leaf.grad for leaf in leaves if isinstance(leaf.grad, torch_private.FakeTensor))
    gradients = set(map(session.tracer.memory.read_as_left, fakes))
    if gradients and not session.has_updated and gradients.isdisjoint(g.ancestors(results)):
        warnings.warn(
            "the step computes gradients, and neither applies nor returns any of them. The program does not keep "
            "these: call optimizer.step() in the step, after a loop over the micro-batches or under a counter, or "
            "export it together with the step that does, with export_steps.",
            stacklevel=user_level(),
        )


def _check_not_flushed(state: list[StateInput], changed: set[Node]) -> None:
    """Refuse a subnormal setting, such as `eps=1e-40`. Unlike a constant, it is not known when the step is lowered."""
    is_wide = any(piece.storage and piece.node.meta.dtype is torch.float64 for piece in state)
    tiny = torch.finfo(torch.float64 if is_wide else torch.float32).tiny
    for piece in state:
        value = piece.initial if piece.node not in changed and piece.entry.kind != SLOT else None
        if value is not None and value.numel() == 1 and value.is_floating_point() and 0 < abs(value.item()) < tiny:
            note(f"{piece.name} is {value.item():.3g}, which devices flush to zero", f"Make it {tiny:.2g} or more.")


def _module_names(session: Session) -> dict[int, str]:
    return {id(place.value): place.path for place in session.walk.objects if isinstance(place.value, torch.nn.Module)}


def _needed_state(session: Session, stages: list[Stage]) -> list[StateInput]:
    """Choose the state: parameters, buffers, slots and rates always, and the rest if the step writes or needs it."""

    traces = [trace for stage in stages for _, trace in stage.paths]

    def always(piece: StateInput) -> bool:
        if any(entry.is_variable for entry in piece.entries):
            return True
        if piece.entry.kind == FLAG:
            # A job's gradients share their flags while they are traced, and a loop must see None where eager has it.
            return session.step.is_job or session.step.follows_loop
        if piece.entry.is_attribute:
            is_rebound = any(trace.state.get(piece) not in (None, piece.node) for trace in traces)
            is_written = is_rebound or piece.storage in session.aliasing.ever_written
            return is_written or piece.node in session.tracer.assumptions.pinned
        if piece.entry.kind == HYPER_PARAMETER or session.step.is_optional(piece.name):
            return piece.entry.key == "lr" or any(trace.state.get(piece) is not piece.node for trace in traces)
        return True

    needed = set(filter(always, session.state))
    while True:
        live = set(g.ancestors(_results(stages, needed)))
        more = {piece for piece in session.state if piece.node in live} - needed
        if not more:
            return [piece for piece in session.state if piece in needed]
        needed |= more


@dataclass
class _Argument:
    """One tensor of the program's state."""

    name: str
    kind: str
    owner: str | None
    node: Node
    initial: torch.Tensor


def _programs(session: Session, joined: Joined, varying: set[str], seed: int) -> list[Program]:
    """List the state: the named pieces, the first-step flags, the tensors that are only read, and the random key."""
    graph, rng, assumptions = session.graph, session.tracer.rng, session.tracer.assumptions
    # A pinned input becomes a constant. A slot stays in the state all the same, since `restore` must give it back.
    slots = {piece.node for piece in joined.initial if piece.entry.kind == SLOT}
    constants = {
        node: graph.constant(assumptions.pinned_value(node)) for node in assumptions.pinned if node not in slots
    }
    pieces = [piece for piece in joined.initial if piece.node not in constants]
    state = [_Argument(p.name, p.entry.kind, p.entry.owner, p.node, joined.initial[p]) for p in pieces]
    state += [_Argument(flag.name, FLAG, flag.owner, flag.node, torch.tensor(flag.initial)) for flag in joined.flags]

    written = [argument.node for argument in state]
    messages = {
        variant: list(dict.fromkeys(check.message for check in results.checks))
        for variant, results in joined.results.items()
    }
    rows = {}
    for variant, results in joined.results.items():
        row = [*map(results.state.__getitem__, written), *results.output_nodes]
        if results.checks:
            numbers = [messages[variant].index(check.message) + 1 for check in results.checks]
            row.append(outcome.first_failure(graph, [check.fails for check in results.checks], numbers))
        rows[variant] = graph.substitute(row, constants)
    live = g.ancestors(node for row in rows.values() for node in row)
    for piece in filter(_looks_like_number, pieces):
        name = f"{piece.name}.{IS_TENSOR}"
        state.append(_Argument(name, FLAG, piece.entry.owner, graph.input(name, g.BOOLEAN), torch.tensor(True)))
    state += _read_only_tensors(session, set(live), {argument.name for argument in state})
    if rng in live:
        state.append(_Argument(RNG, KEY, None, rng, to_torch(threefry.first_rng(seed))))

    weights = {argument.node for argument in state if argument.kind != KEY}
    conditions = set(graph.substitute(session.tracer.paths.conditions, constants))

    def function(variant: Variant) -> Function:
        row, own_conditions = recomputation.separate(graph, rows[variant], weights, conditions)
        conditions.update(own_conditions)
        results, outputs = dict(zip(written, row, strict=False)), row[len(written) :]
        draw = next((node for node in g.ancestors(row) if node.target == g.DRAW_KEY), None)
        variant.moves_key = draw is not None
        if draw:
            graph.origin = draw.origin
            results[rng] = graph.add(g.NEXT_RNG, (rng,), rng.meta)
        if joined.results[variant].checks:
            for feature in session.features:
                outputs[-1] = feature.shared_failure(outputs[-1])
            results = outcome.unless_failed(graph, outputs[-1], results, conditions)
        nodes = [argument.node for argument in state]
        row = [*(results.get(node, node) for node in nodes), *outputs]
        return Function((*nodes, *session.batches[variant]), tuple(row))

    described = [argument for argument in state if argument.name not in session.step.carried_names]
    program = functools.partial(
        Program,
        state={argument.name: argument.initial for argument in state},
        module_names=_module_names(session),
        aliases={p.name: [entry.name for entry in p.entries[1:] if not entry.is_attribute] for p in pieces},
        nonzero={p.name for p in pieces if p.node in assumptions.nonzero and not _is_harmless_at_zero(session, p)},
        # A carried tensor has no module or optimizer to ask, so the signature goes by its name.
        kinds={argument.name: argument.kind for argument in described},
        owners={argument.name: argument.owner for argument in described if argument.owner},
        varying=(varying - {p.name for p in session.state if p.node in constants})
        | {argument.name.rstrip("'") for argument in state},
        conditions=conditions,
        graph=graph,
        errors={check.message: check.errors for results in joined.results.values() for check in results.checks},
    )
    programs = [
        program(
            function(variant), outputs=results.outputs, overwrites=session.overwrites[variant], checks=messages[variant]
        )
        for variant, results in joined.results.items()
    ]
    for feature in session.features:
        programs = [feature.finish(unfinished, constants) for unfinished in programs]
    return programs


def _looks_like_number(piece: StateInput) -> bool:
    """Return whether `restore` would take a tensor for a Python number, if it finds no tensor in its place."""
    shape, dtype = piece.node.meta
    is_late_variable = piece.entry.is_variable and piece.initial is None and dtype in NUMBER_DTYPES
    is_counting_slot = piece.entry.kind == SLOT and not (dtype.is_floating_point or dtype.is_complex)
    return piece.storage is not None and not shape and (is_late_variable or is_counting_slot)


def _read_only_tensors(session: Session, live: set[Node], names: set[str]) -> list[_Argument]:
    """List the undeclared tensors that the step reads. As state, they stay out of the module."""
    taken = names | {RNG} | set(session.step.entries())
    declared = {piece.node for piece in session.state}
    arguments = []
    for stand_in in session.tracer.real_tensors.stand_ins.values():
        if stand_in.start.target == g.INPUT and stand_in.start in live and stand_in.start not in declared:
            # A variable that has changed its shape or dtype began as this tensor, which `restore` has no place for.
            name = f"initial.{stand_in.path}" if stand_in.path in session.step.variables else stand_in.path or "tensor"
            while name in taken:
                name += "_"
            taken.add(name)
            kind = naming.kind_of_tensor(stand_in.real)
            arguments.append(_Argument(name, kind, None, stand_in.start, stand_in.real.detach()))
    return arguments


def _is_harmless_at_zero(session: Session, piece: StateInput) -> bool:
    """Return whether 0 is a valid value after all: stock optimizers skip weight decay only for speed."""
    optimizer = session.optimizers[piece.entry.owner or ""]
    return piece.entry.key == "weight_decay" and patches.is_stock(optimizer)
