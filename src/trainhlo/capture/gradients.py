"""Keeps track of gradients that exist in some calls only, because they come through one side of a branch.

Eager PyTorch never differentiates the side that was not taken. A traced call differentiates both. So what comes out of
each side is masked, since it may be NaN, and each gradient gets a *presence*: the calls in which it is not None.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trainhlo.aten import torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.source import is_ours, written_by
from trainhlo.capture import presence
from trainhlo.capture.answers import Decisions
from trainhlo.capture.lessons import Need
from trainhlo.capture.presence import Presence

# PyTorch's code that does the same with a gradient of zeros as with None.
_INDIFFERENT_FILES, _INDIFFERENT_FUNCTIONS = ("clip_grad.py", "grad_scaler.py"), ("zero_grad",)
_TORCH_XLAS_CLIPPING = os.path.join("torch_xla", "_patched_functions.py")  # importing it replaces `clip_grad_norm_`


class Gradients:
    """The joins in autograd's graph of the present call, and the presence of each gradient."""

    def __init__(self, recorder: Recorder, decisions: Decisions) -> None:
        self._recorder, self._decisions = recorder, decisions
        self.begin_call()

    def begin_call(self) -> None:
        self._joins: dict[Any, Node] = {}  # the conditions, by autograd node
        self.passes = 0  # of `backward()`
        self._hooked: set[Any] = set()
        self._presence: dict[int, tuple[Tensor, Presence]] = {}  # by the id of the gradient
        self.gated: set[int] = set()  # the weights whose update will be undone in the calls without a gradient
        self.assigned: list[dict[int, tuple[Tensor, Tensor | None]]] = []  # each gets the old value of a `.grad`

    @property
    def has_joins(self) -> bool:
        return bool(self._joins or self._presence)

    def select(self, condition: Node, if_true: Any, if_false: Any) -> Tensor:
        """Return one of two tensors, of which eager PyTorch would differentiate only that one."""
        return self.mark(torch.where(self._recorder.tensor(condition), if_true, if_false), condition)

    def mark(self, selected: Tensor, condition: Node) -> Tensor:
        """Take note that the result of a `torch.where` stands for a branch."""
        if selected.grad_fn is not None:
            self._joins[selected.grad_fn] = condition
        return selected

    def note_hook(self, tensor: Tensor) -> None:
        self._hooked.add(tensor.grad_fn)

    def note_assignment(self, leaf: Tensor) -> None:
        for assigned in self.assigned:
            assigned.setdefault(id(leaf), (leaf, leaf.grad))

    def presence(self, gradient: Tensor | None) -> Presence:
        return gradient is not None and self._presence.get(id(gradient), (gradient, True))[1]

    def set_presence(self, gradient: Tensor, exists: Presence) -> None:
        self._presence[id(gradient)] = (gradient, exists)

    def decide(self, exists: Presence) -> bool:
        while not isinstance(exists, bool):
            exists = exists[1 if self._decisions.decide(exists[0]) else 2]
        return exists

    def read(self, leaf: Tensor, caller: FrameType) -> Tensor | None:
        """Return `leaf.grad`. Whether it is None is a branch, unless the caller's code is known not to care."""
        file = caller.f_code.co_filename
        is_indifferent = written_by(file) == "framework" and (
            os.path.basename(file) in _INDIFFERENT_FILES
            or caller.f_code.co_name in _INDIFFERENT_FUNCTIONS
            or id(leaf) in self.gated
        )
        is_indifferent |= is_ours(file) or file.endswith(_TORCH_XLAS_CLIPPING)
        return leaf.grad if is_indifferent or self.decide(self.presence(leaf.grad)) else None

    def requires_grad(self, tensor: Tensor) -> bool:
        """Answer `tensor.requires_grad`, which may hold on one side of a branch only."""
        if tensor.grad_fn is None:
            return tensor.requires_grad
        leaves = (exists for node, exists in self._presences([tensor.grad_fn]).items() if hasattr(node, "variable"))
        return self.decide(functools.reduce(presence.either, leaves, False))

    @contextlib.contextmanager
    def differentiating(
        self, roots: list[Any], inputs: list[Any], may_be_unused: bool, accumulates: bool
    ) -> Iterator[None]:
        """Wrap a backward pass from `roots` to `inputs`, or to all leaves if there are none."""
        self._recorder.memory.note_final()
        self.passes += accumulates
        if not self.has_joins:
            yield
            return
        with torch_private.without_function_modes():
            edges = [each if isinstance(each, GradientEdge) else get_gradient_edge(each) for each in roots]
            reached = self._presences([edge.node for edge in edges])
        if may_be_unused and not accumulates and any(exists is not True for exists in reached.values()):
            self.give_up()  # the caller will look for None
        leaves = {node.variable: exists for node, exists in reached.items() if hasattr(node, "variable")}
        leaves = {leaf: exists for leaf, exists in leaves.items() if not inputs or any(leaf is x for x in inputs)}
        if any(exists is not True and self._has_effects(node) for node, exists in reached.items()):
            self.give_up()
        before = {leaf: self.presence(leaf.grad) for leaf in leaves}
        with contextlib.ExitStack() as hooks:
            for node in reached:
                masks = [None if self._is_plain(node, i, reached) else edge for i, edge in self._edges(node, reached)]
                if any(mask is not None for mask in masks):
                    hooks.enter_context(node.register_hook(functools.partial(self._masked, masks)))
            yield
        for leaf, exists in leaves.items() if accumulates else ():
            if leaf.grad is not None:
                self.set_presence(leaf.grad, presence.either(before[leaf], exists))

    def sometimes_reached(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """List the leaves that get a gradient from `roots` in some calls only."""
        reached = self._presences([root.grad_fn for root in roots if root.grad_fn])
        return [node.variable for node, exists in reached.items() if exists is not True and hasattr(node, "variable")]

    def give_up(self) -> None:
        lessons = self._decisions.lessons
        lessons.learn(lessons.needs, Need.NO_GRADIENT_JOINS)

    def _has_effects(self, node: Any) -> bool:
        """Return whether an autograd node runs the user's code, which must not happen on a side that is not taken."""
        if hasattr(node, "variable"):
            return any(torch_private.gradient_hooks(node.variable).values())
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        return node in self._hooked or (is_custom and not type(node).__module__.startswith("trainhlo."))

    def _edges(self, node: Any, reached: dict[Any, Presence]) -> Iterator[tuple[int, Presence]]:
        for index in range(len(node.next_functions)):
            taken = presence.choice(self._joins[node], index == 0, index == 1) if node in self._joins else True
            yield index, presence.both(reached[node], taken)

    def _is_plain(self, node: Any, index: int, reached: dict[Any, Presence]) -> bool:
        """Return whether an edge needs no mask: it is always taken, or a later edge has the same mask."""
        child = node.next_functions[index][0]
        if child is None or reached[node] is True:  # a `where` masks what it passes on
            return True
        return node not in self._joins and not hasattr(child, "variable") and reached[child] == reached[node]

    def _presences(self, roots: list[Any]) -> dict[Any, Presence]:
        """Map each autograd node under `roots` to the calls in which eager PyTorch would run it."""
        waiting: collections.Counter[Any] = collections.Counter()
        nodes = list(dict.fromkeys(roots))
        for node in nodes:  # the list grows
            for child in filter(None, (child for child, _ in node.next_functions)):
                nodes += [child] if child not in waiting and child not in roots else []
                waiting[child] += 1
        reached: dict[Any, Presence] = dict.fromkeys(roots, True)
        ready = [node for node in reached if not waiting[node]]
        for node in ready:
            for index, edge in self._edges(node, reached):
                if (child := node.next_functions[index][0]) is not None:
                    reached[child] = presence.either(reached.get(child, False), edge)
                    waiting[child] -= 1
                    ready += [] if waiting[child] else [child]
        return reached

    def _masked(self, edges: list[Presence], gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        graph = self._recorder.graph
        return tuple(
            gradient if edge is None or gradient is None else self.select(presence.node_of(graph, edge), gradient, 0)
            for edge, gradient in zip(edges, gradients, strict=True)
        )
