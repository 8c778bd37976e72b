"""Keeps track of gradients that exist in some calls only, because they come through one side of a branch.

Eager PyTorch never differentiates the side that was not taken. A traced call differentiates both. So what comes out of
each side is masked, since it may be NaN, and each gradient gets a *presence*: the calls in which it is not None.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trainhlo.artifact import tree
from trainhlo.aten import schemas, torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.source import is_ours, is_torchs, written_by
from trainhlo.aten.storage import Journal
from trainhlo.capture.feature import Backward, Feature, Run
from trainhlo.capture.session import Session
from trainhlo.features.branches import presence
from trainhlo.features.branches.presence import Presence

_GET_GRAD, _SET_GRAD = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[attr-defined,union-attr]
_GET_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
# PyTorch's code that does the same with a gradient of zeros as with None. Importing torch_xla replaces the first.
_INDIFFERENT_MODULES = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler", "torch_xla._patched_functions")


@dataclass
class _Joins:
    """What earlier attempts have found."""

    are_possible: bool = True  # or else each side that yields a tensor with a gradient needs a whole call


class Gradients(Feature):
    """The joins in autograd's graph of the present call, and the presence of each gradient."""

    def __init__(self, session: Session) -> None:
        self._step, self._tracer, self._found = session.step, session.tracer, session.step.attempts.memory(_Joins)
        self.may_join = self._found.are_possible
        self.begin_call()

    def begin_call(self) -> None:
        self._joins: dict[Any, Node] = {}  # the conditions, by autograd node
        self.passes = 0  # of `backward()`
        self._hooked: set[Any] = set()
        self._presence: dict[int, tuple[Tensor, Presence]] = {}  # by the id of the gradient
        self.gated: set[int] = set()  # the weights whose update will be undone in the calls without a gradient
        self.assigned: list[dict[int, tuple[Tensor, Tensor | None]]] = []  # each gets the old value of a `.grad`

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller: Any = self._tracer.position.caller
        if self.has_joins and function == _GET_GRAD:
            return self._read(args[0], caller)
        if self.has_joins and function == _GET_REQUIRES_GRAD and written_by(caller.f_code.co_filename) != "framework":
            return self._requires_grad(args[0])
        if function == _SET_GRAD:
            for assigned in self.assigned:
                assigned.setdefault(id(args[0]), (args[0], args[0].grad))
        if function in (Tensor.register_hook, Tensor.retain_grad):
            self._hooked.add(args[0].grad_fn)
            self._tracer.memory.note_final()
        return NotImplemented

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Tell the journals of a write that changes more than a storage's value."""
        if not self._tracer.memory.journals or not schemas.written_arguments(op):
            return
        named = schemas.bind(op, args, kwargs)
        written = tree.leaves([named[name] for name in schemas.written_arguments(op)], of=Tensor)
        for journal in self._tracer.memory.journals:
            if not journal.born.issuperset(map(self._tracer.storage_of, written)):
                journal.has_tracked_write |= schemas.is_tracked(args, kwargs)
                journal.is_final |= torch.Tag.inplace_view in op.tags

    @property
    def has_joins(self) -> bool:
        return bool(self._joins or self._presence)

    def select(self, condition: Node, if_true: Any, if_false: Any) -> Tensor:
        """Return one of two tensors, of which eager PyTorch would differentiate only that one."""
        return self.mark(torch.where(self._tracer.tensor(condition), if_true, if_false), condition)

    def mark(self, selected: Tensor, condition: Node) -> Tensor:
        """Take note that the result of a `torch.where` stands for a branch."""
        if selected.grad_fn is not None:
            self._joins[selected.grad_fn] = condition
        return selected

    def presence(self, gradient: Tensor | None) -> Presence:
        return gradient is not None and self._presence.get(id(gradient), (gradient, True))[1]

    def set_presence(self, gradient: Tensor, exists: Presence) -> None:
        self._presence[id(gradient)] = (gradient, exists)

    def decide(self, exists: Presence) -> bool:
        while not isinstance(exists, bool):
            exists = exists[1 if self._tracer.paths.decide(exists[0]) else 2]
        return exists

    def _read(self, leaf: Tensor, caller: FrameType) -> Tensor | None:
        """Return `leaf.grad`. Whether it is None is a branch, unless the caller's code is known not to care."""
        file = caller.f_code.co_filename
        is_indifferent = is_torchs(file) and (caller.f_code.co_name == "zero_grad" or id(leaf) in self.gated)
        is_indifferent |= is_ours(file) or caller.f_globals.get("__name__") in _INDIFFERENT_MODULES
        return leaf.grad if is_indifferent or self.decide(self.presence(leaf.grad)) else None

    def _requires_grad(self, tensor: Tensor) -> bool:
        """Answer `tensor.requires_grad`, which may hold on one side of a branch only."""
        if tensor.grad_fn is None:
            return tensor.requires_grad
        leaves = (exists for node, exists in self._presences([tensor.grad_fn]).items() if hasattr(node, "variable"))
        return self.decide(functools.reduce(presence.either, leaves, False))

    @contextlib.contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        roots, inputs, may_be_unused, accumulates = backward
        self._tracer.memory.note_final()
        self.passes += accumulates
        if not self.has_joins:
            yield
            return
        with torch_private.without_function_modes():
            edges = [root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root in roots]
            reached = self._presences([edge.node for edge in edges])
        if may_be_unused and not accumulates and any(exists is not True for exists in reached.values()):
            self.give_up()  # the caller will look for None
        leaves = {node.variable: exists for node, exists in reached.items() if hasattr(node, "variable")}
        leaves = {
            leaf: exists for leaf, exists in leaves.items() if not inputs or any(leaf is wanted for wanted in inputs)
        }
        if any(exists is not True and self._has_effects(node) for node, exists in reached.items()):
            self.give_up()
        before = {leaf: self.presence(leaf.grad) for leaf in leaves}
        with contextlib.ExitStack() as hooks:
            for node in reached:
                masks = [None if self._is_plain(node, i, reached) else edge for i, edge in self._edges(node, reached)]
                if any(mask is not None for mask in masks):
                    hooks.enter_context(node.register_hook(functools.partial(self._masked, masks)))
            hooks.enter_context(
                self._without_effects({node: exists for node, exists in reached.items() if exists is not True})
            )
            yield
        for leaf, exists in leaves.items() if accumulates else ():
            if leaf.grad is not None:
                self.set_presence(leaf.grad, presence.either(before[leaf], exists))

    def sometimes_reached(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """List the leaves that get a gradient from `roots` in some calls only."""
        reached = self._presences([root.grad_fn for root in roots if root.grad_fn])
        return [node.variable for node, exists in reached.items() if exists is not True and hasattr(node, "variable")]

    def give_up(self) -> None:
        if self._found.are_possible:
            self._found.are_possible = False
            self._step.attempts.trace_again("a gradient that exists on some paths only has further effects")

    @contextlib.contextmanager
    def _without_effects(self, sometimes: dict[Any, Presence]) -> Iterator[None]:
        """Watch the nodes that eager runs in some calls only, since a checkpoint's forward may run again inside one."""
        tracer, running, has_recomputed = self._tracer, contextlib.ExitStack(), False

        def enter(exists: Presence, _: Any) -> None:
            count = tracer.position.recomputations
            running.enter_context(tracer.checks.assuming(lambda: presence.node_of(tracer.graph, exists), True))
            tracer.memory.journals.append(Journal())
            running.callback(lambda: leave(tracer.memory.journals.pop(), count))

        def leave(journal: Journal, recomputations: int) -> None:
            nonlocal has_recomputed
            has_recomputed |= tracer.position.recomputations > recomputations
            if any(storage.written_at and storage.written_at.is_repeated for storage in journal.before):
                self.give_up()

        with contextlib.ExitStack() as hooks, running:
            for node in (node for node in sometimes if not hasattr(node, "variable")):
                hooks.enter_context(node.register_prehook(functools.partial(enter, sometimes[node])))
                hooks.enter_context(node.register_hook(lambda *_: running.close()))
            with torch_private.without_modes():
                walk = self._step.walk_from() if not sometimes else self._step.walk()
            yield
        with torch_private.without_modes():
            changes = (change for holder in walk.objects if has_recomputed for change in walk.changes_in(holder))
            if any(not walk.usage.has_other_threads or walk.usage.touches(change.place) for change in changes):
                self.give_up()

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
        graph = self._tracer.graph
        return tuple(
            gradient if edge is None or gradient is None else self.select(presence.node_of(graph, edge), gradient, 0)
            for edge, gradient in zip(edges, gradients, strict=True)
        )
