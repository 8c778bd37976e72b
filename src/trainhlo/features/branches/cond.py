"""Stands in for `torch.cond`, whose sides are pure functions: both are traced, and their results are selected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten.graph import Meta
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature
from trainhlo.capture.session import Session
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches.gradients import Gradients
from trainhlo.objects.backends import replaced_everywhere
from trainhlo.objects.step import Step


class _ZerosFor(torch.autograd.Function):
    """The identity, which also gives some weights a gradient of zero. Unlike an `if`, `torch.cond` leaves none None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, *map(torch.zeros_like, ctx.weights)


class Cond(Feature):
    """Puts the stand-in in place."""

    def __init__(self, session: Session, gradients: Gradients) -> None:
        self._session, self._gradients = session, gradients

    def around_call(self) -> AbstractContextManager[None]:
        cond = functools.partial(_cond, self._session.step, self._session.tracer, self._gradients)
        return replaced_everywhere([(torch, "cond", cond)], self._session.walk)


def _cond(
    step: Step,
    tracer: Tracer,
    gradients: Gradients,
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    step.calls_cond = True
    if not isinstance(pred, Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    condition, draws = tracer.graph.truth(tracer.node(pred)), tracer.draw_position
    results = []
    for side, answer in ((true_fn, True), (false_fn, False)):
        with tracer.checks.assuming(lambda: condition, answer):
            results.append(side(*operands))
    if tracer.draw_position is not draws:
        refuse("a side of torch.cond draws random numbers", "Draw before it, or use a plain `if`.")
    if_true, if_false = (tree.leaves(result) for result in results)
    if list(map(Meta.of, if_true)) != list(map(Meta.of, if_false)):
        refuse("the sides of torch.cond give results of different shapes or dtypes", "Make them alike.")
    tracer.paths.conditions.add(condition)
    others = iter(if_false)

    def select(tensor: Tensor) -> Tensor:
        selected = gradients.select(condition, tensor, next(others))
        weights = gradients.sometimes_reached([selected])
        return _ZerosFor.apply(selected, *weights) if weights else selected

    return tree.map_leaves(select, results[0])
