"""Makes a composite of an optimizer's update of each parameter.

Unlike other regions, these are cut out of the finished graph, since the first step and later ones must be joined first.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from trainhlo.aten.extract import free_nodes, outline
from trainhlo.aten.graph import Graph, Node
from trainhlo.features.composites.spec import Composite


@dataclass(frozen=True)
class MarkedUpdate:
    """The nodes at the edge of one parameter's update."""

    spec: Composite
    optimizer: int  # its id
    attributes: dict[str, Any]
    result_names: list[str]
    nodes: list[Node]  # the parameter, its gradient, and then the results

    def with_nodes(self, nodes: list[Node]) -> MarkedUpdate:
        return dataclasses.replace(self, nodes=nodes)


def outline_updates(
    graph: Graph, results: list[Node], updates: list[MarkedUpdate], labels: dict[Node, str]
) -> list[Node]:
    """Return `results` with each update replaced by a composite node. `labels` names the operands."""
    order = {node: position for position, node in enumerate(labels)}
    # Last optimizer first: its operands may come from an earlier update, and are replaced along with it.
    for _, group in itertools.groupby(reversed(updates), lambda update: update.optimizer):
        replacements: dict[Node, Node] = {}
        for update in group:
            edge, after = update.nodes[:2], update.nodes[2:]
            free = free_nodes(after, edge, lambda node: node.origin.phase == "optimizer")
            free.sort(key=lambda node: order.get(node, len(order)))
            operand_names = ["parameter", "gradient", *(labels.get(node, "other") for node in free)]
            attributes = update.attributes | {"operands": operand_names, "results": update.result_names}
            graph.origin = after[0].origin
            picks = outline(graph, update.spec.name, attributes, update.spec.version, edge + free, after)
            # A slot that merely takes over the gradient must not replace the gradient itself.
            computed = [(old, new) for old, new in zip(after, picks, strict=True) if old not in edge + free]
            replacements |= {old: new for old, new in computed if not old.is_constant}
        results = graph.substitute(results, replacements)
    return results
