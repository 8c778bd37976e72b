"""Makes composites of the random generator, which is otherwise a few hundred integer ops for each draw."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from trainhlo.aten import graph as g
from trainhlo.aten.extract import outline
from trainhlo.aten.graph import Graph, Meta, Node

_KEY = "trainhlo.random_key"


def outline_draws(graph: Graph, results: Sequence[Node], name: str) -> dict[Node, Node]:
    """Map each node that `results` need to an equal one whose keys and uniform numbers come from composites."""
    mapped: dict[Node, Node] = {}
    for node in g.ancestors(results):
        new = graph.with_operands(node, mapped.__getitem__) if any(mapped[x] is not x for x in node.operands) else node
        graph.origin = node.origin
        if new.target == g.DRAW_KEY:
            # As an operand, so that all keys share one decomposition.
            rng, ordinal = new.args
            is_known = isinstance(ordinal, int)
            ordinal = graph.full(ordinal, Meta((), torch.int32)) if is_known else graph.cast(ordinal, torch.int32)
            (new,) = outline(graph, _KEY, {}, 0, [rng, ordinal], [graph.add(g.DRAW_KEY, (rng, ordinal), node.meta)])
        elif new.target == g.UNIFORM:
            (new,) = outline(graph, name, {"shape": list(node.meta.shape)}, 0, new.args, [new])
        elif new.target == g.COMPOSITE:
            region, operands = new.args
            inside = outline_draws(graph, region.body.results, name)
            body = g.Function(region.body.parameters, tuple(map(inside.__getitem__, region.body.results)))
            graph.origin = node.origin
            new = graph.add(g.COMPOSITE, (dataclasses.replace(region, body=body), operands), node.meta)
        mapped[node] = new
    return mapped
