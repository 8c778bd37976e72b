"""Joins what several processes have captured of a step that communicates, as the step of that many replicas."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainhlo.artifact.arrays import to_numpy
from trainhlo.artifact.reference import Case, Reference
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state_names import RNG
from trainhlo.aten import graph as g
from trainhlo.aten.convert import to_torch
from trainhlo.aten.program import Program
from trainhlo.aten.randomness import threefry
from trainhlo.aten.source import Line, refuse
from trainhlo.features.collectives.merging import all_nodes, has_collectives, merged
from trainhlo.reference.processes import AllProcesses, OneProcess, from_all, meet


def communicates(program: Program) -> bool:
    return has_collectives(program.function.results)


def _digest(value: Any) -> str:
    return hashlib.sha256(
        to_numpy(value).tobytes() if isinstance(value, torch.Tensor) else repr(value).encode()
    ).hexdigest()


def _for_all(program: Program, at: Sequence[Line]) -> Program:
    """Return the program that serves every process, given this one's. `at` is the step's definition."""
    function = program.function
    interface = {
        "states or batches differ in their names or shapes": (
            list(program.state),
            [x.meta for x in function.parameters],
        ),
        "steps return different things": repr(program.outputs),
        "steps have different checks on their data": program.checks,
    }
    everyones = from_all(interface)
    for difference, own in interface.items():
        if any(other[difference] != own for other in everyones):
            refuse(f"the processes' {difference}, and all replicas run one module", "Give each process the same.", at)
    nodes = [*function.parameters, *all_nodes(function.results), *function.results]
    numbers = {node: number for number, node in reversed(list(enumerate(nodes)))}

    def described(node: g.Node) -> Any:
        if node.target == g.CONSTANT:
            return _digest(node.args[0].tensor)
        if node.target == g.INPUT:
            return numbers[node]
        body = node.args[0].body.results if node.target == g.COMPOSITE else ()
        return str(node.target), g.fingerprint((*node.args, *body), node.kwargs, numbers.__getitem__)

    is_same = len(set(from_all(_digest([(described(node), node.meta) for node in nodes])))) == 1
    return program if is_same else merged(program)


class OneReplica:
    """What `Replicas` is for a step that does not communicate."""

    processes = OneProcess()

    def program(self, program: Program, own: Signature) -> Program:
        return program

    def joined(
        self, own: Signature, state: dict[str, np.ndarray], reference: Reference | None
    ) -> tuple[Signature, dict[str, np.ndarray], Reference | None]:
        """Return the signature, the initial state and the reference of all replicas, given this one's."""
        return own, state, reference


