"""Defines one direction of one layer of an RNN as one op, so that it can become a loop whatever the length.

The input's product with its weights has no loop in it, and stays outside. The cell's arithmetic takes PyTorch's or
JAX's arrays alike, with `xp` as that library.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """What is fixed about one direction of a layer."""

    kind: str  # "lstm", "gru", "rnn_tanh" or "rnn_relu"
    is_reversed: bool


class Operands(NamedTuple):
    """The arrays that the op takes. Those that a layer lacks are None."""

    given: Any  # [time, batch, gates]: what the input adds to the gates
    hidden: Any  # [batch, width]
    weight: Any
    bias: Any
    cell: Any  # an LSTM's
    projection: Any  # an LSTM's, if it has one
    mask: Any  # [time, batch, 1], or None: a sequence keeps its state over the steps that it lacks

    def transposed(self) -> Operands:
        """Turn the matrices, before the loop: within it, XLA would copy them at every step."""
        return self._replace(weight=self.weight.T, projection=None if self.projection is None else self.projection.T)


class History(NamedTuple):
    """The op's two results, and what its backward needs."""

    hiddens: Any  # after each step
    last_cell: Any
    cells: Any  # before each step
    gates: Any  # as `gates_of` gives them


def gates_of(xp: Any, kind: str, given: Any, recalled: Any) -> Any:
    """Add what the input and the state give the gates. A GRU's last gate needs the two apart."""
    if kind != "gru":
        return given + recalled
    shared = 2 * given.shape[1] // 3
    return xp.concatenate([given[:, :shared] + recalled[:, :shared], given[:, shared:], recalled[:, shared:]], 1)


def cell_step(xp: Any, kind: str, gates: Any, hidden: Any, cell: Any) -> tuple[Any, Any]:
    """Return the next hidden state, before any projection, and the next cell state."""
    if kind.startswith("rnn_"):
        return getattr(xp, kind.removeprefix("rnn_"))(gates), None
    width = gates.shape[1] // 4
    first, second, third, fourth = (gates[:, i * width : (i + 1) * width] for i in range(4))
    if kind == "gru":
        new = xp.tanh(third + xp.sigmoid(first) * fourth)
        return new + xp.sigmoid(second) * (hidden - new), None
    cell = xp.sigmoid(second) * cell + xp.sigmoid(first) * xp.tanh(third)
    return xp.sigmoid(fourth) * xp.tanh(cell), cell


def step(xp: Any, kind: str, at: Operands) -> tuple[Any, Any, Any]:
    """Return the gates and the two new states, for `transposed` operands that have no time axis."""
    recalled = at.hidden @ at.weight
    gates = gates_of(xp, kind, at.given, recalled if at.bias is None else recalled + at.bias)
    hidden, cell = cell_step(xp, kind, gates, at.hidden, at.cell)
    hidden = hidden if at.projection is None else hidden @ at.projection
    if at.mask is None:
        return gates, hidden, cell
    return gates, xp.where(at.mask, hidden, at.hidden), None if cell is None else xp.where(at.mask, cell, at.cell)


def unrolled(layer: Layer, operands: Operands) -> History:
    """Compute the op with PyTorch, step by step."""
    order, steps, at = slice(None, None, -1 if layer.is_reversed else 1), [], operands.transposed()
    for time, step_input in list(enumerate(operands.given.unbind()))[order]:
        at = at._replace(given=step_input, mask=None if operands.mask is None else operands.mask[time])
        gates, hidden, cell = step(torch, layer.kind, at)
        steps.append((hidden, at.cell, gates))
        at = at._replace(hidden=hidden, cell=cell)
    stacks = (None if column[0] is None else torch.stack(column) for column in zip(*steps[order], strict=True))
    return History(next(stacks), at.cell, *stacks)


def unrolled_gradients(
    layer: Layer, operands: Operands, of_results: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Return the gradients of all operands but the mask, by PyTorch's autograd. They can be differentiated again."""
    floats = {name: value for name, value in operands._asdict().items() if value is not None and name != "mask"}

    def results(floats: dict[str, Tensor]) -> list[Tensor]:
        return [result for result in unrolled(layer, operands._replace(**floats))[:2] if result is not None]

    (by_name,) = torch.func.vjp(results, floats)[1]([gradient for gradient in of_results if gradient is not None])
    return tuple(map(by_name.get, Operands._fields[:-1]))
