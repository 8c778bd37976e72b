"""Knows where in the step tracing is, and gives each new node that place as its origin."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType

import torch

from trainhlo.aten import torch_private
from trainhlo.aten.graph import Graph
from trainhlo.aten.source import Origin, call_stack

_BACKWARD = ("backward", "grad")


class Position:
    """Which call of the step is being traced, and which torch functions and optimizers are running in it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.call_number = 0
        self.is_tracing = False
        self.thread = threading.get_ident()
        self.has_visitor = False  # whether another thread has used a traced number
        self.caller: FrameType | None = None  # of the innermost torch function
        self._functions: list[str] = []
        self._optimizers: list[str | None] = []  # by their keys in the state
        self.recomputations = 0  # how often this call's backward has run a part of the forward again
        self._recomputing_for: int | None = None  # the autograd node that asked for the latest
        self._forward_origins: dict[int, Origin] = {}  # by the number of the autograd node

    def begin_call(self) -> None:
        self.call_number += 1
        self.recomputations, self._recomputing_for = 0, None
        self._optimizers.clear()  # an exception may have ended the last call inside one

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        self.is_tracing = True
        try:
            yield
        finally:
            self.is_tracing = False

    @contextlib.contextmanager
    def in_function(self, name: str, caller: FrameType) -> Iterator[None]:
        self._functions.append(name)
        outer, self.caller = self.caller, caller
        try:
            yield
        finally:
            self._functions.pop()
            self.caller = outer

    def enter_optimizer(self, key: str | None) -> None:
        self._optimizers.append(key)

    def leave_optimizer(self) -> None:
        self._optimizers.pop()

    @property
    def optimizer_depth(self) -> int:
        """How many calls of `optimizer.step()` are running: two when one optimizer wraps another."""
        return len(self._optimizers)

    def is_in_step(self) -> bool:
        """Return whether the caller is the step that is being traced, and not another thread."""
        return self.is_tracing and threading.get_ident() == self.thread

    def follows_from_forward(self) -> bool:
        """Return whether autograd runs its own formula or a recomputation, whose operands the forward has checked."""
        is_from_python = any(name not in _BACKWARD for name in self._functions[-1:])
        return self._graph.origin.phase == "backward" and (self._graph.origin.is_repeated or not is_from_python)

    def located_graph(self) -> Graph:
        """Return the graph, set to give new nodes the present place. A backward op gets that of its forward op."""
        stack, modules = call_stack()
        running = torch_private.running_autograd_node()
        functions = tuple(name for name in self._functions if name not in _BACKWARD)
        if self._optimizers and not modules:
            origin = Origin(stack, (), functions, "optimizer", self._optimizers[-1])
        else:
            origin = Origin(stack, modules, functions)
            if running is not None:
                is_repeated = self._is_recomputing(running)
                origin = origin if is_repeated else self._forward_origins.get(running, origin)
                origin = origin._replace(phase="backward", recomputation=self.recomputations, is_repeated=is_repeated)
            self._forward_origins.setdefault(torch_private.newest_autograd_node(), origin)
        self._graph.origin = origin
        return self._graph

    def _is_recomputing(self, running: int) -> bool:
        """Return whether an autograd node runs Python code with gradients on, as each kind of checkpointing does."""
        is_from_python = any(name not in _BACKWARD for name in self._functions[-1:])
        if is_from_python and torch.is_grad_enabled() and running != self._recomputing_for:
            self.recomputations, self._recomputing_for = self.recomputations + 1, running
        return running == self._recomputing_for and (is_from_python or torch.is_grad_enabled())