class Replicas(OneReplica):
    """Knows which tensors differ between the replicas. Every process must make one, and call the same methods.

    `captured` is the program for all of them, which takes the place of this process's.
    """

    processes = AllProcesses()

    def __init__(self, program: Program, seed: int, seconds_traced: float, definition: Sequence[Line]) -> None:
        meet(seconds_traced)
        self.captured = program = _for_all(program, definition)
        self.count = torch.distributed.get_world_size()
        if RNG in program.state:  # or all would draw the same masks
            program.state[RNG] = to_torch(threefry.first_rng((seed + torch.distributed.get_rank()) % 2**32))
        digests = from_all({name: x.is_meta or _digest(x.detach()) for name, x in program.state.items()})
        self._varying = self._spread(
            {name for name in program.state if len({of_process[name] for of_process in digests}) > 1}
        )
        if uncertain := program.collective_conditions & self._varying:
            refuse(
                "a collective comes behind a branch that the replicas may take differently",
                "Move the collective in front of the branch, or all_reduce what the branch tests.",
                min(uncertain, key=lambda node: node.index).origin.stack,
            )
        nodes = dict(zip(program.state, program.function.parameters, strict=False))
        self._stacked = {name for name, node in nodes.items() if node in self._varying}

    def _spread(self, differing: set[str]) -> set[g.Node]:
        """Return the nodes that may differ between replicas in some call, given the state that does so at first."""
        function, names = self.captured.function, list(self.captured.state)
        nodes = g.ancestors([*function.results, *self.captured.conditions, *self.captured.collective_conditions])
        varying = {*function.parameters[len(names) :]}
        varying |= {node for name, node in zip(names, function.parameters, strict=False) if name in differing}
        while True:
            for node in nodes:
                is_shared = node.target in (g.ALL_REDUCE, g.ALL_GATHER, g.BROADCAST)
                if node.target == g.REDUCE_SCATTER or (not is_shared and not varying.isdisjoint(node.operands)):
                    varying.add(node)
            pairs = zip(function.parameters[: len(names)], function.results, strict=False)
            if not (more := {before for before, after in pairs if after in varying} - varying):
                return varying
            varying |= more

    def _rows(self, signature: Signature) -> set[str]:
        """Return the tensors that get a first axis with a row for each replica. A batch has such an axis already."""
        outputs = zip(signature.outputs, self.captured.function.results[len(signature.state) :], strict=False)
        scalars = (spec.name for spec in signature.inputs if not spec.shape)
        return {*self._stacked, *scalars, *(spec.name for spec, node in outputs if node in self._varying)}

    def joined(
        self, own: Signature, state: dict[str, np.ndarray], reference: Reference | None
    ) -> tuple[Signature, dict[str, np.ndarray], Reference | None]:
        signature = self._signature(own)
        reference = reference and Reference(tuple(self._case(case, state, signature) for case in reference.cases))
        return signature, self._arrays(state, signature), reference

    def _signature(self, own: Signature) -> Signature:
        rows = self._rows(own)

        def whole(spec: TensorSpec) -> TensorSpec:
            if spec.name in rows:
                return dataclasses.replace(spec, shape=(self.count, *spec.shape), split=True)
            if spec in own.inputs:
                return dataclasses.replace(spec, shape=(self.count * spec.shape[0], *spec.shape[1:]), split=True)
            return spec

        state, inputs, outputs = (tuple(map(whole, specs)) for specs in (own.state, own.inputs, own.outputs))
        return dataclasses.replace(own, state=state, inputs=inputs, outputs=outputs, replicas=self.count)

    def program(self, program: Program, own: Signature) -> Program:
        """Return one replica's program, in which a tensor with a row for each replica has its one row."""
        graph, rows = program.graph, self._rows(own)
        parameters, replaced = [], {}
        for spec, node in zip(own.arguments, program.function.parameters, strict=True):
            if spec.name in rows:
                row = graph.input(("row", spec.name), node.meta._replace(shape=(1, *spec.shape)))
                replaced[node], node = graph.reshape(row, spec.shape), row
            parameters.append(node)
        unchanged = {
            replaced[old]: new
            for old, new in zip(program.function.parameters, parameters, strict=True)
            if old in replaced
        }
        results = [
            unchanged.get(node) or graph.reshape(node, (1, *spec.shape)) if spec.name in rows else node
            for spec, node in zip(own.results, graph.substitute(program.function.results, replaced), strict=True)
        ]
        # A side that is skipped would skip its collectives, for which the other replicas wait.
        conditions = set(graph.substitute(program.conditions - self._varying, replaced))
        return dataclasses.replace(
            program, function=g.Function(tuple(parameters), tuple(results)), conditions=conditions
        )

    def _arrays(self, own: Mapping[str, np.ndarray], signature: Signature) -> dict[str, np.ndarray]:
        """Join the processes' values of the tensors that are split. They must all name the same ones."""
        shapes = {spec.name: spec.shape for spec in (*signature.inputs, *signature.results) if spec.split}
        shares = from_all({name: np.array(own[name]) for name in own.keys() & shapes})
        return dict(own) | {
            name: np.stack([of_process[name] for of_process in shares]).reshape(shapes[name]) for name in shares[0]
        }

    def _case(self, own: Case, initial: Mapping[str, np.ndarray], signature: Signature) -> Case:
        """Join the processes' cases. `initial` is this one's own initial state."""
        split = {spec.name for spec in signature.results if spec.split}
        state = {name: initial[name] for name in self._stacked} | own.state
        inputs, state, expected = (self._arrays(arrays, signature) for arrays in (own.inputs, state, own.expected))
        tolerances, leeways, unjudged = zip(*from_all((own.tolerance, own.leeway, own.unjudged)), strict=True)

        def joined(figures: Collection[Mapping[str, Any]], of_shares: Any) -> dict[str, Any]:
            columns = {
                name: [of_process.get(name, 0) for of_process in figures]
                for of_process in figures
                for name in of_process
            }
            return {name: of_shares(column) if name in split else max(column) for name, column in columns.items()}

        tolerance = joined(tolerances, lambda column: math.hypot(*column))
        return Case(inputs, state, expected, tolerance, joined(leeways, sum), tuple(sorted(set().union(*unjudged))))
