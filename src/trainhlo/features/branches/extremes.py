"""Does what the built-in `min` and `max` do with tensors, without the cost of a branch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from trainhlo.aten import torch_private
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.rewriting.joined import JoinedTensors


@dataclass
class _Extremes:
    """What earlier attempts have found."""

    must_branch: bool = False


def extreme_of_tensors(tracer: Tracer, gradients: Gradients, joined: JoinedTensors) -> Callable[[Any, Any, Any], Any]:
    learnt = tracer.attempts.memory(_Extremes)

    def give_up() -> NoReturn:
        learnt.must_branch = True
        tracer.attempts.trace_again("the step asks which operand `min` or `max` has returned")

    def extreme(python: Any, best: Any, other: Any) -> Any:
        tensors = [operand for operand in (best, other) if isinstance(operand, torch.Tensor)]
        may_join = not learnt.must_branch and (
            gradients.may_join or not any(tensor.requires_grad for tensor in tensors)
        )
        if not may_join or not all(tensor.numel() == 1 and tensor.is_floating_point() for tensor in tensors):
            return python(best, other)
        wins = other > best if python is max else other < best
        chosen = torch.where(wins, other, best)
        joined.note(chosen, (best, other), give_up)
        is_tracked = chosen.grad_fn is not None and torch_private.unwrapped(chosen) is chosen
        return gradients.mark(chosen, tracer.graph.truth(tracer.node(wins))) if is_tracked else chosen

    return extreme
