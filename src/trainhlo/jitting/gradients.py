"""Decides which gradients a program keeps for the loop, and which it drops.

Those that a call leaves for later are state. Those that it has applied are not, since they are as large as the weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from trainhlo.artifact.state_names import EXISTS
from trainhlo.aten import graph as g
from trainhlo.aten.program import Program
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.session import Session
from trainhlo.jitting.effects import Assignment, Effects
from trainhlo.jitting.routes import Route
from trainhlo.jitting.skeletons import Constant
from trainhlo.objects.tensors import identity


class FindGradients(Feature):
    """Adds the gradients to `effects`."""

    def __init__(self, session: Session, effects: Effects, keeps_all: bool) -> None:
        self._session, self._effects, self._keeps_all = session, effects, keeps_all
        session.tracer.real_tensors.zeros_may_change = True
        step = session.step
        walk = step.walk_from(step.roots())
        routes = {id(place.value): Route.to(place, walk.place_of).attribute("grad") for place in walk.tensors()}
        kept = {name: variable.place.holder for name, variable in step.variables.items() if variable.is_gradient}
        effects.homes |= {name: [routes[id(weight)]] for name, weight in kept.items()}
        effects.gradients |= kept.keys()
        others = routes.keys() - set(map(id, kept.values()))
        self._weights = [
            (place.value, routes[id(place.value)], place.value.grad)
            for place in walk.tensors()
            if id(place.value) in others and place.value.is_leaf
        ]
        self._stepped: set[int] = set()
        self._untouched: set[Route] = set()
        self._cleared: set[Route] = set()

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        self._stepped = set()
        yield

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepped |= {id(weight) for group in optimizer.param_groups for weight in group["params"]}

    def after_call(self, outputs: Any) -> None:
        wanted = []
        for weight, route, first in self._weights:
            if weight.grad is None:
                self._cleared |= {route} if first is not None else set()
            elif weight.grad is first and not self._is_written(first):
                self._untouched.add(route)
            elif self._is_applied(weight) and not self._keeps_all:
                self._effects.dropped.setdefault(route, False)
            elif id(weight) in self._session.step.unknown_gradients and self._follows_from_earlier(weight.grad):
                self._effects.dropped[route] = True
            else:
                wanted.append((weight, route))
            if route in self._cleared and route in self._untouched:  # which of the two depends on the data
                wanted.append((weight, route))
        if wanted:
            self._session.make_gradient_state(weight for weight, _ in wanted)
            refuse(
                f"the step leaves a gradient in {wanted[0][1].path}, whose tensor is not part of the state",
                "Name that tensor in state=, or set its .grad to None in the step.",
            )
        for route in self._cleared:
            self._effects.assignments[route] = Assignment(absent=Constant(None))
        for route in self._effects.dropped:
            self._effects.assignments.pop(route, None)

    def finish(self, program: Program, constants: Any) -> Program:
        """Make the program ignore the value of a gradient that is None, so that no zeros need be sent for it."""
        graph, (parameters, results) = program.graph, (program.function.parameters, program.function.results)
        inputs = dict(zip(program.state, parameters, strict=False))
        masked = {
            inputs[name]: graph.select(inputs[f"{name}.{EXISTS}"], inputs[name], graph.full(0, inputs[name].meta))
            for name in self._effects.gradients & program.read()
        }
        new = graph.substitute([*results, *program.conditions], masked)
        row = [old if old in masked else node for old, node in zip(results, new, strict=False)]
        function = g.Function(parameters, tuple(row))
        return dataclasses.replace(program, function=function, conditions=set(new[len(results) :]))

    def _is_written(self, tensor: torch.Tensor) -> bool:
        stand_in = self._session.tracer.real_tensors.stand_ins.get(identity(tensor))
        return stand_in is not None and bool(stand_in.storage.written_at or stand_in.rebound_at)

    def _is_applied(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._stepped or self._is_written(weight)

    def _follows_from_earlier(self, gradient: torch.Tensor) -> bool:
        tracer = self._session.tracer
        node = tracer.memory.read_as_left(tracer.fake(gradient))
        return any(operand.target == g.CARRIED for operand in (node, *node.operands))
