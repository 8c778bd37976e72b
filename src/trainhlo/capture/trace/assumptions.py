"""Gives Python the value of a node when the step asks for it, and remembers what the program then assumes.

A branch on a frozen tensor or on a hyper-parameter is fine as long as the step never changes that input. Tracing
cannot know this yet, so it *pins* the input to its present value, and `check_unchanged` refuses the step later.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import evaluate, settled
from trainhlo.aten.graph import Node
from trainhlo.aten.source import Line, RefusalScope, call_stack, note
from trainhlo.eager.tensors import plain

Reason = tuple[str, str]  # why Python needs a value: the cause and the way out, should the value turn out to vary

# How many elements may be computed for a step that is refused anyway: about a second's work.
_BUDGET, _SMALL = 2**27, 2**12

BRANCH = (
    "Python needs the value of a tensor here (a branch, a loop bound, an index or a conversion), "
    "and that value changes from step to step",
    "Keep it a tensor: torch.where(condition, a, b) for a branch, index_select for an index, and loss or loss.item() "
    "in place of float(loss). Or decide outside the step, and pass the result as an argument.",
)
SHAPE = (
    "the shape of a result depends on the data, and a program's shapes are fixed",
    "Keep the shape and use a mask: (losses * mask).sum() / mask.sum(), torch.where, masked_fill or ignore_index.",
)
PRINT = (
    "the step prints or formats a value that only exists when the program runs",
    "Return it from the step, and print it in your loop: state, loss = step(state, ...); print(float(loss)).",
)


class Assumptions:
    """The inputs that tracing has pinned to their values, and those that it has assumed not to be 0."""

    def __init__(self) -> None:
        self.examples: dict[Node, torch.Tensor] = {}  # each input's value at export
        self._may_pin: set[Node] = set()
        self._budget = _BUDGET
        # Each with the arguments of the refusal that is due if the step changes the input.
        self.pinned: dict[Node, tuple[str, str, tuple[Line, ...]]] = {}
        self.nonzero: dict[Node, tuple[str, str, tuple[Line, ...]]] = {}

    def declare(self, node: Node, value: torch.Tensor, may_pin: bool = False) -> None:
        """Declare that the input `node` holds `value` at export and, with `may_pin`, that it may well keep it."""
        self.examples[node] = plain(value)
        if may_pin:
            self._may_pin.add(node)

    def value(self, node: Node, reason: Reason = BRANCH) -> torch.Tensor:
        """Return a node's value at export, and pin the inputs that it needs. Refuses if one of them may not be."""
        with torch_private.without_modes():
            if (answer := settled(node)) is not None:
                return torch.full(node.meta.shape, answer)
            nodes = g.ancestors([node])
            needed = [each for each in nodes if each.target in (g.INPUT, g.CARRIED)]
            if self._may_pin.issuperset(needed):
                for each in needed:
                    if each not in self.pinned:
                        self.pinned[each] = (*reason, call_stack()[0])
            else:
                # With the example's value, tracing goes on as eager would, and finds the step's other faults too.
                note(*reason)
                metas = tree.leaves([each.meta for each in nodes], of=g.Meta)
                self._budget -= sum(max(math.prod(meta.shape), _SMALL) for meta in metas)
                if self._budget < 0:
                    RefusalScope.current().stop_if_refused()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return evaluate(node, self.examples)

    def assume_nonzero(self, node: Node) -> None:
        """Record that the trace holds only while the input `node` is not 0."""
        if node not in self.nonzero:
            self.nonzero[node] = (*BRANCH, call_stack()[0])

    def pinned_value(self, node: Node) -> torch.Tensor:
        return self.examples[node]

    def check_unchanged(self, changed: Collection[Node]) -> None:
        """Refuse the step if anything was assumed about one of the inputs that it changes."""
        for node, refusal in (self.pinned | self.nonzero).items():
            if node in changed:
                note(*refusal)
