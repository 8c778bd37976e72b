"""Traces attention as a flash kernel computes it: the backward gets the output and the logsumexp, and no scores."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.source import refuse
from trainhlo.capture.eager_paths import laid_out_as_attention
from trainhlo.capture.tracer import Tracer
from trainhlo.features.composites.region_call import RegionCall
from trainhlo.features.composites.spec import Composite
from trainhlo.features.selections.padding import Paddings

aten = torch.ops.aten
NAME = "trainhlo.flash_attention"
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_COPIES = ("ViewBackward", "UnsafeViewBackward", "CloneBackward", "ReshapeAliasBackward")


class FlashCalls:
    """Stands in for `scaled_dot_product_attention`.

    Libraries hand it a causal mask as a tensor, and repeat the heads of keys and values first. This undoes both.
    """

    def __init__(self, tracer: Tracer, paddings: Paddings, spec: Composite) -> None:
        self._tracer, self._paddings, self._spec = tracer, paddings, spec
        self._repeated: dict[g.Node, tuple[Any, Tensor]] = {}  # the `grad_fn` of each repetition, and what it repeats
        self._masks: dict[Any, tuple[bool, bool]] = {}  # whether each allows all, and whether it is causal
        self.wrappers = dict.fromkeys((Tensor.expand, Tensor.repeat_interleave, torch.repeat_interleave), self._repeat)

    def forget(self) -> None:
        self._repeated.clear()

    def _repeat(self, run: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        result, source = run(*args, **kwargs), args[0] if args else None
        if isinstance(source, Tensor) and source.ndim == result.ndim > 3 and not self._paddings.views:
            grown = [axis for axis in range(source.ndim) if source.shape[axis] != result.shape[axis]]
            is_interleaved = source.ndim == 4 and isinstance(kwargs.get("repeats", args[1:] and args[1]), int)
            if grown == [source.ndim - 3] and (source.shape[-3] == 1 or is_interleaved):
                self._repeated[self._tracer.node(result)] = result.grad_fn, source.clone()
        return result

    def _unrepeated(self, heads: Tensor) -> Tensor:
        node, grad_fn = self._tracer.node(heads), heads.grad_fn
        while node not in self._repeated and node.target in (aten.view.default, aten.clone.default):
            node = node.args[0]
        if node not in self._repeated or heads.ndim != 4:
            return heads
        wanted, source = self._repeated[node]
        while grad_fn is not wanted and grad_fn is not None and grad_fn.name().startswith(_COPIES):
            grad_fn = grad_fn.next_functions[0][0]
        fits = source.ndim < 6 and (source.shape[0], source.shape[-2:]) == (heads.shape[0], heads.shape[-2:])
        is_same = fits and grad_fn is wanted and heads.requires_grad == source.requires_grad
        return source.flatten(1, -3) if is_same else heads

    def _simplified(self, mask: Tensor | None, is_causal: bool, rows: int, columns: int) -> tuple[Tensor | None, bool]:
        if mask is None or not self._tracer.node(mask).is_constant:
            return mask, is_causal
        if (key := (self._tracer.node(mask), rows, columns)) not in self._masks:  # all layers have the same
            with torch_private.without_modes():
                values = _without_repeats(key[0])
                allowed = values if values.dtype == torch.bool else values == 0
                is_plain = values.dtype == torch.bool or (allowed | (values <= torch.finfo(values.dtype).min)).all()
                is_lower = is_plain and (allowed == torch.ones(rows, columns, dtype=torch.bool).tril()).all()
                self._masks[key] = bool(allowed.all()), bool(is_lower)
        is_full, is_triangle = self._masks[key]
        return (None, is_causal or not is_full) if is_full or is_triangle else (mask, is_causal)

    def __call__(self, run: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        plain = run(*args, **kwargs | {"dropout_p": 0.0}) if len(args) < 5 else run(*args[:4], 0.0, *args[5:], **kwargs)
        query, key, value = (named[name] for name in _PARAMETERS[:3])
        grouped = self._unrepeated(key), self._unrepeated(value)
        key, value = grouped if grouped[0].shape[:-2] == grouped[1].shape[:-2] else (key, value)
        mask, is_causal = self._simplified(
            named.get("attn_mask"), named.get("is_causal", False), query.shape[-2], key.shape[-2]
        )
        # The plain call has checked the arguments, and shows the dtype that autocast gives them.
        query, key, value = (tensor.to(plain.dtype) for tensor in (query, key, value))
        mask = (
            mask.to(plain.dtype)
            if mask is not None and mask.dtype != torch.bool and query is not named["query"]
            else mask
        )
        scale = named.get("scale")
        call = _Call(
            self._tracer,
            self._spec,
            scale=1 / math.sqrt(query.shape[-1]) if scale is None else float(scale),
            is_causal=is_causal,
            groups=max(query.shape[-3] // key.shape[-3], 1) if min(query.ndim, key.ndim) > 2 else 1,
            dropout_p=float(named.get("dropout_p", 0)),
        )
        return laid_out_as_attention(_Attention.apply(call, query, key, value, mask), args, kwargs)


def _without_repeats(constant: g.Node) -> Tensor:
    """Return a constant's values, with one row if all are equal. A mask for a large batch would fill the memory."""

    def short(value: Any) -> Any:
        has_rows = isinstance(value, Tensor) and value.ndim and len(value) > 1
        return value[:1] if has_rows and (not value.stride(0) or all(map(value[0].equal, value))) else value

    values: dict[g.Node, Any] = {}
    for node in g.ancestors([constant]):
        if isinstance(node.meta, g.Meta):
            is_pointwise = (
                torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
            )
            known = {x: short(values[x]) if is_pointwise else values[x] for x in node.operands if x in values}
            value = short(evaluate(node, known))
            values[node] = value if value.shape == node.meta.shape else value.expand(node.meta.shape)
    return short(values[constant])


