"""Traces one call of a region, so that its forward and its backward each become a composite node.

The region runs under autograd as usual, between two identity functions. They mark where values and gradients cross its
edge. The backward composite reaches back to the same marks, so it recomputes what it needs of the forward, and its
operands do not depend on what PyTorch happens to save.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten.extract import free_nodes, outline
from trainhlo.aten.graph import Node
from trainhlo.aten.source import refuse
from trainhlo.capture.eager_paths import has_own_rules, with_class
from trainhlo.capture.tracer import Tracer
from trainhlo.features.composites.spec import Composite
from trainhlo.hlo.split_rules import ATTRIBUTE, SplitRule

Tensor = torch.Tensor
Gradients = Sequence[Tensor | None]
Place = tuple[dict[str, Any], str]  # where a module keeps a tensor


class _Edge(torch.autograd.Function):
    """The identity function at a region's edge. Its backward hands the gradients to a callback."""

    @staticmethod
    def forward(make: Any, on_backward: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return make()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.on_backward = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.on_backward(gradients)


class RegionCall:
    """One call of a region. It lives on in autograd's graph until the region's backward has run."""

    def __init__(self, tracer: Tracer, spec: Composite, attributes: dict[str, Any]) -> None:
        self.tracer, self.spec, self.attributes = tracer, spec, attributes
        self.backward_name = f"{spec.name}_backward"
        self._cotangents: list[Node] = []

    def run(self, function: Callable[..., Any], arguments: Any, places: list[Place]) -> Any:
        """Call `function(arguments)`. The composite's operands are the tensors in `arguments`, then in `places`."""
        tracer = self.tracer
        tensors = [leaf for leaf in tree.leaves(arguments) if isinstance(leaf, Tensor)]
        held = [store[name] for store, name in places]
        outer = tensors + list({id(tensor): tensor for tensor in held}.values())
        self._marks = [self._mark(tracer.node(tensor), self.spec.name, i) for i, tensor in enumerate(outer)]
        self._differentiable = [i for i, tensor in enumerate(outer) if _needs_gradient(tensor)]
        inner = self._cross(outer, self._marks, self._leave_backward)
        for tensor, stand_in in zip(outer, inner, strict=True):
            if has_own_rules(type(tensor)):
                vars(stand_in).update(vars(tensor) | vars(stand_in))
                with_class(stand_in, type(tensor))
        stand_ins = {id(real): fake for real, fake in zip(outer[len(tensors) :], inner[len(tensors) :], strict=True)}

        touched: set[Node] = set()
        tracer.graph.listeners.append(touched)
        try:
            for (store, name), tensor in zip(places, held, strict=True):
                store[name] = stand_ins[id(tensor)]
            outputs = function(_with_tensors(arguments, inner))
            rebound = [(place, place[0][place[1]]) for place in places if not _is_among(place[0][place[1]], inner)]
            returned = [leaf for leaf in tree.leaves(outputs) if isinstance(leaf, Tensor)]
            written = [tensor for tensor in inner if tracer.storage_of(tensor).written_at]
            results = returned + [tensor for tensor in written if not _is_among(tensor, returned)]
            results += [tensor for _, tensor in rebound]
            nodes = [tracer.node(tensor) for tensor in results]
        finally:
            tracer.graph.listeners.pop()
            for (store, name), tensor in zip(places, held, strict=True):
                store[name] = tensor

        self._check_no_views(returned, inner)
        self._edge = self._marks + free_nodes(nodes, self._marks, touched.__contains__)
        self._tracked = [i for i, tensor in enumerate(results) if _needs_gradient(tensor)]
        self._result_metas = [nodes[i].meta for i in self._tracked]
        self._rule = self._split_rule(nodes)
        attributes = self.attributes | ({ATTRIBUTE: str(self._rule)} if self._rule else {})
        graph, spec = tracer.position.located_graph(), self.spec
        picks = outline(graph, spec.name, attributes, spec.version, self._edge, nodes, self._marks)
        self._origin = tracer.graph.origin
        crossed = self._cross(results, picks, self._enter_backward)

        # What the region did in place, or handed back as it was, must stay the caller's own tensor.
        for index, result in enumerate(results):
            for original, stand_in in zip(outer, inner, strict=True):
                if result is stand_in:
                    if _is_among(stand_in, written):
                        (original if _needs_gradient(stand_in) else original.detach()).copy_(crossed[index])
                    crossed[index] = original
        for ((store, name), _), tensor in zip(rebound, crossed[len(crossed) - len(rebound) :], strict=True):
            store[name] = tensor
        return _with_tensors(outputs, crossed)

    def _split_rule(self, results: list[Node]) -> SplitRule | None:
        if (text := self.spec.split) is None:
            return None
        try:
            return SplitRule.parse(text, *([len(node.meta.shape) for node in nodes] for nodes in (self._edge, results)))
        except ValueError as error:
            refuse(
                f"split={text!r} does not fit the composite {self.spec.name}: {error}",
                "Name each dimension of its tensor arguments, then of its parameters, and after -> of its results.",
            )

    def _mark(self, node: Node, name: str, position: int) -> Node:
        return self.tracer.position.located_graph().add(g.MARK, (node, (name, position)), node.meta)

    def _cross(self, tensors: Sequence[Tensor], nodes: Sequence[Node], on_backward: Any) -> list[Tensor]:
        """Make tensors that hold `nodes`. `on_backward` maps their gradients to those of `tensors`."""

        def make(positions: Sequence[int]) -> tuple[Tensor, ...]:
            return tuple(self.tracer.tensor_like(nodes[i], tensors[i]) for i in positions)

        tracked = [i for i, tensor in enumerate(tensors) if _needs_gradient(tensor)]
        others = [i for i in range(len(tensors)) if i not in tracked]
        made = _Edge.apply(lambda: make(tracked), on_backward, *(tensors[i] for i in tracked)) if tracked else ()
        by_position = dict(zip(tracked + others, (*made, *make(others)), strict=True))
        return [by_position[i] for i in range(len(tensors))]

    def _cross_gradients(self, gradients: Gradients, nodes: Sequence[Node]) -> Gradients:
        crossed = iter(
            self._cross([gradient for gradient in gradients if gradient is not None], nodes, self._refuse_second_order)
        )
        return [None if gradient is None else next(crossed) for gradient in gradients]

    def _enter_backward(self, gradients: Gradients) -> Gradients:
        graph = self.tracer.position.located_graph()
        self._cotangents = [
            self._mark(graph.full(0, meta) if gradient is None else self.tracer.node(gradient), self.backward_name, i)
            for i, (gradient, meta) in enumerate(zip(gradients, self._result_metas, strict=True))
        ]
        present = [node for node, gradient in zip(self._cotangents, gradients, strict=True) if gradient is not None]
        return self._cross_gradients(gradients, present)

    def _leave_backward(self, gradients: Gradients) -> Gradients:
        tracer = self.tracer
        nodes = [tracer.node(gradient) for gradient in gradients if gradient is not None]
        if not nodes:
            return gradients
        edge = self._edge + self._cotangents
        if free_nodes(nodes, edge, lambda _: True):
            refuse(*escape(self.spec.name))
        positions = [i for i, gradient in zip(self._differentiable, gradients, strict=True) if gradient is not None]
        tracer.graph.origin = self._origin._replace(
            phase="backward", recomputation=tracer.position.recomputations, is_repeated=False
        )
        attributes = self.attributes | {"grad_operands": positions}
        attributes |= {ATTRIBUTE: str(self._rule.backward(self._tracked, positions))} if self._rule else {}
        marks = self._marks + self._cotangents
        picks = outline(tracer.graph, self.backward_name, attributes, self.spec.version, edge, nodes, marks)
        return self._cross_gradients(gradients, picks)

    def _refuse_second_order(self, _: Gradients) -> None:
        refuse(
            f"the step differentiates the backward of the composite {self.spec.name}",
            "Leave that region out of composites=: a composite has a first derivative only.",
        )

    def _check_no_views(self, returned: list[Tensor], inner: list[Tensor]) -> None:
        storages = {self.tracer.storage_of(tensor) for tensor in inner}
        if any(self.tracer.storage_of(tensor) in storages and not _is_among(tensor, inner) for tensor in returned):
            refuse(
                f"the composite {self.spec.name} returns a view of an operand, and a composite's results are copies",
                "Return a clone(), or make a larger region the composite.",
            )


def escape(name: str) -> tuple[str, str]:
    """Return the cause and the way out of the refusal for a value that leaks across a region's edge."""
    return (
        f"a value or a gradient crosses the edge of the composite {name} other than as an argument or a result",
        "Pass the tensors that it uses as arguments and return those that it makes, or choose another region.",
    )


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_among(tensor: Any, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _with_tensors(nested: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return tree.map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, nested)
