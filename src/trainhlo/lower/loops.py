"""Lowers a layer of an RNN, and its gradient, to one `stablehlo.while` each.

The backward loop only carries the states' gradients. Those of the weights are sums over all steps, which one large
product after the loop computes far faster.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from trainhlo.aten.recurrence import History, Layer, Operands, cell_step, step

_JAX = types.SimpleNamespace(
    sigmoid=lax.logistic,
    tanh=lax.tanh,
    relu=lambda x: jnp.where(x <= 0, 0, x),  # keeps a NaN, and has PyTorch's slope at 0
    concatenate=lax.concatenate,
    where=jnp.where,
)


def _overwriting_scan(advance: Callable[..., Any], start: Any, rows: Any, steps: Any, is_reversed: bool) -> Any:
    """Scan as `lax.scan` does, and replace each of `rows` by what `advance` makes of it, which saves their memory."""

    def overwrite(carried: Any, given: Any) -> Any:
        time, state, rows = carried
        row = lax.dynamic_index_in_dim(rows, time, 0, keepdims=False, allow_negative_indices=False)
        state, row, more = advance(state, row, given)
        rows = lax.dynamic_update_index_in_dim(rows, row, time, 0, allow_negative_indices=False)
        return (time + (-1 if is_reversed else 1), state, rows), more

    first = jnp.int32(len(rows) - 1 if is_reversed else 0)
    (_, state, rows), stacked = lax.scan(overwrite, (first, start, rows), steps, len(rows), is_reversed)
    return (state, rows), stacked


def forward(layer: Layer, operands: Operands) -> History:
    operands, width = operands.transposed(), operands.given.shape[-1]

    def advance(state: Any, given: Any, mask: Any) -> Any:
        at = operands._replace(given=given[:, :width], mask=mask, hidden=state[0], cell=state[1])
        gates, hidden, cell = step(_JAX, layer.kind, at)
        return (hidden, cell), gates, (hidden, at.cell)

    start, inputs = (operands.hidden, operands.cell), operands.given
    rows = jnp.pad(inputs, [(0, 0), (0, 0), (0, width // 3)]) if layer.kind == "gru" else inputs
    ((_, last_cell), gates), (hiddens, cells) = _overwriting_scan(
        advance, start, rows, operands.mask, layer.is_reversed
    )
    return History(hiddens, last_cell, cells, gates)


def backward(layer: Layer, operands: Operands, history: History, of_results: Sequence[Any]) -> tuple[Any, ...]:
    """Return the gradients of all operands but the mask."""
    first, hiddens, projection = operands.hidden[None], history.hiddens, operands.projection
    earlier = jnp.concatenate([hiddens[1:], first] if layer.is_reversed else [first, hiddens[:-1]])

    def of_recalled(of_gates: Any) -> Any:
        width = of_gates.shape[-1] // 4
        parts = of_gates[..., : 2 * width], of_gates[..., 3 * width :]
        return jnp.concatenate(parts, -1) if layer.kind == "gru" else of_gates

    def go_back(later: Any, gates: Any, now: Any) -> Any:
        of_output, mask, *arguments = now
        later = later[0] + of_output, later[1]
        of_hidden, of_cell = later if mask is None else jax.tree.map(lambda x: jnp.where(mask, x, 0), later)
        (unprojected, _), pull_back = jax.vjp(functools.partial(cell_step, _JAX, layer.kind), gates, *arguments)
        of_gates, direct, of_cell = pull_back((of_hidden if projection is None else of_hidden @ projection, of_cell))
        through_gates = of_recalled(of_gates) @ operands.weight
        gradients = through_gates + direct if layer.kind == "gru" else through_gates, of_cell
        gradients = gradients if mask is None else jax.tree.map(functools.partial(jnp.where, mask), gradients, later)
        return gradients, of_gates, None if projection is None else (of_hidden, unprojected)

    start = jnp.zeros_like(operands.hidden), of_results[1]
    steps = of_results[0], operands.mask, earlier, history.cells
    ((of_hidden, of_cell), of_gates), projected = _overwriting_scan(
        go_back, start, history.gates, steps, not layer.is_reversed
    )
    return (
        of_gates[..., : operands.given.shape[-1]],
        of_hidden,
        _summed_products(of_recalled(of_gates), earlier),
        None if operands.bias is None else of_recalled(of_gates).sum((0, 1)),
        of_cell,
        None if projection is None else _summed_products(*projected),
    )


def _summed_products(left: Any, right: Any) -> Any:
    left, right = (x.reshape(-1, x.shape[-1]) for x in (left, right))
    return lax.dot_general(left, right, (((0,), (0,)), ((), ())))
