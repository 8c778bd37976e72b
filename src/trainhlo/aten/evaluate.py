"""Computes a node's value with eager PyTorch, for when Python needs one during tracing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g

aten = torch.ops.aten


def settled(node: g.Node) -> bool | None:
    """Return False for `torch.rand([]) < 0`, which LayerDrop asks even when it is off, and otherwise None."""
    if node.target is aten.lt.Scalar and node.args[0].target == g.UNIFORM and node.args[1] <= 0:
        return False
    return None


def evaluate(result: g.Node, known: Mapping[g.Node, torch.Tensor]) -> torch.Tensor:
    """Return a node's value. `known` must have the value of every input that it needs."""
    values: dict[g.Node, Any] = dict(known)
    for node in g.ancestors([result], stop=known):
        if node in known:
            continue
        args, kwargs = tree.map_leaves(values.__getitem__, (node.args, node.kwargs), of=g.Node)
        if node.target == g.CONSTANT:
            values[node] = args[0].tensor
        elif node.target == g.PICK:
            values[node] = args[0][args[1]]
        elif node.target == g.MARK:
            values[node] = args[0]
        elif node.target == g.COMPOSITE:
            body = args[0].body
            values[node] = [evaluate(each, dict(zip(body.parameters, args[1], strict=True))) for each in body.results]
        else:
            value = (aten.reshape if node.target is aten.view.default else node.target)(*args, **kwargs)
            values[node] = value.to(node.meta.dtype) if isinstance(node.meta, g.Meta) else value
    return values[result]
