"""The fused LSTM and GRU cells that a GPU uses without cuDNN. The last result is the backward's workspace."""

from jax import lax

from trainhlo.lower.ops.arrays import Array, Out, aten, widen
from trainhlo.lower.ops.registry import lowering


def _parts(x: Array, count: int, bias: Array = None) -> list[Array]:
    x = widen(x) if bias is None else widen(x) + widen(bias)
    return list(lax.split(x, [x.shape[1] // count] * count, 1))


def _sigmoid_slope(y: Array) -> Array:
    return y * (1 - y)


@lowering(aten._thnn_fused_lstm_cell)
def lstm_cell(
    out: Out, from_input: Array, from_hidden: Array, cell: Array, input_bias: Array, hidden_bias: Array
) -> tuple[Array, ...]:
    i, f, g, o = map(lax.add, _parts(from_input, 4, input_bias), _parts(from_hidden, 4, hidden_bias))
    i, f, g, o = lax.logistic(i), lax.logistic(f), lax.tanh(g), lax.logistic(o)
    cell = f * widen(cell) + i * g
    return o * lax.tanh(cell), cell, lax.concatenate([i, f, g, o], 1)


@lowering(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    out: Out, grad_hidden: Array, grad_cell: Array, old_cell: Array, cell: Array, workspace: Array, has_bias: bool
) -> tuple[Array, ...]:
    (i, f, g, o), squashed = _parts(workspace, 4), lax.tanh(widen(cell))
    grad_hidden, grad_cell = (0 if grad is None else widen(grad) for grad in (grad_hidden, grad_cell))
    grad_cell = grad_cell + grad_hidden * o * (1 - squashed * squashed)
    slopes = g * _sigmoid_slope(i), widen(old_cell) * _sigmoid_slope(f), i * (1 - g * g)
    gates = lax.concatenate([*(grad_cell * slope for slope in slopes), grad_hidden * squashed * _sigmoid_slope(o)], 1)
    return gates, grad_cell * f, lax.reduce_sum(gates, (0,))


@lowering(aten._thnn_fused_gru_cell)
def gru_cell(
    out: Out, from_input: Array, from_hidden: Array, hidden: Array, input_bias: Array, hidden_bias: Array
) -> tuple[Array, ...]:
    a, b, hidden = _parts(from_input, 3, input_bias), _parts(from_hidden, 3, hidden_bias), widen(hidden)
    reset, update = lax.logistic(a[0] + b[0]), lax.logistic(a[1] + b[1])
    new = lax.tanh(a[2] + reset * b[2])
    return new + update * (hidden - new), lax.concatenate([reset, update, new, hidden, b[2]], 1)


@lowering(aten._thnn_fused_gru_cell_backward)
def gru_cell_backward(out: Out, grad: Array, workspace: Array, has_bias: bool) -> tuple[Array, ...]:
    grad, (reset, update, new, hidden, recalled) = widen(grad), _parts(workspace, 5)
    grad_new = grad * (1 - update) * (1 - new * new)
    shared = [grad_new * recalled * _sigmoid_slope(reset), grad * (hidden - new) * _sigmoid_slope(update)]
    gates = [lax.concatenate([*shared, last], 1) for last in (grad_new, grad_new * reset)]
    return *gates, grad * update, *(lax.reduce_sum(gate, (0,)) for gate in gates)
