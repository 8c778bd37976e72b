"""Turns a Python step into a pure graph of (state, batch): find the state, trace, guard, join."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.artifact.state_names import FLAG, HYPER_PARAMETER, KEY, RNG, SLOT, STEPPED
from trainhlo.aten import graph as g
from trainhlo.aten import threefry, torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.graph import Function, Node
from trainhlo.aten.program import Program
from trainhlo.aten.source import RefusalScope, note, user_level
from trainhlo.capture.first_step import Joined, join_first_step, pair_results
from trainhlo.capture.guards.arguments import check_apart_from_state
from trainhlo.capture.guards.hidden_state import check_gradients
from trainhlo.capture.leftovers import Leftovers
from trainhlo.capture.session import Session, Trace
from trainhlo.capture.trace.inputs import StateInput
from trainhlo.eager import naming
from trainhlo.eager.snapshot import Snapshot
from trainhlo.eager.step_function import Step

CheckOps = Callable[[Function, Mapping[int, str]], None]


def capture(step: Step, composites: Any, seed: int, check_ops: CheckOps | None = None) -> Program:
    """Return the program of a step, or raise `ExportError`. Either way the user's objects end as they began.

    If the step is refused, `check_ops(function, module names)` may add to the reasons.
    """
    leftovers = Leftovers()
    with leftovers.made_real():
        return _capture(step, composites, seed, leftovers, check_ops)


def _capture(step: Step, composites: Any, seed: int, leftovers: Leftovers, check_ops: CheckOps | None) -> Program:
    with Snapshot(step) as snapshot, RefusalScope(step.definition()) as scope:
        # Find the state: each tensor and hyper-parameter of the step's objects becomes an input of the graph.
        session = Session(step, snapshot, composites, leftovers)

        # Trace two calls, since optimizers create their slots in the first.
        first = session.trace()
        later = session.trace_again(first)
        step.may_draw = bool(session.tracer.ordinals.count) or session.tracer.rng in session.graph.used

        # Guard. Writes, the clock and Python's state were watched during the calls; this needs their results.
        state = _needed_state(session, first, later)
        traces = (first, later)
        results = [node for each in traces for node in (*(each.state[p] for p in state), *each.output_nodes) if node]
        changed = {piece.node for piece in state if any(each.state[piece] is not piece.node for each in traces)}
        check_gradients(results)
        session.tracer.assumptions.check_unchanged(changed)
        check_apart_from_state(step, session.state, changed)
        _check_not_flushed(state, changed)
        if scope.findings and check_ops:
            inputs = (node for node in g.ancestors(results) if node.target == g.INPUT)
            check_ops(Function(tuple(inputs), tuple(results)), _module_names(session))
        scope.stop_if_refused()
        _warn_of_lost_gradients(session, results)

        # Join the two traces.
        joined = join_first_step(session, state, pair_results(state, first, later), first, later)
        session.regions.check_all_matched()
        return _program(session, joined, later.outputs, seed)


def _warn_of_lost_gradients(session: Session, results: list[Node]) -> None:
    """Warn of a micro-step: one that runs `backward()` for the sake of a later call, which the program would forget."""
    leaves = session.tracer.real_tensors.leaves.values()
    fakes = (each.grad for each in leaves if isinstance(each.grad, torch_private.FakeTensor))
    gradients = set(map(session.tracer.memory.read_as_left, fakes))
    if gradients and not session.has_updated and gradients.isdisjoint(g.ancestors(results)):
        warnings.warn(
            "the step computes gradients, and neither applies nor returns any of them. The program does not keep "
            ".grad between calls: call optimizer.step() in the step, after a loop over the micro-batches.",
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
    return {id(found.value): found.path for found in session.heap.found if isinstance(found.value, torch.nn.Module)}


def _needed_state(session: Session, *traces: Trace) -> list[StateInput]:
    """Choose the state: parameters, buffers, slots and rates always, and the rest if the step writes or needs it."""

    def always(piece: StateInput) -> bool:
        if piece.entry.is_attribute:
            return piece.node in session.tracer.assumptions.pinned or piece.storage in session.aliasing.ever_written
        if piece.entry.kind == HYPER_PARAMETER or session.step.is_optional(piece.name):
            return piece.entry.key == "lr" or any(trace.state[piece] is not piece.node for trace in traces)
        return True

    needed = set(filter(always, session.state))
    while True:
        roots = [node for trace in traces for node in (*trace.output_nodes, *(trace.state[p] for p in needed)) if node]
        live = set(g.ancestors(roots))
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
    result: Node
    initial: torch.Tensor


def _program(session: Session, joined: Joined, outputs: Any, seed: int) -> Program:
    """List the state: the named pieces, the first-step flags, the tensors that are only read, and the random key."""
    graph, rng, assumptions = session.graph, session.tracer.rng, session.tracer.assumptions
    # A pinned input becomes a constant. A slot stays in the state all the same, since `restore` must give it back.
    slots = {piece.node for piece in joined.initial if piece.entry.kind == SLOT}
    pinned = [node for node in assumptions.pinned if node not in slots]
    results = dict(zip(joined.initial, joined.results, strict=False))
    pieces = [piece for piece in joined.initial if piece.node in slots or piece.node not in assumptions.pinned]
    state = [_Argument(p.name, p.entry.kind, p.entry.owner, p.node, results[p], joined.initial[p]) for p in pieces]
    for key, flag in joined.flags.items():
        state.append(_Argument(f"{key}.{STEPPED}", FLAG, key, flag, graph.full(True, flag.meta), torch.tensor(False)))

    constants = {node: graph.constant(assumptions.pinned_value(node)) for node in pinned}
    nodes = graph.substitute([each.result for each in state] + joined.results[len(results) :], constants)
    for argument, node in zip(state, nodes, strict=False):
        argument.result = node
    output_nodes, live = nodes[len(state) :], g.ancestors(nodes)
    session.regions.check_sealed(live)

    state += _read_only_tensors(session, set(live), {each.name for each in state})
    if rng in live:
        graph.origin = next(node.origin for node in live if node.target == g.DRAW_KEY)
        advanced = graph.add(g.NEXT_RNG, (rng,), rng.meta)
        state.append(_Argument(RNG, KEY, None, rng, advanced, to_torch(threefry.first_rng(seed))))
    described = [each for each in state if each.name not in session.step.carried_names]
    return Program(
        Function((*(each.node for each in state), *session.batch), (*(each.result for each in state), *output_nodes)),
        {each.name: each.initial for each in state},
        outputs,
        _module_names(session),
        aliases={p.name: [entry.name for entry in p.entries[1:] if not entry.is_attribute] for p in pieces},
        nonzero={p.name for p in pieces if p.node in assumptions.nonzero and not _is_harmless_at_zero(session, p)},
        # A carried tensor has no module or optimizer to ask, so the signature goes by its name.
        kinds={each.name: each.kind for each in described},
        owners={each.name: each.owner for each in described if each.owner},
        overwrites=session.overwrites,
        varying=(session.varying - {p.name for p in session.state if p.node in pinned}) | {each.name for each in state},
    )


def _read_only_tensors(session: Session, live: set[Node], names: set[str]) -> list[_Argument]:
    """List the undeclared tensors that the step reads. As state, they stay out of the module."""
    taken = names | {RNG} | set(naming.entries(session.step.objects))
    declared = {piece.node for piece in session.state}
    found = []
    for each in session.tracer.real_tensors.stand_ins.values():
        if each.start.target == g.INPUT and each.start in live and each.start not in declared:
            name = each.path or "tensor"
            while name in taken:
                name += "_"
            taken.add(name)
            kind = naming.kind_of_tensor(each.real)
            found.append(_Argument(name, kind, None, each.start, each.start, each.real.detach()))
    return found


def _is_harmless_at_zero(session: Session, piece: StateInput) -> bool:
    """Return whether 0 is a valid value after all: stock optimizers skip weight decay only for speed."""
    optimizer = session.optimizers[piece.entry.owner]
    return piece.entry.key == "weight_decay" and type(optimizer).__module__.startswith("torch.optim.")
