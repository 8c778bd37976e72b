"""Ops without a lowering, written in terms of other ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """A function with the op's signature that calls simpler ops. It may return NotImplemented."""
    if op in decomposition_table:
        return decomposition_table[op]
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    return None