@dataclasses.dataclass
class _Call:
    """One call's settings, and the arithmetic of its two composites."""

    tracer: Tracer
    spec: Composite
    scale: float
    is_causal: bool
    groups: int  # the query heads for each head of the keys
    dropout_p: float
    _draw: g.Node | None = None

    def run(self, function: Callable[..., Any], suffix: str, operands: list[Any], **more: Any) -> Any:
        attributes = {name: getattr(self, name) for name in ("scale", "is_causal", "groups", "dropout_p")}
        spec = dataclasses.replace(self.spec, name=self.spec.name + suffix)
        call = RegionCall(self.tracer, spec, attributes | {"mask": operands[-1] is not None} | more)
        with torch.autocast("cuda" if operands[0].is_cuda else "cpu", enabled=False), torch.no_grad():
            return call.run(lambda given: function(*given), operands, [])

    def _spread(self, heads: Tensor, like: Tensor) -> Tensor:
        heads = _widened(heads)
        is_grouped = min(heads.ndim, like.ndim) > 2 and 1 < heads.shape[-3] < like.shape[-3]
        return heads.repeat_interleave(like.shape[-3] // heads.shape[-3], -3) if is_grouped else heads

    def _scores(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = _widened(query) @ self._spread(key, query).mT * self.scale
        if self.is_causal:
            scores = scores.where(
                torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril(), -math.inf
            )
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        return scores

    def _dropped(self, weights: Tensor) -> Tensor:
        if not self.dropout_p:
            return weights
        if self._draw is None:
            self._draw = self.tracer.node(torch.rand(weights.shape, dtype=torch.float32, device=weights.device))
        # Added again, so that the backward takes the key as its operand and not the numbers.
        numbers = self.tracer.tensor(self.tracer.graph.add(g.UNIFORM, self._draw.args, self._draw.meta), weights.device)
        return weights * (numbers < 1 - self.dropout_p) * (1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = self._scores(query, key, mask)
        top = scores.amax(-1, keepdim=True)
        top = top.where(top != -math.inf, 0) if mask is not None else top
        powers = (scores - top).exp()
        total = powers.sum(-1, keepdim=True).clamp(min=1)  # only a row without any key has less
        output = self._dropped(powers / total) @ self._spread(value, query)
        return output.to(query.dtype), (top + total.log()).squeeze(-1)

    def backward(self, *operands: Any) -> list[Tensor]:
        query, key, value, output, logsumexp, gradient, mask = operands
        weights, gradient = (self._scores(query, key, mask) - logsumexp.unsqueeze(-1)).exp(), _widened(gradient)
        if mask is not None and mask.is_floating_point():  # a huge offset on a whole row swallows the logarithm
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=2**-20)
        of_weights = self._dropped(gradient @ self._spread(value, query).mT)
        of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
        of_query, of_key = of_scores @ self._spread(key, query), of_scores.mT @ _widened(query)
        gradients = of_query * self.scale, of_key * self.scale, self._dropped(weights).mT @ gradient
        return [*map(_summed_to, gradients, (query, key, value)), of_scores]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _summed_to(gradient: Tensor, operand: Tensor) -> Tensor:
    if operand.ndim > 2 and 1 < operand.shape[-3] < gradient.shape[-3]:
        gradient = gradient.unflatten(-3, (operand.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(operand.shape).to(operand.dtype)


class _Attention(torch.autograd.Function):
    """Joins the two composites for autograd."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Any) -> Tensor:
        output, logsumexp = call.run(call.forward, "", list(operands))
        ctx.call = call
        ctx.save_for_backward(*operands, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        call, (query, key, value, mask, output, logsumexp) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled():
            refuse(
                f"the step differentiates the backward of the composite {call.spec.name}",
                "Leave that region out of composites=: a composite has a first derivative only.",
            )
        trains_mask = ctx.needs_input_grad[4]

        def gradients(*operands: Any) -> list[Tensor]:
            *of_inputs, of_scores = call.backward(*operands)
            return [*of_inputs, of_scores.sum_to_size(mask.shape).to(mask.dtype)] if trains_mask else of_inputs

        operands = [query, key, value, output, logsumexp, gradient, mask]
        all_gradients = call.run(gradients, "_backward", operands, grad_operands=[0, 1, 2, 6][: 3 + trains_mask])
        return None, *all_gradients, *[None] * (not trains_mask)
