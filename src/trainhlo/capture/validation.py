"""Adds the checks that the user did not write: one wherever PyTorch or Python would raise on a value."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import preconditions, torch_private
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import Node
from trainhlo.aten.recorder import Recorder
from trainhlo.capture.answers import Decisions

aten = torch.ops.aten


class Validation:
    """Turns conditions into checks, unless `is_on` is false.

    `rows_of(tensor)` lists the counts of a selection's rows. `is_fixed(node)` says if no call changes a node's value.
    """

    def __init__(
        self,
        recorder: Recorder,
        decisions: Decisions,
        is_on: bool,
        rows_of: Callable[[torch.Tensor], Iterable[Node]],
        is_fixed: Callable[[Node], bool],
    ) -> None:
        self._recorder, self._decisions, self.is_on = recorder, decisions, is_on
        self._rows_of, self._is_fixed = rows_of, is_fixed
        self._constants: dict[Node, bool] = {}  # the values of conditions that follow from constants

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check an op's operands. Call this from the dispatch mode."""
        if op.overloadpacket is aten._assert_async:
            self.require_all(args[0].bool(), "an assertion fails", args, is_written=True)
        elif self.is_on:
            for holds, cause in preconditions.of_op(op, args, kwargs):
                self.require_all(holds, cause, (args, kwargs))

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_on and (precondition := preconditions.OF_FUNCTIONS.get(function)):
            for holds, cause in precondition(*args, **kwargs):
                self.require_all(holds, cause, (args, kwargs))

    def require_all(self, holds: torch.Tensor, cause: str, operands: Any, is_written: bool = False) -> None:
        """Check that a boolean tensor is all true. It is computed from `operands`."""
        if not holds.numel():
            return
        graph = self._recorder.graph
        node = Recorder.node(self._recorder, torch_private.innermost(holds))
        node = graph.add(aten.all.default, (node,), g.BOOLEAN) if node.meta.shape else node
        # A selection's padding repeats its first row. Without any row, it is made up, and must not count.
        for tensor in tree.leaves(operands, of=torch.Tensor):
            for rows in self._rows_of(torch_private.innermost(tensor)):
                node = graph.select(graph.truth(rows), node, graph.full(True, g.BOOLEAN))
        self.require(node, cause, is_written)

    def require(self, holds: Node, cause: str, is_written: bool = False) -> None:
        """Check that a boolean scalar is true."""
        if (self.is_on or is_written) and not (holds.is_constant and self._value(holds)):
            fails = self._recorder.graph.negation(holds)
            self._decisions.check(fails, f"the step stops here ({cause})", may_stand=self._is_fixed)

    def _value(self, constant: Node) -> bool:
        if constant not in self._constants:
            with torch_private.without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                try:
                    self._constants[constant] = bool(evaluate(constant, {}))
                except Exception:  # an earlier check fails too, on a side that may never be taken
                    self._constants[constant] = False
        return self._constants[constant]
