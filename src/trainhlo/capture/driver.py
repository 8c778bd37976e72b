"""From traces of a step to one pure function of (state, batch)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.artifact.nesting import nesting_of
from trainhlo.aten import graph as g
from trainhlo.aten import threefry
from trainhlo.aten.convert import to_torch
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import Function, Meta, Node
from trainhlo.capture.composites.updates import outline_updates
from trainhlo.capture.first_step import Pair, merge, overlay
from trainhlo.capture.guards.hidden_state import check_gradients, trace_next
from trainhlo.capture.session import Session, Trace
from trainhlo.capture.state_inputs import Variable
from trainhlo.eager import naming
from trainhlo.eager.heap_walk import Reach
from trainhlo.eager.step_function import Step, globals_kept
from trainhlo.errors import ExportError


@dataclass
class Program:
    """`function` takes the state and then the batch, and gives the state and then the outputs."""

    function: Function
    state: dict[str, torch.Tensor]
    aliases: dict[str, list[str]]
    nonzero: set[str]
    outputs: Any
    module_names: dict[int, str]


@dataclass
class _Item:
    name: str
    node: Node
    result: Node
    initial: torch.Tensor


def capture(step: Step, composites: Any, seed: int) -> Program:
    reach = Reach(step.function, step.objects)
    session = None
    objects = dict(step.objects)
    try:
        with globals_kept():
            session = Session(step, reach, composites)
            return _assemble(session, seed)
    finally:
        if session is not None:
            session.forget_gradients()
        reach.put_back()
        step.objects.update(objects)


def _assemble(session: Session, seed: int) -> Program:
    tracer, graph = session.tracer, session.graph
    first = session.trace()
    later = trace_next(session, first)
    variables = _needed_variables(session, first, later)
    pairs = _pairs(session, variables, first, later)
    check_gradients(session, [node for pair in pairs for node in pair])
    starts, flags, results = _join(session, variables, pairs, first, later)
    session.regions.check_all_matched()

    items = [_Item(v.name, v.node, result, starts[v]) for v, result in zip(variables, results, strict=False)]
    outputs = results[len(items) :]
    for node, error in (tracer.pinned | tracer.assumed_on).items():
        if any(item.node is node and item.result is not node for item in items):
            raise error
    slots = {variable.node for variable in variables if variable.kind == "slot"}
    items = [item for item in items if item.node not in tracer.pinned or item.node in slots]
    items += [_Item(name, node, graph.full(True, node.meta), torch.tensor(False)) for name, node in flags.items()]

    values = {node: graph.constant(tracer.pinnable[node]) for node in tracer.pinned if node not in slots}
    results = graph.substitute([item.result for item in items] + outputs, values)
    for item, result in zip(items, results, strict=False):
        item.result = result
    outputs, live = results[len(items) :], g.ancestors(results)
    session.regions.check_sealed(live)

    items += _read_only_items(session, set(live), items)
    if tracer.rng in live:
        graph.origin = next(node.origin for node in live if node.target == g.DRAW_KEY)
        advanced = graph.add(g.NEXT_RNG, (tracer.rng,), tracer.rng.meta)
        items.append(_Item(naming.RNG, tracer.rng, advanced, to_torch(threefry.first_rng(seed))))
    guarded = [variable for variable in variables if variable.node in tracer.assumed_on]
    kept = {item.name for item in items}
    return Program(
        Function((*(item.node for item in items), *session.inputs), (*(item.result for item in items), *outputs)),
        {item.name: item.initial for item in items},
        {v.name: names for v in variables if v.name in kept and (names := _aliases(v))},
        {variable.name for variable in guarded if variable.name in kept and not _harmless_at_zero(session, variable)},
        later.outputs,
        {id(found.value): found.path for found in session.reach.found if isinstance(found.value, torch.nn.Module)},
    )


def _aliases(variable: Variable) -> list[str]:
    return [entry.name for entry in variable.entries[1:] if entry.kind != "attribute"]


def _optimizer_key(session: Session, name: str) -> str:
    return max((key for key in session.optimizers if name.startswith(f"{key}.")), key=len)


def _harmless_at_zero(session: Session, variable: Variable) -> bool:
    """PyTorch's own optimizers skip weight decay at 0 only to save time."""
    optimizer = session.optimizers[_optimizer_key(session, variable.name)]
    return variable.entries[0].key == "weight_decay" and type(optimizer).__module__.startswith("torch.optim.")


def _needed_variables(session: Session, *traces: Trace) -> list[Variable]:
    def always(variable: Variable) -> bool:
        entry = variable.entries[0]
        finals = [trace.state[variable] for trace in traces]
        if entry.kind == "attribute":
            return variable.node in session.tracer.pinned or variable.storage in session.sharing.ever_written
        if entry.kind == "hyper" or session.step.is_optional(entry.name):
            return entry.key == "lr" or any(final is not variable.node for final in finals)
        return True

    needed = {variable for variable in session.variables if always(variable)}
    while True:
        roots = [node for trace in traces for node in (*trace.output_nodes, *(trace.state[v] for v in needed)) if node]
        live = set(g.ancestors(roots))
        more = {variable for variable in session.variables if variable.node in live} - needed
        if not more:
            return [variable for variable in session.variables if variable in needed]
        needed |= more


