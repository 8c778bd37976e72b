"""Defines one program of a jitted step: its executable, and what it knows of the user's objects."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.artifact.signature import Signature, TensorSpec
from trainhlo.artifact.state_names import GRADIENT
from trainhlo.aten.convert import to_torch
from trainhlo.errors import Error, StepError
from trainhlo.jitting.effects import Effects, Write
from trainhlo.jitting.routes import Route
from trainhlo.jitting.skeletons import Constant, Container, nodes
from trainhlo.jitting.survey import Facts, Reach, Role, Survey
from trainhlo.objects.away import Trip
from trainhlo.run.protocol import Executable


@dataclass(eq=False)
class LoopProgram:
    """A compiled program.

    Attributes:
        host: One object for all programs that can take each other's arrays.
        initial: What stands in for the state that did not exist at export.
        trusted: The facts that it is known to fit: those at export, and those that its own calls have led to.
        gradients: Those that the last call has left on the runtime.
    """

    signature: Signature
    executable: Executable
    host: object
    effects: Effects
    reach: Reach
    initial: dict[str, np.ndarray] = field(default_factory=dict)
    trusted: list[Facts] = field(default_factory=list)
    gradients: dict[str, tuple[weakref.ref[torch.Tensor], Trip]] = field(default_factory=dict)

    def spare_gradient(self, spec: TensorSpec) -> Any:
        """Return an array for a gradient that is None: that of the last one, if the loop has let go of it."""
        tensor, trip = self.gradients.pop(spec.name, (None, None))
        is_spare = tensor is not None and trip is not None and tensor() is None and trip.array is not None
        return trip.array if trip and is_spare else np.zeros(spec.shape, spec.dtype)

    def survey(self) -> Survey:
        return Survey(self.reach, self.roles, self.effects.assigned_objects)

    @functools.cached_property
    def roles(self) -> dict[Route, Role]:
        return roles_in(self.signature, self.effects)

    @functools.cached_property
    def nested(self) -> Callable[[Iterator[Any]], Any]:
        """The function that arranges the runtime's outputs as the step has returned them, in the same classes."""
        positions = itertools.count()

        def of_array(*_: Any) -> Callable[[Iterator[Any]], Any]:
            like = self.effects.tensors.get(next(positions))
            return lambda arrays: as_result(next(arrays), like)

        def of_constant(_: tree.Path, value: Any) -> Callable[[Iterator[Any]], Any]:
            next(positions)
            return lambda _: value

        def of_container(container: tree.Container, parts: list[Any]) -> Callable[[Iterator[Any]], Any]:
            return lambda arrays: tree.rebuilt(container, [part(arrays) for part in parts])

        return tree.walk(self.effects.outputs, of_array, of_container, of_constant)

    def failure(self, number: int) -> StepError:
        message = self.signature.checks[number - 1]
        return step_error(f"{message}\nYour objects are as they were before this call.", self.effects.errors[message])


def roles_in(signature: Signature, effects: Effects) -> dict[Route, Role]:
    roles = dict.fromkeys(effects.assignments, Role.CONSTANT)
    for route, assignment in effects.assignments.items():
        parts = [node for skeleton in (assignment.present, assignment.absent) if skeleton for node in nodes(skeleton)]
        if any((isinstance(x, Container) and not x.stays) or (isinstance(x, Constant) and x.is_new) for x in parts):
            roles[route] = Role.RENEWED
    roles |= dict.fromkeys(effects.reported.values(), Role.OUTPUT)
    roles |= {route: Role.DROPPED_GRADIENT if must else Role.CONSTANT for route, must in effects.dropped.items()}
    roles |= {route: Role.REAL for name in effects.unread for route in effects.homes.get(name, ())}
    for spec in signature.state:
        for route in effects.homes.get(spec.name, ()):
            if route.label == GRADIENT and spec.name in effects.gradients:
                roles[route] = Role.READ_GRADIENT if spec.name in effects.read else Role.GRADIENT
            elif spec.name not in effects.number_types:
                roles[route] = Role.REBOUND if effects.writes.get(spec.name) is Write.NEW_TENSOR else Role.TENSOR
            elif spec.nonzero or spec.dtype == "float32":
                roles[route] = Role.NONZERO_RATE if spec.nonzero else Role.RATE
            else:
                roles[route] = Role.REAL if effects.number_types[spec.name] >= {int, float} else Role.NUMBER
    return roles | dict.fromkeys(effects.pinned, Role.PINNED)


def as_result(array: Any, like: tuple[torch.device, bool] | None) -> Any:
    """Make a Python number of an output or, given its device and whether it requires a gradient, a tensor."""
    if like is None:
        return np.asarray(array).item()
    tensor = to_torch(array) if like[0].type == "cpu" else to_torch(array).to(like[0])
    return _Differentiated.apply(_ANCHOR, [tensor]) if like[1] else tensor


_ANCHOR = torch.zeros((), requires_grad=True)


class _Differentiated(torch.autograd.Function):
    """Stands for the step's graph. Without it, `backward()` through a result would silently reach no weight."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise Error(
            "backward() has reached a result of a step under trainhlo.jit: call it in the step, or use detach()"
        )


def step_error(message: str, classes: Sequence[Any]) -> StepError:
    """Return an error that the loop can also catch as it would in eager PyTorch."""
    error = _step_error_class(*classes)(message)
    if isinstance(error, SystemExit):
        error.code = message
    return error


@functools.cache
def _step_error_class(*classes: Any) -> type[StepError]:
    bases = (cls for cls in classes if not issubclass(StepError, cls))
    return type("StepError", (StepError, *bases), {"__module__": StepError.__module__})
