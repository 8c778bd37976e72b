"""Computes at export the lookups and scans whose integers follow from constants, as those of a causal mask do.

They would cost a young compiler its hardest ops. Elementwise ops stay, since their results may be far larger.
"""

import math

import numpy as np
import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import evaluate

aten = torch.ops.aten

_HARD = {aten.cumsum, aten.cumprod, aten.index, aten.index_select, aten.gather, aten.embedding, aten.searchsorted}
_HARD |= {aten.index_put, aten.index_add, aten.scatter, aten.scatter_add, aten.nonzero_static}
_MAX_COMPUTED, _MAX_STORED = 2**24, 2**14  # elements


def folded(node: g.Node) -> np.ndarray | None:
    """Return such a node's value, with size 1 along the axes on which it does not vary. For any other, return None."""
    if not node.is_constant or getattr(node.target, "overloadpacket", None) not in _HARD:
        return None
    if node.meta.dtype.is_floating_point or node.meta.dtype.is_complex:
        return None
    metas = tree.leaves([part.meta for part in g.ancestors([node])], of=g.Meta)
    if 0 in node.meta.shape or max(math.prod(meta.shape) for meta in metas) > _MAX_COMPUTED:
        return None
    with torch_private.without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            value = evaluate(node, {}).numpy()
        except (IndexError, RuntimeError):  # on the side of a branch that is never taken, or a check reports it
            return None
    for axis in range(value.ndim):
        if (value == (first := value.take([0], axis))).all():
            value = first
    return value if value.size <= _MAX_STORED else None
