"""Collects a call's *checks*: the places where the step would raise in eager PyTorch, and the program must say so."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import preconditions, torch_private
from trainhlo.aten.evaluate import evaluate
from trainhlo.aten.graph import Node
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.source import Line, call_stack, own_line, refuse
from trainhlo.capture.assumptions import Assumptions
from trainhlo.capture.feature import Feature
from trainhlo.capture.paths import Paths

aten = torch.ops.aten
Errors = tuple[type[Exception], ...]  # what eager raises; several if that depends on more than the op


class Check(NamedTuple):
    """One such place."""

    fails: Node
    message: str
    errors: tuple[type[BaseException], ...]  # what eager raises
    is_for_every_call: bool = False  # also one that takes the checked result from a cache


class Checks:
    """The checks of the present call. Without `validates`, only those that the user has written are kept."""

    def __init__(
        self, recorder: Recorder, paths: Paths, assumptions: Assumptions, features: Sequence[Feature], validates: bool
    ) -> None:
        self._recorder, self._paths, self._assumptions, self._features = recorder, paths, assumptions, features
        self.validates = validates
        self._constants: dict[Node, bool] = {}  # the values of conditions that follow from constants
        self._assumed: list[tuple[Callable[[], Node], bool]] = []
        self.begin_call()

    def begin_call(self) -> None:
        self.found: dict[Node, Check] = {}  # by `fails`
        self.raised: list[tuple[Exception, Errors, tuple[Line, ...]]] = []  # for the step to catch

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check an op's operands. Call this from the dispatch mode."""
        if op.overloadpacket is aten._assert_async:
            self.require_all(args[0].bool(), "an assertion fails", (RuntimeError,), args, is_written=True)
        elif self.validates or self.may_be_caught(preconditions.errors_of(op.overloadpacket)):
            for holds, cause in preconditions.of_op(op, args, kwargs):
                self.require_all(holds, cause, preconditions.errors_of(op.overloadpacket), (args, kwargs))

    def before_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if precondition := preconditions.OF_FUNCTIONS.get(function):
            for holds, cause in precondition(*args, **kwargs):
                self.require_all(holds, cause, preconditions.errors_of(function), (args, kwargs))

    def require_all(
        self, holds: torch.Tensor, cause: str, errors: Errors, operands: Any, is_written: bool = False
    ) -> None:
        """Check that a boolean tensor is all true. It is computed from `operands`."""
        if not holds.numel():
            return
        graph = self._recorder.graph
        node = Recorder.node(self._recorder, torch_private.innermost(holds))
        node = graph.add(aten.all.default, (node,), g.BOOLEAN) if node.meta.shape else node
        for tensor in map(torch_private.innermost, tree.leaves(operands, of=torch.Tensor)):
            for rows in (rows for feature in self._features for rows in feature.row_counts(tensor)):
                node = graph.select(graph.truth(rows), node, graph.full(True, g.BOOLEAN))
        self.require(node, cause, errors, is_written)

    def require(self, holds: Node, cause: str, errors: Errors, is_written: bool = False) -> None:
        """Check that a boolean scalar is true. If the step may catch the error, that is a branch instead."""
        if holds.is_constant and self._value(holds):
            return
        if self.may_be_caught(errors) and (holds.is_constant or not self._assumptions.is_fixed(holds)):
            if not self._assumptions.truth(holds):
                raise self.error(cause, errors)
        elif self.validates or is_written:
            self.add(self._recorder.graph.negation(holds), f"the step stops here ({cause})", errors, may_be_cached=True)

    def error(self, cause: str, errors: Errors) -> Exception:
        """Return an error to raise on a path on which eager would raise one of these."""
        error = (type(errors[0].__name__, errors, {}) if errors[1:] else errors[0])(cause)
        self.raised.append((error, errors, call_stack()[0]))
        return error

    def may_be_caught(self, errors: tuple[type[BaseException], ...]) -> bool:
        return bool(errors) and any(feature.may_catch(errors) for feature in self._features)

    def refuse_guesses(self) -> None:
        """Refuse a call that has caught one of our errors and gone on, if eager's might be of another class."""
        for error, errors, lines in self.raised:
            if errors[1:]:
                refuse(
                    f"the step catches the error for when {error}, whose class depends on PyTorch's kernel",
                    "Test the values with an `if`, or catch trainhlo.StepError in your loop.",
                    lines,
                )

    def add(
        self,
        fails: Node | None,
        cause: str,
        errors: tuple[type[BaseException], ...] = (RuntimeError,),
        at: tuple[Line, ...] = (),
        may_be_cached: bool = False,
    ) -> None:
        """Have the program raise `StepError` in the calls that come to this place while `fails` is true, or is None."""
        graph = self._recorder.graph
        never, fails = graph.full(False, g.BOOLEAN), fails or graph.full(True, g.BOOLEAN)
        # Selects, so that what the check needs of a side is computed only when that side is taken.
        for condition, answer in reversed(
            [*self._paths.known().items(), *((get(), answer) for get, answer in self._assumed)]
        ):
            fails = graph.select(condition, *((fails, never) if answer else (never, fails)))
        if fails not in self.found:
            line = own_line(at or call_stack()[0])
            message = f"{line.short_file}:{line.number}: {cause}.\n  {line.portable()}" if line else f"{cause}."
            self.found[fails] = Check(fails, message, errors, may_be_cached and self._assumptions.is_fixed(fails))

    @contextlib.contextmanager
    def assuming(self, condition: Callable[[], Node], answer: bool) -> Iterator[None]:
        """Have the checks inside the block count only where a condition has this value."""
        self._assumed.append((condition, answer))
        try:
            yield
        finally:
            self._assumed.pop()

    def _value(self, constant: Node) -> bool:
        if constant not in self._constants:
            with torch_private.without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                try:
                    self._constants[constant] = bool(evaluate(constant, {}))
                except Exception:  # an earlier check fails too, on a side that may never be taken
                    self._constants[constant] = False
        return self._constants[constant]
