"""Stands in for `torch.cond`, whose sides are pure functions: both are traced, and their results are selected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten.graph import Meta
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.source import refuse
from trainhlo.capture.tracer import Tracer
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


def replacement(step: Step, tracer: Tracer) -> Replacement:
    return torch, "cond", functools.partial(_cond, step, tracer)


def _cond(
    step: Step,
    tracer: Tracer,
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
        with tracer.decisions.assuming(condition, answer):
            results.append(side(*operands))
    if tracer.draw_position is not draws:
        refuse("a side of torch.cond draws random numbers", "Draw before it, or use a plain `if`.")
    if_true, if_false = (tree.leaves(each) for each in results)
    if list(map(Meta.of, if_true)) != list(map(Meta.of, if_false)):
        refuse("the sides of torch.cond give results of different shapes or dtypes", "Make them alike.")
    tracer.decisions.conditions.add(condition)
    others = iter(if_false)

    def select(tensor: Tensor) -> Tensor:
        selected = tracer.gradients.select(condition, tensor, next(others))
        weights = tracer.gradients.sometimes_reached([selected])
        return _ZerosFor.apply(selected, *weights) if weights else selected

    return tree.map_leaves(select, results[0])