def _pairs(session: Session, variables: list[Variable], first: Trace, later: Trace) -> list[Pair]:
    pairs = []
    for variable in variables:
        before, after = first.state[variable], later.state[variable]
        if before is None or after is None:
            raise session.fail(
                f"the step removes {variable.name}, or gives it another shape or dtype",
                "State keeps its shape and dtype: allocate it whole before the export, and update it in place.",
            )
        pairs.append((before, after))

    def layout(trace: Trace) -> Any:
        return nesting_of(trace.outputs, "outputs", lambda _, leaf: f"{tuple(leaf.shape)} {leaf.dtype}")

    if layout(first) != layout(later):
        raise session.fail(
            "the step's outputs differ from call to call in their nesting, their shapes or a Python value",
            "Return tensors of fixed shapes.",
        )
    return pairs + list(zip(first.output_nodes, later.output_nodes, strict=True))


def _join(
    session: Session, variables: list[Variable], pairs: list[Pair], first: Trace, later: Trace
) -> tuple[dict[Variable, torch.Tensor], dict[str, Node], list[Node]]:
    """Each variable's initial value, the first-step flags by name, and the results that hold for all steps."""
    graph = session.graph
    new = {variable.node: variable for variable in variables if variable.initial is None}
    parted = overlay(pairs)[1]
    for pair in parted:
        if not new or not (pair[1] in new or any(node.origin.phase == "optimizer" for node in pair)):
            raise _calls_differ(session, pair)
    starts = {
        variable: _zeros(variable.node.meta) if variable.initial is None else variable.initial for variable in variables
    }

    # Usually the first step is a later one whose slots hold constants. Those are then the initial state.
    constants = {slot: value for value, slot in parted if slot in new and value.is_constant}
    if len(constants) == len(parted):
        starts |= {new[slot]: _constant(value) for slot, value in constants.items()}
        results = outline_updates(graph, [pair[1] for pair in pairs], later.updates, session.variables.labels())
        return starts, {}, results

    third = trace_next(session, later)
    if again := overlay(_pairs(session, variables, later, third))[1]:
        raise _calls_differ(session, again[0])
    starts |= {
        v: torch.tensor(session.variables.constants[v.name], dtype=v.node.meta.dtype)
        for v in new.values()
        if v.name in session.variables.constants
    }
    keys = dict.fromkeys(_optimizer_key(session, variable.name) for variable in new.values())
    flags = {f"{key}.{naming.STEPPED}": graph.input((key, naming.STEPPED), Meta((), torch.bool)) for key in keys}

    def stepped(pair: Pair) -> Node:
        key = next((node.origin.optimizer for node in pair if node.origin.optimizer), None)
        key = _optimizer_key(session, new[pair[1]].name) if pair[1] in new else key
        return flags.get(f"{key}.{naming.STEPPED}") or next(iter(flags.values()))

    updates = [
        other.with_nodes(merge(graph, list(zip(one.nodes, other.nodes, strict=True)), stepped))
        for one, other in zip(first.updates, later.updates, strict=True)
    ]
    labels = session.variables.labels() | dict.fromkeys(flags.values(), naming.STEPPED)
    return starts, flags, outline_updates(graph, merge(graph, pairs, stepped), updates, labels)


def _zeros(meta: Meta) -> torch.Tensor:
    return torch.zeros((), dtype=meta.dtype).expand(meta.shape)


def _constant(node: Node) -> torch.Tensor:
    if node.target is torch.ops.aten.full.default:  # takes no memory
        return torch.full((), node.args[1], dtype=node.meta.dtype).expand(node.meta.shape)
    return evaluate(node, {})


def _calls_differ(session: Session, pair: Pair) -> ExportError:
    located = next((node for node in reversed(pair) if node.origin.stack and node.operands), pair[1])
    return session.fail(
        "two calls of the step compute different things here, so it depends on something outside its state and batch",
        "If only the first call is special, take one eager step before the export. "
        "Otherwise pass what changes as a tensor argument.",
        located.origin.stack,
    )


def _read_only_items(session: Session, live: set[Node], items: list[_Item]) -> list[_Item]:
    """Tensors that the step only reads are state too: the module holds no weights."""
    taken = {item.name for item in items} | {naming.RNG} | set(naming.entries(session.step.objects))
    declared = {variable.node for variable in session.variables}
    found = []
    for twin in session.tracer.twins.values():
        if twin.start.target == g.INPUT and twin.start in live and twin.start not in declared:
            name = twin.path or "tensor"
            while name in taken:
                name += "_"
            taken.add(name)
            found.append(_Item(name, twin.start, twin.start, twin.real.detach()))
    return found
