"""Traces `nn.LSTM`, `nn.GRU` and `nn.RNN` as one node for each layer and direction. PyTorch would unroll them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta, SymbolicNumber
from trainhlo.aten.recurrence import History, Layer, Operands, unrolled, unrolled_gradients
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.tracer import Tracer

FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
MAX_UNROLLED = 4  # time steps; a cell that Python calls step by step gains nothing from a loop


class Recurrent(Feature):
    """Rewrites the calls on whole sequences. `selections/packed.py` has those on packed ones."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        if function not in FUNCTIONS or kwargs or len(args) != 9 or not isinstance(args[3], bool):
            return NotImplemented
        x, start, weights, has_bias, layers, dropout, is_training, is_bidirectional, batch_first = args
        if x.ndim != 3 or x.shape[batch_first] <= MAX_UNROLLED or not x.numel() or not _is_plain(tracer, args):
            return NotImplemented

        def dropped(between: Tensor) -> Tensor:
            return torch.dropout(between, dropout, True) if dropout and is_training else between

        x = x.transpose(0, 1) if batch_first else x
        x, *finals = run_layers(tracer, function, x, start, weights, has_bias, layers, is_bidirectional, dropped)
        return x.transpose(0, 1) if batch_first else x, *finals


def _is_plain(tracer: Tracer, args: Any) -> bool:
    """Return False for selections, traced numbers, complex values, `torch.func` and forward-mode derivatives."""
    return not tree.leaves(args, of=SymbolicNumber) and all(
        tensor.is_floating_point()
        and not torch_private.is_wrapped(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
        and not any(feature.row_counts(tensor) for feature in tracer.features)
        for tensor in tree.leaves(args, of=Tensor)
    )


def run_layers(
    tracer: Tracer,
    function: Any,
    x: Tensor,
    start: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    is_bidirectional: bool,
    between: Callable[[Tensor], Tensor],
    mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the output and the final states for an input with time first. `between` runs between two layers."""
    with torch.no_grad():  # PyTorch checks the arguments on one step, and shows the dtypes that autocast gives
        detached = [weight.detach() for weight in weights]  # or autocast would cache casts that have no gradient
        shown = function(x[:1], start, detached, has_bias, layers, 0.0, False, is_bidirectional, False)
    wide = torch.promote_types(shown[0].dtype, torch.float32)
    hidden, cell = start if function is torch.lstm else (start, None)
    directions, finals = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    for depth in range(layers):
        x, outputs = between(x) if depth else x, []
        for index in range(depth * directions, (depth + 1) * directions):
            of_input, weight, *rest = weights[index * count : (index + 1) * count]
            input_bias, bias = rest[:2] if has_bias else (None, None)
            projection = rest[-1] if len(rest) % 2 else None
            projected, own_cell = functional.linear(x, of_input, input_bias), None if cell is None else cell[index]
            floats = (projected, hidden[index], weight, bias, own_cell, projection)
            layer = Layer(function.__name__, is_reversed=index % directions == 1)
            operands = (None if operand is None else operand.to(wide) for operand in floats)
            hiddens, last_cell = _Recurrence.apply(tracer, layer, *operands, mask)
            outputs.append(hiddens.to(shown[0].dtype))
            finals.append((hiddens[0 if layer.is_reversed else -1], last_cell))
        x = torch.cat(outputs, 2)
    columns = zip(zip(*finals, strict=True), shown[1:], strict=False)
    return x, *(torch.stack(column).to(like.dtype) for column, like in columns)


def _added(tracer: Tracer, target: str, args: Any, metas: Sequence[Meta | None], like: Tensor) -> list[Any]:
    args = tree.map_leaves(tracer.node, args, of=Tensor, freeze=True)
    graph = tracer.position.located_graph()
    node = graph.add(target, args, tuple(metas))
    return [meta and tracer.tensor(graph.pick(node, i), like.device) for i, meta in enumerate(metas)]


class _Recurrence(torch.autograd.Function):
    """Joins the node of a layer and that of its backward for autograd."""

    @staticmethod
    def forward(ctx: Any, tracer: Tracer, layer: Layer, *given: Any) -> tuple[Tensor, Tensor | None]:
        operands = Operands(*given)
        first = operands._replace(given=operands.given[:1], mask=None)
        with torch.autocast("cuda" if first.given.is_cuda else "cpu", enabled=False):
            metas = [
                None
                if result is None
                else Meta(
                    (len(operands.given), *result.shape[1:]) if result.ndim == 3 else tuple(result.shape), result.dtype
                )
                for result in unrolled(layer, first)
            ]
        history = History(*_added(tracer, g.RECURRENCE, (tuple(layer), given), metas, operands.given))
        ctx.tracer, ctx.layer = tracer, layer
        ctx.save_for_backward(*given, history.hiddens.clone(), history.cells, history.gates)
        return history.hiddens, history.last_cell

    @staticmethod
    def backward(ctx: Any, *of_results: Any) -> Any:
        *operands, hiddens, cells, gates = ctx.saved_tensors
        if torch.is_grad_enabled() or torch_private.is_wrapped(of_results[0]):  # a second derivative, or a batched one
            return None, None, *unrolled_gradients(ctx.layer, Operands(*operands), of_results), None
        args = tuple(ctx.layer), tuple(operands), (hiddens, None, cells, gates), of_results
        metas = [None if operand is None else Meta.of(operand) for operand in operands[:-1]]
        return None, None, *_added(ctx.tracer, g.RECURRENCE_BACKWARD, args, metas, hiddens), None
