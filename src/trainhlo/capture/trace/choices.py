"""Refuses `max` or `min` of two losses where an optimizer could tell that it is a select and not a branch.

In eager PyTorch, a weight that only the losing side uses gets no gradient, and its optimizer leaves it alone. In the
program it gets a gradient of zero, on which momentum and weight decay still act.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from trainhlo.aten.source import Line, call_stack, note

_MARK = "trainhlo.choice"


class Choices:
    """The weights whose gradient depends on such a choice, in the present call."""

    def __init__(self) -> None:
        self._any_marked = False
        self.begin_call()

    def begin_call(self) -> None:
        self._doubtful: dict[int, tuple[Line, ...]] = {}
        self._certain: set[int] = set()

    def mark(self, chosen: torch.Tensor) -> None:
        """Take note that `chosen` is one of two tensors, of which eager would differentiate just one."""
        if chosen.grad_fn is not None:
            chosen.grad_fn.metadata[_MARK] = call_stack()[0]  # type: ignore[index]
            self._any_marked = True

    def before_backward(self, losses: Iterable[torch.Tensor]) -> None:
        if self._any_marked:
            self._certain |= self._always_reached([loss.grad_fn for loss in losses], {})

    def _always_reached(self, roots: list[Any], known: dict[Any, set[int]]) -> set[int]:
        """Return the ids of the weights that get a gradient from `roots` whatever is chosen."""
        reached, seen, pending = set(), set(), list(roots)
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            sides = [each for each, _ in node.next_functions]
            if _MARK in node.metadata:
                if node not in known:
                    one, other = (self._always_reached([side], known) for side in sides)
                    self._doubtful |= dict.fromkeys(one ^ other, node.metadata[_MARK])
                    known[node] = one & other
                reached |= known[node]
            elif hasattr(node, "variable"):
                reached.add(id(node.variable))
            else:
                pending += sides
        return reached

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups if self._doubtful else ():
            doubtful = [id(each) for each in group["params"] if id(each) in self._doubtful.keys() - self._certain]
            if doubtful and not _ignores_zeros(optimizer, group):
                note(
                    "max() or min() chooses between two losses, and some weights get a gradient from only one side. "
                    f"In eager PyTorch, {type(optimizer).__name__} then skips them, which a program cannot do",
                    "Write torch.maximum(a, b) or torch.minimum(a, b), which gives those weights a gradient of zero.",
                    self._doubtful[doubtful[0]],
                )


def _ignores_zeros(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    return type(optimizer) is torch.optim.SGD and group["momentum"] == 0 and group["weight_decay"] == 0
